from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from backends.constants import constant_bytes
from backends.numpy.plan import Plan
from backends.passes.optimise import optimised
from backends.registry import NUMPY, XLA, Array, Bound, barrier, binder, can_fail, kernel, lowering
from backends.xla.lowering import lower, with_flag
from tape.cache import Cache, graph_weight, shared_cache
from tape.ir.graph import Graph
from tape.ir.schema import Signature

# A plan holds folded masks, so it is kept here and not in the kernel, which lives as long as its signature.
_plans: Cache[Plan] = shared_cache("loop bodies on NumPy")


def _plan(graph: Graph) -> Plan:
    plan = _plans.get(graph)
    if plan is None:
        lean = optimised(graph)
        plan = _plans.put(graph, Plan(lean), graph_weight(len(graph.nodes) + len(lean.nodes), constant_bytes(lean)))
    return plan


def _flag(xp: Any, signature: Signature) -> Array:
    """The flag that a loop or branch starts with: None if nothing inside can lower it."""
    inner = [inner for graph in signature.graphs for inner in graph.signatures()]
    if not any(map(can_fail, inner)):
        return None
    return xp.array(True) if lowering.ok is None else lowering.ok


def _finish(ok: Array, results: Any) -> tuple[Array, ...]:
    if ok is not None:
        lowering.ok = ok
    return tuple(results)


def _lowerer(graph: Graph) -> Callable[..., tuple[Array, list[Array]]]:
    graph = optimised(graph)

    def lowered(ok: Array, *arguments: Array) -> tuple[Array, list[Array]]:
        lowering.loops += 1
        try:
            after, results = with_flag(lower, ok, graph, arguments)
        finally:
            lowering.loops -= 1
        return None if ok is None else after, results

    return lowered


@binder("Scan", backend=NUMPY, halves=True)
def scan_on_numpy(xp: Any, signature: Signature) -> Bound:
    attrs = signature.attrs
    count, length = attrs["carries"], attrs["length"]

    def loop(*inputs: Array) -> tuple[Array, ...]:
        body = _plan(attrs["body"])
        state, sliced, fixed = (
            list(inputs[:count]),
            inputs[count : count + attrs["sliced"]],
            inputs[count + attrs["sliced"] :],
        )
        stacks = [np.empty(type_.shape, type_.dtype) for type_ in signature.type[count:]]
        for step in range(length)[:: -1 if attrs["reverse"] else 1]:
            state += [x[step, ...] for x in sliced]
            state += fixed
            state = body(state)
            for stack in reversed(stacks):
                stack[step] = state.pop()
        return (*state, *stacks)

    return loop


@binder("Scan", backend=XLA, halves=True)
def scan_on_xla(xp: Any, signature: Signature) -> Bound:
    attrs = signature.attrs
    body, count, end = _lowerer(attrs["body"]), attrs["carries"], attrs["carries"] + attrs["sliced"]

    def loop(*inputs: Array) -> tuple[Array, ...]:
        def step(state: Any, xs: Any) -> Any:
            ok, results = body(state[0], *state[1], *xs, *inputs[end:])
            return (ok, results[:count]), results[count:]

        start = (_flag(xp, signature), list(inputs[:count]))
        length = None if end > count else attrs["length"]  # JAX takes an unknown one only from the arrays
        (ok, carries), stacks = lax.scan(step, start, inputs[count:end], length, attrs["reverse"])
        return _finish(ok, [*carries, *stacks])

    return loop


@binder("If", backend=NUMPY, halves=True)
def cond_on_numpy(xp: Any, signature: Signature) -> Bound:
    if_true, if_false = signature.attrs["if_true"], signature.attrs["if_false"]
    return lambda predicate, *operands: tuple(_plan(if_true if predicate else if_false)(list(operands)))


@binder("If", backend=XLA, halves=True)
def cond_on_xla(xp: Any, signature: Signature) -> Bound:
    if_true, if_false = _lowerer(signature.attrs["if_true"]), _lowerer(signature.attrs["if_false"])
    return lambda predicate, *operands: _finish(
        *lax.cond(predicate, if_true, if_false, _flag(xp, signature), *operands)
    )


@binder("While", backend=NUMPY, halves=True)
def while_on_numpy(xp: Any, signature: Signature) -> Bound:
    attrs, count = signature.attrs, len(signature.type)

    def loop(*inputs: Array) -> tuple[Array, ...]:
        keep_going, body, state = _plan(attrs["keep_going"]), _plan(attrs["body"]), list(inputs[:count])
        while keep_going([*state, *inputs[count:]])[0]:
            state += inputs[count:]
            state = body(state)
        return tuple(state)

    return loop


@binder("While", backend=XLA, halves=True)
def while_on_xla(xp: Any, signature: Signature) -> Bound:
    keep_going, body = _lowerer(signature.attrs["keep_going"]), _lowerer(signature.attrs["body"])
    count = len(signature.type)

    def loop(*inputs: Array) -> tuple[Array, ...]:
        # The test is made at the end of each step, where its checks and prints can reach the flag.
        def tested(ok: Array, carries: list[Array]) -> Any:
            ok, (going,) = keep_going(ok, *carries, *inputs[count:])
            return ok, carries, going if ok is None else going & ok

        start = tested(_flag(xp, signature), list(inputs[:count]))
        ok, carries, _ = lax.while_loop(lambda s: s[2], lambda s: tested(*body(s[0], *s[1], *inputs[count:])), start)
        return _finish(ok, carries)

    return loop


@kernel("After")
def after(xp: Any, x: Array, *others: Array) -> Array:
    return x if xp is np else barrier((x, *others))[0]


@kernel("Print", host=True, halves=True)
def print_(xp: Any, *values: Array, format: Callable[..., str]) -> Array:
    print(format(*values))
    return np.array(True)
