"""`to_jax`: our function as a primitive of JAX's, whose derivatives and batches are more calls of that primitive.

`jax.custom_vjp` would forbid forward mode, and `jax.custom_jvp` a rule that is not linear, such as clipping.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir

from autodiff.interop.guests import Guest
from autodiff.transforms.calls import wraps
from autodiff.transforms.flat import mapped, pushed
from backends.devices import runtime
from backends.passes.optimise import optimised
from backends.passes.simplify import simplified
from backends.xla.lowering import lower, pinned_settings, with_flag
from gradients.flags import spread
from gradients.reverse.tape import Function, vjp_function
from tape import ops
from tape.errors import TraceError
from tape.ir.types import KINDS, as_dtype, type_of
from tape.recorder.log import separate_log
from tape.recorder.tensor import Tensor, from_numpy
from tape.recorder.tracing import trace


@dataclass(eq=False, repr=False)
class _Call:
    """The primitive's parameter."""

    function: Function
    outputs: Sequence[Any]  # JAX's abstract values
    tangent_of: tuple[Function, Sequence[bool]] | None = None  # the primal function, and which inputs have tangents

    def __call__(self, *arrays: Any) -> list[Any]:
        return _primitive().bind(*arrays, call=self) if self.outputs else []

    def __repr__(self) -> str:
        return "<autodiff function>"


def to_jax(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` as a function of JAX arrays, for `jax.grad`, `jvp`, `vmap` and `jit`, which differentiate it by our rules.

    Arguments and results may be nested. Anything else among the arguments reaches `f` as it is. Our Variables count
    as constants. As in JAX, arguments and results are 64-bit only under `jax.enable_x64`.
    """

    def converted(*args: Any, **kwargs: Any) -> Any:
        runtime.started = True
        guest = Guest(f, args, kwargs, lambda leaf: isinstance(leaf, jax.Array | np.ndarray | np.generic | Tensor))
        arrays = [jnp.asarray(np.asarray(x) if isinstance(x, Tensor) else x) for x in guest.arrays(args, kwargs)]
        types = _first_run(guest, arrays)
        for x in guest.constants:
            x._escape("ad.to_jax", "ad.stop_gradient(x)")
        outputs = [jax.core.ShapedArray(t.shape, jax.dtypes.canonicalize_dtype(t.dtype)) for t in types]

        def narrowed(*inputs: Tensor) -> list[Tensor]:
            return [ops.cast(y, aval.dtype) for y, aval in zip(guest(*inputs), outputs, strict=True)]

        return guest.result.unflatten(_Call(narrowed, outputs)(*arrays))

    return wraps(f, "to_jax", converted)


def _first_run(guest: Guest, arrays: Sequence[Any]) -> Sequence[Any]:
    """The results' types. `f` gets real values if JAX has them, and computes only what it reads."""
    values = [x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in arrays]
    if all(x is not None for x in values):
        return [y.type for y in guest(*map(from_numpy, values))]
    traced = trace(guest, list(map(_type, arrays)), "ad.to_jax under jax.jit or jax.vmap", intercepted=True)
    if traced.assigned:
        raise TraceError(
            "under jax.jit or jax.vmap, a function given to ad.to_jax cannot update a Variable or random generator "
            "from outside it. Pass the state or a seed in, and return the new state."
        )
    return traced.graph.output_types


def _type(array: Any) -> Any:
    return type_of(tuple(array.shape), as_dtype(array.dtype))


def _evaluate(*arrays: Any, call: _Call) -> list[Any]:
    with separate_log():
        results = [y.numpy() for y in call.function(*map(from_numpy, arrays))]
    with jax.enable_x64(True):
        return jax.device_put(results)


def _lower(context: Any, *operands: Any, call: _Call) -> Any:
    """Write our graph into JAX's program. Inside it, float64 stays float64 whatever JAX's setting."""
    with separate_log():
        graph, captured, _, _ = trace(call.function, list(map(_type, context.avals_in)), "jax.jit")
        constants = [x._array() for x in captured]

    def program(*arrays: Any) -> list[Any]:
        ok, results = with_flag(lower, None, optimised(simplified(graph)), [*arrays, *map(jnp.asarray, constants)])
        return results if ok is None else [_unless_failed(ok, y) for y in results]

    with pinned_settings():
        return mlir.lower_fun(program, multiple_results=True)(context, *operands)


def _unless_failed(ok: Any, y: Any) -> Any:
    """A failed check makes a float NaN. Other dtypes have no NaN, and are worth the cost of a callback."""

    def fail() -> None:
        raise ValueError("a check failed in a function given to ad.to_jax. Call it outside jax.jit to see which.")

    if KINDS[y.dtype] in "fc":
        return jnp.where(ok, y, jnp.nan)
    return jax.lax.cond(ok, lambda: y, lambda: jax.pure_callback(fail, jax.ShapeDtypeStruct(y.shape, y.dtype)))


def _carries(tangent: Any) -> bool:
    return type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> tuple[Any, Any]:
    """In reverse mode JAX only transposes the tangent's call, so our forward mode is never asked."""
    present = list(map(_carries, tangents))
    tangent = _Call(pushed(call.function, present), call.outputs, (call.function, present))
    pairs = zip(tangent(*primals, *compress(tangents, present)), call.outputs, strict=True)
    return call(*primals), [t if KINDS[y.dtype] in "fc" else ad.Zero(y.to_tangent_aval()) for t, y in pairs]


def _transpose(cotangents: Sequence[Any], *arguments: Any, call: _Call) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, arguments))
    if call.tangent_of is not None:
        function, present = call.tangent_of
        inputs, needs = arguments[: len(present)], list(map(bool, spread(linear[len(present) :], present)))
    else:  # a linear function has the same gradient everywhere
        function, needs = call.function, linear
        inputs = tuple(jnp.zeros(x.aval.shape, x.aval.dtype) if ad.is_undefined_primal(x) else x for x in arguments)
    arrived = list(map(_carries, cotangents))
    outputs = [jax.core.ShapedArray(x.aval.shape, x.aval.dtype) for x in compress(arguments, linear)]
    # JAX's complex cotangents are the conjugates of ours.
    gradients = _Call(vjp_function(function, needs, arrived), outputs)(
        *inputs, *map(jnp.conj, compress(cotangents, arrived))
    )
    return spread(list(map(jnp.conj, gradients)), linear)


def _batch(_: Any, arrays: Sequence[Any], axes: Sequence[int | None], *, call: _Call) -> tuple[Any, Any]:
    size = next((x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None), None)
    if size is None:
        return call(*arrays), [None] * len(call.outputs)
    outputs = [jax.core.ShapedArray((size, *y.shape), y.dtype) for y in call.outputs]
    return _Call(mapped(call.function, axes), outputs)(*arrays), [0] * len(outputs)


@functools.cache
def _primitive() -> Any:
    primitive = importlib.import_module("jax.extend.core").Primitive("autodiff")  # late: it adds 50 ms to an import
    primitive.multiple_results = True
    primitive.def_impl(_evaluate)
    primitive.def_abstract_eval(lambda *inputs, call: list(call.outputs))
    mlir.register_lowering(primitive, _lower)
    ad.primitive_jvps[primitive] = _differentiate
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    return primitive
