"""What guards take on trust about code and objects that they cannot look into. All else is searched, or refused."""

import _random
import _thread
import array
import collections
import contextvars
import datetime
import decimal
import functools
import logging
import operator
import pickle
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from gradients.registry import Op
from tape.cache import Cache
from tape.ir.graph import Graph
from tape.ir.schema import Schema, Signature
from tape.ir.types import Type
from tape.packages import OUR_PACKAGES
from tape.recorder.listeners import Listener
from tape.recorder.value import Value


def _packages(names: str) -> Callable[[Any], bool]:
    """A test of whether a module, given by name, is one of these or inside one."""
    prefixes = tuple(name + "." for name in names.split())
    return lambda module: isinstance(module, str) and (module + ".").startswith(prefixes)


# Code

# Packages whose own variables change no result: they hold caches, or where output goes. The objects and functions
# that they are given are still searched.
is_trusted = _packages(
    f"{' '.join(OUR_PACKAGES)} jax jaxlib logging warnings _py_warnings "
    "importlib._bootstrap importlib._bootstrap_external"
)

# Packages whose variables are constants and caches, apart from random generators, and whose compiled functions depend
# on their arguments alone, apart from `IMPURE`. Their code that runs is read only for what it takes from elsewhere.
is_pure = _packages(
    "numpy scipy ml_dtypes abc array binascii builtins cmath collections contextlib copy copyreg dataclasses enum "
    "fractions functools itertools math numbers operator pathlib re types typing unicodedata zlib _abc _bisect _blake2 "
    "_codecs _collections _contextvars _functools _hashlib _heapq _json _operator _sre _statistics _string _struct "
    "_typing _warnings _weakref"
)
is_random = _packages("numpy.random")  # its modules are searched whole, since draws are often chosen by name
_draws_globally = _packages("numpy.random.mtrand")

IMPURE = {
    *["builtins." + name for name in ("__import__", "eval", "exec", "globals", "input")],
    *["numpy.fromfile", "numpy.datetime64"],  # the latter takes "now"
}
HARMLESS = {
    *["time.sleep", "posix.fspath", "nt.fspath", "sys.intern", "sys.exc_info", "sys.exception", "sys.getsizeof"],
    *["_thread.allocate_lock", "_thread.RLock", "_thread.lock", "_thread._local", "datetime.timedelta"],
}

# What a pure package calls only to word a warning, or to notice recursion.
BOOKKEEPING = (sys._getframe, _thread.get_ident)

# With these attributes, code reaches state that none of its variables leads to.
INTROSPECTION = {"__globals__", "__closure__", "__defaults__", "__subclasses__", "cache_info", "_gcd_import"}
# With these names, code reads attributes that it does not name.
REFLECTION = {"getattr", "vars", "attrgetter", "methodcaller", "__dict__", "__getattribute__", "__reduce_ex__"}


def is_pure_routine(module: Any, name: str) -> bool:
    """Whether a compiled function or class gives the same result whenever it gets the same arguments."""
    full = f"{module}.{name}"
    if full in HARMLESS or is_trusted(module):
        return True
    return is_pure(module) and full not in IMPURE and not _draws_globally(module)


def is_library_class(kind: type) -> bool:
    """A class that `make_dataclass` or a metaclass makes for the user may name their module, but is not in it."""
    module = kind.__module__
    is_library = is_trusted(module) or is_pure(module)
    return is_library and getattr(sys.modules.get(module), "__dict__", {}).get(kind.__name__) is kind


def is_library_function(function: types.FunctionType) -> bool:
    """Whether to take a function as pure where we cannot see if it runs. Its branches would lead everywhere."""
    module = str(function.__globals__.get("__name__"))
    is_method = "." in function.__code__.co_qualname
    return is_pure(module) or (is_method and module.partition(".")[0] in sys.stdlib_module_names)


# Objects

ATOMS = {type(None), bool, int, float, complex, str, bytes, type(...), type(NotImplemented), range, object}

# Classes whose instances have no state that can change a result, beyond the attributes that a subclass adds.
CONSTANT: set[type] = {
    *ATOMS - {object},
    *[np.number, np.bool_, np.datetime64, np.dtype, np.ufunc, type(np.concatenate), decimal.Decimal, re.Pattern],
    *[datetime.date, datetime.time, datetime.timedelta, datetime.timezone, _thread.RLock],
    *[types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType],
    *[types.WrapperDescriptorType, types.ClassMethodDescriptorType, types.GenericAlias, types.UnionType],
    *[Cache, Graph, Op, Schema, Signature, Type, Value],
}
# The same, for classes that cannot be imported.
CONSTANT_NAMES = {
    *["builtins.PyCapsule", "builtins.fortran", "uarray._Function", "_abc._abc_data", "functools._lru_list_elem"],
    *["_collections._tuplegetter", "collections._tuplegetter"],
}
COMPILED_FUNCTION_NAMES = {"cython_function_or_method", "fused_cython_function"}

# Classes whose instances hold other objects, and always the same ones.
HOLDERS = {
    *[types.MethodType, types.MethodWrapperType, types.MappingProxyType, property, staticmethod, classmethod, slice],
    *[functools.partial, type(functools.cache(len)), operator.attrgetter, operator.itemgetter, operator.methodcaller],
    *[type({}.keys()), type({}.values()), type({}.items())],
}
SEQUENCES = {list, set, collections.deque}
MAPPINGS = {dict, collections.OrderedDict, collections.defaultdict}
# Classes whose state is all in attributes, or is read by a method of the search.
OTHER_BASES = {object, types.SimpleNamespace, _thread._local, tuple, frozenset, np.ndarray, contextvars.ContextVar}
BUFFERS = {bytearray, memoryview, array.array}
UNGUARDABLE = {Listener}  # a tape holds rules that the search would not find


GENERATORS = (_random.Random, np.random.BitGenerator, np.random.Generator, np.random.RandomState)


def _bit_generator(generator: np.random.BitGenerator) -> Any:
    return pickle.dumps(generator.state), getattr(generator.seed_seq, "n_children_spawned", 0)


# For classes whose state is compared by value, how to read it.
STATES: dict[type, Callable[[Any], Any]] = {
    bytearray: bytes,
    memoryview: bytes,
    array.array: array.array.tobytes,
    _thread.LockType: _thread.LockType.locked,
    _random.Random: _random.Random.getstate,
    np.random.BitGenerator: _bit_generator,
    np.random.Generator: lambda generator: _bit_generator(generator.bit_generator),
    np.random.RandomState: lambda generator: pickle.dumps(generator.get_state(legacy=False)),
    logging.Logger: lambda logger: (logger.getEffectiveLevel(), logger.disabled, logger.manager.disable),
}

# Attributes that are not searched: what a class says about itself, and what its instances only cache or send output to.
CLASS_METADATA = {
    *["__annotations__", "__annotations_cache__", "__dataclass_fields__", "__dataclass_params__", "__attrs_attrs__"],
    *["__orig_bases__", "__parameters__", "__type_params__", "__slots__", "__slotnames__"],
}
CACHES: dict[type, set[str]] = {logging.Logger: {"_cache", "filters", "handlers", "manager", "parent"}}


def declare_constant(kind: type) -> None:
    """Say that nothing in this class's instances changes, other than caches and the contents of tensors."""
    CONSTANT.add(kind)


def declare_caches(kind: type, *attributes: str) -> None:
    """Say that what these attributes hold never changes a result."""
    CACHES.setdefault(kind, set()).update(attributes)
