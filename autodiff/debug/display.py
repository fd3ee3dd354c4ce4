"""How a Tensor shows itself."""

import numpy as np

from tape.errors import TraceError
from tape.recorder.tensor import Tensor, implement
from tape.variable import Variable


def _summary(array: np.ndarray) -> str:
    """What the dots in a large array may hide."""
    wide = np.abs(array) if array.dtype.kind == "c" else array.astype(np.float64)
    finite = wide[np.isfinite(wide)]
    parts = []
    if finite.size:
        with np.errstate(all="ignore"):
            of = "abs " * (array.dtype.kind == "c")
            parts.append(f"{of}min {finite.min():.4g}, mean {finite.mean():.4g}, max {finite.max():.4g}")
    for name, flags in (("NaN", np.isnan(wide)), ("infinite", np.isinf(wide))):
        if flags.any():
            first = ", ".join(map(str, np.unravel_index(flags.argmax(), flags.shape)))
            parts.append(f"{np.count_nonzero(flags):,} {name}, the first at [{first}]")
    return f"{array.size:,} elements: {'; '.join(parts)}"


def __repr__(self: Tensor) -> str:
    prefix, summary = "Variable(" if isinstance(self, Variable) else "Tensor(", ""
    facts = f"shape={self.shape}, dtype={self.dtype.name}, device={self.device!r}"
    if isinstance(self, Variable):
        facts += f", name={self.name!r}" * (self.name is not None) + ", trainable=False" * (not self.trainable)
    try:
        array = self._array()
    except TraceError:
        return f"{prefix}<placeholder>, {facts})"
    values = np.array2string(array, separator=", ", prefix=prefix)
    if array.size > np.get_printoptions()["threshold"]:
        summary = f"\n# {_summary(array)}"
    gap = "\n" + " " * len(prefix) if "\n" in values else " "
    return f"{prefix}{values},{gap}{facts}){summary}"


def __str__(self: Tensor) -> str:
    try:
        array = self._array()
    except TraceError:
        return f"<placeholder {self.type}>"
    return f"{array}\n# {_summary(array)}" if array.size > np.get_printoptions()["threshold"] else str(array)


implement(__repr__=__repr__, __str__=__str__)
