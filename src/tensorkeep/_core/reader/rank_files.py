"""One `torch.save` for each rank, of DTensors or ShardedTensors, as FSDP and verl leave them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..errors import FormatError, UnsupportedError
from ..header import limits
from ..header.dtypes import Shape, Spec
from ..messages import listed, quoted
from ..options import OpenOptions
from ..storage.location import Location
from ..storage.source import Source
from ..tensor.base import Tensor, Unreadable, readable
from ..tensor.contents import Contents, Origin
from ..tensor.equality import are_equal
from ..tensor.table import Table
from . import shards
from .distributed import lacking, whole_of
from .folder import PARTS_ADVICE, RANK_SAVE
from .formats import read_source
from .pytorch.pieces import Piece

# Each rank's batch norm keeps its own. As under DistributedDataParallel, rank 0's count.
_STATISTICS = ("running_mean", "running_var")
_SAME_STEP = "Take the files of all ranks from one step."


def read(
    folder: Location, files: list[str], everything: list[str], options: OpenOptions
) -> Contents:
    """`files` are the model's, whose names differ only in the rank."""
    found = [match for match in map(RANK_SAVE.fullmatch, files) if match]
    by_rank = {int(match["rank"]): match.string for match in found}
    count = int(found[0]["world"] or max(by_rank) + 1)
    if absent := next(({rank} for rank in range(count) if rank not in by_rank), None):
        raise lacking(folder.label, f"the file of rank {min(absent)}")
    if len(files) > count:
        raise FormatError(f"{folder.label} holds the files of several saves: {listed(files, 6)}.")
    files = [by_rank[rank] for rank in range(count)]
    extras = [name.replace("model_", "extra_state_", 1) for name in files]
    if found[0]["world"] and set(extras) <= set(everything) - set(files):
        _check_steps(open_all(folder, extras, replace(options, root=()))[0], extras, folder.label)
    parts, size = open_all(folder, files, options)
    contents = _joined(*parts, size, folder.label)
    contents.file = folder.child(files[0])
    return contents


def open_all(
    folder: Location, files: list[str], options: OpenOptions
) -> tuple[list[Contents], int]:
    """Each PyTorch file's contents, and the size of them all."""

    def read_one(source: Source, options: OpenOptions) -> tuple[Contents, int]:
        return read_source(source, replace(options, format="pytorch")), source.size

    opened = shards.open_each(
        folder, files, options, read_one, lambda name: lacking(folder.label, quoted(name))
    )
    return [contents for contents, _ in opened], sum([size for _, size in opened])


def _check_steps(extras: list[Contents], files: list[str], label: str) -> None:
    """The model's files record no step. verl's scheduler, beside each, does."""
    values = [extra.nesting.plain_values() if extra.nesting else {} for extra in extras]
    check_alike([of_rank.get("lr_scheduler.last_epoch") for of_rank in values], files, label)


def check_alike(steps: list[Any], files: list[str], label: str) -> None:
    for step, file in zip(steps, files, strict=True):
        if step != steps[0]:
            raise FormatError(
                f"In {label}, {quoted(file)} is from another step than {quoted(files[0])}: "
                f"{quoted(step)} against {quoted(steps[0])}. {_SAME_STEP}"
            )


def _joined(*arguments: Any) -> Contents:
    *parts, size, label = arguments
    first = parts[0]
    if flat := [name for name in first.table if name.endswith("_flat_param")]:
        raise UnsupportedError(
            f"{label} has a layout that cannot be read: {quoted(flat[0])} is a flat piece of "
            "FSDP's LOCAL_STATE_DICT, which records no names. Save a SHARDED_STATE_DICT."
        )
    is_sharded = any(isinstance(entry.tensor, Piece) for entry in first.table.values())
    if parts[1:] and not is_sharded:
        raise FormatError(
            f"{label} holds a file for each rank, with plain tensors that do not say how they were "
            f"cut. {PARTS_ADVICE} If they are replicas, open one by name."
        )
    for rank, part in enumerate(parts):
        if odd := first.table.keys() ^ part.table.keys():
            raise FormatError(
                f"In {label}, ranks 0 and {rank} differ in the names {listed(sorted(odd))}. They "
                "come from different saves, or from pipeline stages, which cannot be read."
            )
    tensors = {
        name: _tensor(name, [part.table[name].tensor for part in parts], label)
        for name in first.table
    }
    distinct = {tensor.key(): tensor.spec.nbytes for tensor in tensors.values()}
    limits.check_expansion(sum(distinct.values()), size, label)
    origin = Origin(_joined, (size, label), parts)
    contents = Contents(Table.of_tensors(tensors), first.metadata, origin, first.nesting)
    contents.is_rooted = True
    return contents.reading(*parts)


def _tensor(name: str, held: list[Tensor], label: str) -> Tensor:
    pieces = [tensor for tensor in held if isinstance(tensor, Piece)]
    if not pieces:
        if not (isinstance(held[0], Unreadable) or name.endswith(_STATISTICS)):
            _check_replicas(name, held, label)
        return held[0]
    if any(piece.tiles is None for piece in pieces):
        raise UnsupportedError(
            f"In {label}, tensor {quoted(name)} has a layout that cannot be read, such as FSDP "
            "over tensor parallelism. Load the files with torch, and save with "
            "tensorkeep.save(..., group=) or torch.distributed.checkpoint."
        )
    replicas: dict[tuple[Shape, Shape], list[Tensor]] = {}
    for corner, tensor in [tile for piece in pieces for tile in piece.tiles or ()]:
        replicas.setdefault((corner, readable(tensor).shape), []).append(tensor)
    elements = {tensor.spec.element for same in replicas.values() for tensor in same}
    if len(pieces) < len(held) or len(elements) != 1 or len({p.whole for p in pieces}) > 1:
        raise FormatError(
            f"In {label}, the ranks differ in the dtype or shape of tensor {quoted(name)}. They "
            "come from different saves."
        )
    for same in replicas.values():
        _check_replicas(name, same, label)
    tiles = [(corner, same[0]) for (corner, _), same in replicas.items() if same[0].spec.size]
    return whole_of(name, Spec(elements.pop(), pieces[0].whole), tiles, label)


def _check_replicas(name: str, replicas: list[Tensor], label: str) -> None:
    if not all(are_equal(replicas[0], other) for other in replicas[1:]):
        raise FormatError(
            f"In {label}, the ranks hold different values for their copies of tensor "
            f"{quoted(name)}, so a file may be from another step. {_SAME_STEP}"
        )
