"""A save that has been planned, and can be written now or later, by one process or by many."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ..storage.location import Location
from ..storage.sinks import FileSink
from ..tensor.table import Table
from .emitting import digests
from .options import SaveOptions
from .plan import SavePlan
from .writing import SaveResult, write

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


# Gives the tensors of a save. All the ranks call it together.
Make = Callable[[Ranks], Any]


class Prepared:
    def __init__(self, plan: SavePlan, target: Location | FileSink, options: SaveOptions) -> None:
        self.plan = plan
        self.target = target
        self.options = options

    def held(self) -> list[Table]:
        """All that this process will read, in tables that are each pickled apart."""
        return [file.table for file in self.plan.files]

    def hold(self, tables: list[Table]) -> None:
        """Read from these in place of `held`, whose names and specs they have."""
        for file, table in zip(self.plan.files, tables, strict=True):
            file.table = table

    def fingerprints(self) -> dict[str, Hashable]:
        """For each stored tensor, a value that is equal in two saves only if its bytes are."""
        return {name: digest for table in self.held() for name, digest in digests(table).items()}

    def write(self) -> SaveResult:
        return write(self.plan, self.target, self.options)
