"""Rules of the functions whose values are SciPy's. Each entry maps the result and the inputs to the slopes."""

from collections.abc import Callable
from math import inf, pi, prod, sqrt
from typing import Any

from gradients.registry import Op, register_gradient
from gradients.rules.slopes import Pair, conj
from gradients.rules.special_gamma import betainc_slopes, gammainc_slopes
from tape import ops
from tape.errors import GradientError
from tape.ir.types import complex128, float64
from tape.ops import scipy_special as special
from tape.ops.special_scipy import SPHERICAL
from tape.recorder.tensor import Tensor

Slopes = tuple[Any, ...]


def _inverse(slopes: Slopes, sign: int = 1) -> Slopes:
    """From those of a function, or with `sign` of one minus it, the slopes of its inverse in the last argument."""
    *by_parameters, density = slopes
    return *[ops.where(slope == 0, 0, -slope / density) for slope in by_parameters], sign / density


def _student(df: Tensor, t: Tensor) -> Pair:
    # The lower tail is betainc(df / 2, df / 2, x), which unlike the usual form is smooth at t = 0.
    below, root = ops.where(t > 0, -t, t), ops.sqrt(t * t + df)
    by_a, by_b, by_x = betainc_slopes(df / 2, df / 2, df / (2 * root * (root - below)))
    by_df = (by_a + by_b) / 2 - by_x * below / (4 * root**3)
    density = ops.exp(-(df + 1) / 2 * ops.log1p(t * t / df) - ops.betaln(df / 2, 0.5)) / ops.sqrt(df)
    density = ops.where(df == inf, ops.exp(-t * t / 2) / sqrt(2 * pi), density)
    return ops.where(ops.isinf(t) | (df == inf), 0, ops.where(t > 0, -by_df, by_df)), density


def _binom(y: Tensor, n: Tensor, k: Tensor) -> Pair:
    def times_digamma(z: Tensor) -> Tensor:  # by the reflection formula where y is 0 at a pole
        reflected = y * ops.polygamma(0, 1 - z) - ops.cos(pi * z) * ops.beta(n + 1, 1 - z)
        return ops.where(z < 0.5, reflected, y * ops.polygamma(0, z))

    rest = times_digamma(n - k + 1)
    return y * ops.polygamma(0, n + 1) - rest, rest - times_digamma(k + 1)


def _faddeeva(z: Tensor, recurrence: Tensor, scale: complex) -> Tensor:
    """The slope of `dawsn` or `wofz`. The recurrence cancels far from 0, where the asymptotic series takes over."""
    series = ops.horner(0.5 / (z * z), [0.0, *[-float(prod(range(1, 2 * k + 2, 2))) for k in range(12)]])
    return ops.where((ops.abs(z) > 12) & (ops.imag(z) >= 0), scale * series, recurrence)


def _complete_by_m(m: Tensor, power: float) -> Tensor:
    """The slope of the integral of `(1 - m * sin(t) ** 2) ** power` over a quarter turn."""
    return -power * pi / 4 * special("hyp2f1", 1 - power, 1.5, 2.0, m)


def _elliptic(phi: Tensor, m: Tensor, power: float) -> Pair:
    """The slopes of that integral up to `phi`. The one in `m` is an integral too, taken by the tanh-sinh rule."""
    turns = ops.round(ops.stop_gradient(phi) / pi)
    rest, u = phi - pi * turns, (ops.cast(ops.iota(129), float64) - 64) / 20
    nodes = ops.sigmoid(pi * ops.sinh(u))
    weights, sine = pi / 20 * ops.cosh(u) * nodes * ops.sigmoid(-pi * ops.sinh(u)), ops.sin(rest[..., None] * nodes)
    by_m = -power * rest * ops.sum(weights * sine**2 * (1 - m[..., None] * sine**2) ** (power - 1), -1)
    return (1 - m * ops.sin(phi) ** 2) ** power, by_m + ops.where(turns == 0, 0, 2 * turns * _complete_by_m(m, power))


def _ellipj(output: int, u: Tensor, m: Tensor) -> Pair:
    sn, cn, dn, phi = special("ellipj", u, m)
    by_phi, by_m = (cn, -sn, -m * sn * cn / dn, 1)[output], -dn * _elliptic(phi, m, -0.5)[1]
    return by_phi * dn, by_phi * by_m - (sn * sn / (2 * dn) if output == 2 else 0)


def _ellipkm1(y: Tensor, p: Tensor) -> Slopes:
    near = (p * y - special("ellipe", 1 - p)) / (2 * p * (1 - p))
    return (ops.where(p < 0.5, near, -_complete_by_m(1 - p, -0.5)),)


def _by_parameters(*operands: Tensor) -> list[Tensor]:
    count = len(operands)
    return [ops.hypergeometric_series(operands, [int(i == j) for j in range(count)]) for i in range(count - 1)]


def _hyp1f1(y: Tensor, a: Tensor, b: Tensor, x: Tensor) -> Slopes:
    flip = x < 0  # Kummer's transformation keeps the series from cancelling
    by_a, by_b = _by_parameters(ops.where(flip, b - a, a), b, ops.where(flip, -x, x))
    scale, by_x = ops.exp(ops.where(flip, x, 0)), a / b * special("hyp1f1", a + 1, b + 1, x)
    return scale * ops.where(flip, -by_a, by_a), scale * ops.where(flip, by_a + by_b, by_b), by_x


def _hyp2f1(y: Tensor, a: Tensor, b: Tensor, c: Tensor, x: Tensor) -> Slopes:
    flip = x < 0  # Pfaff's transformation brings the argument between 0 and 1
    by_a, by_b, by_c = _by_parameters(a, ops.where(flip, c - b, b), c, ops.where(flip, x / (x - 1), x))
    logarithm = ops.where(flip, ops.log1p(-x), 0)
    scale, by_x = ops.exp(-a * logarithm), a * b / c * special("hyp2f1", a + 1, b + 1, c + 1, x)
    by_b, by_c = ops.where(flip, -by_b, by_b), ops.where(flip, by_b + by_c, by_c)
    return scale * by_a - logarithm * y, scale * by_b, scale * by_c, by_x


def _owens_t(y: Tensor, h: Tensor, a: Tensor) -> Pair:
    bell = ops.exp(-h * h / 2)
    return -bell * ops.erf(a * h / sqrt(2)) / sqrt(8 * pi), bell * ops.exp(-((a * h) ** 2) / 2) / (2 * pi * (1 + a * a))


def _spherical(name: str) -> Callable[..., Slopes]:
    return lambda y, n, x: (None, ops.spherical_slope(name, n, x))


def _expn(y: Tensor, n: Tensor, x: Tensor) -> Slopes:
    return None, -ops.where(n < 1, y * (1 + 1 / x), special("expn", n - 1, x))


def _spence(y: Tensor, x: Tensor) -> Slopes:
    return (ops.where(ops.abs(x - 1) < 0.5, -special("hyp2f1", 1.0, 1.0, 2.0, 1 - x), ops.log(x) / (1 - x)),)


_SLOPES: dict[str, Callable[..., Slopes]] = {
    "betaincc": lambda y, a, b, x: tuple(-slope for slope in betainc_slopes(a, b, x)),
    "betainccinv": lambda x, a, b, y: _inverse(betainc_slopes(a, b, x), -1),
    "betaincinv": lambda x, a, b, y: _inverse(betainc_slopes(a, b, x)),
    "binom": _binom,
    "dawsn": lambda y, x: (_faddeeva(x, 1 - 2 * x * y, 1),),
    "ellipe": lambda y, m: (_complete_by_m(m, 0.5),),
    "ellipeinc": lambda y, phi, m: _elliptic(phi, m, 0.5),
    "ellipk": lambda y, m: (_complete_by_m(m, -0.5),),
    "ellipkinc": lambda y, phi, m: _elliptic(phi, m, -0.5),
    "ellipkm1": _ellipkm1,
    "exp1": lambda y, x: (-ops.exp(-x) / x,),
    "expi": lambda y, x: (ops.exp(x) / x,),
    "expn": _expn,
    "gammainccinv": lambda x, a, y: _inverse(gammainc_slopes(a, x), -1),
    "gammaincinv": lambda x, a, y: _inverse(gammainc_slopes(a, x)),
    "hyp0f1": lambda y, b, x: (*_by_parameters(b, x), special("hyp0f1", b + 1, x) / b),
    "hyp1f1": _hyp1f1,
    "hyp2f1": _hyp2f1,
    "lambertw": lambda w, z, k: (ops.exp(-w) / (1 + w), None),
    "ndtri_exp": lambda x, y: (sqrt(pi / 2) * ops.erfcx(-x * sqrt(0.5)),),
    "owens_t": _owens_t,
    "poch": lambda y, z, m: (y * ops.polygamma_step(0, z, m), y * ops.polygamma(0, z + m)),
    "spence": _spence,
    **{name: _spherical(name) for name in SPHERICAL},
    "stdtr": lambda y, df, t: _student(df, t),
    "stdtrit": lambda t, df, p: _inverse(_student(df, t)),
    "wofz": lambda w, z: (_faddeeva(z, 2j / sqrt(pi) - 2 * z * w, 2j / sqrt(pi)),),
}
# For functions with several results, these take the index of one in place of its value.
_SLOPES_BY_OUTPUT: dict[str, Callable[..., Slopes]] = {
    "airy": lambda i, x: (special("airy", x)[i ^ 1] * (x if i % 2 else 1),),
    "ellipj": _ellipj,
    "fresnel": lambda i, x: ((ops.cos if i else ops.sin)(pi / 2 * x * x),),
    "shichi": lambda i, x: (ops.cosh(x) / x if i else special("hyp0f1", 1.5, x * x / 4),),
    "sici": lambda i, x: (ops.cos(x) / x if i else ops.sinc(x / pi),),
}


@register_gradient("ScipySpecial", "ScipyComplexSpecial")
def special_function(op: Op, grad: Tensor) -> Slopes:
    name, wide = op.attrs["function"], float64 if op.name == "ScipySpecial" else complex128
    inputs = [ops.cast(x, wide) for x in op.inputs]
    if name in _SLOPES:
        slopes = _SLOPES[name](ops.cast(op.outputs[0], wide), *inputs)
    else:
        slopes = _SLOPES_BY_OUTPUT[name](op.attrs["output"], *inputs)
    if any(slope is None and needed for slope, needed in zip(slopes, op.needs, strict=True)):
        raise GradientError(f"{name} has no derivative in its whole-number argument. Pass an integer there.")
    return tuple(None if slope is None else grad * conj(slope) for slope in slopes)


@register_gradient("HypergeometricSeries")
def hypergeometric_series(op: Op, grad: Tensor) -> Slopes:
    orders = op.attrs["orders"]
    raised = [[order + (i == j) for j, order in enumerate(orders)] for i in range(len(orders))]
    return tuple(grad * ops.hypergeometric_series(op.inputs, each) for each in raised)
