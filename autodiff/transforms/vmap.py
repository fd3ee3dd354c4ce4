"""`vmap`: one example's function, for a whole batch."""

import operator
from collections.abc import Callable
from typing import Any

from autodiff.containers.structure import flatten_any
from autodiff.containers.trees import flatten
from autodiff.transforms.calls import call_unchanged, wraps
from tape import ops
from tape.recorder.record import as_tensor
from tape.recorder.tensor import Tensor
from tape.transforms.mapping import map_flat

__all__ = ["vmap"]


def checked_chunk_size(chunk_size: int | None) -> int | None:
    if chunk_size is not None and operator.index(chunk_size) < 1:
        raise ValueError(f"chunk_size must be at least 1, or None, not {chunk_size}")
    return chunk_size


def _axis_per_leaf(axes: Any, tree: Any, count: int, name: str) -> list[int | None]:
    """Spread a prefix of a tree over its leaves."""
    if axes is None or type(axes) is int:
        return [axes] * count
    entries, structure = flatten_any(axes, is_leaf=lambda axis: axis is None)
    try:
        branches = structure.flatten_up_to(tree)
    except ValueError:
        raise ValueError(f"{name} is {axes}, which does not match the nesting {flatten_any(tree)[1]}") from None
    return [axis for axis, branch in zip(entries, branches, strict=True) for _ in flatten_any(branch)[0]]


def vmap(
    f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, chunk_size: int | None = None
) -> Callable[..., Any]:
    """A function that applies `f` to each slice of its arguments, by rewriting `f`'s ops for the whole batch.

    Args:
        in_axes: the axis to map over, None for none, or a tuple with such an entry (or a nest of them) for each
            positional argument. Keyword arguments are mapped over their first axis.
        out_axes: where that axis goes in the results, in the same form.
        chunk_size: how many examples to hold in memory at once. By default, all.
    """
    checked_chunk_size(chunk_size)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten_any((args, kwargs))
        axes = _axis_per_leaf(in_axes, args, len(flatten_any(args)[0]) if kwargs else len(leaves), "in_axes")
        axes += [0] * (len(leaves) - len(axes))
        places = [index for index, axis in enumerate(axes) if axis is not None]
        batches = [_batch_first(leaves[index], axes[index]) for index in places]  # type: ignore[arg-type]
        if len({x.shape[0] for x in batches}) != 1:
            sizes = ", ".join(
                f"{x.shape[0]} in {as_tensor(leaves[i]).type}" for x, i in zip(batches, places, strict=True)
            )
            raise ValueError(f"vmap needs one batch size, and got {sizes or 'nothing to map over'}")
        seen: list[Any] = []

        def example(*slices: Tensor) -> list[Tensor]:
            given = leaves.copy()
            for index, x in zip(places, slices, strict=True):
                given[index] = x
            args, kwargs = structure.unflatten(given)
            result = call_unchanged(f, args, kwargs)
            results, nesting = flatten(result, "the function's result")
            seen[:] = nesting, _axis_per_leaf(out_axes, result, len(results), "out_axes")
            return results

        results = map_flat(example, batches, chunk_size, "ad.vmap", lambda: [axis is not None for axis in seen[1]])
        return seen[0].unflatten(
            [ops.moveaxis(x, 0, axis) if axis else x for x, axis in zip(results, seen[1], strict=True)]
        )

    return wraps(f, "vmap", mapped)


def _batch_first(leaf: Any, axis: int) -> Tensor:
    x = leaf if isinstance(leaf, Tensor) else flatten(leaf, "an argument that vmap maps over")[0][0]
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"vmap cannot map over axis {axis} of a {x.type} argument. Give it None in in_axes.")
    return ops.moveaxis(x, axis, 0) if axis else x
