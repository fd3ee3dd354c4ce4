"""Arguments that reach another library's function as they are, as keys of a cache."""

from typing import Any


class _Same:
    """An unhashable object as a key. Holding it keeps its id its own."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.item is self.item


def static_key(item: Any) -> Any:
    try:
        hash(item)
    except TypeError:
        return _Same(item)
    return type(item), item
