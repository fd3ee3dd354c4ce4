"""A user's kernel: finding the types of its results, and running it on either backend."""

import copy
import dis
import types
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autodiff.graphs.specs import TensorSpec
from autodiff.guards.bytecode import uses
from backends.numpy.plan import QUIET
from backends.registry import Bound
from tape.ir.schema import Signature
from tape.ir.types import HALVES, Type, as_dtype, broadcast_shapes, float32, promote, type_of
from tape.recorder.log import separate_log


class ProbeFailed(Exception):
    """The kernel refused made-up inputs. Its argument is the kernel's error."""


@dataclass(frozen=True, eq=False)
class UserKernel:
    name: str
    function: Callable[..., Any]
    elementwise: bool
    host: bool
    returns: Any = None  # see `define_op`

    def frozen(self) -> "UserKernel":
        return replace(self, function=_frozen(self.function))

    def operands(self, *types: Type) -> list[np.dtype]:
        """Floats meet in one dtype, as in arithmetic. Integer and boolean arrays stay as they are."""
        floats = [t for t in types if t.inexact or (t.weak and self.elementwise and t.kind != "b")]
        if not floats:
            return [t.dtype for t in types]
        common = promote(*floats) if any(not t.weak for t in floats) else promote(*types)
        return [common if t in floats and (t.weak or self.elementwise) else t.dtype for t in types]

    def result_types(self, types: Sequence[Type], attrs: dict[str, Any], real_inputs: Sequence[Any]) -> Any:
        """Run the kernel on NumPy, on made-up inputs unless real ones are given."""
        if self.returns is not None:
            return self._declared_types(types, attrs)
        given = self.operands(*types)
        dtypes = [float32 if dtype in HALVES else dtype for dtype in given]
        shape = broadcast_shapes(*[type_.shape for type_ in types]) if self.elementwise else None
        shapes = [(2,) if self.elementwise else type_.shape for type_ in types]
        inputs = real_inputs or [np.random.default_rng(i).uniform(0.25, 0.75, s) for i, s in enumerate(shapes)]
        inputs = [x.astype(dtype) for x, dtype in zip(inputs, dtypes, strict=True)]
        try:
            result = QUIET.copy().run(self._run, inputs, attrs)
        except Exception as error:
            error.add_note(f"The kernel of {self.name} raised this for inputs {', '.join(map(str, types))}.")
            raise (error if real_inputs else ProbeFailed(error)) from None
        results = result if isinstance(result, tuple) else (result,)
        if self.elementwise and any(x.shape != np.broadcast(*inputs, 0).shape for x in results):
            raise ValueError(f"{self.name} is declared elementwise, but its kernel changes the shape of its inputs")
        narrow = dict(zip(dtypes, given, strict=True)) if float32 not in given else {}
        outputs = tuple(
            type_of(x.shape if shape is None else shape, narrow.get(x.dtype, as_dtype(x.dtype))) for x in results
        )
        return outputs if isinstance(result, tuple) else outputs[0]

    def _declared_types(self, types: Sequence[Type], attrs: dict[str, Any]) -> Any:
        specs = [TensorSpec(type_.shape, dtype) for type_, dtype in zip(types, self.operands(*types), strict=True)]
        declared = self.returns(*specs, **attrs) if callable(self.returns) else self.returns
        results = declared if isinstance(declared, tuple | list) else [declared]
        if not results or not all(isinstance(x, TensorSpec) for x in results):
            raise TypeError(f"`returns` of {self.name} must give an ad.TensorSpec or a tuple of them, not {declared!r}")
        # A spec holds an unknown size as its name.
        sizes = {str(size): size for type_ in types for size in type_.shape}
        if odd := [size for x in results for size in x.shape if type(size) is not int and size not in sizes]:
            raise ValueError(f"`returns` of {self.name} gave the size {odd[0]!r}, which none of the inputs has")
        outputs = tuple(type_of(tuple(n if type(n) is int else sizes[n] for n in x.shape), x.dtype) for x in results)
        if self.elementwise and any(x.shape != broadcast_shapes(*[t.shape for t in types]) for x in outputs):
            raise ValueError(f"{self.name} is declared elementwise, but `returns` changes the shape of its inputs")
        return outputs if isinstance(declared, tuple | list) else outputs[0]

    def _run(self, inputs: Sequence[Any], attrs: dict[str, Any]) -> Any:
        """The kernel on NumPy. Python code gets arrays of its own, and other kernels arrays that they cannot change."""
        arrays = np.broadcast_arrays(*inputs) if self.elementwise and self.host else inputs
        with separate_log() if self.host else nullcontext():  # Python code may itself use the library
            result = self.function(np, *[np.array(x) if self.host else _read_only(x) for x in arrays], **attrs)
        several = isinstance(result, tuple | list)
        results = tuple(map(np.array if self.host else np.asarray, result if several else [result]))
        if any(x.dtype == object for x in results):
            raise TypeError(f"the kernel of {self.name} must return an array or a tuple of arrays, not {result!r}")
        return results if several else results[0]

    def bind(self, xp: Any, signature: Signature) -> Bound:
        attrs = {name: value for name, value in signature.attrs.items() if name != "line"}

        def run(*inputs: Any) -> Any:
            try:
                result = self._run(inputs, attrs) if xp is np else self.function(xp, *inputs, **attrs)
            except Exception as error:
                if xp is np:
                    raise
                raise TypeError(
                    f"XLA cannot compile the kernel of {self.name} ({type(error).__name__}). Write it with `xp` "
                    "and no Python branches on values, or pass host=True to ad.define_op."
                ) from error
            if signature.items is None:
                return self._as_inferred(xp, result, signature.type)
            return tuple(self._as_inferred(xp, x, t) for x, t in zip(result, signature.outputs, strict=True))

        return run

    def _as_inferred(self, xp: Any, x: Any, type_: Type) -> Any:
        is_complex = xp.iscomplexobj(x) and type_.kind != "c"
        if self.returns is not None and (is_complex or (xp.shape(x) != type_.shape and not self.elementwise)):
            found = type_of(xp.shape(x), xp.asarray(x).dtype)
            raise TypeError(f"the kernel of {self.name} returned {found}, but its `returns` declares {type_}")
        if is_complex:
            raise TypeError(
                f"the kernel of {self.name} returned complex numbers, and earlier {type_.dtype} for the same "
                "input types. A result's dtype may not depend on values: cast it in the kernel, or declare it with "
                "ad.define_op(returns=...)."
            )
        x = xp.asarray(x, type_.dtype)
        if x.shape != type_.shape and not self.elementwise:
            raise ValueError(
                f"the kernel of {self.name} returned shape {x.shape}, and earlier {type_.shape} for the same "
                "input shapes. A result's shape may depend on shapes and attrs, but not on values."
            )
        return x if x.shape == type_.shape else xp.broadcast_to(x, type_.shape)


def _read_only(x: Any) -> np.ndarray:
    view = np.asarray(x).view()
    view.flags.writeable = False
    return view


def _frozen(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that keeps today's globals and cells, since the ops recorded now may run later."""
    if not isinstance(function, types.FunctionType):
        return function
    stores = [i.argval for i in dis.get_instructions(function) if i.opname in ("STORE_GLOBAL", "STORE_DEREF")]
    if not set(stores) <= set(function.__code__.co_cellvars):  # a copy would assign to its own
        return function
    try:
        cells = tuple(types.CellType(cell.cell_contents) for cell in function.__closure__ or ())
    except ValueError:
        return function
    names = uses(function.__code__).names  # a copy of the others would keep them alive
    kept = {name: x for name, x in function.__globals__.items() if name in names or name.startswith("__")}
    namespace = kept if names.isdisjoint(("globals", "eval", "exec")) else dict(function.__globals__)
    clone = types.FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, cells)
    clone.__kwdefaults__ = copy.copy(function.__kwdefaults__)
    return clone
