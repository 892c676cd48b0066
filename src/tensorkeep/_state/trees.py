"""`save_tree` and `load_tree`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .._core.checkpoint import contents_of, load_all, options_of
from .._core.errors import public
from .._core.header import skeleton
from .._core.messages import quoted
from .._core.options import OpenKeywords
from .._core.reader.opener import Openable, open_with
from .._core.tensor.transfer import Progress
from .._core.writer.options import Destination, SaveKeywords, SaveOptions
from .._core.writer.save import save_made
from .._core.writer.writing import SaveResult
from . import generators
from .flat import unflatten
from .nodes import is_key
from .recording import taken_apart

if TYPE_CHECKING:
    from typing_extensions import Unpack


@public
def save_tree(tree: Any, dest: Destination, **save_options: Unpack[SaveKeywords]) -> SaveResult:
    """Save nested state, such as a model with its optimizer and step.

    The arrays become ordinary tensors, named by their paths joined with dots. The structure and the
    plain values go into a record in the metadata. Nothing is pickled.

    Parameters
    ----------
    tree : object
        Made of dicts with str, int or tuple keys, lists, tuples, named tuples, deques, dataclasses,
        `argparse.Namespace`, enums, jax's pytrees, `PerRank`, and objects with `state_dict` and
        `load_state_dict`. Its leaves are tensors, jax's typed keys, and plain values: None, bool,
        int, float, str, bytes, paths, sets, dtypes, torch devices, and the random generators of
        Python, numpy and torch.
    dest : path, URL or binary file object
        As for `save`.
    **save_options
        The options of `save`: `metadata`, `dedup`, `max_shard_size`, `checksums`, `durable`,
        `progress`, `executor`, `storage_options`, `stem`, `variant`, `group`, `align` and
        `threads`.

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
    return save_made(lambda ranks: taken_apart(tree, ranks), dest, SaveOptions.of(save_options))


@public
def load_tree(
    source: Openable, *, progress: Progress | None = None, **open_options: Unpack[OpenKeywords]
) -> Any:
    """Load nested state as plain containers, with no template.

    Parameters
    ----------
    source : source
        Anything that `load` takes.
    progress : callable, optional
        Called with `(done_bytes, total_bytes)`, in the calling thread. Raise in it to cancel.
    **open_options
        The options of `open`: `mode`, `format`, `root`, `verify`, `repair`, `storage_options`,
        `framework`, `device`, `stem`, `variant` and `threads`.

    Returns
    -------
    object
        What `save_tree` saved, with dataclasses and named tuples as dicts, and enums as their
        values. Unless `framework` is "torch", torch's dtypes and devices are their names, and its
        generators are dicts. For a PyTorch file, its whole object. For other sources, and a
        transformed PyTorch file, the tensors as `unflatten` nests them.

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
    checkpoint = open_with(source, open_options, streams="hold")
    nesting = contents_of(checkpoint).nesting
    if nesting is None or (nesting.is_transformed and not nesting.record):
        if nesting:
            nesting.warn_of_left_out()
        return unflatten(load_all(checkpoint, progress))
    shape = nesting.skeleton()
    unplaced = load_all(checkpoint, progress)
    tensors = dict(unplaced)

    def tensor(slot: skeleton.Slot) -> Any:
        if slot.name not in tensors:
            raise skeleton.disagreement(f"names the tensor {quoted(slot.name)}, which is not there")
        unplaced.pop(slot.name, None)
        value = tensors[slot.name]
        return as_slot_says(slot, value)

    tree = with_tensors(shape, tensor, options_of(checkpoint).framework == "torch")
    if odd := [name for name in unplaced if not skeleton.is_rank_copy(name)]:
        raise skeleton.disagreement(f"has no place for the tensor {quoted(odd[0])}")
    return tree


def as_slot_says(slot: skeleton.Slot, value: Any) -> Any:
    """A tensor as a scalar or as a typed key, if it was saved as one."""
    jax = sys.modules.get("jax")
    if slot.kind.startswith("key:") and jax and isinstance(value, jax.Array) and not is_key(value):
        return jax.random.wrap_key_data(value, impl=slot.kind[4:])
    return value[()] if slot.kind == "scalar" else value


def with_tensors(node: Any, tensor: Callable[[skeleton.Slot], Any], for_torch: bool) -> Any:
    """A skeleton with its tensors and generators. Unless it is `for_torch`, torch is not needed."""
    return skeleton.mapped(
        node,
        lambda _, leaf: tensor(leaf) if type(leaf) is skeleton.Slot else live(leaf, for_torch),
    )


def live(value: Any, for_torch: bool) -> Any:
    """A skeleton's plain value as a caller had it."""
    if isinstance(value, skeleton.DTypeName):
        return (torch_dtype(value) if for_torch else None) or str(value)
    if isinstance(value, skeleton.DeviceName):
        return (torch_device(value) if for_torch else None) or str(value)
    if isinstance(value, skeleton.GeneratorState):
        can_be_made = for_torch or value.kind != generators.TORCH
        return generators.made(value) if can_be_made else value.state
    return set(value) if type(value) is set else value


def torch_dtype(name: str) -> Any:
    """Only ever a dtype, and from the module's own dict: looking a name up could import it."""
    torch = sys.modules["torch"]
    found = vars(torch).get(name.removeprefix("torch."))
    return found if isinstance(found, torch.dtype) else None


def torch_device(name: str) -> Any:
    with suppress(RuntimeError):
        return sys.modules["torch"].device(name)
    return None
