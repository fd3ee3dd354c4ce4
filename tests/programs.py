"""Random programs, with reads, branches and in-place writes, that run on autodiff, NumPy and JAX alike.

A program is a list of steps over a growing pool of float64 tensors. Every axis has size 3 or 1, so any two tensors
broadcast and any step applies to any of them. Values stay moderate, and kinks sit at odd thresholds, so that
rounding cannot change which side of one a value is on.
"""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import autodiff as ad

SHAPES = [(3,), (3, 3), (), (3, 1)]


def square(xp, x):
    return xp.broadcast_to(x, (3, 3))


# Each takes the namespace, two tensors and a Python number.
OPS = {
    "add": lambda xp, x, y, c: x + y,
    "subtract": lambda xp, x, y, c: x - y,
    "multiply": lambda xp, x, y, c: x * xp.tanh(y),
    "divide": lambda xp, x, y, c: x / (1 + y * y),
    "scale": lambda xp, x, y, c: c * x,
    "shift": lambda xp, x, y, c: c - x,
    "negate": lambda xp, x, y, c: -x,
    "copy": lambda xp, x, y, c: +x,
    "sin": lambda xp, x, y, c: xp.sin(x),
    "exp": lambda xp, x, y, c: xp.exp(xp.cos(x)),
    "log": lambda xp, x, y, c: xp.log(1 + x**2),
    "sqrt": lambda xp, x, y, c: xp.sqrt(x * x + 0.5),
    "power": lambda xp, x, y, c: (1.5 + xp.sin(x)) ** xp.tanh(y),
    "abs": lambda xp, x, y, c: xp.abs(x - 0.1371),
    "maximum": lambda xp, x, y, c: xp.maximum(x, y + 0.2137),
    "clip": lambda xp, x, y, c: xp.clip(x, -0.4113, 0.7319),
    "where": lambda xp, x, y, c: xp.where(x > 0.1731, xp.sin(x), y),
    "sum": lambda xp, x, y, c: xp.sum(x) / 3,
    "mean": lambda xp, x, y, c: xp.mean(square(xp, x), axis=1, keepdims=True),
    "max": lambda xp, x, y, c: xp.max(square(xp, x), axis=0),
    "prod": lambda xp, x, y, c: xp.prod(xp.cos(square(xp, x)), axis=-1),
    "cumsum": lambda xp, x, y, c: xp.cumsum(square(xp, x), axis=0) / 2,
    "matmul": lambda xp, x, y, c: square(xp, x) @ xp.tanh(square(xp, y)) / 2,
    "matvec": lambda xp, x, y, c: xp.sin(square(xp, x)) @ square(xp, y)[1] / 2,
    "transpose": lambda xp, x, y, c: square(xp, x).T,
    "broadcast": lambda xp, x, y, c: square(xp, x),
    "reshape": lambda xp, x, y, c: xp.reshape(xp.reshape(square(xp, x), (9,))[1:7:2], (3, 1)),
    "flip": lambda xp, x, y, c: square(xp, x)[::-1],
    "row": lambda xp, x, y, c: square(xp, x)[int(c * 4) % 3],
    "element": lambda xp, x, y, c: square(xp, x)[int(c * 4) % 3, -1],
    "gather": lambda xp, x, y, c: square(xp, x)[np.array([2, 0, 2]), np.array([1, -1, 1])],
    "gather by value": lambda xp, x, y, c: square(xp, x)[xp.where(square(xp, y)[0] > 0.1913, 2, 0)],
    "concat": lambda xp, x, y, c: xp.concat([square(xp, x)[:1], square(xp, y)[1:]]),
    "stack": lambda xp, x, y, c: xp.stack([xp.mean(x), xp.mean(y), xp.mean(x) * c]),
    "array": lambda xp, x, y, c: x * np.array([0.5, -1.0, c]),
    "zeros": lambda xp, x, y, c: xp.zeros((3, 3)),
}
# Keys for the first axis, by the rank of the tensor that is written.
KEYS = {
    0: [...],
    1: [0, -1, slice(1, 3), slice(None, None, -2), np.array([2, 0]), np.array([True, False, True]), ...],
    2: [1, (2, 0), (slice(None), 0), (slice(0, 2), -1), (np.array([1, 2]), np.array([0, 0])), slice(None, None, 2)],
}
WRITES = ["set", "set number", "add at", "+=", "*="]
READS = ["read", "branch", "drop"]


class Step(NamedTuple):
    name: str
    x: int  # how far from the end of the pool
    y: int
    choice: int


def programs(max_steps=20, reads=True):
    """A strategy for programs. Without `reads` they can run on placeholders."""
    kinds = [st.sampled_from(list(OPS))] * 4 + [st.sampled_from(WRITES)] * 2 + [st.sampled_from(READS)] * reads
    names = st.sampled_from(kinds).flatmap(lambda kind: kind)
    steps = st.builds(Step, names, st.integers(0, 5), st.integers(0, 5), st.integers(0, 6))
    return st.lists(steps, min_size=max_steps // 3, max_size=max_steps)


def arguments(seed):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.uniform(-1.5, 1.5, shape)) for shape in SHAPES]


class Autodiff:
    """Really writes in place, reads, and branches in Python."""

    xp = ad

    def fresh(self, x):
        return ad.array(x)

    def set(self, x, key, values):
        x[key] = values
        return x

    def update(self, x, function, values):
        return {operator.add: operator.iadd, operator.mul: operator.imul}[function](x, values)

    def read(self, x):
        return x.numpy()

    def branch(self, condition, if_true, if_false):
        return if_true() if condition else if_false()


class Functional:
    """The same meanings, for a library whose arrays are treated as immutable."""

    def __init__(self, xp):
        self.xp = xp

    def fresh(self, x):
        return x

    read = fresh

    def set(self, x, key, values):
        if self.xp is jnp:
            return jnp.asarray(x).at[key].set(values)
        x = np.array(x)
        x[key] = values
        return x

    def update(self, x, function, values):
        return function(x, values)

    def branch(self, condition, if_true, if_false):
        return self.xp.where(condition, if_true(), if_false())


AUTODIFF, NUMPY, JAX = Autodiff(), Functional(np), Functional(jnp)


def _fitted(xp, y, shape):
    """Values of this shape that depend on `y`."""
    return xp.reshape(xp.reshape(square(xp, y), (9,))[: int(np.prod(shape))], shape)


def run(program, dialect, inputs):
    """A vector of three numbers that depends on the whole pool, and the list of values that were read."""
    xp, pool, seen = dialect.xp, [dialect.fresh(x) for x in inputs], []
    for name, back, other, choice in program:
        place, c = -1 - back % len(pool), (choice - 2) / 4
        x, y = pool[place], pool[-1 - other % len(pool)]
        key = KEYS[x.ndim][choice % len(KEYS[x.ndim])]
        if name in OPS:
            pool.append(dialect.fresh(OPS[name](xp, x, y, c)))  # views have programs of their own
        elif name == "read":
            seen.append(dialect.read(x))
        elif name == "drop":  # its buffer may now be reused
            pool = pool if len(pool) == 1 else pool[:place] + pool[len(pool) + place + 1 :]
        elif name == "branch":
            pool.append(dialect.fresh(dialect.branch(xp.sum(y) > 0.1173, lambda: xp.sin(x), lambda: x * 0.5)))
        elif name == "+=":
            pool[place] = dialect.update(x, operator.add, _fitted(xp, y, x.shape))
        elif name == "*=":
            pool[place] = dialect.update(x, operator.mul, xp.cos(_fitted(xp, y, x.shape)))
        else:
            values = c if name == "set number" else _fitted(xp, y, np.empty(x.shape)[key].shape)
            pool[place] = dialect.set(x, key, x[key] + values if name == "add at" else values)
        x = y = None  # so that a dropped tensor is really dead
    weights = np.linspace(0.3, 1.1, 9).reshape(3, 3)
    return sum(xp.sum(xp.sin(x + 0.1 * i) * weights, axis=0) for i, x in enumerate(pool)) / len(pool), seen


def loss(program, dialect):
    """The program as a scalar function of a list of arguments, with the values read as its auxiliary result."""

    def function(inputs):
        result, seen = run(program, dialect, inputs)
        return dialect.xp.sum(result * result), seen

    return function


def reference(function):
    """`function` compiled by JAX in float64, with little optimisation since it runs only once or twice."""
    options = {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):  # later versions have no such option
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.enable_x64(True)(jax.jit(function, compiler_options=options))


def assert_same(actual, expected, tolerance=1e-9):
    """Two nests of arrays have the same shapes, dtypes and values."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), tolerance, tolerance, equal_nan=False, strict=True)
