"""One tree from those of a group's ranks, which may each hold a part, as pipeline stages do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core.header import notes, skeleton
from .._core.header.skeleton import Slot
from .._core.messages import quoted
from .._core.tensor.nesting import values_agree
from . import per_rank

# For each group of an optimizer, each parameter's path with the name that torch has for it.
Members = list[list[tuple[str | None, str | None]]]


def united_members(ranks: Sequence[dict[str, Members]]) -> dict[str, Members]:
    """All the parameters of each optimizer that has other ones on other ranks, by its path."""
    united = {}
    for path in {path: None for optimizers in ranks for path in optimizers}:
        first, *others = held = [optimizers[path] for optimizers in ranks if path in optimizers]
        if all(other == first for other in others):
            continue
        groups = [
            list({member: None for group in same for member in group})
            for same in zip(*held, strict=False)
        ]
        paths = [member[0] for group in groups for member in group]
        if len(set(map(len, held))) > 1 or None in paths or len(set(paths)) < len(paths):
            raise ValueError(
                f"The optimizer at {quoted(path)} has other parameters on other ranks, and they "
                "cannot be put together. Keep the model in the same tree, and give every rank the "
                "same parameter groups. Or wrap the optimizer in tk.PerRank."
            )
        united[path] = groups
    return united


def renumbered(state: dict[str, Any], ours: Members, everyones: Members) -> dict[str, Any]:
    """This rank's state dict, as a part of that of one optimizer with all the parameters."""
    numbers = {member: n for n, member in enumerate(m for group in everyones for m in group)}
    new, groups = dict[Any, Any](), []
    for group, local, whole in zip(state["param_groups"], ours, everyones, strict=True):
        new.update(zip(group["params"], map(numbers.get, local), strict=True))
        groups.append({**group, "params": [numbers[member] for member in whole]})
        if "param_names" in group:
            groups[-1]["param_names"] = [name for _, name in whole]
    states = {new.get(key, key): value for key, value in state["state"].items()}
    return {**state, "state": states, "param_groups": groups}


class RankTree(NamedTuple):
    root: Any
    notes: notes.Notes
    # The path of each stateful object -> whether a load gives it only the names that it asks for.
    objects: dict[str | None, bool]


def united(trees: Sequence[RankTree]) -> tuple[Any, notes.Notes]:
    noted, objects = notes.empty(), {}
    for tree in trees:
        objects.update(tree.objects)
        noted.types.update(tree.notes.types)
        noted.optimizers.update(tree.notes.optimizers)
        for path, versions in tree.notes.versions.items():
            noted.versions.setdefault(path, {}).update(versions)
    return _union([tree.root for tree in trees], None, objects, True), noted


def _union(
    nodes: list[Any], path: str | None, objects: dict[str | None, bool], may_differ: bool
) -> Any:
    """A rank must get back just what it saved. So only tensors and objects may be some ranks'."""
    first, may_differ = nodes[0], objects.get(path, may_differ)
    if len(nodes) == 1:
        return first
    if all(map(per_rank.is_saved_part, nodes)):
        parts = {rank: part for node in nodes for rank, part in node[per_rank.PARTS].items()}
        return first | {per_rank.PARTS: parts}
    if skeleton.branches(first) is None or any(type(node) is not type(first) for node in nodes):
        if not all(_are_same(first, node) for node in nodes):
            raise _difference(path)
        return first
    columns: dict[Any, list[Any]] = {}
    for node in nodes:
        for key, child in skeleton.children(node) or ():
            columns.setdefault(key, []).append(child)
    result = {}
    for key, column in columns.items():
        at = skeleton.join(path, key)
        if len(column) < len(nodes):
            is_part = at in objects or path in objects or skeleton.holds_tensors(column[0])
            if not (may_differ and is_part and type(first) is dict):
                raise _difference(at)
        result[key] = _union(column, at, objects, may_differ)
    return result if type(first) is dict else skeleton.rebuilt(first, result.values())


def _are_same(a: Any, b: Any) -> bool:
    if type(a) is type(b) is Slot:
        return (a.name, a.kind) == (b.name, b.kind)
    return values_agree(a, b)


def _difference(path: str | None) -> ValueError:
    return ValueError(
        f"The ranks differ in the plain values at {quoted(skeleton.name_at(path))}, and only one "
        "rank's would be saved. Wrap what is each rank's own in tk.PerRank."
    )
