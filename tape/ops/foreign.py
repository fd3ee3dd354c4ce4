"""The ops that call a function of another library, which brings its own kernels and derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tape.ir.schema import Schema
from tape.ir.types import Type
from tape.recorder.tensor import Tensor


class Foreign(Protocol):
    outputs: tuple[Type, ...]

    def kernel(self, xp: Any) -> Callable[..., tuple[Any, ...]]: ...

    def vjp(self, inputs: Sequence[Tensor], needs: Sequence[bool], grads: Sequence[Tensor | None]) -> list[Any]:
        """The gradient of each input that needs one."""

    def jvp(self, inputs: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> list[Any]:
        """The tangent of each output that can have one."""

    def batch(self, inputs: Sequence[Tensor], flags: Sequence[bool]) -> Sequence[Tensor]: ...


def _calling(name: str) -> Schema:
    return Schema(
        name,
        lambda *inputs, function: function.outputs,
        batch=lambda inputs, flags, *, function: function.batch(inputs, flags),
        listed=False,  # it stands for many functions, none of which a file can hold
    )


FROM_JAX, FROM_TORCH = _calling("FromJax"), _calling("FromTorch")
