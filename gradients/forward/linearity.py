"""Whether a user's rule is linear in `grad`, as it must be for forward mode to transpose it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tape.ir.graph import Graph
from tape.ir.schema import ITEM, Signature
from tape.ir.types import PYTHON_SCALARS
from tape.ops.control import CHECKPOINT, COND, CUSTOM_GRADIENT, SCAN
from tape.ops.masks import MASK, MASKED_PRODUCT, REPLACE
from tape.ops.singularities import KINK, STATIONARY
from tape.recorder.tensor import Tensor, on_host
from tape.recorder.tracing import CONSTANT

# How a value depends on `grad`. ZERO does not depend on it, and may be added to what does.
ZERO, FIXED, LINEAR = "zero", "fixed", "linear"


class NotLinear(Exception):
    """Its argument says how."""


def check_linear(graph: Graph, captured: Sequence[Tensor]) -> None:
    """Raise unless the graph's outputs are linear in the inputs before the captured ones."""
    roles: list[Any] = [LINEAR] * (graph.arity - len(captured)) + [ZERO if _is_zero(x) else FIXED for x in captured]
    roles = graph.emit(_Roles(), roles)
    for role in roles:
        if isinstance(role, NotLinear):
            raise role
    if FIXED in roles:
        raise NotLinear("a result does not depend on it")


def _is_zero(x: Tensor) -> bool:
    data = x._value.data if type(x._value.data) in (*PYTHON_SCALARS, np.ndarray) else on_host(x)
    return data is not None and not np.any(data)


class _Roles:
    """An emitter of roles. The role of what is not linear is the error, which matters only if it reaches a result."""

    def add(self, node: Any) -> Any:
        try:
            return self._role(node[0], list(node[1:]))
        except NotLinear as error:
            return error if node[0].items is None else [error] * len(node[0].items)

    def _role(self, signature: Signature, roles: list[Any]) -> Any:
        if signature.schema is ITEM:
            return roles[0][signature.attrs["index"]]
        if signature.schema in (CHECKPOINT, CUSTOM_GRADIENT):
            return roles
        if signature.schema in (KINK, MASK, MASKED_PRODUCT, REPLACE, STATIONARY):
            return roles[0]
        if LINEAR in roles and signature.schema is COND and roles[0] in (ZERO, FIXED):
            return list(map(_joined, *[branch.emit(self, roles[1:]) for branch in signature.graphs]))
        if LINEAR in roles and signature.schema is SCAN:
            return self._scan(signature, roles)
        role = _role(signature, roles)
        return role if signature.items is None else [role] * len(signature.items)

    def _scan(self, signature: Signature, roles: list[str]) -> list[str]:
        count = signature.attrs["carries"]
        while True:
            results = signature.attrs["body"].emit(self, roles)
            carries = list(map(_joined, roles[:count], results))
            if carries == roles[:count]:
                return carries + results[count:]
            roles = carries + roles[count:]


def _joined(*roles: Any) -> Any:
    for role in roles:
        if isinstance(role, NotLinear):
            return role
    if LINEAR in roles and FIXED in roles:
        raise NotLinear("it is combined with a term that does not depend on it")
    return LINEAR if LINEAR in roles else FIXED if FIXED in roles else ZERO


def _role(signature: Signature, roles: list[Any]) -> Any:
    schema = signature.schema
    for role in roles:
        if isinstance(role, NotLinear):
            return role
    if schema is CONSTANT:
        return FIXED if any(signature.attrs["data"]) else ZERO
    groups = [range(len(roles))] if schema.linear is True else schema.linear or []
    varying = {index for index, role in enumerate(roles) if role == LINEAR}
    if not varying:
        return ZERO if any(all(roles[index] == ZERO for index in group) for group in groups) else FIXED
    for group in groups:
        if varying.issubset(group) and signature.differentiable:
            return _joined(*[roles[index] for index in group])
    raise NotLinear(f"it goes through {schema.name}")
