"""Pickling. A pickle names only public functions, so it opens wherever the library's own files move.

The first release's pickles name the package `tape`, which an installed wheel does not have. `migrated` renames that.
"""

import io
import pickle
import pickletools
from typing import Any

import autodiff
from autodiff.containers.structure import flatten_any
from autodiff.graphs import Graph, reader
from tape import ops
from tape.ops.aliasing import as_array
from tape.recorder.tensor import Tensor, implement
from tape.variable import Variable, restore_variable

__all__ = ["restore_graph", "restore_tensor", "restore_variable"]


def _reduce_tensor(self: Tensor) -> tuple[Any, ...]:
    values = self.numpy()
    if isinstance(self, Variable):
        kind = None if type(self) is Variable else type(self)
        return autodiff.restore_variable, (kind, values, self.device, self.name, self.trainable)
    return autodiff.restore_tensor, (values, self.device, self._is_scalar())


implement(__reduce__=_reduce_tensor)


def restore_tensor(values: Any, device: str, is_scalar: bool) -> Tensor:
    """What unpickling a Tensor calls."""
    x = ops.asarray(values, device=device)
    return x if is_scalar else as_array(x)


def restore_graph(text: str, arguments: Any, result: Any) -> Graph:
    """What unpickling a Graph calls. `arguments` and `result` are their containers, around any leaves."""
    return Graph(reader.read(text)._replace(arguments=flatten_any(arguments)[1], result=flatten_any(result)[1]))


_PUBLIC_NAMES = {
    ("tape.ops.creation", "asarray"): "asarray",
    ("tape.variable", "_restored"): "restore_variable",
    ("tape.variable", "Variable"): "Variable",
}
_MEMO_READS, _MEMO_WRITES = ("GET", "BINGET", "LONG_BINGET"), ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE")


def migrated(data: bytes) -> bytes:
    """One or more pickles in a row, with the first release's private names replaced. Nothing in them is run."""
    stream, parts = io.BytesIO(data), list[bytes]()
    try:
        while not parts or stream.tell() < len(data):
            parts += _migrated_opcodes(stream, data)
    except ValueError as error:
        raise ValueError(f"it is not a whole, uncompressed pickle: {error}") from None
    return b"".join(parts)


def _migrated_opcodes(stream: io.BytesIO, data: bytes) -> list[bytes]:
    parts: list[bytes] = []
    memo: dict[Any, Any] = {}
    top: tuple[Any, Any] = (None, None)  # the last two things pushed: before STACK_GLOBAL, a module and a name
    for opcode, argument, start in pickletools.genops(stream):
        part = data[start : stream.tell()]
        if opcode.name == "FRAME":  # frames are optional, and their lengths would change
            continue
        if opcode.name in _MEMO_WRITES:
            memo[len(memo) if argument is None else argument] = top[1]
        else:
            if opcode.name in ("GLOBAL", "STACK_GLOBAL"):
                named = top if argument is None else tuple(argument.split(" ", 1))
                if (public := _PUBLIC_NAMES.get(named)) is not None:
                    part = pickle.POP * 2 * (argument is None) + pickle.GLOBAL + f"autodiff\n{public}\n".encode()
            top = top[1], memo.get(argument) if opcode.name in _MEMO_READS else argument
        parts.append(part)
    return parts
