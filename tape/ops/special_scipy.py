"""Special functions whose values are SciPy's on every backend. One op serves them all; its attr names the function."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tape.ir.attrs import MAX_ORDER, Attr
from tape.ir.schema import Bounds, Draw, Schema
from tape.ir.types import Type, complex64
from tape.ops.arithmetic import where
from tape.ops.elementwise import trunc
from tape.ops.kinds import DtypeRule, elementwise, floating
from tape.ops.nn import real_floating
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

__all__ = ["hypergeometric_series", "scipy_special", "spherical_slope"]

ANY, POSITIVE, UNIT, WHOLE = (None, None), (0, None), (0, 1), None

# The signs with which the functions of the orders below and above enter the derivative.
SPHERICAL = {"spherical_jn": (1, -1), "spherical_yn": (1, -1), "spherical_in": (1, 1), "spherical_kn": (-1, -1)}

# For each function, bounds within which it is smooth in each argument. It has no derivative by a WHOLE one.
Domains = Mapping[str, Sequence[Bounds | None]]
REAL_FUNCTIONS: Domains = {
    **dict.fromkeys(["airy", "dawsn", "exp1", "expi", "fresnel", "shichi", "sici", "spence"], (POSITIVE,)),
    **dict.fromkeys(["ellipe", "ellipk", "ellipkm1"], (UNIT,)),
    **dict.fromkeys(["ellipeinc", "ellipj", "ellipkinc"], (ANY, UNIT)),
    **dict.fromkeys(["gammainccinv", "gammaincinv", "stdtrit"], (POSITIVE, UNIT)),
    **dict.fromkeys(["betaincc", "betainccinv", "betaincinv"], (POSITIVE, POSITIVE, UNIT)),
    **dict.fromkeys(["binom", "hyp0f1", "owens_t", "poch", "stdtr"], (POSITIVE, POSITIVE)),
    **dict.fromkeys(["expn", *SPHERICAL], (WHOLE, POSITIVE)),
    "hyp1f1": (ANY, POSITIVE, ANY),
    "hyp2f1": (ANY, ANY, POSITIVE, (-1, 0.5)),
    "ndtri_exp": ((None, 0),),
}
COMPLEX_FUNCTIONS: Domains = {"lambertw": (POSITIVE, WHOLE), "wofz": (ANY,)}
OUTPUTS = {"airy": 4, "ellipj": 4, "fresnel": 2, "shichi": 2, "sici": 2}  # of those that have several


def _family(name: str, functions: Domains, compute: DtypeRule, accepts: str) -> Schema:
    def sample(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
        function, shape = draw.choice(sorted(functions)), draw.shape()
        inputs = [
            draw.indices(3, *shape) if bounds is None else draw.array(*shape, low=bounds[0], high=bounds[1])
            for bounds in functions[function]
        ]
        return inputs, {"function": function, "output": draw.choice(range(OUTPUTS.get(function, 1)))}

    def validate(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: Any) -> None:
        if len(inputs) != len(functions[attrs["function"]]) or attrs["output"] >= OUTPUTS.get(attrs["function"], 1):
            raise ValueError(f"{attrs['function']} has no output {attrs['output']} for {len(inputs)} inputs")

    attrs = {"function": Attr("choice", options=tuple(sorted(functions))), "output": Attr("integer", 0, high=3)}
    return elementwise(name, None, compute, accepts=accepts, attrs=attrs, sample=sample, validate=validate)


SPECIAL = _family("ScipySpecial", REAL_FUNCTIONS, real_floating, "f")
COMPLEX_SPECIAL = _family(
    "ScipyComplexSpecial", COMPLEX_FUNCTIONS, lambda z, *_: np.result_type(floating(z), complex64), "c"
)


def scipy_special(function: str, *operands: Any) -> Any:
    """The function of this name in `scipy.special`: a tensor, or a tuple of them."""
    schema = COMPLEX_SPECIAL if function in COMPLEX_FUNCTIONS else SPECIAL
    results = tuple(apply(schema, *operands, function=function, output=i) for i in range(OUTPUTS.get(function, 1)))
    return results if function in OUTPUTS else results[0]


def spherical_slope(function: str, n: Tensor, x: Tensor) -> Tensor:
    """The derivative of a spherical Bessel function, in a form that is smooth at 0."""
    (below, above), n = SPHERICAL[function], trunc(n)
    lower = where(n == 0, 0, n * scipy_special(function, n - 1, x))
    return (below * lower + above * (n + 1) * scipy_special(function, n + 1, x)) / (2 * n + 1)


def _sample_series(draw: Draw) -> tuple[list[Any], dict[str, Any]]:
    parameters = [draw.array(low=0.5, high=3) for _ in range(draw.choice([1, 2, 3]))]
    inputs = [*parameters, draw.array(draw.size(), low=0, high=0.01)]  # where a few terms are enough
    return inputs, {"orders": tuple(draw.choice([0, 1]) for _ in inputs)}


def _validate_series(inputs: Sequence[Type], attrs: dict[str, Any], non_negative: Any) -> None:
    if len(inputs) not in (2, 3, 4) or len(attrs["orders"]) != len(inputs):
        raise ValueError("a hypergeometric series takes two to four inputs, and an order for each")


HYPERGEOMETRIC_SERIES = elementwise(
    "HypergeometricSeries",
    None,
    real_floating,
    accepts="f",
    attrs={"orders": Attr("integer", many=True, high=MAX_ORDER)},
    sample=_sample_series,
    validate=_validate_series,
)


def hypergeometric_series(operands: Sequence[Any], orders: Sequence[int]) -> Tensor:
    """A partial derivative of the power series of `hyp0f1`, `hyp1f1` or `hyp2f1`, by the number of operands.

    It is NaN where the sum converges too slowly or cancels.
    """
    return apply(HYPERGEOMETRIC_SERIES, *operands, orders=tuple(orders))
