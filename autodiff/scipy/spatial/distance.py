"""`scipy.spatial.distance` with Tensors. Each metric reduces the last axis of operands that broadcast."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.spatial.distance

from autodiff import arrays, linalg, special
from autodiff.arrays.operands import inexact
from autodiff.dispatch.mirrors import mirror, stands_for, unsupported
from autodiff.dispatch.refusals import holds_tensors
from autodiff.transforms.checkpoint import checkpoint
from tape import ops
from tape.ir.types import float64
from tape.recorder.expressions import same_expression
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

BLOCK = 1 << 22  # differences of coordinates to hold at once; beyond that they are computed again for the gradient


def _sum(terms: Tensor, w: Any) -> Tensor:
    if w is not None:
        terms = terms * ops.checked(w := inexact(w), w >= 0, "Input weights should be all non-negative")
    return ops.sum(terms, -1)


def _chebyshev(u: Tensor, v: Tensor, w: Any = None) -> Tensor:
    return ops.max(abs(u - v) if w is None else ops.where(inexact(w) > 0, abs(u - v), 0), -1)


def _minkowski(u: Tensor, v: Tensor, p: Any = 2, w: Any = None) -> Tensor:
    if holds_tensors(p):
        return _sum(abs(u - v) ** p, w) ** (1 / p)
    if p <= 0:
        raise ValueError("p must be greater than 0")
    if p == math.inf:
        return _chebyshev(u, v, w)
    if w is None:
        return linalg.vector_norm(u - v, axis=-1, ord=p)
    return _sum((u - v) ** 2 if p == 2 else abs(u - v) ** p, w) ** (1 / p)


def _correlation(u: Tensor, v: Tensor, w: Any = None, centered: bool = True) -> Tensor:
    if centered:
        u, v = (x - (_sum(x, w) / _sum(ops.ones_like(x), w))[..., None] for x in (u, v))
    exact = 1 - _sum(u * v, w) / ops.sqrt(_sum(u * u, w) * _sum(v * v, w))
    return exact - ops.stop_gradient(exact - ops.clip(exact, 0, 2))  # only rounding takes it beyond


def _jensenshannon(p: Tensor, q: Tensor, base: Any = None) -> Tensor:
    p, q = (x / ops.sum(x, -1, keepdims=True) for x in (p, q))
    divergence = ops.sum(special.rel_entr(p, (p + q) / 2) + special.rel_entr(q, (p + q) / 2), -1) / 2
    return ops.sqrt(divergence / (1 if base is None else math.log(base)))


_METRICS: dict[str, Any] = {
    "braycurtis": lambda u, v, w=None: _sum(abs(u - v), w) / _sum(abs(u + v), w),
    "canberra": lambda u, v, w=None: _sum(ops.where((u == 0) & (v == 0), 0, abs(u - v) / (abs(u) + abs(v))), w),
    "chebyshev": _chebyshev,
    "cityblock": lambda u, v, w=None: _sum(abs(u - v), w),
    "correlation": _correlation,
    "cosine": lambda u, v, w=None: _correlation(u, v, w, centered=False),
    "euclidean": lambda u, v, w=None: _minkowski(u, v, 2, w),
    "jensenshannon": _jensenshannon,
    "mahalanobis": lambda u, v, VI: ops.sqrt(ops.sum(((u - v) @ arrays.atleast_2d(VI)) * (u - v), -1)),
    "minkowski": _minkowski,
    "seuclidean": lambda u, v, V: _minkowski(u, v, 2, 1 / inexact(V)),
    "sqeuclidean": lambda u, v, w=None: _sum((u - v) ** 2, w),
}


def _between_vectors(name: str) -> Callable[..., Any]:
    @functools.wraps(_METRICS[name])
    def distance(*args: Any, **kwargs: Any) -> Tensor:
        keys = ("p", "q") if name == "jensenshannon" else ("u", "v")
        u, v = map(inexact, [*args[:2], *[kwargs.pop(key) for key in keys[len(args) :]]])
        if name == "jensenshannon":  # it takes stacks, along its default axis
            u, v = ops.moveaxis(u, 0, -1), ops.moveaxis(v, 0, -1)
        elif u.ndim != 1 or v.ndim != 1:
            raise ValueError("Input vector should be 1-D.")
        return _METRICS[name](u, v, *args[2:], **kwargs)

    distance.__doc__ = f"The {name} distance between two vectors."
    return stands_for(getattr(scipy.spatial.distance, name))(distance)


def _rows(x: Any) -> Tensor:
    if (x := ops.asarray(x, float64)).ndim != 2:
        raise ValueError(f"A 2-dimensional array must be passed. (Shape was {x.shape}).")
    return x


def _pairs(metric: Any, options: dict[str, Any], a: Tensor, b: Tensor, first: Any, second: Any, data: Tensor) -> Tensor:
    """The distances between the rows `a[first]` and `b[second]`, whose indices broadcast."""
    if callable(metric):
        pairs = np.broadcast(first, second)
        return ops.asarray([metric(a[i], b[j], **options) for i, j in pairs], float64).reshape(pairs.shape)
    if metric == "seuclidean" and options.get("V") is None:
        options["V"] = arrays.var(data, 0, ddof=1)
    if metric == "mahalanobis" and options.get("VI") is None:
        options["VI"] = linalg.inv(arrays.atleast_2d(arrays.cov(data.T))).T

    def block(rows: slice) -> Tensor:
        return _METRICS[metric](a[first[rows]], b[second[rows] if len(second) > 1 else second], **options)

    step = max(BLOCK // max(a.shape[1] * math.prod(second.shape[1:]), 1), 1)
    if len(first) <= step:
        return block(slice(None))
    return ops.concat([checkpoint(functools.partial(block, slice(i, i + step)))() for i in range(0, len(first), step)])


def _is_scipys(metric: Any, *arguments: Any) -> bool:
    """Whether to leave a call to SciPy. A function may close over Tensors."""
    if callable(metric):
        return not (thread.log.tracing or thread.log.listeners or holds_tensors(*arguments))
    return metric not in _METRICS or not holds_tensors(*arguments)


@stands_for(scipy.spatial.distance.cdist, always=True)
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, out: Any = None, **kwargs: Any) -> Any:
    """The distance between each row of `XA` and each row of `XB`."""
    if out is not None or _is_scipys(metric, XA, XB, kwargs):
        what = f"metric={metric!r}" if out is None else "its argument `out`"
        return unsupported(scipy.spatial.distance.cdist, (XA, XB, metric), kwargs | {"out": out}, what)
    a, b = _rows(XA), _rows(XB)
    is_one_set = XA is XB or same_expression(a, b)
    if a.shape[1] != b.shape[1]:
        raise ValueError("XA and XB must have the same number of columns (i.e. feature dimension.)")
    distances = _pairs(metric, kwargs, a, b, np.arange(len(a))[:, None], np.arange(len(b))[None], ops.concat([a, b]))
    if not is_one_set or callable(metric) or metric in ("sqeuclidean", "cosine", "correlation"):
        return distances
    # A point's distance from itself stays 0. Its kink would make every second derivative NaN.
    return ops.where(np.eye(len(a), dtype=bool) & (distances == 0), 0, distances)


@stands_for(scipy.spatial.distance.pdist, always=True)
def pdist(X: Any, metric: Any = "euclidean", *, out: Any = None, **kwargs: Any) -> Any:
    """The distance between each row and each later row, as one vector."""
    if out is not None or _is_scipys(metric, X, kwargs):
        what = f"metric={metric!r}" if out is None else "its argument `out`"
        return unsupported(scipy.spatial.distance.pdist, (X, metric), kwargs | {"out": out}, what)
    x = _rows(X)
    first, second = np.triu_indices(len(x), 1)
    return _pairs(metric, kwargs, x, x, first, second, x)


@stands_for(scipy.spatial.distance.squareform)
def squareform(X: Any, force: str = "no", checks: bool = True) -> Tensor:
    """The symmetric matrix of a vector of distances, or the vector of such a matrix."""
    x = ops.asarray(X)
    # SciPy checks the shape, and says where each distance goes.
    if x.ndim != 2:
        places = scipy.spatial.distance.squareform(np.arange(1, x.size + 1).reshape(x.shape), force)
        return ops.pad(x, [(1, 0)])[places]
    places = scipy.spatial.distance.squareform(np.arange(x.size).reshape(x.shape), force, checks=False)
    if checks:
        valid = ops.all(x == x.T) & ops.all(arrays.diagonal(x) == 0)
        x = ops.checked(x, valid, "Distance matrix 'X' must be symmetric, with a diagonal of zeros.")
    return x.ravel()[places]


globals().update({name: _between_vectors(name) for name in _METRICS})
mirror(__name__, ["cdist", "pdist", "squareform", *_METRICS])
