"""Backends that users register, and plug-ins that do so."""

import importlib
import textwrap
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import autodiff as ad
from backends import devices
from tests.probes import python


class Boxes:
    """A device whose buffers are lists of one array, and which runs graphs by calling them."""

    def __init__(self):
        self.graphs, self.copies = [], []

    def copy_on(self, array):
        self.copies.append("on")
        return [array]

    def copy_off(self, buffer):
        self.copies.append("off")
        return buffer[0]

    def run(self, graph, buffers):
        self.graphs.append(graph)
        return [[y.numpy()] for y in graph(*[buffer[0] for buffer in buffers])]


@pytest.fixture
def box():
    ad.register_backend("box", backend := Boxes())
    yield backend
    devices.customs.clear()


def test_a_custom_device_gets_its_own_ops_and_keeps_its_data(box, backend):
    x = ad.exp(ad.asarray([0.0, 1.0])).to_device("box:0")
    y = (ad.sin(x) * 2).block_until_ready()
    assert y.device == ad.devices()[-1] == "box" and "off" not in box.copies
    box.copies.clear()
    z = ad.cos((y + x).to_device("cpu"))
    np.testing.assert_allclose(z, np.cos(2 * np.sin(np.exp([0, 1])) + np.exp([0, 1])))
    assert [[node.op for node in graph.nodes] for graph in box.graphs] == [["Sin", "Mul"], ["Add"]]
    assert box.copies == ["off"] and isinstance(box.graphs[0], ad.Graph)
    np.testing.assert_array_equal(np.from_dlpack(x), x.numpy())


def test_a_model_trains_on_a_custom_device_and_brings_the_same_graphs(box):
    def train(device):
        w, b = ad.Variable(np.ones(3), device=device), ad.Variable(0.5)
        optimiser, x = ad.optim.SGD([w, b], 0.1), ad.asarray(np.eye(3) + 1, device=device)
        for _ in range(8):
            with ad.GradientTape() as tape:
                loss = ad.mean(ad.tanh(x @ w / 9 + b) ** 2)
            optimiser.step(tape.gradient(loss, [w, b]))
        return [*w.tolist(), b.item(), *ad.jit(ad.hessian(lambda w: ad.sum(w**3)))(w).numpy().ravel()]

    np.testing.assert_allclose(train("box"), train("cpu"))
    assert len(set(map(id, box.graphs))) <= 6 < len(box.graphs)


def test_a_host_variables_gradient_is_copied_off_once_however_often_it_is_used(box):
    gradient = ad.grad(lambda w, x: ad.sum(x * w * w * w))(np.full(2, 2.0), ad.ones(2, device="box"))
    assert gradient.tolist() == [12, 12] and box.copies.count("off") == 1


def test_values_cross_between_every_kind_of_device(box, backend, capsys):
    ad.register_backend("crate", Boxes)
    x = ad.asarray([1.0, 2.0])
    for device in ("box", "crate", "cpu:1", "box", "cpu:2+cpu:3", "crate"):
        x = x.to_device(device) + 1
    ad.debug_print("{}", x)
    assert x.tolist() == [7, 8] and capsys.readouterr().out == "[7. 8.]\n"
    ad.register_backend("crate", Boxes)
    assert (x + 1).tolist() == [8, 9]


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("run", lambda graph, buffers: 1 / 0, "division by zero .*'box'"),
        ("run", lambda graph, buffers: [], "a list of 1 buffers"),
        ("run", lambda graph, buffers: [[np.ones(3)]], r"float64\[3\] for a tensor that is float64\[2\]"),
        ("copy_off", lambda buffer: 1 / 0, "copy_off of the backend 'box'"),
        ("copy_on", lambda array: 1 / 0, "copy_on of the backend 'box'"),
    ],
)
def test_a_backends_fault_is_named_and_spoils_only_its_results(box, method, replacement, message):
    setattr(box, method, replacement)
    bad, good = ad.exp(ad.asarray([1.0, 2.0], device="box")).to_device("cpu") + 1, ad.ones(2) + 1
    assert good.tolist() == [2, 2]
    with pytest.raises(Exception, match=message):
        bad.numpy()


def test_what_a_backend_lacks_is_spelt_out(box):
    with pytest.raises(TypeError, match=r"lacks copy_off\(buffer\) -> array; run\(graph"):
        ad.register_backend("half", SimpleNamespace(copy_on=np.array))
    for name in ("cpu", "a:1", 3):
        with pytest.raises(ValueError, match="name"):
            ad.register_backend(name, Boxes)
    with pytest.raises(ValueError, match="custom"):
        ad.shard(np.ones(2), ["cpu", "box"])


def test_devices_of_every_pjrt_plugin_are_listed(monkeypatch):
    known = {"npu": [SimpleNamespace(platform="NPU", process_index=0)] * 2, "cpu": jax.devices("cpu")}
    monkeypatch.setattr(importlib.import_module("jax.extend.backend"), "backends", lambda: known)
    monkeypatch.setattr(jax, "devices", known.get)
    monkeypatch.setattr(devices.names, "_by_name", devices.names._by_name.__wrapped__)
    assert ad.devices()[0] == "cpu" and "npu:1" in ad.devices() and ad.devices("npu") == ["npu:0", "npu:1"]


def install(folder, name, source, **entries):
    """Lay a package out as pip does."""
    (folder / f"{name}.py").write_text(textwrap.dedent(source))
    (info := folder / f"{name}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[autodiff.plugins]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items()))


def test_installed_plugins_add_backends_ops_and_gradients_and_broken_ones_are_named(tmp_path):
    good = """
        import autodiff as ad

        class Plain:
            copy_on = copy_off = staticmethod(lambda array: array)
            def run(self, graph, buffers):
                return [y.numpy() for y in graph(*buffers)]

        cube = ad.define_op("Cube", elementwise=True)(lambda xp, x: x * x * x)

        def register():
            ad.register_gradient("Cube")(lambda op, grad: 3 * grad * op.inputs[0] ** 2)
    """
    install(tmp_path, "good", good, plain="good:Plain", rules="good:register")
    install(tmp_path, "rounding", "import autodiff as ad\nad.register_gradient('Round')(lambda op, g: g)", r="rounding")
    install(tmp_path, "bad", "raise SystemExit('no driver')", aardvark="bad", absent="nowhere:f")
    script = """
        import good  # before autodiff, which then finds it half imported
        import autodiff as ad
        gradient = ad.grad(lambda x: ad.round(good.cube(x)))(ad.asarray(2.0, device="plain"))
        print(gradient.item(), gradient.device, "Cube" in ad.list_ops())
    """
    result = python(script, cwd=tmp_path)
    assert result.stdout == "12.0 plain True\n"
    assert "'aardvark' (bad, from the package bad) failed to load: SystemExit: no driver" in result.stderr
    assert "'absent'" in result.stderr and result.stderr.count("failed to load") == 2
