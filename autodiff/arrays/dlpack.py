"""Exchanging tensors with other libraries by DLPack.

Both directions copy. A tensor's Value never changes, and PyTorch writes even to memory that is marked read-only.
"""

from typing import Any

import jax
import numpy as np

from backends.devices import put
from tape import ops
from tape.ir.types import bfloat16
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

__all__ = ["from_dlpack"]

CPU = (1, 0)  # DLPack's code for the kind of device, and the device's number
NO_SHARING = "a tensor shares its memory with no other library, and copy=False forbids a copy"


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A copy of an array of NumPy, PyTorch, JAX or any other library with `__dlpack__`. No gradient flows back."""
    if isinstance(x, Tensor):
        return ops.array(x, device=device)
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"a {type(x).__name__} has no __dlpack__ method. Use ad.asarray.")
    if copy is False:
        raise BufferError(NO_SHARING)
    if hasattr(x, "resolve_neg"):  # PyTorch would export without the negation that it has put off
        x = x.resolve_conj().resolve_neg()
    if isinstance(x, np.ndarray | jax.Array) and _is_on_host(x):
        return ops.asarray(x, device=device or "cpu")  # DLPack has no form for some of NumPy's strides
    if _is_on_host(x) and "bfloat16" not in str(getattr(x, "dtype", "")):
        return ops.asarray(np.from_dlpack(x), device=device or "cpu")
    with jax.enable_x64(True):  # JAX reads bfloat16 and accelerators' memory, but only without gaps
        array = jax.dlpack.from_dlpack(x.contiguous() if hasattr(x, "contiguous") else x)
    (source,) = array.devices()
    return ops.asarray(np.asarray(array), device=device or f"{source.platform}:{source.local_hardware_id}")


def _is_on_host(x: Any) -> bool:
    return isinstance(x, np.ndarray) or x.__dlpack_device__()[0] in (1, 3)  # 3 is host memory that CUDA has pinned


def dlpack_device(self: Tensor) -> tuple[int, int]:
    """The kind of device that holds the tensor, and its number, in DLPack's codes."""
    return CPU if self.device.startswith("cpu") else put(thread.log.read(self), self.device).__dlpack_device__()


def dlpack(
    self: Tensor,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A DLPack capsule that holds a copy of the values."""
    if copy is False:
        raise BufferError(NO_SHARING)
    values = self._escape("exporting by DLPack", "ad.stop_gradient(x)")
    if (dl_device or dlpack_device(self)) == CPU and self.dtype != bfloat16:
        return values.copy().__dlpack__(stream=stream, max_version=max_version)
    with jax.enable_x64(True):
        return put(values.copy(), self.device).__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)
