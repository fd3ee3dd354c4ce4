"""`custom_gradient`: a function that brings its own gradient."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np

from autodiff.containers.structure import flatten_any
from autodiff.containers.trees import flatten, is_array
from gradients.closure_values import ClosureValues
from gradients.concrete_trace import trace_concrete
from gradients.custom_rule import PythonVjp, followed_now, is_watched, with_gradient
from gradients.derivative import fit
from gradients.flags import spread
from gradients.rule_checks import checked, rule_line, takes_one
from tape import ops
from tape.errors import GradientError
from tape.ir.types import broadcast_shapes
from tape.ops.aliasing import as_array
from tape.recorder.log import Moment
from tape.recorder.tensor import Tensor
from tape.variable import Variable

__all__ = ["custom_gradient"]


def custom_gradient(f: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Decorate a function that returns its result and a function from that result's `grad` to its arguments'.

    The second function returns one gradient per positional argument, a tuple if there are several. Variables and
    other tensors that `f` closes over are differentiated through `f`'s body as usual, unless the second function
    has a `variables` parameter: it then gets the Variables, and returns `(argument gradients, their gradients)`.
    """
    name = getattr(f, "__name__", type(f).__name__)

    @functools.wraps(f)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args = (*args, *_required_by_name(f, len(args), kwargs))
        owner = args[0] if args and getattr(type(args[0]), name, None) is wrapper else wrapper
        leaves, structure = flatten_any(args, lambda x: x is owner)  # a method's `self` is closed over
        places = [index for index, x in enumerate(leaves) if isinstance(x, Tensor | np.ndarray | np.generic)]
        start = Moment()
        returned: list[Any] = []

        def arguments(tensors: Sequence[Tensor]) -> Any:
            given = {i: as_array(x) if is_array(leaves[i]) else x for i, x in zip(places, tensors, strict=False)}
            return structure.unflatten([given.get(index, x) for index, x in enumerate(leaves)])

        def flat(*tensors: Tensor) -> list[Tensor]:
            pair = f(*arguments(tensors), **kwargs)
            if not isinstance(pair, tuple) or len(pair) != 2 or not callable(pair[1]):
                raise TypeError(f"{name} has @ad.custom_gradient, so it must return (result, gradient function)")
            results, nesting = flatten(pair[0], f"the result of {name}")
            returned.extend((nesting, pair[1]))
            return results

        def again(*tensors: Tensor) -> list[Tensor]:
            return flatten(wrapper(*arguments(tensors), **kwargs))[0]

        inputs = [ops.asarray(leaves[index]) for index in places]
        if not is_watched():
            plain = flat(*map(ops.copy, inputs))
            return returned[0].unflatten(plain)
        escapes: list[bool] = []
        results, graph, used = trace_concrete(flat, inputs, followed_now(), on_escape=lambda: escapes.append(True))
        nesting, rule = returned
        if results and any(x.type.inexact for x in inputs) and not any(x.type.inexact for x in results):
            raise GradientError(
                f"{name} has @ad.custom_gradient but returns {results[0].type}, which cannot carry a gradient, so its "
                "gradient function would never run. Return floats, as in ad.astype(x > 0, x.dtype)."
            )
        closed = [i for i, x in enumerate(used) if i >= len(inputs) and start.found(x._value.id) and x.type.inexact]
        variables = None
        if _takes_variables(rule):  # they become sources, right after the arguments
            owners = {i: owner() for i in closed if (owner := used[i]._value.owner) and owner() is not None}
            order = list(dict.fromkeys([*range(len(inputs)), *owners, *range(len(used))]))
            graph, used, variables = graph.pruned(order), [used[i] for i in order], list(owners.values())
        count = len(inputs) + len(variables or ())
        sources, others = used[:count], used[count:]
        backward = _UserBackward(name, rule, nesting, structure, places, sources, results, variables)
        backward.closure_values = ClosureValues(name, [x._value for x in used[len(inputs) :]])
        body, inputs = (graph, others) if len(closed) > len(variables or ()) else (None, [])
        marked = with_gradient(name, results, sources, PythonVjp(backward, again, bool(escapes)), body, inputs)
        return nesting.unflatten(marked)

    return wrapper


def _required_by_name(f: Callable[..., Any], given: int, kwargs: dict[str, Any]) -> Iterator[Any]:
    """Take the next positional arguments out of `kwargs`. Passed by name, they still get the rule's gradients."""
    for parameter in list(inspect.signature(f).parameters.values())[given:]:
        required = parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty
        if not required or parameter.name not in kwargs:
            return
        yield kwargs.pop(parameter.name)


def _takes_variables(rule: Callable[..., Any]) -> bool:
    code = getattr(rule, "__code__", None)  # `inspect.signature` takes ten times as long
    if code is None:
        return "variables" in inspect.signature(rule).parameters
    return "variables" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


class _UserBackward:
    """The function that a `custom_gradient` returned, over flat lists and with its results checked."""

    closure_values: ClosureValues

    def __init__(
        self,
        name: str,
        rule: Callable[..., Any],
        nesting: Any,
        structure: Any,
        places: list[int],
        sources: Sequence[Tensor],
        results: Sequence[Tensor],
        variables: list[Variable] | None,
    ) -> None:
        self.name, self.rule, self.nesting, self.structure, self.places = name, rule, nesting, structure, places
        self.inputs, self.outputs = [x.type for x in sources], [x.type for x in results]
        self.variables = variables

    def __call__(self, *grads: Tensor) -> list[Tensor | None]:
        cotangent = self.nesting.unflatten([Tensor(grad._value) for grad in grads])
        named = {} if self.variables is None else {"variables": self.variables}
        rule = functools.partial(self.rule, **named)
        several = isinstance(cotangent, tuple | list) and not takes_one(rule)
        returned = self.closure_values.call(rule, cotangent if several else [cotangent])
        extra: Sequence[Any] = []
        if self.variables is not None:
            is_pair = isinstance(returned, tuple | list) and len(returned) == 2
            if not is_pair or not isinstance(returned[1], tuple | list):
                raise GradientError(
                    f"the gradient function of {self.name} ({rule_line(self.rule)}) takes `variables`, so it must "
                    "return (argument gradients, a list of the Variables' gradients)"
                )
            returned, extra = returned
        flat = None if returned is None and self.structure.num_leaves == 1 else [*self._per_tensor(returned), *extra]
        broadcast = self.outputs[0].shape if len(self.outputs) == 1 and self._broadcasts() else None
        needs = [type_.inexact for type_ in self.inputs]
        results = checked(flat, self.inputs, self.outputs, needs, broadcast, self.name, self.rule)
        return [None if grad is None else fit(grad, type_) for grad, type_ in zip(results, self.inputs, strict=True)]

    def _broadcasts(self) -> bool:
        """Whether the result has the shape of the arguments broadcast together, as an elementwise op's has."""
        try:
            return broadcast_shapes(*[type_.shape for type_ in self.inputs]) == self.outputs[0].shape
        except ValueError:
            return False

    def _per_tensor(self, returned: Any) -> list[Any]:
        """One entry per array argument. Arguments that are not arrays, such as `self`, may be skipped."""
        arguments = self.structure.children
        listed = list(returned) if isinstance(returned, tuple | list) else [returned]
        if self.structure.flat and len(listed) == len(self.places) == len(arguments):  # the usual case
            return listed
        one_container = len(arguments) == 1 and bool(arguments[0].children)
        ends = list(accumulate(argument.num_leaves for argument in arguments))
        has_arrays = [
            any(end - a.num_leaves <= i < end for i in self.places) for a, end in zip(arguments, ends, strict=True)
        ]
        skipping = [spread(listed, has_arrays)] if len(listed) == sum(has_arrays) else []
        lone = [spread([returned], has_arrays)] if sum(has_arrays) == 1 else []
        for entries in [[returned], listed] if one_container else [listed, *lone, *skipping]:
            with suppress(ValueError, TypeError):
                leaves: list[Any] = []
                for argument, entry in zip(arguments, entries, strict=True):
                    leaves += [None] * argument.num_leaves if entry is None else argument.flatten_up_to(entry)
                return [leaves[index] for index in self.places]
        return listed
