"""`define_op`: a user's kernel as an op like any other."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodiff.extend.retirement import retire_with
from autodiff.extend.user_kernels import ProbeFailed, UserKernel
from autodiff.guards import Guards, Scope, is_observed
from autodiff.runtime.cancellation import CancellationToken
from backends.registry import NUMPY, XLA, Kernel
from tape.errors import user_line
from tape.ir.schema import SCHEMAS, Schema
from tape.ir.types import Type
from tape.recorder.log import thread
from tape.recorder.record import apply, as_tensor
from tape.recorder.tensor import Tensor

__all__ = ["define_op"]

# A kernel's branches may depend on values, so one run does not show which functions it calls. A token is meant to
# be seen as it is when the kernel runs.
SCOPE = Scope(items=20_000, assumes_calls=True, tensor_values=True, ignored=(CancellationToken,))
# A host kernel reads arrays and tensors afresh, so only the type of its result could be out of date.
HOST_SCOPE = SCOPE._replace(nbytes=1 << 16, tensor_values=False)
SCHEMA_BYTES = 1 << 16  # about what the caches hold for a schema, apart from its kernel


class _Definition:
    """A kernel, and the schemas made from it. A change in the state that it can reach makes new ones."""

    def __init__(self, kernel: UserKernel, linear: bool) -> None:
        self.name, self.kernel = kernel.name, kernel
        self.parameters = inspect.signature(functools.partial(kernel.function, None))
        kinds, starred = [p.kind for p in self.parameters.parameters.values()], inspect.Parameter.VAR_POSITIONAL
        self.arity = None if starred in kinds else sum(kind < starred for kind in kinds)
        if self.arity == 0 or "line" in self.parameters.parameters:
            raise TypeError(
                f"the kernel of {self.name} must take (xp, *inputs, *, attrs), with an input and no attr named `line`"
            )
        self.plain = self.arity == len(kinds)
        self.calls_back = False  # XLA must call the kernel back, since it has state that guards cannot follow
        self.real_inputs: list[np.ndarray] = []  # for a kernel that refuses made-up ones
        self.schema = Schema(
            self.name,
            _inference(kernel, self.real_inputs),
            kind="elementwise" if kernel.elementwise else "other",
            arity=self.arity,
            operands=kernel.operands,
            linear=linear,
            can_fail=True,
            user_defined=True,
        )
        self._freeze()

    def _freeze(self) -> None:
        function = self.kernel.function
        guards = Guards({self.name: function}, HOST_SCOPE if self.kernel.host else SCOPE)
        frozen = self.kernel.frozen()
        # A frozen kernel keeps its own variables as they are now, but not what is inside their objects.
        self.runs_at_once = guards.has_data(besides=function if frozen.function is not function else self)
        guards.close()
        self.guards = guards
        retire_with(guards, guards.size + SCHEMA_BYTES)
        self.calls_back |= guards.obstacle is not None
        self.runs_at_once |= self.calls_back
        self.schema = copy.copy(self.schema)
        self.schema.infer = _inference(frozen, self.real_inputs)
        kernel = Kernel(frozen.bind, passes=4, host=frozen.host or self.calls_back)
        self.schema.kernels = {NUMPY: kernel, XLA: kernel}
        self.variants: dict[Any, Schema] = {(): self.schema}  # by the attrs' types, since 1 == 1.0 == True
        if getattr(SCHEMAS.get(self.name), "operands", None) == self.kernel.operands:
            SCHEMAS[self.name] = self.schema

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        attrs: dict[str, Any] = {}
        if kwargs or not self.plain or len(args) != self.arity:
            try:
                bound = self.parameters.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{self.name}{self.parameters}: {error}") from None
            bound.apply_defaults()
            args, attrs = bound.args, {name: self._as_attr(name, value) for name, value in bound.kwargs.items()}
        if not self.guards.hold():
            self._freeze()
        if is_observed():
            self.guards.share(with_roots=True)
        kinds = tuple(map(_kind, attrs.values()))
        schema = self.variants.get(kinds) or self.variants.setdefault(kinds, copy.copy(self.schema))
        if self.kernel.host or self.calls_back:
            attrs["line"] = user_line()
        result = self._record(schema, args, attrs)
        if self.runs_at_once:
            thread.log.flush()
            self._accept_changes()
        return result

    def _accept_changes(self) -> None:
        """A kernel that changes its own state must really run each time, and is not frozen again for that."""
        if not self.guards.hold():
            self.guards.forget_changed()
            if not (self.kernel.host or self.calls_back):
                self.calls_back = self.runs_at_once = True
                self.schema.kernels[XLA].host = True

    def _record(self, schema: Schema, args: Sequence[Any], attrs: dict[str, Any]) -> Any:
        try:
            return apply(schema, *args, **attrs)
        except ProbeFailed as failure:
            if thread.log.tracing:
                raise failure.args[0] from None
        try:
            self.real_inputs[:] = [as_tensor(x).numpy() for x in args]
            return apply(schema, *args, **attrs)
        finally:
            self.real_inputs.clear()

    def _as_attr(self, name: str, value: Any) -> Any:
        if isinstance(value, list) or type(value) is tuple:
            return tuple(self._as_attr(name, item) for item in value)
        if isinstance(value, Tensor) or type(value).__hash__ is None:
            raise TypeError(
                f"the attr {name} of {self.name} is a {type(value).__name__}. Attrs are numbers, strings and tuples "
                "that do not change; make an array one of the positional inputs."
            )
        return value


def _inference(kernel: UserKernel, real_inputs: list[np.ndarray]) -> Callable[..., Type | tuple[Type, ...]]:
    """A schema's type rule. It does not hold the definition, which would then be freed only by the collector."""

    @functools.lru_cache(256, typed=True)
    def infer(*types: Type, **attrs: Any) -> Any:
        return kernel.result_types(types, attrs, real_inputs)

    return lambda *types, line="", **attrs: infer(*types, **attrs)  # one probe serves every line


def _kind(value: Any) -> Any:
    return tuple(map(_kind, value)) if type(value) is tuple else type(value)


def define_op(
    name: str, *, elementwise: bool = False, host: bool = False, linear: bool = False, returns: Any = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a kernel `(xp, *inputs, *, attrs)` to get a function that records it as the op `name`.

    `xp` is `numpy` or `jax.numpy`. Keyword-only parameters are attrs, a tuple is several outputs, and shapes and
    dtypes are inferred. Defining a name again replaces the kernel. Give the op a gradient with `register_gradient`.

    Args:
        elementwise: each output element depends only on the same element of the inputs, which broadcast.
        host: the kernel is any Python code, called on NumPy arrays and never compiled.
        linear: the op is linear in its inputs, so forward mode accepts rules that apply it to `grad`.
        returns: the result's `TensorSpec`, or a tuple of them; or a function from the inputs' specs and the attrs to
            that, such as `lambda a: a`. Without it, the kernel is run once on made-up inputs to find out.
    """
    if not isinstance(name, str):
        raise TypeError('define_op takes the op\'s name first: write @ad.define_op("Name") above the kernel')
    if name in SCHEMAS and not SCHEMAS[name].user_defined:
        raise ValueError(f"{name} is a built-in op. Choose another name, or change its rule with ad.register_gradient.")

    def decorate(kernel: Callable[..., Any]) -> Callable[..., Any]:
        thread.log.flush()
        definition = DEFINITIONS[name] = _Definition(UserKernel(name, kernel, elementwise, host, returns), linear)

        @functools.wraps(kernel)
        def function(*args: Any, **kwargs: Any) -> Any:
            return DEFINITIONS[name](*args, **kwargs)

        function.__signature__ = definition.parameters  # type: ignore[attr-defined]
        return function

    return decorate


DEFINITIONS: dict[str, _Definition] = {}  # so that a function from an earlier run of a cell records the new kernel
