"""What to advise when NumPy or SciPy would lose a gradient. An import is named only if it has the function."""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType

from autodiff.dispatch.mirrors import PREFIX, defines
from autodiff.dispatch.refusals import is_live
from tape.errors import GradientError
from tape.packages import OUR_FOLDERS
from tape.recorder.tensor import Tensor

_PACKAGES = ("numpy", "scipy")
_IMPORTS = (
    "Write `import autodiff.numpy as np` and `from autodiff.scipy import ...` in place of NumPy's and SciPy's imports: "
    "their functions take Tensors, and np.array(a, float) turns an array into one. "
)


def no_counterpart(name: str) -> str:
    return f"there is no `ad` function for {name}. Compose it from `ad` functions, or add it with ad.define_op."


def remedy(module: str, name: str) -> str:
    """What to do about the library's function, class or method `name`."""
    owner = name.partition(".")[0]
    if not defines(module, owner):
        return no_counterpart(f"{module}.{name}")
    if module == "numpy":
        return f"write `import autodiff.numpy as np` in place of `import numpy as np`, for its {owner}."
    return f"write `from {PREFIX}{module} import {owner}` in place of `from {module} import {owner}`."


def _library_frames() -> Iterator[FrameType]:
    """NumPy's and SciPy's frames between here and the user's code, from the innermost."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES:
            yield frame
        elif not frame.f_code.co_filename.startswith(OUR_FOLDERS) and frame.f_globals.get("__name__") != "functools":
            return


def _public_names(frame: FrameType) -> Iterator[tuple[str, str]]:
    """The modules and names under which users may know the function that a frame runs."""
    code, variables = frame.f_code, frame.f_locals
    # A decorator's frame has the function itself in its closure.
    wrapped = [f for name in code.co_freevars if isinstance(f := variables.get(name), FunctionType)]
    candidates = [(f.__module__, f.__name__, "") for f in wrapped] + [(frame.f_globals["__name__"], code.co_name, "")]
    if isinstance(getattr(variables.get("self"), "__name__", None), str):  # an object that stands for a function
        candidates = [(type(variables["self"]).__module__, variables["self"].__name__, "")]
    elif "self" in variables:
        kind, method = type(variables["self"]), "" if code.co_name.startswith("_") else f".{code.co_name}"
        instance = kind.__name__.removesuffix("_frozen").removesuffix("_gen")  # as SciPy names its distributions
        instance = getattr(getattr(variables["self"], "dist", None), "name", instance)
        candidates = [(kind.__module__, instance, method), (kind.__module__, kind.__name__, method)]
    for module, name, method in candidates:
        parts = module.split(".")
        for public in (".".join(parts[:length]) for length in range(len(parts), 0, -1)):
            if "._" not in public and name in getattr(sys.modules.get(public), "__all__", ()):
                yield public, name + method


def conversion_advice() -> str:
    """Advice about the function, if it can be told, that is converting a tensor to an array or a number just now."""
    frames = list(_library_frames())
    if any(frame.f_globals["__name__"] == "numpy.ma.core" for frame in frames):
        return "A masked array cannot hold a gradient: use x.filled(value), and ad.where(x.mask, ...). "
    called = next((found for frame in reversed(frames) for found in _public_names(frame)), None)
    return _IMPORTS if called is None else f"A tape cannot follow {'.'.join(called)}: {remedy(*called)} "


def refuse_scipy_formulas(x: Tensor) -> None:
    """Keep a tensor that may need a gradient from SciPy's own Array API code, which SCIPY_ARRAY_API=1 turns on.

    That code branches at special values, such as a weight of 0 in `logsumexp`, where a slope would then be wrong.
    """
    if not (x.type.inexact and is_live(x)):
        return
    callers = [frame.f_globals["__name__"] for frame in _library_frames()]
    # The elementwise functions of that one module only look up ours, in `ad.special`.
    if callers and callers[-1].startswith("scipy.") and callers[-1] != "scipy.special._support_alternative_backends":
        raise GradientError(
            f"SciPy's own code could give a wrong gradient for a tensor. {conversion_advice()}".rstrip()
        )


def explain_assignment(error: BaseException) -> None:
    """NumPy replaces our refusal of `array[i] = tensor` by an error about sequences. Put the reason back."""
    if type(error) is ValueError and isinstance(error.__cause__, GradientError):
        if str(error).startswith("setting an array element with a sequence"):
            error.args = (f"a NumPy array cannot hold a tensor that a tape is following. {_IMPORTS}".rstrip(),)
