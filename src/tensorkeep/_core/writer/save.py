"""`save` and `dumps`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..concurrency import Ranks, capped
from ..errors import public
from ..storage.sinks import BytesSink
from ..tensor.transfer import Progress
from .emitting import emit
from .intake import Watch
from .options import Dedup, Destination, Make, SaveOptions, destination
from .plan import FilePlan, plan
from .writing import SaveResult, write

if TYPE_CHECKING:
    from concurrent.futures import Executor


@public
def save(
    tensors: Mapping[str, Any],
    dest: Destination,
    *,
    metadata: Mapping[str, str] | None = None,
    dedup: Dedup = "tied",
    max_shard_size: int | str | None = None,
    checksums: bool | None = None,
    durable: bool | None = None,
    progress: Progress | None = None,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
    stem: str | None = None,
    variant: str | None = None,
    group: Any = None,
    align: int = 8,
    threads: int | None = None,
) -> SaveResult:
    """Save tensors as a safetensors file, or as a folder of shards.

    The old checkpoint at `dest` stays whole until the new one is complete. docs/storage.md says
    what a crash leaves.

    Parameters
    ----------
    tensors : mapping
        A Checkpoint, or a mapping from names to numpy arrays and scalars; torch, jax or cupy
        tensors on any device; `Lazy` tensors; or objects with `__array__`. An object that also has
        `shape` and `dtype`, as in h5py and zarr, is fetched when it is written.
    dest : path, URL, binary file object or writable buffer
        With `max_shard_size`, `stem` or `variant` it is a folder, which is created. A buffer, such
        as shared memory, is filled from its start.
    metadata : dict of str to str, optional
        Stored in the header. By default a Checkpoint keeps its own. Keys that start with
        "tensorkeep." are reserved.
    dedup : {"tied", "views", "none"}
        "tied" stores identical views of the same memory once. "views" also records slices, reshapes
        and transposes of a saved C-contiguous tensor. "none" writes every name in full, for readers
        that do not know our aliases.
    max_shard_size : int or str, optional
        The most bytes of tensor data in one file, such as 1000000, "5GB" or "2GiB". A larger tensor
        gets a file of its own.
    checksums : bool, optional
        Whether to record a SHA-256 of each tensor, and of the ties and plain values. By default
        they are recorded if `tensors` is a Checkpoint of a file that has them.
    durable : bool, optional
        Whether to sync the files and their folder before returning. Only that protects against a
        loss of power soon after the save. By default a save syncs if it replaces something.
    progress : callable, optional
        Called with `(done_bytes, total_bytes)`, in the calling thread.
    executor : concurrent.futures.Executor, optional
        Writes each file as one task. Its workers must see the same file system or store.
    storage_options : dict, optional
        Passed to fsspec for a URL.
    stem, variant : str, optional
        Which checkpoint of the folder to replace, as in `stem.variant.safetensors`. The default
        stem is "model". Beside `diffusion_pytorch_model` weights, which diffusers would go on
        reading, you must pass a stem.
    group : torch.distributed.ProcessGroup, optional
        All its ranks make this call, with the same destination. The checkpoint is the union of
        their names. Values may be DTensors, and any other must be equal on every rank that has it.
        If one rank fails, all raise, and the old checkpoint stays.
    align : int
        A multiple of 8. The data starts at a multiple of it, and the tensors whose sizes are
        multiples of it come first, so those start at multiples too. The format allows no holes, so
        the others are aligned only to their elements. 8 keeps the order of safetensors.
    threads : int, optional
        The most threads to use.

    Returns
    -------
    SaveResult
        The files that were written, and the names that became aliases.

    Raises
    ------
    TypeError, ValueError
        If a name, a value or an option is wrong, or a buffer is too small. Nothing has been written
        then.
    ChecksumError
        If the source fails its own checksums.
    Error
        If a torch tensor was changed while it was being saved, or another writer changed the same
        folder of a store.
    OSError
        If writing fails.

    Notes
    -----
    The output is deterministic. With no record and at most one metadata key, it is byte for byte
    what safetensors 0.8.0 writes. torch tensors that are saved with a record and no metadata get
    `{"format": "pt"}`, which accelerate requires. The plain values of a PyTorch file are not saved,
    and a warning names them.

    Examples
    --------
    >>> w = np.ones((2, 3), "float32")
    >>> result = tk.save({"embed": w, "head": w}, "model.safetensors", metadata={"step": "9"})
    >>> result.files, result.aliases
    (['model.safetensors'], {'head': 'embed'})
    """
    options = SaveOptions(
        metadata,
        dedup,
        max_shard_size,
        checksums,
        durable,
        progress,
        executor,
        storage_options,
        stem,
        variant,
        group,
        threads,
        align,
    )
    return save_made(lambda _: tensors, dest, options, tensors)


def save_made(
    make: Make, dest: Destination, options: SaveOptions, source: object = None
) -> SaveResult:
    """Save the tensors that `make` returns. With a group, its failure is every rank's."""
    if options.group is not None:
        from . import groups, ranks

        group = groups.Group(options.group)
        try:
            return ranks.prepare(make, dest, options, group).write()
        finally:
            group.leave()
    options = options.checked(source)
    target = destination(dest, options)
    return write(plan(make(Ranks()), options), target, options)


@public
def dumps(
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, str] | None = None,
    dedup: Dedup = "tied",
    checksums: bool | None = None,
    align: int = 8,
    threads: int | None = None,
) -> bytes:
    """Return the bytes of the file that `save` would write.

    Parameters
    ----------
    tensors : mapping
        Anything that `save` takes.
    metadata, dedup, checksums, align, threads
        As for `save`.

    Returns
    -------
    bytes
        A whole safetensors file.

    Raises
    ------
    TypeError, ValueError
        If a name, a value or an option is wrong.

    Examples
    --------
    >>> len(tk.dumps({"w": np.zeros(2, "float32")}))
    72
    """
    options = SaveOptions(metadata, dedup, None, checksums, threads=threads, align=align)
    options = options.checked(tensors)
    [file], _ = plan(tensors, options)
    if options.threads is None:
        return to_bytes(file)
    with capped(options.threads):
        return to_bytes(file)


def to_bytes(file: FilePlan) -> bytes:
    sink, watch = BytesSink(file.size), Watch([file.table])
    emit(file, sink)
    watch.check()
    return sink.result()
