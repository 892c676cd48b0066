"""`reuse=True`: unchanged tensors go into shards of their own, which later steps link."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from .._core.errors import Error
from .._core.header import index, records
from .._core.storage.location import Location
from .._core.storage.source import Source
from .._core.tensor.table import Table
from .._core.writer.plan import Shard, cut_shards, lay_out
from .._core.writer.prepared import Prepared

# One tensor that changes after all costs a rewrite of its shard, so those shards are small.
_PARTS, _LEAST_BYTES = 32, 16 << 20


class _Frozen(NamedTuple):
    """A shard that this process wrote."""

    names: list[str]
    header: bytes
    location: Location
    source: Source | None


class Reuse:
    def __init__(self) -> None:
        self._fingerprints: dict[str, Hashable] = {}  # of the last save that finished
        self._changing: set[str] = set()  # the names that have ever changed
        self._frozen: list[_Frozen] = []

    def arrange(self, prepared: Prepared) -> dict[str, Hashable]:
        """Cut the shards again. The first has the tree, and is never linked."""
        files = prepared.plan.files
        table, digests = Table.join([file.table for file in files]), prepared.fingerprints()
        now: dict[str, Hashable] = {
            name: (digests[name], str(spec)) for name, spec in zip(table, table.specs, strict=True)
        }
        still = self._unchanged(table, now)
        kept = [old for old in self._frozen if still.issuperset(old.names)]
        changing = cut_shards(table.without(still), prepared.options.max_shard_size)
        frozen = _frozen_shards(table, still, kept, prepared.options.max_shard_size)
        first = {k: v for k, v in (files[0].metadata or {}).items() if k != records.ALIASES}
        common = {k: v for k, v in first.items() if k != records.TREE}
        shards = [
            Shard(part, common if i else first, files[0].checksums)
            for i, part in enumerate(changing + frozen)
        ]
        prepared.plan = lay_out(
            shards, {n: a for file in files for n, a in file.aliases.items()}, files[0].align
        )
        self._first_frozen = len(changing)
        for file, old in zip(prepared.plan.files[len(changing) :], kept, strict=False):
            with suppress(OSError, Error):
                if file.header == old.header and old.source and old.source.is_current():
                    file.twin = old.location
        return now

    def _unchanged(self, table: Table, now: dict[str, Hashable]) -> set[str]:
        """The names that have been saved before, and have never changed."""
        self._changing |= {n for n, new in now.items() if self._fingerprints.get(n, new) != new}
        still = (now.keys() & self._fingerprints.keys()) - self._changing
        if still and len(still) == len(now):  # an index would not name a shard with no tensor
            self._changing.add(min(table, key=lambda name: table[name].tensor.spec.nbytes))
        return still - self._changing

    def remember(self, prepared: Prepared, folder: Location, now: dict[str, Hashable]) -> None:
        """Note a finished save, whose `arrange` gave `now`."""
        files = prepared.plan.files
        self._fingerprints, self._frozen = now, []
        pairs = list(zip(files, index.Naming().shards(len(files)), strict=True))
        for file, name in pairs[self._first_frozen :]:
            source = None
            with suppress(OSError):  # a rank that cannot see it yet will write it again
                source = folder.child(name).open("copy", keep_open=False)
            self._frozen.append(_Frozen(file.table.names, file.header, folder.child(name), source))


def _frozen_shards(table: Table, still: set[str], kept: list[_Frozen], size: int) -> list[Table]:
    """The old shards that can stay as they are, and new ones for the other unchanged tensors."""
    shards = [table.take([table.rows[name] for name in old.names]) for old in kept]
    if rest := still.difference(*[old.names for old in kept]):
        small = min(size, max(_LEAST_BYTES, table.nbytes // _PARTS))
        shards += cut_shards(table.without(table.keys() - rest), small)
    return shards
