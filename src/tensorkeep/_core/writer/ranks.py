"""One save from the ranks of a torch.distributed group.

The ranks share out the files, and rank 0 commits. To a file's writer, a DTensor or another rank's
own tensor is a source like any other: see `rounds`.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from ..concurrency import capped
from ..storage.location import Location
from ..tensor.table import Table
from ..tensor.transfer import Meter
from ..tensor.user_code import sharing
from ..transform.choice import changed
from . import agreement
from .emitting import digests
from .gathering import gathered
from .groups import Group
from .intake import Watch
from .options import Destination, Make, SaveOptions, destination
from .plan import plan
from .prepared import Prepared
from .publishing import publish
from .rounds import Rounds
from .workers import check_arrived, write_staged
from .writing import SaveResult

_MOST_WRITERS = 16  # in one round, a rank may send a chunk to each


def prepare(
    make: Make, dest: Destination | Location, options: SaveOptions, group: Group
) -> Prepared:
    def take() -> tuple[Any, Location, SaveOptions]:
        checked = options.checked(made := make(group))
        target = destination(dest, checked)
        assert isinstance(target, Location)
        return made, target, checked

    tensors, target, checked = group.all_or_none(take)
    agreement.check_destinations(group, target, checked)
    rounds = Rounds(group)
    planned = group.all_or_none(lambda: plan(gathered(tensors, group, rounds), checked))
    return _ByRanks(planned, target, checked).on(group, rounds)


class _ByRanks(Prepared):
    target: Location

    def on(self, group: Group, rounds: Rounds) -> _ByRanks:
        self._group, self._rounds = group, rounds
        return self

    def _local_rows(self, table: Table) -> Table:
        numbers = self._rounds.numbers
        return table.take([row for row in range(len(table)) if table.tensor_at(row) not in numbers])

    def _pieces(self) -> Table:
        sources = self._rounds.sources
        return Table.of_tensors(
            {source.label: source.piece for source in sources if source.piece is not None}
        )

    def held(self) -> list[Table]:
        return [*[self._local_rows(file.table) for file in self.plan.files], self._pieces()]

    def hold(self, tables: list[Table]) -> None:
        *parts, pieces = tables
        for file, part in zip(self.plan.files, parts, strict=True):
            file.table = changed(file.table, {name: entry.tensor for name, entry in part.items()})
        for source in self._rounds.sources:
            source.piece = pieces[source.label].tensor if source.label in pieces else None

    def fingerprints(self) -> dict[str, Hashable]:
        """Each rank hashes what it holds, so no tensor crosses the network for this."""
        boxes = {source.label: source.box for source in self._rounds.sources}
        digests = super().fingerprints
        found = self._group.share(lambda: {n: (d, boxes.get(n)) for n, d in digests().items()})
        names = [name for file in self.plan.files for name in file.table]
        return {name: tuple([rank.get(name) for rank in found]) for name in names}

    def write(self) -> SaveResult:
        group, rounds, (files, aliases) = self._group, self._rounds, self.plan
        self._watch = Watch(self.held())
        with capped(self.options.threads):
            agreement.check_tensors(group.share(lambda: agreement.summary(files, rounds.numbers)))
            held = group.share(lambda: [source.held() for source in rounds.sources])
            for source, pieces in zip(rounds.sources, zip(*held, strict=True), strict=True):
                source.choose_senders(pieces)
            # If rank 0 fails before it writes, its `share` here meets the others' first one there.
            names, nbytes = group.share(self._commit)[0]
        return SaveResult(names, nbytes, aliases)

    def _commit(self) -> tuple[list[str], int] | None:
        if self._group.rank:
            self._write_share(None, False)
            return None
        checked = self.options._replace(progress=None)
        return publish(
            self.plan.files,
            self.target,
            checked,
            lambda staged, _, durable: self._write_share(staged, durable),
        )

    def _write_share(self, staged: Any, durable: bool) -> None:
        """Write this rank's files. Only rank 0's temporary names and `durable` count."""
        group, files, checked = self._group, self.plan.files, self.options
        # Files that wait on rank 0's own disk for one commit are out of the others' reach.
        is_shared = staged and type(staged[0]) is type(self.target)
        staged, is_shared, durable = group.share(lambda: (staged, is_shared, durable))[0]
        writers = min(group.size, _MOST_WRITERS) if is_shared else 1
        share = range(group.rank, len(files), writers) if group.rank < writers else range(0)
        meter = Meter(checked.progress, sum([files[i].size for i in share]))
        made: dict[str, str] = {}  # functions run only once, so their results are compared later

        def write() -> None:
            for i, file in enumerate(files):
                table, rows = file.table, agreement.function_rows(file)
                if i in share:
                    found = write_staged(file, staged[i], durable, meter, bool(rows))
                    made.update({table.names[row]: found[row] for row in rows})
                else:
                    with sharing(file.results):
                        made.update(digests(table.take(rows)))

        group.share(lambda: self._rounds.serve_after(write))
        group.share(self._watch.check)
        agreement.check_tensors(group.share(lambda: (made, "")))
        if not group.rank and writers > 1:
            check_arrived(files, staged, "ranks")
