import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import optax
import pytest
import safetensors.numpy

import autodiff as ad

STORED = Path(__file__).parents[2] / "stored" / "state-version1.safetensors"
OPTIMISERS = {
    "sgd": lambda model: ad.optim.SGD(model, 0.1, momentum=0.9),
    "adamw": lambda model: ad.optim.AdamW(model, ad.optim.CosineDecay(0.1, 8, warmup=2)),
    "optax": lambda model: ad.optim.Optax(model, optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.adam(0.1))),
}


def make(seed, optimiser=OPTIMISERS["adamw"]):
    rng = ad.random.default_rng(seed)
    model = SimpleNamespace(layers=[ad.Variable(rng.normal(size=3))], seen=ad.Variable(0, trainable=False))
    return {"model": model, "optimiser": optimiser(model), "rng": rng, "batches": np.random.default_rng(seed)}


def train(run, steps, wrap=lambda f: f):
    @wrap
    def step(x):
        with ad.GradientTape() as tape:
            loss = ad.sum((ad.nn.dropout(run["model"].layers[0], 0.3, run["rng"]) - x) ** 2)
        run["optimiser"].step(tape.gradient(loss, run["model"]))
        run["model"].seen.assign_add(1)

    for _ in range(steps):
        step(run["batches"].normal(size=3))


def contents(objects):
    return {name: x.numpy().tobytes() for name, x in ad.variables(objects, trainable_only=False).items()}


@pytest.mark.parametrize(("name", "wrap"), [*[(name, lambda f: f) for name in OPTIMISERS], ("adamw", ad.jit)])
def test_a_resumed_run_gives_the_same_bits(tmp_path, name, wrap):
    first, second = make(0, OPTIMISERS[name]), make(1, OPTIMISERS[name])
    train(first, 3, wrap)
    ad.save_state(tmp_path / "run", first)
    ad.load_state(tmp_path / "run", second)
    train(first, 3, wrap)
    train(second, 3, wrap)
    assert contents(first) == contents(second) and second["model"].seen == 6


def every_dtype(start):
    dtypes = ["bool", "int8", "uint64", "float16", "bfloat16", "float32", "complex64", "complex128"]
    values = np.arange(start, start + 6).reshape(2, 3).T
    model = {dtype: ad.Variable(values * (1j if "complex" in dtype else 1), dtype) for dtype in dtypes}
    return model | {"scalar": ad.Variable(start + 0.5j), "empty": ad.Variable(np.zeros((0, 2)))}


def test_every_dtype_comes_back_even_by_url():
    loaded = every_dtype(5)
    ad.save_state("memory://state/dtypes", every_dtype(0))
    ad.load_state("memory://state/dtypes", loaded)
    assert contents(loaded) == contents(every_dtype(0))


def test_the_stored_file_of_version_1_loads():
    run = make(1) | {"dtypes": every_dtype(5), "sgd": OPTIMISERS["sgd"]([ad.Variable(0.0)])}
    ad.load_state(STORED, run)
    assert contents(run["dtypes"]) == contents(every_dtype(0))
    expected = make(0)
    train(expected, 5)
    train(run, 2)
    np.testing.assert_allclose(run["model"].layers[0].numpy(), expected["model"].layers[0].numpy(), rtol=1e-12)


def test_a_part_of_a_file_or_a_plain_safetensors_file_loads(tmp_path):
    saved, model = make(0), make(1)["model"]
    ad.save_state(tmp_path / "run", saved)
    ad.load_state(tmp_path / "run", {"model": model})
    assert contents(model) == contents(saved["model"])
    safetensors.numpy.save_file({"layers.0": np.ones(3), "seen": np.array(4), "other": np.ones(1)}, tmp_path / "plain")
    with pytest.raises(ValueError, match=r"'other'.*ignore_extra"):
        ad.load_state(tmp_path / "plain", model)
    ad.load_state(tmp_path / "plain", model, ignore_extra=True)
    assert model.layers[0].tolist() == [1, 1, 1] and model.seen == 4


def newer(data):
    return data.replace(json.dumps('"version": 1')[1:-1].encode(), json.dumps('"version": 2')[1:-1].encode())


@pytest.mark.parametrize(
    ("last", "damage", "cause"),
    [
        ({"w": np.zeros(2), "b": 0.0}, bytes, r"has no 'last\.b'"),
        ({"w": np.zeros(3)}, bytes, r"'last\.w' has the shape \(2,\).*\(3,\)"),
        ({"w": np.zeros(2, "float32")}, bytes, r"'last\.w' has the dtype float64"),
        ({"w": np.zeros(2)}, lambda data: data[:-3], "damaged"),
        ({"w": np.zeros(2)}, lambda data: b"", "damaged"),
        ({"w": np.zeros(2)}, lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        ({"w": np.zeros(2)}, newer, "version 2"),
    ],
)
def test_a_bad_file_changes_nothing_and_names_the_cause(tmp_path, last, damage, cause):
    path, run = tmp_path / "run", make(1) | {"last": ad.tree_map(ad.Variable, last)}
    ad.save_state(path, make(0) | {"last": {"w": ad.Variable(np.ones(2))}})
    path.write_bytes(damage(path.read_bytes()))
    before = contents(run), run["batches"].bit_generator.state
    with pytest.raises(ValueError, match=cause):
        ad.load_state(path, run)
    assert (contents(run), run["batches"].bit_generator.state) == before


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    ad.save_state(tmp_path / "run", make(0))
    old = (tmp_path / "run").read_bytes()
    with pytest.raises(TypeError, match=r"'epoch'.*holds no Variable"):
        ad.save_state(tmp_path / "run", make(1) | {"epoch": 3})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        ad.save_state(tmp_path / "run", make(1))
    assert (tmp_path / "run").read_bytes() == old and os.listdir(tmp_path) == ["run"]
