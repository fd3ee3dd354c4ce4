"""Optimisers, which update Variables in place from their gradients."""

import functools
import math
from collections.abc import Iterator, Sequence
from sys import getrefcount
from typing import Any

import numpy as np

from autodiff.containers.structure import SEQUENCE, Structure, flatten_any
from autodiff.containers.trees import is_setting
from autodiff.parameters import check
from backends.cancellation import uncancellable
from tape import ops
from tape.ir.types import HALVES, HOST, float32, float64, real_dtype
from tape.recorder.log import thread
from tape.recorder.record import as_tensor
from tape.recorder.replay import call
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import graph_of
from tape.recorder.value import Value
from tape.variable import Variable

__all__ = ["SGD", "Adam", "Optimizer"]

GROUP_BYTES = 32 << 20


def _wide(dtype: np.dtype) -> np.dtype:
    """Half precision would round a running average's small increments away, and a squared gradient to zero."""
    return float32 if dtype in HALVES else dtype


def _state(value: Any, dtype: Any, device: str | None = None) -> Variable:
    return Variable(value, dtype, trainable=False, device=device)


def _groups(variables: Sequence[Variable]) -> list[slice]:
    """A large model is updated a part at a time, so that its old and new state are never both in memory."""
    starts, size = [0], 0
    for index, x in enumerate(variables):
        if size and size + x.type.nbytes > GROUP_BYTES:
            starts, size = [*starts, index], 0
        size += x.type.nbytes
    return list(map(slice, starts, [*starts[1:], len(variables)]))


def _trained(variables: Any) -> tuple[list[Variable], Structure]:
    """The Variables in a container. Strings, integers and other settings beside them are part of the structure."""
    leaves, structure = flatten_any(variables)
    trained = list(filter(_is_trained, leaves))
    for index, x in enumerate(leaves):
        if not _is_trained(x) and not (trained and is_setting(x)):
            what = f"{x.type} {type(x).__name__}" if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"an optimiser updates ad.Variables that hold floats, but entry {index} is a {what}")
    if not trained:
        raise ValueError("an optimiser needs at least one Variable")
    settings = {index: x for index, x in enumerate(leaves) if is_setting(x)}
    return trained, structure.holding(settings) if settings else structure


def _holders(state: dict[str, Any]) -> list[int]:
    """The reference counts of an optimiser's Variables, and of the containers around them."""
    containers: list[Any] = []
    flatten_any(state["_variables"], containers.append)
    return [getrefcount(x) for x in (*containers, *state["_leaves"]) if any(map(_is_trained, flatten_any(x)[0]))]


def _is_trained(leaf: Any) -> bool:
    return isinstance(leaf, Variable) and leaf.type.inexact


class Optimizer:
    """What optimisers share. All that changes is in Variables, so `ad.jit` sees it and nothing recompiles.

    Attributes:
        variables: the Variables being trained, nested as they were given.
        steps: an integer Variable that counts the calls of `step`.
        slots: for each of those Variables in turn, a list of the Variables that hold its running averages.
    """

    _rate: tuple[Tensor, Value] | None = None  # the Tensor that the rate was set to, while the setting has that Value
    _unclaimed = False  # it was unpickled, and nothing has yet shown that a model uses its Variables

    def __init__(self, variables: Any, learning_rate: Any, *settings: Any) -> None:
        self._variables = list(variables) if isinstance(variables, Iterator) else variables
        self._leaves, self._structure = _trained(self._variables)
        if len(set(map(id, self._leaves))) < len(self._leaves):
            raise ValueError("a Variable is listed twice, and would be updated twice. List shared weights once.")
        self.steps = _state(0, np.int64)
        self.slots = [
            [_state(np.zeros(x.shape, dtype), dtype, x.device) for dtype in self._slot_dtypes(_wide(x.dtype))]
            for x in self._leaves
        ]
        self._settings = [_state(0.0, float64).assign(value) for value in (0.0, *settings)]
        self.learning_rate = learning_rate
        if isinstance(learning_rate, Variable) and learning_rate.type.kind == "f":
            self._settings[0] = learning_rate  # so that assigning to it sets the rate
        self._groups = _groups(self._leaves)
        self._graphs: dict[tuple, Any] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("momentum", "beta1", "beta2", "eps"):
            raise AttributeError(f"{name} is fixed when the optimiser is made. Only learning_rate can be set.")
        if name[0] != "_" and name != "learning_rate" and "_graphs" in vars(self) and type(self) in _BUILT_IN:
            raise AttributeError(f"setting {name} would have no effect. Only learning_rate can be set.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: item for name, item in vars(self).items() if name not in ("_structure", "_rate", "_unclaimed")}
        return state | {"_graphs": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        variables = state.pop("variables") if "variables" in state else state["_variables"]  # by the pickle's age
        slots = dict(zip(map(id, state["_leaves"]), state["slots"], strict=True))
        leaves, structure = _trained(variables)
        vars(self).update(state, _variables=variables, _leaves=leaves, _structure=structure, _groups=_groups(leaves))
        vars(self).update(slots=[slots[id(x)] for x in leaves], _unclaimed=True)

    @property
    def variables(self) -> Any:
        self._unclaimed = False
        return self._variables

    @property
    def learning_rate(self) -> Tensor:
        """The rate as it is now. Set it to a number or a Tensor at any time, or give the optimiser a Variable."""
        return ops.copy(self._settings[0]) if thread.log.tracing else Tensor(self._settings[0]._value)

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        requirement = "a learning rate must be finite and not negative"
        checked = check(rate, lambda rate: (rate >= 0) & (rate < math.inf), requirement)
        self._settings[0].assign(checked(rate))
        self._rate = (Tensor(rate._value), self._settings[0]._value) if isinstance(rate, Tensor) else None

    def step(self, gradients: Any) -> None:
        """Update each Variable from its gradient, given nested as the Variables are.

        An open tape follows the step, so that it can differentiate by the learning rate or by what the gradients
        depend on. Its gradient by a stepped Variable stops at each step, as a training loop needs.
        """
        if self._unclaimed and any(isinstance(x, Tensor) for x in flatten_any(gradients)[0]):
            self._check_claimed()
        gradients, log = self._checked(gradients), thread.log
        steps = Tensor(self.steps._value) if not log.tracing else ops.copy(self.steps)
        settings: list[Tensor] = list(self._settings)
        log.sync()
        begun = [(listener, listener.step_begins()) for listener in log.listeners]
        if begun and self._rate and self._rate[1] is settings[0]._value and log.follows(self._rate[0]._value):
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
        finally:
            for listener, mark in begun:
                listener.step_ends(mark, self._leaves)

    def _check_claimed(self) -> None:
        """Gradients that come as Tensors are some model's, which is another if nothing holds these Variables."""
        copies = [Variable(0.0) for _ in self._leaves]
        private = {"_variables": self._structure.unflatten(copies), "_leaves": copies}
        del copies
        if _holders(vars(self)) == _holders(private):
            raise RuntimeError(
                "this optimiser was pickled or copied apart from its model, so it would update Variables that nothing "
                "else holds. Pickle the two in one call, as in pickle.dump((model, optimiser), file), or take the "
                "model's Variables from optimiser.variables."
            )
        self._unclaimed = False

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

    def _checked(self, gradients: Any) -> list[Tensor]:
        leaves, structure = flatten_any(gradients)
        if len(leaves) != len(self._leaves) or structure != self._structure:
            try:
                leaves = self._structure.flatten_up_to(gradients, loosely=True)
            except ValueError:  # a flat list will do, in the order of the Variables
                if structure.kind != SEQUENCE or not structure.flat or len(leaves) != len(self._leaves):
                    raise ValueError(f"the gradients must be nested as {self._structure}, not as {structure}") from None
        if any(grad is None for grad in leaves):
            raise TypeError("a gradient is None. Give zeros for a Variable that the loss does not depend on.")
        leaves = list(map(as_tensor, leaves))
        for index, (x, grad) in enumerate(zip(self._leaves, leaves, strict=True)):
            if grad._value.type is not x._value.type:
                if grad.shape != x.shape or (grad.type.kind == "c" and x.type.kind != "c"):
                    raise ValueError(f"gradient {index} is {grad.type}, but its Variable is {x.type}")
        return leaves

    def _updated(self, group: slice, steps: Tensor, *arguments: Tensor) -> list[Tensor]:
        given, steps = iter(arguments), steps + 1
        factors = self._factors(steps, *[next(given) for _ in self._settings])
        variables = [next(given) for _ in self._leaves[group]]
        slots = [[next(given) for _ in own] for own in self.slots[group]]
        narrowed = {dtype: [ops.cast(factor, dtype) for factor in factors] for dtype in (float32, float64)}
        for index, (x, grad) in enumerate(zip(variables, given, strict=True)):
            grad = ops.move(ops.cast(grad, _wide(x.dtype)), x.device)
            change, *slots[index] = self._change(grad, slots[index], *narrowed[real_dtype(grad.dtype)])
            variables[index] = ops.cast(x - change, x.dtype)
        return [steps, *variables, *[slot for own in slots for slot in own]]

    def _slot_dtypes(self, dtype: np.dtype) -> Sequence[np.dtype]:
        """The dtypes of the running averages for a Variable of this one."""
        raise NotImplementedError

    def _factors(self, steps: Tensor, *settings: Tensor) -> Sequence[Tensor]:
        """The scalars that every Variable's update uses, worked out in float64."""
        return settings

    def _change(self, grad: Tensor, slots: list[Tensor], *factors: Tensor) -> Sequence[Tensor]:
        """What to subtract from a Variable, then its new running averages."""
        raise NotImplementedError


class SGD(Optimizer):
    """Gradient descent: `velocity = momentum * velocity + gradient`, then `x -= learning_rate * velocity`."""

    def __init__(self, variables: Any, learning_rate: Any, momentum: float = 0.0) -> None:
        check(momentum, lambda momentum: (momentum >= 0) & (momentum <= 1), "momentum must be from 0 to 1")
        self._coasts = bool(momentum != 0)
        super().__init__(variables, learning_rate, momentum)

    def _slot_dtypes(self, dtype: np.dtype) -> Sequence[np.dtype]:
        return [dtype] * self._coasts

    def _change(self, grad: Tensor, slots: list[Tensor], *factors: Tensor) -> Sequence[Tensor]:
        rate, momentum = factors
        if not slots:
            return [rate * grad]
        velocity = momentum * slots[0] + grad
        return rate * velocity, velocity


class Adam(Optimizer):
    """Kingma and Ba's Adam. A complex Variable's steps are scaled by the magnitude of its gradients."""

    def __init__(
        self, variables: Any, learning_rate: Any = 1e-3, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8
    ) -> None:
        for beta in (beta1, beta2):
            check(beta, lambda beta: (beta >= 0) & (beta < 1), "each beta must be at least 0 and below 1")
        check(eps, lambda eps: eps >= 0, "eps cannot be negative")
        super().__init__(variables, learning_rate, beta1, beta2, eps)

    def _slot_dtypes(self, dtype: np.dtype) -> Sequence[np.dtype]:
        return dtype, real_dtype(dtype)

    def _factors(self, steps: Tensor, *settings: Tensor) -> Sequence[Tensor]:
        # The corrections for averages that start at zero go into the scalars, which saves two passes.
        rate, beta1, beta2, eps = settings
        root = ops.sqrt(1 - beta2**steps)
        return rate * root / (1 - beta1**steps), beta1, 1 - beta1, beta2, 1 - beta2, eps * root

    def _change(self, grad: Tensor, slots: list[Tensor], *factors: Tensor) -> Sequence[Tensor]:
        (mean, power), (rate, beta1, rest1, beta2, rest2, eps) = slots, factors
        mean = beta1 * mean + rest1 * grad
        power = beta2 * power + rest2 * (ops.abs(grad) if grad.type.kind == "c" else grad) ** 2
        return rate * mean / (ops.sqrt(power) + eps), mean, power


_BUILT_IN = (SGD, Adam)
