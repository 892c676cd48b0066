"""A save that has been planned, and can be written now or later, by one process or by many."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tensorkeep import threads
from tensorkeep.storage.location import Location
from tensorkeep.storage.sinks import FileSink
from tensorkeep.tensor.table import Table
from tensorkeep.tensor.transfer import Meter, Target, transfer
from tensorkeep.tensor.watch import Watch
from tensorkeep.write.emit import emit
from tensorkeep.write.plan import FilePlan, SavePlan
from tensorkeep.write.result import SaveResult
from tensorkeep.write.settings import Settings

T = TypeVar("T")


class Ranks:
    """The processes that take part in a save. This base class is one process by itself."""

    rank, size = 0, 1

    def share(self, work: Callable[[], Any]) -> list[Any]:
        """Each rank's result of `work`. If it raises on any rank, this raises on all."""
        return [work()]

    def all_or_none(self, work: Callable[[], T]) -> T:
        """As `share`, for a result that stays here."""
        results: list[T] = []
        self.share(lambda: results.append(work()))
        return results[0]

    def by_the_first(self, work: Callable[[], T]) -> T:
        """Rank 0 runs `work`, and every rank gets its result."""
        result: T = self.share(lambda: None if self.rank else work())[0]
        return result


class Prepared:
    def __init__(self, plan: SavePlan, target: Location | FileSink, settings: Settings) -> None:
        self.plan = plan
        self.target = target
        self.settings = settings

    def held(self) -> list[Table]:
        """All that this process will read, in tables that are each pickled apart."""
        return [file.table for file in self.plan.files]

    def hold(self, tables: list[Table]) -> None:
        """Read from these in place of `held`, whose names and specs they have."""
        for file, table in zip(self.plan.files, tables, strict=True):
            file.table = table

    def fingerprints(self) -> dict[str, Hashable]:
        """For each stored tensor, a value that is equal in two saves only if its bytes are."""
        return {name: own for table in self.held() for name, own in digests(table).items()}

    def write(self) -> SaveResult:
        return write(self.plan, self.target, self.settings)


def digests(table: Table) -> dict[str, str]:
    return dict(zip(table, transfer(table, Target(), hashed=True), strict=True))


def write(
    planned: SavePlan,
    target: Location | FileSink,
    settings: Settings,
    before_commit: Callable[[], object] = lambda: None,
) -> SaveResult:
    """`before_commit` runs when all is written, just before it replaces the old checkpoint."""
    files, aliases = planned
    watch = Watch([file.table for file in files])

    def last_check() -> None:
        watch.check()
        before_commit()

    with threads.capped(settings.threads):
        if settings.executor is None and settings.shard_size is None:
            meter = Meter(settings.progress, files[0].size) if settings.progress else None
            write_file(files[0], target, settings.durable, meter, last_check)
            names = [str(target)] if isinstance(target, Location) else []
            return SaveResult(names, files[0].size, aliases)
        from tensorkeep.write import publishing, workers

        assert isinstance(target, Location)

        def write_files(staged: list[Location], meter: Meter, durable: bool) -> None:
            workers.write_files(files, settings._replace(durable=durable), staged, meter)
            last_check()

        return SaveResult(*publishing.publish(files, target, settings, write_files), aliases)


def write_file(
    file: FilePlan,
    target: Location | FileSink,
    durable: bool | None = None,
    meter: Meter | None = None,
    last_check: Callable[[], object] = lambda: None,
) -> None:
    """Write one file. `last_check` runs just before it replaces the old one, and may raise."""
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
