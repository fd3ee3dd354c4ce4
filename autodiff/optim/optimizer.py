"""What all optimisers share: their Variables, the checks on gradients, and a step that tapes can follow."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from autodiff.containers.structure import SEQUENCE, Structure, flatten_any
from autodiff.containers.trees import is_setting
from autodiff.models.variables import Members, held, members, models_by_name
from tape.cpython import item_holders
from tape.recorder.log import thread
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor
from tape.variable import Variable


def state_variable(value: Any, dtype: Any = None, device: str | None = None) -> Variable:
    return Variable(value, dtype, trainable=False, device=device)


def _is_trained(leaf: Any) -> bool:
    return isinstance(leaf, Variable) and leaf.type.inexact


def _trained(variables: Any) -> tuple[list[Variable], Structure]:
    """The Variables in a container. Strings, integers and other settings beside them are part of the structure."""
    leaves, structure = flatten_any(variables)
    trained = list(filter(_is_trained, leaves))
    for index, x in enumerate(leaves):
        if not _is_trained(x) and not (trained and is_setting(x)):
            what = f"{x.type} {type(x).__name__}" if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(
                f"an optimiser updates ad.Variables that hold floats, or an object with trainable ones, but entry "
                f"{index} is a {what}"
            )
    if not trained:
        raise ValueError("an optimiser needs at least one Variable")
    settings = {index: x for index, x in enumerate(leaves) if is_setting(x)}
    return trained, structure.holding(settings) if settings else structure


def _holders(state: dict[str, Any]) -> list[int]:
    """The reference counts of an optimiser's Variables, and of the containers around them."""
    containers: list[Any] = []
    flatten_any(state["_variables"], containers.append)
    items = [x for x in (*containers, *state["_leaves"]) if any(map(_is_trained, flatten_any(x)[0]))]
    return [item_holders(items, index) for index in range(len(items))]


class Optimizer:
    """What optimisers share. All that changes is in Variables, so `ad.jit` sees it and nothing recompiles.

    Attributes:
        variables: the Variables being trained, nested as they were given. A model is replaced by `ad.variables(model)`.
        steps: an integer Variable that counts the calls of `step`.
    """

    _frozen: frozenset[str] = frozenset()  # the names of the model's Variables that are not trainable

    def __init__(self, variables: Any) -> None:
        variables = list(variables) if isinstance(variables, Iterator) else variables
        self._variables = models_by_name(variables)
        self._frozen = frozenset(name for name, x in held(variables).items() if not x.trainable)
        self._leaves, self._structure = _trained(self._variables)
        if len(set(map(id, self._leaves))) < len(self._leaves):
            raise ValueError(
                "a Variable is listed twice, and would be updated twice. List shared weights once, as "
                "ad.variables(...) does."
            )
        self.steps = state_variable(0, np.int64)
        self._unclaimed = False  # if true, it was unpickled and nothing has yet shown that a model uses its Variables

    def __getstate__(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if name not in ("_structure", "_unclaimed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        variables = state.pop("variables") if "variables" in state else state["_variables"]  # by the pickle's age
        leaves, structure = _trained(variables)
        vars(self).update(state, _variables=variables, _leaves=leaves, _structure=structure, _unclaimed=True)

    @property
    def variables(self) -> Any:
        if self._unclaimed:  # an assignment would cost `jit` a second recording
            self._unclaimed = False
        return self._variables

    def step(self, gradients: Any, **extra: Any) -> None:
        """Update each Variable from its gradient, given nested as the Variables are.

        An open tape follows the step, so that it can differentiate by the learning rate or by what the gradients
        depend on. Its gradient by a stepped Variable stops at each step, as a training loop needs.
        """
        if self._unclaimed and any(isinstance(x, Tensor) for x in flatten_any(gradients)[0]):
            self._check_claimed()
        gradients, log = self._checked(gradients), thread.log
        log.sync()
        begun = [(listener, listener.step_begins()) for listener in log.listeners]
        try:
            self._step(gradients, extra)
        finally:
            for listener, mark in begun:
                listener.step_ends(mark, self._leaves)

    def _step(self, gradients: list[Tensor], extra: dict[str, Any]) -> None:
        """Give the Variables, `steps` and the rest of the state their new values."""
        raise NotImplementedError

    def _state(self) -> Members:
        """The Variables other than `steps` that a resumed run needs, under the names that files give them."""
        raise NotImplementedError

    def _names(self) -> list[str]:
        """The name of each trained Variable."""
        names = {id(x): name for name, x in held(self._variables).items()}
        return [names.get(id(x), str(index)) for index, x in enumerate(self._leaves)]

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

    def _checked(self, gradients: Any) -> list[Tensor]:
        leaves, structure = flatten_any(gradients)
        if len(leaves) != len(self._leaves) or structure != self._structure:
            try:
                leaves = self._structure.flatten_up_to(gradients, loosely=True)
            except ValueError:  # a flat list will do, in the order of the Variables
                if structure.kind != SEQUENCE or not structure.flat or len(leaves) != len(self._leaves):
                    leaves = self._by_name(gradients, structure)
        if any(grad is None for grad in leaves):
            raise TypeError("a gradient is None. Give zeros for a Variable that the loss does not depend on.")
        leaves = list(map(as_tensor, leaves))
        for index, (x, grad) in enumerate(zip(self._leaves, leaves, strict=True)):
            if grad._value.type is not x._value.type:
                if grad.shape != x.shape or (grad.type.kind == "c" and x.type.kind != "c"):
                    name = self._names()[index] or index
                    raise ValueError(f"gradient {name} is {grad.type}, but its Variable is {x.type}")
        return leaves

    def _by_name(self, gradients: Any, structure: Structure) -> list[Any]:
        """Gradients that are nested otherwise than the Variables will do if they have the same names."""
        names, leaves = self._names(), flatten_any(gradients)[0]
        stand_ins = [np.empty(0) for _ in leaves]
        places = {id(x): index for index, x in enumerate(stand_ins)}
        given = {name: places[id(x)] for name, x in held(structure.unflatten(stand_ins), np.ndarray).items()}
        unknown = given.keys() - set(names) - self._frozen
        if not unknown and given.keys() >= set(names):
            return [leaves[given[name]] for name in names]
        odd = [f" None is named {name!r}." for name in names if name not in given]
        odd += [f" No Variable is named {name!r}." for name in unknown]
        raise ValueError(f"the gradients must be nested as {self._structure}, not as {structure}.{odd[0]}") from None


@members.register
def _of_optimiser(holder: Optimizer) -> Members:
    return [("steps", holder.steps), *holder._state()]
