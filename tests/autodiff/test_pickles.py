"""Pickles name only public functions, and those of the first release still open."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
from autodiff.cli import main
from tests.probes import python

STORED = sorted(Path(__file__).parents[1].glob("stored/objects-64fb67c-*.pickle"))  # never rewrite these files


class Names(pickle.Unpickler):
    """Notes each global that a pickle names."""

    def find_class(self, module, name):
        vars(self).setdefault("found", set()).add((module, name))
        return super().find_class(module, name)


def check_whole(objects):
    """The expected values are what the release that wrote the file computes from it."""
    assert objects["tensor"].dtype == np.int32 and objects["tensor"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert objects["scalar"] == 2.5 and objects["half"].dtype == ad.bfloat16 and ad.all(objects["half"] == 1.5)
    assert not objects["frozen"].trainable
    params = objects["params"]
    with ad.GradientTape() as tape:
        loss = ad.sum((params["z"] - 3) ** 2) + ad.sum(params["a"] ** 2)
    objects["adam"].step(tape.gradient(loss, params))
    np.testing.assert_allclose(params["z"], [1.398495104710579, -1.6005076739630615])
    np.testing.assert_allclose(params["a"], [[0.11291541904211044], [2.6009135246276855]])
    objects["sgd"].step([np.ones(2), 2.0])
    assert [x.tolist() for x in objects["weights"]] == [[0.375, 1.375], 1.75]
    np.testing.assert_allclose(objects["rng"].normal(size=2), [-1.2220872002013912, -2.8326308073482234])
    assert objects["loop"](1.0) == 8
    w, b, x = (np.full(value.shape, i + 1.0) for i, value in enumerate(objects["graph"].inputs[1::-1] * 2) if i < 3)
    result = objects["graph"]({"w": w, "b": b}, x)
    np.testing.assert_allclose(result["y"], np.sum(np.sin(w * x) + b))
    np.testing.assert_array_equal(result["n"], w)


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_pickles_of_the_first_release_open_unchanged(path):
    check_whole(pickle.loads(path.read_bytes()))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_migrated_pickles_do_not_import_the_lower_packages(path, tmp_path):
    twice = tmp_path / "twice.pickle"
    twice.write_bytes(path.read_bytes() * 2)
    assert main(["migrate", str(twice), "-o", str(twice)]) == 0
    with twice.open("rb") as file:
        for _ in range(2):
            check_whole((names := Names(file)).load())
            assert not any(module.startswith("tape") for module, _ in names.found)


def test_migrating_runs_nothing_and_keeps_text_that_looks_like_a_name(tmp_path):
    path = tmp_path / "model.pickle"
    data = b"cno_such_module\nModel\n." + pickle.dumps(["tape.variable", "Variable"], 2)
    path.write_bytes(data)
    assert main(["migrate", str(path), "-o", str(path)]) == 0 and path.read_bytes() == data


@pytest.mark.parametrize("data", [b"", b"\x1f\x8b\x08", STORED[0].read_bytes()[:-20]], ids=["empty", "gzip", "cut off"])
def test_migrating_a_damaged_file_changes_nothing(data, tmp_path, capsys):
    path = tmp_path / "model.pickle"
    path.write_bytes(data)
    assert main(["migrate", str(path), "-o", str(path)]) == 1 and path.read_bytes() == data
    assert "not a whole, uncompressed pickle" in capsys.readouterr().err


def test_new_pickles_name_only_what_is_public(tmp_path):
    path = tmp_path / "new.pickle"
    path.write_bytes(pickle.dumps(pickle.loads(STORED[0].read_bytes())))
    with path.open("rb") as file:
        check_whole((names := Names(file)).load())
    ours = {
        (module, name) for module, name in names.found if module.split(".")[0] not in ("numpy", "ml_dtypes", "builtins")
    }
    public = {"autodiff": ad, "autodiff.optim": ad.optim, "autodiff.random": ad.random}
    assert [pair for pair in ours if pair[0] not in public or pair[1] not in public[pair[0]].__all__] == []


@dataclass
class Inputs:
    x: object


def test_a_graph_keeps_its_containers_and_their_order():
    graph = ad.trace(lambda a, p: {"z": a.x * p["w"], "a": p["b"]}, Inputs(1.0), {"w": 1.0, "b": 1.0})
    result = pickle.loads(pickle.dumps(graph))(Inputs(2.0), {"b": 5.0, "w": 3.0})
    assert list(result.items()) == [("z", 6), ("a", 5)]


def test_a_variable_is_whole_if_it_is_unpickled_before_the_import():
    released = b"ctape.variable\n_restored\n(ctape.variable\nVariable\nF2.5\nVcpu\nN\x88tR."
    for data in (released, pickle.dumps(ad.Variable(2.5))):
        python(f"import pickle; v = pickle.loads({data!r}); assert (v * 2).sum().item() == 5 and 'Variable' in repr(v)")
