"""Cutting a table into jobs of about a chunk each. This reads nothing.

Think of the rows' bytes as laid end to end. A *job* is a stretch of them, which one thread takes
whole. It is made of *pieces*: a range of a source, a run of small arrays, or a box of a tensor.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorkeep.format import packing
from tensorkeep.storage import threads
from tensorkeep.storage.files import MOST_BUFFERS
from tensorkeep.storage.source import CHUNK_BYTES, Range, Source
from tensorkeep.tensor.base import Reindex, Tensor, inputs_first, readable, walk
from tensorkeep.tensor.blocks import boxes
from tensorkeep.tensor.stored import Stored
from tensorkeep.tensor.table import Store, Table

_SMALL_ARRAY = 64 << 10  # below this, joining arrays costs less than handling each


class Piece:
    """Rows `row` to `stop`, or a part of one row that begins `skip` bytes into it."""

    __slots__ = ("item", "row", "size", "skip", "stop", "where")

    def __init__(self, row: int, skip: int, size: int, item: Any, where: Any) -> None:
        self.row = row
        self.stop = row + 1
        self.skip = skip
        self.size = size
        # A Source with an offset; a Tensor with a box, or None for all; or None for the arrays.
        self.item = item
        self.where = where

    def tensor(self) -> Tensor:
        whole: Tensor = self.item
        return whole if self.where is None else whole.reindex(Reindex.box(self.where))


class Job:
    __slots__ = ("concurrency", "held", "inner", "pieces", "position", "size")

    def __init__(self, position: int) -> None:
        self.position = position
        self.size = self.concurrency = 0
        self.pieces: list[Piece] = []
        # A large tensor whose jobs need a session, or ranges held in memory, is one job of jobs.
        self.inner: list[Job] | None = None
        self.held: list[Range] = []

    def requests(self) -> list[Range]:
        """What its pieces will ask of distant stores."""
        found = []
        for piece in self.pieces if self.concurrency & threads.DISTANT else ():
            if isinstance(piece.item, Source):
                found += piece.item.requests(piece.where, piece.size)
            elif piece.item is not None:
                found += _requests(piece.tensor(), piece.where is None)
        return [read for read in found if read[0].staged(*read[1:]) is None]


def _boxed(tensor: Tensor) -> Iterator[Tensor]:
    """The part of a graph that a box narrows. What `map` is given comes whole, and by itself."""

    def inputs(node: Tensor) -> tuple[Tensor, ...]:
        return () if getattr(node, "takes_whole_inputs", False) else node.inputs

    return inputs_first([tensor], inputs)


def _requests(tensor: Tensor, whole: bool) -> list[Range]:
    return [
        request
        for node in (walk(tensor) if whole else _boxed(tensor))
        if isinstance(node, Stored) and node.concurrency & threads.DISTANT
        for source, offset, size in node.ranges()
        if source.staged(offset, size) is None
        for request in source.requests(offset, size)
    ]


def plan(table: Table, packs: bool) -> Plan:
    """With `packs`, F4 and F6 count as their stored bytes, and without as a byte a value."""
    planner = Plan(packs)
    _, specs, items, offsets, _ = table.columns
    run_of: Any = None  # the Store whose bytes the last piece holds, or ndarray for arrays
    piece: Any = None
    end = room = last_row = 0
    ndarray = np.ndarray
    for row, spec in enumerate(specs):
        item, offset, size = items[row], offsets[row], spec.nbytes
        if type(item) is ndarray:
            plain = size < _SMALL_ARRAY and item.flags.c_contiguous and spec.element.bits >= 8
            item, offset = ndarray if plain else None, end
        elif type(item) is not Store or not (packs or spec.element.bits >= 8):
            item = None
        if item is None:
            run_of = None
            planner.add_tensor(row, readable(table.tensor_at(row)))
        elif item is run_of and offset == end and size <= room and row < last_row:
            piece.stop += 1
            piece.size += size
            end += size
            room -= size
        else:
            if item is ndarray:
                piece = planner.add(Piece(row, 0, size, None, None), size, threads.CALLERS_MEMORY)
            else:
                piece = planner.add_bytes(row, item.source, item.start + offset, size)
                planner.verifies |= item.verify
            run_of, end, room, last_row = item, offset + size, planner.room, row + MOST_BUFFERS
    planner.settle()
    return planner


class Plan:
    """The jobs so far."""

    concurrency = 0  # of them all
    verifies = False  # whether any of them must pass a checksum
    room = -1  # in the last job
    _position = 0
    _last: Piece | None = None
    _counted = 0  # the size of the last piece when it was added: a run grows after that
    _reach: tuple[Source | None, int] = None, 0  # where the last request ended

    def __init__(self, packs: bool) -> None:
        self.jobs: list[Job] = []
        self._packs = packs

    def settle(self) -> None:
        if self._last is not None:
            grown = self._last.size - self._counted
            self.room -= grown
            self._position += self._last.size
            self.jobs[-1].size += self._last.size
            self._reach = self._reach[0], self._reach[1] + grown
            self._last = None

    def add(self, piece: Piece, cost: int, concurrency: int) -> Piece:
        self.settle()
        if cost > self.room:
            self.jobs.append(Job(self._position))
            self.room = CHUNK_BYTES
        self.room -= cost
        self.jobs[-1].pieces.append(piece)
        self.jobs[-1].concurrency |= concurrency
        self.concurrency |= concurrency
        self._last, self._counted = piece, piece.size
        return piece

    def _add_alone(self, piece: Piece, concurrency: int) -> Piece:
        return self.add(piece, 2 * CHUNK_BYTES, concurrency)

    def _cost_of(self, requests: list[Range]) -> int:
        """Their bytes, with the gaps between neighbours, and a gap's worth for each request."""
        self.settle()
        cost = 0
        for source, offset, size in requests:
            apart = abs(offset - self._reach[1]) if source is self._reach[0] else source.gap
            cost += size + min(apart, source.gap)
            self._reach = source, offset + size
        return cost

    def add_bytes(self, row: int, source: Source, offset: int, size: int) -> Piece:
        concurrency = source.concurrency
        if size <= CHUNK_BYTES:
            distant = concurrency & threads.DISTANT
            cost = max(size, self._cost_of(source.requests(offset, size))) if distant else size
            return self.add(Piece(row, 0, size, source, offset), cost, concurrency)
        for skip in range(0, size, CHUNK_BYTES):
            part = Piece(row, skip, min(CHUNK_BYTES, size - skip), source, offset + skip)
            self._add_alone(part, concurrency)
        return part

    def add_tensor(self, row: int, tensor: Tensor) -> None:
        spec = tensor.spec
        self.verifies |= tensor.verifies
        bits = spec.element.bits if self._packs else spec.element.itemsize * 8
        extent = tensor.extent()
        if extent and bits == spec.element.bits:
            self.add_bytes(row, *extent[:3])
            return
        # Packing and unpacking make several temporaries.
        cost = spec.size * max(tensor.width, 4 if spec.element.bits < 8 else 1)
        if tensor.concurrency & threads.DISTANT:
            cost = max(cost, self._cost_of(_requests(tensor, cost <= CHUNK_BYTES)))
        if cost <= CHUNK_BYTES or spec.size < 2:
            self.add(Piece(row, 0, spec.size * bits // 8, tensor, None), cost, tensor.concurrency)
            return
        nodes = list(_boxed(tensor))
        limit = max(spec.size * CHUNK_BYTES // cost, *[node.least_box() for node in nodes])
        self.settle()
        first, skip = len(self.jobs), 0
        for box in boxes(spec.shape, limit, packing.group(spec.element) if bits < 8 else 1):
            size = int(np.prod(list(map(len, box)))) * bits // 8
            self._add_alone(Piece(row, skip, size, tensor, box), tensor.concurrency)
            skip += size
        self.settle()
        # Each box of a transpose touches the whole range, so hold it and do not read it again.
        scattered = walk(*[node for node in nodes if node.is_scattered()])
        held = [node.covering() for node in scattered if isinstance(node, Stored)]
        if held or tensor.concurrency & threads.USER_CODE:
            job = Job(self.jobs[first].position)
            job.inner, job.held, job.concurrency = self.jobs[first:], held, tensor.concurrency
            self.jobs[first:] = [job]
