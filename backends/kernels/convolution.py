"""Convolution and its gradient in the kernel: which formula each backend uses for which shapes."""

import math
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from backends.kernels import convolution_formulas as formulas
from backends.kernels.convolution_formulas import Formula, Geometry
from backends.kernels.windows import MAX_SLICES
from backends.registry import NUMPY, XLA, Array, Bound, binder, by_platform, kernel
from tape.ir.schema import Signature
from tape.ir.types import HALVES, float32
from tape.ops.windows import CONV, CONV_KERNEL_GRADIENT, span

MAX_TERMS = 32  # up to this many products per result, a fused loop beats a matrix product
MAX_MULTIPLIER = 4  # a depthwise convolution with more outputs per channel is faster as a matrix product
NARROWING = 4  # with this many input channels for each output, shifting products beats copying patches
MAX_GROUPS = 8  # XLA compiles a convolution for each of this many groups
PATCH_BYTES = 1 << 21  # NumPy copies out the patches of this many bytes' worth of images at a time


def _geometry(signature: Signature) -> Geometry:
    window: dict[str, Any] = {"window": signature.inputs[1].shape[:-2]}  # the gradient has it as an attr
    return Geometry(**window | signature.attrs)


def _is_depthwise(x: Array, outputs: int, geometry: Geometry) -> bool:
    return x.shape[-1] == geometry.groups and 0 < outputs <= MAX_MULTIPLIER * geometry.groups


def _is_transposed(geometry: Geometry) -> bool:
    return math.prod(geometry.spread) > math.prod(geometry.stride)


def _is_narrowing(x: Array, outputs: int, geometry: Geometry, ratio: int) -> bool:
    """Whether a plain convolution has this many input channels for each output, as a network's last one does."""
    is_plain = geometry.groups == math.prod(geometry.stride) == math.prod(geometry.spread) == 1
    return is_plain and 1 < geometry.taps <= MAX_SLICES and 0 < ratio * outputs <= x.shape[-1] and x.size > 0


def _has_phases(geometry: Geometry) -> bool:
    return _is_transposed(geometry) and math.prod(geometry.stride) == 1


# NumPy


def _chunks(x: Array, geometry: Geometry) -> list[slice]:
    if len(x) == 1 or x.nbytes * geometry.taps <= PATCH_BYTES:
        return [slice(None)]
    size = max(1, PATCH_BYTES // max(1, math.prod(geometry.counts(x)) * geometry.taps * x.shape[-1] * x.itemsize))
    return [slice(start, start + size) for start in range(0, max(len(x), 1), size)]


def _conv_on_numpy(xp: Any, x: Array, w: Array, geometry: Geometry) -> Array:
    if _has_phases(geometry):
        return formulas.conv_by_phases(_conv_on_numpy, np, x, w, geometry)
    depthwise = geometry.groups > 1 and _is_depthwise(x, w.shape[-1], geometry)
    formula = formulas.depthwise_conv_on_numpy if depthwise else formulas.conv_by_patches
    formula = formulas.conv_by_shifts if _is_narrowing(x, w.shape[-1], geometry, NARROWING) else formula
    if depthwise and geometry.stride[-1] == 1:  # it copies no patches
        return formula(np, x, w, geometry)
    parts = [formula(np, x[chunk], w, geometry) for chunk in _chunks(x, geometry)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _gradient_on_numpy(xp: Any, x: Array, y: Array, geometry: Geometry) -> Array:
    if _is_transposed(geometry) or _is_narrowing(x, y.shape[-1], geometry, 2):
        return formulas.gradient_by_symmetry(_gradient_on_numpy, np, x, y, geometry)
    depthwise = _is_depthwise(x, y.shape[-1], geometry)
    formula = formulas.depthwise_gradient_on_numpy if depthwise else formulas.gradient_by_patches
    if depthwise and geometry.stride[-1] == 1:
        return formula(np, x, y, geometry)
    first, *others = (formula(np, x[chunk], y[chunk], geometry) for chunk in _chunks(x, geometry))
    return sum(others, first)


def _patch_bytes(signature: Signature) -> int:
    """The patches are written, and read again."""
    geometry = _geometry(signature)
    return 2 * signature.inputs[0].nbytes * geometry.taps // math.prod(geometry.stride)


@kernel(CONV, backend=NUMPY, passes=40, scratch=_patch_bytes)
def conv_on_numpy(xp: Any, x: Array, w: Array, **attrs: Any) -> Array:
    return _conv_on_numpy(np, x, w, Geometry(w.shape[:-2], **attrs))


@kernel(CONV_KERNEL_GRADIENT, backend=NUMPY, passes=40, scratch=_patch_bytes)
def gradient_on_numpy(xp: Any, x: Array, y: Array, **attrs: Any) -> Array:
    return _gradient_on_numpy(np, x, y, Geometry(**attrs))


# XLA


def _layout(*pairs: tuple[int, int], rank: int) -> lax.ConvDimensionNumbers:
    """XLA's description of the two operands and the result, from where each has its two other axes."""
    return lax.ConvDimensionNumbers(*[(*pair, *[a for a in range(rank) if a not in pair]) for pair in pairs])


def _with_known_padding(xp: Any, x: Array, geometry: Geometry) -> tuple[Array, Geometry]:
    """XLA's convolution takes no padding that depends on an unknown size, so that is applied first."""
    if all(type(size) is int for pair in geometry.padding for size in pair):
        return x, geometry
    rank = len(geometry.window)
    return formulas.canvas(xp, x, geometry), geometry._replace(spread=(1,) * rank, padding=((0, 0),) * rank)


def _library_conv(xp: Any, x: Array, w: Array, geometry: Geometry) -> Array:
    x, (_, spread, padding, dilation, stride, groups) = _with_known_padding(xp, x, geometry)
    last = x.ndim - 1
    layout = _layout((0, last), (last, last - 1), (0, last), rank=x.ndim)
    return lax.conv_general_dilated(x, w, stride, padding, spread, dilation, layout, groups)


def _library_gradient(xp: Any, x: Array, y: Array, geometry: Geometry) -> Array:
    """The cotangent slides over the image, and the batch is what gets summed."""
    covered = [size + span(y.shape[a + 1], geometry.stride[a]) - 1 for a, size in enumerate(geometry.spans)]
    padding = tuple(
        (before, covered[a] - before - span(x.shape[a + 1], geometry.spread[a]))
        for a, (before, _) in enumerate(geometry.padding)
    )
    x, (_, spread, padding, dilation, stride, groups) = _with_known_padding(xp, x, geometry._replace(padding=padding))
    last = x.ndim - 1
    layout = _layout((last, 0), (last, 0), (last - 1, last), rank=x.ndim)
    return lax.conv_general_dilated(x, y, dilation, padding, spread, stride, layout, batch_group_count=groups)


def _library_is_fast(x: Array, geometry: Geometry) -> bool:
    """On a CPU, XLA's convolution is a plain loop unless it is in float32 and in one group.

    One tap is a matrix product, which takes half the time.
    """
    return x.dtype == float32 and geometry.groups == 1 and geometry.taps > 1


def _conv_on_cpu(xp: Any, x: Array, w: Array, geometry: Geometry) -> Array:
    terms, depthwise = geometry.taps * w.shape[-2], _is_depthwise(x, w.shape[-1], geometry)
    if _has_phases(geometry):
        return formulas.conv_by_phases(_conv_on_cpu, xp, x, w, geometry)
    if _is_narrowing(x, w.shape[-1], geometry, NARROWING):
        return formulas.conv_by_shifts(xp, x, w, geometry)
    if 0 < terms <= (MAX_SLICES if depthwise else MAX_TERMS if geometry.taps > 1 else MAX_TERMS // 4):
        return formulas.conv_by_terms(xp, x, w, geometry)
    if x.dtype == float32 and 1 < geometry.groups <= MAX_GROUPS:
        return formulas.by_groups(_library_conv, xp, x, w, geometry)
    return (_library_conv if _library_is_fast(x, geometry) else formulas.conv_by_patches)(xp, x, w, geometry)


def _gradient_on_cpu(xp: Any, x: Array, y: Array, geometry: Geometry) -> Array:
    if _is_transposed(geometry) or _is_narrowing(x, y.shape[-1], geometry, 2):
        return formulas.gradient_by_symmetry(_gradient_on_cpu, xp, x, y, geometry)
    if _is_depthwise(x, y.shape[-1], geometry):
        return formulas.depthwise_gradient_on_xla(xp, x, y, geometry)
    if x.dtype == float32 and 1 < geometry.groups <= MAX_GROUPS:
        return formulas.by_groups(_library_gradient, xp, x, y, geometry)
    return (_library_gradient if _library_is_fast(x, geometry) else formulas.gradient_by_patches)(xp, x, y, geometry)


_FORMULAS: dict[Any, tuple[Formula, Formula, Formula]] = {
    CONV: (_library_conv, formulas.conv_by_patches, _conv_on_cpu),
    CONV_KERNEL_GRADIENT: (_library_gradient, formulas.gradient_by_patches, _gradient_on_cpu),
}


@binder(CONV, CONV_KERNEL_GRADIENT, backend=XLA, halves=True)
def on_xla(xp: Any, signature: Signature) -> Bound:
    """An accelerator takes half precision as it is, and a CPU widens it."""
    type_, geometry = signature.type, _geometry(signature)
    library, patches, on_cpu = (partial(formula, xp, geometry=geometry) for formula in _FORMULAS[signature.schema])
    if any(t.size == 0 for t in signature.inputs):
        return lambda x, y: xp.zeros(type_.shape, type_.dtype)
    if any(type(t.size) is not int for t in signature.inputs):  # the choice of a formula needs the sizes
        on_cpu = library
    wide = float32 if type_.dtype in HALVES else type_.dtype
    return by_platform(
        library if type_.inexact else patches,  # a GPU has no convolution of integers
        cpu=lambda x, y: on_cpu(x.astype(wide), y.astype(wide)).astype(type_.dtype),
    )
