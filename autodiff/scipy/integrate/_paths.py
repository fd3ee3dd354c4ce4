"""Giving the states that SciPy has found the derivatives of the exact solution."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import legendre

from autodiff.dispatch.refusals import followed
from autodiff.scipy._callbacks import REAL, doubles, values
from autodiff.structured.equations import as_root
from tape import ops
from tape.errors import user_line
from tape.ops.integrals import FLOW, RUNGE_KUTTA, Stepping, with_operands
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import replay, trace

Slope = Callable[[Any, Tensor], Tensor]
STAGES, FEWEST_STEPS = 5, 32


def _real(y: Tensor) -> Tensor:
    return ops.concat([ops.real(y), ops.imag(y)], -1) if y.type.kind == "c" else y


class TracedPath:
    """The solution from `y0` at `t0`, for a `slope(t, y)` that can be traced."""

    def __init__(self, slope: Slope, t0: Tensor, y0: Tensor, stepping: Stepping, name: str) -> None:
        self.t0, self.start, self.size, self.is_complex = t0, _real(y0), y0.size, y0.type.kind == "c"
        self.stepping = stepping._replace(size=self.start.size)
        traced = trace(lambda t, y: [_real(slope(t, self._own(y)))], [REAL, self.start.type], name, intercepted=True)
        self.field, self.operands = with_operands(traced)

    def _own(self, y: Tensor) -> Tensor:
        return ops.complex_(y[..., : self.size], y[..., self.size :]) if self.is_complex else ops.copy(y)

    def slope(self, t: Tensor, y: Tensor) -> Tensor:
        return self._own(replay(self.field)(t, _real(y), *self.operands)[0])

    def _attrs(self) -> dict[str, Any]:
        return {"field": self.field, "stepping": self.stepping, "line": user_line()}

    def integrate(self, end: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """The states, by an explicit method that can be compiled, and the number of evaluations."""
        return apply(RUNGE_KUTTA, self.start, self.t0, end, times, *self.operands, **self._attrs())

    def at(self, times: Tensor, known: Tensor) -> Tensor:
        """`known`, which has a row for each time, with its derivatives."""
        if not known.size:
            return known
        inputs = _real(ops.stop_gradient(known)), self.start, self.t0, times, *self.operands
        return self._own(apply(FLOW, *inputs, **self._attrs()))


@functools.cache
def _radau() -> tuple[np.ndarray, np.ndarray]:
    """The nodes and the matrix of Radau collocation, which is stable on stiff equations and of order 2 * STAGES - 1."""
    nodes = (legendre.legroots([*[0] * (STAGES - 1), -1, 1]) + 1) / 2
    powers = np.arange(1, STAGES + 1)
    return np.append(nodes[:-1], 1), (nodes[:, None] ** powers / powers) @ np.linalg.inv(nodes[:, None] ** (powers - 1))


class SteppedPath:
    """The same for a slope that needs values, as to branch on them. It is run again along SciPy's steps, on the tape.

    Each step is differentiated as the root of its collocation equations. `dense` is SciPy's interpolant.
    """

    def __init__(self, slope: Slope, t0: Tensor, y0: Tensor, dense: Any) -> None:
        self.slope, self.dense, self.t0 = slope, dense, t0
        # At rest SciPy takes steps that are too long for the derivatives.
        pairs = zip(dense.ts[:-1], dense.ts[1:], strict=True)
        longest = (dense.t_max - dense.t_min) / FEWEST_STEPS or 1
        parts = [np.linspace(a, b, 2 + int(abs(b - a) / longest))[1:] for a, b in pairs]
        self.mesh = np.concatenate([dense.ts[:1], *parts])
        self.states = [y0]
        for index, t in enumerate(self.mesh[1:-1].tolist()):
            self.states.append(self._step(index, t))

    def _step(self, index: int, end: Any) -> Tensor:
        start, y = self.t0 if index == 0 else self.mesh[index].item(), self.states[index]
        start, end = (t if followed(t) else float(values(t)) for t in (start, end))  # `math.sin(t)` loses nothing
        (nodes, matrix), h = _radau(), end - start
        times = [start + h * node for node in nodes.tolist()]

        def equations(stages: Tensor) -> list[Tensor]:
            slopes = ops.stack([self.slope(t, ops.copy(row)) for t, row in zip(times, stages, strict=True)])
            return [stages - y - h * (matrix @ slopes)]

        return as_root(equations, [doubles(self.dense(values(times)).T)])[0][-1]

    def at(self, times: Tensor, known: Tensor) -> Tensor:
        if not known.size:
            return known
        sign = 1 if self.mesh[-1] >= self.mesh[0] else -1
        before = np.clip(np.searchsorted(sign * self.mesh, sign * times.numpy()) - 1, 0, len(self.states) - 1)
        states = ops.stack([self._step(index, t) for index, t in zip(before.tolist(), times, strict=True)])
        return ops.stop_gradient(known) + (states - ops.stop_gradient(states))
