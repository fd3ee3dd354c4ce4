"""Values: immutable arrays, known by where they were recorded."""

import itertools
from typing import Any

from tape.ir.graph import Node
from tape.ir.schema import input_node, scalar_node
from tape.ir.types import PYTHON_SCALARS, Type

Handle = Any  # a Tensor, to the modules below that class, which only pass one along

EPOCH_SIZE = 1 << 32
new_epoch = itertools.count(EPOCH_SIZE, EPOCH_SIZE).__next__


class Value:
    """An immutable array. Until it is computed, `data` is the log that will compute it.

    An epoch is a range of ids. A log takes a new one at each flush, and its results are numbered by their positions.
    So the log needs no table to find an operand, and a tape needs none to know what it follows.
    """

    __slots__ = ("__weakref__", "data", "epoch", "owner", "position", "type")

    def __init__(self, type_: Type, data: Any) -> None:
        self.type, self.data = type_, data
        self.epoch, self.position = new_epoch(), 0
        self.owner: Any = None  # a weak reference to the trainable Variable that holds it

    @property
    def id(self) -> int:
        return self.epoch + self.position

    @staticmethod
    def stand_in(id_: int) -> "Value":
        """One with this id and nothing else, for asking a listener about a Value that may be gone."""
        value = Value(None, None)  # type: ignore[arg-type]
        value.position = id_ % EPOCH_SIZE
        value.epoch = id_ - value.position
        return value


def entry_node(value: Value) -> Node:
    """The node that stands for a computed Value."""
    return scalar_node(value.type) if type(value.data) in PYTHON_SCALARS else input_node(value.type)
