"""One save from the ranks of a torch.distributed group.

The ranks share out the files, and rank 0 commits. To a file's writer, a DTensor or another rank's
own tensor is a source like any other: see `rounds`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..concurrency import capped
from ..frameworks.torch import FRAMEWORK, is_distributed
from ..header import dtypes, skeleton
from ..header.dtypes import Spec
from ..messages import quoted
from ..produced import as_tensor
from ..storage.location import Location
from ..tensor.base import Tensor
from ..tensor.table import Table
from ..tensor.transfer import Meter
from ..tensor.user_code import sharing
from ..transform.choice import changed
from . import agreement
from .emitting import digests
from .groups import Group
from .intake import Watch
from .options import Destination, SaveOptions, destination
from .plan import WithTree, plan
from .prepared import Prepared
from .publishing import publish
from .rounds import Distributed, Rounds
from .workers import check_arrived, write_staged
from .writing import SaveResult

_MOST_WRITERS = 16  # in one round, a rank may send a chunk to each


def prepare(
    make: Callable[[], Any], dest: Destination | Location, options: SaveOptions, group: Group
) -> Prepared:
    rounds, local_pieces, state = Rounds(group), dict[str, Tensor](), list[Any]()

    def take() -> Any:
        checked = options.checked(made := make())
        target = destination(dest, checked)
        assert isinstance(target, Location)
        state.extend([target, checked, tensors := _with_sources(made, rounds, local_pieces)])
        specs = {
            n: (t.spec.element.code, t.shape, t.is_from_torch) for n, t in local_pieces.items()
        }
        parts = getattr(tensors, "own_parts", ())
        return agreement.destination_of(target, checked), parts, specs

    destinations, parts, specs = zip(*group.share(take), strict=True)
    agreement.check_destinations(list(destinations))
    target, checked, tensors = state

    def finish() -> Prepared:
        if any(parts):
            _add_own_parts(tensors, parts)
        for rank, theirs in enumerate(specs):
            for name, (code, shape, is_from_torch) in theirs.items():
                piece = local_pieces[name] if rank == group.rank else None
                spec = Spec(dtypes.resolve(code), shape)
                source = Distributed(rounds, name, spec, piece, ((0,) * len(shape), shape))
                tensors[name] = rounds.tensor(source, is_from_torch)
        return _ByRanks(plan(tensors, checked), target, checked).on(group, rounds)

    return group.all_or_none(finish)


def _with_sources(tensors: Any, rounds: Rounds, local_pieces: dict[str, Tensor]) -> Any:
    """The mapping, with a tensor of ours for each DTensor. This rank's own move to `own`."""
    if isinstance(tensors, Checkpoint) or not isinstance(tensors, Mapping):
        return tensors
    result = tensors if isinstance(tensors, WithTree) else WithTree(tensors.items())
    for _, slot in skeleton.walk(list(result.own_parts)):
        if isinstance(slot, skeleton.Slot) and slot.name in result:
            if is_distributed(result[slot.name]):
                raise TypeError(f"The DTensor {quoted(slot.name)} cannot be in a PerRank.")
            local_pieces[slot.name] = as_tensor(result.pop(slot.name), slot.name, later=False)
    made: dict[Hashable, Tensor] = {}
    held = list(result.items())  # or a freed tensor's storage could look like a tie
    for name, value in held:
        if isinstance(value, torch.Tensor) and is_distributed(value):
            key = FRAMEWORK.identity(value)
            if key not in made:
                made[key] = rounds.tensor(Distributed.of_dtensor(rounds, value, name))
            result[name] = made[key]
    return result


def _add_own_parts(tensors: WithTree, parts: tuple[Any, ...]) -> None:
    if len(set(map(len, parts))) > 1:
        raise ValueError(
            "The ranks' trees differ in their numbers of PerRank and RandomState parts. Give "
            "every rank the same ones, with PerRank(None) where it has nothing."
        )
    for ours, theirs in zip(tensors.own_parts, zip(*parts, strict=True), strict=True):
        ours.clear()
        for part in theirs:
            ours.update(part)
    tensors.record = tensors.record_again()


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
