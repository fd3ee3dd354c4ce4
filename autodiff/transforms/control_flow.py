"""Loops and branches that work on placeholders too, and printing from inside them."""

import operator
from collections.abc import Callable, Sequence
from itertools import count, zip_longest
from typing import Any, NamedTuple

import numpy as np

from autodiff.containers.structure import Structure, flatten_any
from autodiff.containers.trees import flatten, is_array, tree_map
from tape import ops
from tape.ir.graph import Builder, Graph
from tape.ir.schema import input_node
from tape.ir.symbolic_sizes import as_size
from tape.ir.types import PYTHON_SCALARS, Type, bool_, promote, type_of
from tape.ops import control
from tape.ops.aliasing import as_array
from tape.recorder.log import thread
from tape.recorder.record import apply, as_tensor, scalar
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import Traced, graph_of, replay, trace

__all__ = ["cond", "debug_print", "scan", "while_loop"]

HISTORY_BYTES = 256 << 20
FEW_STEPS = 64  # a loop with a bound up to this is faster as a scan that idles to the end, and stores every step


class _Bodies(NamedTuple):
    """Graphs from `(*state, *arguments, *fixed)` to `(*state, *results)`."""

    graphs: list[Graph]
    state: list[Tensor]  # tensors from outside that a body updates, such as Variables
    fixed: list[Tensor]
    stores: list[Callable[[Tensor], None]]  # for each tensor of the state

    def store(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Give the state its new values, and return the other results."""
        for store, value in zip(self.stores, results, strict=False):
            store(value)
        return results[len(self.state) :]


def _joined(traces: Sequence[Traced], types: Sequence[Type]) -> _Bodies:
    """Give traces the same inputs and the same state."""
    state = {x._value: x for traced in traces for x in traced.assigned}
    fixed = {x._value: x for traced in traces for x in traced.captured if x._value not in state}
    places = {value: index for index, value in enumerate([*state, *[None] * len(types), *fixed])}
    graphs = []
    for graph, captured, assigned, _ in traces:
        builder = Builder([input_node(t) for t in (*[v.type for v in state], *types, *[v.type for v in fixed])])
        results = graph.emit(
            builder, [*range(len(state), len(state) + len(types)), *[places[x._value] for x in captured]]
        )
        own = len(results) - len(assigned)
        updates = dict(zip([x._value for x in assigned], results[own:], strict=True))
        graphs.append(builder.graph([*[updates.get(value, places[value]) for value in state], *results[:own]]))
    stores = {x._value: store for each in traces for x, store in zip(each.assigned, each.stores, strict=True)}
    return _Bodies(graphs, list(state.values()), list(fixed.values()), list(stores.values()))


def _check_alike(what: str, first: tuple[Structure, Sequence[Type]], second: tuple[Structure, Sequence[Type]]) -> None:
    shown = [structure.unflatten([t.with_shape(t.shape) for t in types]) for structure, types in (first, second)]
    if first[0] != second[0] or [(t.shape, t.dtype) for t in first[1]] != [(t.shape, t.dtype) for t in second[1]]:
        raise TypeError(f"{what} must have the same nesting, shapes and dtypes, but they are {shown[0]} and {shown[1]}")


def _trace_loop(
    step: Callable[..., tuple[Any, Sequence[Tensor]]], init: Any, others: Sequence[Type], name: str
) -> tuple[Traced, list[Tensor], Structure]:
    """Trace `step(carry, *others) -> (carry, extra results)`: the trace, and the first carries in their lasting types.

    A Python number in `init` takes the dtype that a step gives it, and a carry on the host goes to a step's device.
    """
    carries, structure = flatten(init, "the initial carry")
    given = flatten_any(init)[0]
    pairs = zip(carries, given, strict=True)
    types = [type_of((), x.dtype, x.device, weak=True) if type(leaf) in PYTHON_SCALARS else x.type for x, leaf in pairs]
    returned: list[Any] = []

    def flat(*arguments: Tensor) -> list[Tensor]:
        carry, extra = step(structure.unflatten(_passed(arguments[: len(types)], given)), *arguments[len(types) :])
        results, nesting = flatten(carry, "the carry", structure)
        if nesting == structure:  # a Python number that a step returns fits the carry
            triples = zip(results, flatten_any(carry, like=structure)[0], types, strict=True)
            results = [
                _fitted(x, type_) if x.type.weak or type(leaf) in PYTHON_SCALARS else x for x, leaf, type_ in triples
            ]
        returned[:] = nesting, [x.type for x in results]
        return [*results, *extra]

    while True:
        traced = trace(flat, [*types, *others], name, intercepted=True)
        if returned[0] == structure:
            changes = zip(types, returned[1], strict=True)
            settled = [type_of(old.shape, (new if old.weak else old).dtype, new.device) for old, new in changes]
            if settled != types:
                types = settled
                continue
        _check_alike(
            f"the carry that {name}'s body takes and the one that it returns", (structure, types), (*returned,)
        )
        return (
            traced,
            [ops.move(ops.cast(x, t.dtype), t.device) for x, t in zip(carries, types, strict=True)],
            structure,
        )


def _passed(placeholders: Sequence[Tensor], leaves: Sequence[Any]) -> list[Tensor]:
    return [as_array(x) if is_array(leaf) else x for x, leaf in zip(placeholders, leaves, strict=True)]


def _in_order(tree: Any, like: Any) -> Any:
    """`tree` with its dicts in the order of those in `like`."""
    if isinstance(tree, Tensor):
        return tree
    leaves, structure = flatten_any(tree, like=flatten_any(like)[1])
    return structure.unflatten(leaves)


def _fitted(number: Tensor, type_: Type) -> Tensor:
    return ops.move(ops.cast(number, promote(type_, type_of((), number.dtype, weak=True))), type_.device)


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    checkpoint: bool | None = None,
) -> tuple[Any, Any]:
    """Loop `carry, y = body(carry, x)` over the first axis of `xs`: the last carry, and the `y`s stacked.

    The body is recorded once, so compiling takes no longer for more steps. With no `xs`, give `length`.

    Args:
        checkpoint: the gradient stores the carries of about `2 * sqrt(length)` steps, and computes the others again. By
            default it does so if storing them all would take more than 256 MB.
    """
    sliced, x_structure = flatten(xs, "xs")
    length = None if length is None else as_size(length)
    lengths = [x.shape[0] if x.ndim else None for x in sliced] + [length] * (length is not None)
    if len(set(lengths)) != 1 or lengths[0] is None or (length is not None and length < 0):
        shapes = ", ".join(str(x.type) for x in sliced) or "none"
        raise ValueError(f"scan needs one number of steps, but the arrays in xs are {shapes} and length is {length}")
    y_structure: list[Structure] = []

    def step(carry: Any, *slices: Tensor) -> tuple[Any, list[Tensor]]:
        result = body(carry, x_structure.unflatten(slices))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan's body must return a pair (carry, y). With nothing to stack, return (carry, None).")
        ys, nesting = flatten(result[1], "y", *y_structure)
        y_structure[:] = [nesting]
        return _in_order(result[0], carry), [ops.cast(y, y.dtype) for y in ys]

    if thread.log.is_inspected() and lengths[0]:
        carry, rows = _own(init), {}
        for index in range(lengths[0])[:: -1 if reverse else 1]:
            carry, rows[index] = step(carry, *[x[index] for x in sliced])
        columns = zip(*[rows[index] for index in sorted(rows)], strict=True)
        return _copies(carry, "the carry"), y_structure[0].unflatten(map(ops.stack, columns))

    slices = [x.type.with_shape(x.shape[1:]) for x in sliced]
    traced, carries, structure = _trace_loop(step, init, slices, "ad.scan")
    bodies = _joined([traced], [*[x.type for x in carries], *slices])
    first = [*bodies.state, *carries]
    if type(lengths[0]) is not int and checkpoint:
        raise ValueError("scan with checkpoint=True needs to know its number of steps")
    loop = control.nested_scan if checkpoint or (checkpoint is None and _is_long(lengths[0], first)) else control.scan
    results = bodies.store(loop(bodies.graphs[0], first, sliced, bodies.fixed, lengths[0], reverse))
    return structure.unflatten(results[: len(carries)]), y_structure[0].unflatten(results[len(carries) :])


def _is_long(length: Any, carries: Sequence[Tensor]) -> bool:
    history = length * sum(x.type.nbytes for x in carries)
    return type(history) is int and length >= 16 and history > HISTORY_BYTES


def _predicate(value: Any, name: str) -> Tensor:
    x = as_tensor(value)
    if x.size != 1:
        raise ValueError(f"{name} needs one truth value, and got {x.type}. Use ad.any, ad.all or ad.where.")
    return ops.cast(ops.reshaped(x, ()), bool_)


def _own(carry: Any) -> Any:
    """A carry that a Python loop may update. Python numbers stay as they are, to take their dtype from the body."""
    return tree_map(lambda x: x if type(x) in PYTHON_SCALARS else _passed([ops.array(x)], [x])[0], carry)


def _copies(tree: Any, what: str) -> Any:
    leaves, structure = flatten(tree, what)
    return structure.unflatten(map(ops.copy, leaves))


def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` if `pred` holds, and otherwise `if_false(*operands)`. Only one runs."""
    predicate = _predicate(pred, "cond")
    if not thread.log.tracing or not isinstance(pred, Tensor):
        return _copies((if_true if predicate else if_false)(*_own(operands)), "the branch's result")
    inputs, structure = flatten(operands, "an operand")
    pairs = zip(inputs, flatten_any(operands)[0], strict=True)
    inputs = [scalar(v, type_of((), x.dtype, weak=True)) if type(v) in PYTHON_SCALARS else x for x, v in pairs]
    types = [x.type for x in inputs]
    returned: list[tuple[Structure, list[Type]]] = []

    def traced(branch: Callable[..., Any]) -> Traced:
        def flat(*arguments: Tensor) -> list[Tensor]:
            result = branch(*structure.unflatten(_passed(arguments, flatten_any(operands)[0])))
            results, nesting = flatten(result, "the branch's result", returned[0][0] if returned else None)
            pairs = zip(results, flatten_any(result, like=nesting)[0], strict=True)
            returned.append(
                (nesting, [type_of((), x.dtype, weak=True) if type(v) in PYTHON_SCALARS else x.type for x, v in pairs])
            )
            return results

        return trace(flat, types, "ad.cond", intercepted=True)

    traces = [traced(if_true), traced(if_false)]
    (nesting, first), (other, second) = returned
    if nesting == other:  # a Python number takes the dtype of the other branch's result
        dtypes = [promote(a, b) if a.weak or b.weak else None for a, b in zip(first, second, strict=True)]
        traces = [each._replace(graph=_with_dtypes(each.graph, dtypes)) for each in traces]
    _check_alike(
        "cond's two results",
        *[(n, t.graph.output_types[: n.num_leaves]) for n, t in zip((nesting, other), traces, strict=True)],
    )
    bodies = _joined(traces, types)
    branches = dict(zip(("if_true", "if_false"), bodies.graphs, strict=True))
    return nesting.unflatten(
        bodies.store(apply(control.COND, predicate, *bodies.state, *inputs, *bodies.fixed, **branches))
    )


def _with_dtypes(graph: Graph, dtypes: Sequence[np.dtype | None]) -> Graph:
    def converted(*arguments: Tensor) -> list[Tensor]:
        results = replay(graph)(*arguments)
        return [x if dtype is None else ops.cast(x, dtype) for x, dtype in zip_longest(results, dtypes)]

    return graph if all(dtype is None for dtype in dtypes) else graph_of(converted, graph.input_types)


def while_loop(
    keep_going: Callable[[Any], Any],
    body: Callable[[Any], Any],
    init: Any,
    max_steps: int | None = None,
    *,
    truncate: bool = False,
) -> Any:
    """Repeat `carry = body(carry)` while `keep_going(carry)` holds.

    If it still holds after `max_steps` steps, that is a ValueError, or with `truncate` the end of the loop.
    Inside `jit`, `vmap` or another trace, reverse mode stores a fixed number of carries, and computes the others again.
    """
    if max_steps is not None and operator.index(max_steps) < 0:
        raise ValueError(f"max_steps cannot be negative, and is {max_steps}")
    unfinished = f"while_loop's condition still holds after max_steps={max_steps}. Raise that, or pass truncate=True"
    if not thread.log.tracing:
        carry = _own(init)
        for steps in count():
            if (truncate and steps == max_steps) or not _predicate(keep_going(carry), "while_loop"):
                break
            if steps == max_steps:
                raise ValueError(unfinished)
            carry = _in_order(body(carry), carry)
        return _copies(carry, "the carry")

    # The test's result is one more carry, so that a test that draws random numbers runs once per step.
    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        carry = _in_order(body(state[1]), state[1])
        return _predicate(keep_going(carry), "while_loop"), carry

    going = _predicate(keep_going(_own(init)), "while_loop")
    traced, carries, structure = _trace_loop(lambda state: (step(state), []), (going, init), [], "ad.while_loop")
    bodies = _joined([traced], [x.type for x in carries])
    (graph,), first = bodies.graphs, [*bodies.state, *carries]
    inputs, test = graph.nodes[: graph.arity], len(bodies.state)
    results: Sequence[Tensor]
    if max_steps is None:
        results = apply(control.WHILE, *first, *bodies.fixed, keep_going=Graph(inputs, graph.arity, [test]), body=graph)
    elif max_steps <= FEW_STEPS and not _is_long(max_steps, first):
        idle = Graph(inputs, graph.arity, range(len(first)))
        guarded = graph_of(
            lambda *xs: apply(control.COND, xs[test], *xs, if_true=graph, if_false=idle), graph.input_types
        )
        results = control.scan(guarded, first, [], bodies.fixed, max_steps)
    else:
        left = ops.filled(min(max_steps, 1 << 62), type_of((), np.dtype(np.int64)))
        types = [left.type, *graph.input_types]
        counting = graph_of(lambda left, *xs: [left - 1, *replay(graph)(*xs)], types)
        going_on = graph_of(lambda left, *xs: [xs[test] & (left > 0)], types)
        results = apply(control.WHILE, left, *first, *bodies.fixed, keep_going=going_on, body=counting)[1:]
    if max_steps is not None and not truncate:
        results = [ops.checked(x, ~results[test], unfinished) for x in results]
    return structure.unflatten(bodies.store(results))[1]


class _Format(NamedTuple):
    """`text.format` of the arrays, nested again among the texts, which are kept by their place."""

    text: str
    structure: Structure
    texts: tuple[tuple[int, str], ...]

    def __call__(self, *arrays: Any) -> str:
        leaves: list[Any] = [np.asarray(array)[()] for array in arrays]
        for place, text in self.texts:
            leaves.insert(place, text)
        args, kwargs = self.structure.unflatten(leaves)
        return self.text.format(*args, **kwargs)


def debug_print(format: str, *xs: Any, **named: Any) -> None:
    """Print `format.format(*xs, **named)` with real values, each time this line runs, even inside `jit` or `scan`."""
    leaves, structure = flatten_any((xs, named))
    inputs, _ = flatten([x for x in leaves if not isinstance(x, str)], "a value to print")
    formatter = _Format(format, structure, tuple((place, x) for place, x in enumerate(leaves) if isinstance(x, str)))
    if thread.log.tracing:
        formatter(*[np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in inputs])  # a bad format fails here
        apply(control.PRINT, *inputs, format=formatter)
    else:
        print(formatter(*[x._array() for x in inputs]))
