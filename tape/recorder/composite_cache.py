"""Recording again what a function recorded for arguments of the same kind, without running it.

A function's handling of its arguments takes from one to ten times as long as recording its ops.
"""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from tape.ir.schema import INPUTS, NUMBER
from tape.recorder.log import Log, thread
from tape.recorder.record import append
from tape.recorder.signature_table import store
from tape.recorder.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])

# A signature and its operands, which count the tensors and then the steps; or a number and its node.
Step = tuple[Any, Any]
FEW = 16
_PLAIN, _TENSORS = {int, str, type(None), type}, {Tensor}
_type = attrgetter("_value.type")


def record_cached(key: tuple, tensors: Sequence[Tensor], function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`function(*arguments)`, whose ops depend on nothing but `key`, which has the types of its `tensors`."""
    log = thread.log
    steps, places = log.signatures.get(key), []
    for x in tensors:
        value = x._value
        places.append(value.position if value.epoch is log.epoch else log.enter(value, x))
    if steps and len(log.nodes) + len(steps) <= log.limit:  # past it, a flush could move the places
        for op, operands in steps:
            if operands is None:  # all that there is so far, in order
                return append(log, (op, *places))
            if type(operands) is list:
                result = append(log, (op, *map(places.__getitem__, operands)))
                places.append(result._value.position)
            else:
                places.append(log.add_number(op, operands))
        return result
    nodes, start, reads = log.nodes, len(log.nodes), log.reads
    result = function(*arguments)
    if isinstance(result, Tensor) and result._storage is not None and not any(result is x for x in tensors):
        result._storage = None  # it is not a view when its ops come from the cache either
    if log.reads != reads:  # a tensor stood for a size or an axis, say
        store(key, ())
    elif steps is None and not log.interceptors:
        store(key, False)  # it is learnt if it comes again
    elif steps is False and nodes is log.nodes and not log.tracing:
        _learn(key, log, places, start, result)
    return result


def _learn(key: tuple, log: Log, places: list[int], start: int, result: Any) -> None:
    nodes = log.nodes[start:]
    index = {position: i for i, position in enumerate([*places, *range(start, len(log.nodes))])}
    if len(index) < len(places) + len(nodes) or any(p not in index for node in nodes for p in node[1:]):
        return  # one tensor was given twice, or a number was shared with an earlier op
    steps: list[Step] = []
    for (op, *operands), value in zip(nodes, log.values[start:], strict=True):
        if op.schema is NUMBER:
            steps.append((value.data, log.nodes[value.position]))
        elif op.schema not in INPUTS and op.items is None and not op.can_fail:
            steps.append((op, [index[position] for position in operands]))
    if not steps or len(steps) < len(nodes) or type(result) is not Tensor or result._value is not log.values[-1]:
        steps = []
    elif steps[-1][1] == list(range(len(index) - 1)):
        steps[-1] = steps[-1][0], None
    store(key, tuple(steps))


def cached_composite(function: F) -> F:
    """For a function that does nothing but record, and whose integer arguments tend to repeat."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        key: list[Any] = [function, thread.device, *kwargs]
        tensors = []
        for x in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(x, Tensor):
                tensors.append(x)
                key.append(x._value.type)
            elif type(x) in _PLAIN or (type(x) is tuple and _PLAIN.issuperset(map(type, x))):
                key.append(x)
            elif type(x) is bool or isinstance(x, np.dtype):  # these are equal to integers and to names
                key.append((type(x), x))
            elif type(x) in (list, tuple) and len(x) <= FEW and _TENSORS.issuperset(map(type, x)):
                tensors += x
                key.append((list, *map(_type, x)))
            else:
                return function(*args, **kwargs)
        return record_cached(tuple(key), tensors, functools.partial(function, **kwargs) if kwargs else function, *args)

    return wrapper  # type: ignore[return-value]
