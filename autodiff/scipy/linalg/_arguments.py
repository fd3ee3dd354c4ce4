"""What SciPy's linear algebra does with its arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from autodiff.dispatch.mirrors import stands_for
from autodiff.scipy._callbacks import Function
from tape import ops
from tape.ops.linalg import adjoint, depth
from tape.recorder.tensor import Tensor


def on_matrices(theirs: Function, *arrays: str) -> Callable[[Function], Function]:
    """`stands_for`, where the named arguments become Tensors that are checked if `check_finite` says so.

    The arguments that only allow SciPy to overwrite, or choose among its routines, change nothing.
    """
    hints = [key for key in inspect.signature(theirs).parameters if key.startswith("overwrite") or key in _HINTS]

    def decorate(ours: Function) -> Function:
        signature = inspect.signature(ours)

        @functools.wraps(ours)
        def function(*args: Any, **kwargs: Any) -> Any:
            check = {key: kwargs.pop(key) for key in hints if key in kwargs}.get("check_finite", True)
            given = signature.bind(*args, **kwargs).arguments
            for key in arrays:
                if given.get(key) is not None:
                    given[key] = finite(given[key]) if check else ops.asarray(given[key])
            return ours(**given)

        more = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None) for key in hints]
        own = [p.replace(kind=p.POSITIONAL_OR_KEYWORD) for p in signature.parameters.values()]
        function.__signature__ = inspect.Signature([*own, *more])  # type: ignore[attr-defined]
        return stands_for(theirs)(function)

    return decorate


_HINTS = ("check_finite", "driver", "lapack_driver", "lwork", "tol")


def finite(x: Any) -> Tensor:
    x = ops.asarray(x)
    return ops.checked(x, ops.all(ops.isfinite(x)), "array must not contain infs or NaNs") if x.type.inexact else x


def matrix(x: Any) -> Tensor:
    return ops.array(x, ndmin=2)


def from_triangle(a: Tensor, lower: bool, hermitian: bool = True) -> Tensor:
    """The Hermitian or symmetric matrix that has one triangle of `a`."""
    inside = depth(a) if lower else -depth(a)
    return ops.where(
        inside > 0, a, ops.where(inside < 0, adjoint(a), ops.real(a)) if hermitian else ops.where(inside < 0, a.mT, a)
    )
