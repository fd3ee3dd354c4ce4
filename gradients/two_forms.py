"""A derivative that is traced without its masks at first, and with them only if a backend asks."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tape.cache import Cache, shared_cache
from tape.ir.graph import Builder, CallEmitter, Graph
from tape.ir.schema import Signature, signature
from tape.ir.types import Type
from tape.ops.masks import REQUIRE_FINITE
from tape.ops.shapes import TRANSPOSE

_checks: Cache[Signature] = shared_cache("checks of derivatives", 1000)


def required_finite(emitter: CallEmitter, x: Any, type_: Type) -> Any:
    """`x`, which has this type, failing unless it is finite."""
    if isinstance(emitter, Builder) and (node := emitter.nodes[x])[0].schema is TRANSPOSE:  # XLA would do it twice
        return emitter.add((node[0], required_finite(emitter, node[1], type_)))
    type_ = type_ if emitter.concrete else emitter.type(x)
    return emitter.add((_checks.get(type_) or _checks.put(type_, signature(REQUIRE_FINITE, (type_,), line="")), x))


class TwoForms:
    """The callee of a Call op. Its graphs give the same wherever the plain one's results are finite."""

    def __init__(self, plain: Graph, trace_careful: Callable[[], Graph]) -> None:
        self.plain, self.trace_careful, self.output_types = plain, trace_careful, plain.output_types

    @cached_property
    def careful(self) -> Graph:
        return self.trace_careful()

    def emit(self, emitter: CallEmitter, arguments: Sequence[Any]) -> list[Any]:
        if not (emitter.concrete or emitter.speculates):
            return self.careful.emit(emitter, arguments)
        results = zip(self.plain.emit(emitter, arguments), self.output_types, strict=True)
        return [required_finite(emitter, x, type_) for x, type_ in results]
