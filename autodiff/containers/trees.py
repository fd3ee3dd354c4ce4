"""Nested containers of tensors. The packages below this one see only flat lists."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from autodiff.containers.structure import Structure, flatten_any
from tape import ops
from tape.errors import Failure
from tape.ir.symbolic_sizes import Size
from tape.ops.aliasing import like
from tape.ops.creation import placed
from tape.ops.implicit import NotConverged
from tape.recorder.log import thread
from tape.recorder.record import as_tensor
from tape.recorder.replay import unobserved
from tape.recorder.tensor import Tensor

__all__ = ["ravel", "stop_gradient", "tree_map"]


def flatten(tree: Any, what: str = "a value", like: Structure | None = None) -> tuple[list[Tensor], Structure]:
    """The leaves as Tensors, and how to nest them again. Dicts take the order of those in `like`, if they can."""
    leaves, structure = flatten_any(tree, like=like)
    try:
        return [x if isinstance(x, Tensor) else placed(as_tensor(x), None) for x in leaves], structure
    except TypeError:
        for path, leaf in zip(structure.paths(), leaves, strict=True):
            if not is_numeric(leaf):
                raise TypeError(
                    f"{what}{path} is a {type(leaf).__name__}. Expected tensors, arrays or numbers, or lists, tuples, "
                    "dicts and dataclasses of them."
                ) from None
        raise


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf is a number or an array, and not a setting such as a string or a function."""
    if isinstance(leaf, Tensor | int | float | complex | Size):
        return True
    return not isinstance(leaf, str | bytes | type) and np.asarray(leaf).dtype.kind not in "OSUMm"


def is_array(leaf: Any) -> bool:
    """Whether a numeric leaf can be updated in place, which a scalar cannot."""
    return not leaf._is_scalar() if isinstance(leaf, Tensor) else not np.isscalar(leaf) and type(leaf) is not Size


def is_setting(leaf: Any) -> bool:
    """Whether a leaf may sit beside Variables without being trained: it is anything but floats."""
    if isinstance(leaf, Tensor):
        return not leaf.type.inexact
    return not is_numeric(leaf) or isinstance(leaf, int) or np.asarray(leaf).dtype.kind in "biu"


def flatten_like(tree: Any, structure: Structure, like: Sequence[Tensor], what: str) -> list[Tensor]:
    """The leaves of cotangents or tangents, each checked against and cast to its counterpart in `like`."""
    try:
        leaves = structure.flatten_up_to(tree, loosely=True)
    except ValueError:
        raise ValueError(f"{what} must be nested as {structure}, not as {flatten_any(tree)[1]}") from None
    results = []
    for index, (leaf, x) in enumerate(zip(leaves, like, strict=True)):
        if leaf is None or not x.type.inexact:
            results.append(ops.zeros_like(x))
            continue
        leaf = as_tensor(leaf)
        if leaf.shape != x.shape or (leaf.type.kind == "c" and x.type.kind != "c"):
            raise ValueError(f"entry {index} of {what} is {leaf.type}, but it belongs to a {x.type} tensor")
        results.append(ops.move(ops.cast(leaf, x.dtype), x.device))
    return results


def nest(leaves: Sequence[Any], *structures: Structure) -> Any:
    """Leaves nested as the first structure, each of whose leaves is nested as the next, and so on."""
    return functools.reduce(Structure.compose, structures).unflatten(leaves)


def settled(derivatives: Sequence[Tensor]) -> Sequence[Tensor]:
    """Flush at the outermost derivative, so that each step of a training loop is one program.

    A solve that has failed to converge raises now. Other errors wait for the read, and spoil nothing else.
    """
    if unobserved():
        thread.log.flush()
        for x in derivatives:
            if type(x._value.data) is Failure and isinstance(x._value.data.error, NotConverged):
                raise x._value.data.error
    return derivatives


def tree_map(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Apply a function to the matching leaves of nested containers. Dicts pair by key, in the first one's order.

    A string among numbers is a setting, and passes through.
    """
    leaves, structure = flatten_any(tree)
    columns = zip(leaves, *[structure.flatten_up_to(other) for other in rest], strict=True)
    settings = () if all(isinstance(leaf, str) for leaf in leaves) else str
    return structure.unflatten([items[0] if isinstance(items[0], settings) else function(*items) for items in columns])


def stop_gradient(tree: Any) -> Any:
    """The same values, nested in the same way, which no tape follows."""
    return tree_map(_stopped, tree)


def _stopped(x: Any) -> Any:
    return like(x, ops.stop_gradient(x)) if isinstance(x, Tensor) else ops.stop_gradient(x) if is_numeric(x) else x


def ravel(tree: Any) -> tuple[Tensor, Callable[[Any], Any]]:
    """All numeric leaves as one vector, and a function that turns such a vector back. Both are differentiable.

    A dict's entries come in the order of its sorted keys, so equal dicts give equal vectors.
    """
    given, structure = flatten_any(tree)
    structure = structure.holding({index: leaf for index, leaf in enumerate(given) if not is_numeric(leaf)})
    given, order = list(filter(is_numeric, given)), structure.sorted_order()
    leaves, places = [ops.asarray(given[index]) for index in order], sorted(range(len(order)), key=order.__getitem__)
    types = [x.type for x in leaves]
    ends = list(accumulate(type_.size for type_ in types))
    flat = ops.concat(leaves, axis=None) if leaves else ops.zeros(0)
    size = flat.size

    def unravel(vector: Any) -> Any:
        vector = as_tensor(vector)
        if vector.shape != (size,):
            raise ValueError(f"unravel needs a vector of {size} elements, and got {vector.type}")
        parts = [ops.slice_along(vector, 0, end - t.size, t.size) for t, end in zip(types, ends, strict=True)]
        return structure.unflatten([ops.cast(ops.reshaped(parts[i], types[i].shape), types[i].dtype) for i in places])

    return flat, unravel
