"""The leaves of nested containers, as users take them out and put them back."""

from collections.abc import Callable, Iterable
from typing import Any

from autodiff.containers.structure import Structure, flatten_any

__all__ = ["tree_flatten", "tree_leaves", "tree_unflatten"]


def tree_flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves of nested containers in order, and the structure from which `tree_unflatten` nests them again.

    Dicts keep their own order, and None has no leaves. A container for which `is_leaf` is true counts as one leaf.
    """
    return flatten_any(tree, is_leaf)


def tree_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """The leaves of nested containers, as `tree_flatten` gives them."""
    return flatten_any(tree, is_leaf)[0]


def tree_unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The containers that `tree_flatten` took apart, around these leaves."""
    if not isinstance(structure, Structure):
        raise TypeError(
            f"tree_unflatten takes the structure from ad.tree_flatten first, not a {type(structure).__name__}"
        )
    leaves = list(leaves)
    if len(leaves) != structure.num_leaves:
        raise ValueError(f"{structure} has {structure.num_leaves} leaves, and {len(leaves)} were given")
    return structure.unflatten(leaves)
