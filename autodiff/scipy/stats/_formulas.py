"""The formulas of each family's standard form: SciPy's own, run with its imports changed, and ours where those fail."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import scipy.special
from scipy.stats import rv_continuous, rv_discrete

from autodiff import arrays
from autodiff.dispatch.mirrors import DEFINED, reimported, with_globals
from autodiff.scipy import special
from autodiff.scipy.stats._replacements import GENERIC, REPLACEMENTS, unsupported
from tape import ops
from tape.recorder.tensor import Tensor

Formula = Callable[..., Any]


def _apply_where(cond: Any, args: Any, f1: Formula, f2: Formula | None = None, *, fill_value: Any = None) -> Tensor:
    """SciPy computes each branch on its own elements, whose number a trace cannot know."""
    args = args if isinstance(args, tuple) else (args,)
    return ops.where(cond, f1(*args), fill_value if f2 is None else f2(*args))


def _lazywhere(cond: Any, arrays: Any, f: Formula, fillvalue: Any = None, f2: Formula | None = None) -> Tensor:
    return _apply_where(cond, tuple(arrays), f, f2, fill_value=fillvalue)


def _lazyselect(condlist: Any, choicelist: Any, operands: Any, default: Any = 0) -> Tensor:
    return arrays.select(condlist[::-1], [choice(*operands) for choice in choicelist[::-1]], default)


class _Relative:
    """Another family that a formula names."""

    def __init__(self, family: Any) -> None:
        self.family = family

    def __getattr__(self, name: str) -> Any:
        return getattr(standard_form(self.family) if name.startswith("_") else self.family, name)


@functools.cache
def _globals_of(module: str) -> dict[str, Any]:
    branching = {"xpx": SimpleNamespace(apply_where=_apply_where), "_lazywhere": _lazywhere, "_lazyselect": _lazyselect}
    table = vars(sys.modules[module])
    families = {name: _Relative(item) for name, item in table.items() if isinstance(item, rv_continuous | rv_discrete)}
    ours = {id(getattr(scipy.special, name)): getattr(special, name) for name in DEFINED["scipy.special"]}
    functions = {name: ours[id(item)] for name, item in table.items() if id(item) in ours}
    return reimported(sys.modules[module], **branching, **families, **functions).__globals__


@functools.cache
def standard_form(family: Any) -> Any:
    """A copy of one of SciPy's families, whose private methods, such as `_logpdf`, take Tensors."""
    kind, base = type(family), rv_discrete if isinstance(family, rv_discrete) else rv_continuous
    form = object.__new__(kind)
    vars(form).update(vars(family))
    for name in dir(kind):
        method = inspect.getattr_static(kind, name)
        if name.startswith("_") and not name.startswith("__") and isinstance(method, FunctionType):
            if name in GENERIC and method is getattr(base, name, None):
                method = GENERIC[name]
            elif {"item", "tolist"} & set(method.__code__.co_names):  # these read a Tensor with no refusal
                method = unsupported
            elif method.__globals__["__name__"].startswith("scipy.stats."):
                method = with_globals(method, _globals_of(method.__globals__["__name__"]))
            setattr(form, name, MethodType(method, form))
    for name, formula in REPLACEMENTS.get(family.name, {}).items():
        setattr(form, name, MethodType(formula, form))
    has_fixed_support = kind._get_support is base._get_support and kind._support_mask is base._support_mask
    form.is_unbounded = base is rv_continuous and has_fixed_support and (family.a, family.b) == (-np.inf, np.inf)
    return form
