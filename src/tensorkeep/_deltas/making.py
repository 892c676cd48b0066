"""`save_delta`."""

from __future__ import annotations

import errno
import os
import tempfile
import threading
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from .._core.checkpoint import Checkpoint, contents_of, is_checkpoint
from .._core.concurrency import CALLERS_MEMORY, capped
from .._core.errors import FormatError, public
from .._core.header import dtypes, index, records
from .._core.header.dtypes import U8, Array, Spec
from .._core.messages import advice
from .._core.options import OpenOptions
from .._core.reader.opener import open, read_location
from .._core.storage.local import LocalPath
from .._core.storage.local_sources import FileObject
from .._core.storage.location import Location
from .._core.storage.sinks import FileSink
from .._core.tensor.base import Reindex, Tensor
from .._core.tensor.derived import Computed, Operation, Tiled
from .._core.tensor.loading import IntoArrays
from .._core.tensor.stored import InMemory, Stored, sources_of
from .._core.tensor.table import Entry, Table
from .._core.tensor.transfer import Meter, Progress, transfer
from .._core.writer.intake import Watch, take_in
from .._core.writer.options import Destination, SaveKeywords, SaveOptions, destination
from .._core.writer.plan import SavePlan, Shard, cut_shards, lay_out, plan
from .._core.writer.writing import SaveResult, write
from .._state.nodes import is_tensor
from .._state.recording import taken_apart
from . import codes
from .record import BLOCKS, CHANGES, Box, Grid, Record

if TYPE_CHECKING:
    from typing_extensions import Unpack


@public
def save_delta(
    tensors: Any, dest: Destination, *, base: Any, **save_options: Unpack[SaveKeywords]
) -> SaveResult:
    """Save only what has changed since another checkpoint.

    With its base, the delta gives the new checkpoint bit for bit: names, dtypes, shapes, values,
    ties, metadata and tree. `adapters.delta` applies it to a Checkpoint, and `apply_delta` to a
    live model. The changes wait in a temporary file, beside `dest` if that is local.

    Parameters
    ----------
    tensors : source or tree
        The new state: anything that `open` or `save_tree` takes, such as a module's `state_dict()`.
    dest : path, URL or binary file object
        As for `save`.
    base : source or tree
        The old state, which whoever applies the delta has. If it is live, it must be a copy that
        training has not changed.
    **save_options
        The options of `save`, except `executor` and `group`. `metadata` and `dedup` describe the
        new checkpoint, where "views" counts as "tied". A delta always has checksums.
        `progress` counts the bytes that are
        compared. `storage_options` are for `dest`: give a remote side its own with `open`.

    Returns
    -------
    SaveResult
        The files that were written, and the new checkpoint's aliases.

    Raises
    ------
    ValueError
        If `dest` holds a whole checkpoint other than `tensors`, or a delta that `base` reads; if
        `base` is the very memory of `tensors`; or if an option is wrong.

    Examples
    --------
    >>> old = {"w": np.zeros(100_000, "float32")}
    >>> new = {"w": old["w"].copy()}
    >>> new["w"][7] = 1
    >>> tk.save_delta(new, "step.safetensors", base=old).nbytes < 1000
    True
    """
    if save_options.get("executor") is not None or save_options.get("group") is not None:
        raise ValueError(
            "One process makes a delta, so pass no executor or group. With DTensors, give one rank "
            "the full state dict, or make the delta from two saved checkpoints."
        )
    options = SaveOptions.of(save_options).checked(tensors)
    target = destination(dest, options)
    return save_changes(_side(tensors), _side(base), target, options)


def _side(value: Any) -> Any:
    """A Checkpoint, or else a mapping that `save` takes."""
    if is_checkpoint(value) or (isinstance(value, Mapping) and _is_flat(value)):
        return value
    is_file = isinstance(value, (str, os.PathLike, bytes, bytearray, memoryview))
    return open(value) if is_file or hasattr(value, "read") else taken_apart(value)


def _is_flat(values: Mapping[Any, Any]) -> bool:
    return all(isinstance(name, str) and is_tensor(values[name]) for name in values)


def save_changes(
    new: Any, base: Any, target: Location | FileSink, options: SaveOptions
) -> SaveResult:
    if options.checksums:
        new, base = (
            open(side, verify=True) if is_checkpoint(side) else side for side in (new, base)
        )
    old = contents_of(base).table if isinstance(base, Checkpoint) else take_in(base)
    dedup: Any = "none" if options.dedup == "none" else "tied"
    [file], aliases = plan(new, options._replace(max_shard_size=None, dedup=dedup))
    _refuse_live_base(file.table, old)
    if isinstance(target, Location):
        _refuse_to_replace_base(file.table, old, target, options)
    watch, fields = Watch([file.table, old]), file.metadata or {}
    record = Record(
        dict(zip(file.table, file.table.specs, strict=True)),
        aliases,
        [name for name in old if name not in file.table and name not in aliases],
        {key: text for key, text in fields.items() if not key.startswith(records.PREFIX)},
    )
    recorded = {records.DELTA: record.encode()} | {
        k: fields[k] for k in fields.keys() & {records.TREE}
    }
    folder = target.parent().path if isinstance(target, LocalPath) else ""
    with tempfile.TemporaryFile(dir=folder if os.path.isdir(folder) else None) as spool:
        with capped(options.threads):
            blocks, data = _compare(file.table, old, _Spool(spool), options.progress)
        watch.check()
        files = _lay_out(blocks, data, recorded, options).files
        return write(SavePlan(files, aliases), target, options._replace(progress=None))


def _refuse_live_base(new: Table, base: Table) -> None:
    """Sharing some tensors is how a caller says that they are unchanged. Sharing all is a slip."""
    if not new or not new.needs() & CALLERS_MEMORY:
        return
    shares_all = all(n in base and base[n].tensor.key() == e.tensor.key() for n, e in new.items())
    if (
        shares_all
        and set(base.keys_by_row()) == set(new.keys_by_row())
        and any(map(_can_change, new.values()))
    ):
        raise ValueError(
            "The base is the very memory of the new state, as a state_dict() from before the step "
            "is, so the delta would hold no change. Pass a copy, or a saved checkpoint."
        )


def _can_change(entry: Entry) -> bool:
    values = entry.tensor.borrow()
    return not entry.tensor.inputs and (values is None or bool(values.flags.writeable))


def _refuse_to_replace_base(
    new: Table, base: Table, target: Location, options: SaveOptions
) -> None:
    """Arrays do not say which file they came from, so any whole checkpoint may be the base."""
    is_folder = options.max_shard_size is not None
    stem = (options.stem or "model") if is_folder else None
    reading = OpenOptions(
        "copy", repair=True, verify=False, stem=stem, variant=options.variant, allows_delta=True
    )
    try:
        if is_folder and not any(
            map(index.Naming(stem or "", options.variant).owns, target.names())
        ):
            return
        there = read_location(target, reading)
    except OSError as error:
        # Nothing is there, or a pipe; or these credentials may only write, and so read no base.
        if error.errno not in (errno.ENOENT, errno.ESPIPE, errno.ENOTDIR, errno.EACCES):
            raise
        return
    except FormatError:
        return
    doomed = _files_of(there.table)
    if doomed & _files_of(base):
        why = "which its base is read from"
    elif there.delta is None and not doomed <= _files_of(new):
        why = "a whole checkpoint, which may be its base"
    else:
        return
    raise ValueError(
        f"The delta would replace {target.label}, {why}, and nothing could then apply it. Give "
        f"{advice('dest', 'DEST')} another name."
    )


def _files_of(table: Table) -> set[Hashable]:
    return {source.identity() for source in sources_of(*[e.tensor for e in table.values()])}


class _Spool:
    """A file that takes blocks from any thread, in any order."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._lock = threading.Lock()

    def add(self, data: bytes) -> tuple[int, int]:
        with self._lock:
            start = self.file.tell()
            return start, self.file.write(data)


class _Comparison(Operation):
    """From a new tensor, and the old one if it is alike, to the CRC of each block.

    On the way it spools each block's changes. As a `Computed` tensor it gets the threads,
    prefetching, checksums and care for callers' functions that every transfer has.
    """

    elementwise = False

    def __init__(self, spec: Spec, sides: int, spool: _Spool) -> None:
        self._element, self._sides, self._spool = spec.element, sides, spool
        self.grid = Grid(spec.shape)
        self.places = [(0, 0)] * self.grid.count  # each block's start and size in the spool

    def regions(self, box: Box) -> Sequence[Iterable[range]]:
        return [self.grid.values_of(box)] * self._sides

    def compute(self, out: Array, box: Box, *sides: Array) -> None:
        for i, (number, block) in enumerate(self.grid.each(box)):
            new, *old = (codes.bits_of(side[block], self._element) for side in sides)
            if data := codes.encode(new, old[0] if old else None, self._element):
                self.places[number] = self._spool.add(data)
            out.flat[i] = zlib.crc32(new.data)


def _compare(
    new: Table, old: Table, spool: _Spool, progress: Progress | None
) -> tuple[Array, Tensor]:
    """The table of blocks, and all their bytes in order."""
    comparisons, tensors = [], {}
    for name, (tensor, _) in new.items():
        sides = [tensor]
        if name in old and old[name].tensor.spec == tensor.spec:
            sides.append(old[name].tensor)
        comparisons.append(comparison := _Comparison(tensor.spec, len(sides), spool))
        tensors[name] = Computed(
            comparison, sides, Spec(dtypes.BY_CODE["U32"], comparison.grid.counts)
        )
    table, total = Table.of_tensors(tensors), new.nbytes
    crcs = [np.empty(spec.size, np.uint32) for spec in table.specs]

    def report(done: int, of: int) -> None:
        assert progress
        progress(total * done // (of or 1), total)

    transfer(table, IntoArrays(crcs), Meter(progress and report, table.nbytes))
    places = [place for comparison in comparisons for place in comparison.places]
    blocks = np.empty((len(places), 2), np.uint32)
    blocks[:, 0] = np.concatenate(crcs) if crcs else 0
    blocks[:, 1] = [size for _, size in places]
    source = FileObject(spool.file, "copy")
    parts = [Stored(source, start, Spec(U8, (size,))) for start, size in places if size]
    return blocks, Tiled.joining(parts, 0) if parts else Stored(source, 0, Spec(U8, (0,)))


def _lay_out(
    blocks: Array, data: Tensor, metadata: dict[str, str], options: SaveOptions
) -> SavePlan:
    tensors: dict[str, Tensor] = {BLOCKS: InMemory(blocks, BLOCKS)}
    size, shard_size = max(1, data.spec.size), options.max_shard_size
    for i, start in enumerate(range(0, size, step := shard_size or size)):
        part = Reindex.of(data.shape, {0: slice(start, start + step)})
        tensors[CHANGES.format(i)] = data.reindex(part)
    table = Table.of_tensors(tensors)
    parts = cut_shards(table, shard_size) if shard_size else [table]
    shards = [Shard(part, {} if i else metadata, True) for i, part in enumerate(parts)]
    return lay_out(shards, {}, options.align)
