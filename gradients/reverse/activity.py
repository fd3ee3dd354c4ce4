"""What a tape keeps of a span of the log: the ops that it follows, and the values that their rules read."""

from collections.abc import Iterable
from itertools import compress, repeat
from typing import Any

from gradients.derivative import derivative_of
from tape.cache import Cache, graph_cache, graph_weight
from tape.ir import schema
from tape.recorder.listeners import Span, picker
from tape.sweep import NOTHING, PLAIN, Step

_NOTHINGS = repeat(NOTHING)


class Piece:
    """A span, given which of its inputs are followed. Values go by their positions in the log."""

    __slots__ = ("active", "followed", "light", "pick_saved", "pure", "saved", "span")

    def __init__(self, span: Span, followed_inputs: Iterable[int]) -> None:
        self.span, inputs = span, tuple(followed_inputs)
        wants = dict.fromkeys(inputs, PLAIN)
        want, version = wants.get, schema.registry_version
        saved: list[int] = []
        self.active: list[tuple[Step, tuple[int, ...]]] = []  # as `sweep.downstream` would find it
        self.pure = self.light = True
        for position, node in enumerate(span.nodes, span.start):
            op = node[0]
            if not op.differentiable:
                continue
            operands: tuple[Any, ...] = node[1:]
            if len(node) == 3:  # twice as fast as the general line
                wanted: tuple[int, ...] = (want(node[1], NOTHING), want(node[2], NOTHING))
            elif len(node) == 2:
                wanted = (want(node[1], NOTHING),)
            else:
                wanted = tuple(map(want, operands, _NOTHINGS))
            if not any(wanted):
                continue
            derivative = op.derivative
            if derivative is None or derivative.version != version:
                derivative = derivative_of(op)
            reads, level = derivative.uses.get(wanted) or derivative.use(wanted)
            if op.items is None:
                outputs: tuple[int, ...] = (position,)
                wants[position] = level
            else:
                outputs = tuple(range(position + 1, position + 1 + len(op.items)))
                wants.update((p, level) for p, type_ in zip(outputs, op.outputs, strict=True) if type_.inexact)
            for index in reads:
                saved.append((operands + outputs)[index])
            if not (derivative.pure and op.light):
                self.pure, self.light = self.pure and derivative.pure, False
            self.active.append(((derivative, operands, outputs), wanted))
        for position in inputs:
            del wants[position]
        self.followed, self.saved = wants.keys(), tuple(dict.fromkeys(saved))
        self.pick_saved = picker(self.saved)


_pieces: Cache[Piece] = graph_cache()


def piece_of(span: Span, followed: tuple[bool, ...]) -> Piece:
    key = (span, followed, schema.registry_version)
    piece = _pieces.get(key)
    if piece is None:
        piece = Piece(span, compress(span.inputs, followed))
        if span.recurring:
            _pieces.put(key, piece, graph_weight(len(span.nodes)))
    return piece
