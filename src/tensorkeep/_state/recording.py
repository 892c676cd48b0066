"""Takes a caller's tree apart for a save: into tensors by name, and a skeleton of the rest."""

from __future__ import annotations

import sys
from pathlib import PurePath
from typing import Any

import numpy as np

from .._core import frameworks
from .._core.concurrency import Ranks
from .._core.header import notes, skeleton
from .._core.header.skeleton import Slot
from .._core.messages import quoted
from .._core.tensor.nesting import record_of
from .._core.writer.plan import WithTree
from . import generators, identities, per_rank, type_notes, uniting
from .flat import add_new
from .nodes import (
    THROUGH,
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
from .uniting import Members

_ALONE = Ranks()
# By an optimizer's id: its parameters on this rank, and on all.
_Numberings = dict[int, tuple[Members, Members]]


def taken_apart(tree: Any, ranks: Ranks = _ALONE, step: Any = None) -> WithTree:
    """This rank's tensors, with the record of all ranks' trees. `step` is a manager's field."""
    taker = _Taker(tree, ranks.size, {})
    root, noted = taker.root, taker.notes
    if ranks.size > 1:
        if everyones := uniting.united_members(ranks.share(taker.members)):
            taker = _Taker(tree, ranks.size, taker.numberings(everyones))
        root, noted = uniting.united(ranks.share(taker.rank_tree))
        taker.tensors.buffers = taker.buffers()
    taker.tensors.record, taker.tensors.types = record_of(root, noted, step), noted.types
    return taker.tensors


class _Taker:
    def __init__(self, tree: Any, ranks: int, numberings: _Numberings) -> None:
        self._tree, self._ranks, self._numberings = tree, ranks, numberings
        self.tensors = WithTree()
        self.notes = notes.empty()
        self._slots: list[Slot] = []
        self._unlike_their_parameters: set[int] = set()  # such state cannot take a mesh from one
        self._objects: dict[str | None, Any] = {}  # the stateful ones, by path
        self._state_dict_at: list[str | None] = []  # the path of the object that was just visited
        self.root = map_tree(tree, self.leaf, self.container, self.visit, self.children)
        self._finish()

    def _local(self, optimizer: Any) -> Any:
        """Alone among several ranks, a ZeroRedundancyOptimizer must give the whole state itself."""
        is_with_all = getattr(optimizer, "world_size", 1) <= self._ranks
        return identities.local_optimizer(optimizer) if is_with_all else optimizer

    def children(self, node: Any) -> Pairs | None:
        if not is_optimizer(node):
            return state_children(node)
        state = (local := self._local(node)).state_dict()
        if local is not node:  # a scheduler changes only the outer one
            identities.copy_settings(node.param_groups, state["param_groups"])
        if id(node) in self._numberings:
            state = uniting.renumbered(state, *self._numberings[id(node)])
        return [(THROUGH, state)]

    def visit(self, name: str, node: Any) -> bool:
        """Take notes on each node before its children. True makes it a leaf."""
        path = None if node is self._tree else name
        if self._state_dict_at:
            path = self._state_dict_at.pop()
        elif note := self._note_of(node, path):
            self.notes.types[path or ""] = note
        if is_stateful(node):
            self._objects[path] = node
            self._state_dict_at.append(path)
            if is_optimizer(node):
                self._unlike_their_parameters |= identities.unlike_their_parameters(node)
        elif isinstance(node, dict):
            self.notes.add_versions(
                path, vars(node).get("_metadata") if hasattr(node, "__dict__") else None
            )
        return skeleton.is_long_list(node)

    def _note_of(self, node: Any, path: str | None) -> str | None:
        if type(node) in skeleton.SCALARS or node is per_rank.GLOBALS:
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
            add_new(self.tensors, name, random.key_data(value))
            return Slot(name, f"key:{random.key_impl(value)}")
        if not is_tensor(value):
            return _plain_value(value, name)
        add_new(self.tensors, name, value)
        framework = getattr(frameworks.owner_of(value), "name", "numpy")
        self._slots.append(
            Slot(name, "scalar" if isinstance(value, np.generic) else "tensor", framework)
        )
        return self._slots[-1]

    def container(self, node: Any, pairs: Pairs) -> Any:
        if not per_rank.is_per_rank(node):
            return plain_like(node, pairs)
        rank, count = per_rank.place()
        return {per_rank.COUNT: count, per_rank.PARTS: {rank: pairs[0][1]}}

    def _finish(self) -> None:
        if not self._objects and all(slot.framework == "numpy" for slot in self._slots):
            for slot in self._slots:  # a reader takes numpy for granted
                slot.framework = None
        self._modules = {path: node for path, node in self._objects.items() if is_module(node)}
        self._optimizers = {
            p or "": node for p, node in self._objects.items() if is_optimizer(node)
        }
        names = identities.parameter_names(self._modules)
        for path, optimizer in self._optimizers.items():
            kind = identities.of_optimizer(identities.local_optimizer(optimizer), names)[0]
            paths = identities.of_optimizer(self._local(optimizer), names)[1]
            if id(optimizer) in self._numberings:
                paths = [at for group in self._numberings[id(optimizer)][1] for at, _ in group]
            self.notes.optimizers[path] = kind, paths

    def members(self) -> dict[str, Members]:
        found: dict[str, Members] = {}
        for path, optimizer in self._optimizers.items():
            paths, found[path] = iter(self.notes.optimizers[path][1]), []
            for group in self._local(optimizer).param_groups:
                names = group.get("param_names") or [None] * len(group["params"])
                found[path].append([(next(paths), name) for name in names])
        return found

    def numberings(self, everyones: dict[str, Members]) -> _Numberings:
        ours = self.members()
        paths = ours.keys() & everyones.keys()
        return {id(self._optimizers[path]): (ours[path], everyones[path]) for path in paths}

    def rank_tree(self) -> uniting.RankTree:
        objects = {p: is_module(node) or is_optimizer(node) for p, node in self._objects.items()}
        return uniting.RankTree(self.root, self.notes, objects)

    def buffers(self) -> list[str]:
        live = [buffer for module in self._modules.values() for buffer in module.buffers()]
        if not live or not (owner := frameworks.owner_of(live[0])):
            return []
        known = set(map(owner.identity, live))
        return [
            name
            for name, value in self.tensors.items()
            if frameworks.owner_of(value) is owner and owner.identity(value) in known
        ]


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
