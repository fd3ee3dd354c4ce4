from gradients.registry import Op, register_gradient
from tape import ops
from tape.ir.types import real_dtype
from tape.ops.fft import ADJOINT_NORMS, FFT, IRFFT, RFFT
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor


def _weights(half: Tensor, axis: int, length: int, paired: float) -> Tensor:
    """`paired` for each bin of a half spectrum that stands for two, and 1 for those that are their own mirror."""
    bins = ops.reshaped(ops.iota(half.shape[axis]), (half.shape[axis], *[1] * (half.ndim - axis - 1)))
    return ops.where((bins == 0) | (2 * bins == length), 1, ops.constant(paired, real_dtype(half.dtype)))


@register_gradient("Fft")
def fft(op: Op, grad: Tensor) -> Tensor:
    return apply(
        FFT, grad, axes=op.attrs["axes"], norm=ADJOINT_NORMS[op.attrs["norm"]], inverse=not op.attrs["inverse"]
    )


@register_gradient("Rfft")
def rfft(op: Op, grad: Tensor) -> Tensor:
    axes, norm = op.attrs["axes"], ADJOINT_NORMS[op.attrs["norm"]]
    length = op.inputs[0].shape[axes[-1]]
    return apply(IRFFT, grad * _weights(grad, axes[-1], length, 0.5), axes=axes, norm=norm, length=length)


@register_gradient("Irfft")
def irfft(op: Op, grad: Tensor) -> Tensor:
    axes, norm = op.attrs["axes"], ADJOINT_NORMS[op.attrs["norm"]]
    half = apply(RFFT, grad, axes=axes, norm=norm)
    return half * _weights(half, axes[-1], op.attrs["length"], 2)
