"""A skeleton as a flat list of named leaves, and back. This is how a tree follows a transform."""

from __future__ import annotations

import re
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from . import limits
from .skeleton import (
    CONTAINERS,
    SEQUENCES,
    Slot,
    children,
    holds_tensors,
    join,
    name_at,
)

Step = tuple[type, Any]  # the type of a container, and a key in it


class Leaf(NamedTuple):
    """A tensor's slot, a plain value or an empty container."""

    name: str
    steps: tuple[Step, ...]  # from the root to it
    value: Any

    @property
    def is_plain(self) -> bool:
        return not isinstance(self.value, Slot) and not self.is_empty

    @property
    def is_empty(self) -> bool:
        return type(self.value) in (dict, list, tuple) and not self.value

    def renamed(self, name: str) -> Leaf:
        """The leaf under another name. It keeps the containers that both names lead through."""
        if name == self.name:
            return self
        value = self.value.named(name) if isinstance(self.value, Slot) else self.value
        parts = name.split(".")
        sizes = [str(key).count(".") + 1 for _, key in self.steps]
        if sum(sizes) != len(parts):
            return Leaf(name, _with_new_middle(self.steps, name), value)
        steps = []
        for (kind, key), size in zip(self.steps, sizes, strict=True):
            text, parts = ".".join(parts[:size]), parts[size:]
            new = _key(text) if type(key) is int else text
            steps.append((kind, key if str(key) == text else new))
        return Leaf(name, tuple(steps), value)


def _with_new_middle(steps: tuple[Step, ...], name: str) -> tuple[Step, ...]:
    low, high, middle = 0, len(steps), f".{name}."
    while low < high and middle.startswith(f".{steps[low][1]}."):
        low, middle = low + 1, middle[len(str(steps[low][1])) + 1 :]
    while low < high and middle.endswith(f".{steps[high - 1][1]}."):
        high, middle = high - 1, middle[: -len(str(steps[high - 1][1])) - 1]
    parts = middle[1:-1].split(".") if len(middle) > 1 else []
    if parts and any("." in str(key) for _, key in steps[low:high]):  # as in a state dict
        parts = [middle[1:-1]]
    return (*steps[:low], *_steps(parts), *steps[high:])


def _key(text: str) -> str | int:
    return int(text) if re.fullmatch("0|[1-9][0-9]{0,17}", text) else text


def _steps(parts: Iterable[str]) -> list[Step]:
    return [(list if type(key) is int else dict, key) for key in map(_key, parts)]


def leaves(
    node: Any, whole_lists: bool = True, path: str | None = None, steps: tuple[Step, ...] = ()
) -> Iterator[Leaf]:
    """With `whole_lists`, a list of plain values, such as a history of losses, is one leaf."""
    pairs = children(node)
    if (
        pairs is None
        or not node
        or (steps and type(node) in (deque, Namespace) and not holds_tensors(node))
        or (
            whole_lists
            and steps
            and type(node) in SEQUENCES
            and set(map(type, node)).isdisjoint((Slot, *CONTAINERS))
        )
    ):
        yield Leaf(name_at(path), steps, node)
        return
    for key, child in pairs:
        yield from leaves(child, whole_lists, join(path, key), (*steps, (type(node), key)))


def plain_values(root: Any) -> dict[str, Any]:
    """All that a skeleton holds besides tensors, by dotted name."""
    return {leaf.name: leaf.value for leaf in leaves(root) if leaf.is_plain}


class _Level(dict[Any, Any]):
    """A container that is being filled."""

    kind: type | None = None
    has_dotted_keys = False


def assembled(old: Sequence[Leaf], added: Sequence[str] = ()) -> Any:
    """A skeleton of these leaves, whose names differ, and of a slot for each `added` name.

    A list that has a gap becomes a dict with int keys, so that every leaf keeps its name. A
    deque or a Namespace that holds tensors becomes a list or a dict.
    """
    taken = {*added, *[leaf.name for leaf in old if not leaf.is_empty]}
    root = _Level()
    for leaf in old:
        if leaf.is_empty and not leaf.steps:
            root.kind = type(leaf.value)
        elif not leaf.is_empty:
            _put(root, leaf.steps or _steps([leaf.name]), leaf.value, taken)
        elif leaf.name not in taken:
            empty = _Level()
            empty.kind = type(leaf.value)
            _put(root, leaf.steps, empty, taken)
    for name in added:
        _put(root, _steps_to(root, name), Slot(name), taken)
    return _finished(root)


def _steps_to(level: _Level, name: str) -> list[Step]:
    """Into the deepest container that a new name leads to, and on in that container's style."""
    steps: list[Step] = []
    parts, size = name.split(".", limits.TREE_DEPTH), 1
    while size < len(parts):
        text = ".".join(parts[:size])
        key = text if text in level else _key(text)
        if isinstance(level.get(key), _Level):
            steps.append((dict, key))
            level, parts, size = level[key], parts[size:], 0
        size += 1
    if level.has_dotted_keys:
        return [*steps, (dict, ".".join(parts))]
    has_text_keys = type(next(iter(level), None)) is str
    return [*steps, (dict, parts[0] if has_text_keys else _key(parts[0])), *_steps(parts[1:])]


def _put(level: _Level, steps: Sequence[Step], value: Any, taken: set[str]) -> None:
    path: str | None = None
    joined: str | None = None  # keys that cannot be containers, since a leaf has that name
    for depth, (kind, key) in enumerate(steps, 1):
        level.kind = level.kind or kind
        key = key if joined is None else f"{joined}.{key}"
        if depth < len(steps) and (join(path, key) in taken or depth >= limits.TREE_DEPTH):
            joined = str(key)
            continue
        level.has_dotted_keys |= type(key) is str and "." in key
        level = level.setdefault(key, _Level() if depth < len(steps) else value)
        path, joined = join(path, key), None


def _finished(node: Any) -> Any:
    if not isinstance(node, _Level):
        return node
    if node.kind in SEQUENCES and node.keys() == set(range(len(node))):
        items = [_finished(node[i]) for i in range(len(node))]
        return tuple(items) if node.kind is tuple else items
    return {key: _finished(child) for key, child in node.items()}
