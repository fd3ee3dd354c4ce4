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

_GIVES_REAL = numpy.linalg.eigvals([[1.0]]).dtype.kind == "f"  # later releases of NumPy always give complex ones


def all_real(a: Tensor, eigenvalues: Tensor) -> bool:
    """A placeholder's eigenvalues count as complex, since they are not known."""
    try:
        return a.type.kind != "c" and bool(ops.all(ops.imag(eigenvalues) == 0))
    except TraceError:
        return False


def _eig(a: Any) -> Any:
    result = autodiff.linalg.eig(a := as_tensor(a))
    return (
        autodiff.linalg.EigResult(*map(ops.real, result)) if _GIVES_REAL and all_real(a, result.eigenvalues) else result
    )


def _eigvals(a: Any) -> Tensor:
    values = autodiff.linalg.eigvals(a := as_tensor(a))
    return ops.real(values) if _GIVES_REAL and all_real(a, values) else values


eig, eigvals = numpy_function(numpy.linalg.eig, _eig), numpy_function(numpy.linalg.eigvals, _eigvals)
_ours = numpy_functions(numpy.linalg) | {"eig": eig, "eigvals": eigvals}
globals().update(_ours)
mirror(__name__, _ours)
