"""The cases of the op sweep. Each is a function of a library's names and of arrays, with the shapes of those.

A shape that is a tuple gets float32 values from 0.1 to 0.9, and is differentiated. A NumPy array is passed as it is.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[Any, ...]


CASES: dict[str, Case] = {}
SQUARE, TALL, WIDE, LONG = (512, 512), (32768, 8), (8, 32768), (262144,)
rng = np.random.default_rng(0)


def case(name, function, *inputs):
    CASES[" ".join([name, *["x".join(map(str, x)) for x in inputs if isinstance(x, tuple)]])] = Case(function, inputs)


def call(name, *inputs, **options):
    """A case for the function with this dotted name."""
    words = " ".join([name.rpartition(".")[2], *[f"{key}={value}" for key, value in options.items()]])
    case(words, lambda xp, *arrays: attrgetter(name)(xp)(*arrays, **options), *inputs)


def indices(size, *shape):
    return rng.integers(size, size=shape)


# Elementwise

UNARY = """
abs asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p sin sinc sinh sqrt tan tanh nn.relu nn.sigmoid
nn.softplus nn.gelu special.erf special.erfc special.erfcx special.erfinv special.ndtr special.log_ndtr special.ndtri
special.logit special.gammaln special.digamma special.i0 special.i1e
"""
BINARY = "add multiply divide pow maximum hypot atan2 logaddexp remainder special.xlogy"
for name in UNARY.split():
    call(name, SQUARE)
for name in BINARY.split():
    call(name, SQUARE, SQUARE)
for x, y in [(SQUARE, (512,)), (SQUARE, (512, 1)), (TALL, (8,)), (TALL, (32768, 1)), (SQUARE, ())]:
    call("multiply", x, y)
case("cube", lambda xp, x: x**3, SQUARE)
case("clip", lambda xp, x: xp.clip(x, 0.3, 0.7), SQUARE)
case("where", lambda xp, x, y: xp.where(x > 0.5, x, y), SQUARE, SQUARE)
call("nn.sigmoid_cross_entropy", SQUARE, SQUARE)

# Along an axis

for name in ["sum", "max", "var", "special.logsumexp", "nn.softmax", "nn.log_softmax", "cumsum", "sort"]:
    for shape, axis in [(SQUARE, 0), (SQUARE, 1), (TALL, 0), (TALL, 1), (LONG, 0)]:
        call(name, shape, axis=axis)
for shape, axis in [(SQUARE, 0), (SQUARE, 1), (TALL, 0), (TALL, 1), (WIDE, 1), ((4096, 128), 1), (LONG, 0)]:
    for name in ("prod", "cumprod"):  # of numbers near 1, so that the products stay in range
        case(f"{name} axis={axis}", lambda xp, x, f=name, axis=axis: getattr(xp, f)(1 + (x - 0.5) / 1000, axis), shape)
for shape in (SQUARE, TALL):
    call("nn.layer_norm", shape, shape[1:], shape[1:])
    call("nn.sparse_softmax_cross_entropy", shape, indices(shape[1], shape[0]))
    case("norm", lambda xp, x: xp.linalg.norm(x, axis=1), shape)

# Moving data


def written(key, xp, x, values):
    x = x * 1
    x[key] = values
    return x


case("transpose", lambda xp, x: x.T, SQUARE)
case("permute_dims", lambda xp, x: xp.permute_dims(x, (0, 2, 1, 3)), (8, 64, 16, 32))
case("interior", lambda xp, x: x[1:-1, 1:-1], SQUARE)
case("strided", lambda xp, x: x[::2, ::2], SQUARE)
case("column", lambda xp, x: x[:, 3], TALL)
case("set interior", partial(written, np.s_[1:-1, 1:-1]), SQUARE, (510, 510))
case("set strided", partial(written, np.s_[::2, ::2]), SQUARE, (256, 256))
case(
    "set rows", lambda xp, x, values, rows: written(rows, xp, x, values), SQUARE, (256, 512), rng.permutation(512)[:256]
)
case("elements", lambda xp, x, i, j: x[i, j], SQUARE, indices(512, 65536), indices(512, 65536))
for axis in (0, 1):
    case(f"concat axis={axis}", lambda xp, x, y, axis=axis: xp.concat([x, y], axis=axis), TALL, TALL)
    case(f"take axis={axis}", lambda xp, x, i, axis=axis: xp.take(x, i, axis), SQUARE, indices(512, 1024))
    case(f"roll axis={axis}", lambda xp, x, axis=axis: xp.roll(x, 3, axis), SQUARE)
    call("flip", SQUARE, axis=axis)
case("take axis=0", lambda xp, x, i: xp.take(x, i, 0), TALL, indices(32768, 32768))

# Products and linear algebra

for x, y in [
    (SQUARE, SQUARE), (TALL, (8, 8)), (WIDE, TALL), (SQUARE, (512,)), ((512,), SQUARE), ((64, 64, 32), (64, 32, 64)),
    ((16384, 3, 3), (16384, 3, 3)), ((16384, 3, 3), (16384, 3, 1)), ((32, 64, 64), (64, 64)), ((64, 64), (32, 64, 64)),
]:  # fmt: skip
    call("matmul", x, y)
call("nn.attention", *[(8, 4, 128, 32)] * 3, causal=True)

MATRIX_FUNCTIONS = {
    "solve": lambda xp, a: xp.linalg.solve(a, a[..., :2] ** 2),
    "inv": lambda xp, a: xp.linalg.inv(a),
    "cholesky": lambda xp, a: xp.linalg.cholesky(a),
    "slogdet": lambda xp, a: xp.linalg.slogdet(a)[1],
    "eigvalsh": lambda xp, a: xp.linalg.eigvalsh(a),
    "svdvals": lambda xp, a: xp.linalg.svdvals(a),
    "qr": lambda xp, a: xp.linalg.qr(a)[1] ** 2,
}
for name, function in MATRIX_FUNCTIONS.items():
    for shape in [(192, 192), (1024, 4, 4)]:
        diagonal = np.eye(shape[-1], dtype="float32") * shape[-1]
        case(name, lambda xp, a, diagonal, f=function: f(xp, a + a.mT + 2 * diagonal), shape, diagonal)
for shape in (SQUARE, LONG):
    case("rfft", lambda xp, x: xp.fft.rfft(x).real, shape)

# Windows

for image, kernel, options in [
    ((16, 32, 32, 3), (3, 3, 3, 16), {}),
    ((16, 28, 28, 1), (5, 5, 1, 8), {}),
    ((16, 16, 16, 32), (3, 3, 32, 32), {}),
    ((16, 16, 16, 32), (3, 3, 32, 32), {"dilation": 2}),
    ((16, 16, 16, 32), (3, 3, 8, 32), {"groups": 4}),
    ((16, 16, 16, 64), (1, 1, 64, 64), {}),
    ((8, 33, 33, 16), (3, 3, 16, 32), {"stride": 2}),
    ((8, 34, 34, 16), (4, 4, 16, 32), {"stride": 2, "padding": "VALID"}),
    ((4, 65, 65, 3), (7, 7, 3, 32), {"stride": 2}),
    ((8, 32, 32, 16), (8, 8, 16, 64), {"stride": 8, "padding": "VALID"}),
    ((4, 128, 128, 3), (16, 16, 3, 64), {"stride": 16, "padding": "VALID"}),
    ((8, 32, 32, 16), (3, 3, 1, 16), {"groups": 16}),
    ((8, 24, 24, 48), (5, 5, 1, 48), {"groups": 48}),
    ((8, 16, 16, 64), (7, 7, 1, 64), {"groups": 64}),
    ((8, 33, 33, 32), (3, 3, 1, 32), {"groups": 32, "stride": 2}),
    ((1, 256, 256, 1), (3, 3, 1, 1), {}),
    ((16, 1024, 16), (9, 16, 16), {}),
    ((8, 512, 64), (15, 1, 64), {"groups": 64}),
    ((8, 8192, 1), (64, 1, 16), {"stride": 16, "padding": "VALID"}),
]:
    call("nn.conv", image, kernel, **options)
for name in ("nn.max_pool", "nn.avg_pool"):
    for window, stride in [(2, 2), (3, 2), (3, 1), (8, 8)]:
        call(name, (16, 32, 32, 16), window=window, stride=stride)
