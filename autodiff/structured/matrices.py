"""A pattern and its entries as a SciPy array, at once or on the way out of `jit`."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

from jax import tree_util
from scipy import sparse

from tape.errors import GradientError, TraceError
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor


class Template:
    """A sparsity pattern. As a part of a container's structure, it is equal only to itself."""

    def __init__(self, pattern: sparse.csr_array) -> None:
        self.pattern = pattern

    def filled(self, leaves: Sequence[Tensor]) -> Any:
        (entries,) = leaves
        if entries.ndim != 1:
            raise TraceError("SciPy's sparse arrays cannot be stacked by vmap or scan. Call the function in a loop.")
        if thread.log.tracing:
            return _Pending(self, entries)
        if thread.log.follows(entries._value):
            raise GradientError(
                "a sparse derivative is a SciPy array, which would lose the gradient that a tape is following. Use the "
                "dense ad.jacobian or ad.hessian, or call it under tape.stop_recording() or on ad.stop_gradient(x)."
            )
        # A copy skips SciPy's checks, which take as long as the products on a small problem.
        matrix = copy.copy(self.pattern)
        matrix.data, matrix.indices, matrix.indptr = entries.numpy(), matrix.indices.copy(), matrix.indptr.copy()
        return matrix


class _Pending:
    """A container whose one leaf is the entries. When `jit` nests its results again, it becomes the SciPy array."""

    __array_ufunc__ = None

    def __init__(self, template: Template, entries: Tensor) -> None:
        self.template, self.entries = template, entries

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError("a sparse derivative has no values inside jit. Return it as it is, and use it outside.")

    __getattr__ = __getitem__ = __array__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __matmul__ = __rmatmul__ = _refuse


tree_util.register_pytree_node(_Pending, lambda x: ([x.entries], x.template), Template.filled)
