"""Linear systems are solved by minimising the residual over a growing Krylov space, as GMRES does.

This form (adaptive simpler GMRES, or GCR) keeps no Hessenberg matrix, so one short loop serves NumPy and XLA.
SciPy's solvers cannot be compiled, and JAX's differentiate their operator and do not report failure.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from backends.numpy.plan import Plan
from backends.passes.simplify import simplified
from backends.registry import Array, Bound, binder, kernel, require
from backends.xla.lowering import lower, with_flag
from tape.ir.schema import Signature
from tape.ops.implicit import NotConverged

WINDOW = 16  # how many directions are kept at first
MAX_ELEMENTS = 1 << 24  # in the directions that NumPy keeps for a hard system


@kernel("Root", "HostRoot", halves=True)
def root(xp: Any, x: Array, *operands: Array, **attrs: Any) -> Array:
    return x


@kernel("Converged", halves=True)
def converged(xp: Any, x: Array, holds: Array, error: Array, *, message: str) -> Array:
    require(xp, holds, lambda: NotConverged(message.format(f"{float(error):.3g}")))
    return x


@kernel("HostSolve", host=True, halves=True)
def host_solve(xp: Any, *inputs: Array, solver: Callable[..., Any], types: Any) -> tuple[Array, ...]:
    results = solver(*inputs)[0]
    if [x.shape for x in results] != [type_.shape for type_ in types]:
        raise ValueError(f"the solver returned shapes {[x.shape for x in results]}, and earlier {types}")
    return tuple(x.astype(type_.dtype) for x, type_ in zip(results, types, strict=True))


@kernel("HostLinearSolve", host=True)
def host_linear_solve(xp: Any, b: Array, *others: Array, solver: Any, count: int, transposed: bool, **_: Any) -> Array:
    return np.array(solver(b, *others[:count], transposed=transposed), b.dtype).reshape(b.shape)


@binder("KrylovSolve", passes=20)
def krylov_solve(xp: Any, signature: Signature) -> Bound:
    operator, type_ = simplified(signature.attrs["operator"]), signature.type
    plan = Plan(operator) if xp is np else None

    def solve(b: Array, after: Array, *operands: Array) -> Array:
        def product(v: Array) -> Array:
            inputs = [v.astype(type_.dtype), *operands]
            # Checks inside the operator are left out of the flag, which cannot leave XLA's loop.
            return (plan(inputs) if plan else with_flag(lower, None, operator, inputs)[1])[0].astype(b.dtype)

        if not b.size:
            return b
        scale = xp.max(xp.abs(b))
        usable = xp.isfinite(scale) & (scale > 0)  # zeros give zeros, and NaN gives NaN
        x, left = _solve(xp, product, xp.where(usable, b / scale, 0), float(np.finfo(b.dtype).eps))
        solved = left <= np.finfo(b.dtype).eps ** 0.4
        if signature.can_fail:
            require(xp, solved, lambda: _failure(left))
        return xp.where(solved, x * scale, np.nan)

    return solve


def _failure(left: Array) -> NotConverged:
    return NotConverged(
        f"the linear system for an implicit derivative did not converge: its relative residual is {left:.3g}. "
        "The equation's Jacobian in x is singular, nearly so or not finite at this solution"
    )


def _repeat(xp: Any, keep_going: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    if xp is not np:
        return lax.while_loop(keep_going, step, state)
    while keep_going(state):
        state = step(state)
    return state


def _solve(xp: Any, product: Callable[[Array], Array], b: Array, eps: float) -> tuple[Array, Array]:
    """The solution and its relative residual. Each cycle starts from the true residual, while that keeps falling.

    NumPy widens the window when it stops falling. XLA cannot, so there the check fails and NumPy gets its turn.
    """
    norm, size = xp.linalg.norm(b), b.size
    target, widest = eps**0.8 * norm, min(size, max(WINDOW, MAX_ELEMENTS // size))
    window = min(size, WINDOW)

    def cycle(state: Any) -> Any:
        x, residual, left, _ = state
        new = x + _correction(xp, product, residual, target / 2, window, eps)
        rest = b - product(new)
        now = xp.linalg.norm(rest)
        return *[xp.where(now < left, *pair) for pair in ((new, x), (rest, residual), (now, left))], now < left / 2

    state = (xp.zeros_like(b), b, norm, xp.array(True))
    while True:
        x, residual, left, _ = _repeat(xp, lambda state: (state[2] > target) & state[3], cycle, state)
        if xp is not np or window == widest or left <= eps**0.6 * norm:
            return x, left / xp.maximum(norm, 1)
        window, state = min(widest, 8 * window), (x, residual, left, True)


def _correction(xp: Any, product: Callable[[Array], Array], r: Array, target: Array, window: int, eps: float) -> Array:
    """Solve for `r`. The rows of `images` are orthonormal, and each is the product of a row of `directions`."""

    def step(state: Any) -> Any:
        count, x, r, left, z, directions, images = state
        q = product(z)
        length = xp.linalg.norm(q)
        used = slice(count) if xp is np else slice(None)
        weights = images[used] @ q
        q = q - weights @ images[used]
        again = images[used] @ q  # a second pass restores the orthogonality that rounding lost
        q, z = q - again @ images[used], z - (weights + again) @ directions[used]
        remainder = xp.linalg.norm(q)
        fresh = remainder > 8 * eps * length
        q, z = (xp.where(fresh, v / remainder, 0) for v in (q, z))
        x, r = x + (q @ r) * z, r - (q @ r) * q
        now = xp.linalg.norm(r)
        if xp is np:
            directions[count % window], images[count % window] = z, q
        else:
            directions, images = directions.at[count % window].set(z), images.at[count % window].set(q)
        # A residual that has barely moved would give almost the same direction again.
        following = xp.where(now < (1 - eps**0.25) * left, r / now, q)
        return xp.where(fresh, count + 1, limit), x, r, now, following, directions, images

    limit, left = min(2 * r.size + 20, 10_000) + window, xp.linalg.norm(r)
    directions, images = (xp.zeros((window, r.size), r.dtype) for _ in range(2))
    state = (xp.array(0), xp.zeros_like(r), r, left, r / left, directions, images)
    return _repeat(xp, lambda state: (state[0] < limit) & (state[3] > target), step, state)[1]
