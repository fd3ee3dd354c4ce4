import collections
import dataclasses
import functools
import pickle

import numpy as np
import pytest

import autodiff as ad


class Dense:
    __slots__ = ("bias", "unset", "weight")

    def __init__(self, value):
        self.weight, self.bias = ad.Variable([value]), ad.Variable(0.0)

    def __call__(self, x):
        return ad.sum(self.weight * x) + self.bias


class Network:
    def __init__(self):
        self.forward = ad.jit(self.run)
        self.blocks = [Dense(2.0), Dense(3.0)]
        self.heads = {"tied": self.blocks[0].weight, "owner": self, "losses": [0.5] * 100}
        self.mean = ad.Variable(1.0, trainable=False)
        self.table, self.rng, self.library = ad.ones(2), ad.random.default_rng(0), np

    def run(self, x):
        return self.blocks[1](self.blocks[0](x * self.mean)) + self.heads["tied"][0]


NAMES = ["blocks.0.bias", "blocks.0.weight", "blocks.1.bias", "blocks.1.weight"]


def gradient(loss, sources):
    with ad.GradientTape() as tape:
        value = loss()
    return tape.gradient(value, sources)


def test_shared_weights_count_once_and_cycles_are_safe():
    model = Network()
    model.optimiser = ad.optim.SGD(model, 1.0)
    gradients = gradient(lambda: model.forward(1.0), model)
    assert list(ad.variables(model)) == list(gradients) == NAMES
    assert [g.tolist() for g in gradients.values()] == [3, [4], 1, [2]]
    model.optimiser.step(gradients)
    assert model.heads["tied"].tolist() == [-2] and model.mean == 1
    assert list(ad.variables(model, trainable_only=False))[4:7] == ["mean", "rng.state", "optimiser.steps"]


def test_every_kind_of_holder_is_searched():
    a, b, c, d, e, f = (ad.Variable(1.0) for _ in range(6))

    class Holder:
        shared = f

    model = Holder()
    model.closure, model.partial = lambda: a, functools.partial(print, end=b)
    model.pair, model.queue = collections.namedtuple("Pair", "left right")(c, 1), collections.deque([{7: d}])
    model.members, model.e = {e}, e
    assert set(ad.variables(model)) == {"closure.a", "partial.end", "pair.left", "queue.0.7", "e", "shared"}
    with pytest.raises(TypeError, match="is a set"):
        ad.variables({"layers": {a}})
    with pytest.raises(ValueError, match=r"both be named 'a\.b'"):
        ad.variables({"a.b": a, "a": {"b": b}})
    chain = [a]
    for _ in range(5000):
        chain = [chain]
    assert list(ad.variables(chain).values()) == [a]


def test_models_among_containers_stand_for_their_variables():
    first, second, scale = Dense(2.0), Dense(3.0), ad.Variable(1.0)
    second.bias = first.bias
    optimiser = ad.optim.SGD([first, second, scale], 1.0)
    gradients = gradient(lambda: second(first(scale)), [first, second, scale])
    assert ad.tree_map(lambda g: g.tolist(), gradients) == [{"bias": 4, "weight": [3]}, {"weight": [2]}, 6]
    optimiser.step(gradients)
    optimiser.step(dict(zip(ad.variables([first, second, scale]), ad.tree_leaves(gradients))))
    assert first.bias == -8
    with pytest.raises(ValueError, match=r"None is named '1\.weight'"):
        optimiser.step([gradients[0], {}, 1.0])


def test_a_dataclass_that_cannot_hold_its_gradient_goes_by_name():
    @dataclasses.dataclass
    class Norm:
        scale: ad.Variable
        mean: ad.Variable
        eps: float = 0.5

    layer = Norm(ad.Variable(2.0), ad.Variable(1.0, trainable=False))
    gradients = gradient(lambda: layer.scale * (layer.mean + layer.eps), layer)
    ad.optim.SGD(layer, 1.0).step(gradients)
    assert gradients == {"scale": 1.5} and layer.scale == 0.5


def test_errors_name_the_cause():
    model = Dense(1.0)
    with pytest.raises(ad.GradientError, match=r"'bias'.*never read"):
        gradient(lambda: model.weight * 2, model)
    with pytest.raises(ad.GradientError, match="holds none"):
        gradient(lambda: model.weight * 2, object())


def test_tree_functions_keep_order():
    tree = {"z": [1, None, (2,)], "a": 3}
    leaves, structure = ad.tree_flatten(tree)
    assert leaves == ad.tree_leaves(tree) == [1, 2, 3]
    assert list(ad.tree_unflatten(structure, "xyz").items()) == [("z", ["x", None, ("y",)]), ("a", "z")]
    assert ad.tree_leaves(tree, is_leaf=lambda x: isinstance(x, list)) == [tree["z"], 3]
    with pytest.raises(ValueError, match="3 leaves"):
        ad.tree_unflatten(structure, [1])


def test_a_pickled_generator_names_only_what_is_public():
    rng = ad.random.default_rng(0)
    data = pickle.dumps(rng)
    assert b"_State" not in data and b"tape" not in data
    assert pickle.loads(data).random(3).tolist() == rng.random(3).tolist()


def test_a_dict_with_shared_or_frozen_variables_goes_by_name():
    w, mean = ad.Variable(2.0), ad.Variable(3.0, trainable=False)
    for model in ({"in": {"w": w}, "out": w}, {"in": {"w": w}, "mean": mean}):
        gradients = gradient(lambda: w * mean, model)
        ad.optim.AdamW(model, 0.5).step(gradients)
        assert gradients == {"in.w": 3} and mean == 3
    with ad.GradientTape(persistent=True) as tape:
        loss = w * mean
    ad.optim.SGD(model, 1.0).step(tape.gradient(loss, model, unconnected="zero"))
    with ad.GradientTape() as tape:
        tape.watch(model)
        loss = w * mean
    assert tape.gradient(loss, model) == {"in": {"w": 3}, "mean": w} and w < -2
