"""`save_state` and `load_state`: the Variables and generators that objects hold, in a safetensors file.

The file's metadata has one entry, "autodiff.state". It is JSON: `{"version": 1, "entries": {name: entry}}`. An entry
has the `crc32` of the array's bytes and the `dtype` that they stand for. safetensors lacks complex128, so complex
arrays are stored as floats with a last axis of two. A NumPy generator is stored as the bytes of its state in JSON.
"""

import copy
import functools
import json
import sys
import zlib
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from autodiff.graphs.storage import Path, read_bytes, replace
from autodiff.models.variables import by_name, held
from tape import ops
from tape.errors import TraceError
from tape.ir.types import real_dtype
from tape.recorder.log import thread
from tape.variable import Variable

__all__ = ["load_state", "save_state"]

VERSION = 1
METADATA_KEY = "autodiff.state"
NUMPY_GENERATOR = "numpy.random.Generator"  # in place of a dtype

_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_, "U8": np.uint8, "U16": np.uint16, "U32": np.uint32, "U64": np.uint64, "I8": np.int8,
    "I16": np.int16, "I32": np.int32, "I64": np.int64, "F16": np.float16, "BF16": ml_dtypes.bfloat16,
    "F32": np.float32, "F64": np.float64, "C64": np.complex64,
}  # fmt: skip

Stateful = Variable | np.random.Generator


def _stateful(objects: Any) -> dict[str, Stateful]:
    """Each entry of a dict is searched alone, so that its names do not depend on which others are given."""
    if thread.log.tracing:
        raise TraceError("state cannot be saved or loaded inside ad.jit or another trace. Do it between the calls.")
    pairs = []
    for key, item in objects.items() if type(objects) is dict else [(None, objects)]:
        found = held(item, (Variable, np.random.Generator))
        if not found and not (key is not None and _is_beside_weights(objects, item)):
            what = "this" if key is None else f"the entry {key!r}"
            raise TypeError(
                f"{what} ({type(item).__name__}) holds no Variable or generator, so it has no state to save or load. "
                "Keep a number such as the epoch in ad.Variable(0, trainable=False)."
            )
        pairs += [(name if key is None else f"{key}.{name}" if name else str(key), x) for name, x in found.items()]
    if not pairs:
        raise TypeError("the dict is empty, so it has no state to save or load")
    return by_name(pairs)


def _is_beside_weights(objects: dict[Any, Any], item: Any) -> bool:
    """Whether the dict is itself a model, and the item one of its settings, such as the name of an activation."""
    return (item is None or isinstance(item, str) or callable(item)) and bool(held(objects))


def _encoded(x: Stateful) -> tuple[np.ndarray, str]:
    if isinstance(x, np.random.Generator):
        text = json.dumps(x.bit_generator.state, default=lambda array: array.tolist())
        return np.frombuffer(text.encode(), np.uint8), NUMPY_GENERATOR
    array = np.asarray(x._array(), order="C")
    if x.type.kind == "c":
        array = array.reshape(-1).view(real_dtype(x.dtype)).reshape(*x.shape, 2)
    return array, x.dtype.name


def save_state(path: Path, objects: Any) -> None:
    """Write every Variable and random generator that the objects hold, by name, to a safetensors file.

    `objects` is a model, or a dict such as `{"model": model, "optimiser": optimiser, "rng": rng}`. The path may be an
    fsspec URL. If saving fails, a file that was there stays as it was.
    """
    arrays, entries = {}, {}
    for name, x in _stateful(objects).items():
        if name == "__metadata__":
            raise ValueError("safetensors keeps the name '__metadata__' for itself. Rename that key.")
        arrays[name], dtype = _encoded(x)
        entries[name] = {"dtype": dtype, "crc32": zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data)}
    metadata = {METADATA_KEY: json.dumps({"version": VERSION, "entries": entries})}
    replace(path, safetensors.numpy.save(arrays, metadata))


def _read(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's tensors as safetensors gives them, and the dtype that each stands for, if we wrote it."""
    data = read_bytes(path, sys.maxsize)
    try:
        tensors = dict(safetensors.deserialize(data))
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        if (text := (header.get("__metadata__") or {}).get(METADATA_KEY)) is None:
            return tensors, {}
        ours = json.loads(text)
        version = ours["version"]
        if version == VERSION:
            entries = {name: ours["entries"][name] for name in tensors}
            for name, tensor in tensors.items():
                if zlib.crc32(tensor["data"]) != entries[name]["crc32"]:
                    raise ValueError(f"the checksum of {name!r} is wrong")
            return tensors, {name: entry["dtype"] for name, entry in entries.items()}
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"its metadata lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {cause}") from None
    raise ValueError(f"{path} has version {version!r} of the state format, and this library reads version {VERSION}")


def _restorer(name: str, x: Stateful, tensor: dict[str, Any], meaning: str | None) -> Callable[[], Any]:
    """A function that gives `x` its stored value, and that cannot fail."""
    if isinstance(x, np.random.Generator):
        try:
            state = copy.deepcopy(x.bit_generator).state = json.loads(bytes(tensor["data"]))
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
            raise ValueError(f"{name!r} is not the state of a {type(x.bit_generator).__name__}: {error}") from None
        return functools.partial(setattr, x.bit_generator, "state", state)
    if tensor["dtype"] not in _DTYPES:
        raise ValueError(f"{name!r} is stored as {tensor['dtype']}, and its Variable is {x.type}")
    array = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
    if (meaning, array.dtype, array.shape[-1:]) in (("complex64", "f4", (2,)), ("complex128", "f8", (2,))):
        array = array.view(str(meaning))[..., 0]
    if meaning not in (None, array.dtype.name):
        raise ValueError(f"{name!r} was saved as {meaning} and is stored as {array.dtype}, for a {x.type} Variable")
    if array.shape != x.shape:
        raise ValueError(f"{name!r} has the shape {array.shape} in the file, and its Variable has the shape {x.shape}")
    if array.dtype != x.dtype:
        raise ValueError(f"{name!r} has the dtype {array.dtype} in the file, and its Variable has the dtype {x.dtype}")
    return functools.partial(x.assign, ops.asarray(array, device=x.device))


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def load_state(path: Path, objects: Any, *, ignore_extra: bool = False) -> None:
    """Give the objects the state that `save_state` wrote, or the weights in any safetensors file, by name.

    Entries of the saved dict may be left out, to load the model alone. Within those that are given, every name must
    be in the file with its shape and dtype, and the file may have others only with `ignore_extra`. If anything is
    wrong, it raises ValueError and changes nothing. Loading runs no code from the file.
    """
    targets = _stateful(objects)
    tensors, meanings = _read(path)
    extra = sorted(tensors.keys() - targets.keys())
    if missing := [name for name in targets if name not in tensors]:
        others = f" It has {_listed(extra)}." if extra else ""
        raise ValueError(f"{path} has no {_listed(missing)}.{others}")
    if type(objects) is dict:
        extra = [name for name in extra if name.startswith(tuple(f"{key}." for key in objects))]
    if extra and not ignore_extra:
        raise ValueError(
            f"{path} has {_listed(extra)}, which nothing given holds. To skip them, pass ignore_extra=True."
        )
    try:
        restorers = [_restorer(name, x, tensors.pop(name), meanings.get(name)) for name, x in targets.items()]
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    for restore in restorers:
        restore()
