"""A call of a user's function, seen as a function from a flat list of Tensors to another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.boundary import boundary
from autodiff.trees import Structure, flatten, flatten_any, tree_map
from tape import crossings, ops
from tape.errors import GradientError
from tape.tensor import Tensor

Argnums = int | Sequence[int]
_LEAF = flatten_any(0)[1]


class FlatCall:
    """`f(*args, **kwargs)` as a function of the leaves of the arguments at `argnums`.

    Calling it notes how the result was nested, and sets the auxiliary result aside.
    """

    __slots__ = ("args", "aux", "f", "has_aux", "kwargs", "leaves", "positions", "result", "single", "structure")

    result: Structure

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: Argnums, has_aux: bool
    ) -> None:
        self.f, self.args, self.kwargs, self.has_aux = f, args, kwargs, has_aux
        self.single = not isinstance(argnums, tuple | list)
        self.positions: Sequence[int] = (argnums,) if self.single else argnums  # type: ignore[assignment]
        try:
            chosen = tuple(map(args.__getitem__, self.positions))
        except IndexError:
            raise TypeError(f"argnums is {argnums}, but the function got {len(args)} positional arguments") from None
        if not self.single and len({position % len(args) for position in self.positions}) < len(self.positions):
            raise ValueError(f"argnums names an argument twice: {argnums}")
        self.leaves, self.structure = flatten_any(chosen)
        for x in self.leaves:
            if not (isinstance(x, Tensor) and x._value.type.inexact):
                self.leaves = list(map(_differentiable, self.leaves))
                break
        self.aux: Any = None

    def __call__(self, *leaves: Tensor) -> list[Tensor]:
        given = self.structure.unflatten(leaves)
        if len(given) == len(self.args) == 1 and not self.kwargs:
            result = self.f(*given)
        else:
            args, others = list(self.args), [*self.args, self.kwargs]
            for position, argument in zip(self.positions, given):  # noqa: B905
                args[position], others[position % len(args)] = argument, None
            result = call_unchanged(self.f, args, self.kwargs, others)
        if self.has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(f"with has_aux=True the function must return a pair, not a {type(result).__name__}")
            result, self.aux = result
        if type(result) is Tensor:
            results, self.result = [result], _LEAF
        else:
            results, self.result = flatten(float(result) if type(result) is int else result, "the function's result")
        # A result that another thread computed must pass through this one's log, where tapes notice that.
        return list(map(ops.copy, results)) if crossings.several else results

    def like_arguments(self, leaves: Sequence[Any]) -> Any:
        """One entry per leaf, nested as the differentiated arguments are."""
        arguments = self.structure.unflatten(leaves)
        return arguments[0] if self.single else arguments

    def with_aux(self, result: Any) -> Any:
        return (result, self.aux) if self.has_aux else result


def _differentiable(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor) and leaf.type.weak and leaf.type.kind == "i":  # a Python int that jit passed on
        return ops.astype(leaf, float)
    (x,), _ = flatten(float(leaf) if type(leaf) is int else leaf, "the argument to differentiate")
    if not x.type.inexact:
        raise GradientError(
            f"cannot differentiate with respect to a {x.type} argument: integers and booleans have no gradient. "
            "Make it a float, or leave it out of argnums."
        )
    return x


def call_unchanged(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], others: Any = None) -> Any:
    """Call a function, and undo its in-place updates of the Tensors in `others`: by default, in all its arguments."""
    try:
        leaves = flatten_any((args, kwargs) if others is None else others)[0]
    except (TypeError, ValueError):  # a dict whose keys cannot be sorted
        leaves = []
    before = [(x, x._value) for x in leaves if type(x) is Tensor]
    try:
        result = f(*args, **kwargs)
        for x, value in before:
            if x._value is not value:
                updated = {id(x): Tensor(x._value) for x, value in before if x._value is not value}
                return tree_map(lambda x: updated.get(id(x), x), result)  # noqa: B023
        return result
    finally:
        for x, value in before:
            x._value = value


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
