"""Flags that pick some of a function's inputs or results. `itertools.compress` applies them, and this undoes it."""

from collections.abc import Iterable, Sequence
from typing import Any


def spread(items: Iterable[Any], flags: Sequence[bool], others: Sequence[Any] | None = None) -> list[Any]:
    """The items in the flagged places. The other places have None, or what `others` has there."""
    rest = iter(items)
    return [next(rest) if flag else other for flag, other in zip(flags, others or [None] * len(flags), strict=True)]
