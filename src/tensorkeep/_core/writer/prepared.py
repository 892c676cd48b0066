"""A save that has been planned, and can be written now or later, by one process or by many."""

from __future__ import annotations

from collections.abc import Hashable

from ..storage.location import Location
from ..storage.sinks import FileSink
from ..tensor.table import Table
from .emitting import digests
from .options import SaveOptions
from .plan import SavePlan
from .writing import SaveResult, write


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
