"""The planner's estimates, in microseconds. They depend on counts and sizes, never on the clock."""

from backends.binding import NUMPY
from tape.graph import Graph
from tape.ops.control import WHILE
from tape.schema import INPUT, ITEM, Signature
from tape.types import HOST

NUMPY_CALL = 0.7
NUMPY_BYTE = 6e-5  # moving a byte through NumPy, beyond what a fused loop takes
ACCELERATOR_BYTE = 1e-3  # the same where XLA has an accelerator, from which NumPy must also fetch the data
XLA_CALL, XLA_ARRAY, XLA_CALLBACK = 10.0, 0.7, 100.0
XLA_HAND_OFF, INLINE_ELEMENTS = 25.0, 1000  # XLA passes all but the smallest programs to another thread
COMPILE, COMPILE_NODE = 25_000.0, 400.0
COMPILE_LOOP, LOOP_BYTES = 1500.0, 1 << 16  # more for each op that is large enough to be vectorised and unrolled
UNPLANNED_RUNS = 8  # planning a light graph takes as long as this many runs without a plan lose
UNPLANNED_BYTES = 8 << 20  # without a plan, no temporary is freed before the end
TIDY_NODE, TIDY_RUNS = 20.0, 16  # a graph is optimised once it has lost this much per node, or run this often
WHILE_STEPS = 20  # a guess, since only the values know


def op_saving(signature: Signature) -> float:
    """How much longer an op takes on NumPy than inside an XLA program."""
    if signature.cost is None:
        signature.cost = _op_saving(signature)
    return signature.cost


def _op_saving(signature: Signature) -> float:
    schema = signature.schema
    if schema is ITEM or not schema.kernels:
        return 0.0
    kernel = schema.kernels[NUMPY]
    if kernel.host:
        return -XLA_CALLBACK
    if signature.graphs:
        steps = WHILE_STEPS if schema is WHILE else signature.attrs.get("length", 1)
        return steps * sum(5 * NUMPY_CALL + sum(op_saving(node[0]) for node in g.nodes) for g in signature.graphs)
    sizes = [type_.nbytes for type_ in (*signature.inputs, *signature.outputs)]
    if schema.kind == "movement":  # a view costs nothing, and indexing touches only the part that it names
        sizes = sizes[1:-1] if "add" in signature.attrs else sizes[-1:] if schema.selects else []
    per_byte = NUMPY_BYTE if signature.outputs[0].device == HOST else ACCELERATOR_BYTE
    return kernel.passes * (NUMPY_CALL + per_byte * sum(sizes))


def saving(graph: Graph) -> float:
    """How much longer one run of a graph takes on NumPy than on XLA."""
    arrays = sum(node[0].schema is INPUT for node in graph.nodes[: graph.arity]) + len(graph.outputs)
    return sum([op_saving(node[0]) for node in graph.body]) - XLA_CALL - XLA_ARRAY * arrays


def is_awkward(graph: Graph) -> bool:
    """Whether a graph is too large for XLA to run on the caller's thread, and too small to repay the hand-off."""
    elements = sum(type_.size for node in graph.body for type_ in node[0].outputs)
    return elements >= INLINE_ELEMENTS and saving(graph) < XLA_HAND_OFF


def compilation(graph: Graph) -> float:
    return COMPILE + sum(COMPILE_NODE + COMPILE_LOOP * (op.nbytes >= LOOP_BYTES) for op in graph.signatures())
