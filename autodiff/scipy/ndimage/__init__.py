"""`scipy.ndimage` with Tensors."""

from autodiff.dispatch.mirrors import mirror as _mirror
from autodiff.scipy.ndimage import _filters, _interpolation
from autodiff.scipy.ndimage._filters import *
from autodiff.scipy.ndimage._interpolation import *

_mirror(__name__, [*_filters.__all__, *_interpolation.__all__])
