"""SciPy's sparse classes, extended so that they can meet Tensors.

While its values need no derivative, a matrix is SciPy's own in every way. It gives, or turns into, a SparseTensor when
it is built from, combined with or written with values that may.
"""

import functools
import inspect
from typing import Any

import numpy as np
import scipy.sparse

from autodiff.dispatch.refusals import followed, holds_tensors
from autodiff.scipy._callbacks import Function, values
from autodiff.scipy.sparse._tensor import Numbering, SparseTensor, sparse_tensor
from tape import ops
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

FORMATS = ("coo", "csr", "csc", "dia", "lil", "dok", "bsr")
OPERATORS = [f"__{side}{name}__" for name in ("add", "sub", "mul", "matmul", "truediv") for side in ("", "r", "i")]
OPERATORS += ["__neg__", "__abs__", "__pow__", "__getitem__", "__setitem__"]
IN_PLACE = ("__setitem__", "setdiag", "__imul__", "__itruediv__")


def _parts(x: Any) -> list[Any]:
    if isinstance(x, np.ndarray) and x.dtype == object:
        x = x.tolist()
    return [part for item in x for part in _parts(item)] if isinstance(x, list | tuple) and holds_tensors(x) else [x]


def varies(*arguments: Any) -> bool:
    """Whether nested arguments hold values that may need a derivative."""
    parts = _parts(arguments)
    floats = [x for x in parts if isinstance(x, Tensor) and x.type.inexact]
    return any(isinstance(x, SparseTensor) for x in parts) or bool(floats and (thread.log.tracing or followed(*floats)))


def adopted(result: Any) -> Any:
    """A result of SciPy's, in our class for it if it is a sparse matrix."""
    if type(result) in _OURS:
        result.__class__ = _OURS[type(result)]
    return result


class _DictBased(SparseTensor, dict):  # type: ignore[misc]
    """What a dok matrix can turn into: Python changes an object's class only to one that is laid out alike."""


def _turned(matrix: Any) -> SparseTensor:
    state = vars(sparse_tensor(matrix))
    object.__setattr__(matrix, "__class__", _DictBased if isinstance(matrix, dict) else SparseTensor)
    matrix.__dict__ = state
    return matrix


def _method(name: str, theirs: Function) -> Function:
    @functools.wraps(theirs)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not holds_tensors(*args, *kwargs.values()):
            return adopted(theirs(self, *args, **kwargs))
        if varies(*args, *kwargs.values()):
            if name in ("__iadd__", "__isub__"):
                return NotImplemented
            return getattr(_turned(self) if name in IN_PLACE else sparse_tensor(self), name)(*args, **kwargs)
        result = adopted(theirs(self, *values(args), **values(kwargs)))
        return ops.asarray(np.asarray(result)) if isinstance(result, np.ndarray) else result

    return method


def _built(theirs: Any, source: Any, shape: Any = None, dtype: Any = None, copy: bool = False) -> SparseTensor:
    format, is_matrix, shape = theirs.__name__[:3], issubclass(theirs, scipy.sparse.spmatrix), values(shape)
    if not isinstance(source, tuple):
        result = sparse_tensor(source)
        if shape is not None and tuple(shape) != result.shape:
            raise ValueError(f"inconsistent shapes: {shape} and {result.shape}")
    elif format in ("dia", "bsr"):
        numbering = Numbering()
        result = numbering.restored(theirs((numbering(source[0]), *values(source[1:])), shape))
    else:  # SciPy checks the indices
        data, places = ops.array(source[0]), values(source[1:])
        checked = (scipy.sparse.coo_array if len(source) == 2 else theirs)(
            (np.ones(data.shape), *places), shape
        ).tocoo()
        result = SparseTensor(data, checked.row.copy(), checked.col.copy(), checked.shape)
    data, rows, columns = result.entries
    return SparseTensor(ops.array(data, dtype), rows, columns, result.shape, format, is_matrix)


def _extended(theirs: type) -> type:
    @functools.wraps(theirs.__init__)  # type: ignore[misc]
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return _built(theirs, *args, **kwargs) if varies(*args[:1]) else theirs.__new__(cls)  # type: ignore[call-overload]

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if name == "data" and isinstance(value, Tensor) and varies(value):
            places = self.tocoo()
            _turned(self).become(
                SparseTensor(ops.reshape(ops.copy(value), places.data.shape), places.row, places.col, self.shape)
            )
        else:
            theirs.__setattr__(self, name, value.numpy() if isinstance(value, Tensor) else value)  # type: ignore[call-arg,arg-type]

    members = inspect.getmembers_static(theirs, inspect.isfunction)
    body: dict[str, Any] = {key: _method(key, f) for key, f in members if key[0] != "_" or key in OPERATORS}
    body |= {"__new__": new, "__init__": _method("__init__", theirs.__init__), "__setattr__": set_attribute}  # type: ignore[misc]
    return type(theirs.__name__, (theirs,), body | {"__module__": "autodiff.scipy.sparse", "__doc__": theirs.__doc__})


_THEIRS = [getattr(scipy.sparse, f"{format}_{kind}") for format in FORMATS for kind in ("array", "matrix")]
_OURS = {theirs: _extended(theirs) for theirs in _THEIRS}
CLASSES = {ours.__name__: ours for ours in _OURS.values()}
