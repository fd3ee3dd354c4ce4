import collections
import dataclasses
import pickle

import jax
import numpy as np
import pytest

import autodiff as ad


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    weight: object
    repeats: int = 2
    name: str = "layer"
    order: object = None


Point = collections.namedtuple("Point", "y x")


def chain(steps):
    y = 1.0
    for step in steps.values():
        y = y * step + 1
    return y


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, lambda pairs: collections.defaultdict(float, pairs)])
@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_a_dict_keeps_its_order_and_type_and_may_mix_keys(kind, wrap):
    gradient = wrap(ad.grad(chain))
    for pairs, expected in [([("z", 2.0), (1, 10.0)], [10, 3]), ([(1, 10.0), ("z", 2.0)], [2, 11])]:
        result = gradient(given := kind(pairs))
        assert type(result) is type(given) and list(result) == list(given) and list(result.values()) == expected


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_dicts_pair_by_key_in_carries_and_branches(wrap):
    swap = lambda d: {"a": d["a"] + 1, "z": d["z"] * 2}
    start = {"z": 3.0, "a": 0.0}
    for f in [
        lambda d: ad.scan(lambda d, _: (swap(d), None), d, length=1)[0],
        lambda d: ad.while_loop(lambda d: d["a"] < 1, swap, d),
    ]:
        assert list(wrap(f)(start).items()) == [("z", 6), ("a", 1)]
    assert wrap(lambda d: ad.cond(d["a"] > 0, lambda d: d, swap, d))(start) == {"z": 6, "a": 1}


def test_dicts_pair_by_key_in_tangents_axes_and_graphs(tmp_path):
    f, x = lambda d: d["z"] * 10 + d["a"], {"z": np.ones(2), "a": np.zeros(2)}
    other = {"a": np.full(2, 2.0), "z": np.full(2, 3.0)}
    assert ad.jvp(f, [x], (other,))[1].tolist() == [32, 32]
    assert ad.vmap(f, ({"a": None, "z": 0},))(x).shape == (2, 2)
    assert ad.vjp(lambda d: d, x)[1](other)[0]["z"].tolist() == [3, 3]
    ad.trace(f, x).save(tmp_path / "f.json")
    assert ad.load(tmp_path / "f.json")(other).tolist() == [32, 32]
    with jax.enable_x64(True):
        assert ad.export(ad.trace(f, x)).call(other).tolist() == [32, 32]
    assert ad.fixed_point(lambda d, _: {"a": d["a"] / 2 + 1, "z": d["z"] / 2}, {"z": 1.0, "a": 0.0}, ())["a"] > 1.99


def test_an_optimiser_pairs_by_key_also_after_pickling():
    model = {"z": ad.Variable(1.0), "a": ad.Variable(1.0)}
    for params, optimiser in [pair := (model, ad.optim.SGD(model, 1.0, 0.5)), pickle.loads(pickle.dumps(pair))]:
        optimiser.step({"a": 1.0, "z": 10.0})
        optimiser.step([0.0, 0.0])
        assert params == {"z": -14, "a": -0.5}


def test_ravel_and_sparse_jacobians_sort_keys():
    x = {"z": np.array([1.0]), "name": "x", "a": np.array([2.0, 3.0])}
    vector, unravel = ad.ravel(x)
    assert vector.tolist() == [2, 3, 1] and list(unravel(vector)) == list(x) and unravel(vector)["z"] == 1
    jacobian = ad.sparse_jacobian(lambda d: {"y": d["z"] * 5, "b": d["a"] ** 2})(x)
    assert jacobian.toarray().tolist() == [[4, 0, 0], [0, 6, 0], [0, 0, 5]]


def loss(layer):
    assert layer.name == "layer"
    y = layer.weight[layer.order]
    for _ in range(layer.repeats - 1):
        y = y * y
    return y[0] * layer.repeats + layer.weight[layer.repeats]


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_a_dataclass_may_hold_settings(wrap):
    gradient = wrap(ad.grad(loss))(Layer(np.array([1.0, 3.0, 5.0]), order=np.array([1, 0])))
    assert (gradient.weight.tolist(), gradient.repeats.item(), gradient.name) == ([0, 12, 1], 9, "layer")
    assert gradient.order.tolist() == [0, 0] and gradient.order.dtype == np.int64


def test_settings_pass_through_every_transform():
    layer = Layer(np.array([1.0, 3.0, 5.0]), order=np.array([1, 0]))
    gradient = ad.grad(loss)(layer)
    assert ad.jvp(loss, (layer,), (gradient,))[1] == 226
    assert ad.hessian(loss)(layer).weight.weight[1, 1] == 4
    assert ad.jacobian(loss)(layer).order.shape == (2,)
    assert ad.tree_map(lambda p, g: p - g, layer, gradient).name == "layer"


def test_a_tape_and_an_optimiser_take_a_dataclass():
    layer = Layer(ad.Variable([1.0, 3.0, 5.0]), order=ad.asarray([1, 0]))
    optimiser = ad.optim.SGD(layer, 1.0)
    with ad.GradientTape() as tape:
        value = loss(layer)
    optimiser.step(tape.gradient(value, layer))
    assert layer.weight.tolist() == [1, -9, 4]


def test_a_custom_gradient_may_be_a_dataclasss_method():
    @dataclasses.dataclass
    class Scale:
        gain: ad.Variable

        @ad.custom_gradient
        def apply(self, x):
            return self.gain * x, lambda grad: grad * 7

    model, x = Scale(ad.Variable(2.0)), ad.Variable(3.0)
    with ad.GradientTape() as tape:
        y = model.apply(x)
    assert tape.gradient(y, [x, model.gain]) == [7, 3]


def test_named_tuples_and_registered_classes_keep_their_type():
    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, item):
            self.item = item

        def tree_flatten(self):
            return [self.item], None

        @classmethod
        def tree_unflatten(cls, _, items):
            return cls(*items)

    result = ad.grad(lambda p: p.y.item["z"] * p.x)(Point(Box({"z": 2.0, "a": 0.0}), 3.0))
    assert type(result) is Point and result.x == 2 and list(result.y.item.items()) == [("z", 3), ("a", 0)]


def test_a_container_that_holds_itself_is_refused():
    loop = [1.0]
    loop.append(loop)
    with pytest.raises(ValueError, match="holds itself"):
        ad.grad(lambda x: x[0])(loop)
