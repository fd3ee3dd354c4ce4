"""`GradientTape`: the tape as users see it, with nested sources and explained failures."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from autodiff.containers.structure import Structure, flatten_any
from autodiff.containers.trees import flatten, flatten_like, is_numeric, is_setting, nest, settled
from autodiff.graphs import Graph, tapes
from autodiff.models.variables import holds_nothing, members, models_by_name
from autodiff.transforms.vmap import checked_chunk_size
from gradients.jacobians import reverse_blocks
from gradients.reverse.watched_tape import WatchingTape
from tape import ops
from tape.errors import GradientError
from tape.ops.aliasing import like, written_base
from tape.recorder.listening import Exit, paused
from tape.recorder.log import thread
from tape.recorder.replay import distinct
from tape.recorder.tensor import Tensor
from tape.variable import Variable

__all__ = ["GradientTape"]

Unconnected = Literal["explain", "zero"]
Sources = tuple[list[Tensor], Structure]
_OR_ZERO = 'or pass unconnected="zero".'


class GradientTape:
    """Records the ops in its `with` block that depend on Variables or on watched tensors.

    Tapes nest, for higher derivatives. Unless it is `persistent`, a tape gives one gradient and lets go.
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self.persistent = persistent
        self._tape = WatchingTape(watch_accessed_variables)
        self._spent = False

    def __enter__(self) -> "GradientTape":
        if self._tape.recording:
            raise GradientError("this tape is already recording. To nest tapes, make a second one.")
        self._check_unspent()
        self._tape.__enter__()
        return self

    __exit__ = Exit(attrgetter("_tape"))

    def watch(self, tensors: Any) -> None:
        """Follow these tensors from now on."""
        for x in _sources(tensors, "watched", lambda frozen: True)[0]:
            self._tape.watch(x)

    def watched_variables(self) -> tuple[Variable, ...]:
        """The trainable Variables that the tape has seen used, in order."""
        thread.log.sync()
        return tuple(x for x in self._tape.variables if isinstance(x, Variable))

    @property
    def graph(self) -> Graph:
        """The ops recorded so far. Its inputs are the watched tensors, then the other arrays that the ops used."""
        return Graph(tapes.recorded(self._tape)[0])

    def _repr_svg_(self) -> str:
        return tapes.picture(self._tape)

    def stop_recording(self) -> AbstractContextManager[None]:
        """A block whose ops this tape does not see."""
        return paused(self._tape)

    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected: Unconnected = "explain"
    ) -> Any:
        """The gradient of the sum of the targets, nested as `sources` is.

        A model among the sources, which is any other object that holds Variables, stands for `ad.variables(model)`.

        Args:
            output_gradients: weights for the targets' elements, nested as `target` is. By default, ones.
            unconnected: what to do about a source or target that the tape did not see: "explain"
                raises GradientError with the cause, and "zero" gives zeros.
        """
        targets, target_structure = _targets(target)
        given, structure = self._named(sources, unconnected)
        leaves, takes = self._resolved(given)
        self._check(targets, leaves, unconnected, (given, structure))
        cotangents: Sequence[Tensor | None] | None = None
        if isinstance(target, Tensor) and type(output_gradients) is Tensor and _fits(output_gradients, target):
            cotangents = [output_gradients]  # the usual case, which needs no conversion
        elif output_gradients is not None:
            given = flatten_like(output_gradients, target_structure, targets, "output_gradients")
            missing = [leaf is None for leaf in _entries(output_gradients, target_structure, len(given))]
            cotangents = [None if absent else x for x, absent in zip(given, missing, strict=True)]
        elif any(x._value.type.kind == "c" for x in targets):
            raise GradientError("the target is complex. Take ad.real or ad.abs of it, or pass output_gradients.")
        self._spent = not self.persistent
        return structure.unflatten(settled(takes(self._tape.gradient(targets, leaves, cotangents, self._spent))))

    def jacobian(
        self, target: Any, sources: Any, unconnected: Unconnected = "explain", chunk_size: int | None = None
    ) -> Any:
        """The derivative of each target by each source, of shape `target.shape + source.shape`.

        Blocks are nested as the targets, then as the sources. `chunk_size` bounds how many rows are computed at once.
        """
        targets, target_structure = _targets(target)
        given, structure = self._named(sources, unconnected)
        leaves, takes = self._resolved(given)
        self._check(targets, leaves, unconnected, (given, structure))
        if any(x.type.kind == "c" for x in targets):
            raise GradientError("the target is complex. Take the Jacobians of its real and imaginary parts.")
        tape = self._tape
        if not self.persistent:
            tape.close()
        blocks = reverse_blocks(
            lambda *units: takes(tape.gradient(targets, leaves, units, release=False)),
            [x.type for x in targets],
            checked_chunk_size(chunk_size),
        )
        if not self.persistent:
            self._spent = True
            tape.release()
        return nest(settled(distinct(blocks)), target_structure, structure)

    def _named(self, sources: Any, unconnected: str) -> Sources:
        def is_wanted(frozen: Variable) -> bool:
            return unconnected == "zero" or self._tape.source_name(frozen) is not None

        return _sources(sources, "a source", is_wanted)

    def _resolved(self, sources: list[Tensor]) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Sequence[Tensor]]]:
        """The tensors to differentiate by, and the function from their gradients to those of the sources.

        A view that has been written stands for part of its base, and an integer array beside floats gets zeros.
        """
        if all([x._value.type.ndim and x._value.type.inexact and (x._is_state or not x._origin) for x in sources]):  # noqa: C419
            return sources, _same
        beside_floats = any(x.type.inexact for x in sources)
        pairs: list[Any] = []
        for x in sources:
            base = None if x._identity() in self._tape.sources else written_base(x)
            pairs.append(None if beside_floats and not x.type.inexact else base or (x, _same))

        def takes(gradients: Sequence[Tensor]) -> list[Tensor]:
            rest = iter(gradients)
            results = [
                ops.zeros_like(x) if p is None else p[1](next(rest)) for x, p in zip(sources, pairs, strict=True)
            ]
            return list(map(like, sources, results))

        return [pair[0] for pair in pairs if pair is not None], takes

    def _check_unspent(self) -> None:
        if self._spent:
            raise GradientError("this tape has already given its gradient. Use GradientTape(persistent=True) for more.")

    def _check(self, targets: Sequence[Tensor], sources: Sequence[Tensor], unconnected: str, given: Sources) -> None:
        """Raise unless the tape saw enough to know that its answer is right."""
        self._check_unspent()
        if unconnected not in ("explain", "zero"):
            raise ValueError(f'unconnected must be "explain" or "zero", not {unconnected!r}')
        tape = self._tape
        tape.log.sync()
        tape.check_activations(targets, sources)
        for index, x in enumerate(sources):
            if not x._value.type.inexact:
                raise GradientError(
                    f"source {index} ({x.type}) is {'a boolean' if x.type.kind == 'b' else 'an integer'} tensor, "
                    "which has no gradient. Make it a float, with ad.asarray(x, dtype=ad.float64)."
                )
            if unconnected == "explain" and (tape.source_name(x) is None or x._identity() in tape.too_late):
                which = f"source {index} ({_described(x, *given)})"
                raise GradientError(f"the tape did not follow {which}: {self._why_not(x)}")
        for index, x in enumerate(targets):
            if unconnected == "explain" and tape.name_of(x._value) is None:
                if not tape.saw(x._value):
                    raise GradientError(
                        f"target {index} ({x.type}) was computed outside the tape, under stop_recording(), on "
                        f"another thread, or from NumPy values. Compute it inside the `with` block, {_OR_ZERO}"
                    )
                if not x.type.inexact:
                    raise GradientError(f"target {index} ({x.type}) is not a float, so it has no gradient; {_OR_ZERO}")

    def _why_not(self, x: Tensor) -> str:
        if self._tape.source_name(x) is not None:
            return f"it was used before tape.watch().\nCall tape.watch(x) first, make it an ad.Variable, {_OR_ZERO}"
        if isinstance(x, Variable) and x.trainable and self._tape.watch_variables:
            return f"the Variable was never read under the tape.\nUse it inside the `with` block, {_OR_ZERO}"
        if isinstance(x, Variable):
            cause = "it is not trainable" if not x.trainable else "watch_accessed_variables is False"
            remedy = "Call tape.watch(x)" + ("" if x.trainable else ", leave it out with ad.variables(sources)")
            return f"{cause}, and it was never watched.\n{remedy}, {_OR_ZERO}"
        slip = "(`w = w - step` turns a Variable into a Tensor; `w -= step` does not.)"
        return f"it was never watched. {slip}\nCall tape.watch(x) before using it, make it an ad.Variable, {_OR_ZERO}"


members.register(GradientTape, holds_nothing)


def _described(x: Tensor, sources: list[Tensor], structure: Structure) -> str:
    if isinstance(x, Variable) and x.name:
        return f"{x.name!r}, {x.type}"
    keys = [key for key, source in zip(structure.keys, sources, strict=False) if source is x and structure.flat]
    return f"{keys[0]!r}, {x.type}" if keys else str(x.type)


def _fits(cotangent: Tensor, target: Tensor) -> bool:
    return cotangent._value.type is target._value.type and target._value.type.inexact


def _entries(tree: Any, structure: Any, count: int) -> list[Any]:
    try:
        return structure.flatten_up_to(tree, loosely=True)
    except (ValueError, TypeError):
        return [True] * count


def _targets(tree: Any) -> tuple[list[Tensor], Any]:
    leaves, structure = flatten(tree, "target")
    if not leaves:
        raise GradientError(f"the target is {tree!r}, which holds no tensor. Does the loss function return its result?")
    return leaves, structure


def _same(x: Any) -> Any:
    return x


def _sources(tree: Any, role: str, is_wanted: Callable[[Variable], bool]) -> Sources:
    """The Tensors in containers and models. Strings and other settings beside them are part of the structure."""
    leaves, structure = flatten_any(models_by_name(tree, is_wanted))
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    if len(tensors) == len(leaves):
        return tensors, structure
    settings = {}
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            if not is_numeric(leaf) and not tensors and not isinstance(leaf, str):
                raise GradientError(
                    f"only a Tensor or an object that holds trainable ad.Variables can be {role}, and this "
                    f"{type(leaf).__name__} holds none."
                )
            if not tensors or not is_setting(leaf):
                raise GradientError(
                    f"only a Tensor can be {role}, and this is a {type(leaf).__name__}. "
                    "Convert it with x = ad.asarray(x) and compute with that."
                )
            settings[index] = np.zeros_like(leaf) if isinstance(leaf, np.ndarray) else leaf
    return tensors, structure.holding(settings)
