"""`save_tree` and `load_tree`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorkeep.checkpoint import Checkpoint
from tensorkeep.errors import quoted
from tensorkeep.format import skeleton
from tensorkeep.format.dtypes import Array
from tensorkeep.read import arrays
from tensorkeep.read.opener import open_contents
from tensorkeep.tensor import loading
from tensorkeep.tensor.contents import Contents, Nesting
from tensorkeep.tree.flat import add_new, unflatten
from tensorkeep.tree.nodes import children, is_tensor, map_tree, plain_key, plain_like
from tensorkeep.write.save import SaveResult, save


def save_tree(tree: Any, dest: Any, **save_options: Any) -> SaveResult:
    """Save nested state. Its structure and its other leaves go in a record in the metadata."""
    tensors: dict[str, Any] = {}

    def leaf(name: str, value: Any) -> Any:
        if not is_tensor(value):
            return _plain_value(plain_key(value), name)
        add_new(tensors, name, value)
        return skeleton.Slot(name, isinstance(value, np.generic))

    shape = map_tree(tree, leaf, plain_like)
    flat = arrays.read(tensors)
    nesting = Nesting(lambda: shape, skeleton.encode(shape))
    return save(Checkpoint(Contents(flat.table, {}, flat.origin, nesting)), dest, **save_options)


def _plain_value(value: Any, name: str) -> Any:
    if children(value) is not None:  # an enum's value
        return map_tree(value, lambda _, part: _plain_value(plain_key(part), name), plain_like)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if value is not None:
        raise TypeError(
            f"The leaf at {quoted(name)} is a {type(value).__name__}. A tree holds arrays, enums, "
            "None, bool, int, float and str: convert it to one of those."
        )
    return None


def load_tree(source: Any, **open_options: Any) -> Any:
    """What `save_tree` saved, or a PyTorch file's whole object. Other sources are unflattened."""
    contents = open_contents(source, **open_options)
    if contents.nesting is None:
        return unflatten(loading.load(contents.table))
    shape = contents.nesting.skeleton()
    unplaced = loading.load(contents.table)
    tensors = dict(unplaced)
    tree = _filled(shape, tensors, unplaced)
    if unplaced:
        raise skeleton.disagreement(f"has no place for the tensor {quoted(next(iter(unplaced)))}")
    return tree


def _filled(node: Any, tensors: dict[str, Array], unplaced: dict[str, Array]) -> Any:
    if isinstance(node, skeleton.Slot):
        if node.name not in tensors:
            raise skeleton.disagreement(f"names the tensor {quoted(node.name)}, which is not there")
        unplaced.pop(node.name, None)
        return tensors[node.name][()] if node.scalar else tensors[node.name]
    pairs = skeleton.children(node)
    return (
        node
        if pairs is None
        else skeleton.rebuilt(node, [_filled(child, tensors, unplaced) for _, child in pairs])
    )
