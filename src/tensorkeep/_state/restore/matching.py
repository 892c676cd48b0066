"""The first step of a restore: from a template and a checkpoint to a plan. It only looks."""

from __future__ import annotations

import enum
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from ..._core.header import skeleton
from ..._core.messages import quoted
from ..._core.tensor.base import Tensor
from ..._core.tensor.equality import are_equal
from .. import per_rank, type_notes
from ..flat import check_new
from ..nodes import (
    Pairs,
    is_module,
    is_optimizer,
    is_record,
    is_stateful,
    is_tensor,
    map_tree,
    state_children,
)
from .filling import can_be_filled
from .fitting import (
    MismatchError,
    check_key,
    fitted_tensor,
    fitted_value,
    identity,
    wants_tensor,
)
from .parts import Branch, Leaf, NewContainer, Part, Value, all_fit, walk
from .report import WHOLE, Finding, loaded
from .saved import ABSENT, Saved, names_under
from .saved_parts import AsSaved, match_stateful
from .torch_modules import match_module
from .torch_optimizers import match_optimizer

_PLAIN = (bool, int, float, str, bytes, PurePath, np.dtype, type(None))


class Plan(NamedTuple):
    root: Part
    parts: list[Part]  # those that will be loaded
    findings: list[Finding]


def match(template: Any, saved: Saved, in_place: bool) -> Plan:
    root = _Matcher(template, saved, in_place).tree(template, None)
    walked = list(walk(root))
    tied = _with_ties([part for part, is_loaded in walked if is_loaded and isinstance(part, Leaf)])
    walked = [(tied.get(part, part), is_loaded) for part, is_loaded in walked]
    findings = [
        finding
        for part, is_loaded in walked
        for finding in part.findings
        if is_loaded or finding.kind != "loaded"
    ]
    used = {name for part, _ in walked for name in part.used}
    # A template may have plain values of its own, as long as no saved one could have been meant.
    if not (in_place or saved.offers_values or saved.spare_values(used)):
        findings = [finding for finding in findings if finding.why != _PLAIN_VALUE]
    findings += [Finding("unused", name) for name in saved.unused(used)]
    return Plan(root, [part for part, is_loaded in walked if is_loaded], findings)


_PLAIN_VALUE = "a plain value"


def stateful_objects(tree: Any) -> dict[str | None, Any]:
    """Those that are not inside another, by path."""
    leaves: dict[str, Any] = {}
    map_objects(tree, leaves.__setitem__, lambda *_: None)
    return {None if node is tree else n: node for n, node in leaves.items() if is_stateful(node)}


def map_objects(tree: Any, leaf: Any, container: Any) -> Any:
    """`map_tree`, with stateful objects and long lists as leaves."""
    return map_tree(
        tree,
        leaf,
        container,
        lambda _, n: is_stateful(n) or skeleton.is_long_list(n),
        state_children,
    )


class _Matcher:
    def __init__(self, template: Any, saved: Saved, in_place: bool) -> None:
        self._template, self._saved, self._in_place = template, saved, in_place
        self._names: set[str] = set()

    @property
    def _as_saved(self) -> AsSaved:
        return AsSaved(self._saved, self._inner_object)  # kept, it would hold the tree in a cycle

    @cached_property
    def _modules(self) -> dict[str | None, Any]:
        return {p: node for p, node in stateful_objects(self._template).items() if is_module(node)}

    def tree(self, tree: Any, start: str | None) -> Part:
        """A part of the template whose containers say what must be there."""

        def path_of(name: str, node: Any) -> str | None:
            return start if node is tree else name

        def branch(node: Any, pairs: Pairs) -> Part:
            keys, parts = [key for key, _ in pairs], [part for _, part in pairs]
            return Branch(node, children=parts, keys=keys, in_place=self._in_place)

        part: Part = map_tree(
            tree,
            lambda name, node: self._node(node, path_of(name, node)),
            branch,
            lambda name, node: self._is_whole(node, path_of(name, node)),
            state_children,
            start,
        )
        return part

    def _is_whole(self, node: Any, path: str | None) -> bool:
        """Whether a node is matched as one, and not by its children."""
        if type(node) in skeleton.SCALARS:
            return False
        return is_stateful(node) or per_rank.is_per_rank(node) or self._may_have_grown(node, path)

    def _may_have_grown(self, node: Any, path: str | None) -> bool:
        saved = self._saved.value(path)
        if type(node) is list and type(saved) is list:  # such as a history of losses
            is_plain = all(
                isinstance(item, _PLAIN) and not (is_tensor(item) or isinstance(item, enum.Enum))
                for item in node
            )
            return not node or (is_plain and not skeleton.holds_tensors(saved))
        if isinstance(node, dict):
            return not node and path is not None and type(saved) is dict and bool(saved)
        if isinstance(node, (deque, Namespace)) and not is_record(node):
            return skeleton.children(saved) is not None
        are_long = skeleton.is_long_list(node) and skeleton.is_long_list(saved)
        return are_long and type(node) is type(saved) and len(node) == len(saved)

    def _node(self, old: Any, path: str | None) -> Part:
        if is_stateful(old) or per_rank.is_per_rank(old):
            return self._object(old, path)
        if type(old) not in skeleton.SCALARS and self._may_have_grown(old, path):
            return self._grown(old, path)
        in_place = self._in_place and wants_tensor(old) and can_be_filled(old)
        return self.leaf(skeleton.name_at(path), old, in_place)

    def _object(self, old: Any, path: str | None) -> Part:
        if is_module(old):
            return match_module(old, path, self._as_saved, self.leaf, self.tree)
        if is_optimizer(old):
            return match_optimizer(old, path, self._as_saved, self._modules)
        if per_rank.is_per_rank(old):
            return self._per_rank(old, path, self.tree)
        return match_stateful(old, path, self._as_saved)

    def _inner_object(self, old: Any, path: str | None) -> Part:
        """The same within an object's state, where a rank's part may have grown too."""
        if not isinstance(old, per_rank.PerRank):
            return self._object(old, path)

        def as_saved(value: Any, at: str) -> Part:
            return self._as_saved.match(value, self._saved.slots.get(at, self._saved.value(at)), at)

        return self._per_rank(old, path, as_saved)

    def _per_rank(self, old: Any, path: str | None, match_part: Callable[[Any, str], Part]) -> Part:
        name, node = skeleton.name_at(path), self._saved.value(path)
        if not per_rank.is_saved_part(node):
            return Part(old, [Finding("missing", name)])
        (rank, count), used = per_rank.place(), names_under(path, node)
        if node[per_rank.COUNT] != count:
            if isinstance(old, per_rank.RandomState) or old.on_resize == "keep":
                return Part(old, used=used)
            why = (
                f"was saved for each of {node[per_rank.COUNT]} ranks, and there are {count} now. "
                "To go on with the template's value, pass on_resize='keep' to that PerRank"
            )
            return Part(old, [Finding("mismatched", name, why)], used)
        if rank not in node[per_rank.PARTS]:
            why = f"holds no part for rank {rank}. Save with group= on every rank"
            return Part(old, [Finding("mismatched", name, why)], used)
        key = f"{per_rank.PARTS}.{rank}"
        at = skeleton.join(path, key)
        others = [other for other in used if not f"{other}.".startswith(f"{at}.")]
        part = match_part(per_rank.value_of(old), at)
        return Branch(old, used=others, children=[part], keys=[key], in_place=self._in_place)

    def _grown(self, old: Any, path: str | None) -> Part:
        node = self._saved.value(path)
        if isinstance(old, deque) != (type(node) in skeleton.SEQUENCES) and isinstance(
            old, (deque, Namespace)
        ):
            why = str(MismatchError(type(node).__name__, type(old).__name__))
            return Part(old, [Finding("mismatched", path or WHOLE, why)], names_under(path, node))
        part = self._as_saved.match(old, node, path)
        if isinstance(part, (Value, NewContainer)):
            return replace(part, in_place=self._in_place, fits=all_fit([part]))
        return part

    def leaf(self, name: str, old: Any, in_place: bool, saved_as: str | None = None) -> Part:
        """`saved_as` is a tensor's name in the checkpoint, if that is another."""
        check_new(self._names, name)
        self._names.add(name)
        saved, saved_as = self._saved, saved_as or name
        path = None if old is self._template else name
        node = ABSENT if saved_as in saved.table else saved.value(path)
        used = [saved_as] if node is ABSENT else names_under(path, node)
        try:
            if saved_as in saved.table:
                check_key(old, saved.slots.get(saved_as))
                new = fitted_tensor(old, saved.tensor(saved_as), name)
            elif node is ABSENT:
                why = "" if wants_tensor(old) else _PLAIN_VALUE
                return Leaf(old, [Finding("missing", name, why)], name=name, in_place=in_place)
            elif old is None and not skeleton.holds_tensors(node):
                return self._taken_for_none(node, path)
            else:
                new = fitted_value(old, node, name)
        except MismatchError as error:
            problem = [Finding("mismatched", name, str(error))]
            return Leaf(old, problem, used, name=name, in_place=in_place)
        if not isinstance(new, Tensor):
            return Value(old, loaded([name]), used, new=new, in_place=self._in_place)
        is_weak = saved.type_at(saved_as) == type_notes.WEAK
        return Leaf(
            old, loaded([name]), used, name=name, tensor=new, in_place=in_place, is_weak=is_weak
        )

    def _taken_for_none(self, node: Any, path: str | None) -> Part:
        part = self._as_saved.match(None, node, path)
        return replace(part, fits=all_fit([part]))


def _with_ties(leaves: list[Leaf]) -> dict[Part, Part]:
    """The leaves that change, since one tensor under several names needs one value, under any."""
    ties: dict[Hashable, list[Leaf]] = {}
    for leaf in leaves:
        if leaf.in_place:
            ties.setdefault(identity(leaf.old), []).append(leaf)
    changes: dict[Part, Part] = {}
    for tie in ties.values():
        if len(tie) > 1:
            changes.update(zip(tie, _settled(tie), strict=True))
    return changes | _undone_ties(leaves)


def _settled(tie: list[Leaf]) -> list[Leaf]:
    given = [(leaf, leaf.tensor) for leaf in tie if leaf.tensor is not None]
    if not given:
        return tie
    first, values = given[0]
    odd = [leaf for leaf, tensor in given[1:] if not are_equal(values, tensor)]
    if not odd and not any(f.kind == "mismatched" for leaf in tie for f in leaf.findings):
        return [replace(leaf, tensor=values, findings=loaded([leaf.name])) for leaf in tie]
    why = f"differs from {quoted(first.name)} in the checkpoint, and is tied to it in the template"
    return [
        replace(leaf, tensor=None, findings=[Finding("mismatched", leaf.name, why)] * (leaf in odd))
        if leaf.tensor is not None
        else leaf
        for leaf in tie
    ]


def _undone_ties(leaves: list[Leaf]) -> dict[Part, Part]:
    """`init_empty_weights` makes a parameter for each name of a tie, and those would drift."""
    firsts: dict[Hashable, Leaf] = {}
    changes: dict[Part, Part] = {}
    for leaf in leaves:
        is_on_meta = (
            leaf.in_place and getattr(leaf.old, "is_meta", False) and leaf.old.requires_grad
        )
        if is_on_meta and leaf.tensor is not None and leaf.tensor.spec.size:
            first = firsts.setdefault(leaf.tensor.key(), leaf)
            if first.old is not leaf.old:
                why = (
                    f"is tied to {quoted(first.name)} in the checkpoint, and not in the module on "
                    "the meta device. Call model.tie_weights() first, or to_empty() to keep them "
                    "apart"
                )
                changes[leaf] = replace(
                    leaf, tensor=None, findings=[Finding("mismatched", leaf.name, why)]
                )
    return changes
