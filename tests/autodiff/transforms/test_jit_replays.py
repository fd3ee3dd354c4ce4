"""When a jitted function is replayed, when it runs eagerly, and what `ad.explain` says of that."""

import abc
import collections
import contextlib
import cProfile
import dataclasses
import enum
import functools
import logging
import math
import os
import pathlib
import re
import shutil
import subprocess
import sys
import time
import tracemalloc
import typing
import warnings
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.special

import autodiff as ad
from autodiff.transforms import jit_recordings

X = np.array([0.5, 1.5, 2.5])
LOGGER = logging.getLogger(__name__)
RNG = np.random.default_rng(0)
TABLE = np.ones((1_000_000, 3))
COUNT = 0
T = typing.TypeVar("T")


class Mode(enum.Enum):
    TRAIN = 1


@dataclasses.dataclass
class Config:
    widths: tuple[int, ...] = (3, 3)
    mode: Mode = Mode.TRAIN
    folder: pathlib.Path = pathlib.Path("runs")
    made: float = dataclasses.field(default_factory=time.time)
    pattern: re.Pattern = re.compile("w")
    dtype: typing.Any = np.float64


@dataclasses.dataclass(frozen=True)
class Options:
    rate: float = 1.0


class Module(abc.ABC, typing.Generic[T]):
    def __call__(self, x):
        return self.forward(x)

    @abc.abstractmethod
    def forward(self, x): ...


class Dense(Module[int]):
    def __init__(self, width):
        self.w = ad.Variable(RNG.normal(size=(width, width)) + np.random.normal())

    def forward(self, x):
        return ad.nn.relu(x @ self.w) / math.sqrt(len(x))


class Model(Module):
    def __init__(self):
        self.config, self.rng, self.seeds = Config(), ad.random.default_rng(0), np.random.default_rng(0)
        self.layers = [Dense(width) for width in self.config.widths]
        self.optimiser = ad.optim.Adam([layer.w for layer in self.layers])

    def forward(self, x):
        for layer in self.layers:
            x = ad.nn.dropout(layer(x), 0.5, self.rng) if self.config.mode is Mode.TRAIN else layer(x)
        return x.astype(self.config.dtype)

    def step(self, x):
        with ad.GradientTape() as tape:
            loss = ad.sum(self(x))
        self.optimiser.step(tape.gradient(loss, self.optimiser.variables))
        return loss

    def save(self):
        np.save(self.config.folder / str(time.time()), self.layers[0].w.numpy())


def logs(x):
    LOGGER.debug("shape %s", x.shape)
    LOGGER.warning("recording")
    print("recording", file=sys.stderr)
    if x.ndim > 1:
        warnings.warn("flat arrays only", stacklevel=2)
    return x


def ignores_errors(x):
    with np.errstate(all="ignore"), contextlib.nullcontext():
        return x * np.log(X)


def imports(x):
    import numpy
    from scipy import special

    return x * numpy.e * special.gamma(2.5)


def counts(x):
    global COUNT
    COUNT += 1
    return x


Pair = collections.namedtuple("Pair", "a b")
ORDINARY = {
    "a model": Model,
    "a training step": lambda: Model().step,
    "numpy on tensors": lambda: lambda x: np.sum(np.sin(x) * np.pi) + np.linalg.norm(np.stack([x, x])),
    "numpy on constants": lambda: lambda x: x * np.linspace(0, 1, 3) @ np.linalg.inv(np.eye(3)) * np.mean(X),
    "a seeded generator": lambda: lambda x: x + np.random.default_rng(0).normal(size=3),
    "numpy as a value": lambda: functools.partial(lambda xp, x: getattr(xp, "tanh")(x) * xp.pi, np),  # noqa: B009
    "ad as a value": lambda: functools.partial(lambda xp, x: xp.nn.softmax(xp.sin(x)), ad),
    "scipy's ufuncs": lambda: lambda x: scipy.special.expit(x) * scipy.special.gammaln(4.0),
    "scipy on constants": lambda: lambda x: x @ scipy.linalg.toeplitz(X) * scipy.special.logsumexp(X),
    "jax on constants": lambda: lambda x: x * jax.numpy.ones(3) * jax.tree.leaves([2.0])[0],
    "the standard library": lambda: lambda x: Pair(functools.reduce(ad.add, [x] * math.comb(3, 2)), sorted({1, 2})),
    "a dataclass made inside": lambda: lambda x: x * dataclasses.replace(Options(), rate=2.0).rate,
    "transforms": lambda: ad.vmap(ad.hessian(ad.checkpoint(lambda x: ad.cond(x > 1, ad.sin, ad.cos, x)))),
    "a jitted helper": lambda: ad.grad(lambda x, inner=ad.jit(Model()): ad.sum(inner(inner(x)))),  # noqa: B008
    "a custom gradient": lambda: ad.elementwise_grad(ad.custom_gradient(lambda x: (x, lambda grad: 2 * grad))),
    "a user's op": lambda: ad.define_op("Bessel", host=True)(lambda xp, x: scipy.special.j0(x)),
    "a jax function": lambda: ad.from_jax(lambda x: jax.nn.relu(x) + jax.numpy.sin(x)),
    "a graph": lambda: ad.trace(ad.sin, X),
    "a root": lambda: ad.implicit(lambda x, p: x**2 - p, np.sqrt),
    "a large array that it copies": lambda: lambda x: ad.sum(TABLE @ x),
    "a logger": lambda: logs,
    "context managers": lambda: ignores_errors,
    "imports": lambda: imports,
    "a count that it never reads": lambda: counts,
}


def counted(f):
    runs = []
    return ad.jit(lambda *args: runs.append(1) or f(*args)), runs


@pytest.fixture(autouse=True)
def on_numpy(registry):
    with ad.execution("numpy"):
        yield


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_code_is_replayed(name):
    f, runs = counted(ORDINARY[name]())
    for _ in range(6):
        f(X)
        RNG.normal(), np.random.normal()
    report = ad.explain(f, X)
    assert "eager" not in report, str(report)
    assert len(runs) <= (3 if "scipy" in name else 1)  # SciPy fills caches on its first calls


def test_a_function_that_only_fills_a_cache_is_replayed_from_its_second_call():
    table = functools.cache(lambda size: ad.exp(ad.arange(size) * 1.0))
    f, runs = counted(lambda x: x * table(len(x)))
    for _ in range(5):
        np.testing.assert_allclose(f(X), X * np.exp([0, 1, 2]))
    assert len(runs) == 2


def test_an_equal_number_is_no_change():
    state = {"rate": 0.5}
    f, runs = counted(lambda x: x * state["rate"])
    for _ in range(3):
        state["rate"] = float("0.5")
        f(X)
    assert len(runs) == 1


def bump(state, x):
    state.step += 1
    return x * state.step


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (functools.partial(lambda state, x: bump(state, x), SimpleNamespace(step=0)), "changes `"),
        (lambda x: x * RNG.normal(), "changes `RNG`"),
        (lambda x: x * time.time(), "can call `time.time`"),
        (lambda x: x * len(TABLE), "cheap to compare .* `TABLE`"),
        (lambda x, steps=iter(range(9)): x * next(steps), "range_iterator"),  # noqa: B008
        (lambda x: SimpleNamespace(x=x), "returns a new SimpleNamespace"),
    ],
)
def test_explain_says_why_it_runs_eagerly(f, reason):
    f = ad.jit(f)
    assert re.search(f"will run eagerly.*{reason}", ad.explain(f, X))
    f(X), f(X)
    assert re.search(rf"test_jit_replays\.py.* runs eagerly: it .*{reason}", ad.explain(f, X))


def test_eager_code_still_compiles_itself_and_still_takes_and_gives_tensors():
    f = ad.jit(lambda x, state: (bump(state, x).block_until_ready(), 1.0) if state.step > 2 else bump(state, x))
    state = SimpleNamespace(step=0)
    with ad.execution("xla"):
        for _ in range(5):
            f(X, state)
        before = ad.counters()
        assert [type(y) for y in f(X, state)] == [ad.Tensor] * 2
        assert ad.counters() == before._replace(xla_runs=before.xla_runs + 1)


def test_a_function_that_changes_state_still_cannot_read_a_placeholder():
    state = SimpleNamespace(step=0)
    f = ad.jit(lambda x: bump(state, x).sum().item())
    for _ in range(5):
        with pytest.raises(ad.TraceError, match="placeholders"):
            f(X)


def test_a_large_array_is_neither_copied_nor_compared_on_each_call():
    f = ad.jit(lambda x: x * len(TABLE))
    for _ in range(3):
        f(X)
    tracemalloc.start()
    f(X).numpy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < TABLE.nbytes / 100


def test_state_that_changes_before_every_call_makes_it_eager_for_a_while(monkeypatch):
    monkeypatch.setattr(jit_recordings, "EAGER_CALLS", 5)
    config = SimpleNamespace(rate=0)
    f, runs = counted(lambda x: x * config.rate)
    for config.rate in range(jit_recordings.RECORDINGS_IN_A_ROW + 1):
        assert f(1.0) == config.rate
    assert "reads `config`, which changes before every call" in ad.explain(f, 1.0)
    runs.clear()
    assert [f(1.0) for _ in range(20)] == [config.rate] * 20 and len(runs) == 4


@contextlib.contextmanager
def debugger():
    outer = sys.gettrace()
    sys.settrace(hook := lambda *event: None)
    try:
        yield
        assert sys.gettrace() is hook
    finally:
        sys.settrace(outer)


@pytest.mark.parametrize("tools", [[debugger], [cProfile.Profile], [debugger, cProfile.Profile]])
def test_it_is_right_under_a_debugger_and_a_profiler(tools):
    config = SimpleNamespace(rate=1)
    f, runs = counted(lambda x: x * config.rate)
    with contextlib.ExitStack() as stack:
        for tool in tools:
            stack.enter_context(tool())
        assert [f(1.0).item() for config.rate in (1, 1, 2, 2)] == [1, 1, 2, 2]
    assert len(runs) == 2 or len(tools) == 2


def test_numpy_may_be_installed_anywhere(tmp_path):
    folder = pathlib.Path(np.__path__[0])
    for part in filter(os.path.exists, (folder, folder.with_name("numpy.libs"))):
        with contextlib.suppress(OSError):
            (tmp_path / part.name).symlink_to(part)
        if not (tmp_path / part.name).exists():
            shutil.copytree(part, tmp_path / part.name)
    program = (
        f"import numpy as np, autodiff as ad; assert np.__file__.startswith({str(tmp_path)!r})\n"
        "f = ad.jit(lambda x: x * np.pi); assert f(1.0) == np.pi and 'eager' not in ad.explain(f, 1.0)"
    )
    path = os.pathsep.join([str(tmp_path), str(pathlib.Path(ad.__path__[0]).parent)])
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}, check=True)


def test_shapes_that_keep_changing_run_eagerly_until_one_stays():
    runs = []
    f = ad.jit(lambda x, scale: runs.append(1) or ad.sum(x * x) * scale)
    outer = ad.jit(lambda x: f(x, 1.0) + 1)
    for size in range(1, 7):
        assert f(np.ones(size), 2.0) == 2 * size
    before = ad.counters().compilations
    assert [f(np.ones(size), 2.0).item() for size in range(7, 30)] == list(range(14, 60, 2))
    assert ad.counters().compilations == before
    assert "keeps getting new shapes" in ad.explain(f, np.ones(30), 2.0)
    runs.clear()
    assert all(f(np.ones(31), 0.5) == 15.5 for _ in range(300)) and len(runs) == 257
    assert all(outer(np.ones(32)) == 33 for _ in range(5)) and len(runs) == 258


def test_a_sweep_over_sizes_that_repeats_each_is_always_replayed():
    runs = []
    f = ad.jit(lambda x: runs.append(1) or x + 1)
    with ad.execution("numpy"):
        for size in np.repeat(range(1, 11), 3):
            assert f(np.zeros(size)).tolist() == [1] * size
    assert len(runs) == 10


def test_settings_stay_python_numbers_while_shapes_keep_changing():
    @ad.jit
    def model(x, settings):
        for _ in range(settings["depth"]):
            x = x + 1
        return x * {1: 10.0, 2: 20.0}.get(settings["mode"], 1.0)

    with ad.execution("auto"):
        before = ad.counters().compilations
        for size in [*range(2, 20), *[20] * 40]:
            assert model(np.zeros(size), {"depth": 3, "mode": 2}).tolist() == [60.0] * size
        assert ad.counters().compilations - before <= 5


def test_a_count_may_be_a_tensor():
    two = ad.asarray(2)
    assert ad.scan(lambda c, _: (c * 2, None), ad.ones(1), length=two)[0].tolist() == [4]
    assert ad.nn.one_hot([1], two).tolist() == [[0, 1]]
    assert ad.nn.group_norm(ad.ones((1, 4)), None, None, two).tolist() == [[0] * 4]
