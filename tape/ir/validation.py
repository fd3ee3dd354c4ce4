"""The vocabulary of a schema's `validate`, which checks an op that comes from a file.

The functions that users call make only valid ops, so type rules and kernels assume a good deal.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tape.ir.types import Type

NonNegative = Callable[[Any], bool]  # whether a size, which may be a formula of unknown ones, is at least zero
Validate = Callable[[Sequence[Type], dict[str, Any], NonNegative], None]


def need(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def need_alike(first: Sequence[Type], second: Sequence[Type], what: str) -> None:
    same = [(t.shape, t.dtype) for t in first] == [(t.shape, t.dtype) for t in second]
    need(same, f"{what} must be {list(second)}, not {list(first)}")


def need_integers(types: Sequence[Type]) -> None:
    need(all(t.kind in "iu" for t in types), "indices must be integers")
