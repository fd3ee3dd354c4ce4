"""What the signatures with one outline share of their rule, for programs whose shapes change at every call.

Tracing a rule takes twenty times as long as running it on small arrays, so an op at new sizes avoids it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from gradients.derivative import Derivative, Use
from tape.cache import Cache, shared_cache
from tape.ir.graph import Graph
from tape.ir.outlines import outline, resized
from tape.ir.polymorphism import Family, Symbols, Values
from tape.ir.schema import signature
from tape.recorder.log import thread
from tape.recorder.replay import REPLAY, Replay
from tape.recorder.tensor import Tensor
from tape.sweep import Wanted

Trace = Callable[..., Any]  # from a Derivative, and what says which form is wanted, to its traced rule

MEMBERS = 4  # of a family, before its rule is traced with symbols
MAX_RUNS = 8  # of a borrowed graph. An op that runs more often, as in a loop, is worth a graph of its own.


class SharedRule:
    """A rule that is traced with symbols for the sizes: a TracedVjp or a TracedJvp."""

    def __init__(self, member: Derivative, trace: Trace, form: tuple[Any, ...], symbols: Symbols) -> None:
        op = resized(member.signature, symbols.sizes)
        self.symbols, self.traced = symbols, trace(Derivative(op, member.rule), *form)

    @cached_property
    def _types_and_attrs(self) -> Callable[..., Any]:
        return self.symbols.function(tuple([(node[0].inputs, node[0].attrs) for node in self.traced.graph.body]))

    def recorded(self, values: Values, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Record its graph at these sizes."""
        pairs = zip(graph.body, self._types_and_attrs(*values), strict=True)
        body: list[Any] = [
            (signature(op.schema, types, **attrs), *operands) for (op, *operands), (types, attrs) in pairs
        ]
        return REPLAY.call(Graph([*graph.nodes[: graph.arity], *body], graph.arity, graph.outputs), arguments)


_uses: Cache[Use] = shared_cache("uses of outlines", 4000)
_families: Cache[Family[SharedRule]] = shared_cache("families of rules", 1000)


def shared_use(derivative: Derivative, wanted: Wanted) -> Use:
    """As `derivative.use`. What a built-in rule reads does not depend on sizes, so one member answers for all."""
    if not derivative.pure:
        return derivative.use(wanted)
    key = (outline(derivative.signature), wanted, derivative.version)
    use = derivative.uses[wanted] = _uses.get(key) or _uses.put(key, derivative.use(wanted))
    return use


def may_borrow(emitter: Any) -> bool:
    """A graph that is kept gets each op's own rule, so that it does not depend on what ran before."""
    return emitter.concrete or (isinstance(emitter, Replay) and not (thread.log.tracing or thread.log.interceptors))


def borrowed(derivative: Derivative, trace: Trace, *form: Any) -> tuple[SharedRule, Values] | None:
    """In place of `trace(derivative, *form)`, if the op is still new and its family has that."""
    derivative.borrowings += 1
    op = derivative.signature
    if derivative.borrowings > MAX_RUNS or derivative.vjps or derivative.jvps or op.graphs:
        return None
    key = (outline(op), trace, form, derivative.version)
    family = _families.get(key) or _families.put(key, Family(MEMBERS))
    return family.admit(op.sizes, partial(SharedRule, derivative, trace, form))
