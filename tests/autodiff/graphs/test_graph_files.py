import copy
import json
import os
import random
import stat
from importlib import resources
from pathlib import Path

import fsspec
import jax
import jsonschema
import numpy as np
import pytest

import autodiff as ad
from autodiff.graphs import reader
from autodiff.graphs.fields import DTYPES

VERSION_1 = Path(__file__).with_name("version1.json")  # never rewrite this file
SCHEMA = json.loads(resources.files("autodiff.graphs").joinpath("graph.schema.json").read_text())


def document(*nodes, shape=(3,), **more):
    inputs = [{"name": "x", "dtype": "float64", "shape": list(shape)}]
    return {"format": "autodiff.graph", "version": 1, "inputs": inputs, "nodes": list(nodes), "outputs": ["y"]} | more


def node(op, *inputs, outputs=("y",), **attrs):
    return {"op": op, "inputs": list(inputs), "outputs": list(outputs), "attrs": attrs}


def opened(document):
    return ad.Graph.from_json(json.dumps(document))


def index(value):
    return node("Const", outputs=["i"], dtype="int64", value=value)


def body(*nodes, inputs="c", outputs="y"):
    declared = [{"name": name, "dtype": "float64", "shape": []} for name in inputs]
    return {"inputs": declared, "nodes": list(nodes), "outputs": list(outputs)}


@pytest.fixture
def graph():
    return ad.trace(lambda x: ad.sin(x) * np.arange(3.0), ad.TensorSpec((None, 3)))


def test_a_version_1_file_opens_and_gives_its_recorded_numbers():
    stored = json.loads(VERSION_1.read_text())
    jsonschema.validate(stored, SCHEMA)
    graph, x = ad.load(VERSION_1), np.array(stored["metadata"]["x"])
    np.testing.assert_allclose([y.item() for y in graph(x)], stored["metadata"]["outputs"], rtol=1e-9)
    (gradient,) = graph.gradient()(x, *[1.0] * len(graph.outputs))
    np.testing.assert_allclose(gradient.numpy(), stored["metadata"]["gradient"], rtol=1e-8)
    jsonschema.validate(json.loads(graph.to_json()), SCHEMA)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_constants_keep_every_bit(dtype):
    bits = (
        np.random.default_rng(0)
        .integers(0, 2 if dtype.kind == "b" else 256, 200 * dtype.itemsize, np.uint8)
        .view(dtype)
    )
    with np.errstate(all="ignore"):
        special = np.array([np.nan, np.inf, -np.inf, -0.0, 0.1, 1e-40]).astype(dtype)
    arrays = [
        bits,
        bits[:12].reshape(3, 4),
        bits[0],
        special,
        -special[:1] if dtype.kind != "b" else bits[:1],
        bits[:0],
    ]
    text = ad.trace(lambda: [ad.asarray(x) for x in arrays]).to_json()
    jsonschema.validate(json.loads(text, parse_constant=pytest.fail), SCHEMA)
    for loaded, array in zip(ad.Graph.from_json(text)(), arrays, strict=True):
        assert (loaded.dtype, loaded.shape, loaded.numpy().tobytes()) == (dtype, array.shape, array.tobytes())


def test_large_constants_are_compact():
    weights = np.random.default_rng(0).normal(size=100_000).astype("float32")
    assert len(ad.trace(lambda x: x * weights, 1.0).to_json()) < 1.34 * weights.nbytes


def test_a_file_names_no_path_and_no_print():
    @ad.custom_gradient
    def reads(x):
        return x, lambda grad: grad * grad.sum().item()

    def f(a, i):
        ad.debug_print("{}", a)
        return ad.scan(lambda c, _: (reads(ad.linalg.inv(c))[i], None), a, length=2)[0]

    text = ad.trace(f, np.eye(2), np.array([1, 0])).to_json()
    assert ".py" not in text
    assert "Print" not in text
    with pytest.raises(np.linalg.LinAlgError, match=r"node \d+ \(MatrixInverse\) of a loaded graph"):
        ad.Graph.from_json(text)(np.zeros((2, 2)), [0, 1]).numpy()


def test_a_users_op_travels_by_name_with_its_attrs(registry):
    shift = ad.define_op("Shift", elementwise=True)(lambda xp, x, *, by, tags: x + by)
    graph = ad.trace(lambda x: (shift(x, by=1, tags=("a", np.inf)), shift(x, by=1.0, tags=("a", np.inf))), np.int64(1))
    loaded = ad.Graph.from_json(graph.to_json())
    assert loaded == graph
    assert [y.dtype for y in loaded(1)] == ["int64", "float64"]
    with pytest.raises(ad.GraphFormatError, match="attr that is a type"):
        ad.trace(lambda x: shift(x, by=1, tags=int), 1.0).to_json()


def test_a_file_written_by_hand_may_leave_out_what_has_a_default():
    step = body(node("Mul", "c", "r"), inputs="cr")
    graph = opened(
        document(
            node("Slice", "x", outputs=["tail"], key=[{"start": 1, "length": "n - 1"}]),
            node("Sum", "x", outputs=["total"]),
            node("Scan", "total", "tail", body=step, carries=1, sliced=1),
            shape=["n"],
        )
    )
    assert graph([1, 2, 3]).item() == 36
    assert graph.gradient()([1, 2, 3], 1)[0].tolist() == [6, 24, 18]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32-be"])
def test_any_encoding_of_json_opens(graph, encoding):
    assert ad.Graph.from_json(graph.to_json().replace("\n", "\r\n").encode(encoding)) == graph


def nested(depth):
    inner = body(node("Neg", "c"))
    for _ in range(depth):
        inner = body(node("Scan", "c", body=inner, carries=1, sliced=0, length=1))
    return document(node("Scan", "x", body=inner, carries=1, sliced=0, length=1), shape=[])


def constant(shape, **data):
    return document(node("Neg", "c"), constants=[{"name": "c", "dtype": "int8", "shape": shape, **data}])


BAD_FILES = {
    "not valid JSON": '{"format": ',
    "nested too deeply": "[" * 100_000,
    "a key twice": '{"version": 1, "version": 1}',
    "not a graph": [],
    "version 2.*Upgrade": document(version=2, novelty=True),
    "cannot have 'output'": document(output=[]),
    "node 0 .Tan_h.: there is no op.*Did you mean 'Tanh'": document(node("Tan_h", "x")),
    "cannot be in a file": document(node("Print", "x", format="{}")),
    "earlier node is named 'y'": document(node("Neg", "y")),
    "'x' is used twice": document(node("Neg", "x", outputs=["x"])),
    "takes 2 inputs": document(node("Add", "x")),
    "has no axis 1": document(node("Sum", "x", axes=[1])),
    "cannot have 'axis'; its keys are: axes": document(node("Sum", "x", axis=0)),
    "does not lie in an axis": document(node("Slice", "x", key=[{"start": 2, "length": 2}])),
    "must be integers": document(node("Gather", "x", "x")),
    "body's inputs must be": document(node("Scan", "x", body=body(node("Neg", "c")), carries=1, sliced=0, length=1)),
    "depth of 16": nested(20),
    r"limited to 2\*\*40 bytes": document(node("BroadcastTo", "x", shape=[10**9, 10**9, 3])),
    "has 3 bytes": constant([10**11], base64="AAAA"),
    "has shape .1., not": constant([10**11], value=[1]),
    "300 does not fit int8": constant([], value=300),
    "is not a size": document(shape=["__import__('os').getpid()"]),
    "formula of a size": document(shape=["*".join(f"(a{i} + b{i})" for i in range(20))]),
    "cannot be null": document(shape=[None]),
    "in no input's shape": document(node("Iota", size="m")),
    "do not tell the size n": document(shape=["n*n"]),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_an_error_that_names_the_cause(message, tmp_path):
    content = BAD_FILES[message]
    (tmp_path / "bad.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ad.GraphFormatError, match=f"bad.json: .*{message}"):
        ad.load(tmp_path / "bad.json")


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_NODES"])
def test_a_graph_past_a_limit_is_neither_opened_nor_saved(graph, limit, monkeypatch, tmp_path):
    graph.save(tmp_path / "g.json")
    monkeypatch.setattr(reader, limit, 2)
    for action in (ad.load, graph.save):
        with pytest.raises(ad.GraphFormatError, match="limited to"):
            action(tmp_path / "g.json")


@pytest.mark.parametrize(
    "reading",
    [
        node("Gather", "x", "i"),
        node("Slice", "x", "i", key=["index"]),
        node("SparseSoftmaxCrossEntropy", "x", "i"),
    ],
)
def test_a_files_indices_are_checked_when_it_runs(reading, backend):
    for value in (3, -1):
        with pytest.raises(IndexError, match="out of bounds"):
            opened(document(index(value), reading))(np.ones(3)).numpy()


def test_a_files_slices_are_checked_at_each_size():
    graph = opened(document(node("Slice", "x", key=[{"start": 1, "length": 2}]), shape=["n"]))
    assert graph([1, 2, 3]).tolist() == [2, 3]
    with pytest.raises(ValueError, match="does not lie"):
        graph([1, 2])


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def single_results():
    """The version 1 file, as one small file for each of its outputs."""
    stored = json.loads(VERSION_1.read_text())
    for output in stored["outputs"]:
        needed, nodes = {output}, []
        for each in reversed(stored["nodes"]):
            if needed & set(each["outputs"]):
                needed |= set(each["inputs"])
                nodes.insert(0, each)
        constants = [each for each in stored["constants"] if each["name"] in needed]
        yield stored | {"nodes": nodes, "constants": constants, "outputs": [output], "result": 0, "metadata": None}


def test_a_damaged_file_is_refused_or_gives_the_types_that_it_claims():
    rng, seeds = random.Random(0), list(single_results())
    junk = [None, True, -1, 0, 1, 2, 3, 7, 2**70, 0.5, "", "n", "n - 9", "x", "int8", "complex64", "bool", [], [0], {}]
    x, outcomes = np.array(json.loads(VERSION_1.read_text())["metadata"]["x"]), set()
    for _ in range(int(os.environ.get("FUZZ_CASES", 1000))):
        damaged = copy.deepcopy(rng.choice(seeds))
        spots = list(places(damaged))
        (tree, key), (other, other_key) = rng.choice(spots), rng.choice(spots)
        if key == "op":
            tree[key] = rng.choice(ad.list_ops())
        elif rng.random() < 0.15:
            del tree[key]
        else:
            alike = [t[k] for t, k in spots if type(t[k]) is type(tree[key])]
            tree[key] = copy.deepcopy(rng.choice([rng.choice(junk), rng.choice(alike), other[other_key]]))
        try:
            graph = opened(damaged)
        except ad.GraphFormatError:
            outcomes.add("refused")
            continue
        try:
            with ad.execution("numpy"):
                results = [(y.shape, y.numpy().shape) for y in jax.tree.leaves(graph(x))]
        except (ValueError, TypeError, IndexError, ZeroDivisionError):
            outcomes.add("failed")
            continue
        outcomes.add("ran")
        assert all(claimed == actual for claimed, actual in results), damaged
    assert outcomes == {"refused", "failed", "ran"}


def test_a_truncated_file_is_refused(graph):
    text = graph.to_json().rstrip()
    for end in range(len(text)):
        with pytest.raises(ad.GraphFormatError):
            ad.Graph.from_json(text[:end])


def test_urls_go_through_fsspec(graph, tmp_path):
    for url in ("memory://graphs/g.json", f"file://{tmp_path}/g.json", tmp_path / "a::b[1]*.json"):
        graph.gradient().save(url)
        graph.save(url)
        assert ad.load(url) == graph


@pytest.mark.parametrize("name", ["what?.json", "loss[lr=0.1].json", "*.json", "run[1]/g.json", "any*/g?.json"])
def test_a_url_is_never_taken_as_a_glob(graph, name, tmp_path):
    memory, folder = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    others = {f"{folder}/{other}": b"kept" for other in ("whatX.json", "lossl.json", "run1/g.json", "anyone/g1.json")}
    memory.pipe(others)
    graph.gradient().save(f"memory:/{folder}/{name}")
    graph.save(f"memory:/{folder}/{name}")
    assert ad.load(f"memory:/{folder}/{name}") == graph
    stored = {path: memory.cat_file(path) for path in memory.find(folder)}
    assert stored == others | {f"{folder}/{name}": graph.to_json().encode()}


@pytest.mark.parametrize("url", ["memory://folder", "memory://folder/", "memory://folder/new/"])
def test_saving_onto_a_folder_is_refused(graph, url):
    graph.save("memory://folder/g.json")
    with pytest.raises(IsADirectoryError, match="memory://folder"):
        graph.save(url)
    assert fsspec.filesystem("memory").find("/folder") == ["/folder/g.json"]


def test_a_failed_save_leaves_the_old_file_and_nothing_else(graph, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    graph.save(tmp_path / "g.json")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        graph.gradient().save(tmp_path / "g.json")
    assert ad.load(tmp_path / "g.json") == graph
    assert os.listdir(tmp_path) == ["g.json"]
    with pytest.raises(FileNotFoundError, match=r"missing/g\.json"):
        graph.save(tmp_path / "missing" / "g.json")


def test_saving_keeps_permissions_and_symbolic_links(graph, tmp_path):
    target, link = tmp_path / "target.json", tmp_path / "link.json"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    graph.save(link)
    assert (link.is_symlink(), stat.S_IMODE(target.stat().st_mode), ad.load(target)) == (True, 0o640, graph)
