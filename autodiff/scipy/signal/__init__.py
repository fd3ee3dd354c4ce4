"""`scipy.signal` with Tensors."""

from autodiff.dispatch.mirrors import mirror as _mirror
from autodiff.scipy.signal import _convolution, _filters, _spectra
from autodiff.scipy.signal._convolution import *
from autodiff.scipy.signal._filters import *
from autodiff.scipy.signal._spectra import *

_mirror(__name__, [*_convolution.__all__, *_filters.__all__, *_spectra.__all__])
