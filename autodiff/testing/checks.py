"""`check_gradient` and `check_op`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Real
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

from autodiff.containers.structure import flatten_any
from autodiff.containers.trees import tree_map
from autodiff.testing.arguments import Call, case_of, is_array, name_of, without_torch
from autodiff.testing.blame import Culprit, culprit, has_faulty_rule
from autodiff.testing.diagnosis import literal, mismatch
from autodiff.testing.meter import Meter
from autodiff.testing.op_inputs import op_spaces, op_subject
from autodiff.testing.packing import inexact
from autodiff.testing.report import Inconclusive, Report
from autodiff.testing.search import AIMED, CASES, Failure, Search, isolated
from autodiff.testing.spaces import Case, Family, Slot, Space
from autodiff.testing.strategies import SLOTS, smallest
from autodiff.testing.subject import Subject
from autodiff.testing.values import REGIMES
from gradients.registry import op_schema
from tape.ir.schema import Bounds
from tape.recorder.record import as_tensor


def _search(
    subject_of: Callable[[Case], Subject], name: str, order: int, forward: bool, batching: bool, noise: float, seed: int
) -> Search:
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"order is the highest derivative to check, 1 or more, not {order!r}")
    if not isinstance(noise, Real) or not 0 <= noise < 0.01:
        raise ValueError(f"noise is the relative error of the function's values, from 0 to below 0.01, not {noise!r}")
    return Search(subject_of, Report(name, seed), order, ["forward"] * forward + ["batching"] * batching, noise)


def _options(failure: Failure, search: Search) -> list[str]:
    """The arguments with which a check fails in the same way."""
    given = {"order": failure.order, "noise": search.noise, "seed": search.report.seed}
    return [f"{name}={value}" for name, value in given.items() if value]


def require_repeatable(subject: Subject, name: str) -> None:
    first, *others = [subject.run() for _ in range(4)]
    if any([y.tobytes() for y in outputs] != [y.tobytes() for y in first] for outputs in others):
        raise Inconclusive(
            f"{name} is not deterministic: it gave different results for the same inputs, so it has no slope to "
            "measure. If it draws random numbers, make the generator inside it from a fixed seed, or draw them outside."
        )


def _concluded(search: Search, needed: str = "order 1") -> Report:
    report = search.report
    if report.tally(needed).cases:
        return report
    if report.cases and hypothesis.currently_in_test_context():  # its other examples will have slopes
        hypothesis.event(f"no slope of {report.name} could be measured")
        return report
    if not report.cases:
        raise Inconclusive(
            f"{report.name} accepted none of the inputs that were tried. The last error was {search.refusal!r}. "
            "Describe valid ones: example arguments for check_gradient, or attrs=, domain= and shapes= for check_op."
        ) from search.refusal
    raise Inconclusive(
        f"no slope of {report.name} could be measured, so the check could not have failed. At the inputs tried it has "
        "kinks or jumps, is empty or not finite, or rounding hides its changes. Try other inputs, in float64."
    )


def check_gradient(
    f: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    order: int = 2,
    search: bool = True,
    forward: bool = True,
    batching: bool = True,
    noise: float = 0.0,
    max_examples: int | None = None,
    seed: int = 0,
) -> Report:
    """Check the derivatives of `f` against slopes measured from its values, at `args` and at inputs like them.

    It differentiates with respect to every float in the arguments, and the trainable Variables that `f` closes over.

    Args:
        args: arrays, numbers, containers of them, or Hypothesis strategies such as `tensors`.
        reference: a function of the same arguments, whose slopes are measured in place of those of `f`: the smooth
            function behind a surrogate gradient, or the plain formula of a fused kernel.
        order: the highest derivative to check.
        search: also try other sizes and values of the same ranks and dtypes, and shrink what fails.
            If False, only strategies vary.
        forward, batching: also check `ad.jvp` and `ad.vmap` of `f`, where they apply.
        noise: the relative error of the values of `f` or its rule, such as a solver's `rtol`. Slopes may be off by
            100 times this. It is needed only if the noise cannot be measured.
        max_examples: how many sets of inputs the search may try. Thresholds and long axes come after the first 56.

    Raises:
        GradientMismatch: a derivative is wrong, or a rule raises on inputs that `f` accepts.
        Inconclusive: no slope could be measured, or `f` is not deterministic. Inside a Hypothesis test, an example
            with no slope to measure is not an error.
    """
    __tracebackhide__ = True
    if not callable(f):
        hint = f" For an op, write check_op({f!r})." if isinstance(f, str) else ""
        raise TypeError(f"check_gradient takes a function and its arguments, not a {type(f).__name__}.{hint}")
    if reference is not None and not callable(reference):
        raise TypeError(f"reference is a function of the same arguments, not a {type(reference).__name__}")
    name, call = name_of(f), Call(f, reference)
    searcher = _search(call.subject, name, order, forward, batching, noise, seed)
    if reference is None:
        searcher.is_at_fault = partial(has_faulty_rule, searcher)
    with isolated():
        args = without_torch(args)
        leaves, structure = flatten_any(args)
        if any(isinstance(x, st.SearchStrategy) and x not in SLOTS for x in leaves):
            drawn = st.tuples(*[x if isinstance(x, st.SearchStrategy) else st.just(x) for x in leaves])
            count = CASES if max_examples is None else max_examples
            failure = _over_strategy(call, searcher, drawn.map(structure.unflatten), count)
        else:
            count = CASES + AIMED if max_examples is None else max_examples
            failure = _over_examples(call, searcher, args, search, count)
        if (failure := failure or searcher.when_empty) is None:
            return _concluded(searcher)
        arguments = failure.case.context.arguments(failure.case.arrays)
        options = [] if reference is None else [f"reference={name_of(reference, 'reference')}"]
        options += [*_options(failure, searcher), "search=False"]
        code = f"check_gradient({', '.join([name, *map(literal, arguments), *options])})"
        with call.preserving(failure.case):
            blamed = culprit(failure if failure.long else failure.original or failure, searcher)
            error = mismatch(failure, searcher, blamed, arguments, call.labels(failure.case), code)
    raise error


def _prepare(call: Call, searcher: Search, case: Case) -> None:
    """Learn about the function from a case that it accepts."""
    call.discover(case)
    name, subject = searcher.report.name, call.subject(case)
    if not any(map(inexact, subject.inputs)):
        raise TypeError(f"{name} has no float argument or Variable to differentiate. Pass floats, such as 1.0.")
    with Meter() as meter:
        outputs = subject.run()
    if not any(map(inexact, outputs)):
        raise Inconclusive(f"{name} returns no floats, so it has no gradient to check")
    searcher.op_limit = 50 * meter.count + 2000
    require_repeatable(subject, name)


def _over_examples(call: Call, searcher: Search, args: tuple[Any, ...], search: bool, count: int) -> Failure | None:
    """Search from example arguments and `tensors` descriptions."""
    leaves = flatten_any(args)[0]
    described = any(isinstance(x, st.SearchStrategy) for x in leaves)
    if all(type(x) is int for x in leaves):  # as in `ad.grad(f)(3)`
        args = tree_map(float, args)
        leaves = flatten_any(args)[0]
    slots = [
        SLOTS[x] if isinstance(x, st.SearchStrategy) else Slot.like(as_tensor(x).numpy(), fixed=not search)
        for x in leaves
        if isinstance(x, st.SearchStrategy) or is_array(x)
    ]
    first = case_of(tree_map(lambda x: 0.0 if isinstance(x, st.SearchStrategy) else x, args))
    rng = np.random.default_rng(searcher.report.seed)
    space = None
    if described:
        space = Family(slots, first.context, searcher.accepts, rng)
        if not space.shapes:
            return None
        first = first._replace(arrays=[slot.typical(s, rng) for slot, s in zip(slots, space.roomy[0], strict=True)])
    with call.preserving(first):
        _prepare(call, searcher, first)
        failure = searcher.attempt(first, given=not described, modes=True)
        if not slots or not (search or described):
            return failure
        space = space or Family(slots, first.context, searcher.accepts, rng)
        failure = failure or searcher.sweep(space, count)
        return failure and searcher.shrunk(failure, space)


def _over_strategy(call: Call, searcher: Search, strategy: st.SearchStrategy, count: int) -> Failure | None:
    """Let Hypothesis draw and shrink: only it knows what the strategy allows."""
    prepared = False

    def examine(args: tuple[Any, ...]) -> Failure | None:
        nonlocal prepared
        case = case_of(args)
        with call.preserving(case, searcher.call_limit):
            if not prepared and searcher.accepts(case):
                _prepare(call, searcher, case)
                prepared = True
            return searcher.attempt(case, modes=searcher.report.cases % 8 == 0)

    return smallest(strategy, examine, count, searcher.report.seed)


def _over_spaces(searcher: Search, spaces: Iterator[Space], count: int) -> Failure | None:
    name, seed = searcher.report.name, searcher.report.seed
    for index, space in enumerate(spaces):
        case = space.draw(REGIMES[1], np.random.default_rng(seed), 0)
        if case and searcher.accepts(case):
            require_repeatable(searcher.subject_of(case), name)
        if failure := searcher.sweep(space, min(count, CASES) // 2 if index else count, offset=19 * index + seed):
            return searcher.shrunk(failure, space)
    return None


def check_op(
    name: str,
    *,
    attrs: dict[str, Any] | None = None,
    domain: Bounds | Sequence[Bounds] | None = None,
    shapes: Sequence[Any] | None = None,
    dtypes: Sequence[Any] | None = None,
    inputs: Sequence[Any] | None = None,
    order: int = 2,
    forward: bool = True,
    batching: bool = True,
    noise: float = 0.0,
    max_examples: int | None = None,
    seed: int = 0,
) -> Report:
    """Check a registered op as `check_gradient` does, on shapes, dtypes and values chosen from its schema.

    An op that is not differentiable has only its batching checked.

    Args:
        attrs: the op's attrs.
        domain: open bounds `(low, high)` on the inputs, with None for no bound; or one such pair per input.
        shapes: one shape per input, for an op that is meant for only some of the shapes that its kernel accepts.
        dtypes: by default float64 and float32, and complex128 if the op's built-in rule covers it.
        inputs: check at these arrays only.
        max_examples: how many sets of inputs to try in the first dtype. The others get half as many, up to 28.
    """
    __tracebackhide__ = True
    schema = op_schema(name)
    searcher = _search(partial(op_subject, schema), name, order, forward, batching, noise, seed)
    if not schema.differentiable:
        searcher.order = 0
    with isolated():
        if inputs is not None:
            case = Case([as_tensor(x).numpy() for x in inputs], dict(attrs or {}))
            require_repeatable(op_subject(schema, case), name)
            failure = searcher.examine(case, given=True, modes=True)
        else:
            spaces = op_spaces(schema, searcher.accepts, attrs, domain, shapes, dtypes, seed)
            failure = _over_spaces(searcher, spaces, CASES + AIMED if max_examples is None else max_examples)
        if (failure := failure or searcher.when_empty) is None:
            return _concluded(searcher, "order 1" if schema.differentiable else "batching")
        arrays = failure.case.arrays
        options = [f"attrs={failure.case.context!r}"] * bool(failure.case.context)
        options += [f"inputs={literal(list(arrays))}", *_options(failure, searcher)]
        labels = [f"input {index}" for index in range(len(arrays))]
        code = f"check_op({name!r}, {', '.join(options)})"
        error = mismatch(failure, searcher, Culprit(name, "", None), tuple(arrays), labels, code)
    raise error
