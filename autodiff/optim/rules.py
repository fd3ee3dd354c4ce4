"""SGD, Adam and AdamW: optimisers that update each Variable alone, from its gradient and its running averages."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.models.variables import Members
from autodiff.optim.optimizer import Optimizer, state_variable
from autodiff.optim.schedules import rate_at
from autodiff.parameters import check
from backends.cancellation import uncancellable
from tape import ops
from tape.ir.types import HALVES, HOST, float32, float64, real_dtype
from tape.recorder.log import thread
from tape.recorder.replay import call
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of
from tape.recorder.value import Value
from tape.variable import Variable

GROUP_BYTES = 32 << 20


def _wide(dtype: np.dtype) -> np.dtype:
    """Half precision would round a running average's small increments away, and a squared gradient to zero."""
    return float32 if dtype in HALVES else dtype


def _groups(variables: Sequence[Variable]) -> list[slice]:
    """A large model is updated a part at a time, so that its old and new state are never both in memory."""
    starts, size = [0], 0
    for index, x in enumerate(variables):
        if size and size + x.type.nbytes > GROUP_BYTES:
            starts, size = [*starts, index], 0
        size += x.type.nbytes
    return list(map(slice, starts, [*starts[1:], len(variables)]))


def _checked_rate(rate: Any) -> Any:
    requirement = "a learning rate must be finite and not negative"
    return check(rate, lambda rate: (rate >= 0) & (rate < math.inf), requirement)(rate)


class UpdateRule(Optimizer):
    """An optimiser with a learning rate: a number, a Tensor, a Variable, or a function of the step.

    Attributes:
        slots: for each trained Variable in turn, a list of the Variables that hold its running averages.
    """

    _SETTINGS: tuple[str, ...]  # the names of the numbers that follow the learning rate
    _SLOTS: tuple[str, ...]
    _rate: tuple[Tensor, Value] | None = None  # the Tensor that the rate was set to, while the setting has that Value
    _schedule: Callable[[Any], Any] | None = None

    def __init__(self, variables: Any, learning_rate: Any, *settings: Any) -> None:
        super().__init__(variables)
        self.slots = [
            [state_variable(np.zeros(x.shape, dtype), dtype, x.device) for dtype in self._slot_dtypes(_wide(x.dtype))]
            for x in self._leaves
        ]
        self._settings = [state_variable(0.0, float64).assign(value) for value in (0.0, *settings)]
        self.learning_rate = learning_rate
        if isinstance(learning_rate, Variable) and learning_rate.type.kind == "f":
            self._settings[0] = learning_rate  # so that assigning to it sets the rate
        self._groups = _groups(self._leaves)
        self._graphs: dict[tuple, Any] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("momentum", "beta1", "beta2", "eps", *self._SETTINGS):
            raise AttributeError(f"{name} is fixed when the optimiser is made. Only learning_rate can be set.")
        if name[0] != "_" and name != "learning_rate" and "_graphs" in vars(self) and type(self) in _BUILT_IN:
            raise AttributeError(f"setting {name} would have no effect. Only learning_rate can be set.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: item for name, item in super().__getstate__().items() if name != "_rate"} | {"_graphs": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        slots = dict(zip(map(id, state["_leaves"]), state["slots"], strict=True))
        super().__setstate__(state)
        vars(self).update(slots=[slots[id(x)] for x in self._leaves], _groups=_groups(self._leaves))

    def _state(self) -> Members:
        settings = list(zip(("learning_rate", *self._SETTINGS), self._settings, strict=True))
        slots = [
            (f"{kind}.{name}" if name else kind, slot)
            for name, own in zip(self._names(), self.slots, strict=True)
            for kind, slot in zip(self._SLOTS, own, strict=False)
        ]
        return [*settings[self._schedule is not None :], *slots]  # a scheduled rate follows from the step

    @property
    def learning_rate(self) -> Tensor:
        """The rate of the next step. Set it to a number, a Tensor or a function of the step at any time."""
        if self._schedule is None:
            return ops.copy(self._settings[0]) if thread.log.tracing else Tensor(self._settings[0]._value)
        return ops.asarray(_checked_rate(rate_at(self._schedule, self.steps)), float64)

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        if callable(rate):
            self._schedule, self._rate = rate, None
            return
        self._settings[0].assign(_checked_rate(rate))
        self._rate = (Tensor(rate._value), self._settings[0]._value) if isinstance(rate, Tensor) else None
        if self._schedule is not None:
            self._schedule = None

    def _step(self, gradients: list[Tensor], extra: dict[str, Any]) -> None:
        if extra:
            raise TypeError(f"{type(self).__name__}.step takes only the gradients, and got {', '.join(extra)}")
        log = thread.log
        steps = Tensor(self.steps._value) if not log.tracing else ops.copy(self.steps)
        settings: list[Tensor] = list(self._settings)
        if self._schedule is not None:
            settings[0] = self.learning_rate
        elif log.listeners and self._rate and self._rate[1] is settings[0]._value and log.follows(self._rate[0]._value):
            settings[0] = ops.cast(self._rate[0], float64)  # it may have been watched after it was copied
        on_host = all(x.device == HOST for x in self._leaves) if len(self._groups) > 1 else False
        updates: dict[int, Sequence[Tensor]] = {}
        try:
            self._update([steps, *settings], gradients, updates, wait=on_host and not log.tracing)
        except BaseException:
            if updates:  # the old values may be gone, so the step is finished and not undone
                with uncancellable():  # recording a large update can bring on a flush
                    self._update([steps, *settings], gradients, updates, wait=False)
            raise

    def _update(
        self, scalars: list[Tensor], gradients: list[Tensor], updates: dict[int, Sequence[Tensor]], wait: bool
    ) -> None:
        """Give each group its new values. They are noted in `updates`, so that a second call repeats nothing."""
        for group in self._groups:
            changing = [*self._leaves[group], *[slot for own in self.slots[group] for slot in own]]
            if group.start not in updates:
                arguments = [*scalars, *changing, *gradients[group]]
                key = (group.stop - group.start, *[x._value.type for x in arguments])
                if key not in self._graphs:  # traced once, the update of a whole group is recorded as one node
                    self._graphs[key] = graph_of(functools.partial(self._updated, group), key[1:])
                updates[group.start] = call(self._graphs[key], arguments)
            for x, new in zip([self.steps, *changing], updates[group.start], strict=True):
                x._replace(new)
            if wait:
                changing[0].block_until_ready()

    def _updated(self, group: slice, steps: Tensor, *arguments: Tensor) -> list[Tensor]:
        given, steps = iter(arguments), steps + 1
        factors = self._factors(steps, *[next(given) for _ in self._settings])
        variables = [next(given) for _ in self._leaves[group]]
        slots = [[next(given) for _ in own] for own in self.slots[group]]
        narrowed = {dtype: [ops.cast(factor, dtype) for factor in factors] for dtype in (float32, float64)}
        for index, (x, grad) in enumerate(zip(variables, given, strict=True)):
            grad = ops.move(ops.cast(grad, _wide(x.dtype)), x.device)
            new, *slots[index] = self._rule(x, grad, slots[index], *narrowed[real_dtype(grad.dtype)])
            variables[index] = ops.cast(new, x.dtype)
        return [steps, *variables, *[slot for own in slots for slot in own]]

    def _slot_dtypes(self, dtype: np.dtype) -> Sequence[np.dtype]:
        """The dtypes of the running averages for a Variable of this one."""
        raise NotImplementedError

    def _factors(self, steps: Tensor, *settings: Tensor) -> Sequence[Tensor]:
        """The scalars that every Variable's update uses, worked out in float64."""
        return settings

    def _rule(self, x: Tensor, grad: Tensor, slots: list[Tensor], *factors: Tensor) -> Sequence[Tensor]:
        """A Variable's new value, then its new running averages."""
        raise NotImplementedError


class SGD(UpdateRule):
    """Gradient descent: `velocity = momentum * velocity + gradient`, then `x -= learning_rate * velocity`."""

    _SETTINGS, _SLOTS = ("momentum",), ("velocity",)

    def __init__(self, variables: Any, learning_rate: Any, momentum: float = 0.0) -> None:
        check(momentum, lambda momentum: (momentum >= 0) & (momentum <= 1), "momentum must be from 0 to 1")
        self._coasts = bool(momentum != 0)
        super().__init__(variables, learning_rate, momentum)

    def _slot_dtypes(self, dtype: np.dtype) -> Sequence[np.dtype]:
        return [dtype] * self._coasts

    def _rule(self, x: Tensor, grad: Tensor, slots: list[Tensor], *factors: Tensor) -> Sequence[Tensor]:
        rate, momentum = factors
        if not slots:
            return [x - rate * grad]
        velocity = momentum * slots[0] + grad
        return x - rate * velocity, velocity


class Adam(UpdateRule):
    """Kingma and Ba's Adam. A complex Variable's steps are scaled by the magnitude of its gradients."""

    _SETTINGS, _SLOTS = ("beta1", "beta2", "eps"), ("mean", "mean_square")

    def __init__(
        self, variables: Any, learning_rate: Any = 1e-3, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8
    ) -> None:
        _check_adam(beta1, beta2, eps)
        super().__init__(variables, learning_rate, beta1, beta2, eps)

    def _slot_dtypes(self, dtype: np.dtype) -> Sequence[np.dtype]:
        return dtype, real_dtype(dtype)

    def _factors(self, steps: Tensor, *settings: Tensor) -> Sequence[Tensor]:
        # The corrections for averages that start at zero go into the scalars, which saves two passes.
        rate, beta1, beta2, eps = settings
        root = ops.sqrt(1 - beta2**steps)
        return rate * root / (1 - beta1**steps), beta1, 1 - beta1, beta2, 1 - beta2, eps * root

    def _rule(self, x: Tensor, grad: Tensor, slots: list[Tensor], *factors: Tensor) -> Sequence[Tensor]:
        (mean, power), (rate, beta1, rest1, beta2, rest2, eps) = slots, factors
        mean = beta1 * mean + rest1 * grad
        power = beta2 * power + rest2 * (ops.abs(grad) if grad.type.kind == "c" else grad) ** 2
        return x - rate * mean / (ops.sqrt(power) + eps), mean, power


class AdamW(Adam):
    """Adam with Loshchilov and Hutter's weight decay: each step first scales `x` by `1 - rate * weight_decay`."""

    _SETTINGS = (*Adam._SETTINGS, "weight_decay")  # type: ignore[assignment]

    def __init__(
        self,
        variables: Any,
        learning_rate: Any = 1e-3,
        weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
    ) -> None:
        _check_adam(beta1, beta2, eps)
        check(weight_decay, lambda decay: decay >= 0, "weight_decay cannot be negative")
        UpdateRule.__init__(self, variables, learning_rate, beta1, beta2, eps, weight_decay)

    def _factors(self, steps: Tensor, *settings: Tensor) -> Sequence[Tensor]:
        return 1 - settings[0] * settings[-1], *super()._factors(steps, *settings[:-1])

    def _rule(self, x: Tensor, grad: Tensor, slots: list[Tensor], *factors: Tensor) -> Sequence[Tensor]:
        return super()._rule(factors[0] * x, grad, slots, *factors[1:])


def _check_adam(beta1: float, beta2: float, eps: float) -> None:
    for beta in (beta1, beta2):
        check(beta, lambda beta: (beta >= 0) & (beta < 1), "each beta must be at least 0 and below 1")
    check(eps, lambda eps: eps >= 0, "eps cannot be negative")


_BUILT_IN = (SGD, Adam, AdamW)
