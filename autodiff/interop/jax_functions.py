"""`from_jax`: a function of JAX's as one of our ops, whose derivatives and batches are more such ops."""

import functools
import importlib
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autodiff.containers.trees import flatten_any
from autodiff.extend.retirement import RETIRED_BYTES, retire_with
from autodiff.guards import Guards, Scope, is_observed
from autodiff.interop.jaxprs import record_jaxpr
from autodiff.interop.static import static_key
from autodiff.transforms.calls import wraps
from backends.devices import runtime
from backends.numpy.plan import QUIET, Plan
from gradients.flags import spread
from tape import ops
from tape.cache import Cache, shared_cache
from tape.errors import GradientError, TraceError
from tape.ir.types import PYTHON_SCALARS, Type, as_dtype, complex128, float64, type_of
from tape.ops.foreign import FROM_JAX, Foreign
from tape.recorder.log import separate_log
from tape.recorder.record import apply, as_tensor, scalar
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import Traced, replay, trace

# There is no eager form to fall back on, and each trace is compiled. So an attribute that no code names causes none.
SCOPE = Scope(items=math.inf, nbytes=math.inf, named_attributes=True, tensor_values=True)

EXECUTABLE_BYTES = 1 << 20  # about what a small compiled function takes


class _Trace(NamedTuple):
    guards: Guards
    function: "_Function"
    nesting: Any
    nbytes: int


_traces: Cache[_Trace] = shared_cache(
    "JAX functions", RETIRED_BYTES
)  # in bytes. It is shared, so that wrapping again compiles nothing.


class _Mode(threading.local):
    interpreted = False


_mode = _Mode()


@contextmanager
def interpreted() -> Iterator[None]:
    """A block in which JAX's functions run on our NumPy kernels where they can, for code that meets many shapes."""
    outer, _mode.interpreted = _mode.interpreted, True
    try:
        yield
    finally:
        _mode.interpreted = outer


def from_jax(f: Callable[..., Any]) -> Callable[..., Any]:
    """A JAX function as a function of Tensors, for tapes and every transform. JAX's rules differentiate it.

    `f` is traced, as by `jax.jit`: arrays and Python floats, nested in any way, are its inputs, and other arguments
    reach it as they are. It is traced in JAX's 64-bit mode, unless its float arrays are all narrower than that.
    """
    traces: Cache[_Trace] = Cache(128)

    def converted(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten_any((args, kwargs))
        inputs = list(map(_as_input, leaves))
        given = [x for x in inputs if x is not None]
        kinds = [
            static_key(leaf) if x is None else (x.type, _generator(leaf))
            for x, leaf in zip(inputs, leaves, strict=True)
        ]
        wide = _is_wide([x.type for x in given])
        key = (static_key(f), structure, wide, *kinds)
        found = traces.get(key) or _traces.get(key)
        if found is None or found.guards.is_blind or not found.guards.hold():
            found = _traced(f, structure, leaves, inputs, wide)
            _traces.put(key, found, found.nbytes)
        if traces.get(key) is not found:
            traces.put(key, found)
        guards, function, nesting, _ = found
        if is_observed():
            guards.share()
        return nesting.unflatten(function(*map(_fitting, given, function.specs)))

    return wraps(f, "from_jax", converted)


def _generator(leaf: Any) -> Any:
    """The generator of one of JAX's random keys, or None for anything else."""
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_impl(leaf) if is_key else None


def _as_data(leaf: Any) -> Any:
    return leaf if _generator(leaf) is None else jax.random.key_data(leaf)


def _as_input(leaf: Any) -> Tensor | None:
    if type(leaf) in (float, complex):
        return scalar(leaf, type_of((), PYTHON_SCALARS[type(leaf)], weak=True))
    if isinstance(leaf, Tensor | np.ndarray | np.generic | jax.Array):
        return as_tensor(_as_data(leaf))
    return None


def _is_wide(types: Sequence[Type]) -> bool:
    """In 64-bit mode a float32 model's `jnp.zeros(3)` would be float64, so that mode is only for those who need it."""
    floats = {type_.dtype for type_ in types if type_.inexact and not type_.weak}
    return bool(jax.config.jax_enable_x64 or not floats or floats & {float64, complex128})  # type: ignore[attr-defined]


def _fitting(x: Tensor, spec: Any) -> Tensor:
    if x.type.inexact or x.dtype == spec.dtype:
        return x
    narrow = ops.cast(x, spec.dtype)
    return ops.checked(narrow, narrow == x, f"beside float32, JAX takes integers as {spec.dtype}, and one does not fit")


def _traced(
    f: Callable[..., Any], structure: Any, leaves: Sequence[Any], inputs: Sequence[Tensor | None], wide: bool
) -> _Trace:
    types, flags, nestings = [x.type for x in inputs if x is not None], [x is not None for x in inputs], []
    if any(type(type_.size) is not int for type_ in types):
        raise TraceError("a function from ad.from_jax needs every size. Give them all in the TensorSpec.")

    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = structure.unflatten(spread(map(_like, compress(leaves, flags), arrays), flags, leaves))
        results, nesting = flatten_any(f(*args, **kwargs))
        nestings.append(nesting)
        return list(map(_as_data, results))

    with jax.enable_x64(wide):
        specs = [jax.ShapeDtypeStruct(t.shape, jax.dtypes.canonicalize_dtype(t.dtype), weak_type=t.weak) for t in types]
    name = getattr(f, "__name__", "a function")
    guards = Guards(
        {name: f, "an argument": tuple(x for x, flag in zip(leaves, flags, strict=True) if not flag)}, SCOPE
    )
    with guards.observing():
        function = _Function(flat, specs, wide, name)
    guards.close()
    guards.forget_changed()
    nbytes = max(guards.size, function.nbytes)
    retire_with(guards, nbytes + EXECUTABLE_BYTES)
    return _Trace(guards, function, nestings[0], nbytes + RETIRED_BYTES // 128)


def _like(leaf: Any, array: Any) -> Any:
    return array if (generator := _generator(leaf)) is None else jax.random.wrap_key_data(array, impl=generator)


class _Function(Foreign):
    """A JAX function of a flat list of arrays, traced once. It is the op's attr."""

    def __init__(self, function: Callable[..., Sequence[Any]], specs: Sequence[Any], wide: bool, name: str) -> None:
        runtime.started = True
        self.specs, self.wide, self.name = list(specs), wide, name
        with jax.enable_x64(wide):
            self.jaxpr = jaxpr = jax.make_jaxpr(function)(*specs)
        self.run = importlib.import_module("jax.extend.core").jaxpr_as_fun(jaxpr)  # late: it adds 50 ms to an import
        self.compiled = jax.jit(self.run)
        self.nbytes = sum(getattr(constant, "nbytes", 0) for constant in jaxpr.consts)
        self.results = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in jaxpr.out_avals]
        self.outputs = tuple(type_of(y.shape, as_dtype(y.dtype)) for y in self.results)
        self.derived: dict[Hashable, _Function] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return apply(FROM_JAX, *inputs, function=self) if self.outputs else ()

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def _translation(self) -> Traced | None:
        """None if a primitive, or one of its uses, has no counterpart among our ops."""
        types = [type_of(spec.shape, as_dtype(spec.dtype)) for spec in self.specs]
        try:
            with separate_log():
                return trace(functools.partial(record_jaxpr, self.jaxpr), types)
        except Exception:  # such as a parameter that another version of JAX spells differently
            return None

    @functools.cached_property
    def _plan(self) -> Plan:
        assert self._translation is not None
        return Plan(self._translation.graph)

    def in_our_ops(self, *inputs: Tensor) -> tuple[Tensor, ...] | None:
        """The same values, recorded op by op if that can be done. They do not have JAX's rules."""
        if (traced := self._translation) is None:
            return None
        given = [ops.cast(x, as_dtype(spec.dtype)) for x, spec in zip(inputs, self.specs, strict=True)]
        return tuple(replay(traced.graph)(*given, *traced.captured))

    def kernel(self, xp: Any) -> Callable[..., tuple[Any, ...]]:
        def run(*arrays: Any) -> tuple[Any, ...]:
            arrays = tuple(xp.asarray(x, spec.dtype) for x, spec in zip(arrays, self.specs, strict=True))
            if xp is np and _mode.interpreted and self._translation is not None:
                constants = [np.asarray(x._value.data, x.dtype) for x in self._translation.captured]
                return tuple(map(np.array, QUIET.copy().run(self._plan, [*arrays, *constants])))
            if xp is np and not runtime.usable:
                raise RuntimeError("JAX cannot run in a forked process. Start processes with the 'spawn' method.")
            with jax.enable_x64(self.wide):
                results = self.compiled(*arrays) if xp is np else self.run(*arrays)
            return tuple(xp.asarray(y, type_.dtype) for y, type_ in zip(results, self.outputs, strict=True))

        return run

    def _derive(self, key: Hashable, function: Callable[..., Sequence[Any]], specs: Sequence[Any]) -> "_Function":
        return self.derived.get(key) or self.derived.setdefault(key, _Function(function, specs, self.wide, self.name))

    def _part(self, inputs: Sequence[Any], varying: Sequence[bool], kept: Sequence[bool]) -> Callable[..., list[Any]]:
        """Some of the results as a function of some of the inputs."""
        return lambda *given: list(compress(self.run(*spread(given, varying, inputs)), kept))

    def vjp(self, inputs: Sequence[Tensor], needs: Sequence[bool], grads: Sequence[Any]) -> list[Any]:
        count, arrived = len(inputs), [grad is not None for grad in grads]

        def backward(*arrays: Any) -> list[Any]:
            _, pullback = jax.vjp(self._part(arrays[:count], needs, arrived), *compress(arrays, needs))
            return list(map(jnp.conj, pullback(list(map(jnp.conj, arrays[count:])))))  # JAX's convention is conjugate

        specs = [*self.specs, *compress(self.results, arrived)]
        try:
            function = self._derive(("vjp", *needs, *arrived), backward, specs)
        except Exception as error:
            raise GradientError(f"JAX cannot differentiate {self.name} in reverse mode: {error}") from error
        return spread(function(*inputs, *compress(grads, arrived)), needs)

    def jvp(self, inputs: Sequence[Tensor], tangents: Sequence[Any]) -> list[Any]:
        count, present = len(inputs), [tangent is not None for tangent in tangents]
        inexact = [type_.inexact for type_ in self.outputs]

        def forward(*arrays: Any) -> list[Any]:
            part = self._part(arrays[:count], present, inexact)
            return jax.jvp(part, [*compress(arrays, present)], [*arrays[count:]])[1]

        def transposed(*arrays: Any) -> list[Any]:
            results, pullback = jax.vjp(self._part(arrays[:count], present, inexact), *compress(arrays, present))
            return jax.linear_transpose(pullback, results)(arrays[count:])[0]

        errors = []
        for way in (forward, transposed):  # `jax.custom_vjp` has no forward mode, but its rule may have a transpose
            try:
                function = self._derive((way.__name__, *present), way, [*self.specs, *compress(self.specs, present)])
                with jax.enable_x64(self.wide):
                    function.compiled.lower(*function.specs)  # JAX refuses no earlier
            except Exception as error:
                errors.append(error)
            else:
                return spread(function(*inputs, *compress(tangents, present)), inexact)
        raise GradientError(f"JAX cannot differentiate {self.name} in forward mode: {errors[0]}") from errors[0]

    def batch(self, inputs: Sequence[Tensor], flags: Sequence[bool]) -> Sequence[Tensor]:
        specs = [jax.ShapeDtypeStruct(x.shape, spec.dtype) for x, spec in zip(inputs, self.specs, strict=True)]
        mapped = jax.vmap(self.run, tuple(0 if flag else None for flag in flags))
        return self._derive(("batch", *flags, *[x.shape for x in inputs]), mapped, specs)(*inputs)
