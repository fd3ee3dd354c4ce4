"""Storage: how a tensor and its views see each other's writes, although Values are immutable.

Taking a view records its op as usual, and notes how the view was taken. Nothing more happens until something is
written. A write records an update of the base tensor, and marks the other live views stale. A stale view records its
op again when it is next used, for the tapes that were recording at the write, so the delay cannot be observed.

Views do not keep their base alive, or it would have to be computed and stored beside them. If the base has gone by
the time of a write, it is put together again from the views that remain.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import ref

import numpy as np

from tape.errors import GradientError
from tape.ir.schema import registry_changed
from tape.ir.types import Shape, Type
from tape.ops import keys
from tape.ops.creation import filled, iota
from tape.ops.shapes import reshaped
from tape.ops.view_steps import Reshape, Step, Window, followed_by, indexed, row_major_strides
from tape.recorder import layout
from tape.recorder.listeners import Listener
from tape.recorder.log import Log, recording_in, thread
from tape.recorder.record import identity
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value

MAX_DEPTH = 32  # of views of views, after which the chain of links is shortened

_new = object.__new__
_get_value, _set_value = Tensor._value.__get__, Tensor._value.__set__  # type: ignore[attr-defined, misc]


class Place(NamedTuple):
    """Where a view lies in its storage."""

    storage: Storage
    steps: tuple[Step, ...]
    type: Type
    strides: tuple[Any, ...]

    def is_permuted(self) -> bool:
        """Whether NumPy might lay out a result that is computed from the view in an order other than row-major."""
        return not self.storage.row_major or any(isinstance(step, Window) and step.permutes() for step in self.steps)


class Link:
    """How a view was taken from its parent: by the step `make(parent's shape, argument)`, which is made lazily."""

    __slots__ = ("argument", "depth", "make", "parent", "place", "type")

    parent: Link | None  # None if that is the base
    make: Callable[[Shape, Any], Step]
    argument: Any
    type: Type
    depth: int
    place: Place | None


_FORGOTTEN = Link()  # stands for the parent of a link that no longer needs one


class Storage:
    """What a base tensor and its views share. It holds none of them strongly."""

    row_major = True  # if not, NumPy may have laid the base out in another order
    log: Log | None = None  # where the last write was recorded,
    listeners: tuple[Listener, ...] = ()  # and who saw it
    stale: dict[int, ref[Tensor]] = {}  # noqa: RUF012  # by id. This one is shared, and stays empty.
    watched: Any = ()  # weak references to each view that is a source of a tape, and to that tape
    possible_aliases: Sequence[Storage] = ()  # storages that are this one or not, depending on the layout
    lent = 0  # how many of its tensors are arguments of a transform that is running
    traced = False  # a recorded graph relies on the link between the base and a view

    def __init__(self, base: Tensor) -> None:
        value = base._value
        self.base: Callable[[], Tensor | None] = ref(base)
        self.type, self.id = value.type, base._origin or value.epoch + value.position
        self.views: list[ref[Tensor]] = []  # those that are up to date
        base._storage, base._link = self, None
        if (thread.log.layouts or layout.permuted) and layout.may_be_permuted(value, thread.log):
            self.row_major = False

    # Finding the views

    def live_views(self) -> list[Tensor]:
        """The views that are up to date. Reshapes that turn out to be copies move to storages of their own."""
        live = {}
        for reference in self.views:
            view = reference()
            if view is not None and view._storage is self and type(view) is Tensor:
                storage = self.place_of(view._link).storage
                if storage is self:
                    live[id(view)] = view
                else:
                    view._storage = storage
                    storage.views.append(reference)
        self.views = list(map(ref, live.values()))
        return list(live.values())

    def place_of(self, link: Link | None) -> Place:
        if link is None:
            return Place(self, (), self.type, row_major_strides(self.type.shape))
        if link.place is None:
            parent = self.place_of(link.parent)
            link.place = parent.storage._child(parent, link.make(parent.type.shape, link.argument), link.type)
            link.depth = 0
            if link.parent is not None:
                link.parent.parent = _FORGOTTEN
        return link.place

    def _child(self, parent: Place, step: Step, type_: Type) -> Place:
        strides = step.strides(parent.strides) if type_.size != 0 else None
        unknown = not self.row_major and isinstance(step, Reshape) and step.depends_on_layout()
        if strides is not None and not unknown:
            return Place(self, followed_by(parent.steps, step), type_, strides)
        copy = _new(Storage)
        copy.base, copy.type, copy.id, copy.views = _gone, type_, self.id, []
        if unknown and type_.size != 0:
            group = self.possible_aliases = [s for s in self.possible_aliases or [self] if s is self or s._is_used()]
            group.append(copy)
            for storage in group:
                storage.possible_aliases = group
        return copy.place_of(None)

    def _is_used(self) -> bool:
        return self.base() is not None or self.has_views()

    def has_views(self) -> bool:
        for reference in reversed(self.views):
            if reference() is not None:
                return True
        self.views = []
        return bool(self.stale)

    def forget_dead_views(self) -> None:
        alive = list({id(reference): reference for reference in self.views if reference() is not None}.values())
        if 2 * len(alive) < len(self.views):
            self.views = alive

    # Writing

    def settle(self) -> list[Tensor]:
        """The views that a write will make stale. It raises if NumPy's might be others."""
        if self.lent:
            raise ValueError(
                "this write would change an argument of the running transform, which got a copy and would not see it. "
                "Write to the argument itself, or pass x.copy()."
            )
        for storage in self.possible_aliases:
            storage.live_views()
        views = self.live_views()
        first_id = thread.log.first_id if thread.log.tracing else 0
        if any(other.base() is not None or other.id < first_id for other in self.rivals()):
            raise _unknown_layout()
        return views

    def rivals(self) -> list[Storage]:
        return [other for other in self.possible_aliases if other is not self and other._is_used()]

    def rebuilt_base(self) -> Tensor:
        views = self.live_views()
        log, newest = thread.log, None
        while log.parent is not None and self.id < log.first_id:  # the traces that began since do not own it
            log, newest = log.parent, log.first_id
        with recording_in(log, log.listeners):
            base = filled(0, self.type)
            for view in views:
                if newest is None or view._identity() < newest:
                    base = stored(base, view._link.place.steps, view)
        base._origin, base._storage, base._link, self.base = self.id, self, None, ref(base)
        for view in views:
            view._base = base
        return base

    def watch(self, view: Tensor, tape: ref[Listener]) -> None:
        storage = self.place_of(view._link).storage  # another, if it is a reshape that copies
        if not len(storage.watched) & (len(storage.watched) - 1):
            storage.watched = [(ref(view), ref(tape)) for view, tape in storage._watched_views()]
        storage.watched.append((ref(view), tape))

    def _watched_views(self) -> list[tuple[Tensor, Listener]]:
        pairs: list[Any] = [(view(), tape()) for view, tape in self.watched]
        return [(view, tape) for view, tape in pairs if view is not None and tape is not None and tape.recording]

    def join_watched(self, base: Tensor) -> None:
        """A watched view is about to be read from the base, so the base must depend on the Value that was watched."""
        self.live_views()
        watched = [pair for pair in self._watched_views() if pair[0]._storage is self]
        places = [view._link.place for view, _ in watched]
        if any(tape.follows(base._value) and tape.is_source(view._value) for view, tape in watched) or overlap(places):
            raise _shared_sources()
        joined = base
        for (view, _), place in zip(watched, places, strict=True):
            joined = stored(joined, place.steps, view)
        self.watched = ()
        if watched:
            base._rebind(joined)

    def base_changing(self, base: Tensor) -> None:
        """Told by the base, just before it gets the Value of a write."""
        if self.watched and self._watched_views():
            raise _shared_sources()
        views = self.settle() if self.views or self.possible_aliases or self.lent else ()
        for other in self.rivals() if self.possible_aliases else ():
            for view in other.live_views():
                view._origin, view.__class__ = view._identity(), AmbiguousView
            other.views = []
        if views or self.stale:
            log, stale = thread.log, self.stale or {}
            self.stale, self.log, self.listeners = stale, log, log.listeners
            if log.listeners:
                log.written[id(self)] = ref(self, functools.partial(log.written.pop, id(self)))
            for view in views:
                stale[id(view)] = ref(view, functools.partial(stale.pop, id(view)))
                view._origin, view._base, view.__class__ = view._identity(), base, StaleView
                _set_value(view, None)  # so that the old Value need not be computed
            self.views = []

    def refresh(self) -> None:
        """Bring every stale view up to date, as when a tape that saw the write is closing."""
        for reference in list(self.stale.values()):
            if type(view := reference()) is StaleView:
                view._refresh()
        self.log, self.listeners = None, ()

    def detach(self) -> None:
        """Told by the base when it gets new contents, which its views are not to see."""
        self.refresh()
        self.base = _gone
        if self.traced:
            registry_changed()

    def snapshot(self, first_id: int) -> Callable[[], None]:
        """A function that undoes what the writes of a trace, which began at this id, do to the older views."""
        self.refresh()
        base = self.base
        states = [(view, view._value, view._origin) for view in self.live_views() if view._identity() < first_id]
        self.traced |= bool(states)

        def restore() -> None:
            for view, value, origin in states:
                view.__class__, view._origin = Tensor, origin
                view._value = value
            self.base, self.views, self.stale = base, [ref(view) for view, _, _ in states], {}

        return restore


def _gone() -> None:
    return None


def _unknown_layout() -> ValueError:
    return ValueError(
        "cannot tell whether two tensors share a write. One was computed from a transpose or a gather and the other is "
        "its reshape, which in NumPy is a view or a copy depending on the memory layout. Call .copy() before the "
        "reshape to get a view, or after it to get a copy."
    )


def _shared_sources() -> GradientError:
    return GradientError(
        "this write changes memory that a watched view shares with another source of the tape, and the gradient of "
        "one of them would be lost. Watch a copy of the view, made with .copy(), or watch only its base."
    )


def overlap(places: Sequence[Place]) -> bool:
    if len(places) < 2:
        return False
    type_ = places[0].storage.type
    with recording_in(Log(), ()):
        positions = reshaped(iota(type_.size), type_.shape)
        used = np.concatenate([np.unique(taken(positions, place.steps)._array()) for place in places])
    return len(np.unique(used)) < len(used)


class StaleView(Tensor):
    """A view whose base has been written since the view's Value was recorded. Using it makes it a Tensor again."""

    __slots__ = ()

    @property
    def _value(self) -> Value:  # type: ignore[override]
        self._refresh()
        return _get_value(self)

    @property
    def type(self) -> Type:
        return self._link.type

    shape = property(lambda self: self.type.shape)  # type: ignore[assignment]
    dtype = property(lambda self: self.type.dtype)  # type: ignore[assignment]
    ndim = property(lambda self: self.type.ndim)  # type: ignore[assignment]
    size = property(lambda self: self.type.size)  # type: ignore[assignment]
    device = property(lambda self: self.type.device)  # type: ignore[assignment]

    def _refresh(self) -> None:
        storage = self._storage
        logs = list(_open_logs())
        log, listeners = (storage.log, storage.listeners) if storage.log in logs else (logs[-1], ())
        with recording_in(log, tuple([listener for listener in listeners if listener.recording])):
            make_current(self, taken(self._base, self._link.place.steps))

    def __getitem__(self, key: Any) -> Tensor:
        """A part is read straight from the base, so that a loop of `v[i] = f(v[i - 1])` takes linear time."""
        storage, log, place = self._storage, thread.log, self._link.place
        if storage.log is log and storage.listeners == log.listeners and keys.is_basic(key):
            step = indexed(place.type.shape, key)
            if step.shape != place.type.shape and 0 not in step.shape:
                part = taken(self._base, followed_by(place.steps, step))
                layout.mark(part._value, log, place.is_permuted())
                return part if keys.gives_scalar(key, part.type) else viewing(self, part, indexed, key)
        return Tensor.__getitem__(self, key)


class AmbiguousView(Tensor):
    """A reshape that would or would not have seen a write in NumPy, depending on the memory layout."""

    __slots__ = ()

    @property
    def _value(self) -> Value:  # type: ignore[override]
        raise _unknown_layout()


def _open_logs() -> Iterator[Log]:
    log: Log | None = thread.log
    while log is not None:
        yield log
        log = log.parent


def make_current(view: Tensor, result: Tensor) -> None:
    layout.mark(result._value, thread.log, view._link.place.is_permuted())
    _set_value(view, result._value)
    view.__class__ = Tensor
    view._storage.stale.pop(id(view), None)
    view._storage.views.append(ref(view))


def viewing(parent: Tensor, view: Tensor, make: Callable[[Shape, Any], Step], argument: Any) -> Tensor:
    """Note that `view`, an op's new result, is a view of `parent`. This is on the hot path of slicing."""
    storage = parent._storage
    if storage is None:
        if not parent._value.type.ndim and not parent._is_state:  # a scalar has no memory to share
            return as_array(view) if make is indexed else view
        storage = Storage(parent)
    link = view._link = _new(Link)
    link.parent = above = parent._link
    link.make, link.argument, link.type, link.place = make, argument, view._value.type, None
    link.depth = 0 if above is None else above.depth + 1
    view._storage, views = storage, storage.views
    views.append(ref(view))
    if link.depth > MAX_DEPTH:
        storage.live_views()
    elif (count := len(views)) > 31 and not count & (count - 1):
        storage.forget_dead_views()
    return view


def as_array(x: Tensor) -> Tensor:
    """Make a new tensor an array that can be updated in place. With no axes, it would be an immutable scalar."""
    if x._is_scalar() and not x._value.type.weak:
        Storage(x)
    return x


def taken(source: Tensor, steps: Sequence[Step]) -> Tensor:
    """The elements at the end of the steps, as a new Value."""
    part = source
    for step in steps:
        part = step.get(part)
    return identity(part) if part is source else part


def stored(source: Tensor, steps: Sequence[Step], values: Tensor, add: bool = False) -> Tensor:
    """What `source` becomes if the elements at the end of the steps are given these values, or have them added."""
    sources, result = [source], values
    for step in steps[:-1]:
        sources.append(step.get(sources[-1]))
    for step in reversed(steps):
        result = step.put(sources.pop(), result, add=True) if add else step.put(sources.pop(), result)  # type: ignore[call-arg]
        add = False
    return identity(result) if result is values else result
