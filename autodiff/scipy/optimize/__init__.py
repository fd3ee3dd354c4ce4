"""`scipy.optimize` with Tensors. Solvers get our derivatives, and their answers are differentiated implicitly."""

from autodiff.dispatch.mirrors import mirror as _mirror
from autodiff.scipy.optimize import _fits, _minima, _roots
from autodiff.scipy.optimize._fits import *
from autodiff.scipy.optimize._minima import *
from autodiff.scipy.optimize._roots import *

_mirror(__name__, [*_fits.__all__, *_minima.__all__, *_roots.__all__])
