"""Results whose length depends on values, which inside a trace are not known."""

from typing import Any, NoReturn

from tape.errors import TraceError
from tape.recorder.tensor import Tensor


class VaryingLength:
    """An array of which only the first and the last entry along one axis are at hand. `ends` holds those two."""

    __array_ufunc__ = None

    def __init__(self, ends: Tensor, axis: int) -> None:
        self.ends, self.axis = ends, axis

    @property
    def T(self) -> "VaryingLength":
        return VaryingLength(self.ends.T, self.ends.ndim - 1 - self.axis)

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        if key[0] is Ellipsis:
            key = (*[slice(None)] * (self.ends.ndim + 1 - len(key)), *key[1:])
        if not all(isinstance(entry, int | slice) for entry in key):
            self._refuse()
        entry = key[self.axis] if self.axis < len(key) else slice(None)
        if entry == slice(None):
            return VaryingLength(self.ends[key], sum(isinstance(k, slice) for k in key[: self.axis]))
        return self.ends[key] if entry in (0, -1) else self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            "inside jit or vmap, the number of solve_ivp's steps or events is not known, so only the first and the "
            "last can be taken, as in sol.y[:, -1] or sol.t_events[0][0]. For more states, pass t_eval."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __array__ = __len__ = __iter__ = __bool__ = __neg__ = __abs__ = __pow__ = __matmul__ = __rmatmul__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
