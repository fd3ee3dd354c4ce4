"""The guards of one recording: made while the function runs, and checked before each later use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

import numpy as np

from autodiff.guards import observer
from autodiff.guards.search import Scope, Search
from autodiff.guards.snapshot import MISSING, Binding, Check, Contents, Part, Snapshot, holds


def is_observed() -> bool:
    """Whether this thread is running a function to make guards for it."""
    return bool(observer.active.observers)


class Guards:
    """All the Python state that can be reached from some objects, given by name, and from the code that they run.

    Run the function in `observing`, unless the scope assumes calls, and then call `close`.

    Attributes:
        obstacle: why the guards may hold and the function still behave otherwise, as the end of a sentence about it.
        numbers: the numbers in the state.
        is_blind: it could not see which functions ran, and so guards next to nothing.
        size: roughly how many bytes the state takes.
    """

    def __init__(self, roots: Mapping[str, Any], scope: Scope = Scope()) -> None:  # noqa: B008
        self._roots: list[tuple[str, Any]] = []
        self._search = Search(scope)
        self._snapshot = Snapshot([])
        self._code: list[tuple[CodeType, dict[str, Any]]] = []
        self.obstacle: str | None = None
        self.numbers: list[Any] = []
        self.size, self.is_blind = 0, False
        for name, root in roots.items():
            self.reach(root, name)

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Add the state that each function called in the block uses, before it can change that."""
        with observer.observing(self):
            worked = observer.is_working()
            try:
                yield
            finally:
                self.is_blind = not (worked and observer.is_working())
                if self.is_blind:
                    self._search.refuse("ran under a debugger or profiler that hid which functions it called")

    def called(self, frame: FrameType) -> None:
        """Other calls than these are trusted code's own business, such as our use of NumPy."""
        search, code = self._search, frame.f_code
        if id(code) not in search.running:
            if id(code) in search.waiting or (frame.f_back is not None and id(frame.f_back.f_code) in search.running):
                search.runs(code, frame.f_globals)

    def reach(self, item: Any, name: str) -> None:
        """Add another object to start from."""
        self._roots.append((name, item))
        self._search.reach(item, name)

    def reaches(self, item: Any) -> bool:
        return id(item) in self._search.seen

    def arrays(self) -> list[np.ndarray]:
        """The NumPy arrays in the state. Ask before `close`."""
        return self._search.arrays

    def is_new_state(self, item: Any) -> bool:
        """Whether an object has state that the search has not found so far. It is added."""
        search = self._search
        before = len(search.parts), search.obstacle
        search.reach(item, "its result")
        return (len(search.parts), search.obstacle) != before

    def has_data(self, besides: Any) -> bool:
        """Whether the state holds anything but code, apart from what the variables of one function hold directly."""
        return bool(self._search.data - {besides})

    def close(self) -> None:
        """End the search, and let go of what only it needed."""
        search = self._search
        if not all(log.holds() for log in search.logs.values()):
            self._guard_logs_that_can_be_read()
        self._snapshot, self._code = Snapshot(search.parts), list(search.running.values())
        self.obstacle, self.numbers, self.size = search.obstacle, search.numbers, search.size
        del self._search

    def _guard_logs_that_can_be_read(self) -> None:
        """A function that did not run this time may read a log on a later call."""
        search = self._search
        wider = Search(Scope(items=30_000, nbytes=0, assumes_calls=True))
        for name, root in self._roots:
            wider.reach(root, name)
        for code, namespace in list(search.running.values()):
            wider.runs(code, namespace)
        search.parts += [log for key, log in search.logs.items() if wider.exhausted or key not in wider.logs]

    def hold(self) -> bool:
        """Whether everything is as it was."""
        if self._snapshot.is_identical():
            return True
        if self._snapshot.first_change() is not None:
            return False
        self._snapshot = self._snapshot.renewed()
        return True

    def first_change(self) -> str | None:
        """The name of something that is not as it was."""
        return None if self._snapshot.is_identical() else self._snapshot.first_change()

    def seconds(self) -> float:
        """An estimate of the time that `hold` takes."""
        return self._snapshot.seconds()

    def largest(self) -> str:
        """The name of the part that takes longest to compare."""
        return max(self._snapshot.parts, key=lambda part: Snapshot([part]).seconds()).name

    def share(self, with_roots: bool = False) -> None:
        """Tell the guards being made around this call what the function would have run, had it not been recorded."""
        for outer in observer.active.observers:
            for name, root in self._roots if with_roots else ():
                outer.reach(root, name)
            for code, namespace in self._code:
                outer._search.runs(code, namespace)

    def forget_changed(self) -> None:
        """Accept what a run of the function has itself changed, and stop guarding its counters and containers."""
        if not self._snapshot.is_identical():
            self._snapshot = Snapshot([kept for part in self._snapshot.parts for kept in _still_guarded(part)])


def _still_guarded(part: Part) -> list[Part]:
    if holds(part):
        return [part if isinstance(part, Check) else part.now()]
    if isinstance(part, Binding):
        now = part.now()
        return [] if type(now.value) is type(part.value) else [now]  # the second is an attribute made on first use
    if isinstance(part, Contents) and len(part.views) == 2:  # a mapping, whose other entries still count
        keys, values = part.items[: len(part.items) // 2], part.items[len(part.items) // 2 :]
        get = partial(dict.get, part.container) if isinstance(part.container, dict) else part.container.get
        entries = [Binding(part.name, partial(get, key, MISSING), old) for key, old in zip(keys, values, strict=True)]
        return [kept for entry in entries for kept in _still_guarded(entry)]
    return []
