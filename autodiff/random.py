"""Random numbers, with the methods of NumPy's `Generator`.

A generator's state is one counter, held in a Variable. Each draw encrypts positions under it and adds one, so
draws are recorded like any op: they are fresh under `jit` and `scan`, and independent under `vmap`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from autodiff import linalg
from autodiff.arrays.writing import write
from autodiff.parameters import check
from tape import ops
from tape.errors import TraceError
from tape.ir.types import HALVES, KINDS, Shape, as_dtype, as_shape, broadcast_shapes, float32, float64, int64
from tape.ops.nn import real_floating
from tape.ops.random import RANDOM_BINOMIAL, RANDOM_LOG_GAMMA, RANDOM_POISSON, random_bits, uint64
from tape.ops.sorting import SEARCH_SORTED
from tape.recorder.composite_cache import cached_composite
from tape.recorder.log import thread
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor, on_host
from tape.recorder.tracing import REUSED
from tape.variable import Counter

__all__ = ["Generator", "default_rng"]


class _State(Counter):
    __slots__ = ()

    def draw(self, shape: Shape) -> Tensor:
        bits = random_bits(self, shape)
        self.assign_add(1)
        return bits

    def fork(self, size: int) -> Tensor:
        return self.draw((size,))


def default_rng(seed: Any = None) -> "Generator":
    """A generator. The seed is an integer, which may be a Tensor, or anything that NumPy's `default_rng` takes."""
    if isinstance(seed, Generator):
        return seed
    if seed is None and getattr(thread.log, "name", None) in REUSED:
        raise TraceError("an unseeded generator made here would draw the same numbers on every call. Make it outside.")
    if isinstance(seed, Tensor):
        if seed.ndim or seed.type.kind not in "iu":
            raise TypeError(f"a seed that is a tensor must be one integer, not {seed.type}")
    elif isinstance(seed, int | np.integer) and 0 <= seed < 2**64:
        seed = np.uint64(seed)
    else:
        seed = np.random.default_rng(seed).integers(2**64, dtype=np.uint64)
    return Generator(random_bits(ops.asarray(seed), ()))  # scrambled, or seed 1 would be seed 0 one draw later


def _shape(size: Any, *parameters: Any) -> Shape:
    return _fitted(size, broadcast_shapes(*[() if isinstance(x, int | float) else x.shape for x in parameters]))


def _fitted(size: Any, own: Shape) -> Shape:
    """The shape of a draw whose parameters have the shape `own`."""
    shape = own if size is None else as_shape(size)
    if broadcast_shapes(shape, own) != shape:
        raise ValueError(f"parameters of shape {own} do not fit the size {shape}")
    return shape


def _prepared(size: Any, dtype: Any, *parameters: Any) -> tuple[Any, ...]:
    """The shape and dtype of a draw, then its parameters in that dtype."""
    parameters = tuple(x if type(x) in (int, float) else as_tensor(x) for x in parameters)
    if dtype is None:
        types = [x.type for x in parameters if isinstance(x, Tensor)]
        dtype = real_floating(*types) if types else float64
    if KINDS[dtype := as_dtype(dtype)] != "f":
        raise TypeError(f"this distribution gives floats, not {dtype}")
    return _shape(size, *parameters), dtype, *[ops.cast(x, dtype) if isinstance(x, Tensor) else x for x in parameters]


def _wide(parameter: Any) -> Tensor:
    return ops.cast(parameter, float64) if isinstance(parameter, Tensor) else ops.asarray(parameter, float64)


@cached_composite
def _fractions(bits: Tensor, dtype: np.dtype, odd: bool) -> Tensor:
    """The leading bits as floats below 1. With `odd`, the last is set, so that none is 0."""
    digits = ml_dtypes.finfo(dtype).nmant + 1
    leading = bits >> (64 - digits)
    return ops.cast(leading | 1 if odd else leading, dtype) * 2.0**-digits


@cached_composite
def _box_muller(uniforms: Tensor, dtype: np.dtype) -> Tensor:
    radius, turn = uniforms
    return ops.cast(ops.sqrt(-2 * ops.log(radius)) * ops.cos(math.pi * turn), dtype)


@cached_composite
def _positive(draws: Tensor, dtype: np.dtype, where: Any = True) -> Tensor:
    """Draws in a dtype, with the smallest normal number for any that would underflow, so that logarithms are finite."""
    return ops.cast(ops.maximum(draws, float(ml_dtypes.finfo(dtype).tiny) * where), dtype)


def _high_word(a: Tensor, b: Tensor) -> Tensor:
    """`a * b // 2 ** 64`, for uint64."""
    (a_high, a_low), (b_high, b_low) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    return a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)


class Generator:
    """Make one with `default_rng`. Its numbers are not NumPy's, but its bits are the same on every backend.

    A continuous distribution is differentiable in its parameters, and has their dtype unless given `dtype`.
    `state` is a Variable: read it and assign to it to save and restore the generator.
    """

    def __init__(self, state: Any) -> None:
        self.state = _State(state, uint64, name="random state", trainable=False)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the count as a plain integer array, and so names no private class."""
        return vars(self) | {"state": (self.state.numpy(), self.state.device)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["state"], tuple):  # an older pickle has the Variable itself
            count, device = state["state"]
            self.state = _State(count, name="random state", trainable=False, device=device)

    def spawn(self, n_children: int) -> list["Generator"]:
        """New generators, independent of this one and of each other."""
        return list(map(Generator, self.state.fork(operator.index(n_children))))

    def random(self, size: Any = None, dtype: Any = float64) -> Tensor:
        """Uniform floats from 0 up to, and not including, 1."""
        shape, dtype = _prepared(size, dtype)
        return _fractions(self.state.draw(shape), dtype, False)

    def _inside(self, shape: Shape, dtype: np.dtype) -> Tensor:
        """Uniform floats that are neither 0 nor 1, in at least float32."""
        return _fractions(self.state.draw(shape), float32 if dtype in HALVES else dtype, True)

    def _scaled(self, quantile: Callable[[Tensor], Tensor], loc: Any, scale: Any, size: Any, dtype: Any) -> Tensor:
        checked = check(scale, lambda scale: scale >= 0, "scale cannot be negative")
        shape, dtype, loc, scale = _prepared(size, dtype, loc, scale)
        return checked(loc + scale * ops.cast(quantile(self._inside(shape, dtype)), dtype))

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Uniform floats from `low` to `high`."""
        shape, dtype, low, high = _prepared(size, dtype, low, high)
        checked = check(width := high - low, lambda width: width >= 0, "high - low cannot be negative")
        return checked(low + width * self.random(shape, dtype))

    def standard_normal(self, size: Any = None, dtype: Any = float64) -> Tensor:
        """Normal floats of mean 0 and variance 1."""
        shape, dtype = _prepared(size, dtype)
        return _box_muller(self._inside((2, *shape), dtype), dtype)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Normal floats of mean `loc` and standard deviation `scale`."""
        checked = check(scale, lambda scale: scale >= 0, "scale cannot be negative")
        shape, dtype, loc, scale = _prepared(size, dtype, loc, scale)
        return checked(loc + scale * self.standard_normal(shape, dtype))

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Floats whose logarithms are normal."""
        return ops.exp(self.normal(mean, sigma, size, dtype=dtype))

    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None, *, method: str = "cholesky") -> Tensor:
        """Normal vectors. If `cov` may be singular, pass `method="eigh"`."""
        if method not in ("cholesky", "eigh", "svd"):
            raise ValueError(f'method must be "cholesky", "eigh" or "svd", not {method!r}')
        mean, cov = as_tensor(mean), as_tensor(cov)
        if mean.ndim != 1 or cov.shape != mean.shape * 2:
            raise ValueError(f"expected a mean [n] and a covariance [n, n], and got {mean.type} and {cov.type}")
        dtype = real_floating(mean.type, cov.type)
        cov = ops.cast(cov, dtype)
        if method == "cholesky":
            root = linalg.cholesky(cov)
        else:
            variances, axes = linalg.eigh(cov)
            root = axes * ops.sqrt(ops.maximum(variances, 0))
        return mean + self.standard_normal(_shape(size) + mean.shape, dtype) @ root.mT

    def standard_exponential(self, size: Any = None, dtype: Any = float64) -> Tensor:
        """Exponential floats of mean 1."""
        return self.exponential(size=size, dtype=dtype)

    def exponential(self, scale: Any = 1.0, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Exponential floats of mean `scale`."""
        return self._scaled(lambda u: -ops.log(u), 0, scale, size, dtype)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Floats from the double exponential distribution."""
        return self._scaled(lambda u: ops.sign(0.5 - u) * ops.log(2 * ops.minimum(u, 1 - u)), loc, scale, size, dtype)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Floats from the Gumbel distribution of maxima."""
        return self._scaled(lambda u: -ops.log(-ops.log(u)), loc, scale, size, dtype)

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Floats from the logistic distribution."""
        return self._scaled(lambda u: ops.log(u / (1 - u)), loc, scale, size, dtype)

    def rayleigh(self, scale: Any = 1.0, size: Any = None, *, dtype: Any = None) -> Tensor:
        """The lengths of normal vectors in the plane."""
        return self._scaled(lambda u: ops.sqrt(-2 * ops.log(u)), 0, scale, size, dtype)

    def standard_cauchy(self, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Floats from the Cauchy distribution."""
        return self._scaled(lambda u: ops.tan(math.pi * (u - 0.5)), 0, 1, size, dtype)

    def weibull(self, a: Any, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Floats from the Weibull distribution of shape `a`."""
        checked = check(a, lambda a: a > 0, "a must be positive")
        shape, dtype, a = _prepared(size, dtype, a)
        return checked(self.standard_exponential(shape, dtype) ** (1 / a))

    def pareto(self, a: Any, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Floats from the Pareto distribution of the second kind, which starts at 0."""
        checked = check(a, lambda a: a > 0, "a must be positive")
        shape, dtype, a = _prepared(size, dtype, a)
        return checked(ops.expm1(self.standard_exponential(shape, dtype) / a))

    def _log_gamma(self, name: str, a: Any, shape: Shape, zero: bool = False) -> Tensor:
        """The logarithms of gamma draws, in float64. They are differentiable by implicit reparameterisation."""
        requirement = f"{name} must be finite and {'not negative' if zero else 'positive'}"
        checked = check(a, lambda a: ((a >= 0) if zero else (a > 0)) & (a < math.inf), requirement)
        return checked(apply(RANDOM_LOG_GAMMA, self.state.draw(shape), _wide(a)))

    def standard_gamma(self, shape: Any, size: Any = None, dtype: Any = None) -> Tensor:
        """Floats from the gamma distribution of scale 1."""
        return self.gamma(shape, size=size, dtype=dtype)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Floats from the gamma distribution, whose mean is `shape * scale`."""
        checked = check(scale, lambda scale: scale >= 0, "scale cannot be negative")
        size, dtype, shape, scale = _prepared(size, dtype, shape, scale)
        return checked(_positive(ops.exp(self._log_gamma("shape", shape, size, zero=True)), dtype, shape > 0) * scale)

    def chisquare(self, df: Any, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Floats from the chi-square distribution with `df` degrees of freedom."""
        size, dtype, df = _prepared(size, dtype, df)
        return _positive(2 * ops.exp(self._log_gamma("df / 2", df / 2, size)), dtype)

    def _log_mean_square(self, name: str, df: Any, shape: Shape) -> Tensor:
        """The logarithm of a chi-square draw over its degrees of freedom."""
        return self._log_gamma(f"{name} / 2", df / 2, shape) - ops.log(_wide(df) / 2)

    def standard_t(self, df: Any, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Floats from Student's t distribution with `df` degrees of freedom."""
        size, dtype, df = _prepared(size, dtype, df)
        return ops.cast(ops.exp(-0.5 * self._log_mean_square("df", df, size)), dtype) * self.standard_normal(
            size, dtype
        )

    def f(self, dfnum: Any, dfden: Any, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Floats from Fisher's F distribution."""
        size, dtype, dfnum, dfden = _prepared(size, dtype, dfnum, dfden)
        ratio = self._log_mean_square("dfnum", dfnum, size) - self._log_mean_square("dfden", dfden, size)
        return ops.cast(ops.exp(ratio), dtype)

    def beta(self, a: Any, b: Any, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Floats from the beta distribution. None rounds to 0 or 1, so their log densities are finite."""
        size, dtype, a, b = _prepared(size, dtype, a, b)
        draws = _positive(ops.sigmoid(self._log_gamma("a", a, size) - self._log_gamma("b", b, size)), dtype)
        return ops.minimum(draws, 1 - float(ml_dtypes.finfo(dtype).epsneg))

    def dirichlet(self, alpha: Any, size: Any = None, *, dtype: Any = None) -> Tensor:
        """Vectors from the Dirichlet distribution, along the last axis of `alpha`. `size` is the shape before that."""
        _, dtype, alpha = _prepared(None, dtype, as_tensor(alpha))
        if not alpha.ndim:
            raise ValueError(f"alpha needs a last axis of categories, and is {alpha.type}")
        shape = _fitted(size, alpha.shape[:-1]) + alpha.shape[-1:]
        return _positive(ops.softmax(self._log_gamma("alpha", alpha, shape)), dtype)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Tensor:
        """Counts from the Poisson distribution of mean `lam`."""
        shape, _, lam = _prepared(size, float64, lam)
        checked = check(lam, lambda lam: (lam >= 0) & (lam <= 2.0**62), "lam must be from 0 to 2 ** 62")
        return checked(apply(RANDOM_POISSON, self.state.draw(shape), _wide(lam)))

    def binomial(self, n: Any, p: Any, size: Any = None) -> Tensor:
        """How many of `n` trials succeed, if each does with probability `p`."""
        n, p = as_tensor(n), as_tensor(p)
        counted = check(n, lambda n: (n >= 0) & (n % 1 == 0), "n must be a whole number that is not negative")
        checked = check(p, lambda p: (p >= 0) & (p <= 1), "p must be from 0 to 1")
        return counted(
            checked(apply(RANDOM_BINOMIAL, self.state.draw(_shape(size, n, p)), ops.cast(n, int64), _wide(p)))
        )

    def negative_binomial(self, n: Any, p: Any, size: Any = None) -> Tensor:
        """How many trials fail before `n` succeed, if each succeeds with probability `p`."""
        checked = check(p, lambda p: (p > 0) & (p <= 1), "p must be above 0 and at most 1")
        shape, _, n, p = _prepared(size, float64, n, p)
        return checked(self.poisson(ops.exp(self._log_gamma("n", n, shape)) * ((1 - p) / p)))

    def categorical(self, logits: Any, size: Any = None, *, axis: int = -1) -> Tensor:
        """For each line of `logits` along an axis, an index with the probabilities `softmax(line)`.

        The other axes are a batch. `size` is the shape of the result, to which they must broadcast.
        """
        logits = as_tensor(logits)
        if not logits.ndim or logits.shape[normalize_axis_index(axis, logits.ndim)] == 0:
            raise ValueError(f"logits need an axis with at least one class, and are {logits.type}")
        real_floating(logits.type)
        requirement = "each line of logits needs one above -inf, and no NaN"
        checked = check(logits, lambda logits: logits.max(axis) > -math.inf, requirement)
        logits = logits if axis == -1 else ops.moveaxis(logits, axis, -1)
        return checked(_classes_at(logits, self.random(_fitted(size, logits.shape[:-1]))))

    def geometric(self, p: Any, size: Any = None) -> Tensor:
        """How many trials it takes to succeed once, if each succeeds with probability `p`."""
        checked = check(p, lambda p: (p > 0) & (p <= 1), "p must be above 0 and at most 1")
        shape, _, p = _prepared(size, float64, p)
        return checked(ops.cast(ops.minimum(self.standard_exponential(shape) / -ops.log1p(-p), 2.0**62), int64) + 1)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = int64, endpoint: bool = False
    ) -> Tensor:
        """Uniform integers from `low` (or 0, if it comes alone) up to `high`, which only `endpoint` includes."""
        if KINDS[dtype := as_dtype(dtype)] not in "biu":
            raise TypeError(f"integers gives integers or booleans, not {dtype}")
        bounds = [x if type(x) is int else as_tensor(x) for x in ((0, low) if high is None else (low, high))]
        shape = _shape(size, *bounds)
        low, high = bounds
        in_range = _check_range(low, high, endpoint, dtype) if math.prod(shape) != 0 else None
        if type(low) is type(high) is int and 0 < high - low + endpoint <= 1 << 24:  # the bias is under 1e-12
            offsets = self.state.draw(shape) % (high - low + endpoint)
            return ops.cast(offsets + low % 2**64, dtype)
        low, high = (ops.asarray(x % 2**64, uint64) if type(x) is int else ops.cast(x, uint64) for x in (low, high))
        count = high - low + int(endpoint)  # it wraps to 0 for the whole range
        # The whole part of `count` times a fraction of 128 bits.
        first, second = self.state.draw((2, *shape))
        carried = _high_word(second, count)
        offsets = _high_word(first, count) + (first * count + carried < carried)
        result = ops.cast(low + ops.where(count == 0, first, offsets), dtype)
        problem = f"integers needs a range that is not empty, and that {dtype} can hold"
        return result if in_range is None else ops.checked(result, in_range, problem)

    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, shuffle: bool = True
    ) -> Tensor:
        """Elements of `a` along an axis, or of `range(a)`, with the probabilities `p`. They are always shuffled."""
        a, shape = _population(a), _shape(size)
        axis = normalize_axis_index(axis, a.ndim)
        count, wanted = a.shape[axis], math.prod(shape)
        if wanted > count and (count == 0 or not replace):
            raise ValueError(f"cannot choose {wanted} from {count}{'' if replace else ' without replacement'}")
        if p is not None:
            indices = self._weighted(as_tensor(p), count, shape, replace)
        elif replace:
            indices = self.integers(count, size=shape)
        else:
            indices = self._order((count,), 0)[:wanted]
        return ops.gather(a, [ops.reshaped(indices, shape)], axis)

    def _weighted(self, p: Tensor, count: int, shape: Shape, replace: bool) -> Tensor:
        if p.shape != (count,):
            raise ValueError(f"p must have one probability for each of {count} elements, and is {p.type}")
        slack = math.sqrt(ml_dtypes.finfo(real_floating(p.type)).eps)
        p = check(p, lambda p: (p >= 0) & (abs(p.sum(dtype=float64) - 1) <= slack), "p must be a distribution")(p)
        if replace:
            totals = ops.cumsum(p, dtype=float64)
            return ops.searchsorted(totals[:-1], self.random(shape) * totals[-1], side="right")
        wanted = math.prod(shape)
        p = check(p, lambda p: (p != 0).sum() >= wanted, f"p needs at least {wanted} nonzero entries")(p)
        return ops.argsort(self.standard_exponential(count) / ops.abs(p))[:wanted]  # a race of alarm clocks

    def _order(self, shape: Shape, axis: int) -> Tensor:
        return ops.argsort(self.state.draw(shape), axis)

    def permutation(self, x: Any, axis: int = 0) -> Tensor:
        """`x`, or `range(x)`, in a random order along an axis."""
        x = _population(x)
        axis = normalize_axis_index(axis, x.ndim)
        return ops.gather(x, [self._order((x.shape[axis],), 0)], axis)

    def permuted(self, x: Any, *, axis: int | None = None) -> Tensor:
        """`x` with each line along an axis in a random order of its own; by default, with all elements shuffled."""
        x = as_tensor(x)
        if axis is None:
            return ops.reshape(self.permutation(ops.reshaped(x, (x.size,))), x.shape)
        axis = normalize_axis_index(axis, x.ndim)
        return ops.picked(x, self._order(x.shape, axis), axis)

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Put a Tensor, a NumPy array or a list in a random order, in place."""
        if isinstance(x, Tensor):
            write(x, ..., self.permutation(x, normalize_axis_index(axis, x.ndim)))
        elif isinstance(x, np.ndarray):
            x[...] = x.take(self._order((x.shape[normalize_axis_index(axis, x.ndim)],), 0).numpy(), axis)
        else:
            x[:] = [x[index] for index in self._order((len(x),), normalize_axis_index(axis, 1)).tolist()]


@cached_composite
def _classes_at(logits: Tensor, uniforms: Tensor) -> Tensor:
    """The class at which each line's probabilities add up to each uniform number."""
    (*batch, classes), shape = logits.shape, uniforms.shape
    totals = ops.cumsum(ops.softmax(_wide(ops.stop_gradient(logits))), -1)
    targets = uniforms * ops.reshaped(ops.slice_along(totals, len(batch), classes - 1, 1), tuple(batch))
    totals = ops.slice_along(totals, len(batch), 0, classes - 1)
    if batch and (type(classes) is not int or classes <= 16 or shape == tuple(batch)):
        return ops.sum(totals <= ops.expand_dims(targets, -1), -1)
    # Many draws from each line: search it, with the batch's axes first.
    lines = [a for a, n in enumerate(batch, len(shape) - len(batch)) if n != 1]
    totals = ops.reshaped(totals, (*[shape[a] for a in lines], classes - 1))
    found = apply(SEARCH_SORTED, totals, ops.moveaxis(targets, lines, range(len(lines))), side="right")
    return ops.moveaxis(found, range(len(lines)), lines)


def _population(x: Any) -> Tensor:
    if type(x) is int or not (x := as_tensor(x)).ndim:
        check(size := operator.index(x), lambda size: size >= 0, "the number of elements cannot be negative")
        return ops.iota(size)
    return x


def _check_range(low: Any, high: Any, endpoint: bool, dtype: np.dtype) -> Tensor | None:
    """Raise for an empty range, or one that the dtype cannot hold. For bounds not yet computed, give the test."""
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    seen = [x if type(x) is int else on_host(x) for x in (low, high)]
    if seen[0] is None or seen[1] is None:
        wide = [ops.asarray(x, float64) for x in (low, high)]
        fits = (wide[0] >= least) & (wide[1] - (not endpoint) <= float(most))
        exact = not any(type(x) is int and abs(x) >= 2**63 for x in (low, high))
        low, high = (low, high) if exact else wide
        return ops.all(fits & (low <= high if endpoint else low < high))
    low, high = seen
    low, last = np.asarray(low).astype(object), np.asarray(high).astype(object) - (not endpoint)
    if np.any(low > last):
        raise ValueError(f"there is no integer from {low} up to {high}: high must be above low")
    if np.any(low < least) or np.any(last > most):
        raise ValueError(f"the range from {low} to {high} is out of bounds for {dtype}")
    return None
