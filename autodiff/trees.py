"""Nested containers of tensors. The packages below this one see only flat lists."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from jax import tree_util

from tape import ops
from tape.calling import unobserved
from tape.errors import Failure
from tape.log import thread
from tape.ops.implicit import NotConverged
from tape.recorder import as_tensor
from tape.tensor import Tensor

__all__ = ["ravel", "stop_gradient", "tree_map"]

Structure = Any  # a `jax.tree_util.PyTreeDef`

flatten_any = tree_util.default_registry.flatten


def flatten(tree: Any, what: str = "a value") -> tuple[list[Tensor], Structure]:
    """The leaves as Tensors, and how to nest them again."""
    leaves, structure = flatten_any(tree)
    try:
        return [x if isinstance(x, Tensor) else ops.asarray(x) for x in leaves], structure
    except TypeError:
        path, leaf = next((path, x) for path, x in tree_util.tree_leaves_with_path(tree) if not _is_numeric(x))
        raise TypeError(
            f"{what}{tree_util.keystr(path)} is a {type(leaf).__name__}. Expected tensors, arrays or numbers, "
            "or lists, tuples and dicts of them."
        ) from None


def _is_numeric(leaf: Any) -> bool:
    try:
        as_tensor(leaf)
    except TypeError:
        return False
    return True


def flatten_like(tree: Any, structure: Structure, like: Sequence[Tensor], what: str) -> list[Tensor]:
    """The leaves of cotangents or tangents, each checked against and cast to its counterpart in `like`."""
    try:
        leaves = structure.flatten_up_to(tree)
    except (ValueError, TypeError):
        other, found = flatten_any(tree)
        if len(other) != len(like) or not isinstance(tree, list | tuple) or found.num_nodes != structure.num_nodes:
            raise ValueError(f"{what} must be nested as {structure}, not as {found}") from None
        leaves = other  # a list in place of a tuple, or the other way round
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
    return functools.reduce(lambda outer, inner: outer.compose(inner), structures).unflatten(leaves)


def settled(derivatives: Sequence[Tensor]) -> Sequence[Tensor]:
    """Cut at the outermost derivative, so that each step of a training loop is one program.

    A solve that has failed to converge raises now. Other errors wait for the read, and spoil nothing else.
    """
    if unobserved():
        thread.log.cut()
        for x in derivatives:
            if type(x._value.data) is Failure and isinstance(x._value.data.error, NotConverged):
                raise x._value.data.error
    return derivatives


def tree_map(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Apply a function to the matching leaves of one or more nested containers."""
    return tree_util.tree_map(function, tree, *rest)


def stop_gradient(tree: Any) -> Any:
    """The same values, nested in the same way, which no tape follows."""
    return tree_map(ops.stop_gradient, tree)


def ravel(tree: Any) -> tuple[Tensor, Callable[[Any], Any]]:
    """All leaves as one vector, and a function that turns such a vector back. Both are differentiable."""
    leaves, structure = flatten(tree)
    types = [x.type for x in leaves]
    ends = list(accumulate(type_.size for type_ in types))
    flat = ops.concat(leaves, axis=None) if leaves else ops.zeros(0)
    size = flat.size

    def unravel(vector: Any) -> Any:
        vector = as_tensor(vector)
        if vector.shape != (size,):
            raise ValueError(f"unravel needs a vector of {size} elements, and got {vector.type}")
        parts = [ops.slice_along(vector, 0, end - t.size, t.size) for t, end in zip(types, ends, strict=True)]
        return structure.unflatten(
            ops.cast(ops.reshaped(x, t.shape), t.dtype) for x, t in zip(parts, types, strict=True)
        )

    return flat, unravel
