"""`numpy.fft` with Tensors."""

import numpy.fft

from autodiff.dispatch.counterparts import numpy_functions
from autodiff.dispatch.mirrors import mirror

_ours = numpy_functions(numpy.fft)
globals().update(_ours)
mirror(__name__, _ours)
