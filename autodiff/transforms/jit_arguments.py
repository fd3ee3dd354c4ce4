"""A jitted function gets copies of the containers among its arguments. What it does to them is done to the caller's."""

import dataclasses
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from tape.errors import TraceError
from tape.recorder.tensor import Tensor
from tape.recorder.value import Value

_SEQUENCES = (list, tuple, deque)


def children(node: Any) -> dict[Any, Any]:
    """What a container holds, by index, key or attribute."""
    if isinstance(node, dict):
        return dict(node)
    if isinstance(node, _SEQUENCES):
        return dict(enumerate(node))
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    found = {field.name: getattr(node, field.name, None) for field in fields}
    with suppress(TypeError):  # it has no `__dict__`
        found |= vars(node)
    return found


def _differ(before: dict[Any, Any], after: dict[Any, Any]) -> bool:
    return list(before) != list(after) or any(after[key] is not child for key, child in before.items())


class _Pair(NamedTuple):
    copy: Any
    original: Any
    copied: dict[Any, Any]  # the children of each, before the call
    given: dict[Any, Any]


class ArgumentCopies:
    """The caller's arguments, and those that the function gets, in which tensors stand for the arrays and numbers.

    Attributes:
        shared: what the function can reach through them and is no copy, such as other objects and containers' classes.
    """

    def __init__(self, originals: dict[Any, Any], copies: dict[Any, Any]) -> None:
        self.shared: list[Any] = []
        self._pairs: list[_Pair] = []
        self._originals: dict[int, Any] = {}  # by the copy's id
        self._values: dict[int, Value] = {}  # by the tensor's id
        pending = [(copies[key], original) for key, original in originals.items()]
        self._held = list(pending)  # so that their ids last
        while pending:
            copy, original = pending.pop()
            if copy is original:
                self.shared.append(copy)
            elif isinstance(copy, Tensor):
                self._originals[id(copy)], self._values[id(copy)] = original, copy._value
            elif type(copy) is type(original) and id(copy) not in self._originals:
                self._originals[id(copy)] = original
                self._pairs.append(pair := _Pair(copy, original, children(copy), children(original)))
                self.shared += [type(copy), *pair.copied] if isinstance(copy, dict) else [type(copy)]
                pending += [(child, pair.given[key]) for key, child in pair.copied.items() if key in pair.given]

    def _is_updated(self, child: Any) -> bool:
        return id(child) in self._values and child._value is not self._values[id(child)]

    def _is_changed(self, pair: _Pair) -> bool:
        return not isinstance(pair.copy, tuple) and (
            _differ(pair.copied, children(pair.copy)) or any(map(self._is_updated, pair.copied.values()))
        )

    def changed(self) -> bool:
        """Whether the function has changed one of the containers, or updated an entry of one in place."""
        return any(map(self._is_changed, self._pairs))

    def refuse_aliases(self, is_reached: Callable[[Any], bool]) -> None:
        """Raise if the function changed a container that it had under two names, one of them for a copy."""
        counts = Counter(id(pair.original) for pair in self._pairs)
        for pair in self._pairs:
            has_alias = counts[id(pair.original)] > 1 or is_reached(pair.original)
            if has_alias and (self._is_changed(pair) or _differ(pair.given, children(pair.original))):
                raise TraceError(
                    f"a function under ad.jit changed a {type(pair.original).__name__} that it gets as an argument and "
                    "can also reach in another way. Arguments are copied, so the two would differ. Use only one."
                )

    def write_back(self) -> None:
        """Make the function's changes to the caller's containers."""
        for pair in filter(self._is_changed, self._pairs):
            after = children(pair.copy)
            new = {key: x if self._is_updated(x) else self._originals.get(id(x), x) for key, x in after.items()}
            if isinstance(pair.original, list | deque):
                pair.original.clear()
                pair.original.extend(new.values())
                continue
            is_dict = isinstance(pair.original, dict)
            for key in pair.copied.keys() - new.keys():
                (type(pair.original).__delitem__ if is_dict else object.__delattr__)(pair.original, key)
            for key, x in after.items():
                if key not in pair.copied or x is not pair.copied[key] or self._is_updated(x):
                    (type(pair.original).__setitem__ if is_dict else object.__setattr__)(pair.original, key, new[key])
            kept = [key for key in pair.copied if key in new]
            if is_dict and list(new)[: len(kept)] != kept:  # it moved a key
                for key in new:
                    pair.original[key] = pair.original.pop(key)
