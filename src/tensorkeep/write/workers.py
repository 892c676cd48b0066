"""Filling staged files, here or on an executor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorkeep.storage.local import LocalPath
from tensorkeep.storage.location import Location
from tensorkeep.write.emit import Advance, emit
from tensorkeep.write.plan import FilePlan

if TYPE_CHECKING:
    from concurrent.futures import Executor


def fill_one(
    file: FilePlan, staged: Location, durable: bool, advance: Advance | None = None
) -> None:
    with staged.filling(durable) as sink:
        emit(file, sink, advance)


def fill(
    files: Sequence[FilePlan],
    staged: Sequence[Location],
    durable: bool,
    advance: Advance | None,
    executor: Executor | None,
) -> None:
    if executor is None:
        for file, location in zip(files, staged, strict=True):
            fill_one(file, location, durable, advance)
        return
    from concurrent.futures import as_completed, wait

    sizes = {}
    try:
        for file, location in zip(files, staged, strict=True):
            sizes[executor.submit(fill_one, file, location, durable)] = file.size
        for future in as_completed(sizes):
            future.result()
            if advance:
                advance(sizes[future])
    except BaseException:
        # dask "cancels" a task that goes on running. On a local disk that is harmless, since a
        # task never creates its file. An upload would appear after the clean-up, so wait for it.
        local = isinstance(staged[0], LocalPath)
        wait([future for future in sizes if not (local and future.cancel())])
        raise
