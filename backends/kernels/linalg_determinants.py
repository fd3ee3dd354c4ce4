"""Kernels for determinants, and for their derivatives of every order at matrices of every rank."""

import functools
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from backends.kernels.linalg import adjoint, diagonal, each_matrix, eliminate, empty, identities, lapack_binder
from backends.registry import NUMPY, XLA, Array, Bound, kernel
from tape.ir.schema import Signature
from tape.ops.linalg import COFACTORS, DET, FACTORED_SLOGDET, SLOGDET


@lapack_binder(SLOGDET, DET, backend=NUMPY, passes=8, library=True)
def determinant_on_numpy(xp: Any, signature: Signature) -> Bound:
    return np.linalg.det if signature.schema is DET else np.linalg.slogdet


def _from_pivots(xp: Any, pivots: Array, rows: Array) -> tuple[Array, Array]:
    swapped = rows != xp.arange(rows.shape[-1], dtype=rows.dtype)
    signs = xp.sign(pivots) if pivots.dtype.kind == "c" else xp.where(pivots < 0, -1, xp.ones_like(pivots))
    return xp.where(swapped, -signs, signs).prod(-1), xp.log(xp.abs(pivots)).sum(-1)


@kernel(FACTORED_SLOGDET, passes=14, library=True)
def factored_slogdet(xp: Any, lu: Array, rows: Array) -> tuple[Array, Array]:
    pivots = diagonal(xp, lu)
    sign, log = _from_pivots(xp, pivots, rows)
    singular = (pivots == 0).any(-1)
    return xp.where(singular, 0, sign), xp.where(singular, -np.inf, log)


@jax.jit
def _slogdet(a: Array) -> tuple[Array, Array]:
    return factored_slogdet(jnp, *lax.linalg.lu(a)[:2])


@kernel(SLOGDET, backend=XLA)
def slogdet(xp: Any, a: Array) -> tuple[Array, Array]:
    return _slogdet(a)


@kernel(DET, backend=XLA)
def det(xp: Any, a: Array) -> Array:
    sign, log = _slogdet(a)
    return sign * xp.exp(log)


@lapack_binder(COFACTORS, passes=20)
def cofactors(xp: Any, signature: Signature) -> Bound:
    zeros = empty(xp, signature)

    def derivative(a: Array, *directions: Array) -> Array:
        if a.size == 0 or len(directions) >= a.shape[-1]:  # past the degree of the polynomial
            return zeros(a, *directions)
        if directions:
            return _by_svd(xp, a, *directions)
        return _by_minors(xp, a) if a.shape[-1] in (2, 3) else _by_inverse(xp, a)

    return derivative


def _by_minors(xp: Any, a: Array) -> Array:
    """For order 2 or 3. With rows and columns taken cyclically, a minor of order 2 needs no sign."""
    if a.shape[-1] == 2:
        return a[..., ::-1, ::-1] * np.array([[1, -1], [-1, 1]], a.dtype)
    at = [[a[..., i % 3, j % 3] for j in range(1, 5)] for i in range(1, 5)]
    minors = [at[i][j] * at[i + 1][j + 1] - at[i][j + 1] * at[i + 1][j] for i in range(3) for j in range(3)]
    return xp.stack(minors, -1).reshape(a.shape)


_inverse_or_nan = each_matrix(np.linalg.inv, lambda a: np.linalg.inv(a) if np.linalg.slogdet(a)[0] else a * np.nan)


def _by_inverse(xp: Any, a: Array) -> Array:
    """`det(a) * inv(a).T` for the matrices where that is accurate, at a tenth of the cost of an SVD."""
    if xp is np:
        inverse, determinant = _inverse_or_nan(a), np.linalg.det(a)
    else:
        inverse, pivots, rows = eliminate(a, identities(a))
        sign, log = _from_pivots(xp, pivots, rows)
        determinant = sign * xp.exp(log)
    info, size = np.finfo(a.dtype), xp.abs(determinant)
    condition = xp.abs(a * inverse.mT).sum((-2, -1))  # of the determinant, whatever the scales of rows and columns
    accurate = (condition < a.shape[-1] * info.eps**-0.5) & (size > info.tiny) & (size < info.max)
    quick = determinant[..., None, None] * inverse.mT

    if xp is not np:
        return lax.cond(
            accurate.all(), lambda: quick, lambda: xp.where(accurate[..., None, None], quick, _by_svd(xp, a))
        )
    if not accurate.all():
        quick[~accurate] = _by_svd(np, a[~accurate])
    return quick


def _by_svd(xp: Any, a: Array, *directions: Array) -> Array:
    """Leibniz's formula, differentiated in the bases that make `a` diagonal.

    There the derivative of order m is a sum over m distinct indices and their permutations: of the sign, one
    element of each direction, and the product of the other singular values. Nothing is divided by.
    """
    finite = xp.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = xp.linalg.svd(xp.where(finite, a, 0))
    rotated = [adjoint(u) @ x @ adjoint(vh) for x in directions]
    order = len(directions) + 1
    weights, total = _products_of_others(xp, s, order).astype(a.dtype), 0
    for image in itertools.permutations(range(order)):
        terms = [item for k, x in enumerate(rotated, 1) for item in (x, [..., k, image[k]])]
        term = xp.einsum(weights, [..., *range(order)], *terms, [..., *sorted({0, image[0]})])
        odd = sum(i > j for i, j in itertools.combinations(image, 2)) % 2
        term = term if image[0] else term[..., None] * xp.eye(a.shape[-1], dtype=a.dtype)
        total = total - term if odd else total + term
    phase = xp.linalg.slogdet(u @ vh)[0][..., None, None]
    return xp.where(finite, phase * (u.conj() @ total @ vh.conj()), xp.nan)


def _products_of_others(xp: Any, s: Array, order: int) -> Array:
    """For each tuple of indices, the product of the values that it leaves out; or zero if it repeats an index."""
    n = s.shape[-1]

    def along(x: Array, axis: int) -> Array:
        return x.reshape(*x.shape[:-1], *[n if other == axis else 1 for other in range(order)])

    def others(x: Array) -> Array:
        return x.sum(-1).reshape(*x.shape[:-1], *[1] * order) - sum(along(x, axis) for axis in range(order))

    indices = [along(xp.arange(n), axis) for axis in range(order)]
    distinct = [i != j for i, j in itertools.combinations(indices, 2)]
    nonzero = functools.reduce(operator.and_, distinct, others((s == 0).astype(int)) == 0)
    return xp.where(nonzero, xp.exp(others(xp.log(xp.where(s == 0, 1, s).astype(float)))), 0)
