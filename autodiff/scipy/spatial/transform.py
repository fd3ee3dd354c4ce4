"""`scipy.spatial.transform` with Tensors. A rotation is a unit quaternion, with its scalar part last."""

import functools
from collections.abc import Callable, Iterator
from math import factorial, pi
from typing import Any

import numpy as np
import scipy.spatial.transform

from autodiff import arrays, linalg
from autodiff.dispatch.counterparts import adopted
from autodiff.dispatch.mirrors import mirror
from autodiff.dispatch.refusals import holds_tensors, is_live, refusal
from autodiff.scipy._objects import StandIn, in_scipy, kept, refuse_traced_draws
from tape import ops
from tape.ir.types import float64
from tape.ops.linalg_ties import GUARD
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor

__all__ = ["Rotation", "Slerp"]

_Theirs = scipy.spatial.transform.Rotation
_CONJUGATE = np.array([-1.0, -1, -1, 1])


def _in_scipy(name: str, *args: Any, **kwargs: Any) -> Any:
    return in_scipy(getattr(_Theirs, name), _Theirs, lambda theirs: Rotation._of(theirs.as_quat()))(*args, **kwargs)


def _method(ours: Callable[..., Any]) -> Callable[..., Any]:
    """SciPy's method runs in its place, unless a tape or a trace needs ours."""

    @functools.wraps(ours)
    def either(*args: Any, **kwargs: Any) -> Any:
        if is_live(*args, *kwargs.values()):
            return ours(*args, **kwargs)
        result = _in_scipy(ours.__name__, *args, **kwargs)
        return adopted(result) if holds_tensors([x for x in args if not isinstance(x, Rotation)]) else result

    return either


def _vectors(x: Any, name: str, *shape: int) -> Tensor:
    if (x := ops.asarray(x, float64)).shape[-len(shape) :] != shape:
        raise ValueError(f"Expected `{name}` to have shape {shape} or (..., {str(shape)[1:]}, got {x.shape}.")
    return x


def _dot(a: Any, b: Any) -> Tensor:
    return ops.sum(a * b, -1, keepdims=True)


def _unit(q: Tensor) -> Tensor:
    return q / ops.sqrt(ops.checked(_dot(q, q), _dot(q, q) != 0, "Found zero norm quaternions in `quat`."))


def _quaternion(rotation: Any) -> Tensor:
    return ops.asarray(rotation._quat if isinstance(rotation, Rotation) else rotation.as_quat())


def _product(p: Tensor, q: Tensor) -> Tensor:
    (u, a), (v, b) = ((x[..., :3], x[..., 3:]) for x in (p, q))
    return ops.concat([a * v + b * u + linalg.cross(u, v), a * b - _dot(u, v)], -1)


def _canonical(q: Tensor) -> Tensor:
    """With the sign that makes the first of w, x, y and z that is not zero positive."""
    leading = functools.reduce(lambda a, b: ops.where(a != 0, a, b), [q[..., i, None] for i in (3, 0, 1, 2)])
    return ops.where(leading < 0, -q, q)


def _nearest(m: Tensor) -> Tensor:
    """The quaternion of the rotation that is nearest to a matrix: the top eigenvector of Davenport's matrix."""
    trace, skew = linalg.trace(m)[..., None, None], (m - m.mT)[..., [2, 0, 1], [1, 2, 0]][..., None]
    davenport = arrays.block([[m + m.mT - trace * np.eye(3), skew], [skew.mT, trace]])
    return _top_eigenvector(davenport)


def _top_eigenvector(k: Tensor) -> Tensor:
    """Of a symmetric matrix whose other eigenvalues may be equal. Newton's steps bring in the derivatives."""
    values, vectors = linalg.eigh(ops.stop_gradient(k))
    q, scale = vectors[..., -1:], (values[..., -1] - values[..., 0])[..., None, None]
    q = ops.where(ops.take_along_axis(q, ops.argmax(abs(q), -2, keepdims=True), -2) < 0, -q, q)
    for _ in range(2):
        value = q.mT @ k @ q
        q = q + linalg.solve(value * np.eye(4) - k + scale * q @ q.mT, k @ q - value * q)
        q = q / ops.sqrt(q.mT @ q)
    return q[..., 0]


def _axes(seq: str) -> tuple[list[int], bool]:
    """The axes of a sequence of turns, and whether they turn with the body."""
    _Theirs.from_euler(seq, np.zeros(len(seq)))  # SciPy checks it
    return ["xyz".index(letter) for letter in seq.lower()], seq.isupper()


class Rotation(StandIn):
    """A rotation in three dimensions, or an array of them."""

    _quat: Any

    def __init__(self, quat: Any, normalize: bool = True, copy: bool = True, scalar_first: bool = False) -> None:
        self._quat = Rotation.from_quat(quat, scalar_first=scalar_first)._quat

    @staticmethod
    def _of(quat: Any) -> "Rotation":
        rotation = object.__new__(Rotation)
        rotation._quat = quat
        return rotation

    def _scipy(self) -> Any:
        return _Theirs(np.array(self._quat), normalize=False)

    def __getattr__(self, name: str) -> Any:
        theirs = super().__getattr__(name)
        return functools.partial(_in_scipy, name, self) if callable(theirs) else theirs

    identity = staticmethod(functools.partial(_in_scipy, "identity"))
    create_group = staticmethod(functools.partial(_in_scipy, "create_group"))
    from_davenport = staticmethod(functools.partial(_in_scipy, "from_davenport"))

    @staticmethod
    def random(num: int | None = None, rng: Any = None, **options: Any) -> "Rotation":
        """Drawn uniformly."""
        refuse_traced_draws(options.get("random_state", rng))
        return _in_scipy("random", num, **options, **({} if rng is None else {"rng": rng}))

    @staticmethod
    @_method
    def from_quat(quat: Any, *, scalar_first: bool = False) -> "Rotation":
        """From quaternions, which are normalised."""
        quat = _unit(_vectors(quat, "quat", 4))
        return Rotation._of(arrays.roll(quat, -1, -1) if scalar_first else quat)

    @staticmethod
    @_method
    def from_rotvec(rotvec: Any, degrees: bool = False) -> "Rotation":
        """From vectors along the axes, whose lengths are the angles."""
        half = _vectors(rotvec, "rotvec", 3) * (pi / 360 if degrees else 0.5)
        square = _dot(half, half)
        small, angle = square < 0.01, ops.sqrt(ops.where(square < 0.01, 1, square))
        cosine, sinc = (ops.horner(-square, [1 / factorial(2 * k + odd) for k in range(8)]) for odd in (0, 1))
        parts = half * ops.where(small, sinc, ops.sin(angle) / angle), ops.where(small, cosine, ops.cos(angle))
        return Rotation._of(ops.concat(parts, -1))

    @staticmethod
    @_method
    def from_mrp(mrp: Any) -> "Rotation":
        """From modified Rodrigues parameters."""
        square = _dot(mrp := _vectors(mrp, "mrp", 3), mrp)
        return Rotation._of(ops.concat([2 * mrp, 1 - square], -1) / (1 + square))

    @staticmethod
    @_method
    def from_matrix(matrix: Any, *, assume_valid: bool = False) -> "Rotation":
        """From matrices: the nearest rotation to each."""
        matrix = _vectors(matrix, "matrix", 3, 3)
        proper = linalg.det(ops.stop_gradient(matrix))[..., None, None] > 0
        return Rotation._of(_nearest(ops.checked(matrix, proper, "Non-positive determinant in rotation matrix")))

    @staticmethod
    @_method
    def from_euler(seq: str, angles: Any, degrees: bool = False) -> "Rotation":
        """From turns about up to three axes: fixed ones such as "xyz", or the body's, such as "XYZ"."""
        (axes, intrinsic), angles = _axes(seq), arrays.atleast_1d(ops.asarray(angles, float64))
        half = _vectors(angles, "angles", len(axes))[..., None] * (pi / 360 if degrees else 0.5)
        turns = list(ops.moveaxis(ops.sin(half) * np.eye(4)[axes] + ops.cos(half) * np.eye(4)[3], -2, 0))
        return Rotation._of(functools.reduce(_product, turns if intrinsic else turns[::-1]))

    @staticmethod
    @_method
    def concatenate(rotations: Any) -> "Rotation":
        """Several rotations, or arrays of them, as one array."""
        if isinstance(rotations, Rotation):
            return Rotation._of(_quaternion(rotations).copy())
        return Rotation._of(ops.concat([arrays.atleast_2d(_quaternion(each)) for each in rotations]))

    @staticmethod
    @_method
    def align_vectors(a: Any, b: Any, weights: Any = None, return_sensitivity: bool = False) -> Any:
        """The rotation that brings the vectors `b` nearest to `a`, and the root of the sum of squared distances."""
        a, b = _vectors(a, "a", 3), _vectors(b, "b", 3)
        if return_sensitivity or a.ndim != 2 or len(a) < 2:
            raise refusal("Rotation.align_vectors", "`return_sensitivity`, or a single vector, is not supported.")
        w = arrays.ones(len(a)) if weights is None else _vectors(weights, "weights", len(a))
        w = ops.checked(w, (w >= 0) & ops.isfinite(w), "with Tensors, `weights` must be finite and not negative")
        rotation = Rotation._of(_canonical(_nearest((a.T * w) @ b)))
        return rotation, linalg.norm(ops.sqrt(w)[:, None] * (a - rotation.apply(b)))

    @_method
    def as_quat(self, canonical: bool = False, *, scalar_first: bool = False) -> Any:
        """As unit quaternions."""
        quat = _canonical(_quaternion(self)) if canonical else _quaternion(self).copy()
        return arrays.roll(quat, 1, -1) if scalar_first else quat

    @_method
    def as_matrix(self) -> Any:
        """As matrices."""
        return _rotated(_quaternion(self)[..., None, :], np.eye(3)).mT

    @_method
    def as_rotvec(self, degrees: bool = False) -> Any:
        """As vectors along the axes, whose lengths are the angles."""
        quat = _canonical(_quaternion(self))
        vector, scalar = quat[..., :3], quat[..., 3:]
        square = _dot(vector, vector)
        small, sine = square < 0.01, ops.sqrt(ops.where(square < 0.01, 1, square))
        tangent = square / ops.where(small, scalar**2, 1)  # squared
        series = ops.horner(-tangent, [1 / (2 * k + 1) for k in range(10)]) / ops.where(small, scalar, 1)
        return vector * ops.where(small, series, arrays.arctan2(sine, scalar) / sine) * (360 / pi if degrees else 2)

    @_method
    def as_mrp(self) -> Any:
        """As modified Rodrigues parameters."""
        quat = _quaternion(self)
        quat = ops.where(quat[..., 3:] < 0, -quat, quat)
        return quat[..., :3] / (1 + quat[..., 3:])

    @_method
    def as_euler(self, seq: str, degrees: bool = False, **hints: Any) -> Any:
        """As turns about three axes. In gimbal lock the third is 0, as in SciPy, and the derivatives are NaN."""
        axes, intrinsic = _axes(seq)
        if len(axes) != 3:
            raise ValueError(f"Expected 3 axes, got {seq}.")
        i, j, last = axes[::-1] if intrinsic else axes
        k, quat = 3 - i - j, _quaternion(self)
        sign = (i - j) * (j - k) * (k - i) // 2
        a, b, c, d = quat[..., 3], quat[..., i], quat[..., j], quat[..., k] * sign
        if last != i:  # a quarter turn about the second axis makes the last axis the first
            a, b, c, d = a - c, b + d, c + a, d - b
        middle = 2 * arrays.arctan2(ops.hypot(c, d), ops.hypot(a, b))
        total, gap = arrays.arctan2(b, a), arrays.arctan2(d, c)
        at_zero, at_pi = middle <= 1e-7, middle >= pi - 1e-7
        gap = ops.where(at_zero, total if intrinsic else -total, gap)
        total = ops.where(at_pi, gap if intrinsic else -gap, total)
        angles = (
            [total - gap, middle, total + gap] if last == i else [total - gap, middle - pi / 2, sign * (total + gap)]
        )
        stacked = ops.stack(angles[::-1] if intrinsic else angles, -1)
        stacked = ops.where(abs(stacked) > pi, stacked - 2 * pi * ops.sign(stacked), stacked)
        stacked = apply(GUARD, stacked, (at_zero | at_pi)[..., None], order=1)
        return stacked * (180 / pi) if degrees else stacked

    @_method
    def apply(self, vectors: Any, inverse: bool = False) -> Any:
        """The vectors, rotated."""
        return _rotated(_quaternion(self) * (_CONJUGATE if inverse else 1), _vectors(vectors, "vectors", 3))

    @_method
    def inv(self) -> "Rotation":
        """The inverse."""
        return Rotation._of(_quaternion(self) * _CONJUGATE)

    @_method
    def magnitude(self) -> Any:
        """The angle."""
        quat = _quaternion(self)
        return 2 * arrays.arctan2(linalg.norm(quat[..., :3], axis=-1), abs(quat[..., 3]))

    @_method
    def mean(self, weights: Any = None) -> "Rotation":
        """The rotation whose matrix is nearest to all of these."""
        quat = _quaternion(self).reshape(-1, 4)
        return Rotation._of(
            _top_eigenvector((quat.T * (1 if weights is None else ops.asarray(weights).ravel())) @ quat)
        )

    @_method
    def __mul__(self, other: Any) -> "Rotation":
        return Rotation._of(_product(_quaternion(self), _quaternion(other)))

    def __rmul__(self, other: Any) -> "Rotation":
        return Rotation.from_quat(other.as_quat()) * self if isinstance(other, _Theirs) else NotImplemented

    @_method
    def __pow__(self, n: Any) -> "Rotation":
        if not holds_tensors(n) and n in (1, -1):
            return self.inv() if n < 0 else Rotation.concatenate(self)
        return Rotation.from_rotvec(n * self.as_rotvec())

    @property
    def single(self) -> bool:
        return self._quat.ndim == 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self._quat.shape[:-1]

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self.single:
            raise TypeError("Single rotation has no len().")
        return len(self._quat)

    def __getitem__(self, indexer: Any) -> "Rotation":
        if self.single:
            raise TypeError("Single rotation is not subscriptable.")
        return Rotation._of((_quaternion(self) if is_live(indexer) else self._quat)[indexer].copy())

    def __setitem__(self, indexer: Any, value: Any) -> None:
        if self.single:
            raise TypeError("Single rotation is not subscriptable.")
        self._quat = _quaternion(self).copy()
        self._quat[indexer] = _quaternion(value)

    def __iter__(self) -> Iterator["Rotation"]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Rotation.from_quat({self._quat!r})"


def _rotated(quat: Tensor, vectors: Any) -> Tensor:
    twice = 2 * linalg.cross(quat[..., :3], vectors)
    return vectors + quat[..., 3:] * twice + linalg.cross(quat[..., :3], twice)


class Slerp:
    """Rotations between those at given times, turning at a constant rate about a fixed axis."""

    def __init__(self, times: Any, rotations: Any) -> None:
        self.times, self.rotations = kept(times), Rotation.concatenate([rotations])
        if self.times.shape != (len(rotations),) or len(rotations) < 2:
            raise ValueError(
                f"expected one time for each of at least 2 rotations, not times of shape {self.times.shape}"
            )
        gaps = arrays.diff(self.times)
        self.timedelta = kept(ops.checked(gaps, gaps > 0, "Times must be in strictly increasing order."))
        self.rotvecs = (self.rotations[:-1].inv() * self.rotations[1:]).as_rotvec()

    def __call__(self, times: Any) -> Rotation:
        times, keys = ops.asarray(times, float64), ops.asarray(self.times)
        times = ops.checked(
            times, (times >= keys[0]) & (times <= keys[-1]), "Interpolation times must be within the range"
        )
        index = ops.maximum(ops.searchsorted(keys, times) - 1, 0)
        share = (times - keys[index]) / ops.asarray(self.timedelta)[index]
        return self.rotations[index] * Rotation.from_rotvec(ops.asarray(self.rotvecs)[index] * share[..., None])


mirror(__name__)
