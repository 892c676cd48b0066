"""Filling staged files, here or on an executor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tensorkeep.storage import threads
from tensorkeep.storage.local import LocalPath
from tensorkeep.storage.location import Location
from tensorkeep.tensor.transfer import Meter
from tensorkeep.write.emit import emit
from tensorkeep.write.plan import FilePlan

if TYPE_CHECKING:
    from concurrent.futures import Executor


def fill_one(file: FilePlan, staged: Location, durable: bool, meter: Meter | None = None) -> None:
    with staged.filling(durable) as sink:
        emit(file, sink, meter)


def fill(
    files: Sequence[FilePlan],
    staged: Sequence[Location],
    durable: bool,
    meter: Meter | None,
    executor: Executor | None,
) -> None:
    if executor is None:
        concurrency = staged[0].concurrency if staged else 0
        for file in files:
            concurrency |= file.table.concurrency()
        # One file system lock covers a file's writes, so files side by side are faster.
        count = 1 if concurrency & threads.IN_ORDER else threads.count(concurrency)
        # Other threads may take every file, and only this one reports.
        report: Callable[[], None] = meter.add if meter else lambda: None
        report()
        threads.run(
            lambda i: fill_one(files[i], staged[i], durable, meter),
            range(len(files)),
            count,
            lambda _: report(),
            on_failure=meter.cancel if meter else lambda: None,
            tick=report,
        )
        return
    from concurrent.futures import as_completed, wait

    sizes = {}
    try:
        for file, location in zip(files, staged, strict=True):
            sizes[executor.submit(fill_one, file, location, durable)] = file.size
        for future in as_completed(sizes):
            future.result()
            if meter:
                meter.add(sizes[future])
    except BaseException:
        # dask "cancels" a task that goes on running. On a local disk that is harmless, since a
        # task never creates its file. An upload would appear after the clean-up, so wait for it.
        local = isinstance(staged[0], LocalPath)
        wait([future for future in sizes if not (local and future.cancel())])
        raise
