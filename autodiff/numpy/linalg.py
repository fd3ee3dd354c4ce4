"""`numpy.linalg` with Tensors."""

from typing import Any

import numpy.linalg

import autodiff.linalg
from autodiff.dispatch.counterparts import numpy_function, numpy_functions
from autodiff.dispatch.mirrors import mirror
from tape import ops
from tape.errors import TraceError
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor


def _is_real(a: Tensor, eigenvalues: Tensor) -> bool:
    """Whether NumPy would give real results. A placeholder's stay complex, since its values are not known."""
    try:
        return a.type.kind != "c" and bool(ops.all(ops.imag(eigenvalues) == 0))
    except TraceError:
        return False


def _eig(a: Any) -> Any:
    result = autodiff.linalg.eig(a := as_tensor(a))
    return autodiff.linalg.EigResult(*map(ops.real, result)) if _is_real(a, result.eigenvalues) else result


def _eigvals(a: Any) -> Tensor:
    values = autodiff.linalg.eigvals(a := as_tensor(a))
    return ops.real(values) if _is_real(a, values) else values


eig, eigvals = numpy_function(numpy.linalg.eig, _eig), numpy_function(numpy.linalg.eigvals, _eigvals)
_ours = numpy_functions(numpy.linalg) | {"eig": eig, "eigvals": eigvals}
globals().update(_ours)
mirror(__name__, _ours)
