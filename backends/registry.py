"""How kernels are registered, and how one is bound to a signature.

A kernel is written once, against `xp`: `numpy` or `jax.numpy`. It gets its operands in the dtypes that
the schema names and returns the schema's dtype. Half-precision operands reach it as float32.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tape import ops as ops  # defines the schemas that kernels are registered under
from tape.ir.schema import SCHEMAS, Schema, Signature
from tape.ir.types import HALVES, float32

Array = Any
Bound = Callable[..., Any]
Binder = Callable[[Any, Signature], Bound]
F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

NUMPY, XLA = "numpy", "xla"
_dtype, _itemsize = attrgetter("dtype"), attrgetter("itemsize")


@dataclass(eq=False)
class Kernel:
    """An op's implementation on one backend.

    Attributes:
        binder: `(xp, signature)` to a function of the operands.
        passes: about how many NumPy calls over its operands it makes, for the planner's estimates. For an op that
            holds a graph and has no `length`, about how many times it runs that.
        halves: it takes float16 and bfloat16 as they are.
        host: it is Python code, which an XLA program has to call back.
        library: XLA is no faster on a large array, as when both call LAPACK.
        scratch: `(signature)` to the bytes of its temporaries on NumPy, if those can dwarf its operands.
        in_blocks: if it is elementwise, NumPy may run it on a large array a block at a time.
        lag: the microseconds for each element of its first operand by which it is slower on XLA than on NumPy.
        any_size: how it runs at new sizes without being bound again: the kernel as `(xp, *operands, **attrs)`, or
            True if what `binder` gives at one size is right at any other. A ufunc needs neither. For a `Write`, the
            function stands for its `locate`.
        range_check: it fails just when it would on the least or the greatest element of its one operand, on either
            backend. A device can then report the failure later, from those two.
    """

    binder: Binder
    passes: float = 1
    halves: bool = False
    host: bool = False
    library: bool = False
    scratch: Callable[[Signature], int] | None = None
    in_blocks: bool = True
    lag: float = 0
    any_size: Bound | bool = False
    range_check: bool = False


def binder(*names: str | Schema, backend: str | None = None, **traits: Any) -> Callable[[F], F]:
    """Register `(xp, signature) -> function`, for a kernel that can do some of its work ahead of time."""

    def register(function: F) -> F:
        for name in names:
            kernels = (SCHEMAS[name] if isinstance(name, str) else name).kernels
            if backend is None:  # a backend's own kernel wins, whichever was registered first
                kernels.setdefault(NUMPY, Kernel(function, **traits))
                kernels.setdefault(XLA, Kernel(function, **traits))
            else:
                kernels[backend] = Kernel(function, **traits)
        return function

    return register


def kernel(*names: str | Schema, backend: str | None = None, **traits: Any) -> Callable[[F], F]:
    """Register `(xp, *operands, **attrs) -> result`."""

    def register(function: F) -> F:
        def bind_attrs(xp: Any, signature: Signature) -> Bound:
            return partial(function, xp, **{name: value for name, value in signature.attrs.items() if name != "line"})

        binder(*names, backend=backend, any_size=function, **traits)(bind_attrs)
        return function

    return register


def same_name(backend: str | None = None, **functions: str) -> None:
    """Register ops that are one function of `xp`, as `Op="function"`."""
    for name, function in functions.items():
        binder(name, backend=backend)(partial(_attribute, function))


def _attribute(function: str, xp: Any, signature: Signature) -> Bound:
    return getattr(xp, function)


def bind(signature: Signature, backend: str) -> Bound:
    """Specialise an op's kernel to a signature: a function from its inputs to its result, casts included."""
    function = signature.schema.kernels[backend].binder(np if backend == NUMPY else jnp, signature)
    return with_casts(function, signature, backend)


def with_casts(function: Bound, signature: Signature, backend: str) -> Bound:
    """A kernel that first casts its operands to the dtypes that it takes, if any needs that."""
    given = tuple(map(_dtype, signature.inputs))
    if given == signature.operands and 2 not in map(_itemsize, (*given, *map(_dtype, signature.outputs))):
        return function  # the usual case, found in a third of the time
    as_given = signature.schema.kernels[backend].halves or signature.schema.kind == "movement"
    dtypes = [float32 if dtype in HALVES and not as_given else dtype for dtype in signature.operands]
    casts = [None if type_.dtype == dtype else dtype for type_, dtype in zip(signature.inputs, dtypes, strict=True)]
    narrow = not as_given and any(type_.dtype in HALVES for type_ in signature.outputs)
    if not narrow and all(cast is None for cast in casts):
        return function

    def casting(*operands: Array) -> Any:
        result = function(*[x if cast is None else x.astype(cast) for x, cast in zip(operands, casts, strict=True)])
        return conformed(result, signature) if narrow else result

    return casting


def conformed(result: Any, signature: Signature) -> Any:
    """A result in the signature's dtypes."""
    if signature.items is None:
        return result if result.dtype == signature.type.dtype else result.astype(signature.type.dtype)
    return tuple(x if x.dtype == t.dtype else x.astype(t.dtype) for x, t in zip(result, signature.type, strict=True))


def calls_back(op: Signature) -> bool:
    """Whether an XLA program has to call Python for this op."""
    return XLA in op.schema.kernels and op.schema.kernels[XLA].host


def can_fail(op: Signature) -> bool:
    """Whether the op itself, apart from any graphs in it, can clear an XLA program's error flag."""
    return op.can_fail or calls_back(op)


class _Lowering(threading.local):
    """What kernels may know of the XLA program that this thread is building."""

    ok: Any = None  # its error flag: whether every check so far holds, or None if it has no checks
    platform: str | None = None  # what it will run on; None if it is exported, or is part of one of JAX's
    loops = 0  # how many loops the op being lowered is inside
    barriers = 0  # how many optimisation barriers it has
    barrier_bytes = 0  # and how much goes through them
    barrier_in_loop = False


lowering = _Lowering()


@contextmanager
def lowering_for(platform: str) -> Iterator[None]:
    outer, lowering.platform = lowering.platform, platform
    try:
        yield
    finally:
        lowering.platform = outer


def barrier(arrays: T) -> T:
    """The same arrays, which XLA will not fuse with what makes them."""
    lowering.barriers += 1
    if lowering.platform is not None:
        lowering.barrier_bytes += sum(x.nbytes for x in jax.tree.leaves(arrays))
    lowering.barrier_in_loop |= lowering.loops > 0
    return lax.optimization_barrier(arrays)


def apart(xp: Any, x: Array) -> Array:
    """`barrier`, for a kernel that also runs on NumPy, which fuses nothing."""
    return x if xp is np else barrier(x)


def by_platform(default: Bound, *, cpu: Bound | None = None, tpu: Bound | None = None) -> Bound:
    """One of several formulations, by the platform being lowered for. They give equal types, and have no checks.

    A tensor's device does not tell: host ops join a device's program, and an exported program is for several.
    """
    special = {platform: function for platform, function in (("cpu", cpu), ("tpu", tpu)) if function is not None}

    def chosen(*operands: Array) -> Any:
        if lowering.platform is None:
            return lax.platform_dependent(*operands, default=default, **special)
        return special.get(lowering.platform, default)(*operands)

    return chosen if special else default


def require(xp: Any, holds: Array, error: Callable[[], Exception]) -> None:
    """Fail unless every element holds. XLA only clears the error flag, and NumPy then runs again to raise."""
    if xp is not np:
        lowering.ok = xp.all(holds) if lowering.ok is None else lowering.ok & xp.all(holds)
    elif not np.all(holds):
        raise error()
