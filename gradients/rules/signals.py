from gradients.registry import Op, register_gradient
from tape import ops
from tape.recorder.tensor import Tensor


@register_gradient("SlidingDots")
def sliding_dots(op: Op, grad: Tensor) -> tuple[Tensor, Tensor]:
    long, short = op.inputs
    # A full convolution, in which the shorter of the two slides.
    fixed, sliding = sorted([grad, ops.conj(short)], key=lambda x: -x.shape[-1])
    reach = sliding.shape[-1] - 1
    spread = ops.sliding_dots(ops.pad(fixed, [(reach, reach)]), ops.flip(sliding, -1))
    return ops.sum_to(spread, long.shape), ops.sum_to(ops.sliding_dots(ops.conj(long), grad), short.shape)
