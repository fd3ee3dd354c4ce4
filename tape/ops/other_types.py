"""Operands of other types, which have their turn at an operator or are refused by name. See NumPy's NEP 13."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tape.errors import GradientError
from tape.ir.symbolic_sizes import Size
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

_PLAIN = (Tensor, int, float, complex, np.generic, list, tuple, Size)
_NUMPYS = np.ndarray.__array_ufunc__


def own_meaning(x: Any) -> tuple[str, str] | None:
    """For an array whose operators mean more than its values say: what it is, and how to get a plain one."""
    if isinstance(x, np.ma.MaskedArray):
        return "a masked array", "Its mask would be dropped: use x.filled(value), and ad.where(x.mask, ...)"
    if isinstance(x, np.matrix):
        return "an np.matrix", "Its * and ** are matrix products: use np.asarray(x) and @"
    if isinstance(getattr(type(x), "__pandas_priority__", None), int) and not isinstance(x, Tensor):
        return f"a pandas {type(x).__name__}", "Its index and missing values would be ignored: use x.to_numpy()"
    return None


def is_plain(x: Any) -> bool:
    """For such an array, whether its values say it all: nothing is missing, and its rows are numbered from 0."""
    if isinstance(x, np.ndarray):
        return isinstance(x, np.ma.MaskedArray) and not x.mask.any()
    in_order = all(np.array_equal(labels, np.arange(len(x))) for labels in getattr(x, "axes", ())[:1])
    return in_order and not np.any(np.asarray(x != x))


def refuse_own_meaning(x: Any) -> None:
    if (meaning := own_meaning(x)) is not None and not is_plain(x):
        raise TypeError("{} cannot stand for a tensor. {}.".format(*meaning))


def overrides_ufuncs(x: Any) -> bool:
    return not isinstance(x, _PLAIN) and getattr(type(x), "__array_ufunc__", _NUMPYS) is not _NUMPYS


def with_own_meaning(
    function: Callable[..., Any], own: Callable[..., Any], operands: Sequence[Any], other: Any, aligns: bool
) -> Any:
    """What NumPy's `function` gives for the tensors' values, or if that would lose a gradient, our `own` if it agrees.

    `other` is the operand that has its own meaning, and `aligns` says whether its columns' labels would count.
    """
    log = thread.log
    if not any(isinstance(x, Tensor) and (log.tracing or (x.type.inexact and log.follows(x._value))) for x in operands):
        return function(*[x.numpy()[()] if isinstance(x, Tensor) else x for x in operands])
    if is_plain(other) and not (aligns and other.ndim > 1 and not isinstance(other, np.ndarray)):
        return own(*[np.asarray(x) if x is other else x for x in operands])
    meaning = own_meaning(other) or ()
    raise GradientError("a tensor that is being traced or differentiated cannot meet {}. {}.".format(*meaning))


def deferring(own: Callable[[Any, Any], Any], operator: Callable[[Any, Any], Any], ufunc: np.ufunc) -> Any:
    """An operator's slow path, `(left, right)`: `own` unless one operand is of a type that should decide."""

    def function(left: Any, right: Any) -> Any:
        other = right if isinstance(left, Tensor) else left
        if isinstance(other, _PLAIN) or type(other) is np.ndarray:
            return own(left, right)
        if own_meaning(other) is not None:
            if other is right and other.ndim == 1 and is_plain(other):
                return own(left, right)
            return with_own_meaning(operator, own, (left, right), other, ufunc is not np.matmul)
        if overrides_ufuncs(other):
            return NotImplemented if other.__array_ufunc__ is None else ufunc(left, right)
        return own(left, right) if np.asarray(other).dtype.kind not in "OSU" else NotImplemented

    return function
