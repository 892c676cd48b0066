"""Nested state without its data: plain containers and values, with a `Slot` for each tensor.

The containers are dicts, lists, tuples, deques and Namespaces. `tree_record` stores a skeleton.
"""

from __future__ import annotations

import re
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import FormatError
from ..messages import quoted
from . import limits

Children = Iterable[tuple[Any, Any]] | None
SCALARS = frozenset({type(None), bool, int, float, str})
SEQUENCES = (list, tuple, deque)
CONTAINERS = (dict, Namespace, *SEQUENCES)
_LONG = 100


class Slot:
    """The place of the tensor `name`.

    Its `kind` is "tensor", "scalar" for a numpy scalar, or "key:" and a jax generator's name.
    `framework` is the library that it was saved from, if that is known.
    """

    __slots__ = ("framework", "kind", "name")

    def __init__(self, name: str, kind: str = "tensor", framework: str | None = None) -> None:
        self.name = name
        self.kind = kind
        self.framework = framework

    def named(self, name: str) -> Slot:
        return Slot(name, self.kind, self.framework)


class DTypeName(str):
    """A dtype that numpy does not have, such as "torch.bfloat16"."""

    __slots__ = ()


class DeviceName(str):
    """A torch device, such as "cuda:0"."""

    __slots__ = ()


@dataclass(frozen=True)
class GeneratorState:
    """A random number generator. `kind` is the name of its class, and `state` is plain values."""

    kind: str
    state: Any


def join(path: str | None, key: object) -> str:
    """The name of a child. The root's path is None, since "" is a key like any other."""
    return str(key) if path is None else f"{path}.{key}"


def name_at(path: str | None) -> str:
    return "tensor" if path is None else path


def rank_copy(name: str, rank: int, count: int) -> str:
    """The name of one rank's copy of a buffer that differs between ranks. It has no slot."""
    return f"__rank_{rank}_of_{count}__.{name}"


def is_rank_copy(name: str) -> bool:
    return name.startswith("__rank_") and re.match(r"__rank_\d+_of_\d+__\.", name) is not None


def children(node: Any) -> Children:
    """The keys and values of a plain container, or None for a leaf."""
    if type(node) is dict:
        return node.items()
    if type(node) is Namespace:
        return vars(node).items()
    return enumerate(node) if type(node) in SEQUENCES else None


def is_long_list(node: Any) -> bool:
    """Whether it is a long sequence of scalars, such as a sampler's order. Those skip recursion."""
    return type(node) in SEQUENCES and len(node) > _LONG and SCALARS.issuperset(map(type, node))


def branches(node: Any) -> Children:
    """`children`, with a long list of scalars as a leaf."""
    return None if is_long_list(node) else children(node)


def rebuilt(node: Any, values: Iterable[Any]) -> Any:
    """A plain container like `node`, holding `values`."""
    if type(node) is dict:
        return dict(zip(node, values, strict=True))
    if type(node) is Namespace:
        return namespace(zip(vars(node), values, strict=True))
    return deque(values, node.maxlen) if type(node) is deque else type(node)(values)


def namespace(pairs: Iterable[tuple[str, Any]]) -> Namespace:
    result = Namespace()
    vars(result).update(pairs)  # not setattr, which would act on a name such as "__class__"
    return result


def mapped(node: Any, leaf: Callable[[str | None, Any], Any], path: str | None = None) -> Any:
    """A copy with `leaf(path, value)` for each leaf. A long list of scalars is copied as it is."""
    if is_long_list(node):
        return rebuilt(node, node)
    pairs = children(node)
    if pairs is None:
        return leaf(path, node)
    return rebuilt(node, [mapped(child, leaf, join(path, key)) for key, child in pairs])


def walk(
    node: Any, path: str | None = None, children_of: Callable[[Any], Children] = branches
) -> Iterator[tuple[str | None, Any]]:
    """Every node with its path, parents first."""
    yield path, node
    for key, child in children_of(node) or ():
        yield from walk(child, join(path, key), children_of)


def holds_tensors(node: Any) -> bool:
    return any(isinstance(child, Slot) for _, child in walk(node))


def renamed(root: Any, path: str | None) -> tuple[Any, dict[str, str]]:
    """The skeleton with its tensors named as if it lay at `path`, and new name -> old name."""
    old_names: dict[str, str] = {}

    def leaf(path: str | None, node: Any) -> Any:
        if not isinstance(node, Slot):
            return node
        if old_names.setdefault(name_at(path), node.name) != node.name:
            raise disagreement(f"has two paths that join to the name {quoted(name_at(path))}")
        return node.named(name_at(path))

    return mapped(root, leaf, path), old_names


def disagreement(problem: str) -> FormatError:
    return FormatError(
        f"The checkpoint's tree record {problem}. If this is one shard, open its folder; if "
        "another library changed the tensors, use tk.unflatten(tk.load(source))."
    )


def is_key(key: Any) -> bool:
    """Whether a dict may have this key."""
    # Longer ints can be chosen to share one hash, which makes a dict quadratic.
    is_int = type(key) is int and key.bit_length() <= 64
    return type(key) is str or is_int or (type(key) is tuple and is_member(key))


def is_member(value: Any) -> bool:
    """Whether a set may hold this: a scalar, bytes, or a small tuple of such."""
    parts = [value]
    for count, part in enumerate(parts):
        if count > limits.KEY_PARTS or type(part) not in (*SCALARS, bytes, tuple):
            return False
        parts += part if type(part) is tuple else ()
    return True
