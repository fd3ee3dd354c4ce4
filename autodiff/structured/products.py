"""The entries of a sparse derivative, from its products with one seed per colour."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

import numpy as np

from autodiff.structured.series import expand
from backends.passes.simplify import simplified
from gradients.concrete_trace import trace_concrete
from gradients.forward.control import filled
from gradients.forward.jvp import push_forward
from gradients.jacobians import of_first
from gradients.masks import Masked
from gradients.reverse.tape import Function, pull_back
from gradients.two_forms import TwoForms
from tape import ops
from tape.errors import TraceError
from tape.ir.graph import Builder, Graph
from tape.ir.schema import Signature, input_node, signature
from tape.ir.types import HALVES, Type, float32
from tape.ops.arithmetic import CAST
from tape.ops.control import AFTER
from tape.ops.hoisting import hoisted
from tape.ops.indexing import GATHER
from tape.ops.shapes import RESHAPE
from tape.recorder.replay import call
from tape.recorder.tensor import Tensor, from_numpy
from tape.recorder.tracing import graph_of, replay
from tape.transforms.mapping import map_flat

MAX_ELEMENTS = 1 << 22  # in one node's products. Beyond that, the seeds are taken a chunk at a time.
LARGE_BYTES = 4096  # a smaller array costs XLA the same however it is stored or fused


class Problem(NamedTuple):
    """The Jacobian of a graph in its first `count` inputs, or at order 2 the Jacobian of its gradient."""

    graph: Graph
    unknowns: int
    order: int
    careful: bool = False  # each seed is its own mask, so that an infinite slope spoils no other entry
    gathers: Graph | None = None  # from the arguments to the graph's first inputs, if it has more than those

    def seed_types(self, mode: str) -> Sequence[Type]:
        outputs = mode == "reverse" and self.order == 1
        return self.graph.output_types if outputs else self.graph.input_types[: self.unknowns]

    def product(self, arguments: Sequence[Tensor], mode: str) -> Function:
        """The Jacobian times a seed, or in reverse mode a seed times the Jacobian."""
        if self.gathers is not None:
            arguments = [*replay(self.gathers)(*arguments), *arguments]
        function, point = of_first(self.graph, arguments, self.unknowns), arguments[: self.unknowns]
        every = [True] * len(point)

        def differentiated(*x: Tensor) -> Any:
            if self.order == 1:
                return function(*x)
            return pull_back(function, x, every, [ops.filled(1, self.graph.output_types[0])])

        def forward(*seeds: Tensor) -> list[Tensor]:
            if self.careful:
                return push_forward(differentiated, point, list(map(Masked, seeds, seeds)))[1]
            _, graph, inputs = trace_concrete(differentiated, point)
            return [filled(series)[1] for series in expand(graph, list(zip_longest(inputs, seeds)), 1)]

        def reverse(*seeds: Tensor) -> Any:
            return pull_back(differentiated, point, every, list(map(Masked, seeds, seeds)) if self.careful else seeds)

        return forward if mode == "forward" else reverse

    def modes(self) -> list[str]:
        """As for a dense Jacobian, complex results need forward mode and real results of complex inputs reverse."""
        if any(type_.kind == "c" for type_ in self.seed_types("reverse")):
            return ["forward"]
        return ["reverse"] if any(type_.kind == "c" for type_ in self.seed_types("forward")) else ["forward", "reverse"]


def evaluator(
    problem: Problem,
    arguments: Sequence[Tensor],
    fixed: Sequence[int] | None,
    tensors: list[Tensor],
    colours: tuple[int, int],
) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    """What needs only the seeds and the `fixed` arguments, such as a linear stencil, is computed once, here.

    Users' rules run on every call, and then `fixed` is None.
    """

    def entries(*inputs: Tensor, careful: bool = True) -> list[Tensor]:
        return _entries(problem._replace(careful=careful), inputs, colours)

    if fixed is None:
        return lambda arguments: entries(*arguments, *tensors)
    inputs = [*arguments, *tensors]
    changing = sorted(set(range(len(arguments))) - set(fixed))
    order = [*changing, *fixed, *range(len(arguments), len(inputs))]
    types = [x.type for x in inputs]
    graph = simplified(graph_of(partial(entries, careful=False), types)).pruned(order)
    before, rest = hoisted(graph, len(changing))
    constants = [inputs[index] for index in order[len(changing) :]]
    if sum(type_.size for type_ in before.output_types) <= MAX_ELEMENTS:
        graph, constants = rest, list(call(before, constants))
    graph, constants = _with_small_constants(_fenced(graph), [x._array() for x in constants])
    # Both forms take all the inputs and then the constants, and each uses its own.
    count, types = len(inputs), types + [x.type for x in constants]

    def taking(graph: Graph, places: Sequence[int]) -> Graph:
        builder = Builder(list(map(input_node, types)))
        return builder.graph(graph.emit(builder, places))

    plain = taking(graph, [*changing, *range(count, len(types))])
    callee = TwoForms(plain, lambda: taking(graph_of(entries, types[:count]), range(count)))
    return lambda arguments: call(callee, [*arguments, *tensors, *constants])


def _with_small_constants(graph: Graph, arrays: Sequence[np.ndarray]) -> tuple[Graph, list[Tensor]]:
    """The graph and its last inputs, with bytes for those that hold only small whole numbers.

    Seeds do, and what stencils make of them. Reading them as floats makes a large Jacobian take half as long again.
    """
    first, constants = graph.arity - len(arrays), []
    for array in arrays:
        with np.errstate(invalid="ignore"):
            small = array.astype(np.int8) if array.dtype.kind == "f" and array.nbytes >= LARGE_BYTES else array
        constants.append(from_numpy(small if np.array_equal(small, array) else array))
    builder = Builder([*graph.nodes[:first], *[input_node(x.type) for x in constants]])
    places = list(range(graph.arity))
    for place, (x, array) in enumerate(zip(constants, arrays, strict=True), first):
        if x.dtype != array.dtype:
            places[place] = builder.add((signature(CAST, (x.type,), dtype=array.dtype), place))
    return builder.graph(graph.emit(builder, places)), constants


def _moves_elements(op: Signature) -> bool:
    """Whether the op is a gather, or a reshape that does more than add or drop axes of size one."""
    if op.schema is not RESHAPE:
        return op.schema is GATHER
    before, after = ([size for size in type_.shape if size != 1] for type_ in (op.inputs[0], op.type))
    return before != after


def _fenced(graph: Graph) -> Graph:
    """XLA does not vectorise work that it fuses into a reshape or gather. Barriers halve a Hessian's time."""
    builder = Builder(graph.nodes[: graph.arity])
    places = list(range(graph.arity))
    for op, *operands in graph.nodes[graph.arity :]:
        operands = [places[operand] for operand in operands]
        if _moves_elements(op) and operands[0] >= graph.arity and op.inputs[0].nbytes >= LARGE_BYTES:
            operands[0] = builder.add((signature(AFTER, op.inputs[:1]), operands[0]))
        places.append(builder.add((op, *operands)))
    return builder.graph([places[position] for position in graph.outputs])


def _entries(problem: Problem, inputs: Sequence[Tensor], counts: tuple[int, int]) -> list[Tensor]:
    *arguments, column_colours, row_colours, places = inputs
    modes = zip(("forward", "reverse"), (column_colours, row_colours), counts, strict=True)
    products = [_products(problem, arguments, mode, colours, size) for mode, colours, size in modes if size]
    types = [*problem.seed_types("forward"), *problem.seed_types("reverse")]
    if not products:
        return [ops.zeros(0, np.result_type(float32, *[type_.dtype for type_ in types if type_.dtype not in HALVES]))]
    entries = ops.gather(_joined(products), [places])
    return [ops.cast(entries, float32) if entries.dtype in HALVES else entries]  # SciPy has no half precision


def _products(problem: Problem, arguments: Sequence[Tensor], mode: str, colours: Tensor, count: int) -> Tensor:
    """The product with the seed of each colour."""
    types, product = problem.seed_types(mode), problem.product(arguments, mode)
    ends = accumulate(type_.size for type_ in types)
    parts = [
        ops.reshaped(ops.slice_along(colours, 0, end - t.size, t.size), t.shape)
        for t, end in zip(types, ends, strict=True)
    ]

    def at(colour: Tensor) -> list[Tensor]:
        seeds = [ops.move(ops.cast(x == colour, t.dtype), t.device) for x, t in zip(parts, types, strict=True)]
        return [_joined(product(*seeds))]

    widest = max(type_.size for node in problem.graph.nodes for type_ in node[0].outputs)
    every = ops.cast(ops.iota(count), colours.dtype)
    try:
        return map_flat(at, [every], max(1, MAX_ELEMENTS // widest), "a sparse derivative")[0]
    except TraceError:  # a user's rule reads its `grad`
        return ops.stack([at(colour)[0] for colour in every])


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return ops.concat(parts, axis=None) if len(parts) > 1 else ops.reshaped(parts[0], (parts[0].size,))
