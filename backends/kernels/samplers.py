"""The samplers that need rejection. Each element stretches its own 64 random bits into as many as it turns out to need.

So a draw does not depend on its neighbours, on the backend's way of looping, or on how it is batched.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.scipy.special
import numpy as np
import scipy.special
from jax import lax

from backends.registry import Array, barrier, kernel
from tape.ops.elementwise import horner
from tape.ops.random import LOG_GAMMA_SLOPE, RANDOM_BINOMIAL, RANDOM_LOG_GAMMA, RANDOM_POISSON

SMALL_MEAN = 10  # below this, counts come from inverting the distribution function
SHIFT = 14  # makes any gamma distribution's shape large enough for an expansion in its reciprocal
UNROLLED = 8  # terms of a series between two tests of whether it has converged
QUEUED = 1 << 13  # with more elements than this, XLA repeats only the rejected ones
FEW = 256  # up to this many elements, NumPy's calls cost more than their arithmetic, so loops become an axis
ATTEMPTS = 5  # at rejection sampling, which are then made at once
COUNTS = np.arange(1.0, 56)[:, None]  # with a small mean, any other count is less likely than 1e-20
GOLDEN, *MIXERS = (np.array(x, np.uint64) for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _uniform(xp: Any, bits: Array, index: Any) -> Array:
    """Number `index` of the stream of floats in (0, 1) that the bits seed: Steele, Lea and Flood's SplitMix64."""
    z = bits + xp.asarray(index + 1, np.uint64) * GOLDEN
    for shift, mixer in zip((30, 27), MIXERS, strict=True):  # its last mixing step is only for the low bits
        z ^= z >> shift
        z *= mixer
    z >>= 11
    z |= 1
    return z.view(np.int64).astype(np.float64) * 2.0**-53


def _part(x: Array, places: Array) -> Array:
    return x[places] if x.ndim else x


def _flat(function: Callable[..., Array]) -> Callable[..., Array]:
    """A kernel whose operands broadcast, from one that takes vectors of one length. Parameters may also be scalars."""

    def flattening(xp: Any, *operands: Array) -> Array:
        first, *others = operands
        shape = first.shape
        if any(x.shape not in (shape, ()) for x in others):
            shape = xp.broadcast_shapes(*[x.shape for x in operands])

        def vector(x: Array) -> Array:
            return (x if x.shape == shape else xp.broadcast_to(x, shape)).ravel()

        return function(xp, vector(first), *[x.reshape(()) if x.size == 1 else vector(x) for x in others]).reshape(
            shape
        )

    return flattening


def _piecewise(xp: Any, flags: Array, if_true: Callable[..., Array], if_false: Callable[..., Array], *xs: Array) -> Any:
    """Each function takes `(xp, *xs)`. It must end soon, whatever it returns, on elements that are the other's."""
    if xp is not np:
        first = lax.cond(flags.any(), lambda: if_true(xp, *xs), lambda: xp.zeros(xs[0].shape))
        return lax.cond(flags.all(), lambda: first, lambda: xp.where(flags, first, if_false(xp, *xs)))
    if (count := np.count_nonzero(flags)) in (0, flags.size):
        return (if_true if count else if_false)(np, *xs)
    result = np.empty(xs[0].shape)
    for places, function in ((flags.nonzero()[0], if_true), ((~flags).nonzero()[0], if_false)):
        result[places] = function(np, *[_part(x, places) for x in xs])
    return result


def _first_accepted(xp: Any, propose: Callable[..., tuple[Array, Array]], bits: Array, *parameters: Array) -> Array:
    """`propose(u, v, *parameters)` turns two uniform numbers into a candidate, and says whether it is rejected."""

    def attempt(number: Any, bits: Array, *parameters: Array) -> tuple[Array, Array]:
        return propose(_uniform(xp, bits, 2 * number + 1), _uniform(xp, bits, 2 * number + 2), *parameters)

    if xp is np:
        return _from_attempt(0, propose, bits, *parameters)
    if type(bits.size) is int and bits.size > QUEUED:
        return _from_queue(xp, attempt, bits, *parameters)

    def again(state: tuple[Any, Array]) -> tuple[Any, Array]:
        candidate, rejected = attempt(state[0], bits, *parameters)
        return state[0] + 1, xp.where(state[1] == -np.inf, xp.where(rejected, -np.inf, candidate), state[1])

    # No candidate that is accepted is -inf. With one array to carry, XLA makes each round one pass.
    return lax.while_loop(lambda state: (state[1] == -np.inf).any(), again, (0, xp.full(bits.shape, -np.inf)))[1]


def _from_attempt(number: int, propose: Callable[..., tuple[Array, Array]], bits: Array, *parameters: Array) -> Array:
    """On NumPy, the first candidate that is accepted from attempt `number` on. Only the rejected ones are repeated."""
    count = ATTEMPTS if bits.size <= FEW else 1
    uniforms = _uniform(np, bits, np.arange(2 * number + 1, 2 * (number + count) + 1)[:, None])
    candidates, rejected = propose(uniforms[::2], uniforms[1::2], *parameters)
    first = (rejected.argmin(0), np.arange(bits.size)) if count > 1 else 0
    result, (places,) = candidates[first], rejected[first].nonzero()
    if places.size:
        result[places] = _from_attempt(number + count, propose, *[_part(x, places) for x in (bits, *parameters)])
    return result


def _from_queue(xp: Any, attempt: Callable[..., tuple[Array, Array]], bits: Array, *parameters: Array) -> Array:
    """Attempts in fixed shapes, a chunk at a time, with each rejected element put back at the end of a circular queue.

    The last of many elements takes from five to ten attempts, and repeating them all would cost that many passes.
    """
    size, shift = bits.size, (bits.size - 1).bit_length()  # an entry has its attempt's number above its place
    chunk, mask = size // 32, (1 << shift) - 1

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        head, tail, queue, result = state
        slots = head + xp.arange(chunk)
        entries = queue[slots & mask]
        places = entries & mask
        candidate, rejected = attempt(entries >> shift, *[_part(x, places) for x in (bits, *parameters)])
        candidate = barrier(xp.where(rejected, -np.inf, candidate))  # or each of its uses would compute it again
        waiting = (slots < tail) & (candidate == -np.inf)
        ends = tail + xp.cumsum(waiting)
        queue = queue.at[xp.where(waiting, (ends - 1) & mask, mask + 1)].set(entries + mask + 1, mode="drop")
        result = result.at[xp.where(slots < tail, places, size)].set(candidate, mode="drop")
        return xp.minimum(head + chunk, tail), ends[-1], queue, result

    first = np.int64(0), np.int64(size), xp.arange(mask + 1), xp.zeros(size)
    return lax.while_loop(lambda state: state[0] < state[1], step, first)[3]


@kernel(RANDOM_LOG_GAMMA, passes=80, lag=0.03, in_blocks=False)
@_flat
def log_gamma(xp: Any, bits: Array, shape: Array) -> Array:
    """Marsaglia and Tsang, "A simple method for generating gamma variables"."""
    special = scipy.special if xp is np else jax.scipy.special

    def propose(u: Array, v: Array, d: Array, c: Array) -> tuple[Array, Array]:
        normal = special.ndtri(u)
        step = c * normal
        log_cube = 3 * xp.log1p(step)
        bound = 0.5 * normal * normal + d * (log_cube - step * (3 + step * (3 + step)))
        return log_cube, (step <= -1) | (xp.log(v) > bound)

    small = shape < 1  # then it is a draw for `shape + 1`, times a power of a uniform number
    d = xp.where(small, xp.abs(shape) + 1, shape) - 1 / 3
    result = xp.log(d) + _first_accepted(xp, propose, bits, d, 1 / (3 * xp.sqrt(d)))
    if xp is np and not small.any():
        return result
    return result + xp.where(small, xp.log(_uniform(xp, bits, 0)) / shape, 0)


@functools.cache
def _slope_expansion(orders: int = 7, degree: int = 12) -> list[list[float]]:
    """For a large shape the slope is the sum of `g[k](u) / shape ** (k + 1)`, where `u = y - log(shape)`.

    Its differential equation in `u` gives `g[0] = u / expm1(u)`, and `g[k] * expm1(u) = g[k - 1]' + constant`, with the
    constant that makes the right side zero at 0. Row n has the coefficients of `u ** n` in g[1], g[2] and so on.
    """
    length = degree + 2 * orders
    first = scipy.special.bernoulli(length) / scipy.special.factorial(np.arange(length + 1))
    series, g = [], first
    for k in range(orders):
        g = np.convolve((g * np.arange(len(g)))[2:], first)[: len(g) - 2]
        series.append(g[: degree - 2 * k + 1].tolist())
    return [[terms[n] for terms in series if n < len(terms)] for n in range(degree + 1)]


@functools.cache
def _slope_matrix() -> np.ndarray:
    rows = _slope_expansion()
    return np.array([row + [0] * (len(rows[0]) - len(row)) for row in rows])


def _slope_corrections(xp: Any, u: Array, small: Array) -> Array:
    """The expansion's orders after the first, over `small ** 2`. On NumPy, one product does most of the sums."""
    if xp is not np:
        return horner(u, [horner(small, row) for row in _slope_expansion()])
    matrix = _slope_matrix()
    return horner(small, matrix.T @ _powers(u, len(matrix)))


def _powers(x: np.ndarray, count: int) -> np.ndarray:
    """The rows `x ** 0` to `x ** (count - 1)`."""
    rows = np.empty((count, x.size))
    rows[0] = 1
    for row, following in itertools.pairwise(rows):
        np.multiply(row, x, following)
    return rows


@kernel(LOG_GAMMA_SLOPE, passes=200)
@_flat
def log_gamma_slope(xp: Any, y: Array, shape: Array) -> Array:
    """An expansion at `shape + SHIFT`, lowered by `slope(a) = (digamma(a + 1) - y + exp(y) * slope(a + 1)) / a`."""
    small, log_shape = 1 / (shape + SHIFT), xp.log(shape + SHIFT)
    u = xp.maximum(y - log_shape, -5)  # further down, the powers of `exp(y)` leave nothing of the expansion
    slope = (xp.where(u == 0, 1, u / xp.expm1(u)) + _slope_corrections(xp, u, small) * small) * small
    excess = (
        log_shape - y - small * (0.5 + small * horner(small * small, [1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132]))
    )
    x = xp.exp(y)
    if xp is np and y.size <= FEW:
        reciprocals = 1 / (shape + np.arange(SHIFT)[:, None])
        weights = reciprocals * x
        weights[0] = reciprocals[0]
        weights, later = weights.cumprod(0), reciprocals[:0:-1].cumsum(0)[::-1]
        return (weights[:-1] * (excess - later)).sum(0) + weights[-1] * (excess + x * slope)
    for k in reversed(range(SHIFT)):
        reciprocal = 1 / (shape + k if k else shape)
        slope *= x
        slope += excess
        slope *= reciprocal
        excess -= reciprocal
    return slope


def _inverted(xp: Any, bits: Array, first: Array, ratio: Callable[[Any], Array]) -> Array:
    """The count at which probabilities that start at `first` and grow by `ratio(k)` add up to a uniform number."""
    u = _uniform(xp, bits, 0)
    if xp is np and bits.size <= FEW:
        terms = np.empty((len(COUNTS) + 1, bits.size))
        terms[0], terms[1:] = first, ratio(COUNTS)
        return (u > terms.cumprod(0).cumsum(0)).sum(0)

    def add_terms(state: tuple[Any, ...]) -> tuple[Any, ...]:
        k, probability, total, count = state
        for _ in range(UNROLLED):
            count += u > total
            k = k + 1
            probability = probability * ratio(k)
            total = total + probability
        return k, probability, total, count

    def keep_going(state: tuple[Any, ...]) -> Array:
        return ((u > state[2]) & (state[1] > 1e-20)).any()  # rounding may keep the total short of 1

    state: Any = 0.0, first, first, xp.zeros(bits.shape, np.uint8 if xp is np else np.float64)
    while xp is np and keep_going(state):
        state = add_terms(state)
    return (state if xp is np else lax.while_loop(keep_going, add_terms, state))[3]


_STIRLING_ERRORS = np.array(
    [0.0, *[math.lgamma(k + 1) - (k + 0.5) * math.log(k) + k - math.log(2 * math.pi) / 2 for k in range(1, 16)]]
)


def _log_peak(xp: Any, k: Array) -> Array:
    """The log probability of the count `k` if that is also the mean. `k` is at least 1."""
    series = horner(1 / (k * k), [1 / 12, -1 / 360, 1 / 1260, -1 / 1680]) / k
    tabled = xp.take(_STIRLING_ERRORS, k.astype(np.int64), mode="clip")
    return -0.5 * xp.log(2 * math.pi * k) - xp.where(k < 16, tabled, series)


_LOG_PEAKS = _log_peak(np, np.arange(4096.0).clip(1))


def _log_poisson(xp: Any, k: Array, mean: Array) -> Array:
    """The log probability of the count `k`, in Loader's form, whose terms do not cancel however large the mean."""
    if xp is np:
        peak, far = np.asarray(_LOG_PEAKS.take(k.astype(np.int64), mode="clip")), k >= len(_LOG_PEAKS)
        if np.count_nonzero(far):
            peak[far] = _log_peak(np, np.asarray(k)[far])
    else:
        peak = _log_peak(xp, k)
    excess = k - mean
    return xp.where(k == 0, -mean, peak - (k * xp.log1p(excess / mean) - excess))


def _hat(xp: Any, u: Array, a: Array, b: Array, mean: Array) -> tuple[Array, Array]:
    """The candidate of Hörmann's transformed rejection, and the derivative of its transformation."""
    inverse = 1 / xp.minimum(u, 1 - u)
    return xp.floor((2 * a * inverse + b) * (u - 0.5) + mean), a * inverse * inverse + b


def _small_poisson(xp: Any, bits: Array, mean: Array) -> Array:
    mean = xp.where(mean < SMALL_MEAN, xp.maximum(mean, 0), 0)
    return _inverted(xp, bits, xp.exp(-mean), lambda k: mean / k)


def _large_poisson(xp: Any, bits: Array, mean: Array) -> Array:
    """Hörmann, "The transformed rejection method for generating Poisson random variables"."""

    def propose(u: Array, v: Array, mean: Array, b: Array) -> tuple[Array, Array]:
        k, slope = _hat(xp, u, 0.02483 * b - 0.059, b, mean + 0.43)
        return k, (k < 0) | (xp.log(v * (1.1239 + 1.1328 / (b - 3.4)) / slope) > _log_poisson(xp, k, mean))

    mean = xp.where(mean < 2.0**63, xp.maximum(mean, SMALL_MEAN), SMALL_MEAN)
    return _first_accepted(xp, propose, bits, mean, 0.931 + 2.53 * xp.sqrt(mean))


@kernel(RANDOM_POISSON, passes=100, lag=0.02, in_blocks=False)
@_flat
def poisson(xp: Any, bits: Array, mean: Array) -> Array:
    return _piecewise(xp, mean < SMALL_MEAN, _small_poisson, _large_poisson, bits, mean).astype(np.int64)


def _small_binomial(xp: Any, bits: Array, n: Array, p: Array) -> Array:
    p = xp.where(n * p < SMALL_MEAN, p, 0)
    odds = p / (1 - p)
    return xp.minimum(_inverted(xp, bits, xp.exp(n * xp.log1p(-p)), lambda k: odds * (n + 1 - k) / k), n)


def _large_binomial(xp: Any, bits: Array, n: Array, p: Array) -> Array:
    """Hörmann, "The generation of binomial random variates"."""

    def log_weight(k: Array, n: Array, p: Array) -> Array:
        return _log_poisson(xp, k, n * p) + _log_poisson(xp, n - k, n * (1 - p))

    def propose(u: Array, v: Array, n: Array, p: Array, spread: Array, at_mode: Array) -> tuple[Array, Array]:
        b = 1.15 + 2.53 * spread
        k, slope = _hat(xp, u, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5)
        return k, (k < 0) | (k > n) | (xp.log(v * (2.83 + 5.1 / b) * spread / slope) > log_weight(k, n, p) - at_mode)

    suited = n * p >= SMALL_MEAN
    n, p = xp.where(suited, n, 2.0 * SMALL_MEAN), xp.where(suited, p, 0.5)
    return _first_accepted(xp, propose, bits, n, p, xp.sqrt(n * p * (1 - p)), log_weight(xp.floor((n + 1) * p), n, p))


@kernel(RANDOM_BINOMIAL, passes=120, lag=0.05, in_blocks=False)
@_flat
def binomial(xp: Any, bits: Array, trials: Array, p: Array) -> Array:
    n, rarer = xp.maximum(trials, 0).astype(np.float64), xp.maximum(xp.minimum(p, 1 - p), 0)
    count = _piecewise(xp, n * rarer < SMALL_MEAN, _small_binomial, _large_binomial, bits, n, rarer).astype(np.int64)
    return xp.where(p > 0.5, trials - count, count)
