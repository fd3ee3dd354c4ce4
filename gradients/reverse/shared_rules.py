"""What the signatures with one outline share of their rule, for programs whose shapes change at every call.

Tracing a rule takes twenty times as long as running it on small arrays, so an op at new sizes avoids it.
"""

from functools import partial

from gradients.derivative import Derivative, TracedVjp, Use
from tape.cache import Cache, shared_cache
from tape.ir.outlines import outline, resized
from tape.ir.polymorphism import Family, Symbols, Values
from tape.sweep import Wanted

MEMBERS = 4  # of a family, before its rule is traced with symbols
MAX_RUNS = 8  # of a borrowed graph. An op that runs more often, as in a loop, is worth a graph of its own.

_uses: Cache[Use] = shared_cache("uses of outlines", 4000)
_families: Cache[Family[tuple[TracedVjp, Symbols]]] = shared_cache("families of rules", 1000)


def shared_use(derivative: Derivative, wanted: Wanted) -> Use:
    """As `derivative.use`. What a built-in rule reads does not depend on sizes, so one member answers for all."""
    if not derivative.pure:
        return derivative.use(wanted)
    key = (outline(derivative.signature), wanted, derivative.version)
    use = derivative.uses[wanted] = _uses.get(key) or _uses.put(key, derivative.use(wanted))
    return use


def borrowed_vjp(derivative: Derivative, wanted: Wanted) -> tuple[tuple[TracedVjp, Symbols], Values] | None:
    """As `derivative.plain_vjp`, with symbols for the sizes, if the op's family has that and the op is still new."""
    derivative.borrowings += 1
    if derivative.borrowings > MAX_RUNS or derivative.vjps:
        return None
    op = derivative.signature
    key = (outline(op), wanted, derivative.version)
    family = _families.get(key) or _families.put(key, Family(MEMBERS))
    return family.admit(op.sizes, partial(_traced, derivative, wanted))


def _traced(derivative: Derivative, wanted: Wanted, symbols: Symbols) -> tuple[TracedVjp, Symbols]:
    op = resized(derivative.signature, symbols.sizes)
    return Derivative(op, derivative.rule).plain_vjp(wanted), symbols
