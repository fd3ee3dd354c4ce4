"""`scipy.special` with Tensors."""

import inspect
from typing import Any

import numpy as np
import scipy.special

import autodiff.special
from autodiff.dispatch.counterparts import Ufunc
from autodiff.dispatch.mirrors import mirror, stands_for


def _counterpart(name: str) -> Any:
    theirs = getattr(scipy.special, name)
    if isinstance(ufunc := inspect.unwrap(theirs), np.ufunc):  # SCIPY_ARRAY_API wraps some
        return Ufunc(ufunc, adopts=False)
    return stands_for(theirs)(getattr(autodiff.special, name))


_ours = {name: _counterpart(name) for name in autodiff.special.__all__}
globals().update(_ours)
mirror(__name__, _ours)
