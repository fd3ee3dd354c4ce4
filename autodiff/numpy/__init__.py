"""NumPy with Tensors: write `import autodiff.numpy as np` in place of `import numpy as np`.

A new array of floats is a Tensor, so it can be filled in a loop. Whatever needs no gradient is NumPy's own.
"""

import typing as _typing
import warnings as _warnings

import numpy as _numpy

from autodiff.dispatch.counterparts import numpy_functions as _numpy_functions
from autodiff.dispatch.mirrors import mirror as _mirror
from autodiff.numpy import _construction, _histograms, _polynomials

_ours = _numpy_functions(_numpy) | {
    name: getattr(module, name) for module in (_construction, _histograms, _polynomials) for name in module.__all__
}
globals().update(_ours)
_mirror(__name__, _ours)

# NumPy shuffles what is not its own array by swapping items, which would duplicate a Tensor's rows: they are views.
_warnings.filterwarnings("error", "you are shuffling a 'Tensor' object")

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
