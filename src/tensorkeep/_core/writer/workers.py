"""Filling staged files, here or on an executor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress

from .. import crew
from ..concurrency import IN_ORDER, request_threads, thread_count
from ..errors import Error
from ..storage.local import LocalPath
from ..storage.location import Location
from ..tensor.transfer import Meter
from .emitting import emit
from .options import SaveOptions
from .plan import FilePlan


def write_staged(
    file: FilePlan,
    staged: Location,
    durable: bool,
    meter: Meter | None = None,
    hashed: bool = False,
) -> list[str]:
    if file.twin and _link(file.twin, staged):
        if meter:
            meter.add(file.size)
        return []
    with staged.writing(durable) as sink:
        return emit(file, sink, meter, hashed)


def _link(twin: Location, staged: Location) -> bool:
    """Whether that worked. If not, `staged` is ready to be written."""
    if type(twin) is not type(staged):
        return False
    staged.remove()
    try:
        twin.link(staged)
    except OSError:
        staged.stage(staged)
        return False
    return True


def check_arrived(files: Sequence[FilePlan], staged: Sequence[Location], writers: str) -> None:
    """Another process may have written to a disk or a store of its own, under the same name."""

    def size_of(location: Location) -> int | None:
        with suppress(FileNotFoundError):
            return location.open("copy", keep_open=False).size
        return None

    sizes = crew.gather(size_of, staged, request_threads(staged[0].needs))
    if absent := [i for i, file in enumerate(files) if sizes[i] != file.size]:
        raise Error(
            f"{len(absent)} of the {len(files)} files that the {writers} wrote are not in "
            f"{staged[0].parent().label} as this process sees it, so nothing was replaced. Save "
            "to a file system or a store that all of them share."
        )


def write_files(
    files: Sequence[FilePlan], options: SaveOptions, staged: Sequence[Location], meter: Meter | None
) -> None:
    executor, durable = options.executor, bool(options.durable)
    if executor is None:
        needs = staged[0].needs if staged else 0
        for file in files:
            needs |= file.table.needs()
        # One file system lock covers a file's writes, so files side by side are faster.
        count = 1 if needs & IN_ORDER else thread_count(needs)
        # Other threads may take every file, and only this one reports.
        report: Callable[[], None] = meter.add if meter else lambda: None
        report()
        with crew.ticking(report) if meter else nullcontext():
            crew.run(
                lambda i: write_staged(files[i], staged[i], durable, meter),
                range(len(files)),
                count,
                lambda _: report(),
            )
        return
    from concurrent.futures import as_completed, wait

    sizes = {}
    try:
        for file, location in zip(files, staged, strict=True):
            try:
                sizes[executor.submit(write_staged, file, location, durable)] = file.size
            except RuntimeError as error:
                # A background save may outlive the executor's block, or the program's end may have
                # closed it. Only the message tells that from a broken executor.
                if "shutdown" not in str(error):
                    raise
                write_staged(file, location, durable, meter)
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
    check_arrived(files, staged, "workers")
