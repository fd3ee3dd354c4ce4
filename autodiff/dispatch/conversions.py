"""Advice for the error that NumPy or SciPy meets when it converts a tensor that a tape is following."""

import sys
import traceback
from itertools import takewhile
from types import FrameType, FunctionType

import autodiff
from tape.errors import user_frame

_PACKAGES = ("numpy", "scipy")


def advice() -> str:
    """What to call in place of the NumPy or SciPy function, if any, that is converting a tensor just now."""
    frame: FrameType | None = user_frame()
    inner = takewhile(lambda each: each is not frame, (each for each, _ in traceback.walk_stack(sys._getframe())))
    if any(each.f_globals.get("__name__") == "numpy.ma.core" for each in inner):
        return "A masked array cannot hold a gradient: use x.filled(value), and ad.where(x.mask, ...). "
    called = None
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in _PACKAGES:
        called, frame = frame, frame.f_back
    if called is None:
        return ""
    # The outermost frame may be a decorator's, which has the function itself in its closure.
    wrapped = [called.f_locals.get(name) for name in called.f_code.co_freevars]
    names = [(f.__module__, f.__name__) for f in wrapped if isinstance(f, FunctionType)]
    names.append((called.f_globals["__name__"], called.f_code.co_name))
    module, name = next((pair for pair in names if not pair[1].startswith(("_", "<"))), names[-1])
    public = ".".join(part for part in module.split(".")[:2] if not part.startswith("_"))
    if not hasattr(sys.modules[public], name):  # a method, which no function of ours replaces
        name = called.f_code.co_qualname
    for prefix in (public.rpartition(".")[2] + ".", "", "nn."):
        if hasattr(getattr(autodiff, prefix[:-1], None) if prefix else autodiff.arrays, name):
            return f"Call ad.{prefix}{name} in place of {public}.{name}. "
    return f"A tape cannot follow {public}.{name}; ad.define_op can add it. "
