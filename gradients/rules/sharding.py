from gradients.registry import RULES, Op
from tape.ops.sharding import SHARD
from tape.recorder.tensor import Tensor


def shard(op: Op, grad: Tensor) -> Tensor:
    return grad


RULES[SHARD.name] = shard
