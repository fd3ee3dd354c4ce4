"""Whether two tensors are equal, or nearly so."""

from typing import Any

from tape import ops
from tape.ir.types import broadcast_shapes
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["allclose", "array_equal", "array_equiv", "isclose"]


def isclose(a: Any, b: Any, /, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    """Where `abs(a - b) <= atol + rtol * abs(b)`, or the two are the same infinity."""
    b = b if isinstance(b, float | complex) else ops.multiply(b, 1.0)
    close = ((ops.abs(ops.subtract(a, b)) <= atol + rtol * abs(b)) & ops.isfinite(b)) | ops.equal(a, b)
    return close | (ops.isnan(a) & ops.isnan(b)) if equal_nan else close


def allclose(a: Any, b: Any, /, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `isclose` holds everywhere."""
    return ops.all(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a: Any, b: Any, /, equal_nan: bool = False) -> Tensor:
    """Whether the two have the same shape and the same elements."""
    a, b = as_tensor(a), as_tensor(b)
    if a.shape != b.shape:
        return ops.asarray(False)
    return ops.all((a == b) | (ops.isnan(a) & ops.isnan(b)) if equal_nan else a == b)


def array_equiv(a: Any, b: Any, /) -> Tensor:
    """Whether the two broadcast together and then have the same elements."""
    a, b = as_tensor(a), as_tensor(b)
    try:
        broadcast_shapes(a.shape, b.shape)
    except ValueError:
        return ops.asarray(False)
    return ops.all(a == b)
