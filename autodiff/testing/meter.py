"""Counting a function's ops and calls, so that one that does not end at the checker's inputs is stopped."""

import math
import sys
from collections import Counter
from types import CodeType, FrameType
from typing import Any, Self

from tape.recorder.listeners import Span
from tape.recorder.listening import Listening
from tape.recorder.log import Moment
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value

MAX_OPS = 200_000  # for a run whose usual length is not known yet


class Runaway(RuntimeError):
    """A loop that ends at the user's inputs seems not to end at the checker's."""


class Meter(Listening):
    """Counts the ops in its `with` block, and raises Runaway once they pass the limit.

    It also notes each older tensor that is assigned to, with the Value that it had.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self.limit, self.count, self.start = limit, 0, Moment()
        self.assigned: dict[int, tuple[Tensor, Value]] = {}

    def rebinding(self, handle: Tensor) -> None:
        if self.start.found(handle._identity()):
            self.assigned.setdefault(id(handle), (handle, handle._value))

    def absorb(self, span: Span, values: list[Value], epoch: int) -> None:
        self.count += len(span.nodes)
        if self.count > self.limit:
            self.limit = math.inf
            raise Runaway(f"the function was still running after {self.count} ops")

    def follows(self, value: Value) -> bool:
        return False


class CallMeter:
    """Counts the calls of Python and C functions in its `with` block, and raises Runaway once they pass the limit.

    This measures code that records no ops, such as SciPy's solvers, with no clock. It counts nothing if
    there is no limit, or under a profiler.
    """

    def __init__(self, limit: float) -> None:
        self.limit, self.count = limit, 0
        self.late: Counter[CodeType] = Counter()  # the calls since the limit was passed

    def __enter__(self) -> Self:
        if sys.getprofile() is None and self.limit < math.inf:
            sys.setprofile(self._count)
        return self

    def __exit__(self, *exception: object) -> None:
        if sys.getprofile() == self._count:
            sys.setprofile(None)

    def _count(self, frame: FrameType, event: str, argument: Any) -> None:
        self.count += event.endswith("call")
        if self.count > self.limit and event == "call":
            # Raise in the loop itself. In a finalizer or a callback of the collector, the error would be ignored.
            self.late[frame.f_code] += 1
            if self.late[frame.f_code] > 200:
                raise Runaway(f"the function was still running after {self.count} calls")
