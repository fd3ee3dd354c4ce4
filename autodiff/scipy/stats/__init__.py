"""`scipy.stats` with Tensors: distributions in all their parameters, and statistics of samples."""

import typing as _typing

from autodiff.dispatch.mirrors import mirror as _mirror
from autodiff.scipy.stats import _multivariate, _samples, _univariate

_ours = _univariate.DISTRIBUTIONS | {
    name: getattr(module, name) for module in (_multivariate, _samples) for name in module.__all__
}
globals().update(_ours)
_mirror(__name__, _ours)

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
