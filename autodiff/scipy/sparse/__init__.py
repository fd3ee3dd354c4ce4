"""`scipy.sparse` with Tensor values. Where the entries are must not depend on a placeholder."""

from autodiff.dispatch.mirrors import mirror as _mirror
from autodiff.scipy.sparse import _building, _classes
from autodiff.scipy.sparse._building import *

globals().update(_classes.CLASSES | _building.CONSTANTS)

_mirror(__name__, [*_building.__all__, *_classes.CLASSES])
