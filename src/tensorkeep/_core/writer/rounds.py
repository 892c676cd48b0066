"""A tensor whose pieces lie on several ranks, as a source that one of them can read.

Each read of it is one *round*: every rank says which bytes it wants, and sends what it holds of
each wish. A rank with nothing left to read goes on serving rounds until all are done.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..concurrency import IN_ORDER
from ..frameworks.torch import FRAMEWORK
from ..header.dtypes import Array, Spec
from ..messages import quoted
from ..reader import distributed_layout
from ..storage.source import Source
from ..tensor.base import Reindex, Tensor, box_at
from ..tensor.blocks import boxes_between, copy_into
from ..tensor.stored import Stored
from ..tensor.table import Table
from .emitting import digests
from .groups import ElsewhereError, Group

_DONE, _FAILED = -1, -2  # in place of a tensor's number in a wish
_ALIGNMENT = 8


class Distributed(Source):
    """The bytes of a whole tensor, of which this rank holds the `piece` at `box`, or nothing."""

    needs = IN_ORDER
    mode = "copy"

    def __init__(
        self,
        rounds: Rounds,
        name: str,
        spec: Spec,
        piece: Tensor | None,
        box: distributed_layout.Box,
        is_replicated: bool = False,
    ) -> None:
        self.label, self.size, self.spec = name, spec.nbytes, spec
        self.piece, self.box = piece, box
        self._is_replicated = is_replicated
        self.senders: dict[int, distributed_layout.Box] = {}  # by rank, one for each box
        self._rounds = weakref.proxy(rounds)
        self._number = len(rounds.sources)
        rounds.sources.append(self)

    @staticmethod
    def of_dtensor(rounds: Rounds, value: Any, name: str, holders: int) -> Distributed:
        piece, region = FRAMEWORK.local(value, name)
        assert region
        holds = value.device_mesh.get_coordinate() is not None
        return Distributed(
            rounds,
            name,
            FRAMEWORK.describe(value, name),
            FRAMEWORK.download(piece, name) if holds else None,
            (tuple([part.start for part in region.ranges]), region.shape),
            # Ranks outside a small mesh, such as other pipeline stages, may hold this name too.
            any(placement.is_replicate() for placement in value.placements)
            or value.device_mesh.size() < holders,
        )

    def held(self) -> tuple[distributed_layout.Box, str] | None:
        """The box that this rank holds, with a digest if other ranks hold it too."""
        if self.piece is None:
            return None
        table = Table.of_tensors({"": self.piece})
        return self.box, digests(table)[""] if self._is_replicated else ""

    def choose_senders(self, held: Sequence[tuple[distributed_layout.Box, str] | None]) -> None:
        holders: dict[distributed_layout.Box, list[int]] = {}
        for rank, piece in enumerate(held):
            if piece is not None:
                ranks = holders.setdefault(piece[0], [])
                ranks.append(rank)
                if held[ranks[0]] != piece:
                    raise ValueError(
                        f"Ranks {ranks[0]} and {rank} hold different values for their replicas of "
                        f"tensor {quoted(self.label)}, and only one would be saved. Broadcast it "
                        "first, or shard what is each rank's own. On meshes that share no rank, "
                        "such as those of pipeline stages, give it a name of its own on each."
                    )
        if problem := distributed_layout.tiling_problem(self.spec.shape, list(holders)):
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


class Rounds:
    def __init__(self, group: Group) -> None:
        self.sources: list[Distributed] = []
        self.numbers: dict[Tensor, int] = {}  # of the source behind each tensor
        self._group = group
        self._failure: BaseException | None = None  # of serving another rank

    def tensor(self, source: Distributed, is_from_torch: bool = True) -> Tensor:
        """The tensor that stands for the source that was just made."""
        tensor = Stored(source, 0, source.spec)
        tensor.is_from_torch = is_from_torch
        self.numbers[tensor] = len(self.sources) - 1
        return tensor

    def serve_after(self, write: Callable[[], object]) -> None:
        nothing = np.empty(0, np.uint8)
        try:
            write()
            while not self.play(_DONE, 0, nothing):
                pass
        except ElsewhereError:
            raise
        except BaseException:
            self._group.numbers(_FAILED, 0, 0)
            raise

    def play(self, number: int, offset: int, out: Array) -> bool:
        """One round. Says whether every rank is done."""
        if self._failure is not None:
            raise self._failure
        wishes = self._group.numbers(number, offset, out.size)
        numbers = {wish[0] for wish in wishes}
        if _FAILED in numbers:
            raise ElsewhereError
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
        self._group.exchange(sent, list(map(_size, going)), received, list(map(_size, coming)))
        for source, (at, wanted, corner, how), room in _laid_out(coming, received):
            box = np.ndarray(wanted.shape, source.spec.dtype, out, at)
            copy_into(box[box_at(corner, how.shape)], room)
        return False

    def _messages(self, sender: int, number: int, offset: int, size: int) -> list[Any]:
        if number < 0:
            return []
        source = self.sources[number]
        return [(source, part) for part in source.parts(sender, offset, size)]


def _padded(source: Distributed, how: Reindex) -> int:
    return -(-Spec(source.spec.element, how.shape).nbytes // _ALIGNMENT) * _ALIGNMENT


def _size(messages: list[Any]) -> int:
    return sum([_padded(source, part[3]) for source, part in messages])


def _laid_out(side: list[list[Any]], data: Array) -> Iterator[tuple[Distributed, Any, Array]]:
    done = 0
    for messages in side:
        for source, part in messages:
            yield source, part, np.ndarray(part[3].shape, source.spec.dtype, data, done)
            done += _padded(source, part[3])
