"""`save` and `dumps`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorkeep.storage.locate import locate
from tensorkeep.storage.location import Location
from tensorkeep.storage.sinks import BytesSink, FileSink
from tensorkeep.write import shards, workers
from tensorkeep.write.emit import Advance, Progress, advancing, emit
from tensorkeep.write.plan import FilePlan, plan, shard_bytes

if TYPE_CHECKING:
    from concurrent.futures import Executor


@dataclass(frozen=True)
class SaveResult:
    files: list[str]  # the paths or URLs written, the index last; none for a file object
    nbytes: int  # their total size
    aliases: dict[str, str]  # name -> the stored tensor whose bytes it shares


def save(
    tensors: Mapping[str, Any],
    dest: Any,
    *,
    metadata: Mapping[str, str] | None = None,
    dedup: str = "tied",
    max_shard_size: int | str | None = None,
    checksums: bool = False,
    durable: bool = False,
    progress: Progress | None = None,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> SaveResult:
    """Write tensors as safetensors. Whatever `dest` held stays whole until the new one is.

    tensors: a Checkpoint, or a mapping of numpy arrays, torch tensors, `Lazy` or other arrays.
    dest: a path, an fsspec URL or a binary file object. With `max_shard_size`, a folder.
    metadata: strings by name. None keeps a Checkpoint's.
    dedup: "tied" stores identical views once, "views" slices and transposes too, "none" nothing.
    max_shard_size: bytes of tensor data in each file: an int, "5GB" or "2GiB".
    checksums: record a SHA-256 of each tensor, and check the source's on the way.
    durable: sync to the disk before returning.
    progress: called with (done_bytes, total_bytes), in this thread.
    executor: writes each shard as one task.
    storage_options: passed to fsspec for a URL.
    """
    size = shard_bytes(max_shard_size)
    target = destination(dest, size, storage_options)
    if executor is not None and not isinstance(target, Location):
        raise ValueError(
            "Workers cannot write to a file object. Pass a path or a URL, or no executor."
        )
    files, aliases = plan(tensors, metadata, dedup, checksums, size)
    if size is None or isinstance(target, FileSink):
        write_file(files[0], target, durable, advancing(progress, files[0].size), executor)
        return SaveResult(
            [str(target)] if isinstance(target, Location) else [], files[0].size, aliases
        )
    replacement = shards.Replacement(target, files, durable)
    total = len(replacement.index) + sum(file.size for file in files)
    advance = advancing(progress, total, len(replacement.index))
    replacement.run(lambda staged: workers.fill(files, staged, durable, advance, executor))
    return SaveResult([str(target.child(name)) for name in replacement.names], total, aliases)


def dumps(
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, str] | None = None,
    dedup: str = "tied",
    checksums: bool = False,
) -> bytes:
    """The bytes that `save` would write."""
    [file], _ = plan(tensors, metadata, dedup, checksums)
    return to_bytes(file)


def to_bytes(file: FilePlan) -> bytes:
    sink = BytesSink()
    emit(file, sink)
    return sink.result()


def destination(
    dest: Any, shard_size: int | None, storage_options: Mapping[str, Any] | None
) -> Location | FileSink:
    if isinstance(dest, (str, os.PathLike)):
        return locate(dest, storage_options)
    if not hasattr(dest, "write"):
        raise TypeError(
            "The destination is a path, a URL or a binary file object, not a "
            f"{type(dest).__name__}. "
            "The tensors come first."
        )
    if shard_size is not None:
        raise ValueError("With max_shard_size the destination is a folder, not a file object.")
    return FileSink(dest)


def write_file(
    file: FilePlan,
    target: Location | FileSink,
    durable: bool = False,
    advance: Advance | None = None,
    executor: Executor | None = None,
) -> None:
    if isinstance(target, FileSink):
        emit(file, target, advance)
        target.flush(durable)
    elif executor is None:
        with target.replacing(durable) as sink:
            emit(file, sink, advance)
    else:
        staged = target.parent().child(shards.staged_prefix() + "file.safetensors")
        try:
            staged.stage(target)
            workers.fill([file], [staged], durable, advance, executor)
            staged.take_mode(target)
            staged.move(target, durable)
        except BaseException:
            with suppress(Exception):
                staged.remove()
            raise
        if durable:
            target.parent().sync()
