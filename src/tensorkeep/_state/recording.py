"""Takes a caller's tree apart for a save: into tensors by name, and a skeleton of the rest."""

from __future__ import annotations

import sys
from pathlib import PurePath
from typing import Any

import numpy as np

from .._core import frameworks
from .._core.header import notes, skeleton
from .._core.header.skeleton import Slot
from .._core.messages import quoted
from .._core.tensor.nesting import record_of
from .._core.writer.plan import WithTree
from . import generators, identities, per_rank, type_notes
from .flat import add_new
from .nodes import (
    Pairs,
    children,
    is_key,
    is_module,
    is_optimizer,
    is_stateful,
    is_tensor,
    map_tree,
    plain_key,
    plain_like,
    plain_member,
    state_children,
)


def taken_apart(tree: Any, step: Any = None) -> WithTree:
    """`step` is a manager's field for the record."""
    taker = _Taker(tree)
    root = map_tree(tree, taker.leaf, taker.container, taker.visit, state_children)
    return taker.finish(root, step)


class _Taker:
    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._tensors = WithTree()
        self._notes = notes.empty()
        self._slots: list[Slot] = []
        self._unlike_their_parameters: set[int] = set()  # such state cannot take a mesh from one
        self._objects: dict[str | None, Any] = {}  # the stateful ones, by path
        self._own_parts: list[dict[int, Any]] = []  # each {rank: part} of the skeleton
        self._state_dict_at: list[str | None] = []  # the path of the object that was just visited

    def visit(self, name: str, node: Any) -> bool:
        """Take notes on each node before its children. True makes it a leaf."""
        path = None if node is self._tree else name
        if self._state_dict_at:
            path = self._state_dict_at.pop()
        elif note := self._note_of(node, path):
            self._notes.types[path or ""] = note
        if is_stateful(node):
            self._objects[path] = node
            self._state_dict_at.append(path)
            if is_optimizer(node):
                self._unlike_their_parameters |= identities.unlike_their_parameters(node)
        elif isinstance(node, dict):
            self._notes.add_versions(
                path, vars(node).get("_metadata") if hasattr(node, "__dict__") else None
            )
        return skeleton.is_long_list(node)

    def _note_of(self, node: Any, path: str | None) -> str | None:
        if type(node) in skeleton.SCALARS:
            return None
        if not is_tensor(node):
            # A module or an optimizer has notes of its own, and a template.
            is_noted = path is not None and not (is_module(node) or is_optimizer(node))
            return type_notes.note_of(node) if is_noted else None
        note = type_notes.note_of_tensor(node)
        if note == type_notes.WEAK or id(node) in self._unlike_their_parameters:
            return note
        return None

    def leaf(self, name: str, value: Any) -> Any:
        if is_key(value):
            random = sys.modules["jax"].random
            add_new(self._tensors, name, random.key_data(value))
            return Slot(name, f"key:{random.key_impl(value)}")
        if not is_tensor(value):
            return _plain_value(value, name)
        add_new(self._tensors, name, value)
        framework = getattr(frameworks.owner_of(value), "name", "numpy")
        self._slots.append(
            Slot(name, "scalar" if isinstance(value, np.generic) else "tensor", framework)
        )
        return self._slots[-1]

    def container(self, node: Any, pairs: Pairs) -> Any:
        if not per_rank.is_per_rank(node):
            return plain_like(node, pairs)
        rank, count = per_rank.place()
        self._own_parts.append({rank: pairs[0][1]})
        return {per_rank.COUNT: count, per_rank.PARTS: self._own_parts[-1]}

    def finish(self, root: Any, step: Any) -> WithTree:
        if not self._objects and all(slot.framework == "numpy" for slot in self._slots):
            for slot in self._slots:  # a reader takes numpy for granted
                slot.framework = None
        names = identities.parameter_names({p: o for p, o in self._objects.items() if is_module(o)})
        for path, value in self._objects.items():
            if is_optimizer(value):
                self._notes.optimizers[path or ""] = identities.of_optimizer(value, names)
        self._tensors.record = record_of(root, self._notes, step)
        self._tensors.types = self._notes.types
        if self._own_parts:
            self._tensors.own_parts = self._own_parts
            noted = self._notes
            # The notes on a rank's own part may differ between ranks, and there is one record.
            for table in noted:
                for path in [path for path in table if f".{per_rank.PARTS}." in f".{path}"]:
                    del table[path]
            self._tensors.record_again = lambda: record_of(root, noted, step)
        return self._tensors


def as_dtype(value: Any) -> np.dtype[Any] | skeleton.DTypeName | None:
    """What a tree record holds for a dtype of numpy, jax or torch. None for anything else."""
    if isinstance(value, getattr(sys.modules.get("torch"), "dtype", ())):
        return skeleton.DTypeName(value)
    if isinstance(value, type):  # np.float32, or jax.numpy's
        value = np.dtype(value) if issubclass(value, np.generic) else getattr(value, "dtype", None)
    is_named = isinstance(value, np.dtype) and value.isnative and value.name in np.sctypeDict
    return value if is_named else None


def is_device(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "device", ()))


def _plain_value(value: Any, name: str) -> Any:
    if skeleton.is_long_list(value):
        return skeleton.rebuilt(value, value)
    value = plain_key(value)
    if children(value) is not None:  # an enum's value
        return map_tree(value, lambda _, part: _plain_value(part, name), plain_like)
    for kind in (bool, int, float, str, bytes):
        if isinstance(value, kind):
            return kind(value)  # type: ignore[arg-type]
    if value is None or isinstance(value, PurePath):
        return value
    if isinstance(value, (set, frozenset)):
        members = (frozenset if isinstance(value, frozenset) else set)(map(plain_member, value))
        if odd := [member for member in members if not skeleton.is_member(member)]:
            raise TypeError(
                f"The set at {quoted(name)} holds {quoted(odd[0])}. A set may hold None, bool, "
                "int, float, str, bytes and small tuples of those."
            )
        return members
    if is_device(value):
        return skeleton.DeviceName(value)
    if generator := generators.kind_of(value):
        return generators.state_of(value, generator)
    if (dtype := as_dtype(value)) is None:
        raise TypeError(
            f"The leaf at {quoted(name)} is a {type(value).__name__}. A tree holds arrays, objects "
            "with state_dict, enums, None, bool, int, float, str, bytes, paths, sets, dtypes, "
            "devices and random generators: convert it to one of those."
        )
    return dtype
