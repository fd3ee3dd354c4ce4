"""The array functions, dtypes and constants of the `ad` namespace, under NumPy's names."""

import types as _types
import typing as _typing
from math import e, inf, nan, pi

from ml_dtypes import bfloat16
from numpy import (
    bool,
    bool_,
    complex64,
    complex128,
    euler_gamma,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    newaxis,
    uint8,
    uint16,
    uint32,
    uint64,
)  # fmt: skip

from autodiff.arrays.comparisons import *
from autodiff.arrays.creation import *
from autodiff.arrays.dlpack import *
from autodiff.arrays.dtypes import *
from autodiff.arrays.elementwise import *
from autodiff.arrays.indexing import *
from autodiff.arrays.joining import *
from autodiff.arrays.padding import *
from autodiff.arrays.polynomials import *
from autodiff.arrays.products import *
from autodiff.arrays.quantiles import *
from autodiff.arrays.reductions import *
from autodiff.arrays.sets import *
from autodiff.arrays.shapes import *
from autodiff.arrays.signals import *
from autodiff.arrays.statistics import *
from autodiff.arrays.writing import *

# isort: split
from backends import kernels as _kernels  # they import every module that defines an op
from tape.ops.kinds import PUBLIC as _PUBLIC

for _name, _function in _PUBLIC.items():
    globals().setdefault(_name, _function)  # the modules above may have given it more of NumPy's arguments

if not _typing.TYPE_CHECKING:  # a type checker cannot evaluate this, and takes every public name
    __all__ = [
        name
        for name, value in globals().items()
        if name.startswith("__array") or not (name.startswith("_") or isinstance(value, _types.ModuleType))
    ]
