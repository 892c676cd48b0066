"""`save` and `dumps`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorkeep import threads as threading
from tensorkeep.checkpoint import delivery_of
from tensorkeep.storage.location import Location
from tensorkeep.storage.sinks import BytesSink, FileSink
from tensorkeep.tensor.transfer import Meter, Progress
from tensorkeep.write.aliasing import Dedup
from tensorkeep.write.emit import emit
from tensorkeep.write.plan import FilePlan, SavePlan, plan
from tensorkeep.write.result import SaveResult
from tensorkeep.write.settings import Destination, SaveOptions, Settings, checked, settings_of

if TYPE_CHECKING:
    from concurrent.futures import Executor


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
    options: SaveOptions = {
        "metadata": metadata,
        "dedup": dedup,
        "max_shard_size": max_shard_size,
        "checksums": checksums,
        "durable": durable,
        "progress": progress,
        "executor": executor,
        "storage_options": storage_options,
        "stem": stem,
        "variant": variant,
        "group": group,
        "threads": delivery_of(tensors).threads if threads is None else threads,
    }
    return save_made(lambda: tensors, dest, options)


def save_made(make: Callable[[], Any], dest: Destination, options: SaveOptions) -> SaveResult:
    """Save the tensors that `make` returns. With a group, its failure is every rank's."""
    if options.get("group") is not None:
        from tensorkeep.write import ranks

        return ranks.save(make, dest, options)
    target, settings = checked(dest, options)
    return write(plan(make(), settings), target, settings)


def write(planned: SavePlan, target: Location | FileSink, settings: Settings) -> SaveResult:
    files, aliases = planned
    with threading.capped(settings.threads):
        if settings.executor is None and settings.shard_size is None:
            meter = Meter(settings.progress, files[0].size) if settings.progress else None
            write_file(files[0], target, settings.durable, meter)
            names = [str(target)] if isinstance(target, Location) else []
            return SaveResult(names, files[0].size, aliases)
        from tensorkeep.write import publishing, workers

        assert isinstance(target, Location)
        write_files = partial(workers.write_files, files, settings)
        return SaveResult(*publishing.publish(files, target, settings, write_files), aliases)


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
    [file], _ = plan(tensors, settings_of(metadata=metadata, dedup=dedup, checksums=checksums))
    threads = delivery_of(tensors).threads if threads is None else threads
    if threads is None:
        return to_bytes(file)
    with threading.capped(threads):
        return to_bytes(file)


def to_bytes(file: FilePlan) -> bytes:
    sink = BytesSink(file.size)
    emit(file, sink)
    return sink.result()


def write_file(
    file: FilePlan,
    target: Location | FileSink,
    durable: bool = False,
    meter: Meter | None = None,
    last_check: Callable[[], object] = lambda: None,
) -> None:
    """Write one file. `last_check` runs just before it replaces the old one, and may raise."""
    if isinstance(target, FileSink):
        emit(file, target, meter)
        target.flush(durable)
    else:
        target.check_can_replace()
        with target.replacing(durable, last_check) as sink:
            emit(file, sink, meter)
