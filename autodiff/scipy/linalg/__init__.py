"""`scipy.linalg` with Tensors, under SciPy's conventions."""

from autodiff.dispatch.mirrors import mirror as _mirror
from autodiff.scipy.linalg import _equations, _factorizations, _matrices, _systems
from autodiff.scipy.linalg._equations import *
from autodiff.scipy.linalg._factorizations import *
from autodiff.scipy.linalg._matrices import *
from autodiff.scipy.linalg._systems import *

_mirror(__name__, [*_equations.__all__, *_factorizations.__all__, *_matrices.__all__, *_systems.__all__])
