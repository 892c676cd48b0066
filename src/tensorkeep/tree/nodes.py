"""Taking a caller's tree apart, and putting one of the same types together."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

from tensorkeep.errors import quoted
from tensorkeep.format import limits, skeleton
from tensorkeep.produced import Lazy, is_array


def is_tensor(node: Any) -> bool:
    return (is_array(node) or isinstance(node, Lazy)) and not isinstance(node, str)


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and values, or None for a leaf."""
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, (list, tuple)):
        return list(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, (type, enum.Enum)):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    return None


def plain_key(key: Any) -> Any:
    while isinstance(key, enum.Enum):
        key = key.value
    return str(key) if isinstance(key, str) else key


def plain_like(node: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """A plain container for `node`: a dict where its children have names."""
    if isinstance(node, (list, tuple)) and not hasattr(node, "_fields"):
        return (list if isinstance(node, list) else tuple)(value for _, value in pairs)
    return {plain_key(key): value for key, value in pairs}


def same_type_as(node: Any, pairs: list[tuple[Any, Any]]) -> Any:
    if isinstance(node, dict):
        mapping = copy.copy(node)  # keeps a defaultdict's factory, and a state dict's attributes
        for key, value in pairs:
            mapping[key] = value
        return mapping
    kind: Any = type(node)
    if isinstance(node, Mapping):
        return kind(dict(pairs))
    if isinstance(node, (list, tuple)):
        return getattr(kind, "_make", kind)(value for _, value in pairs)
    # Not dataclasses.replace, which would run __post_init__ again and refuse init=False fields.
    instance = copy.copy(node)
    for key, value in pairs:
        object.__setattr__(instance, key, value)
    return instance


def map_tree(
    tree: Any,
    leaf: Callable[[str, Any], Any],
    container: Callable[[Any, list[tuple[Any, Any]]], Any],
    is_leaf: Callable[[str, Any], bool] = lambda name, node: False,
) -> Any:
    """Rebuild `tree` from `leaf(name, value)` and `container(old, new children)`."""
    nodes = 0

    def visit(node: Any, path: str | None, depth: int) -> Any:
        nonlocal nodes
        nodes += 1
        name = skeleton.name_at(path)
        if depth > limits.TREE_DEPTH or nodes > limits.TREE_NODES:
            raise ValueError(
                f"At {quoted(name)} the tree is past the limit of {limits.TREE_DEPTH} levels or "
                f"{limits.TREE_NODES:,} nodes. Does it contain itself?"
            )
        pairs = None if is_leaf(name, node) else children(node)
        if pairs is None:
            return leaf(name, node)
        for key, _ in pairs:
            if not skeleton.is_key(plain_key(key)):
                raise TypeError(
                    f"The key {quoted(key)} under {quoted(path or '')} is neither a string nor a "
                    "64-bit int."
                )
        return container(
            node, [(k, visit(v, skeleton.join(path, plain_key(k)), depth + 1)) for k, v in pairs]
        )

    return visit(tree, None, 0)
