"""`scipy.integrate` with Tensors."""

from autodiff.dispatch.mirrors import mirror as _mirror
from autodiff.scipy.integrate import _odes, _quadrature, _samples
from autodiff.scipy.integrate._odes import *
from autodiff.scipy.integrate._quadrature import *
from autodiff.scipy.integrate._samples import *

_mirror(__name__, [*_odes.__all__, *_quadrature.__all__, *_samples.__all__])
