"""Rules that are traced once for a family of signatures, for programs whose shapes change at every call.

Tracing a rule takes twenty times as long as running it on small arrays. So an op in a span that is seen for the first
time borrows the graph that was traced for its family, with symbols for the sizes.
"""

from gradients.derivative import REFUSES, Derivative, TracedVjp, Use, derivative_of
from tape.errors import TraceError
from tape.ir.polymorphism import Family, family_of
from tape.ir.schema import LIGHT_OPERAND
from tape.ir.symbolic_sizes import Symbol, unknown_sizes
from tape.sweep import Wanted

MAX_RUNS = 8  # of a borrowed graph. An op that runs more often, as in a loop, is worth a graph of its own.


class Borrowed:
    """A signature's place in a family that has a polymorphic derivative."""

    __slots__ = ("family", "general", "runs", "sizes")

    def __init__(self, family: Family, general: Derivative, sizes: list[int]) -> None:
        self.family, self.general, self.runs = family, general, 0
        self.sizes: dict[Symbol, int] = dict(zip(family.symbols, sizes, strict=True))

    def plain_vjp(self, wanted: Wanted) -> TracedVjp | None:
        """The family's traced rule, if it has one that holds for these sizes."""
        self.runs += 1
        traced = self.general.vjps.get(wanted)
        return traced if self.runs <= MAX_RUNS and self.family.holds_for(self.sizes) else None


def first_use(derivative: Derivative, wanted: Wanted) -> Use:
    """As `derivative.use`, without tracing the rule if the op's family has it."""
    op = derivative.signature
    if not (derivative.pure and op.light and op.items is None and op.inputs[0].nbytes <= LIGHT_OPERAND):
        return derivative.use(wanted)
    if derivative.borrowed is None and not derivative.uses:
        family, sizes = family_of(op)
        if family.signature is not None:
            derivative.borrowed = Borrowed(family, derivative_of(family.signature), sizes)
    borrowed = derivative.borrowed
    use = borrowed and (borrowed.general.uses.get(wanted) or _general_use(borrowed, wanted))
    if not use:
        return derivative.use(wanted)
    # If the op does come to be traced at its own sizes, its rule may read other values.
    return Use(range(len(wanted) + 1), use.result_wants, use.traits)


def _general_use(borrowed: Borrowed, wanted: Wanted) -> Use | None:
    general = borrowed.general
    try:
        with unknown_sizes():
            use = general.use(wanted)
            if general.pure and not use.traits & REFUSES:
                general.plain_vjp(wanted)
                return use
    except (TraceError, ValueError, TypeError, IndexError):  # the rule needs to know a size
        pass
    general.uses.pop(wanted, None)
    borrowed.family.signature = None
    return None
