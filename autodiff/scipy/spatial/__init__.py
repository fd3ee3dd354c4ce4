"""`scipy.spatial` with Tensors: its `distance` and `transform`."""

from typing import Any

import scipy.spatial

from autodiff.dispatch.mirrors import mirror, stands_for
from autodiff.scipy.spatial import distance

__all__ = ["distance_matrix"]


@stands_for(scipy.spatial.distance_matrix)
def distance_matrix(x: Any, y: Any, p: float = 2, threshold: int = 1000000) -> Any:
    """Minkowski's distance between each row of `x` and each row of `y`."""
    return distance.cdist(x, y, "minkowski", p=p)


mirror(__name__)
