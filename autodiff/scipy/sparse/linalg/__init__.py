"""`scipy.sparse.linalg` with Tensors."""

from autodiff.dispatch.mirrors import mirror as _mirror
from autodiff.scipy.sparse.linalg import _functions, _systems
from autodiff.scipy.sparse.linalg._functions import *
from autodiff.scipy.sparse.linalg._systems import *

_mirror(__name__, [*_functions.__all__, *_systems.__all__])
