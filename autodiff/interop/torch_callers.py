"""`to_torch`: our function as one of PyTorch's, with our rules for its derivatives."""

import functools
import importlib
from collections.abc import Callable
from itertools import compress
from typing import Any

from autodiff.arrays.dlpack import from_dlpack
from autodiff.interop.guests import Guest
from autodiff.transforms.calls import wraps
from autodiff.transforms.flat import mapped, pushed
from gradients.flags import spread
from gradients.reverse.tape import Function, vjp_function
from tape import ops
from tape.ir.types import HOST


def to_torch(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` as a function of PyTorch tensors, which `backward` and `torch.func` differentiate by our rules.

    Arguments and results may be nested. Anything else among the arguments reaches `f` as it is. Our Variables count
    as constants, so pass in what PyTorch should train.
    """
    torch = importlib.import_module("torch")  # not a dependency: only those who call this have it

    def converted(*args: Any, **kwargs: Any) -> Any:
        guest = Guest(f, args, kwargs, torch.is_tensor)
        results = _function(torch).apply(guest, *guest.arrays(args, kwargs))
        return guest.result.unflatten(results)

    return wraps(f, "to_torch", converted)


def _is_inexact(x: Any) -> bool:
    return x is not None and (x.is_floating_point() or x.is_complex())


@functools.cache
def _function(torch: Any) -> Any:
    """The class through which PyTorch calls a flat function. Each derivative is a call of it too, hence any order."""

    class Autodiff(torch.autograd.Function):
        @staticmethod
        def forward(function: Function, *inputs: Any) -> tuple[Any, ...]:
            given = [from_dlpack(x.detach().resolve_conj().resolve_neg().cpu()) for x in inputs]
            results = [ops.move(ops.stop_gradient(y), HOST) for y in function(*given)]
            device = next((x.device for x in inputs if x.device.type != "cpu"), "cpu")
            return tuple(torch.from_dlpack(y).to(device) for y in results)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
            ctx.function, ctx.inexact = inputs[0], list(map(_is_inexact, output))
            ctx.save_for_backward(*inputs[1:])
            ctx.save_for_forward(*inputs[1:])
            ctx.set_materialize_grads(False)  # a zero in place of None would turn an unused infinite slope into NaN
            ctx.mark_non_differentiable(*[y for y in output if not _is_inexact(y)])

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            inputs, needs, arrived = ctx.saved_tensors, ctx.needs_input_grad[1:], list(map(_is_inexact, grads))
            results = Autodiff.apply(vjp_function(ctx.function, needs, arrived), *inputs, *compress(grads, arrived))
            return None, *spread([g.to(x.device) for g, x in zip(results, compress(inputs, needs), strict=True)], needs)

        @staticmethod
        def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
            present = list(map(_is_inexact, tangents))
            results = Autodiff.apply(pushed(ctx.function, present), *ctx.saved_tensors, *compress(tangents, present))
            return tuple(t if flag else None for t, flag in zip(results, ctx.inexact, strict=True))

        @staticmethod
        def vmap(info: Any, axes: tuple[int | None, ...], function: Function, *inputs: Any) -> tuple[Any, Any]:
            results = Autodiff.apply(mapped(function, axes[1:]), *inputs)
            return results, (0,) * len(results)

    return Autodiff
