"""`associative_scan`: every prefix of a sequence, in a number of steps that grows with the logarithm of its length."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from autodiff.containers.trees import flatten
from tape import ops
from tape.errors import TraceError
from tape.recorder.tensor import Tensor

__all__ = ["associative_scan"]


def associative_scan(combine: Callable[[Any, Any], Any], xs: Any, axis: int = 0, reverse: bool = False) -> Any:
    """`[a, combine(a, b), combine(combine(a, b), c), ...]` along an axis of the arrays in `xs`, nested as they are.

    `combine` must be associative, and is given many pairs at once along that axis. With `reverse`, the sequence
    is taken from its end, so the result is `[..., combine(combine(z, y), x), combine(z, y), z]`.
    """
    leaves, structure = flatten(xs, "xs")
    axes = [normalize_axis_index(axis, x.ndim) for x in leaves]
    lengths = {x.shape[a] for x, a in zip(leaves, axes, strict=True)}
    if len(lengths) != 1:
        shapes = ", ".join(str(x.type) for x in leaves) or "none"
        raise ValueError(f"associative_scan needs one length along axis {axis}, but the arrays in xs are {shapes}")
    if type(length := lengths.pop()) is not int:
        raise TraceError("associative_scan needs the length of its axis. Give it in the TensorSpec, or use ad.scan.")

    def every(parts: Sequence[Tensor], start: int, count: int, step: int = 1) -> list[Tensor]:
        return [ops.slice_along(x, a, start, count, step) for x, a in zip(parts, axes, strict=True)]

    def combined(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        results, nesting = flatten(combine(*map(structure.unflatten, (earlier, later))), "combine's result", structure)
        if [x.shape for x in results] != [x.shape for x in later]:
            shown = [s.unflatten([x.type for x in part]) for s, part in ((structure, later), (nesting, results))]
            raise TypeError(f"combine must return what it takes, which is {shown[0]}, and it returned {shown[1]}")
        return results

    def prefixes(parts: list[Tensor], length: int) -> list[Tensor]:
        """Those that end at odd places are the prefixes of the pairs, and each of the others is one step further."""
        if length < 2:
            return parts
        half, rest = length // 2, (length - 1) // 2
        odd = prefixes(combined(every(parts, 0, half, 2), every(parts, 1, half, 2)), half)
        columns = [every(parts, 0, 1)]
        if rest:
            leading = every(odd, 0, rest) if rest < half else odd
            even = combined(list(map(ops.copy, leading)), every(parts, 2, rest, 2))
            columns.append(list(map(_interleaved, leading, even, axes)))
        if rest < half:
            columns.append(every(odd, rest, 1))
        return [ops.concat(pieces, a) for a, *pieces in zip(axes, *columns, strict=True)]

    if not reverse:
        return structure.unflatten(map(ops.copy, prefixes(leaves, length)))
    return structure.unflatten(map(ops.flip, prefixes(list(map(ops.flip, leaves, axes)), length), axes))


def _interleaved(first: Tensor, second: Tensor, axis: int) -> Tensor:
    shape = first.shape
    return ops.reshaped(ops.stack([first, second], axis + 1), (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :]))
