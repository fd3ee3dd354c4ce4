"""The planner's estimates, in microseconds. They depend on counts and sizes, never on the clock."""

import math
from collections.abc import Sequence
from typing import Any

from backends.registry import NUMPY, XLA
from tape.ir.graph import Graph
from tape.ir.schema import INPUT, ITEM, Schema, Signature
from tape.ir.types import HOST
from tape.ops.control import WHILE
from tape.ops.indexing import SLICE_UPDATE
from tape.ops.linalg import CHOLESKY, COFACTORS, DET, EXPM, INV, LOGM, LU, SLOGDET, SOLVE, SQRTM, TRIANGULAR_SOLVE
from tape.ops.linalg_factors import EIG, EIGH, LYAPUNOV, PINV, POLAR, QR, SVD
from tape.ops.products import MATMUL
from tape.recorder.tracing import CONSTANT

NUMPY_CALL, SCALAR_CALL = 0.75, 0.25  # an op on arrays, and arithmetic on NumPy's scalars
NUMPY_BYTE = 4e-5  # moving a byte through NumPy, beyond what a fused loop takes
MAX_PASSES, CACHED_BYTES = 4, 1 << 13  # later passes, and an op's first bytes, are in the cache
ACCELERATOR_BYTE = 4e-3  # the same where XLA has an accelerator, from which NumPy must also fetch the data
XLA_CALL, XLA_ARRAY, XLA_CALLBACK = 15.0, 0.3, 100.0
XLA_OUTPUT = 1.5  # more for each result past the first few
XLA_BYTE = 4e-5  # of an input or output, which goes to another core and is not written in place
XLA_HAND_OFF, INLINE_ELEMENTS = 30.0, 1000  # XLA passes all but the smallest programs to another thread
XLA_PRODUCT, PRODUCT_BYTES = 4.0, 1 << 12  # and each matrix product above this size too
XLA_WAKING, WAKING_BYTES, WAKINGS = 25.0, 1 << 16, 8  # a larger one wakes the pool, which after a few stays awake
COMPILE, COMPILE_NODE = 80_000.0, 4000.0
COMPILE_LOOP, LOOP_BYTES = 4000.0, 1 << 16  # more for each op that is large enough to be vectorised and unrolled
COMPILE_ARRAY, FEW_ARRAYS = 8000.0, 32  # for each argument, result and operand of a long join, past the first few
MIN_JOINED = 8  # NumPy joins this many inputs before the call
JIT_WAIT, JIT_RUNS = 10e6, 1000  # `jit` compiles at once if it takes no longer than this, or pays in this many runs
MAX_RISK = 10e6  # the most by which the time of compiling may exceed the time that was lost on NumPy
# A program is compiled once the time that it has lost on NumPy reaches a share of the compile time. The estimates
# favour compiling, so the share starts above 1. Code that has run often tends to go on, so it then falls.
SHARES = ((0, 2.0), (32, 0.35), (1000, 0.1))
DEVICE_SHARES = ((0, 1.0), *SHARES[1:])  # there NumPy must also fetch the data, which is a sure loss
SHARING_ERROR = 1.0  # sharing data and work with XLA's threads can cost this much more again than is estimated
TRAFFIC_MARGIN = 2  # XLA's count of bytes is rough, and much of what it counts stays in the cache
UNPLANNED_BYTES = 8 << 20  # without a plan, no temporary is freed before the end
OPTIMISE_NODE, OPTIMISE_RUNS = 20.0, 16  # a graph is optimised once it has lost this much per node, or run this often
SHARED_RUNS = 64  # of one size in its family's program. A program of its own takes about that many to pay.
CODEGEN_RUNS = 128
# The ops that call LAPACK, and the multiplications for each matrix at which it uses threads that do not pay.
LAPACK = {CHOLESKY, COFACTORS, DET, EXPM, INV, LOGM, LU, SLOGDET, SOLVE, SQRTM, TRIANGULAR_SOLVE}
LAPACK |= {EIG, EIGH, LYAPUNOV, PINV, POLAR, QR, SVD}
FUTILE_THREADS = range(1 << 13, 1 << 28)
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
        steps = WHILE_STEPS if schema is WHILE else signature.attrs.get("length", kernel.passes)
        return steps * sum(5 * NUMPY_CALL + sum(op_saving(node[0]) for node in g.nodes) for g in signature.graphs)
    sizes = [type_.nbytes for type_ in (*signature.inputs, *signature.outputs)]
    if schema.kind == "movement":  # a view costs nothing, and indexing touches only the part that it names
        sizes = sizes[1:-1] if schema.writes else sizes[-1:] if schema.selects else []
    if _is_on_device(signature):
        return kernel.passes * (NUMPY_CALL + ACCELERATOR_BYTE * sum(sizes))
    if XLA in schema.kernels and (lag := schema.kernels[XLA].lag):
        return kernel.passes * NUMPY_CALL - lag * signature.inputs[0].size
    if schema.operator and kernel.passes == 1 and not signature.type.ndim and signature.type.inexact:
        return SCALAR_CALL
    hand_off = XLA_PRODUCT if schema is MATMUL and sum(sizes) > PRODUCT_BYTES else 0
    traffic = 0 if kernel.library else min(kernel.passes, MAX_PASSES) * max(sum(sizes) - CACHED_BYTES, 0)
    traffic += kernel.scratch(signature) if kernel.scratch else 0
    return kernel.passes * NUMPY_CALL + NUMPY_BYTE * traffic - hand_off


def lapack_work(schema: Schema, operands: Sequence[Any]) -> int:
    """About how many multiplications LAPACK does for each of an op's matrices. Operands are arrays or their types."""
    if schema not in LAPACK:
        return 0
    rows, columns = operands[0].shape[-2:]
    if schema not in (SOLVE, TRIANGULAR_SOLVE):
        return rows * columns * min(rows, columns)
    right = operands[1].shape[-1] if operands[1].ndim > 1 else 1
    return rows * columns * max(right, rows if schema is SOLVE and len(operands) == 2 else 1)


def saving(graph: Graph) -> float:
    """How much longer one run of a graph takes on NumPy than on XLA."""
    arrays = [node[0] for node in graph.nodes[: graph.arity] if node[0].schema is INPUT]
    arrays += [graph.nodes[position][0] for position in graph.outputs]
    call = XLA_CALL + XLA_ARRAY * len(arrays) + XLA_OUTPUT * max(len(graph.outputs) - FEW_ARRAYS, 0)
    call += 0 if runs_inline(graph) else XLA_HAND_OFF
    sharing = XLA_BYTE * sum(op.nbytes for op in arrays if op.type.device == HOST)
    products = [node[0] for node in graph.body if node[0].schema is MATMUL and node[0].type.device == HOST]
    sharing += XLA_WAKING * min(WAKINGS, sum(op.nbytes + op.inputs[0].nbytes > WAKING_BYTES for op in products))
    gain = sum([op_saving(node[0]) for node in graph.body]) + ACCELERATOR_BYTE * _transferred(graph)
    net = gain - call - sharing
    return net if net > SHARING_ERROR * sharing else min(net, 0)


def _transferred(graph: Graph) -> int:
    """The bytes that only NumPy moves for a device's views and slices: the whole operand down, and the result up."""
    nodes = graph.nodes
    moves = {p for p, node in enumerate(nodes) if node[0].schema.kind == "movement" and _is_on_device(node[0])}
    inputs = {operand for p in moves for operand in nodes[p][1:] if operand < graph.arity}
    return sum(nodes[p][0].nbytes for p in inputs | moves.intersection(graph.outputs) if _is_on_device(nodes[p][0]))


def _is_on_device(op: Signature) -> bool:
    return op.outputs[0].device != HOST


def runs_inline(graph: Graph) -> bool:
    """Whether XLA would run a graph on the caller's thread."""
    return sum(type_.size for node in graph.body for type_ in node[0].outputs) < INLINE_ELEMENTS


def compile_time(graph: Graph) -> float:
    """Operands of a long join that are inputs cost nothing, since they are joined before the call."""
    ops = [op for op in graph.signatures() if op.schema not in (CONSTANT, ITEM)]
    nodes = sum(COMPILE_NODE + COMPILE_LOOP * (op.nbytes >= LOOP_BYTES) for op in ops)
    passed = {p for node in graph.body for p in node[1:] if p >= graph.arity or len(node) <= MIN_JOINED}
    arrays = sum(p < graph.arity and graph.nodes[p][0].schema is INPUT for p in passed) + len(graph.outputs)
    arrays += sum(p >= graph.arity for node in graph.body for p in node[1:][MIN_JOINED:])
    return COMPILE + COMPILE_ARRAY * max(arrays - FEW_ARRAYS, 0) + nodes


def excess_traffic(graph: Graph, written: float) -> float:
    """The time that an executable loses if it writes this many bytes, and NumPy would write fewer for its graph.

    XLA's cost analysis counts the body of a loop once, and so does this.
    """
    expected = sum(map(_written, graph.signatures())) + sum(type_.nbytes for type_ in graph.output_types)
    return 2 * XLA_BYTE * max(written - TRAFFIC_MARGIN * expected, 0)


def _written(op: Signature) -> float:
    """The bytes that NumPy writes for an op. As in XLA's count, a scatter writes its whole table."""
    if op.schema is SLICE_UPDATE:
        return op.inputs[1].nbytes
    if (kernel := op.schema.kernels.get(NUMPY)) is None:
        return 0
    largest = max(op.nbytes, 0 if op.schema.reads_part else sum(type_.nbytes for type_ in op.inputs))
    return max(kernel.passes, 1) * largest + (kernel.scratch(op) if kernel.scratch else 0)


def runs_on_numpy(cost: float, saving: float, on_device: bool = False) -> float:
    """How many runs a program gets before it is compiled, if that takes `cost` and gains `saving` on each run."""
    if saving <= 0:
        return math.inf
    shares = DEVICE_SHARES if on_device else SHARES
    return min(max(runs, max(share * cost, cost - MAX_RISK) // saving) for runs, share in shares)
