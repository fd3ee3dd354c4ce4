"""The registry: one gradient function for each op, by the op's name."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

from tape.ir.schema import SCHEMAS, Schema, Signature, registry_changed
from tape.recorder.log import thread
from tape.recorder.tensor import Tensor


class Op:
    """One recorded op, as its gradient function sees it.

    Attributes:
        name: the op's name.
        inputs, outputs: tuples of Tensors.
        attrs: the op's other arguments, by name.
        needs: for each input, whether its gradient will be used.
        arrived: for each output, whether the target depends on it. If not, its `grad` is zeros.
    """

    __slots__ = ("arrived", "attrs", "flat_points", "inputs", "masks", "name", "needs", "needs_masks", "outputs")

    def __init__(
        self,
        signature: Signature,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        needs: Sequence[bool],
        arrived: Sequence[bool],
    ) -> None:
        self.name = signature.schema.name
        self.attrs: Mapping[str, Any] = MappingProxyType(signature.attrs)
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.needs, self.arrived = tuple(needs), tuple(arrived)
        # For the built-in rules of ops that hold graphs, which take masks through those themselves:
        self.masks: Sequence[Tensor | None] = (None,) * len(self.outputs)  # of the cotangents
        self.needs_masks: Sequence[bool] = (False,) * len(self.inputs)  # where the gradient is to be a `Masked`
        self.flat_points = 0  # what infinite slopes may follow: a case of `gradients.flat_points`

    def __repr__(self) -> str:
        return f"<{self.name} of {', '.join(str(x.type) for x in self.inputs)}>"


# `(op, grad)` to one gradient per input, or None for zero. An op with several outputs gets one `grad` for each,
# or a tuple of them if the rule has one parameter for it.
Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}

# Forward mode transposes an op's gradient rule, unless the op has one of these:
# `(signature, inputs, their tangents)` to the outputs' tangents. Each is a `Masked`, or None for zero.
JVP_RULES: dict[Schema, Rule] = {}


_BUILT_IN: dict[int, Rule] = {}  # by id, since a user's callable need not be hashable


def declare_built_in() -> None:
    """Called once, when the library's own rules have been registered and no others."""
    _BUILT_IN.update((id(rule), rule) for rule in RULES.values())


def is_built_in(rule: Rule) -> bool:
    """Built-in rules are pure, so they are traced once. Any other rule runs on every call."""
    return id(rule) in _BUILT_IN


def register_gradient(*names: str) -> Callable[[R], R]:
    """Make the decorated `(op, grad)` function the gradient of the named op, in place of any earlier one.

    It returns one gradient per input (a tuple if there are several), computed with `ad` functions so
    that it can be differentiated in turn. It need not undo broadcasting or cast, and None means zero.
    """
    for name in names:
        if not op_schema(name).differentiable:
            raise ValueError(f"tapes do not follow {name}, so its rule would never run. Use ad.custom_gradient.")

    def register(rule: R) -> R:
        if not callable(rule):
            raise TypeError(f"a gradient function takes (op, grad), but {rule!r} cannot be called")
        thread.log.sync()  # ops that open tapes have recorded keep the rule that they had
        RULES.update(dict.fromkeys(names, rule))
        registry_changed()
        return rule

    return register


def register_jvp(*schemas: Schema) -> Callable[[R], R]:
    """Give built-in ops a forward rule of their own. It is used only while their gradient rule is the built-in one."""

    def register(rule: R) -> R:
        JVP_RULES.update(dict.fromkeys(schemas, rule))
        return rule

    return register


def get_gradient(name: str) -> Rule:
    """The gradient function of the named op."""
    if op_schema(name).name not in RULES:
        raise LookupError(f"the op {name!r} has no gradient function")
    return RULES[name]


def list_ops() -> list[str]:
    """The names of all ops, sorted."""
    return sorted(SCHEMAS)


class UnknownOp(KeyError, ValueError):
    def __str__(self) -> str:
        return self.args[0]


def op_schema(name: str) -> Schema:
    """The schema of the named op."""
    if not isinstance(name, str):
        raise TypeError(f'expected the name of an op, such as "MatMul", and got {name!r}')
    if name not in SCHEMAS:
        by_case = {known.lower(): known for known in SCHEMAS}
        close = difflib.get_close_matches(name.lower().replace("_", ""), by_case, n=1)
        hint = f"Did you mean {by_case[close[0]]!r}?" if close else "Define it first with ad.define_op."
        raise UnknownOp(f"there is no op named {name!r}. {hint} ad.list_ops() lists them all.")
    return SCHEMAS[name]
