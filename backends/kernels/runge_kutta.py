"""SciPy's explicit Runge-Kutta methods as one XLA loop. With its tables and its step control, the results are its own.

The method is that of Hairer, Norsett and Wanner, Solving Ordinary Differential Equations I, section II.4.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

from backends.kernels.integrals import tolerances
from backends.passes.optimise import optimised
from backends.passes.simplify import simplified
from backends.registry import XLA, Array, kernel, lowering, require
from backends.xla.lowering import lower, with_flag
from tape.ir.graph import Graph
from tape.ops.integrals import RUNGE_KUTTA, Stepping

Field = Callable[[Array, Array], Array]
SAFETY, MIN_FACTOR, MAX_FACTOR = 0.9, 0.2, 10.0


class _State(NamedTuple):
    t: Array
    y: Array
    slope: Array
    step: Array  # the length of the next attempt
    rejected: Array
    rows: Array
    filled: Array
    evaluations: Array


def _rms(x: Array) -> Array:
    return jnp.sqrt(jnp.mean(x * x))


def _combined(weights: Array, stages: Array) -> Array:
    return jnp.sum(jnp.asarray(weights)[..., None] * stages[: weights.shape[-1]], -2)


class _Method:
    """One of SciPy's tables. The slope at the end of a step is one more stage, and DOP853's interpolant adds three."""

    def __init__(self, name: str) -> None:
        self.table = table = getattr(scipy.integrate, name)
        self.eighth, self.count = name == "DOP853", table.n_stages + 1
        rows = [*table.A, table.B, *(table.A_EXTRA if self.eighth else ())]
        self.weights = np.array([np.pad(row, (0, len(rows) - len(row))) for row in rows])
        self.nodes = np.array([*table.C, 1, *(table.C_EXTRA if self.eighth else ())])
        self.exponent = 1 / (table.error_estimator_order + 1)

    def stages(self, field: Field, t: Array, y: Array, h: Array, known: Array, start: int, stop: int) -> Array:
        def stage(index: Array, stages: Array) -> Array:
            point = y + h * _combined(jnp.asarray(self.weights)[index], stages)
            return stages.at[index].set(field(t + h * jnp.asarray(self.nodes)[index], point))

        return lax.fori_loop(start, stop, stage, known)

    def error(self, stages: Array, h: Array, scale: Array) -> Array:
        if not self.eighth:
            return _rms(h * _combined(self.table.E, stages) / scale)
        fifth, third = (jnp.sum((_combined(e, stages) / scale) ** 2) for e in (self.table.E5, self.table.E3))
        return jnp.where(fifth + third == 0, 0, abs(h) * fifth / jnp.sqrt((fifth + 0.01 * third) * scale.size))

    def interpolated(self, stages: Array, h: Array, change: Array, x: Array) -> Array:
        """The change in `y` at the fraction `x` of a step."""
        if not self.eighth:
            terms = list(h * _combined(self.table.P.T, stages))
        else:
            first, last = h * stages[0], h * stages[self.count - 1]
            terms = [change, first - change, 2 * change - first - last, *(h * _combined(self.table.D, stages))]
        total = 0
        for power, term in reversed(list(enumerate(terms))):
            total = (total + term) * (1 - x if self.eighth and power % 2 else x)
        return total


def _first_step(field: Field, start: _State, end: Array, scale: Array, exponent: float) -> Array:
    length, sign = abs(end - start.t), jnp.sign(end - start.t)
    size, speed = _rms(start.y / scale), _rms(start.slope / scale)
    trial = jnp.minimum(jnp.where((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed), length)
    bend = _rms((field(start.t + sign * trial, start.y + sign * trial * start.slope) - start.slope) / scale) / trial
    fastest = jnp.fmax(speed, bend)
    step = jnp.where(fastest <= 1e-15, jnp.maximum(1e-6, trial * 1e-3), (0.01 / fastest) ** exponent)
    return jnp.minimum(jnp.minimum(100 * trial, step), length)


@kernel(RUNGE_KUTTA, backend=XLA)
def runge_kutta(
    xp: Any, y0: Array, t0: Array, end: Array, times: Array, *operands: Array, field: Graph, stepping: Stepping
) -> tuple[Array, Array]:
    graph, method = optimised(simplified(field)), _Method(stepping.method)
    rtol, atol = tolerances(stepping, y0.size).values()
    rtol, sign = np.maximum(rtol, 100 * np.finfo(float).eps), jnp.where(end >= t0, 1.0, -1.0)
    order = jnp.argsort(sign * times)
    ahead = jnp.append(sign * times[order], jnp.inf)

    def slope(t: Array, y: Array) -> Array:
        ok, (result,) = with_flag(lower, None, graph, [t, y, *operands])
        return result if ok is None else jnp.where(ok, result, jnp.nan)  # the solve fails, and NumPy says why

    def shortest(t: Array) -> Array:
        return jnp.maximum(10 * abs(jnp.nextafter(t, sign * jnp.inf) - t), 1e-300)

    def attempt(s: _State) -> _State:
        length = jnp.where(s.rejected, s.step, jnp.minimum(jnp.maximum(s.step, shortest(s.t)), stepping.max_step))
        t = jnp.where(sign * (s.t + sign * length - end) > 0, end, s.t + sign * length)
        h, blank = t - s.t, jnp.zeros((len(method.nodes), y0.size)).at[0].set(s.slope)
        stages = method.stages(slope, s.t, s.y, h, blank, 1, method.count)
        y = s.y + h * _combined(method.table.B, stages)
        error = method.error(stages, h, atol + rtol * jnp.maximum(abs(s.y), abs(y)))
        good, factor = error < 1, SAFETY * error**-method.exponent
        factor = jnp.where(
            good, jnp.minimum(factor, jnp.where(s.rejected, 1, MAX_FACTOR)), jnp.fmax(factor, MIN_FACTOR)
        )
        is_due = lambda index: good & (ahead[index] <= sign * t)  # noqa: E731
        extra = jnp.where(is_due(s.filled), len(method.nodes) - method.count, 0)
        if method.eighth:
            stages = method.stages(slope, s.t, s.y, h, stages, method.count, method.count + extra)

        def fill(state: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, index = state
            change = method.interpolated(stages, h, y - s.y, (sign * ahead[index] - s.t) / h)
            return rows.at[order[index]].set(s.y + change), index + 1

        rows, filled = lax.while_loop(lambda state: is_due(state[1]), fill, (s.rows, s.filled))
        t, y = jnp.where(good, t, s.t), jnp.where(good, y, s.y)
        last = jnp.where(good, stages[method.count - 1], s.slope)
        return _State(t, y, last, abs(h) * factor, ~good, rows, filled, s.evaluations + method.count - 1 + extra)

    def going(s: _State) -> Array:
        return (s.t != end) & jnp.where(s.rejected, s.step >= shortest(s.t), s.step >= 0)

    rows, count = jnp.tile(y0, (times.size, 1)), jnp.array(1 + (stepping.first_step is None))
    state = _State(t0, y0, slope(t0, y0), jnp.array(0.0), jnp.array(False), rows, jnp.array(0), count)
    step = stepping.first_step or _first_step(slope, state, end, atol + rtol * abs(y0), method.exponent)
    lowering.loops += 1
    try:
        state = lax.while_loop(going, attempt, state._replace(step=jnp.asarray(step, float)))
    finally:
        lowering.loops -= 1
    within = (sign * t0 <= ahead[0]) & (ahead[-2] <= sign * end)
    require(xp, (state.t == end) & within, RuntimeError)
    return state.rows, state.evaluations
