"""NumPy's own code for each basis of polynomials, run with its imports changed."""

import functools
import importlib
import operator
from typing import Any

import numpy.polynomial.polyutils

from autodiff import arrays
from autodiff.dispatch.counterparts import numpy_function
from autodiff.dispatch.mirrors import PREFIX, mirror, reimported
from autodiff.dispatch.refusals import HoldsTensors, holds_tensors, is_live
from autodiff.numpy._polynomials import fitted

# These trim no zero coefficient, which would drop its gradient. NumPy's arithmetic does, and so refuses Tensors.
_SUFFIXES = ("val", "val2d", "val3d", "grid2d", "grid3d", "vander", "vander2d", "vander3d", "der", "int", "fit")
_utilities = reimported(numpy.polynomial.polyutils)


def _fit(vander: Any, x: Any, y: Any, deg: Any, rcond: Any = None, full: bool = False, w: Any = None) -> Any:
    degrees = numpy.sort(deg) if numpy.ndim(deg) else numpy.arange(operator.index(deg) + 1)
    if not degrees.size or degrees[0] < 0:
        raise ValueError("expected deg >= 0")
    found, diagnostics, _ = fitted(lambda x: vander(x, degrees[-1])[:, degrees], x, y, rcond, w, full)
    coefficients = arrays.zeros((degrees[-1] + 1, *found.shape[1:]), found.dtype)
    coefficients[degrees] = found
    return (coefficients, diagnostics) if full else coefficients


class _Series(HoldsTensors):
    """What NumPy's classes need in order to hold Tensors as their coefficients."""

    def __init__(self, coef: Any, domain: Any = None, window: Any = None, symbol: str = "x") -> None:
        given = {"coef": coef, "domain": domain, "window": window}
        kept = {name: arrays.array(x, ndmin=1) + 0.0 for name, x in given.items() if is_live(x)}
        stand_ins = {name: numpy.zeros(x.shape) for name, x in kept.items()}  # NumPy checks the shapes
        super().__init__(**given | stand_ins, symbol=symbol)  # type: ignore[call-arg]
        vars(self).update(kept)

    def __call__(self: Any, arg: Any) -> Any:
        if holds_tensors(arg):
            arg = arrays.asarray(arg)
        return self._val(_utilities.mapdomain(arg, self.domain, self.window), self.coef)

    @classmethod
    def fit(
        cls: Any,
        x: Any,
        y: Any,
        deg: Any,
        domain: Any = None,
        rcond: Any = None,
        full: bool = False,
        w: Any = None,
        window: Any = None,
        symbol: str = "x",
    ) -> Any:
        """The series that fits the data by least squares."""
        if not holds_tensors(x, y, w, domain):
            return super().fit(x, y, deg, domain, rcond, full, w, window, symbol)  # type: ignore[misc]
        x, window = arrays.asarray(x), cls.window if window is None else window
        if domain is None:
            domain = arrays.stack([x.min(), x.max()]) + (x.min() == x.max()) * arrays.asarray([-1, 1])
        elif len(domain) == 0:
            domain = cls.domain
        result = cls._fit(_utilities.mapdomain(x, domain, window), y, deg, rcond, full, w)
        series = cls(result[0] if full else result, domain, window, symbol)
        return (series, result[1]) if full else series


def mirror_basis(table: dict[str, Any], prefix: str, class_name: str, *others: str) -> None:
    """Fill the globals of the mirror of one basis, whose functions' names start with `prefix`."""
    library = importlib.import_module(table["__name__"].removeprefix(PREFIX))
    copy = reimported(library, pu=_utilities)
    setattr(copy, prefix + "fit", functools.partial(_fit, getattr(copy, prefix + "vander")))
    names = [prefix + suffix for suffix in (*_SUFFIXES, *others)]
    table.update({name: numpy_function(getattr(library, name), getattr(copy, name)) for name in names})
    methods = {f"_{suffix}": staticmethod(table[prefix + suffix]) for suffix in ("val", "der", "int", "fit")}
    theirs = getattr(library, class_name)
    table[class_name] = type(theirs)(class_name, (_Series, theirs), methods | {"__module__": table["__name__"]})
    mirror(table["__name__"], [*names, class_name])
