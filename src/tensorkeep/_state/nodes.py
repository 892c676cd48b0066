"""Taking a caller's tree apart, and putting one of the same types together."""

from __future__ import annotations

import copy
import dataclasses
import enum
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._core import frameworks
from .._core.header import limits, skeleton
from .._core.messages import quoted
from .._core.produced import Lazy, is_array
from . import per_rank

Pairs = list[tuple[Any, Any]]


class _Through:
    """The key of a wrapper's only child, which adds nothing to a name."""


THROUGH = _Through()


def is_tensor(node: Any) -> bool:
    known = is_array(node) or isinstance(node, Lazy) or frameworks.owner_of(node)
    return bool(known) and not isinstance(node, str)


def is_module(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_stateful(node: Any) -> bool:
    methods = [getattr(type(node), name, None) for name in ("state_dict", "load_state_dict")]
    has_both = all(map(callable, methods)) and not per_rank.is_per_rank(node)
    return has_both and (is_module(node) or children(node) is None)


def is_optimizer(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))


def is_key(node: Any) -> bool:
    """Whether it is a typed random key of jax's, or describes one."""
    jax = sys.modules.get("jax")
    kinds = (jax.Array, jax.ShapeDtypeStruct) if jax else ()
    return bool(
        jax and isinstance(node, kinds) and jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key)
    )


def _pytree(node: Any) -> tuple[Pairs, Any] | None:
    """The children of a class that is registered with jax, and what rebuilds it from such."""
    jax = sys.modules.get("jax")
    if not jax or node is None or isinstance(node, (Mapping, list, tuple)):
        return None
    asked = iter([False])  # so that it goes one level down
    found, structure = jax.tree_util.tree_flatten_with_path(node, lambda _: next(asked, True))
    if jax.tree_util.treedef_is_leaf(structure) and found:
        return None
    fields = ("name", "key", "idx")
    keys = [next((getattr(k, f) for f in fields if hasattr(k, f)), str(k)) for (k,), _ in found]
    if keys == ["value"] and not dataclasses.is_dataclass(node):  # an nnx Variable
        keys = [THROUGH]
    return list(zip(keys, [child for _, child in found], strict=True)), structure


def is_record(node: Any) -> bool:
    """Whether it is a dataclass whose fields hold all its state. An nnx module is one with none."""
    if not dataclasses.is_dataclass(node):
        return False
    pytree, fields = _pytree(node), {field.name for field in dataclasses.fields(node)}
    return not pytree or all(key in fields for key, _ in pytree[0] if isinstance(key, str))


def state_children(node: Any) -> Pairs | None:
    """`children`, for training state: it looks into stateful objects and jax's pytrees too."""
    if is_stateful(node):
        return [(THROUGH, node.state_dict())]
    if per_rank.is_per_rank(node):
        return [(f"{per_rank.PARTS}.{per_rank.place()[0]}", per_rank.value_of(node))]
    pairs = children(node)
    if pairs is None and isinstance(node, (deque, Namespace)):
        return list(enumerate(node) if isinstance(node, deque) else vars(node).items())
    if type(node) in (dict, list, tuple, int, float, str) or (pytree := _pytree(node)) is None:
        return pairs
    if pairs is None or not is_record(node):
        return pytree[0]
    # A dataclass's static fields are state too, where they are plain values and not functions.
    dynamic = {id(value) for _, value in pytree[0]}
    return [(key, value) for key, value in pairs if id(value) in dynamic or _is_plain(value)]


def _is_plain(node: Any) -> bool:
    pairs = children(node)
    if pairs is None:
        return (
            node is None or isinstance(node, (bool, int, float, str, enum.Enum)) or is_tensor(node)
        )
    return all(_is_plain(value) for _, value in pairs)


def children(node: Any) -> Pairs | None:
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
    if isinstance(key, tuple):
        return tuple(map(plain_member, key))
    return str(key) if isinstance(key, str) else key


def plain_member(value: Any) -> Any:
    """A member of a set, or a part of a key. numpy's scalars are equal to Python's there."""
    return value.item() if isinstance(value, np.generic) else plain_key(value)


def plain_like(node: Any, pairs: Pairs) -> Any:
    """A plain container for `node`: a dict where its children have names."""
    if pairs and pairs[0][0] is THROUGH:
        return pairs[0][1]
    if isinstance(node, (list, tuple)) and not hasattr(node, "_fields"):
        return (list if isinstance(node, list) else tuple)(value for _, value in pairs)
    if isinstance(node, deque):
        return deque([value for _, value in pairs], node.maxlen)
    if isinstance(node, Namespace) and not dataclasses.is_dataclass(node):
        return skeleton.namespace(pairs)
    return {plain_key(key): value for key, value in pairs}


def same_type_as(node: Any, pairs: Pairs) -> Any:
    if isinstance(node, dict):
        mapping = copy.copy(node)  # keeps a defaultdict's factory, and a state dict's attributes
        for key, value in pairs:
            mapping[key] = value
        return mapping
    if per_rank.is_per_rank(node):
        if isinstance(node, per_rank.RandomState):
            return node
        return per_rank.PerRank(pairs[0][1], on_resize=node.on_resize)
    if isinstance(node, deque):
        return deque([value for _, value in pairs], node.maxlen)
    kind: Any = type(node)
    if isinstance(node, Mapping):
        return kind(dict(pairs))
    if isinstance(node, (list, tuple)):
        return getattr(kind, "_make", kind)(value for _, value in pairs)
    if not is_record(node) and (pytree := _pytree(node)):
        return pytree[1].unflatten([value for _, value in pairs])
    # Not dataclasses.replace, which would run __post_init__ again and refuse init=False fields.
    instance = copy.copy(node)
    for key, value in pairs:
        object.__setattr__(instance, key, value)
    return instance


def map_tree(
    tree: Any,
    leaf: Callable[[str, Any], Any],
    container: Callable[[Any, Pairs], Any],
    is_leaf: Callable[[str, Any], bool] = lambda name, node: False,
    children_of: Callable[[Any], Pairs | None] = children,
    start: str | None = None,
) -> Any:
    """Rebuild `tree` from `leaf(name, value)` and `container(old, new children)`."""
    return _Mapper(leaf, container, is_leaf, children_of).visit(tree, start, 0)


@dataclasses.dataclass
class _Mapper:
    """A class, since a nested function that calls itself would keep the tree alive in a cycle."""

    leaf: Callable[[str, Any], Any]
    container: Callable[[Any, Pairs], Any]
    is_leaf: Callable[[str, Any], bool]
    children_of: Callable[[Any], Pairs | None]
    nodes: int = 0

    def visit(self, node: Any, path: str | None, depth: int) -> Any:
        self.nodes += 1
        name = skeleton.name_at(path)
        if depth > limits.TREE_DEPTH or self.nodes > limits.TREE_NODES:
            raise ValueError(
                f"At {quoted(name)} the tree is past the limit of {limits.TREE_DEPTH} levels or "
                f"{limits.TREE_NODES:,} nodes. Does it contain itself?"
            )
        pairs = None if self.is_leaf(name, node) else self.children_of(node)
        if pairs is None:
            return self.leaf(name, node)
        if pairs and pairs[0][0] is THROUGH:
            return self.container(node, [(THROUGH, self.visit(pairs[0][1], path, depth + 1))])
        new = []
        for key, child in pairs:
            if not skeleton.is_key(plain := plain_key(key)):
                raise TypeError(
                    f"The key {quoted(key)} under {quoted(path or '')} is neither a string, a "
                    "64-bit int nor a small tuple."
                )
            new.append((key, self.visit(child, skeleton.join(path, plain), depth + 1)))
        return self.container(node, new)
