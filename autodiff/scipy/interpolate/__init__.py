"""`scipy.interpolate` with Tensors: derivatives by the data, their positions and the query."""

from autodiff.dispatch.mirrors import mirror as _mirror
from autodiff.scipy.interpolate import _grids, _piecewise, _splines
from autodiff.scipy.interpolate._grids import *
from autodiff.scipy.interpolate._piecewise import *
from autodiff.scipy.interpolate._splines import *

globals().update(_splines.CONVERTING)
_mirror(__name__, [*_grids.__all__, *_piecewise.__all__, *_splines.__all__])
