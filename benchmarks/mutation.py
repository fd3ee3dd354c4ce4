"""How many wrong gradient rules the checker catches, beside PyTorch's `gradcheck` and JAX's `check_grads`.

    python -m benchmarks.mutation [COUNT | all]

A mutant is a built-in rule with one node of its graph changed. It is equivalent, and is discarded, if it gives the
original rule's gradient, to rounding, at every input of a test set, apart from those at which the original jumps.
That set has the checker's kinds of value, from other seeds. Each peer checks one ordinary input at first order.
"""

import importlib.util
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.test_util
import numpy as np

import autodiff as ad
from autodiff.testing import GradientMismatch, Inconclusive, Report, check_op
from autodiff.testing.jitter import jittering
from autodiff.testing.op_inputs import op_spaces, op_subject
from autodiff.testing.packing import floats, inexact, pack, unpack, weights
from autodiff.testing.search import Search, isolated
from autodiff.testing.subject import Subject
from autodiff.testing.values import REGIMES
from gradients.derivative import fit
from gradients.registry import RULES
from tape.ir.schema import SCHEMAS, Signature
from tape.recorder.record import apply, intercepting

COMPARISONS = {"Less": "LessEqual", "LessEqual": "Less", "Equal": "NotEqual", "NotEqual": "Equal"}
ORDERED = {"Sub", "Div", "Pow", "MatMul", "Less", "LessEqual", "Atan2", "Select"}


def _again(op: Signature, inputs: Sequence[Any], **attrs: Any) -> Any:
    return apply(op.schema, *inputs, **op.attrs | attrs)


def _is_constant(x: ad.Tensor) -> bool:
    return x.type.inexact and type(x._value.data) in (int, float, complex)


def _other_axis(op: Signature, inputs: Sequence[Any]) -> Any:
    if "reverse" in op.attrs:
        return _again(op, inputs, reverse=not op.attrs["reverse"])
    moved = ad.moveaxis(inputs[0], 0, -1) if op.schema.name != "Transpose" else None
    return ad.reshape(inputs[0] if moved is None else _again(op, [moved]), op.type.shape)


# Each kind of mutation: whether it applies to a node, and what it records in that node's place.
MUTATIONS: dict[str, tuple[Callable[..., bool], Callable[..., Any]]] = {
    "sign": (lambda op, xs: op.items is None and op.type.inexact, lambda op, xs: -_again(op, xs)),
    "constant": (
        lambda op, xs: any(map(_is_constant, xs)),
        lambda op, xs: _again(op, [x * 1.01 + (x == 0) * 0.01 if _is_constant(x) else x for x in xs]),
    ),
    "swapped operands": (
        lambda op, xs: op.schema.name in ORDERED,
        lambda op, xs: _again(op, [*xs[:-2], xs[-1], xs[-2]]),
    ),
    "dropped term": (
        lambda op, xs: op.schema.name in ("Add", "Sub", "Mul", "Div"),
        lambda op, xs: ad.broadcast_to(ad.astype(xs[0], op.type.dtype), op.type.shape),
    ),
    "other axis": (
        lambda op, xs: "reverse" in op.attrs or ("axes" in op.attrs and len(xs) == 1 and xs[0].ndim > 1),
        _other_axis,
    ),
    "other comparison": (
        lambda op, xs: op.schema.name in COMPARISONS,
        lambda op, xs: apply(SCHEMAS[COMPARISONS[op.schema.name]], *xs),
    ),
}


class Mutant(NamedTuple):
    """The rule of `op`, with the mutation `kind` at the `occurrence`th node named `node`."""

    op: str
    kind: str
    node: str
    occurrence: int


def _intercepted(rule: Callable[..., Any], change: Callable[..., Any]) -> Callable[..., Any]:
    """The rule, with each node going through `change(signature, inputs, occurrence)`, which may replace it."""

    def changed(op: Any, *grads: ad.Tensor) -> Any:
        seen: Counter[str] = Counter()

        def interceptor(signature: Signature, inputs: Sequence[ad.Tensor], record: Callable[..., Any]) -> Any:
            seen[signature.schema.name] += 1
            result = change(signature, inputs, seen[signature.schema.name])
            return record(signature, inputs) if result is None else result

        with intercepting(interceptor):
            results = rule(op, *grads)
        results = results if isinstance(results, tuple | list) else [results]
        # A built-in rule may leave to the engine some of what a user's rule must do itself.
        return [None if g is None or not need else fit(g, x.type) if g.ndim >= x.ndim and g.size >= x.size else g
                for g, x, need in zip(results, op.inputs, op.needs)]  # fmt: skip

    return changed


@contextmanager
def _replaced(name: str, change: Callable[..., Any]) -> Iterator[None]:
    original = RULES[name]
    ad.register_gradient(name)(_intercepted(original, change))
    try:
        yield
    finally:
        ad.register_gradient(name)(original)


def applied(mutant: Mutant) -> Any:
    """A block in which the mutant is the registered rule."""
    fits, mutate = MUTATIONS[mutant.kind]

    def change(op: Signature, inputs: Sequence[ad.Tensor], occurrence: int) -> Any:
        here = (op.schema.name, occurrence) == mutant[2:] and fits(op, inputs)
        return mutate(op, inputs) if here else None

    return _replaced(mutant.op, change)


def _subjects(name: str, seed: int) -> Iterator[Subject]:
    schema = SCHEMAS[name]
    search = Search(lambda case: op_subject(schema, case), Report(name, 0), 1, [])
    space, rng = next(op_spaces(schema, search.accepts, dtypes=["float64"])), np.random.default_rng(seed)
    for index in [1, 0, *range(2, len(REGIMES) + 12)]:
        case = space.draw(REGIMES[index % len(REGIMES)], rng, index)
        if case and search.accepts(case):
            yield op_subject(schema, case)


def _gradient(subject: Subject) -> np.ndarray:
    return subject.gradients(weights(pack(subject.run()).size, 7)[None])[0]


def mutants(names: Sequence[str] | None = None) -> list[Mutant]:
    """Those of every op that has a built-in rule and says which inputs it takes."""
    found: dict[Mutant, None] = {}
    for name in names or [name for name in ad.list_ops() if name in RULES]:
        if not (SCHEMAS[name].sample or SCHEMAS[name].kind in ("elementwise", "reduction")):
            continue

        def note(op: Signature, inputs: Sequence[ad.Tensor], occurrence: int) -> None:
            for kind, (fits, _) in MUTATIONS.items():
                found.update({Mutant(name, kind, op.schema.name, occurrence): None} if fits(op, inputs) else {})

        with isolated(), _replaced(name, note):
            for subject, _ in zip(_subjects(name, 1000), range(4)):
                _gradient(subject)
    return list(found)


def _differ(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    return not np.max(abs(a - b), initial=0) <= tolerance * np.max(abs(a), initial=0)


def _is_rounding(mutant: Mutant, subject: Subject, expected: np.ndarray, actual: np.ndarray) -> bool:
    """Some steps of a rule change nothing in exact arithmetic, and are there for accuracy."""
    with applied(mutant), jittering(np.random.default_rng(0)):
        spread = np.max([abs(_gradient(subject) - actual) for _ in range(4)])
    return bool(np.max(abs(actual - expected)) <= 4 * spread)


def is_wrong(mutant: Mutant) -> bool:
    """Whether it differs from the original rule where that is finite and continuous. No slope is measured."""
    with isolated():
        subjects = list(_subjects(mutant.op, 1000))
        for chunk in (subjects[:2], subjects[2:]):  # most mutants show at once
            with applied(mutant):
                try:
                    gradients = list(map(_gradient, chunk))
                except Exception:
                    return False  # it does not even fit the shapes, so any test would notice
            for subject, actual in zip(chunk, gradients):
                expected, point = _gradient(subject), pack(subject.inputs)
                if np.isfinite(expected).all() and _differ(expected, actual, 1e-5):
                    step = 1e-9 * weights(point.size, 3) * np.where(point == 0, 1, abs(point))
                    beside = [_gradient(subject.at(unpack(x, subject.inputs))) for x in (point - step, point + step)]
                    if not any(_differ(expected, other, 1e-6) for other in beside):
                        if not _is_rounding(mutant, subject, expected, actual):
                            return True
    return False


def ours(mutant: Mutant) -> bool:
    try:
        check_op(mutant.op)
    except GradientMismatch:
        return True
    except Inconclusive:
        pass
    return False


def _for_peer(mutant: Mutant) -> tuple[Callable[..., Any], list[np.ndarray]]:
    subject = next(_subjects(mutant.op, 2000))
    function = subject.of_floats()[0]
    return lambda *xs: tuple(floats(function(*xs))), floats(subject.inputs)


def gradcheck(mutant: Mutant) -> bool:
    import torch

    function, inputs = _for_peer(mutant)
    tensors = [torch.tensor(x, requires_grad=inexact(x)) for x in inputs]
    return not torch.autograd.gradcheck(ad.to_torch(function), tensors, raise_exception=False)


def check_grads(mutant: Mutant) -> bool:
    function, inputs = _for_peer(mutant)
    try:
        with jax.enable_x64(True):
            jax.test_util.check_grads(ad.to_jax(function), tuple(inputs), order=1, modes=["rev"])
    except AssertionError:
        return True
    return False


def _passes_the_original(peer: Callable[[Mutant], bool], name: str, known: dict[Any, bool]) -> bool:
    if (peer, name) not in known:
        try:
            with isolated():
                known[peer, name] = not peer(Mutant(name, "", "", 0))
        except Exception:
            known[peer, name] = False
    return known[peer, name]


def main(count: str = "150") -> None:
    start, every = time.process_time(), mutants()
    chosen = (
        every if count == "all" else [every[i] for i in np.random.default_rng(0).permutation(len(every))[: int(count)]]
    )
    wrong = list(filter(is_wrong, sorted(chosen)))
    print(f"{len(chosen)} of {len(every)} mutants; {len(chosen) - len(wrong)} are equivalent or misshapen", flush=True)
    peers = [check_grads, *[gradcheck] * (importlib.util.find_spec("torch") is not None)]
    scores: dict[str, list[tuple[bool, bool]]] = {"check_op": []}
    known: dict[Any, bool] = {}
    for mutant in wrong:
        able = [peer for peer in peers if _passes_the_original(peer, mutant.op, known)]
        with applied(mutant):
            caught = ours(mutant)
            scores["check_op"].append((caught, caught))
            with isolated():
                for peer in able:
                    scores.setdefault(peer.__name__, []).append((peer(mutant), caught))
        if not caught:
            print("missed:", mutant, flush=True)
    for name, pairs in scores.items():
        theirs, own = map(sum, zip(*pairs))
        beside = f"; check_op caught {own} of those" * (name != "check_op")
        print(f"{name:12} caught {theirs} of {len(pairs)} ({theirs / len(pairs):.1%}){beside}")
    print(f"{time.process_time() - start:.0f} s of CPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
