"""A user's function and its arguments, as subjects."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from autodiff.containers.structure import flatten_any
from autodiff.containers.trees import flatten
from autodiff.interop.torch_functions import is_torch_tensor, to_array
from autodiff.testing.meter import MAX_OPS, CallMeter, Meter
from autodiff.testing.packing import Arrays
from autodiff.testing.spaces import Case
from autodiff.testing.subject import Subject
from gradients.flags import spread
from gradients.reverse.watched_tape import WatchingTape
from tape.recorder.log import Moment, thread
from tape.recorder.record import as_tensor, identity
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value
from tape.variable import Variable


class Nesting(NamedTuple):
    """How to rebuild the arguments: `leaves` has None where a case's next array goes."""

    structure: Any
    leaves: list[Any]

    def arguments(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return self.structure.unflatten(spread(arrays, [leaf is None for leaf in self.leaves], self.leaves))


def is_array(leaf: Any) -> bool:
    """Python integers and anything that is not numeric are passed on as they are."""
    return isinstance(leaf, Tensor | float | complex) or (hasattr(leaf, "__array__") and hasattr(leaf, "dtype"))


def without_torch(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Arrays in place of PyTorch's tensors, which may require gradients, as for `gradcheck`."""
    leaves, structure = flatten_any(args)
    return structure.unflatten([to_array(x) if is_torch_tensor(x) else x for x in leaves])


def name_of(f: Callable[..., Any], otherwise: str = "f") -> str:
    """What to call a function in a message, and in code."""
    name = getattr(f, "__name__", type(f).__name__)
    return name if name.isidentifier() else otherwise


def case_of(args: tuple[Any, ...]) -> Case:
    leaves, structure = flatten_any(args)
    arrays = [as_tensor(leaf).numpy() for leaf in leaves if is_array(leaf)]
    return Case(arrays, Nesting(structure, [None if is_array(leaf) else leaf for leaf in leaves]))


class Call:
    """`f` and its reference, with the trainable Variables that they close over as further inputs."""

    def __init__(self, f: Callable[..., Any], reference: Callable[..., Any] | None = None) -> None:
        self.f, self.reference = f, reference
        self.variables: list[Variable] = []
        self.initial: Arrays = []

    def discover(self, case: Case) -> None:
        """Run `f` once, to find its Variables. It raises what `f` raises."""
        start = Moment()
        with WatchingTape() as tape:
            self.subject(case).validate()
        self.variables = [v for v in tape.variables if isinstance(v, Variable) and start.found(v._identity())]
        self.initial = [v.numpy() for v in self.variables]

    @contextmanager
    def preserving(self, case: Case, call_limit: float | None = None) -> Iterator[None]:
        """Afterwards, undo what `f` assigns, such as running statistics or a generator's counter."""
        with suppress(Exception), Meter(MAX_OPS) as meter, CallMeter(call_limit or math.inf):
            self.subject(case).validate()
        with _restoring(list(meter.assigned.values())):
            yield

    def subject(self, case: Case) -> Subject:
        count, variables = len(case.arrays), self.variables

        def flat(f: Callable[..., Any], *tensors: Tensor) -> list[Tensor]:
            with _restoring([(x, x._value) for x in variables]):
                for variable, x in zip(variables, tensors[count:], strict=True):
                    variable._value = identity(x)._value
                    variable._claim()
                result = f(*case.context.arguments([identity(x) for x in tensors[:count]]))
                return [identity(y) for y in flatten(result, "the function's result")[0]]

        reference = None if self.reference is None else partial(flat, self.reference)
        return Subject(partial(flat, self.f), [*case.arrays, *self.initial], reference)

    def labels(self, case: Case) -> list[str]:
        """A name for each input of the subject."""
        names = [
            f"argument {index}{path}"
            for index, (leaves, structure) in enumerate(map(flatten_any, case.context.arguments(case.arrays)))
            for leaf, path in zip(leaves, structure.paths(), strict=True)
            if isinstance(leaf, np.ndarray)
        ]
        return names + [f"the Variable {v.name or v.type!r}" for v in self.variables]


@contextmanager
def _restoring(saved: Sequence[tuple[Tensor, Value]]) -> Iterator[None]:
    try:
        yield
    finally:
        thread.log.sync()
        for x, value in saved:
            x._value = value
