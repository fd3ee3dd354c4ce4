"""Running SciPy's solvers on tensors' values and on users' functions. No tape follows what they find.

Outside a trace, a solver calls the user's Python, which may branch on values. Inside one it runs later, so each
function is traced first, and the solver calls the graph.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import scipy

from autodiff.dispatch.refusals import followed, holds_tensors, refusal
from backends.kernels.evaluator import evaluator
from tape import ops
from tape.errors import TraceError, user_line
from tape.ir.types import Type, bool_, complex128, float64, int64, type_of
from tape.ops.implicit import HOST_SOLVE
from tape.ops.integrals import with_operands
from tape.recorder.listening import paused
from tape.recorder.log import thread
from tape.recorder.record import apply
from tape.recorder.tensor import Tensor
from tape.recorder.tracing import trace

Function = Callable[..., Any]
REAL, COUNT, FLAG = type_of((), float64), type_of((), int64), type_of((), bool_)


def values(x: Any) -> Any:
    """`x` with NumPy values in place of the Tensors in it."""
    if isinstance(x, Tensor):
        return x.numpy()[()]
    if isinstance(x, dict):
        return {key: values(item) for key, item in x.items()} if holds_tensors(x) else x
    if isinstance(x, list | tuple) and holds_tensors(x):
        return (list if isinstance(x, list) else tuple)(map(values, x))
    return x


def setting(x: Any, function: str, name: str) -> Any:
    """The values of an argument that a result depends on, but in which we cannot differentiate it."""
    if followed(x):
        raise refusal(function, f"its argument `{name}` cannot be a Tensor.")
    return values(x)


def doubles(x: Any) -> Tensor:
    """A new tensor in double precision, as SciPy's solvers work in."""
    x = ops.array(x)
    return ops.cast(x, complex128 if x.type.kind == "c" else float64)


def floats(*arrays: Any) -> list[Tensor]:
    """Tensors of one inexact dtype."""
    tensors = [ops.array(x) for x in arrays]
    dtype = np.result_type(*[x.dtype for x in tensors], 1.0)
    return [ops.cast(x, dtype) for x in tensors]


def at_stake(*arguments: Any) -> bool:
    """Whether a derivative may be asked for. Inside a trace, that is not yet known."""
    return thread.log.tracing or followed(*arguments)


def with_slopes(known: Tensor, approximation: Tensor) -> Tensor:
    """The first's values, and the second's derivatives."""
    return ops.stop_gradient(known) + (approximation - ops.stop_gradient(approximation))


def as_tuple(args: Any) -> tuple[Any, ...]:
    return args if isinstance(args, tuple) else (args,)


class Callback:
    """A function that may return Tensors, as one that returns their values."""

    def __init__(self, function: Function) -> None:
        self.function, self.gave_tensors = function, False

    def __call__(self, *args: Any) -> Any:
        result = self.function(*args)
        if not holds_tensors(result):
            return result
        self.gave_tensors = True
        return values(result)


def graph_function(function: Function, types: Sequence[Type], name: str) -> tuple[Function, Sequence[Tensor]]:
    """A traced function as one on arrays, and its operands. It takes those first, and gives a tuple or one array."""
    several: list[bool] = []

    def flat(*arguments: Tensor) -> list[Tensor]:
        result = function(*map(ops.copy, arguments))
        several.append(isinstance(result, tuple))
        return list(map(ops.asarray, result if several[0] else [result]))

    graph, operands = with_operands(trace(flat, types, name, intercepted=True))
    compiled = cache(partial(evaluator, graph))

    def on_arrays(fixed: Sequence[Any], *arguments: Any) -> Any:
        arrays = [np.asarray(x, t.dtype).reshape(t.shape) for x, t in zip(arguments, types, strict=True)]
        results = [np.array(x)[()] for x in compiled()(*arrays, *fixed)]
        return tuple(results) if several[0] else results[0]

    return on_arrays, operands


def solved(
    name: str,
    solve: Function,
    inputs: Sequence[Any],
    fields: Mapping[str, Type],
    functions: Mapping[str, tuple[Any, ...]] | None = None,
) -> Any:
    """`solve(*values of the inputs, **functions on arrays)`, which gives a mapping.

    Each function comes with the types of its arguments. Inside a trace, the result has only `fields`, as Tensors.
    """
    functions = functions or {}
    if not thread.log.tracing:
        with paused(*thread.log.listeners):
            return solve(*map(values, inputs), **{key: Callback(f) for key, (f, *_) in functions.items()})
    tensors, traced = list(map(ops.asarray, inputs)), {}
    for key, (function, *types) in functions.items():
        on_arrays, operands = graph_function(function, types, f"{name}, inside jit or vmap,")
        traced[key] = on_arrays, slice(len(tensors), len(tensors) + len(operands))
        tensors += operands
    solver = _Deferred(solve, len(inputs), traced, dict(fields))
    results = apply(HOST_SOLVE, *tensors, solver=solver, types=tuple(fields.values()), line=user_line())
    return dict(zip(fields, results, strict=True))


@dataclass(frozen=True, eq=False)
class _Deferred:
    """What `solved` does when a traced program runs."""

    solve: Function
    count: int
    functions: dict[str, tuple[Function, slice]]
    fields: dict[str, Type]

    def __call__(self, *arrays: Any) -> tuple[list[np.ndarray], None]:
        functions = {key: partial(function, arrays[place]) for key, (function, place) in self.functions.items()}
        found = self.solve(*[np.array(x)[()] for x in arrays[: self.count]], **functions)
        return [np.reshape(found[key], type_.shape) for key, type_ in self.fields.items()], None


def eager_only(function: str, **arguments: Any) -> None:
    """Refuse, inside a trace, the arguments that are set."""
    for name, value in arguments.items():
        if thread.log.tracing and not (value is None or (isinstance(value, int) and not value)):
            raise TraceError(f"{function} does not take `{name}` inside jit or vmap. Leave it out, or call it outside.")


class Result(scipy.optimize.OptimizeResult):
    """SciPy's result. A field that depends on the solver's steps has no derivative, and is refused by name."""

    withheld: tuple[str, ...] = ()

    def withhold(self, *names: str) -> None:
        object.__setattr__(self, "withheld", tuple(name for name in names if self.pop(name, None) is not None))

    def __missing__(self, name: str) -> Any:
        if name in self.withheld:
            raise refusal(f"the result's `{name}`", "it comes from the solver's steps. Use ad.hessian or ad.jacobian.")
        raise KeyError(name)
