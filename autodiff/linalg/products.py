"""Products and powers of matrices, and the top-level functions under the signatures that `linalg` gives them."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from autodiff.arrays import products, shapes
from autodiff.arrays.products import tensordot, vecdot
from autodiff.linalg.systems import inv
from tape import ops
from tape.ops import matmul
from tape.ops.linalg import matrices
from tape.ops.views import matrix_transpose
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor

__all__ = [
    "cross", "diagonal", "matmul", "matrix_power", "matrix_transpose", "multi_dot", "outer", "tensordot",
    "trace", "vecdot",
]  # fmt: skip


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """The cross product of the vectors of length three along an axis."""
    x1, x2 = as_tensor(x1), as_tensor(x2)
    if not (x1.ndim and x2.ndim and x1.shape[axis] == 3 == x2.shape[axis]):
        raise ValueError(f"cross needs length 3 along axis {axis}, and got {x1.type} and {x2.type}")
    return products.cross(x1, x2, axis=axis)


def outer(x1: Any, x2: Any, /) -> Tensor:
    """The outer product of two vectors."""
    x1, x2 = as_tensor(x1), as_tensor(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"linalg.outer needs two vectors, and got {x1.type} and {x2.type}. ad.outer flattens.")
    return products.outer(x1, x2)


def diagonal(x: Any, /, *, offset: int = 0) -> Tensor:
    """A diagonal of each matrix in the last two axes."""
    return shapes.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum along a diagonal of each matrix in the last two axes."""
    return products.trace(x, offset, -2, -1, dtype)


def matrix_power(a: Any, n: int) -> Tensor:
    """The product of `n` copies of a square matrix, or of its inverse if `n` is negative."""
    a, n = as_tensor(a), operator.index(n)
    matrices(a.type, "matrix_power", square=True)
    if n == 0:
        return ops.broadcast_to(ops.eye(a.shape[-1], dtype=a.dtype, device=a.device), a.shape)
    base = inv(a) if n < 0 else ops.copy(a)
    result = base
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def multi_dot(arrays: Sequence[Any]) -> Tensor:
    """The product of matrices, in the order that takes the fewest operations. The first and last may be vectors."""
    parts = [as_tensor(x) for x in arrays]
    if len(parts) < 2:
        raise ValueError("multi_dot needs at least two arrays")
    if len(parts) == 2:
        return products.dot(*parts)
    if any(x.ndim != 2 for x in parts[1:-1]) or any(x.ndim not in (1, 2) for x in (parts[0], parts[-1])):
        raise ValueError(f"multi_dot needs matrices, with vectors only at the ends: got {[x.type for x in parts]}")
    sizes = [parts[0].shape[0] if parts[0].ndim == 2 else 1, *[x.shape[0] for x in parts[1:]]]
    sizes.append(parts[-1].shape[1] if parts[-1].ndim == 2 else 1)
    sizes = [size if type(size) is int else 100 for size in sizes]  # a guess, for an unknown dimension
    best = {(i, i + 1): (0, i) for i in range(len(parts))}  # for each run of parts: its cost, and where it splits
    for i, k in sorted(itertools.combinations(range(len(sizes)), 2), key=lambda run: run[1] - run[0])[len(parts) :]:
        best[i, k] = min((best[i, j][0] + best[j, k][0] + sizes[i] * sizes[j] * sizes[k], j) for j in range(i + 1, k))

    def product(i: int, k: int) -> Tensor:
        return parts[i] if k == i + 1 else product(i, best[i, k][1]) @ product(best[i, k][1], k)

    return product(0, len(parts))
