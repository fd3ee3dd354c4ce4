"""Special functions of real numbers. Integers become float64, as in SciPy."""

from collections.abc import Callable
from typing import Any

from tape.ops.elementwise import POSITIVE, UNIT, function, with_order
from tape.ops.kinds import elementwise
from tape.ops.nn import real_floating
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

__all__ = [
    "beta", "betainc", "betaln", "erf", "erfc", "erfcx", "erfinv", "gamma", "gammainc", "gammaincc", "gammaln",
    "gammasgn", "i0", "i0e", "i1", "i1e", "iv", "ive", "jv", "kv", "kve", "log_ndtr", "logit", "ndtr", "ndtri",
    "polygamma", "polygamma_step", "rel_entr", "rgamma", "xlog1py", "xlogy", "yv", "zeta",
]  # fmt: skip

REAL, PROBABILITY = [(None, None)], [(0, 1)]


def _special(name: str, op: str, doc: str, domain: list[Any], **traits: Any) -> Callable[..., Tensor]:
    return function(name, op, doc, len(domain), real_floating, accepts="f", domain=domain, **traits)


def _of_fixed_order(name: str, op: str, doc: str, orders: list[int]) -> Callable[..., Tensor]:
    """A function of `(order, x)`, which has a derivative in `x` only. So its sample's order is an integer."""

    def sample(draw: Any) -> tuple[list[Any], dict[str, Any]]:
        shape = draw.shape()
        return [draw.indices(len(orders), *shape) + orders[0], draw.array(*shape, low=0)], {}

    return _special(name, op, doc, [(orders[0], None), *POSITIVE], sample=sample)


erf = _special("erf", "Erf", "The error function.", REAL)
erfc = _special("erfc", "Erfc", "`1 - erf(x)`, accurate for large `x`.", REAL)
erfinv = _special("erfinv", "Erfinv", "The inverse of `erf`.", UNIT)
ndtr = _special("ndtr", "Ndtr", "The standard normal distribution function.", REAL)
log_ndtr = _special("log_ndtr", "LogNdtr", "`log(ndtr(x))`, accurate in both tails.", REAL)
ndtri = _special("ndtri", "Ndtri", "The inverse of `ndtr`.", PROBABILITY)

logit = _special("logit", "Logit", "`log(p / (1 - p))`.", PROBABILITY)
xlogy = _special("xlogy", "Xlogy", "`x * log(y)`, and 0 where `x` is 0.", REAL + POSITIVE)
xlog1py = _special("xlog1py", "Xlog1py", "`x * log1p(y)`, and 0 where `x` is 0.", [*REAL, (-1, None)])
rel_entr = _special("rel_entr", "RelEntr", "`x * log(x / y)`: 0 where `x` is 0, `inf` below.", POSITIVE * 2)

gamma = _special("gamma", "Gamma", "The gamma function.", POSITIVE)
gammaln = _special("gammaln", "Lgamma", "`log(abs(gamma(x)))`, without overflow.", POSITIVE)
gammasgn = _special("gammasgn", "GammaSign", "The sign of `gamma(x)`.", POSITIVE)
rgamma = _special("rgamma", "ReciprocalGamma", "`1 / gamma(x)`, which is smooth where `gamma` has poles.", REAL)
beta = _special("beta", "Beta", "`gamma(a) * gamma(b) / gamma(a + b)`.", POSITIVE * 2)
betaln = _special("betaln", "LogBeta", "`log(abs(beta(a, b)))`, without overflow.", POSITIVE * 2)
gammainc = _special("gammainc", "Igamma", "The regularised lower incomplete gamma function of `a, x`.", POSITIVE * 2)
gammaincc = _special("gammaincc", "Igammac", "`1 - gammainc(a, x)`, accurate for large `x`.", POSITIVE * 2)
zeta = _of_fixed_order("zeta", "Zeta", "Hurwitz's zeta function of `x, q`.", [2, 3, 4])

i0 = _special("i0", "BesselI0", "The modified Bessel function of the first kind and order 0.", REAL)
i1 = _special("i1", "BesselI1", "The modified Bessel function of the first kind and order 1.", REAL)
i0e = _special("i0e", "BesselI0e", "`i0(x) * exp(-abs(x))`.", POSITIVE)
i1e = _special("i1e", "BesselI1e", "`i1(x) * exp(-abs(x))`.", POSITIVE)
jv = _of_fixed_order("jv", "BesselJv", "The Bessel function of the first kind, of `v, x`.", [0, 1, 2])
yv = _of_fixed_order("yv", "BesselYv", "The Bessel function of the second kind, of `v, x`.", [0, 1, 2])
iv = _of_fixed_order("iv", "BesselIv", "The modified Bessel function of the first kind, of `v, x`.", [0, 1, 2])
kv = _of_fixed_order("kv", "BesselKv", "The modified Bessel function of the second kind, of `v, x`.", [0, 1, 2])
ive = _of_fixed_order("ive", "BesselIve", "`iv(v, x) * exp(-abs(x))`.", [0, 1, 2])
kve = _of_fixed_order("kve", "BesselKve", "`kv(v, x) * exp(x)`.", [0, 1, 2])

BETAINC = elementwise("Betainc", 3, real_floating, accepts="f", domain=POSITIVE * 2 + PROBABILITY)
ERFCX = elementwise("Erfcx", 1, real_floating, accepts="f", **with_order(*REAL))
POLYGAMMA = elementwise("Polygamma", 1, real_floating, accepts="f", **with_order(*POSITIVE))
POLYGAMMA_STEP = elementwise("PolygammaStep", 2, real_floating, accepts="f", **with_order(*POSITIVE * 2))


def betainc(a: Any, b: Any, x: Any, /) -> Tensor:
    """The regularised incomplete beta function."""
    return apply(BETAINC, a, b, x)


def erfcx(x: Any, order: int = 0) -> Tensor:
    """`exp(x ** 2) * erfc(x)`, or its derivative of this order."""
    return apply(ERFCX, x, order=order)


def polygamma(order: int, x: Any) -> Tensor:
    """The derivative of `gammaln` of order `order + 1`."""
    return apply(POLYGAMMA, x, order=order)


def polygamma_step(order: int, x: Any, step: Any) -> Tensor:
    """`polygamma(order, x + step) - polygamma(order, x)`, accurate however small the step."""
    return apply(POLYGAMMA_STEP, x, step, order=order)
