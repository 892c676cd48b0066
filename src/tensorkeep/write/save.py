"""`save` and `dumps`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypedDict

from tensorkeep.checkpoint import delivery_of
from tensorkeep.errors import redacted
from tensorkeep.format import index
from tensorkeep.read.opener import PathOrURL
from tensorkeep.storage import threads as threading
from tensorkeep.storage.local import locate
from tensorkeep.storage.location import Location
from tensorkeep.storage.sinks import BytesSink, FileSink
from tensorkeep.tensor.transfer import Meter, Progress
from tensorkeep.write.aliasing import Dedup
from tensorkeep.write.emit import emit
from tensorkeep.write.plan import FilePlan, plan, shard_bytes

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Writable(Protocol):
    def write(self, data: bytes, /) -> Any: ...


Destination = PathOrURL | Writable
# Fills staged files, one for each plan.
Filler = Callable[[list[Location], Meter], None]


class SaveOptions(TypedDict, total=False):
    """The options of `save`."""

    metadata: Mapping[str, str] | None
    dedup: Dedup
    max_shard_size: int | str | None
    checksums: bool
    durable: bool
    progress: Progress | None
    executor: Executor | None
    storage_options: Mapping[str, Any] | None
    stem: str | None
    variant: str | None
    group: Any
    threads: int | None


@dataclass(frozen=True)
class SaveResult:
    files: list[str]  # the paths or URLs written, the index last; none for a file object
    nbytes: int  # their total size
    aliases: dict[str, str]  # name -> the stored tensor whose bytes it shares

    def __repr__(self) -> str:
        files = list(map(redacted, self.files))
        return f"SaveResult(files={files!r}, nbytes={self.nbytes}, aliases={self.aliases!r})"


class Output(NamedTuple):
    """Where a save goes. A relative path has been settled."""

    target: Location | FileSink
    shard_size: int | None  # None for one file, and else `target` is a folder
    stem: str | None
    variant: str | None


def save(
    tensors: Mapping[str, Any],
    dest: Destination,
    *,
    metadata: Mapping[str, str] | None = None,
    dedup: Dedup = "tied",
    max_shard_size: int | str | None = None,
    checksums: bool = False,
    durable: bool = False,
    progress: Progress | None = None,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
    stem: str | None = None,
    variant: str | None = None,
    group: Any = None,
    threads: int | None = None,
) -> SaveResult:
    """Write tensors as safetensors. Whatever `dest` held stays whole until the new one is.

    tensors: a Checkpoint, or a mapping of numpy, torch, jax or cupy arrays, `Lazy` or the like.
    dest: a path, an fsspec URL or a binary file object. With `max_shard_size`, `stem` or
        `variant`, a folder.
    metadata: strings by name. None keeps a Checkpoint's.
    dedup: "tied" stores identical views once, "views" slices and transposes too, "none" nothing.
    max_shard_size: bytes of tensor data in each file: an int, "5GB" or "2GiB".
    checksums: record a SHA-256 of each tensor, and check the source's on the way.
    durable: sync to the disk before returning.
    progress: called with (done_bytes, total_bytes), in this thread.
    executor: writes each shard as one task.
    storage_options: passed to fsspec for a URL.
    stem, variant: which of the folder's checkpoints, as in `stem.variant.safetensors`.
    group: a torch.distributed process group, all of whose ranks make this call.
    threads: the most threads to use.
    """
    output = destination(dest, max_shard_size, storage_options, stem, variant)
    if (executor, group) != (None, None) and not isinstance(output.target, Location):
        raise ValueError(
            "Workers and ranks cannot write to a file object. Pass a path or a URL, or neither "
            "executor nor group."
        )
    if executor is not None and group is not None:
        raise ValueError("With group=, the ranks write the files. Pass no executor.")
    planner = partial(
        plan, metadata=metadata, dedup=dedup, checksums=checksums, shard_size=output.shard_size
    )
    with threading.capped(delivery_of(tensors).threads if threads is None else threads):
        if group is not None:
            from tensorkeep.write import ranks

            return ranks.save(tensors, planner, output, durable, progress, group)
        return write_all(*planner(tensors), output, durable, progress, executor)


def write_all(
    files: list[FilePlan],
    aliases: dict[str, str],
    output: Output,
    durable: bool,
    progress: Progress | None,
    executor: Executor | None,
) -> SaveResult:
    if executor is None and output.shard_size is None:
        meter = Meter(progress, files[0].size) if progress else None
        write_file(files[0], output.target, durable, meter)
        names = [str(output.target)] if isinstance(output.target, Location) else []
        return SaveResult(names, files[0].size, aliases)
    from tensorkeep.write import workers

    def fill(staged: list[Location], meter: Meter) -> None:
        workers.fill(files, staged, durable, meter, executor)

    return SaveResult(*publish(files, output, fill, durable, progress), aliases)


SAVE_OPTIONS = "\n\n    " + (save.__doc__ or "").partition("a folder.")[2].lstrip()


def dumps(
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, str] | None = None,
    dedup: Dedup = "tied",
    checksums: bool = False,
    threads: int | None = None,
) -> bytes:
    """The bytes that `save` would write."""
    [file], _ = plan(tensors, metadata, dedup, checksums)
    threads = delivery_of(tensors).threads if threads is None else threads
    if threads is None:
        return to_bytes(file)
    with threading.capped(threads):
        return to_bytes(file)


def to_bytes(file: FilePlan) -> bytes:
    sink = BytesSink(file.size)
    emit(file, sink)
    return sink.result()


def destination(
    dest: Any,
    max_shard_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    stem: str | None = None,
    variant: str | None = None,
) -> Output:
    if isinstance(dest, Output):
        return dest
    size = shard_bytes(max_shard_size)
    if stem is not None or variant is not None:
        index.Naming.checked(stem, variant)
        size = size or sys.maxsize
    if isinstance(dest, (str, os.PathLike)):
        return Output(locate(dest, storage_options), size, stem, variant)
    if not hasattr(dest, "write"):
        raise TypeError(
            "The destination is a path, a URL or a binary file object, not a "
            f"{type(dest).__name__}. The tensors come first."
        )
    if size is not None:
        raise ValueError(
            "With max_shard_size, stem or variant, the destination is a folder, not a file object."
        )
    return Output(FileSink(dest), None, None, None)


def write_file(
    file: FilePlan, target: Location | FileSink, durable: bool = False, meter: Meter | None = None
) -> None:
    if isinstance(target, FileSink):
        emit(file, target, meter)
        target.flush(durable)
    else:
        target.check_can_replace()
        with target.replacing(durable) as sink:
            emit(file, sink, meter)


def publish(
    files: list[FilePlan], output: Output, fill: Filler, durable: bool, progress: Progress | None
) -> tuple[list[str], int]:
    """Have `fill` write staged files, and put them in place. Gives their names and total size."""
    from tensorkeep.write import shards

    target = output.target
    assert isinstance(target, Location)
    total = sum([file.size for file in files])
    if output.shard_size is None:
        staged = target.parent().child(shards.staged_prefix() + "file.safetensors")
        target.check_can_replace()
        try:
            staged.stage(target)
            fill([staged], Meter(progress, total))
            staged.take_mode(target)
            staged.move(target, durable)
        except BaseException:
            with suppress(Exception):
                staged.remove()
            raise
        if durable:
            target.parent().sync()
        return [str(target)], total
    naming = index.Naming.checked(output.stem, output.variant)
    finals = naming.shards(len(files))
    homes = {name: final for file, final in zip(files, finals, strict=True) for name in file.table}
    fields = {"metadata": {"total_size": sum([file.data_size for file in files])}}
    replacement = shards.Replacement(
        target, finals, homes if files[1:] else None, fields, naming.index, naming.single, durable
    )
    total += len(replacement.index)
    meter = Meter(progress, total, len(replacement.index))
    target.make_folder()
    if output.stem is None:
        shards.refuse_shadowed(target, naming)
    with target.locked():
        replacement.run(lambda staged: fill(staged, meter))
    return [str(target.child(name)) for name in replacement.names], total
