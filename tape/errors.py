"""The errors that users meet, and the line of their program that an error is about."""

import linecache
import os
import sys
from types import FrameType, TracebackType

import numpy

from tape.packages import OUR_FOLDERS

_DEPENDENCIES = {
    *["fsspec", "hypothesis", "jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum", "pygraphviz", "scipy", "torch"],
    *sys.stdlib_module_names,
}
_NOT_THE_USERS = (*OUR_FOLDERS, os.path.join(os.path.dirname(numpy.__file__), ""))


class GradientError(RuntimeError):
    """A gradient cannot be computed, or would be lost."""


class TraceError(RuntimeError):
    """Code that runs on placeholders needed a real value."""


def user_frame() -> FrameType:
    """The innermost frame that is not the library's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame


def user_line() -> str:
    """`file:line` of the user's code that is running."""
    frame = user_frame()
    return place(frame.f_code.co_filename, frame.f_lineno)


def place(file: str, line: int) -> str:
    """`file:line`; for a notebook's cell, `In[n]:line`, a name under which `linecache` finds it too."""
    ipython = sys.modules.get("IPython")
    compiler = getattr(ipython and ipython.get_ipython(), "compile", None)
    label = compiler.format_code_name(file) if hasattr(compiler, "format_code_name") else None  # type: ignore[union-attr]
    if label and file in linecache.cache:
        linecache.cache[label[1]] = linecache.cache[file]
    return f"{label[1] if label else file}:{line}"


def hide_our_frames(error: BaseException) -> None:
    """Take the library's frames, and those of what it called, out of a traceback. The user's callbacks stay.

    Follow it with a bare `raise`, which adds no frame. AUTODIFF_TRACEBACK=full turns it off.
    """
    if os.environ.get("AUTODIFF_TRACEBACK") == "full":
        return
    kept: list[TracebackType] = []
    entry, ours = error.__traceback__, False
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        package = str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]
        ours = file.startswith(OUR_FOLDERS) or (ours and package in _DEPENDENCIES)
        kept += [] if ours else [entry]
        entry = entry.tb_next
    for entry in reversed(kept):
        entry.tb_next, error.__traceback__ = (None if entry is kept[-1] else error.__traceback__), entry
    if not kept:
        error.__traceback__ = None


class Failure:
    """Stands in for data that could not be computed. Reading it raises the error."""

    __slots__ = ("error",)

    def __init__(self, error: Exception, context: str = "") -> None:
        if context and len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]} ({context})",)
        elif context:
            error.add_note(context)
        self.error = error
