"""Running a foreign function on tensors' values, and refusing to where that would lose a gradient."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from autodiff.arrays.writing import write
from tape.errors import GradientError
from tape.ops import other_types
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor

INTO_NDARRAY = (
    "a NumPy array cannot hold one. Write `a = a + t` in place of `a += t`, or `import autodiff.numpy as np`, "
    "whose np.zeros(shape) and np.array(a, float) are Tensors."
)
_PLAIN = frozenset({float, int, bool, complex, str, type(None), np.float64})


class HoldsTensors:
    """The base of our objects that stand for one of SciPy's, such as a spline, and keep Tensors in attributes."""


def _may_hold_tensors(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim > 0
    if not isinstance(value, Collection) or isinstance(value, str | bytes | range | HoldsTensors):
        return False
    return not hasattr(value, "shape")


def _leaves(value: Any) -> Iterator[Any]:
    """What nested lists, tuples and other containers hold."""
    if _may_hold_tensors(value):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, HoldsTensors):
        yield from _leaves(list(vars(value).values()))
    else:
        yield value


def holds_tensors(*arguments: Any) -> bool:
    """Whether there is a Tensor among nested arguments."""
    for x in arguments:
        if isinstance(x, Tensor | HoldsTensors):
            return True
        if type(x) not in _PLAIN and _may_hold_tensors(x):
            items = x.values() if isinstance(x, dict) else x
            if not _PLAIN.issuperset(map(type, items)) and holds_tensors(*items):
                return True
    return False


def followed(*arguments: Any) -> bool:
    """Whether a tape is following any tensor among nested arguments."""
    log = thread.log
    if not (log.listeners or log.tracing):
        return False
    return any(isinstance(x, Tensor) and x.type.inexact and log.follows(x._value) for x in _leaves(arguments))


def is_live(*arguments: Any) -> bool:
    """Whether the values of nested arguments cannot stand in for them, because of a tape or a trace."""
    if thread.log.tracing:
        return any(isinstance(x, Tensor) for x in _leaves(arguments))
    return followed(*arguments)


def unlabelled(x: Any) -> Any:
    """A pandas object as the array that NumPy's and SciPy's functions take it for, and anything else as it is."""
    is_pandas = not isinstance(x, Tensor | np.ndarray | float | int) and other_types.own_meaning(x)
    return np.asarray(x) if is_pandas else x


def _values(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.numpy()
    if isinstance(value, HoldsTensors) or not any(isinstance(x, Tensor) for x in _leaves(value)):
        return value
    return (tuple if isinstance(value, tuple) else list)(map(_values, value))


def on_values(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], name: str, why: str) -> Any:
    """Call a function on NumPy copies. Under a tape, it may give only integers, booleans or text."""
    watched = followed(*args, *kwargs.values())
    result = function(*_values(args), **{key: _values(value) for key, value in kwargs.items()})
    if watched and any(map(_could_carry_gradient, _leaves(result))):
        raise refusal(name, why)
    return result


def write_on_values(
    target: Tensor, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], name: str, why: str
) -> None:
    """`on_values` for a function that writes into its argument `target`."""
    if followed(*args, *kwargs.values()):
        raise refusal(name, why)
    changed = target.numpy()
    args = tuple(changed if x is target else x for x in args)
    on_values(function, args, {key: changed if x is target else x for key, x in kwargs.items()}, name, why)
    write(target, ..., changed)


def _could_carry_gradient(x: Any) -> bool:
    return not isinstance(x, int | str | None | np.dtype) and np.asarray(x).dtype.kind not in "biuUS"


def refusal(name: str, why: str) -> GradientError:
    return GradientError(
        f"{name} would lose the gradient of a tensor that a tape is following: {why} "
        "To leave the gradient out on purpose, pass x.numpy()."
    )
