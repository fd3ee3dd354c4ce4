"""Taking nested containers apart into leaves, and putting them together again with their order and types.

Containers are lists, tuples, named tuples, dicts, dataclasses, None, and whatever is registered with `jax.tree_util`.
JAX's own flattening sorts a dict's keys, which would change what `for layer in params.values()` computes.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
from jax import tree_util

from tape.recorder.tensor import Tensor

# The kinds of node. SEQUENCE and the three after it have children.
LEAF_NODE, FIXED, SEQUENCE, MAPPING, RECORD, REGISTERED = "leaf", "fixed", "sequence", "mapping", "record", "registered"

_new, _ONLY_TENSORS = tuple.__new__, {Tensor}
_USUAL_LEAVES = {Tensor, np.ndarray, int, float, bool, str}


class Structure(NamedTuple):
    """How leaves are nested. Two are equal if their containers have the same types, keys and order."""

    kind: str
    type: Any  # the container's class. A FIXED node has its value here, and a REGISTERED one JAX's description.
    keys: tuple[Any, ...]  # of a dict, or the attributes of a dataclass
    children: tuple[Structure, ...]
    num_leaves: int
    flat: bool  # every child is a leaf

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """The containers, around these leaves."""
        if self is LEAF:
            return next(iter(leaves))
        if self.flat and (self.type is list or self.type is tuple):
            return self.type(leaves)
        return self._built(iter(leaves))

    def _built(self, leaves: Iterator[Any]) -> Any:
        kind, type_, keys, children, count, flat = self
        if kind == LEAF_NODE:
            return next(leaves)
        if kind == FIXED:
            return type_
        items: Any = islice(leaves, count) if flat else []
        for child in () if flat else children:
            items.append(next(leaves) if child is LEAF else child._built(leaves))
        if kind == SEQUENCE:
            return type_(items) if type_ is list else tuple.__new__(type_, items)
        if kind == MAPPING:
            pairs = zip(keys, items, strict=True)
            return defaultdict(type_[1], pairs) if type(type_) is tuple else type_(pairs)
        if kind == REGISTERED:
            return type_.unflatten(items)
        record = object.__new__(type_)  # `__post_init__` has had its say
        for key, item in zip(keys, items, strict=True):
            object.__setattr__(record, key, item)
        return record

    def flatten_up_to(self, tree: Any, loosely: bool = False) -> list[Any]:
        """What `tree` has at each leaf. Dicts pair by key. It raises ValueError if `tree` is nested in another way.

        With `loosely`, containers other than dicts may stand for each other, as a list for a tuple.
        """
        if self.kind == LEAF_NODE:
            return [tree]
        if self.kind == FIXED:
            if self.type is None and tree is not None:
                raise ValueError(f"expected None, and got {type(tree).__name__}")
            return []
        kind, type_, keys, items = _one_level(tree) or (LEAF_NODE, None, (), ())
        by_key = kind == self.kind and kind in (MAPPING, RECORD) and set(keys) == set(self.keys)
        if by_key and keys != self.keys:
            items = list(map(dict(zip(keys, items, strict=True)).__getitem__, self.keys))
        if MAPPING in (kind, self.kind):
            fits = by_key
        else:
            same = kind == self.kind and type_ == self.type and (by_key or kind != RECORD)
            fits = len(items) == len(self.children) and (same or (loosely and kind not in (LEAF_NODE, FIXED)))
        if not fits:
            raise ValueError(f"expected containers nested as {self}, and got {flatten_any(tree)[1]}")
        if self.flat:
            return list(items)
        return [x for child, item in zip(self.children, items, strict=True) for x in child.flatten_up_to(item, loosely)]

    def replaced(self, nodes: Iterable[Structure]) -> Structure:
        """This structure with each leaf in turn replaced by a node."""
        rest = iter(nodes)
        if self.kind == LEAF_NODE:
            return next(rest)
        return self if self.kind == FIXED else _node(*self[:3], [child.replaced(rest) for child in self.children])

    def compose(self, inner: Structure) -> Structure:
        return self.replaced([inner] * self.num_leaves)

    def holding(self, values: Mapping[int, Any]) -> Structure:
        """This structure with the leaves at some indices made part of it, so that they pass through unchanged."""
        return self.replaced([_fixed(values[i]) if i in values else LEAF for i in range(self.num_leaves)])

    def sorted_order(self) -> list[int]:
        """The indices of the leaves, as they would come if the keys of each dict but an OrderedDict were sorted."""
        if self.kind == LEAF_NODE:
            return [0]
        starts = list(accumulate([child.num_leaves for child in self.children], initial=0))
        order: Iterable[int] = range(len(self.children))
        if self.kind == MAPPING and self.type is not OrderedDict:
            try:
                order = sorted(order, key=self.keys.__getitem__)
            except TypeError:  # keys of mixed types
                order = sorted(order, key=lambda i: (type(self.keys[i]).__name__, repr(self.keys[i])))
        return [starts[i] + index for i in order for index in self.children[i].sorted_order()]

    def paths(self) -> list[str]:
        """For each leaf, the text that reaches it, such as `['layers'][0].weight`."""
        if self.kind == LEAF_NODE:
            return [""]
        if self.kind == REGISTERED:
            pairs = tree_util.tree_leaves_with_path(self.type.unflatten(range(len(self.children))))
            steps = [tree_util.keystr(path) for path, _ in pairs]
        elif self.kind == RECORD or (self.kind == SEQUENCE and self.type not in (list, tuple)):
            steps = [f".{key}" for key in self.keys or self.type._fields]
        else:
            steps = [f"[{key!r}]" for key in self.keys or range(len(self.children))]
        return [step + rest for step, child in zip(steps, self.children, strict=True) for rest in child.paths()]

    def within_records(self) -> list[bool]:
        """For each leaf, whether a dataclass holds it."""
        if self.kind in (LEAF_NODE, RECORD):
            return [self.kind == RECORD] * self.num_leaves
        return [flag for child in self.children for flag in child.within_records()]

    def __repr__(self) -> str:
        if self.kind in (LEAF_NODE, FIXED):
            return "*" if self.kind == LEAF_NODE else repr(self.type)
        items = list(map(repr, self.children))
        if self.kind == MAPPING:
            return "{" + ", ".join(f"{key!r}: {item}" for key, item in zip(self.keys, items, strict=True)) + "}"
        if self.type is list or self.type is tuple:
            return ("[{}]" if self.type is list else "({},)" if len(items) == 1 else "({})").format(", ".join(items))
        return f"{(self.type.node_data()[0] if self.kind == REGISTERED else self.type).__name__}({', '.join(items)})"


def _fixed(value: Any) -> Structure:
    return Structure(FIXED, value, (), (), 0, False)


def _node(kind: str, type_: Any, keys: tuple[Any, ...], children: Sequence[Structure]) -> Structure:
    count, flat = 0, True
    for child in children:
        count += child.num_leaves
        flat = flat and child.kind == LEAF_NODE
    return _new(Structure, (kind, type_, keys, tuple(children), count, flat))


LEAF, NONE = Structure(LEAF_NODE, None, (), (), 1, False), _fixed(None)


class Opaque:
    """A base for dataclasses that are leaves."""


def _one_level(tree: Any) -> tuple[str, Any, tuple[Any, ...], Any] | None:
    """A container's kind, type, keys and items, or None for a leaf."""
    type_ = type(tree)
    if type_ is list or type_ is tuple:
        return SEQUENCE, type_, (), tree
    if type_ is dict or type_ is OrderedDict or type_ is defaultdict:
        return MAPPING, (type_, tree.default_factory) if type_ is defaultdict else type_, tuple(tree), tree.values()
    if isinstance(tree, Tensor):
        return None
    if tree is None:
        return FIXED, None, (), ()
    if tree_util.default_registry.flatten_one_level(tree) is not None:
        description: Any
        items, description = tree_util.tree_flatten(tree, lambda item: item is not tree)
        if isinstance(tree, tuple) and description.node_data() == (type_, None):  # a named tuple
            return SEQUENCE, type_, (), tree
        return REGISTERED, description, (), items
    if dataclasses.is_dataclass(type_) and not isinstance(tree, Opaque):
        found = {f.name: getattr(tree, f.name) for f in dataclasses.fields(tree) if hasattr(tree, f.name)}
        found |= getattr(tree, "__dict__", {})
        return RECORD, type_, tuple(found), found.values()
    return None


def _flattened(tree: Any, leaves: list[Any], is_leaf: Callable[[Any], object] | None) -> Structure:
    if is_leaf is None and (type(tree) is tuple or type(tree) is list):  # the usual containers, without a call
        kind, type_, keys, items = SEQUENCE, type(tree), (), tree
    elif (level := None if is_leaf is not None and is_leaf(tree) else _one_level(tree)) is None:
        leaves.append(tree)
        return LEAF
    elif level[0] == FIXED:
        return NONE
    else:
        kind, type_, keys, items = level  # type: ignore[assignment]
    if len(items) > 1 and _ONLY_TENSORS.issuperset(map(type, items)):  # the usual case, three times faster
        leaves += items
        return _new(Structure, (kind, type_, keys, (LEAF,) * len(items), len(items), True))
    start, children, flat = len(leaves), [], True
    for item in items:
        if type(item) in _USUAL_LEAVES:
            leaves.append(item)
            children.append(LEAF)
        else:
            children.append(child := _flattened(item, leaves, is_leaf))
            flat = flat and child is LEAF
    return _new(Structure, (kind, type_, keys, tuple(children), len(leaves) - start, flat))


def flatten_any(
    tree: Any, is_leaf: Callable[[Any], object] | None = None, like: Structure | None = None
) -> tuple[list[Any], Structure]:
    """The leaves, whatever they are, and how to nest them again.

    If `tree` differs from `like` only in the order of its dicts, it is taken in the order of `like`.
    """
    if type(tree) is Tensor:
        return [tree], LEAF
    leaves: list[Any] = []
    try:
        structure = _flattened(tree, leaves, is_leaf)
    except RecursionError:
        raise ValueError("a container holds itself, or is nested hundreds deep") from None
    if like is None or like == structure or like.num_leaves != len(leaves):
        return leaves, structure
    try:
        order = like.flatten_up_to(structure.unflatten(map(_Index, range(len(leaves)))))
    except ValueError:
        return leaves, structure
    return ([leaves[i] for i in order], like) if all(type(i) is _Index for i in order) else (leaves, structure)


class _Index(int):
    """Stands for a leaf while containers are compared."""
