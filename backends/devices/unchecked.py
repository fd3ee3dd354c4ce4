"""Arrays on a device that depend on checks, such as those on labels, whose outcome the host has not yet read.

A program on a device returns a small report beside its results, and the host goes on without waiting for it. Each
result names the checks that it depends on, in this program and in earlier ones. Reading it looks at those.
"""

import itertools
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from tape.errors import Failure

MAX_UNREAD = 32  # reports behind one array. Past this the host waits for the oldest, which keeps a step's cost flat.

_serials = itertools.count()


class Report:
    """The outcome of one run's checks.

    Args:
        table: an array on the device with a row for each check, whose first column says whether it held.
        explain: from the index and the row of a check that failed to its error.
    """

    __slots__ = ("explain", "failed", "serial", "table")

    def __init__(self, table: Any, explain: Callable[[int, np.ndarray], Failure]) -> None:
        self.table, self.explain, self.serial = table, explain, next(_serials)
        self.failed: int | None = None  # once it has been read, a bit for each check

    def read(self) -> int:
        """Wait for the device, and give the checks that failed. If the program itself did, that is all of them."""
        if self.failed is None:
            try:
                self.table = self.table if type(self.table) is Failure else np.asarray(self.table)
            except Exception as error:
                self.table = Failure(error.with_traceback(None))
            if type(self.table) is Failure:
                self.failed = -1
            else:
                self.failed = int.from_bytes(np.packbits(self.table[:, 0] == 0, bitorder="little").tobytes(), "little")
        return self.failed

    def failure(self, checks: int) -> Failure | None:
        """That of the first of these checks that failed."""
        failed = self.read() & checks
        if not failed:
            return None
        index = (failed & -failed).bit_length() - 1
        return self.table if type(self.table) is Failure else self.explain(index, self.table[index])


Checks = dict[Report, int]  # a bit for each of a report's checks. It is shared between arrays, and never changed.
_serial = attrgetter("serial")


class Unchecked:
    """An array that holds meaningless values if one of `checks` has failed. Only Values on a device have such data."""

    __slots__ = ("array", "checks")

    def __init__(self, array: Any, checks: Checks) -> None:
        self.array, self.checks = array, checks

    def _checked(self) -> Any:
        data = verified(self)
        if type(data) is Failure:
            raise data.error
        return data

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._checked(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.__dlpack_device__()

    def block_until_ready(self) -> None:
        if not isinstance(array := self._checked(), np.ndarray | np.generic):
            array.block_until_ready()


def verified(data: Any) -> Any:
    """Data with its checks waited for: the array, or the Failure of the earliest check that failed."""
    if type(data) is not Unchecked:
        return data
    for report in sorted(data.checks, key=_serial):
        if (failure := report.failure(data.checks[report])) is not None:
            return failure
    return data.array


def subject_to(checks: Checks, data: Any) -> Any:
    return Unchecked(data, checks) if checks and type(data) is not Failure else data


def merged(parts: Iterable[Checks]) -> Checks:
    """All these checks, less those that are known to have held. One that is known to have failed stands for all.

    Which are known depends on counts alone, so the processes that share a group of devices stay in step.
    """
    unread: Checks = {}
    for checks in parts:
        for report, bits in checks.items():
            if report.failed is None:
                unread[report] = unread.get(report, 0) | bits
            elif report.failed & bits:
                return {report: bits}
    while len(unread) > MAX_UNREAD:
        oldest = min(unread, key=_serial)
        if oldest.read() & (bits := unread.pop(oldest)):
            return {oldest: bits}
    return unread
