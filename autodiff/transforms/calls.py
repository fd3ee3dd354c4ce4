"""A call of a user's function, seen as a function from a flat list of Tensors to another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.boundary import boundary
from autodiff.containers.structure import LEAF, Structure, flatten_any
from autodiff.containers.trees import flatten, is_array, is_numeric
from autodiff.transforms.whole_numbers import WholeNumber
from tape import ops
from tape.errors import GradientError
from tape.ops.aliasing import as_array, isolated
from tape.ops.other_types import refuse_own_meaning
from tape.recorder import threads
from tape.recorder.tensor import Tensor

Argnums = int | Sequence[int]
_ONLY_TENSORS = {Tensor}


class FlatCall:
    """`f(*args, **kwargs)` as a function of the numeric leaves of the arguments at `argnums`.

    Calling it notes how the result was nested, and sets the auxiliary result aside.

    Attributes:
        structure: how the leaves are nested: as the one argument, or as a tuple of them if `argnums` is a sequence.
            Leaves that are not numbers, such as strings, are part of it.
        special: by index, the arguments for which `f` does not get the leaf as it is. An array with no axes must stay
            one, a Python int must work as an index, and an integer array is passed on, while zeros stand in for it.
    """

    __slots__ = (
        "args", "aux", "f", "has_aux", "kwargs", "leaves", "positions", "result", "single", "special", "structure",
    )  # fmt: skip

    result: Structure

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: Argnums, has_aux: bool
    ) -> None:
        self.f, self.args, self.kwargs, self.has_aux = f, args, kwargs, has_aux
        self.single = not isinstance(argnums, tuple | list)
        self.positions: Sequence[int] = (argnums,) if self.single else argnums  # type: ignore[assignment]
        try:
            chosen = args[argnums] if self.single else tuple(map(args.__getitem__, self.positions))  # type: ignore[index]
        except IndexError:
            raise TypeError(f"argnums is {argnums}, but the function got {len(args)} positional arguments") from None
        if not self.single and len({position % len(args) for position in self.positions}) < len(self.positions):
            raise ValueError(f"argnums names an argument twice: {argnums}")
        self.leaves, self.structure = flatten_any(chosen)
        self.special: dict[int, Any] = {}
        self.aux: Any = None
        for x in self.leaves:
            if not (isinstance(x, Tensor) and x._value.type.inexact and x._value.type.ndim):
                if all([type(x) is Tensor and x._value.type.inexact for x in self.leaves]):  # noqa: C419
                    self.special = {i: x for i, x in enumerate(self.leaves) if x._storage and not x._value.type.ndim}
                else:
                    self._sort_leaves()
                break

    def _sort_leaves(self) -> None:
        given, arguments = self.leaves, [self.structure] if self.single else self.structure.children
        tensors = [_differentiable(leaf) for leaf in given]
        start = 0
        for argument in arguments:
            end = start + argument.num_leaves
            if end > start and not any(x is not None and x.type.inexact for x in tensors[start:end]):
                raise _no_gradient(given[start], argument.paths()[0])
            start = end
        if settings := {index: leaf for index, leaf in enumerate(given) if tensors[index] is None}:
            self.structure = self.structure.holding(settings)
        self.leaves = []
        for leaf, x in zip(given, tensors, strict=True):
            if x is not None:
                if _is_whole(leaf) or not x.type.inexact or (not x.ndim and is_array(leaf)):
                    self.special[len(self.leaves)] = leaf
                self.leaves.append(x if x.type.inexact else ops.zeros_like(x, float))

    def __call__(self, *leaves: Tensor) -> list[Tensor]:
        if self.special:
            leaves = tuple([_passed(x, self.special[i]) if i in self.special else x for i, x in enumerate(leaves)])
        given = self.structure.unflatten(leaves)
        if self.single and len(self.args) == 1 and not self.kwargs:
            result = self.f(given)
        else:
            args, others = list(self.args), [*self.args, *self.kwargs.values()]
            if self.single:
                args[self.positions[0]] = given
                del others[self.positions[0] % len(args)]
            else:
                for position, argument in zip(self.positions, given):  # noqa: B905
                    args[position], others[position % len(args)] = argument, None
            result = call_unchanged(self.f, args, self.kwargs, others)
        if self.has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(f"with has_aux=True the function must return a pair, not a {type(result).__name__}")
            result, self.aux = result
        if type(result) is Tensor:
            results, self.result = [result], LEAF
        else:
            results, self.result = flatten(float(result) if type(result) is int else result, "the function's result")
        # A result that another thread computed must pass through this one's log, where tapes notice that.
        return list(map(ops.copy, results)) if threads.several else results

    def like_arguments(self, gradients: Sequence[Tensor]) -> Any:
        """One gradient per leaf, nested as the differentiated arguments are."""
        if self.special:
            gradients = list(gradients)
            for index, leaf in self.special.items():
                if is_array(leaf):
                    is_float = np.dtype(leaf.dtype).kind not in "biu"
                    gradients[index] = as_array(gradients[index] if is_float else ops.zeros_like(leaf))
        return self.structure.unflatten(gradients)

    def with_aux(self, result: Any) -> Any:
        return (result, self.aux) if self.has_aux else result


def _is_whole(leaf: Any) -> bool:
    """Whether it is a Python int, or stands for one, as under `jit`."""
    return type(leaf) in (int, WholeNumber) or (isinstance(leaf, Tensor) and leaf.type.weak and leaf.type.kind == "i")


def _differentiable(leaf: Any) -> Tensor | None:
    """A leaf as a Tensor, or None for a setting, which has no gradient of any kind."""
    if type(leaf) is bool or not is_numeric(leaf):
        return None
    if _is_whole(leaf):
        return ops.astype(leaf, float, copy=False) if isinstance(leaf, Tensor) else ops.asarray(float(leaf))
    refuse_own_meaning(leaf)
    return ops.asarray(leaf)


def _passed(x: Tensor, leaf: Any) -> Any:
    if _is_whole(leaf):
        return WholeNumber(x, leaf._as_index() if isinstance(leaf, Tensor) else leaf)
    return leaf if np.dtype(leaf.dtype).kind in "biu" else as_array(x)


def _no_gradient(leaf: Any, path: str) -> Exception:
    if not is_numeric(leaf):
        return TypeError(
            f"the argument to differentiate{path} is a {type(leaf).__name__}. Expected tensors, arrays or numbers, "
            "or lists, tuples, dicts and dataclasses of them."
        )
    return GradientError(
        f"cannot differentiate with respect to a {ops.asarray(leaf).type} argument: integers and booleans have no "
        "gradient. Make it a float, or leave it out of argnums."
    )


def call_unchanged(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], others: Any = None) -> Any:
    """Call a function, and undo its in-place updates of the Tensors in `others`: by default, in all its arguments."""
    if others is not None and _ONLY_TENSORS.issuperset(map(type, others)):
        tensors = others
    else:
        try:
            leaves = flatten_any((args, kwargs) if others is None else others)[0]
        except ValueError:  # a container that holds itself
            leaves = []
        tensors = [x for x in leaves if isinstance(x, Tensor) and not x._is_state]
    if not tensors:
        return f(*args, **kwargs)
    with isolated(tensors) as updated:
        result = f(*args, **kwargs)
    if not updated:
        return result
    leaves, structure = flatten_any(result)
    return structure.unflatten([updated.get(id(x), x) for x in leaves])


def wraps(
    f: Callable[..., Any], transform: str, wrapper: Callable[..., Any], argnums: Argnums = 0
) -> Callable[..., Any]:
    """Give a transformed function `f`'s signature, and a name that says what it is."""
    if not callable(f):
        raise TypeError(f"ad.{transform} takes a function, not a {type(f).__name__}. Write ad.{transform}(f)(x).")
    if not all(isinstance(n, int | np.integer) for n in (argnums if isinstance(argnums, tuple | list) else [argnums])):
        raise TypeError(f"argnums must be positions of arguments. To apply it to x, write ad.{transform}(f)(x).")
    functools.update_wrapper(wrapper, f, assigned=("__module__", "__doc__"), updated=())
    wrapper.__name__ = wrapper.__qualname__ = f"{transform}({getattr(f, '__name__', type(f).__name__)})"
    return boundary(wrapper)
