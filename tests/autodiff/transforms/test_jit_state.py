"""`ad.jit(f)(x)` returns what `f(x)` would, however Python state changes. The oracle is `f` itself.

Each case makes new state, and returns a function of `x` and one that changes the state from outside.
"""

import array
import collections
import contextlib
import contextvars
import dataclasses
import datetime
import enum
import functools
import importlib
import io
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats

import autodiff as ad

CASES = {}
INSTALLED = os.path.join(os.path.dirname(pd.__path__[0]), "model.py")


def case(make):
    CASES[make.__name__] = make
    return make


def nothing():
    pass


def setter(owner, name, value=2.0):
    return lambda: setattr(owner, name, value)


def module(source, name="settings"):
    made = types.ModuleType(name)
    exec(source, vars(made))
    return made


def changed_outside(name, make, read, change):
    """A case in which the function reads a number from an object."""

    def build():
        state = make()
        return (lambda x: x * read(state)), lambda: change(state)

    CASES[name] = build


def changed_inside(name, make, advance):
    """A case in which the function gets a number from an object, and so changes it."""
    changed_outside(name, make, advance, lambda state: None)


def first(items):
    return next(iter(items))


def put(key, value=2):
    return lambda state: operator.setitem(state, key, value)


def read_only():
    owner = np.ones(2)
    view = owner[:]
    owner.flags.writeable = False
    return owner, view


def owner_only():
    owner, view = read_only()
    return SimpleNamespace(owner=owner, write=lambda: view.fill(2))


class Slotted:
    __slots__ = ("other", "rate")


class Listed(list):
    def __iter__(self):
        return iter(())


@dataclasses.dataclass
class Config:
    rate: float = 1.0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    rates: list


class Weighted(ad.Variable):
    decay = 1.0


for row in [
    ("list", lambda: [1], sum, lambda s: s.append(2)),
    ("empty_list", list, len, lambda s: s.append(2)),
    ("neighbouring_lists", lambda: ([1, 2], [3]), lambda s: len(s[0]), lambda s: s[1].insert(0, s[0].pop())),
    ("list_subclass", lambda: Listed([1]), lambda s: s[0], put(0)),
    ("nested", lambda: {"a": [({"b": 1},)]}, lambda s: s["a"][0][0]["b"], lambda s: s["a"][0][0].update(b=2)),
    ("new_key", dict, lambda s: s.get("rate", 1), put("rate")),
    ("renamed_key", lambda: {"a": 2}, lambda s: s.get("a", 1), lambda s: s.update(b=s.pop("a"))),
    ("dict_order", lambda: {1: 0, 2: 0}, first, lambda s: s.update({1: s.pop(1)})),
    ("ordered_dict", lambda: collections.OrderedDict({1: 0, 2: 0}), first, lambda s: s.move_to_end(1)),
    ("dict_view", lambda: {"a": [1]}.values(), lambda s: first(s)[0], lambda s: put(0)(first(s))),
    ("default_factory", lambda: collections.defaultdict(int), lambda s: s.default_factory() == 0,
     lambda s: setattr(s, "default_factory", list)),
    ("user_dict", lambda: collections.UserDict(a=1), lambda s: s["a"], put("a")),
    ("user_list", lambda: collections.UserList([1]), lambda s: s[0], put(0)),
    ("chain_map", lambda: collections.ChainMap({}, {"a": 1}), lambda s: s["a"], put("a")),
    ("counter", lambda: collections.Counter("a"), lambda s: s.total(), lambda s: s.update("b")),
    ("deque", lambda: collections.deque([1, 2]), first, lambda s: s.rotate()),
    ("set", lambda: {1}, sum, lambda s: s.add(2)),
    ("bytearray", lambda: bytearray([1]), sum, put(0)),
    ("memoryview", lambda: memoryview(bytearray([1])), sum, put(0)),
    ("array_module", lambda: array.array("d", [1]), sum, put(0)),
    ("string_io", io.StringIO, lambda s: len(s.getvalue()), lambda s: s.write("a")),
    ("sign_of_zero", lambda: [0.0], lambda s: math.copysign(1, s[0]), put(0, -0.0)),
    ("int_to_bool", lambda: [1], lambda s: s[0] is True, put(0, True)),
    ("array", lambda: np.ones(3), lambda s: s, put(1)),
    ("strided_array", lambda: np.ones(6)[::2], lambda s: s, lambda s: s.base.fill(2)),
    ("fortran_array", lambda: np.ones((2, 3), order="F"), lambda s: s, put((0, 1))),
    ("array_shape", lambda: np.ones((2, 3)), len, lambda s: s.resize((3, 2), refcheck=False)),
    ("bfloat16_array", lambda: np.ones(2, ad.bfloat16), lambda s: float(s[0]), put(0)),
    ("object_array", lambda: np.array([[1], None], object), lambda s: s[0][0], lambda s: put(0)(s[0])),
    ("record", lambda: np.ones(1, [("a", float)])[0], lambda s: s["a"], put("a")),
    ("mask", lambda: np.ma.array([1.0, 2.0], mask=False), lambda s: s.sum(), put(0, np.ma.masked)),
    ("read_only_array", owner_only, lambda s: s.owner, lambda s: s.write()),
    ("large_array", lambda: np.ones(1_000_000), lambda s: s[-1], put(-1)),
    ("long_list", lambda: [1] * 200_000, lambda s: s[-1], put(-1)),
    ("sparse_array", lambda: scipy.sparse.eye_array(2).tocsr(), lambda s: s.toarray(), put((0, 0))),
    ("series", lambda: pd.Series([1.0]), lambda s: s.sum(), put(0)),
    ("data_frame", lambda: pd.DataFrame({"a": [1.0]}), lambda s: s["a"].to_numpy(), put("a")),
    ("dataclass", Config, lambda s: s.rate, lambda s: setattr(s, "rate", 2)),
    ("asdict", Config, lambda s: sum(dataclasses.asdict(s).values()), lambda s: setattr(s, "rate", 2)),
    ("frozen_dataclass", lambda: Frozen([1]), lambda s: s.rates[0], lambda s: put(0)(s.rates)),
    ("vars", lambda: SimpleNamespace(a=1), lambda s: sum(vars(s).values()), lambda s: setattr(s, "b", 2)),
    ("computed_name", lambda: SimpleNamespace(a1=1), lambda s: getattr(s, f"a{1}"), lambda s: setattr(s, "a1", 2)),
    ("new_attribute", SimpleNamespace, lambda s: hasattr(s, "a"), lambda s: setattr(s, "a", 2)),
    ("deleted_attribute", lambda: Config(3), lambda s: s.rate, lambda s: delattr(s, "rate")),
    ("replaced_dict", Config, lambda s: s.rate, lambda s: setattr(s, "__dict__", {"rate": 2})),
    ("replaced_class", lambda: type("A", (), {"a": 1})(), lambda s: s.a,
     lambda s: setattr(s, "__class__", type("B", (), {"a": 2}))),
    ("base_class", lambda: type("B", (type("A", (), {"a": 1}),), {}), lambda s: s.a,
     lambda s: setattr(s.__base__, "a", 2)),
    ("metaclass", lambda: type("M", (type,), {"a": 1})("A", (), {}), lambda s: s.a, lambda s: setattr(type(s), "a", 2)),
    ("empty_slot", Slotted, lambda s: getattr(s, "rate", 1), lambda s: setattr(s, "rate", 2)),
    ("thread_local", threading.local, lambda s: getattr(s, "a", 1), lambda s: setattr(s, "a", 2)),
    ("context_variable", lambda: contextvars.ContextVar("a", default=1), lambda s: s.get(), lambda s: s.set(2)),
    ("event", threading.Event, lambda s: s.is_set(), lambda s: s.set()),
    ("lock", threading.Lock, lambda s: s.locked(), lambda s: s.acquire()),
    ("mock", lambda: mock.Mock(return_value=1), lambda s: s(), lambda s: setattr(s, "return_value", 2)),
    ("logger_level", lambda: logging.Logger("a"), lambda s: s.level, lambda s: s.setLevel(2)),
    ("partial", lambda: functools.partial(dict, a=1), lambda s: s()["a"], lambda s: s.keywords.update(a=2)),
    ("bound_method", lambda: {"a": 1}.get, lambda s: s("a"), lambda s: put("a")(s.__self__)),
    ("function_attribute", lambda: lambda: 0, lambda s: getattr(s, "a", 1), lambda s: setattr(s, "a", 2)),
    ("jitted_attribute", lambda: ad.jit(abs), lambda s: getattr(s, "a", 1), lambda s: setattr(s, "a", 2)),
    ("defaults", lambda: lambda a=1: a, lambda s: s(), lambda s: setattr(s, "__defaults__", (2,))),
    ("keyword_defaults", lambda: lambda *, a=1: a, lambda s: s(), lambda s: s.__kwdefaults__.update(a=2)),
    ("replaced_code", lambda: lambda: 1, lambda s: s(), lambda s: setattr(s, "__code__", (lambda: 2).__code__)),
    ("module", lambda: module("a = 1"), lambda s: s.a, lambda s: setattr(s, "a", 2)),
    ("module_vars", lambda: module("a1 = 1"), lambda s: vars(s)[f"a{1}"], lambda s: setattr(s, "a1", 2)),
    ("module_function", lambda: module("a = 1\nget = lambda: a"), lambda s: s.get(), lambda s: setattr(s, "a", 2)),
    ("module_getattr", lambda: module("t = {'a': 1}\n__getattr__ = lambda n: t[n]"), lambda s: s.a,
     lambda s: put("a")(s.t)),
    ("globals", lambda: module("a = 1\nget = lambda: globals()['a']").get, lambda s: s(),
     lambda s: put("a")(s.__globals__)),
    ("eval", lambda: module("a = 1\nget = lambda: eval('a')").get, lambda s: s(), lambda s: put("a")(s.__globals__)),
    ("introspection", lambda: module("a = 1\nget = lambda: 0").get, lambda s: s.__globals__["a"],
     lambda s: put("a")(s.__globals__)),
    ("shadowed_builtin", lambda: module("get = lambda: abs(-1)").get, lambda s: s(),
     lambda s: put("abs", float)(s.__globals__)),
    ("variable_subclass", lambda: Weighted(1.0), lambda s: s * s.decay, lambda s: setattr(s, "decay", 2)),
    ("variable_name", lambda: ad.Variable(1.0, name="a"), lambda s: len(s.name), lambda s: setattr(s, "name", "ab")),
    ("generator_state", lambda: ad.random.default_rng(0), lambda s: s.random(),
     lambda s: setattr(s, "state", ad.random.default_rng(1).state)),
    ("token", ad.CancellationToken, lambda s: s.cancelled, lambda s: s.cancel()),
]:  # fmt: skip
    changed_outside(*row)


def counting():
    yield from range(99)


for row in [
    ("pop", lambda: list(range(99)), lambda s: s.pop()),
    ("log_that_it_reads", list, lambda s: s.append(0) or len(s)),
    ("default_dict", lambda: collections.defaultdict(int), lambda s: s[len(s)] + len(s)),
    ("rotation", lambda: collections.deque([1, 2, 3]), lambda s: s.rotate() or s[0]),
    ("array_in_place", lambda: np.ones(2), lambda s: np.add(s, 1, out=s)),
    ("iterator", lambda: iter(range(99)), next),
    ("count", itertools.count, next),
    ("cycle", lambda: itertools.cycle([1, 2, 3]).__next__, lambda s: s()),
    ("generator", counting, next),
    ("numpy_generator", lambda: np.random.default_rng(0), lambda s: s.normal()),
    ("spawned_generator", lambda: np.random.default_rng(0), lambda s: s.spawn(1)[0].normal()),
    ("random_state", lambda: np.random.RandomState(0), lambda s: s.randn()),
    ("global_numpy", lambda: np.random.seed(0), lambda s: np.random.normal()),
    ("global_numpy_by_name", lambda: np.random.seed(0) or "mal", lambda s: getattr(np.random, "nor" + s)()),
    ("global_numpy_as_a_value", lambda: np.random.seed(0) or np, lambda s: s.random.rand()),
    ("scipy_stats", lambda: np.random.seed(0), lambda s: scipy.stats.norm.rvs()),
    ("random_module", lambda: random.seed(0), lambda s: random.random()),
    ("random_instance", lambda: random.Random(0), lambda s: s.gauss()),
    ("seed_from_numpy", lambda: np.random.default_rng(0), lambda s: ad.random.default_rng(s).random()),
    ("mutable_default", lambda: lambda seen=[]: seen.append(0) or len(seen), lambda s: s()),
]:
    changed_inside(*row)


@case
def class_default():
    class Model:
        training = True

        def forward(self, x):
            return x * (0.5 if self.training else 1.0)

    model = Model()
    return model.forward, setter(model, "training", False)


@case
def attribute_in_an_operator():
    class Scale:
        def __init__(self):
            self.rate = 1.0

        def __matmul__(self, x):
            return self.rate * x

    scale = Scale()
    return (lambda x: scale @ x), setter(scale, "rate")


@case
def property_and_descriptor():
    table = {"rate": 1.0}

    class Lookup:
        def __get__(self, instance, owner):
            return table["rate"]

    class Model:
        rate = Lookup()
        twice = property(lambda self: 2 * self.rate)

    return (lambda x: x * Model().twice), lambda: table.update(rate=2.0)


@case
def replaced_method():
    class Model:
        def __call__(self, x):
            return x

    return Model(), setter(Model, "__call__", lambda self, x: 2 * x)


@case
def cached_property():
    class Model:
        base = 1.0
        rate = functools.cached_property(lambda self: ad.exp(self.base))

    model = Model()
    return (lambda x: x * model.rate), lambda: (vars(model).clear(), setattr(model, "base", 2.0))


@case
def enum_member():
    mode = enum.Enum("Mode", "A B")
    state = SimpleNamespace(mode=mode.A)
    return (lambda x: x * state.mode.value), setter(state, "mode", mode.B)


@case
def mapping_proxy():
    table = {"rate": 1.0}
    proxy = types.MappingProxyType(table)
    return (lambda x: x * proxy["rate"]), lambda: table.update(rate=2.0)


@case
def lru_cache_cleared():
    config = Config()
    rate = functools.lru_cache(4)(lambda: config.rate)
    rate()
    return (lambda x: x * rate()), lambda: (setattr(config, "rate", 2.0), rate.cache_clear(), rate())


@case
def lru_cache_of_an_array():
    table = functools.lru_cache(4)(np.ones)
    table(2)
    return (lambda x: x * table(2)), lambda: table(2).fill(2)


@case
def single_dispatch():
    rate = functools.singledispatch(lambda item: 1.0)
    return (lambda x: x * rate("a")), lambda: rate.register(str, lambda item: 2.0)


@case
def weak_reference():
    held = [Config()]
    reference = weakref.ref(held[0])
    return (lambda x: x * (1 if reference() else 2)), held.clear


@case
def weak_proxy():
    config = Config()
    proxy = weakref.proxy(config)
    return (lambda x: x * proxy.rate), setter(config, "rate")


@case
def environment():
    os.environ.pop("JIT_TEST_RATE", None)
    return (lambda x: x * float(os.getenv("JIT_TEST_RATE", "1"))), lambda: os.environ.update(JIT_TEST_RATE="2")


@case
def import_inside():
    sys.modules["jit_test_settings"] = settings = module("rate = 1.0")

    def f(x):
        from jit_test_settings import rate

        return x * rate

    return f, setter(settings, "rate")


@case
def import_by_name():
    sys.modules["jit_test_settings"] = settings = module("rate = 1.0")
    return (lambda x: x * importlib.import_module("jit_test_settings").rate), setter(settings, "rate")


@case
def file():
    with open("rate.txt", "w") as stream:
        stream.write("1")
    return (lambda x: x * np.loadtxt("rate.txt")), lambda: np.savetxt("rate.txt", [2])


@case
def context_manager():
    config = Config()

    @contextlib.contextmanager
    def rate():
        yield config.rate

    def f(x):
        with rate() as now:
            return x * now

    return f, setter(config, "rate")


@case
def another_thread():
    config = Config()

    def rate():
        return config.rate

    def f(x):
        with ThreadPoolExecutor(1) as pool:
            return x * pool.submit(rate).result()

    return f, setter(config, "rate")


@case
def through_transforms():
    config = Config()
    inner = ad.checkpoint(lambda x: ad.scan(lambda c, _: (c * config.rate, None), x, ad.ones(2))[0])
    return ad.grad(inner), setter(config, "rate")


@case
def inner_jit_that_is_replayed():
    config = Config()
    inner = ad.jit(lambda x: x * config.rate)
    inner(ad.ones(()))
    return (lambda x: inner(x) + 1), setter(config, "rate")


@case
def inner_jax_function():
    config = Config()
    inner = ad.from_jax(lambda x: x * config.rate)
    inner(ad.ones(()))
    return (lambda x: inner(x) + 1), setter(config, "rate")


@case
def kernel_defined_again():
    config, op = Config(), ad.define_op("Rate")(lambda xp, x: x)
    ad.define_op("Rate")(lambda xp, x: x * config.rate)
    op(ad.ones(()))
    return (lambda x: op(x)), setter(config, "rate")


@case
def dict_that_it_also_writes():
    state = {"rate": 1.0}

    def f(x):
        state["shape"] = x.shape
        return x * state["rate"]

    return f, lambda: state.update(rate=2.0)


@case
def own_counter():
    state = SimpleNamespace(step=0)

    def f(x):
        state.step += 1
        return x * (10 if state.step == 6 else 1)

    return f, nothing


@case
def counter_that_a_helper_reads():
    count = 0

    def rate():
        return count

    def f(x):
        nonlocal count
        count += 1
        return x * rate()

    return f, nothing


@case
def log_that_a_helper_reads():
    log = []

    def rate():
        return len(log)

    return (lambda x: log.append(0) or x * rate()), nothing


@case
def log_that_is_read_only_later():
    log, config = [], Config(0)

    def rate():
        return len(log)

    return (lambda x: log.append(0) or (x * rate() if config.rate else x)), setter(config, "rate")


@case
def state_that_it_changes_only_later():
    state = SimpleNamespace(counting=False, step=0)

    def f(x):
        state.step += state.counting
        return x * state.step

    return f, setter(state, "counting", True)


@case
def rebound_tensor():
    state = {"w": ad.ones(())}

    def f(x):
        state["w"] = state["w"] - 0.1 * x
        return state["w"]

    return f, nothing


@case
def tensor_sent_to_a_generator():
    def totals(total=0):
        while True:
            total = total + (yield total)

    next(running := totals())
    return (lambda x: running.send(x * 2)), nothing


@case
def state_beside_a_variable():
    w, state = ad.Variable(1.0), {"last": 0.0}

    def f(x):
        before, state["last"] = state["last"], w.assign_add(x) * 2
        return before + w

    return f, nothing


@case
def error_after_a_change():
    state = {"w": ad.ones(()), "calls": 0}

    def step(x):
        state.update(w=state["w"] * 2 + x, calls=state["calls"] + 1)
        if state["calls"] == 2:
            raise KeyError
        return state["w"]

    return step, nothing


@pytest.fixture(autouse=True)
def private_state(registry, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JIT_TEST_RATE", "1")
    monkeypatch.setitem(sys.modules, "jit_test_settings", None)
    with ad.execution("numpy"):
        yield


def results(make, wrap):
    f, change = make()
    f, found = wrap(f), []
    for step in range(8):
        if step == 3:
            change()
        with contextlib.suppress(KeyError):
            found.append(f(ad.ones(()) + step).tolist())
    return found


@pytest.mark.parametrize("name", CASES)
def test_it_returns_what_the_function_would(name):
    assert results(CASES[name], ad.jit) == results(CASES[name], lambda f: f)


@pytest.mark.parametrize(
    "fresh",
    [
        time.perf_counter,
        lambda: time.time_ns() % 10**12,
        functools.partial(time.monotonic),
        lambda: datetime.datetime.now().microsecond,
        lambda: int.from_bytes(os.urandom(6)),
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        lambda: scipy.sparse.random_array((9, 9), density=0.5).sum(),
    ],
)
def test_clocks_and_entropy_are_read_on_each_call(fresh):
    f = ad.jit(lambda x: x * fresh())
    assert len({f(1.0).item() for _ in range(6)}) == 6


def descend(p, x):
    p["w"] = p["w"] - 0.5 * x
    return p["w"]


def descend_in_place(p, x):
    p["w"] -= 0.5 * x
    return p["w"] * 1


def step_count(p, x):
    p[0]["n"] += 1
    return p[0]["n"] * x


def set_rate(config, x):
    config.rate = config.rate * 2 + x
    return config.rate


def reorder(p, x):
    p.move_to_end(first(p))
    return first(p.values()) * x


@pytest.mark.parametrize(
    ("f", "make"),
    [
        (descend, lambda: {"w": ad.ones(2), "b": 1.0}),
        (descend, lambda: {"w": np.ones(2)}),
        (descend_in_place, lambda: {"w": np.ones(2)}),
        (step_count, lambda: ({"n": 0},)),
        (set_rate, Config),
        (set_rate, lambda: SimpleNamespace(rate=1.0)),
        (reorder, lambda: collections.OrderedDict(a=1.0, b=2.0, c=3.0)),
        (lambda p, x: p.append(x * len(p)) or sum(p), list),
        (lambda p, x: p.pop() * x, lambda: [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]),
        (lambda p, x: p.pop(min(p)) * x, lambda: dict(enumerate(range(6)))),
        (lambda p, x: p.add(len(p)) or len(p) * x, set),
        (lambda p, x: p.normal() * x, lambda: np.random.default_rng(0)),
        (lambda p, x: next(p) * x, itertools.count),
    ],
)
def test_what_it_does_to_an_argument_reaches_the_caller(f, make):
    def run(f):
        argument = make()
        return [f(argument, ad.ones(())).tolist() for _ in range(6)]

    assert run(ad.jit(f)) == run(f)


def test_entries_that_it_leaves_alone_stay_the_callers_own():
    p = {"w": 1.0, "b": (kept := np.ones(2)), "n": 3}
    ad.jit(descend)(p, 1.0)
    assert list(p) == ["w", "b", "n"] and p["b"] is kept and type(p["n"]) is int and p["w"] == 0.5


def test_changing_an_argument_that_it_also_has_by_another_name_is_refused():
    p = {"w": 1.0}
    for call in (
        lambda: ad.jit(lambda a, b: descend(a, 1.0) + b["w"])(p, p),
        lambda: ad.jit(lambda a: descend(a, 1.0) + p["w"])(p),
    ):
        with pytest.raises(ad.TraceError, match="reach in another way"):
            call()
    assert p == {"w": 1.0}


def test_the_class_of_a_container_argument_is_guarded():
    class Pair(collections.namedtuple("Pair", "a b")):
        rate = 1.0

    f = ad.jit(lambda p: p.a * p.rate)
    f(Pair(1.0, 1.0))
    Pair.rate = 2.0
    assert f(Pair(1.0, 1.0)) == 2


def test_static_arguments_that_are_equal_but_differ_are_told_apart():
    @dataclasses.dataclass(frozen=True)
    class Named:
        name: str
        rate: float = dataclasses.field(compare=False)

    f = ad.jit(lambda x, c: x * math.copysign(getattr(c, "rate", 1), getattr(c, "rate", c)), static_argnums=1)
    assert [f(1.0, c).item() for c in (Named("a", 2), Named("a", 3), 0.0, -0.0)] == [2, 3, 1, -1]


def test_an_object_that_it_returns_is_new_on_each_call_and_holds_real_tensors():
    f = ad.jit(lambda x: SimpleNamespace(y=2 * x))
    assert [result.y.item() for result in [f(float(x)) for x in range(5)]] == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("outer", [lambda f: f, ad.jit, ad.checkpoint])
def test_gradients_pass_through_the_state_that_it_rebinds(outer):
    state = {}

    @ad.jit
    def multiply(x):
        state["product"] = state["product"] * x

    def power(x):
        state["product"] = 1.0
        for _ in range(5):
            multiply(x)
        return state.pop("product")

    assert [ad.grad(outer(power))(2.0).item() for _ in range(2)] == [80, 80]


def test_a_model_is_guarded_wherever_it_is_installed():
    source = "class Model:\n rate = 1.0\n def __call__(self, x): return x * self.rate * GAIN\nGAIN = 1.0"
    package = module(compile(source, INSTALLED, "exec"), "model")
    f = ad.jit(model := package.Model())
    found = [f(1.0).item()]
    for owner, name in [(model, "rate"), (package, "GAIN")]:
        setattr(owner, name, 2.0)
        found.append(f(1.0).item())
    assert found == [1, 2, 4]


def test_a_traceback_keeps_the_frames_of_a_model_wherever_it_is_installed():
    with pytest.raises(ZeroDivisionError) as info:
        ad.jit(module(compile("f = lambda x: 1 / 0", INSTALLED, "exec"), "model").f)(1.0)
    assert str(info.traceback[-1].path) == INSTALLED
