"""A sparse matrix whose values are a Tensor."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NoReturn

import numpy as np
import scipy.sparse

from autodiff.dispatch.refusals import HoldsTensors
from autodiff.scipy._callbacks import values
from tape import ops
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

FEW = 1024  # up to this many entries are read or written one by one, so that assembling in a loop takes linear time


def is_sparse(x: Any) -> bool:
    return isinstance(x, SparseTensor) or scipy.sparse.issparse(x)


def sparse_tensor(x: Any) -> "SparseTensor":
    """Any matrix as a SparseTensor. Every element of a dense Tensor is an entry, since a zero may have a derivative."""
    if isinstance(x, SparseTensor):
        return x
    if not is_sparse(x) and (dense := ops.array(x, ndmin=2)).ndim == 2 and not isinstance(x, np.ndarray):
        rows, columns = np.indices(dense.shape).reshape(2, -1)
        return SparseTensor(ops.reshape(dense, -1), rows, columns, dense.shape)
    coo = scipy.sparse.coo_array(x if is_sparse(x) else np.atleast_2d(values(x)))
    if coo.ndim != 2:
        raise ValueError(f"a sparse array of Tensors has two axes, and this has the shape {coo.shape}")
    kind = (x.format, isinstance(x, scipy.sparse.spmatrix)) if is_sparse(x) else ()
    return SparseTensor(ops.asarray(coo.data), coo.row, coo.col, coo.shape, *kind)


class Numbering:
    """Values are moved about by letting SciPy move their numbers, which count from 1."""

    def __init__(self) -> None:
        self.parts: list[Tensor] = []
        self.count = 0

    def __call__(self, x: Any) -> Any:
        """The numbers of a sparse matrix's entries, or of an array's elements, in its own form."""
        x = sparse_tensor(x).summed() if is_sparse(x) else ops.asarray(x)
        data = x.values if isinstance(x, SparseTensor) else x
        numbers = np.arange(self.count + 1.0, self.count + 1 + data.size).reshape(data.shape)
        self.parts.append(ops.reshape(data, -1))
        self.count += data.size
        return x.in_scipy(numbers) if isinstance(x, SparseTensor) else numbers

    def restored(self, numbers: Any) -> Any:
        """SciPy's result, with values in place of their numbers."""
        table = ops.concat(self.parts)
        if not is_sparse(numbers) or numbers.ndim != 2:
            dense = numbers.toarray() if is_sparse(numbers) else np.asarray(numbers)
            return ops.concat([ops.zeros(1, table.dtype), table])[dense.astype(int)]
        coo = numbers.tocoo()
        kept, is_matrix = coo.data != 0, isinstance(numbers, scipy.sparse.spmatrix)
        picked = table[coo.data[kept].astype(int) - 1]
        return SparseTensor(picked, coo.row[kept], coo.col[kept], coo.shape, numbers.format, is_matrix)


class SparseTensor(HoldsTensors):
    """Entries as values, rows and columns, with the methods of SciPy's sparse arrays or matrices.

    Entries at one place add up. `format` only says which of SciPy's classes this stands for.
    """

    __array_ufunc__ = None
    ndim = 2

    def __init__(
        self, data: Tensor, rows: Any, columns: Any, shape: Any, format: str = "coo", is_matrix: bool = False
    ) -> None:
        self._entries = data, np.asarray(rows, np.int64), np.asarray(columns, np.int64)
        self.shape, self.format, self.is_matrix = tuple(map(int, shape)), format, is_matrix
        self._keys: np.ndarray | None = None  # once each place has one entry, and they are in the format's order
        self._writes: dict[int, Tensor] = {}  # by key, elements written since the entries were last gathered
        self._context = _context()

    def _tidiable(self) -> "SparseTensor":
        """This matrix if it may keep its entries in a better form, and otherwise a stand-in.

        What is computed under other tapes or in another trace would not stand for the values here. And users see the
        order of a coo matrix's entries.
        """
        if self._context == _context() and self.format != "coo":
            return self
        other = object.__new__(SparseTensor)
        other.__dict__ = vars(self) | {"_context": _context()}
        return other

    def _like(self, data: Tensor, rows: Any, columns: Any, shape: Any = None, format: Any = None) -> "SparseTensor":
        return SparseTensor(data, rows, columns, shape or self.shape, format or self.format, self.is_matrix)

    def become(self, other: "SparseTensor") -> "SparseTensor":
        self.__dict__ = vars(other) | {"format": self.format, "is_matrix": self.is_matrix, "_keys": None}
        return self

    # Entries

    def _key(self, rows: Any, columns: Any) -> Any:
        return columns * self.shape[0] + rows if self.format == "csc" else rows * self.shape[1] + columns

    def _places(self, keys: Any) -> Any:
        return divmod(keys, self.shape[0] or 1)[::-1] if self.format == "csc" else divmod(keys, self.shape[1] or 1)

    def _gathered(self) -> "SparseTensor":
        """This matrix, with the elements that were written among its entries."""
        if not self._writes:
            return self
        (data, rows, columns), keys, result = self._entries, np.fromiter(self._writes, np.int64), self._tidiable()
        kept = np.flatnonzero(~np.isin(self._key(rows, columns), keys))
        rows, columns = map(np.append, (rows[kept], columns[kept]), self._places(keys))
        result._entries = ops.concat([data[kept], ops.stack(list(self._writes.values()))]), rows, columns
        result._keys, result._writes = None, {}
        return result

    def summed(self) -> "SparseTensor":
        """This matrix, with one entry at each place."""
        result = self._tidiable()._gathered()
        if result._keys is None:
            data, rows, columns = result._entries
            result._keys, places = np.unique(self._key(rows, columns), return_inverse=True)
            rows, columns = self._places(result._keys)
            result._entries = _added(data, places, len(rows)), rows, columns
        return result

    @property
    def entries(self) -> tuple[Tensor, np.ndarray, np.ndarray]:
        return self._gathered()._entries

    def _stored(self) -> tuple[Tensor, np.ndarray, np.ndarray]:
        if self.format not in ("coo", "csr", "csc"):
            raise AttributeError(f"convert a {self.format} matrix of Tensors to csr, csc or coo to see its arrays")
        return (self if self.format == "coo" else self.summed()).entries

    def _store(self, data: Any) -> None:
        old, rows, columns = self._stored()
        self.become(self._like(ops.reshape(ops.array(data), old.shape), rows, columns))

    values = property(lambda self: self.entries[0])
    data = property(lambda self: self._stored()[0], _store)
    row = property(lambda self: self._stored()[1])
    col = property(lambda self: self._stored()[2])
    coords = property(lambda self: self._stored()[1:])
    indices = property(lambda self: self.summed().in_scipy(np.ones(self.nnz)).indices)
    indptr = property(lambda self: self.summed().in_scipy(np.ones(self.nnz)).indptr)
    nnz = size = property(lambda self: (self if self.format == "coo" else self.summed()).values.size)
    dtype = property(lambda self: self._entries[0].dtype)
    T = property(lambda self: self.transpose())
    real = property(lambda self: self._mapped(ops.real))
    imag = property(lambda self: self._mapped(ops.imag))

    def in_scipy(self, data: np.ndarray) -> Any:
        """SciPy's matrix with these values at the entries."""
        kind = scipy.sparse.coo_matrix if self.is_matrix else scipy.sparse.coo_array
        return kind((data, self.entries[1:]), self.shape).asformat(
            self.format if self.format in ("coo", "csc") else "csr"
        )

    def numpy(self) -> Any:
        """A SciPy copy. Gradients do not flow through it."""
        return self.in_scipy(self.values.numpy()).asformat(self.format)

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> "SparseTensor":
        return self._like(ops.copy(function(self.values)), *self.entries[1:])

    # Conversions

    def asformat(self, format: str | None, copy: bool = False) -> "SparseTensor":
        if format not in (None, "coo", "csr", "csc", "dia", "lil", "dok", "bsr"):
            raise ValueError(f"Format {format} is unknown.")
        if format in (None, self.format) and not copy:
            return self
        data, rows, columns = (self.summed() if format == "coo" != self.format else self).entries
        return self._like(ops.copy(data), rows, columns, format=format)

    def toarray(self) -> Tensor:
        data, rows, columns = self.entries
        return ops.reshape(_added(data, rows * self.shape[1] + columns, self.shape[0] * self.shape[1]), self.shape)

    todense = toarray

    def copy(self) -> "SparseTensor":
        return self.asformat(None, copy=True)

    def astype(self, dtype: Any, casting: str = "unsafe", copy: bool = True) -> "SparseTensor":
        return self.summed()._mapped(lambda x: ops.astype(x, dtype))

    def transpose(self, axes: None = None, copy: bool = False) -> "SparseTensor":
        data, rows, columns = self.entries
        return self._like(
            ops.copy(data), columns, rows, self.shape[::-1], {"csr": "csc", "csc": "csr"}.get(self.format)
        )

    def conjugate(self, copy: bool = True) -> "SparseTensor":
        return self._mapped(ops.conj)

    conj = conjugate

    def sum_duplicates(self) -> None:
        self.become(self.summed())

    sort_indices = eliminate_zeros = sum_duplicates  # a zero may have a derivative, so it stays

    # Arithmetic

    def __add__(self, other: Any) -> Any:
        if not is_sparse(other):
            if not isinstance(other, Tensor) and np.isscalar(other) and other == 0:
                return self.copy()
            if not ops.asarray(other).ndim:
                raise NotImplementedError("adding a nonzero scalar to a sparse array is not supported")
            return self.toarray() + ops.broadcast_to(ops.asarray(other), self.shape)
        if other.shape != self.shape:
            raise ValueError(f"inconsistent shapes: {self.shape} and {other.shape}")
        ours, theirs = self.entries, sparse_tensor(other).entries
        rows, columns = map(np.append, ours[1:], theirs[1:])
        total = self._like(ops.concat([ours[0], theirs[0]]), rows, columns, format=self._result_format)
        return total.summed() if total.values.size > 32 * max(self.shape) else total

    @property
    def _result_format(self) -> str:
        return "csc" if self.format == "csc" else "csr"

    def multiply(self, other: Any) -> "SparseTensor":
        if is_sparse(other) and other.shape == self.shape:
            data, rows, columns = self.entries
            return self._like(data * sparse_tensor(other)._at(rows, columns), rows, columns)
        other = ops.asarray(other.toarray() if is_sparse(other) else other)
        return self._mapped(
            lambda x: x * (ops.broadcast_to(other, self.shape)[self.entries[1:]] if other.ndim else other)
        )

    def power(self, n: Any) -> "SparseTensor":
        return self.summed()._mapped(lambda x: x**n)

    def __matmul__(self, other: Any) -> Any:
        other = sparse_tensor(other) if is_sparse(other) else ops.asarray(other)
        if other.ndim not in (1, 2) or other.shape[0] != self.shape[1]:
            raise ValueError(f"matmul: dimension mismatch between {self.shape} and {other.shape}")
        if isinstance(other, Tensor):
            data, rows, columns = self.entries
            picked = ops.gather(other, [ops.asarray(columns)])
            return _added((data if other.ndim == 1 else data[:, None]) * picked, rows, self.shape[0])
        (data, rows, inner), (right, starts, columns) = self.summed().entries, other.asformat("csr").summed().entries
        first, last = np.searchsorted(starts, [inner, inner + 1])
        ours = np.repeat(np.arange(len(inner)), last - first)
        theirs = np.arange(len(ours)) + (last - np.cumsum(last - first))[ours]
        shape = self.shape[0], other.shape[1]
        return self._like(data[ours] * right[theirs], rows[ours], columns[theirs], shape, self._result_format).summed()

    def __rmatmul__(self, other: Any) -> Any:
        return sparse_tensor(other) @ self if is_sparse(other) else (self.T @ ops.asarray(other).T).T

    def dot(self, other: Any) -> Any:
        return self @ other if _has_axes(other) else self.multiply(other)

    def __mul__(self, other: Any) -> Any:
        return self.dot(other) if self.is_matrix else self.multiply(other)

    def __rmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return sparse_tensor(other) * self
        return self.__rmatmul__(other) if self.is_matrix and _has_axes(other) else self.multiply(other)

    def __truediv__(self, other: Any) -> "SparseTensor":
        if is_sparse(other):
            raise TypeError("dividing by a sparse matrix is not supported with Tensors")
        return self.multiply(1 / other if isinstance(other, Tensor | int | float) else 1 / np.asarray(other))

    def __pow__(self, n: Any) -> "SparseTensor":
        if self.is_matrix and operator.index(n) < 1:
            raise ValueError("the power of a sparse matrix of Tensors must be a positive integer")
        return reduce(operator.matmul, [self] * n).copy() if self.is_matrix else self.power(n)

    def __neg__(self) -> "SparseTensor":
        return self._mapped(ops.negative)

    def __abs__(self) -> "SparseTensor":
        return self.summed()._mapped(ops.abs)

    def __sub__(self, other: Any) -> Any:
        return self + -(other if is_sparse(other) or np.isscalar(other) else ops.asarray(other))

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    __radd__ = __add__

    def __imul__(self, other: Any) -> Any:
        return NotImplemented if _has_axes(other) else self.become(self * other)

    def __itruediv__(self, other: Any) -> Any:
        return NotImplemented if _has_axes(other) else self.become(self / other)

    def sum(self, axis: int | None = None) -> Tensor:
        if axis is None:
            return ops.sum(self.values)
        total = _added(self.values, self.entries[1:][(1, 0)[axis]], self.shape[(1, 0)[axis]])
        return ops.expand_dims(total, axis) if self.is_matrix else total

    def mean(self, axis: int | None = None) -> Tensor:
        return self.sum(axis) / (self.shape[0] * self.shape[1] if axis is None else self.shape[axis])

    def diagonal(self, k: int = 0) -> Tensor:
        return self._at(*self._diagonal(k))

    def trace(self, offset: int = 0) -> Tensor:
        return ops.sum(self.diagonal(offset))

    # Indexing

    def _diagonal(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        rows = np.arange(max(0, -k), min(self.shape[0], self.shape[1] - k))
        return rows, rows + k

    def _at(self, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        """The elements at these places, with the latest writes."""
        keys = self._key(rows, columns)
        source = self.summed() if self._keys is None or keys.size > FEW else self
        data, stored, writes = source._entries[0], source._keys, source._writes
        assert stored is not None
        if not data.size:
            found = ops.zeros(keys.shape, data.dtype)
        else:
            places = np.minimum(np.searchsorted(stored, keys), data.size - 1)
            found = ops.where(stored[places] == keys, data[places], ops.zeros((), data.dtype))
        if not writes or writes.keys().isdisjoint(flat := keys.ravel().tolist()):
            return found
        parts = [writes[key] if key in writes else ops.reshape(found, -1)[i] for i, key in enumerate(flat)]
        return ops.reshape(ops.stack(parts), keys.shape) if keys.ndim else parts[0]

    def _few(self, key: Any) -> list[np.ndarray] | None:
        """The rows and columns, if a key names a few elements by integers."""
        if not isinstance(key, tuple) or len(key) != 2 or any(np.asarray(k).dtype.kind not in "iu" for k in key):
            return None
        if np.broadcast(*key).size > FEW:
            return None
        if any(np.any((k < -size) | (k >= size)) for k, size in zip(map(np.asarray, key), self.shape, strict=True)):
            raise IndexError(f"the index {key} is out of range for the shape {self.shape}")
        return [k.astype(np.int64) % size for k, size in zip(np.broadcast_arrays(*key), self.shape, strict=True)]

    def __getitem__(self, key: Any) -> Any:
        places, numbering = self._few(key := values(key)), Numbering()
        if places is None:
            return numbering.restored(numbering(self.asformat(self._result_format))[key])
        found = self._at(*places)
        if found.ndim < 2:
            return found[None] if found.ndim and self.is_matrix else found
        return self._like(*sparse_tensor(found).entries, found.shape)

    def __setitem__(self, key: Any, value: Any) -> None:
        places, numbering = self._few(key := values(key)), Numbering()
        if places is None:
            numbers = numbering(self).tolil()
            numbers[key] = 0 if np.isscalar(value) and value == 0 else numbering(value)
            self.become(numbering.restored(numbers).astype(self.dtype))
            return
        value, keys = ops.astype(value.toarray() if is_sparse(value) else value, self.dtype), self._key(*places)
        value = ops.reshape(value if value.size == keys.size else ops.broadcast_to(value, keys.shape), -1)
        if self._keys is None:
            self.__dict__ = vars(self.summed()) | {"_writes": {}}
        self._context = _context()
        self._writes.update(zip(keys.ravel().tolist(), value, strict=True))

    def setdiag(self, values: Any, k: int = 0) -> None:
        values, (rows, columns) = ops.asarray(values), self._diagonal(k)
        count = min(len(rows), values.size) if values.ndim else len(rows)
        self[rows[:count], columns[:count]] = values[:count] if values.ndim else values

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "this function cannot take a sparse matrix of Tensors. Use .toarray(), or .numpy() for SciPy's."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("to") and name[2:] in ("coo", "csr", "csc", "dia", "lil", "dok", "bsr"):
            return lambda copy=False: self.asformat(name[2:], copy)
        raise AttributeError(f"`{name}` is not supported on this sparse matrix of Tensors. .numpy() gives SciPy's.")

    def __repr__(self) -> str:
        return f"<{self.format} matrix of {self.dtype} Tensor values, with {self.nnz} entries and shape {self.shape}>"


def _context() -> tuple[Any, ...]:
    return thread.log, thread.log.listeners


def _has_axes(x: Any) -> bool:
    return is_sparse(x) or bool(ops.asarray(x).ndim)


def _added(terms: Tensor, places: np.ndarray, size: int) -> Tensor:
    return ops.scatter(ops.zeros_like(terms, shape=(size, *terms.shape[1:])), terms, [ops.asarray(places)], add=True)
