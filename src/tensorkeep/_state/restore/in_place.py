"""Gives a caller's containers their new contents where they lie, since others may hold them too."""

from __future__ import annotations

from argparse import Namespace
from collections import deque
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any

from .. import generators, per_rank
from ..nodes import (
    THROUGH,
    Pairs,
    is_record,
    same_type_as,
    state_children,
)

if TYPE_CHECKING:
    pass


def can_change(node: Any) -> bool:
    if is_record(node):
        return not node.__dataclass_params__.frozen
    is_container = isinstance(node, (MutableMapping, list, deque, Namespace, per_rank.PerRank))
    return is_container or hasattr(type(node), "set_value")


def is_mutable(old: Any) -> bool:
    return isinstance(old, (set, list)) or bool(generators.kind_of(old))


def overwritten(old: Any, new: Any) -> Any:
    """`old` with the contents of `new` where it can take them, since others may hold it too."""
    if new is old:
        return old
    if (kind := generators.kind_of(old)) and generators.kind_of(new):
        generators.put(old, generators.state_of(new, kind))
    elif isinstance(old, Namespace) and isinstance(new, Namespace):
        overwritten(vars(old), vars(new))
    elif isinstance(old, deque) and isinstance(new, deque) and old.maxlen == new.maxlen:
        old.clear()
        old.extend(new)
    elif isinstance(old, list) and isinstance(new, list):
        old[:] = new
    elif isinstance(old, set) and isinstance(new, set):
        old.clear()
        old |= new
    elif isinstance(old, dict) and isinstance(new, dict):
        old.clear()
        for key, value in new.items():  # a Counter's `update` would add
            old[key] = value
    else:
        return new
    return old


def updated(node: Any, pairs: Pairs) -> Any:
    """`node` with its new children: itself if it can change, and otherwise one like it."""
    olds = state_children(node) or []
    changed = [
        (key, new) for (key, old), (_, new) in zip(olds, pairs, strict=True) if new is not old
    ]
    if changed and not can_change(node):
        return same_type_as(node, pairs)
    for key, new in changed:
        if key is THROUGH:
            node.set_value(new)  # an nnx Variable
        elif isinstance(node, per_rank.PerRank):
            node.value = new
        elif is_record(node) or isinstance(node, Namespace):
            setattr(node, key, new)
        else:
            node[key] = new
    return node
