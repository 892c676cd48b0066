"""One save from the ranks of a torch.distributed group.

The ranks share out the files. To its writer, a DTensor is a source like any other, and each read
of it is one *round*: every rank says which bytes it wants, and sends what it holds of each wish. A
rank with nothing left to write goes on serving rounds until all are done. Rank 0 commits.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from tensorkeep import threads
from tensorkeep.checkpoint import Checkpoint
from tensorkeep.errors import Error, quoted
from tensorkeep.format import pieces
from tensorkeep.format.dtypes import Array, Spec
from tensorkeep.frameworks.torch import FRAMEWORK, is_distributed
from tensorkeep.storage.location import Location
from tensorkeep.storage.source import Source
from tensorkeep.tensor.base import Reindex, Tensor, box_at
from tensorkeep.tensor.blocks import boxes_between, copy_into
from tensorkeep.tensor.stored import Stored
from tensorkeep.tensor.table import Table
from tensorkeep.tensor.transfer import Meter
from tensorkeep.tensor.user_code import sharing
from tensorkeep.write import agreement
from tensorkeep.write.plan import FilePlan, SavePlan, WithTree, plan
from tensorkeep.write.publishing import publish
from tensorkeep.write.result import SaveResult
from tensorkeep.write.settings import Destination, SaveOptions, Settings, checked
from tensorkeep.write.workers import check_arrived, write_staged

T = TypeVar("T")

_DONE, _FAILED = -1, -2  # in place of a tensor's number in a wish
_MOST_WRITERS = 16  # in one round, a rank may send a chunk to each
_ALIGNMENT = 8


class _ElsewhereError(Exception):
    """Another rank has failed."""


class Group:
    def __init__(self, group: Any) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a process group that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {quoted(group)}."
            )
        self.group = group
        self._has_failed = False
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        backend = str(dist.get_backend_config(group))
        self.device = "cpu" if "cpu" in backend else backend.partition(":")[0]

    def share(self, work: Callable[[], Any]) -> list[Any]:
        """Each rank's result of `work`. If it raises on any rank, this raises on all."""
        result, failure = None, None
        try:
            result = work()
        except _ElsewhereError:
            pass
        except BaseException as error:
            if self._has_failed:  # in a `share` within `work`, so that every rank knows
                raise
            failure = error
        outcomes: list[Any] = [None] * self.size
        said = None if failure is None else f"{type(failure).__name__}: {failure}"
        dist.all_gather_object(outcomes, (result, said), self.group)
        self._has_failed = any(said for _, said in outcomes)
        if failure:
            raise failure
        for rank, (_, said) in enumerate(outcomes):
            if said:
                raise Error(f"The save failed on rank {rank}, with {said}")
        return [result for result, _ in outcomes]

    def all_or_none(self, work: Callable[[], T]) -> T:
        """As `share`, for a result that stays here."""
        results: list[T] = []
        self.share(lambda: results.append(work()))
        return results[0]


class _Distributed(Source):
    """The bytes of a whole DTensor."""

    needs = threads.IN_ORDER
    mode = "copy"

    def __init__(self, rounds: _Rounds, value: Any, name: str) -> None:
        piece, region = FRAMEWORK.local(value, name)
        assert region
        self.spec = FRAMEWORK.describe(value, name)
        self.label, self.size = name, self.spec.nbytes
        self.box: pieces.Box = tuple([part.start for part in region.ranges]), region.shape
        holds = value.device_mesh.get_coordinate() is not None
        self.piece = FRAMEWORK.download(piece, name) if holds else None
        self._is_replicated = any(placement.is_replicate() for placement in value.placements)
        self.senders: dict[int, pieces.Box] = {}  # by rank, one for each box
        self.tensor = Stored(self, 0, self.spec)
        self.tensor.is_from_torch = True
        self._rounds = rounds
        self._number = len(rounds.sources)
        rounds.sources.append(self)

    def held(self) -> tuple[pieces.Box, str] | None:
        """The box that this rank holds, with a digest if other ranks hold it too."""
        if self.piece is None:
            return None
        table = Table.of_tensors({"": self.piece})
        return self.box, agreement.digests(table)[""] if self._is_replicated else ""

    def choose_senders(self, held: Sequence[tuple[pieces.Box, str] | None]) -> None:
        holders: dict[pieces.Box, list[int]] = {}
        for rank, own in enumerate(held):
            if own is not None:
                ranks = holders.setdefault(own[0], [])
                ranks.append(rank)
                if held[ranks[0]] != own:
                    raise ValueError(
                        f"Ranks {ranks[0]} and {rank} hold different values for their replicas of "
                        f"tensor {quoted(self.label)}, and only one would be saved. Broadcast it "
                        "first, or shard what is each rank's own."
                    )
        if problem := pieces.tiling_problem(self.spec.shape, list(holders)):
            raise ValueError(
                f"In this group, the pieces of tensor {quoted(self.label)} {problem}. Pass a group "
                "with all the ranks of its device mesh."
            )
        self.senders = {ranks[self._number % len(ranks)]: box for box, ranks in holders.items()}

    def parts(
        self, rank: int, offset: int, size: int
    ) -> Iterator[tuple[int, Reindex, Any, Reindex]]:
        """What a rank holds of these bytes: for each box its offset, and how the two meet."""
        itemsize = self.spec.element.itemsize
        done = 0
        for box in boxes_between(self.spec.shape, offset // itemsize, (offset + size) // itemsize):
            wanted = Reindex.box(box)
            if rank in self.senders and (landed := wanted.within(*self.senders[rank])):
                yield done, wanted, *landed
            done += Spec(self.spec.element, wanted.shape).nbytes

    def _read(self, offset: int, out: Array) -> None:
        self._rounds.play(self._number, offset, out)


class _Rounds:
    def __init__(self, group: Group) -> None:
        self.sources: list[_Distributed] = []
        self._group = group
        self._failure: BaseException | None = None  # of serving another rank

    def numbers(self) -> dict[Any, int]:
        return {source.tensor: number for number, source in enumerate(self.sources)}

    def serve_after(self, write: Callable[[], object]) -> None:
        nothing = np.empty(0, np.uint8)
        try:
            write()
            while not self.play(_DONE, 0, nothing):
                pass
        except _ElsewhereError:
            raise
        except BaseException:
            self._wishes(_FAILED, 0, 0)
            raise

    def _wishes(self, *own: int) -> list[list[int]]:
        wishes = [
            torch.empty(3, dtype=torch.int64, device=self._group.device)
            for _ in range(self._group.size)
        ]
        dist.all_gather(wishes, torch.tensor(own, device=self._group.device), self._group.group)
        found: list[list[int]] = torch.stack(wishes).tolist()
        return found

    def play(self, number: int, offset: int, out: Array) -> bool:
        """One round. Says whether every rank is done."""
        if self._failure is not None:
            raise self._failure
        wishes = self._wishes(number, offset, out.size)
        numbers = {wish[0] for wish in wishes}
        if _FAILED in numbers:
            raise _ElsewhereError
        if numbers == {_DONE}:
            return True
        ranks = range(self._group.size)
        going = [self._messages(self._group.rank, *wish) for wish in wishes]
        coming = [self._messages(rank, number, offset, out.size) for rank in ranks]
        sent, received = (np.empty(sum(map(_size, side)), np.uint8) for side in (going, coming))
        try:
            for source, (_, _, _, how), room in _laid_out(going, sent):
                assert source.piece
                source.piece.reindex(how).read_into(room)
        except BaseException as error:
            self._failure = error  # the round must go on, and the next one will say so
        self._exchange(sent, list(map(_size, going)), received, list(map(_size, coming)))
        for source, (at, wanted, corner, how), room in _laid_out(coming, received):
            box = np.ndarray(wanted.shape, source.spec.dtype, out, at)
            copy_into(box[box_at(corner, how.shape)], room)
        return False

    def _messages(self, sender: int, number: int, offset: int, size: int) -> list[Any]:
        if number < 0:
            return []
        source = self.sources[number]
        return [(source, part) for part in source.parts(sender, offset, size)]

    def _exchange(self, sent: Array, going: list[int], received: Array, coming: list[int]) -> None:
        device = self._group.device
        into = torch.from_numpy(received)
        there = into if device == "cpu" else torch.empty_like(into, device=device)
        dist.all_to_all_single(
            there, torch.from_numpy(sent).to(device), coming, going, self._group.group
        )
        into.copy_(there)


def _padded(source: _Distributed, how: Reindex) -> int:
    return -(-Spec(source.spec.element, how.shape).nbytes // _ALIGNMENT) * _ALIGNMENT


def _size(messages: list[Any]) -> int:
    return sum([_padded(source, part[3]) for source, part in messages])


def _laid_out(side: list[list[Any]], data: Array) -> Iterator[tuple[_Distributed, Any, Array]]:
    done = 0
    for messages in side:
        for source, part in messages:
            yield source, part, np.ndarray(part[3].shape, source.spec.dtype, data, done)
            done += _padded(source, part[3])


def save(make: Callable[[], Any], dest: Destination, options: SaveOptions) -> SaveResult:
    group = Group(options["group"])
    rounds = _Rounds(group)

    def prepare() -> tuple[Any, Settings, SavePlan]:
        target, settings = checked(dest, options)
        return target, settings, plan(_with_sources(make(), rounds), settings)

    target, settings, (files, aliases) = group.all_or_none(prepare)
    with threads.capped(settings.threads):
        agreement.check_destinations(group.share(lambda: agreement.destination(target, settings)))
        agreement.check_tensors(group.share(lambda: agreement.summary(files, rounds.numbers())))
        held = group.share(lambda: [source.held() for source in rounds.sources])
        for source, own in zip(rounds.sources, zip(*held, strict=True), strict=True):
            source.choose_senders(own)

        def commit() -> tuple[list[str], int] | None:
            write = partial(_write_share, files, target, settings, rounds, group)
            if group.rank:
                write(None)
                return None
            return publish(files, target, settings._replace(progress=None), lambda s, _: write(s))

        # If rank 0 fails before it writes, its `share` here meets the others' first one there.
        names, nbytes = group.share(commit)[0]
    return SaveResult(names, nbytes, aliases)


def _write_share(
    files: list[FilePlan],
    target: Location,
    settings: Settings,
    rounds: _Rounds,
    group: Group,
    staged: Any,
) -> None:
    """Write this rank's files, under the temporary names that rank 0 passes."""
    # Files that wait on rank 0's own disk for one commit are out of the others' reach.
    is_shared = staged and type(staged[0]) is type(target)
    staged, is_shared = group.share(lambda: (staged, is_shared))[0]
    writers = min(group.size, _MOST_WRITERS) if is_shared else 1
    own = range(group.rank, len(files), writers) if group.rank < writers else range(0)
    meter = Meter(settings.progress, sum([files[i].size for i in own]))
    made: dict[str, str] = {}  # functions run only once, so their results are compared afterwards

    def write() -> None:
        for i, file in enumerate(files):
            table, rows = file.table, agreement.function_rows(file)
            if i in own:
                digests = write_staged(file, staged[i], settings.durable, meter, bool(rows))
                made.update({table.names[row]: digests[row] for row in rows})
            else:
                with sharing(file.results):
                    made.update(agreement.digests(table.take(rows)))

    group.share(lambda: rounds.serve_after(write))
    agreement.check_tensors(group.share(lambda: (made, "")))
    if not group.rank and writers > 1:
        check_arrived(files, staged, "ranks")


def _with_sources(tensors: Any, rounds: _Rounds) -> Any:
    """The mapping, with a tensor of ours for each DTensor."""
    if isinstance(tensors, Checkpoint) or not isinstance(tensors, Mapping):
        return tensors
    result = WithTree(tensors.items())
    result.record = tensors.record if isinstance(tensors, WithTree) else None
    made: dict[Hashable, Tensor] = {}
    held = list(result.items())  # or a freed tensor's storage could look like a tie
    for name, value in held:
        if isinstance(value, torch.Tensor) and is_distributed(value):
            key = FRAMEWORK.identity(value)
            if key not in made:
                made[key] = _Distributed(rounds, value, name).tensor
            result[name] = made[key]
    return result
