"""Learning rates as functions of the step, which counts from 0."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from autodiff.interop.jax_functions import from_jax
from tape import ops
from tape.errors import TraceError
from tape.ops.callback import CALLBACK
from tape.recorder.log import separate_log, thread
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor


def rate_at(schedule: Callable[[Any], Any], step: Tensor) -> Any:
    """What any function gives at a step. Under `jit` it becomes ops if it can, and otherwise the program calls it."""
    if not thread.log.tracing:
        return _one_number(schedule(step.item()))
    for function in (schedule, from_jax(schedule)):  # optax's schedules are written in JAX
        with suppress(TraceError, TypeError):
            return _one_number(function(ops.copy(step)))

    def on_host(rate: np.ndarray, step: np.ndarray) -> np.ndarray:
        with separate_log():
            return np.asarray(_one_number(schedule(step.item())), float)

    return apply(CALLBACK, ops.zeros(()), step, function=on_host)


def _one_number(rate: Any) -> Any:
    if rate is None or np.ndim(rate):
        raise ValueError(f"a schedule must return one number, and this one returned {rate!r}")
    return rate


@dataclass(frozen=True)
class _Decay:
    """A straight rise to `peak` over the first `warmup` steps, and then a decay."""

    peak: float
    steps: int
    _: KW_ONLY
    warmup: int = 0

    def __post_init__(self) -> None:
        if not (self.warmup >= 0 and self.steps > 0):
            raise ValueError(f"steps must be positive and warmup not negative, and are {self.steps} and {self.warmup}")

    def __call__(self, step: Any) -> Any:
        decayed = self._decayed(np.maximum(step - self.warmup, 0))
        return decayed * np.minimum(step / self.warmup, 1) if self.warmup else decayed

    def _decayed(self, elapsed: Any) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class _Bounded(_Decay):
    end: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps <= self.warmup:
            raise ValueError(f"steps includes the warmup, so it must be over {self.warmup}, and is {self.steps}")

    def _progress(self, elapsed: Any) -> Any:
        return np.minimum(elapsed / (self.steps - self.warmup), 1)


class CosineDecay(_Bounded):
    """From 0 up to `peak` at step `warmup`, then down half a cosine to `end` at step `steps`, where it stays."""

    def _decayed(self, elapsed: Any) -> Any:
        return self.end + (self.peak - self.end) * (1 + np.cos(math.pi * self._progress(elapsed))) / 2


class LinearDecay(_Bounded):
    """From 0 up to `peak` at step `warmup`, then straight down to `end` at step `steps`, where it stays."""

    def _decayed(self, elapsed: Any) -> Any:
        return self.end + (self.peak - self.end) * (1 - self._progress(elapsed))


@dataclass(frozen=True)
class ExponentialDecay(_Decay):
    """From 0 up to `peak` at step `warmup`, then times `factor` over every `steps`: with `staircase`, at their end."""

    factor: float
    staircase: bool = False

    def _decayed(self, elapsed: Any) -> Any:
        return self.peak * self.factor ** (elapsed // self.steps if self.staircase else elapsed / self.steps)
