"""`save_tree` and `load_tree`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkeep.checkpoint import contents_of, delivery_of
from tensorkeep.errors import quoted
from tensorkeep.format import skeleton
from tensorkeep.read.opener import Openable, OpenOptions, open
from tensorkeep.tensor.nesting import warn_of_lost
from tensorkeep.tree.flat import add_new, unflatten
from tensorkeep.tree.nodes import (
    children,
    is_key,
    is_tensor,
    map_tree,
    plain_key,
    plain_like,
    state_children,
)
from tensorkeep.write.plan import WithTree
from tensorkeep.write.result import SaveResult
from tensorkeep.write.save import save_made
from tensorkeep.write.settings import Destination, SaveOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


def save_tree(tree: Any, dest: Destination, **save_options: Unpack[SaveOptions]) -> SaveResult:
    """Save nested state, such as a model with its optimizer and step.

    The arrays become ordinary tensors, named by their paths joined with dots. The structure and the
    plain values go into a record in the metadata. Nothing is pickled.

    Parameters
    ----------
    tree : object
        Made of dicts with str or int keys, lists, tuples, named tuples, dataclasses, enums, jax's
        pytrees, and objects with `state_dict` and `load_state_dict`. Its leaves are tensors, jax's
        typed keys, and plain values: None, bool, int, float, str, bytes, paths and dtypes.
    dest : path, URL or binary file object
        As for `save`.
    **save_options
        The options of `save`: `metadata`, `dedup`, `max_shard_size`, `checksums`, `durable`,
        `progress`, `executor`, `storage_options`, `stem`, `variant`, `group` and `threads`.

    Returns
    -------
    SaveResult
        The files that were written.

    Raises
    ------
    TypeError
        If a leaf or a key is of another type. The message names its path.
    ValueError
        If two tensors' paths join to one name, or the tree is past a limit.

    Examples
    --------
    >>> _ = tk.save_tree({"layers": [{"w": np.ones(2)}], "step": 9}, "run.safetensors")
    >>> list(tk.open("run.safetensors"))
    ['layers.0.w']
    """
    return save_made(lambda: taken_apart(tree), dest, save_options)


def taken_apart(tree: Any) -> WithTree:
    tensors = WithTree()

    def leaf(name: str, value: Any) -> Any:
        if is_key(value):
            random = sys.modules["jax"].random
            add_new(tensors, name, random.key_data(value))
            return skeleton.Slot(name, f"key:{random.key_impl(value)}")
        if not is_tensor(value):
            return _plain_value(plain_key(value), name)
        add_new(tensors, name, value)
        return skeleton.Slot(name, "scalar" if isinstance(value, np.generic) else "tensor")

    tensors.record = skeleton.encode(map_tree(tree, leaf, plain_like, children_of=state_children))
    return tensors


def as_dtype(value: Any) -> np.dtype[Any] | skeleton.DTypeName | None:
    """What a tree record holds for a dtype of numpy, jax or torch. None for anything else."""
    if isinstance(value, getattr(sys.modules.get("torch"), "dtype", ())):
        return skeleton.DTypeName(value)
    if isinstance(value, type):  # np.float32, or jax.numpy's
        value = np.dtype(value) if issubclass(value, np.generic) else getattr(value, "dtype", None)
    is_named = isinstance(value, np.dtype) and value.isnative and value.name in np.sctypeDict
    return value if is_named else None


def _plain_value(value: Any, name: str) -> Any:
    if children(value) is not None:  # an enum's value
        return map_tree(value, lambda _, part: _plain_value(plain_key(part), name), plain_like)
    for kind in (bool, int, float, str, bytes):
        if isinstance(value, kind):
            return kind(value)  # type: ignore[arg-type]
    if value is None or isinstance(value, PurePath):
        return value
    if (dtype := as_dtype(value)) is None:
        raise TypeError(
            f"The leaf at {quoted(name)} is a {type(value).__name__}. A tree holds arrays, objects "
            "with state_dict, enums, None, bool, int, float, str, bytes, paths and dtypes: convert "
            "it to one of those."
        )
    return dtype


def load_tree(source: Openable, **open_options: Unpack[OpenOptions]) -> Any:
    """Load nested state as plain containers, with no template.

    Parameters
    ----------
    source : source
        Anything that `open` takes.
    **open_options
        The options of `open`: `mode`, `format`, `root`, `verify`, `repair`, `storage_options`,
        `framework`, `device`, `stem`, `variant` and `threads`.

    Returns
    -------
    object
        What `save_tree` saved, with dataclasses and named tuples as dicts, and enums as their
        values. For a PyTorch file, its whole object. For other sources, and a transformed PyTorch
        file, the tensors as `unflatten` nests them.

    Raises
    ------
    FormatError
        If the tree record and the tensors disagree, as they do in one shard of several.

    Examples
    --------
    >>> _ = tk.save_tree({"w": np.ones(2), "betas": (0.9, 0.99)}, "run.safetensors")
    >>> tk.load_tree("run.safetensors")["betas"]
    (0.9, 0.99)
    """
    checkpoint = open(source, **open_options)
    contents, delivery = contents_of(checkpoint), delivery_of(checkpoint)
    nesting = contents.nesting
    if nesting is None or (nesting.is_transformed and not nesting.record):
        warn_of_lost(nesting.left_out() if nesting else ())
        return unflatten(delivery.load(contents.table))
    warn_of_lost(nesting.lost)
    shape = nesting.skeleton()
    unplaced = delivery.load(contents.table)
    tensors = dict(unplaced)

    def tensor(slot: skeleton.Slot) -> Any:
        if slot.name not in tensors:
            raise skeleton.disagreement(f"names the tensor {quoted(slot.name)}, which is not there")
        unplaced.pop(slot.name, None)
        value = tensors[slot.name]
        if slot.kind.startswith("key:") and delivery.framework == "jax":
            return sys.modules["jax"].random.wrap_key_data(value, impl=slot.kind[4:])
        return value[()] if slot.kind == "scalar" else value

    tree = with_tensors(shape, tensor, delivery.framework == "torch")
    if unplaced:
        raise skeleton.disagreement(f"has no place for the tensor {quoted(next(iter(unplaced)))}")
    return tree


def with_tensors(node: Any, tensor: Callable[[skeleton.Slot], Any], for_torch: bool) -> Any:
    """A skeleton with its tensors. A dtype of torch's stays a name, unless it is `for_torch`."""
    if isinstance(node, skeleton.Slot):
        return tensor(node)
    if isinstance(node, skeleton.DTypeName):
        return (torch_dtype(node) if for_torch else None) or str(node)
    pairs = skeleton.children(node)
    if pairs is None:
        return node
    return skeleton.rebuilt(node, [with_tensors(child, tensor, for_torch) for _, child in pairs])


def torch_dtype(name: str) -> Any:
    """Only ever a dtype, and from the module's own dict: looking a name up could import it."""
    torch = sys.modules["torch"]
    found = vars(torch).get(name.removeprefix("torch."))
    return found if isinstance(found, torch.dtype) else None
