"""Cuts a table into jobs of about 4 MiB each. It reads no data.

Think of the rows' bytes as laid end to end. A *job* is a stretch of them, which one thread reads,
converts, hashes and writes. It is made of pieces. The jobs of a large tensor form a *group* if they
must share something while they run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...concurrency import CALLERS_MEMORY, DISTANT, USER_CODE, VERIFY
from ...header import dtypes
from ...header.dtypes import Spec
from ...storage.local_sources import MOST_BUFFERS
from ...storage.source import CHUNK_BYTES, Range, Source
from ..base import Tensor, graph_of, readable
from ..blocks import boxes
from ..stored import Stored
from ..table import FileData, Table
from .pieces import (
    Piece,
    SmallArrays,
    SourceRange,
    TensorBox,
    boxed,
    requests_of,
)

_SMALL_ARRAY = 64 << 10  # below this, joining arrays costs less than handling each
_ALONE = 2 * CHUNK_BYTES  # a cost that gives a piece a job to itself
_ndarray = np.ndarray


class Job:
    """`size` bytes that begin at `position` among those of the whole table."""

    __slots__ = ("needs", "pieces", "position", "size")

    def __init__(self, position: int, size: int, pieces: list[Piece], needs: int) -> None:
        self.position = position
        self.size = size
        self.pieces = pieces
        self.needs = needs

    @property
    def row(self) -> int:
        return self.pieces[0].row

    def requests(self) -> list[Range]:
        """The ranges that its pieces will ask of an object store, less those in memory already."""
        pieces = self.pieces if self.needs & DISTANT else ()
        found = [read for piece in pieces for read in piece.requests()]
        return [read for read in found if read[0].prefetched(*read[1:]) is None]


class JobGroup:
    """The jobs of one tensor that share a session of user code, or the ranges `held` in memory."""

    __slots__ = ("held", "jobs", "needs", "row")

    def __init__(self, row: int, jobs: list[Job], held: Sequence[Range], needs: int) -> None:
        self.row = row
        self.jobs = jobs
        self.held = held
        self.needs = needs

    def boxes(self) -> list[Tensor]:
        return [p.tensor() for job in self.jobs for p in job.pieces if isinstance(p, TensorBox)]


Work = Job | JobGroup


def _is_small_array(item: Any, spec: Spec) -> bool:
    is_small = type(item) is _ndarray and spec.nbytes < _SMALL_ARRAY
    return is_small and spec.element.bits >= 8 and item.flags.c_contiguous


class Cutter:
    """Makes a table's `jobs`. With `packs`, F4 and F6 count as their stored bytes."""

    __slots__ = ("_position", "_reach", "_room", "jobs", "needs")

    def __init__(self, table: Table, packs: bool) -> None:
        self.jobs: list[Any] = []  # each a `Work`, and the last a `Job` while it has room
        self.needs = 0  # of all the jobs
        self._room = -1  # in the last job
        self._position = 0
        self._reach: tuple[Source | None, int] = None, 0  # where the last request ended
        _, specs, items, offsets, _ = table.columns
        row, least_bits = 0, 0 if packs else 8
        while row < len(specs):
            item, stop, size = items[row], row + 1, specs[row].nbytes
            limit = len(specs) if len(specs) < row + MOST_BUFFERS else row + MOST_BUFFERS
            if type(item) is FileData and specs[row].element.bits >= least_bits:
                start = offsets[row]
                while stop < limit and items[stop] is item and offsets[stop] == start + size:
                    spec = specs[stop]
                    if size + spec.nbytes > CHUNK_BYTES or spec.element.bits < least_bits:
                        break
                    stop, size = stop + 1, size + spec.nbytes
                self._add_bytes(row, stop, item.source, item.start + start, size)
                self.needs |= VERIFY if item.verify else 0
            elif _is_small_array(item, specs[row]):
                while stop < limit and _is_small_array(items[stop], spec := specs[stop]):
                    if size + spec.nbytes > CHUNK_BYTES:
                        break
                    stop, size = stop + 1, size + spec.nbytes
                self._add(SmallArrays(row, size, items[row:stop]), size, CALLERS_MEMORY)
            else:
                self._add_tensor(row, readable(table.tensor_at(row)), packs)
            row = stop

    def _add(self, piece: Piece, cost: int, needs: int) -> None:
        if cost > self._room:
            self.jobs.append(Job(self._position, piece.size, [piece], needs))
            self._room = CHUNK_BYTES - cost
        else:
            job = self.jobs[-1]
            job.pieces.append(piece)
            job.size += piece.size
            job.needs |= needs
            self._room -= cost
        self._position += piece.size
        self.needs |= needs

    def _cost_of(self, requests: list[Range]) -> int:
        """Their bytes, with the gaps between neighbours, and a gap's worth for each request."""
        cost = 0
        for source, offset, size in requests:
            apart = abs(offset - self._reach[1]) if source is self._reach[0] else source.gap
            cost += size + min(apart, source.gap)
            self._reach = source, offset + size
        return cost

    def _add_bytes(self, row: int, stop: int, source: Source, offset: int, size: int) -> None:
        needs = source.needs
        if size <= CHUNK_BYTES:
            distant = needs & DISTANT
            cost = max(size, self._cost_of(source.requests(offset, size))) if distant else size
            self._add(SourceRange(row, stop, 0, size, source, offset), cost, needs)
            return
        for skip in range(0, size, CHUNK_BYTES):
            part = SourceRange(
                row, stop, skip, min(CHUNK_BYTES, size - skip), source, offset + skip
            )
            self._add(part, _ALONE, needs)

    def _add_tensor(self, row: int, tensor: Tensor, packs: bool) -> None:
        spec = tensor.spec
        self.needs |= tensor.needs & VERIFY
        bits = spec.element.bits if packs else spec.element.itemsize * 8
        extent = tensor.extent()
        if extent and bits == spec.element.bits:
            self._add_bytes(row, row + 1, *extent[:3])
            return
        # Packing and unpacking make several temporaries.
        cost = spec.size * max(tensor.width, 4 if spec.element.bits < 8 else 1)
        if tensor.needs & DISTANT:
            cost = max(cost, self._cost_of(requests_of(tensor, cost <= CHUNK_BYTES)))
        if cost <= CHUNK_BYTES or spec.size < 2:
            whole = TensorBox(row, 0, spec.size * bits // 8, tensor, None, packs)
            self._add(whole, cost, tensor.needs)
            return
        nodes = list(boxed(tensor))
        # A larger input's least box stands for fewer of this tensor's elements.
        least = [node.least_box() * spec.size // max(spec.size, node.spec.size) for node in nodes]
        limit = max(spec.size * CHUNK_BYTES // cost, *least)
        first, skip = len(self.jobs), 0
        for box in boxes(
            spec.shape, limit, dtypes.values_per_group(spec.element) if bits < 8 else 1
        ):
            size = int(np.prod(list(map(len, box)))) * bits // 8
            self._add(TensorBox(row, skip, size, tensor, box, packs), _ALONE, tensor.needs)
            skip += size
        # Each box of a transpose touches the whole range, so hold it and do not read it again.
        scattered = graph_of(*[node for node in nodes if node.is_scattered()])
        held = [node.covering() for node in scattered if isinstance(node, Stored)]
        if held or tensor.needs & USER_CODE:
            self.jobs[first:] = [JobGroup(row, self.jobs[first:], held, tensor.needs)]
