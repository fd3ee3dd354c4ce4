"""Recognising two tensors that were recorded by the same ops from the same inputs."""

import numpy as np

from tape.recorder.log import thread
from tape.recorder.tensor import Tensor


def same_expression(a: Tensor, b: Tensor) -> bool:
    """Whether two pending tensors are surely one function of all that is being differentiated or traced."""
    log = thread.log
    pending, seen = [(log.position(a._value), log.position(b._value))], set()
    while pending:
        first, second = pair = pending.pop()
        if first is None or second is None:
            return False
        if first == second or pair in seen:
            continue
        seen.add(pair)
        (op, *operands), (other, *others) = log.nodes[first], log.nodes[second]
        x, y = log.values[first], log.values[second]
        if op is not other or op.schema.user_defined:
            return False
        if not operands and not (x.data is y.data is log and op.schema.kernels):  # inputs must be equal constants
            is_new = not log.tracing or min(x.id, y.id) > log.first_id
            is_known = all(isinstance(value.data, np.ndarray | int | float) for value in (x, y))
            if not (is_new and is_known and np.array_equal(x.data, y.data)) or log.follows(x) or log.follows(y):
                return False
        pending += zip(operands, others, strict=True)
    return True
