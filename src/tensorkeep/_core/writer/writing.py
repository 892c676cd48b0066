"""Carries out a save's plan: one file here, and shards by way of `publishing`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..concurrency import capped
from ..errors import public
from ..messages import quoted, redacted
from ..storage.location import Location
from ..storage.sinks import BufferSink, FileSink
from ..tensor.stored import InMemory
from ..tensor.transfer import Meter
from .emitting import emit
from .intake import Watch
from .options import SaveOptions
from .plan import FilePlan, SavePlan


def write(
    planned: SavePlan,
    target: Location | FileSink,
    options: SaveOptions,
    before_commit: Callable[[], object] = lambda: None,
) -> SaveResult:
    """`before_commit` runs when all is written, just before it replaces the old checkpoint."""
    files, aliases = planned
    watch = Watch([file.table for file in files])

    def last_check() -> None:
        watch.check()
        before_commit()

    with capped(options.threads):
        if options.executor is None and options.max_shard_size is None:
            meter = Meter(options.progress, files[0].size) if options.progress else None
            write_file(files[0], target, options.durable, meter, last_check)
            names = [str(target)] if isinstance(target, Location) else []
            return SaveResult(names, files[0].size, aliases)
        from . import publishing, workers

        assert isinstance(target, Location)

        def write_staged(staged: list[Location], meter: Meter, durable: bool) -> None:
            workers.write_files(files, options._replace(durable=durable), staged, meter)
            last_check()

        return SaveResult(*publishing.publish(files, target, options, write_staged), aliases)


def write_file(
    file: FilePlan,
    target: Location | FileSink,
    durable: bool | None = None,
    meter: Meter | None = None,
    last_check: Callable[[], object] = lambda: None,
) -> None:
    """Write one file. `last_check` runs just before it replaces the old one, and may raise."""
    if isinstance(target, BufferSink):
        _refuse_overlap(file, target)
    if isinstance(target, FileSink):
        emit(file, target, meter)
        last_check()
        target.flush(bool(durable))
    else:
        target.check_can_replace()
        if durable is None:
            durable = target.is_on_disk()
        with target.replacing(durable, last_check) as sink:
            emit(file, sink, meter)


def _refuse_overlap(file: FilePlan, target: BufferSink) -> None:
    from ..tensor.overlap import Written

    written = Written([InMemory(target.buffer[: file.size], "")])
    for name, entry in file.table.items():
        if written.is_read_by(entry.tensor):
            raise ValueError(
                f"Tensor {quoted(name)} lies in the buffer that the save would overwrite. Copy it "
                "first, or save into another buffer."
            )


@public
@dataclass(frozen=True)
class SaveResult:
    """What a save or an update wrote.

    Attributes
    ----------
    files : list of str
        The paths or URLs, with the index last. It is empty for a file object.
    nbytes : int
        Their total size.
    aliases : dict
        Each name that has no bytes of its own, and the stored tensor whose bytes it shares.
    """

    files: list[str]
    nbytes: int
    aliases: dict[str, str]

    def __repr__(self) -> str:
        files = list(map(redacted, self.files))
        return f"SaveResult(files={files!r}, nbytes={self.nbytes}, aliases={self.aliases!r})"
