"""`__array_ufunc__`: NumPy's and SciPy's ufuncs, their methods and their options. They always give Tensors."""

import functools
import inspect
from typing import Any

import numpy as np
import scipy.special

import autodiff
from autodiff.arrays.writing import write_result
from autodiff.dispatch.advice import no_counterpart
from autodiff.dispatch.refusals import INTO_NDARRAY, followed, on_values, refusal, write_on_values
from autodiff.dispatch.ufunc_methods import METHODS, REDUCTIONS, Function
from tape import ops
from tape.ops import other_types
from tape.recorder.tensor import Tensor


@functools.cache
def _counterparts() -> dict[np.ufunc, Function]:
    pairs = [(scipy.special, autodiff.arrays), (scipy.special, autodiff.special), (np, autodiff.arrays)]
    return {
        ufunc: getattr(ours, name)
        for theirs, ours in pairs
        for name, item in vars(theirs).items()
        if hasattr(ours, name) and isinstance(ufunc := inspect.unwrap(item), np.ufunc)  # SCIPY_ARRAY_API wraps some
    }


def array_ufunc(self: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """Our function for a ufunc. One that we lack runs on the values, unless that would lose a gradient."""
    for x in (*inputs, *options.get("out", ())):
        if not isinstance(x, Tensor | float | int) and type(x) is not np.ndarray:
            if other_types.own_meaning(x) is None:
                if other_types.overrides_ufuncs(x):
                    return NotImplemented
            elif "out" not in options and method != "at" and not (x.ndim == 1 and other_types.is_plain(x)):
                call = functools.partial(getattr(ufunc, method), **options)
                return other_types.with_own_meaning(call, call, inputs, x, ufunc is not np.matmul)
    function = _counterparts().get(ufunc)
    if function is not None and method == "__call__" and not options:
        return function(*inputs)
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    targets = [x for x in (inputs[:1] if method == "at" else options.get("out", ())) if x is not None]
    if any(not isinstance(x, Tensor) for x in targets):
        if any(isinstance(x, Tensor) for x in targets):
            raise TypeError(f"the outputs of {name} must be all Tensors or all NumPy arrays")
        if any(x.dtype.kind not in "biu" for x in targets) and followed(*inputs):
            raise refusal(name, INTO_NDARRAY)
        return on_values(getattr(ufunc, method), inputs, options, name, INTO_NDARRAY)

    outs = options.pop("out", (None,) * ufunc.nout)
    mask = options.pop("where", True) if method in ("__call__", "outer") else True
    options = {key: value for key, value in options.items() if key not in ("order", "subok")}  # tensors have neither
    implementation, known = METHODS[method]
    if ufunc is np.vecdot and function is not None and "axis" in options:
        function = functools.partial(function, axis=options.pop("axis"))
    unknown = options.keys() - known - ({"where"} if ufunc in REDUCTIONS else set())
    if function is not None and not unknown:
        result = implementation(ufunc, function, *inputs, **options)
    else:
        why = f"its `ad` function takes no argument `{min(unknown)}`." if function else no_counterpart(name)
        result = _on_values(ufunc, method, inputs, options, name, why)
    if method == "at":
        return None
    pairs = zip(result if ufunc.nout > 1 else (result,), outs, strict=True)
    results = tuple(_stored(x, out, mask, options.get("casting", "same_kind")) for x, out in pairs)
    return results if ufunc.nout > 1 else results[0]


def _on_values(ufunc: Any, method: str, inputs: tuple[Any, ...], options: dict[str, Any], name: str, why: str) -> Any:
    if method == "at":
        return write_on_values(inputs[0], ufunc.at, inputs, options, name, why)
    weak = tuple(x.item() if isinstance(x, Tensor) and x.type.weak and not followed(x) else x for x in inputs)
    result = on_values(getattr(ufunc, method), weak, options, name, why)
    device = next((x.device for x in inputs if isinstance(x, Tensor)), None)
    if ufunc.nout > 1:
        return tuple(ops.asarray(x, device=device) for x in result)
    return ops.asarray(result, device=device)


def _stored(result: Tensor, out: Tensor | None, mask: Any, casting: Any) -> Tensor:
    """A result where the mask is true. Elsewhere `out` keeps its values; NumPy's would be undefined without one."""
    if mask is not True:
        result = ops.where(mask, result, False if out is None else out)
    return result if out is None else write_result(out, ops.expanded(result, out.shape), casting)
