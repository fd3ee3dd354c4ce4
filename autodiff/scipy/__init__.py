"""SciPy with Tensors: write `from autodiff.scipy import stats` in place of `from scipy import stats`.

Each submodule is loaded when it is first used. Whatever needs no gradient is SciPy's own.
"""

from autodiff.dispatch.mirrors import mirror as _mirror

_mirror(__name__)
