"""The storage of a log: its nodes, and beside each node the Value that is its result."""

import weakref
from typing import Any

from tape.cpython import referent_holders
from tape.ir.graph import Node
from tape.recorder.value import Value, new_epoch

_new = object.__new__


class NodeBuffer:
    """Nodes name their operands by position and hold no Values.

    So the nodes are already the key under which their work is cached, and a Value's reference count tells whether
    anyone besides the buffer still holds it.
    """

    __slots__ = ("__weakref__", "entered", "epoch", "layouts", "nodes", "values")

    def clear(self) -> None:
        """Forget the nodes, and begin a new epoch."""
        epoch = new_epoch()
        # These two grow by `+=` and not by `append`, a call after which Ctrl-C could strike between them.
        self.values: list[Value] = []
        self.nodes: list[Node] = []
        self.epoch = epoch
        self.entered: dict[Value, int] = {}  # the positions of the Values from other epochs
        self.layouts: dict[int, bool] = {}  # by position, for `tape.recorder.layout`

    def position(self, value: Value) -> int | None:
        """Where a Value is among the nodes, if it is."""
        return value.position if value.epoch is self.epoch else self.entered.get(value)

    def add_input(self, value: Value, node: Node) -> int:
        """Append an input node for a Value from another epoch."""
        position = len(self.nodes)
        self.values += (value,)
        self.nodes += (node,)
        self.entered[value] = position
        return position

    def add_number(self, number: Any, node: Node) -> int:
        """Append an input node for a Python number."""
        value = _new(Value)
        value.type, value.data, value.owner = node[0].type, number, None
        value.epoch = self.epoch
        value.position = position = len(self.nodes)
        self.values += (value,)
        self.nodes += (node,)
        return position

    def extend(self, nodes: list[Node]) -> None:
        """Append ops, each with a pending Value."""
        values, epoch = [], self.epoch
        for position, node in enumerate(nodes, len(self.nodes)):
            values.append(value := _new(Value))
            value.type, value.data, value.owner = node[0].type, self, None
            value.epoch, value.position = epoch, position
        self.values += values
        self.nodes += nodes

    def release(self, value: Value) -> Value:
        """Give a Value's place and data to a new one, so that `adopt` can make it stand for another op's result."""
        twin = Value(value.type, value.data)
        if (position := self.position(value)) is not None:
            self.values[position] = twin
            if self.entered.pop(value, None) is None:
                twin.epoch, twin.position = self.epoch, position
            else:
                self.entered[twin] = position
        return twin

    def adopt(self, value: Value, node: Node) -> None:
        """Record a node whose result is an existing Value, which must come out equal to what it was."""
        value.data, value.epoch, value.position = self, self.epoch, len(self.nodes)
        self.values += (value,)
        self.nodes += (node,)

    def is_sole_holder(self, reference: weakref.ref[Any]) -> bool:
        """Whether a Value is in this log, and nothing else holds it."""
        if reference() is None or self.position(reference()) is None:  # type: ignore[arg-type]
            return False
        return referent_holders(reference) == 1 + (reference() in self.entered)
