"""Rounding error, measured by making more of it: each op's result is moved by a few ulps."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from autodiff.testing.foreign import FOREIGN, op_by_op
from autodiff.testing.packing import limits
from tape.ir.schema import Signature
from tape.ir.types import Type, type_of
from tape.recorder.record import intercepting

ULPS = 3


def _rounds(signature: Signature) -> bool:
    """Leaving the ops that never round alone keeps ties tied."""
    exact = signature.schema.exact
    return signature.differentiable and not (exact(signature) if callable(exact) else exact)


def _shaken(x: Any, type_: Type, rng: np.random.Generator) -> Any:
    """An array or Tensor with each element moved by a few ulps."""
    if not type_.inexact or type_.weak:
        return x
    size = ULPS * limits(type_).eps
    factor: Any = rng.uniform(1 - size, 1 + size, type_.shape)
    if type_.kind == "c":
        factor = factor + 1j * rng.uniform(-size, size, type_.shape)
    return x * np.asarray(factor, type_.dtype)


def _rounder(rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: _shaken(x, type_of(x.shape, x.dtype), rng)


def jittered(
    signature: Signature, inputs: Sequence[Any], run: Callable[[Sequence[Any]], Any], rng: np.random.Generator
) -> Any:
    """`run(inputs)`, on arrays or Tensors, as another correct implementation of the op might round it."""
    if not _rounds(signature):
        return run(inputs)
    if signature.schema in FOREIGN and (inner := op_by_op(signature, inputs, jittering(rng), _rounder(rng))):
        return inner
    if not signature.schema.operator:  # it may round many times inside, which acts as an error in its inputs
        inputs = [_shaken(x, type_, rng) for x, type_ in zip(inputs, signature.inputs, strict=True)]
    result = run(inputs)
    if signature.items is None:
        return _shaken(result, signature.type, rng)
    return tuple(_shaken(x, type_, rng) for x, type_ in zip(result, signature.outputs, strict=True))


def jittering(rng: np.random.Generator) -> AbstractContextManager[None]:
    """A block in which every op, forward and backward, is jittered."""
    return intercepting(lambda op, inputs, record: jittered(op, inputs, lambda xs: record(op, xs), rng))
