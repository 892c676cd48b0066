"""Runs a transfer's jobs as scheduled: reads each one, and hands it to the target."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import groupby
from typing import Any

from ... import crew
from ...concurrency import DISTANT, IN_ORDER, USER_CODE, VERIFY, thread_count
from ...header.dtypes import U8, Array, Spec
from ...storage.sinks import Chunk
from ...storage.source import (
    CHUNK_BYTES,
    Prefetched,
    one_version,
    prefetch,
    reading_from,
)
from ..base import Tensor
from ..checksum import Checksum
from ..derived import Guarded
from ..stored import Stored
from ..table import Table
from ..user_code import SharedResults, is_sharing, session, sharing
from .hashing import Hashes
from .jobs import Cutter, Job, JobGroup, Work
from .pieces import Pages, Piece, SmallArrays
from .progress import Meter, meter_of_load, metering
from .schedule import (
    Conditions,
    runs_alone,
    schedule,
    should_prefetch,
)
from .target import Target

_WORTH_A_WRITE = 512 << 10  # a smaller piece is copied next to its neighbours

# A job that has been read: the chunks to put, the buffer of those that were copied, and the pieces
# that were borrowed.
Read = tuple[list[Chunk], Array | None, list[Piece]]


def transfer(
    table: Table, target: Target, meter: Meter | None = None, hashed: bool = False
) -> list[str]:
    """Move a table's bytes. With `hashed`, check every checksum and return each row's SHA-256."""
    if (of_load := meter_of_load()) is None:
        return Transfer(table, target, meter, hashed).run()
    with metering(None):  # the transfers within this one are a part of its work
        return Transfer(table, target, meter or of_load, hashed).run()


def check(
    checksums: Iterable[Checksum], target: Target | None = None, meter: Meter | None = None
) -> None:
    """Read and hash the ranges of the checksums that have not passed yet, in parallel."""
    tensors: dict[str, Tensor] = {}
    for checksum in checksums:
        if not checksum.passed:
            stored = Stored(
                checksum.source, checksum.offset, Spec(U8, (checksum.size,)), checksum=checksum
            )
            tensors[str(id(checksum))] = Guarded(stored, False, True)
    if tensors:
        transfer(Table.of_tensors(tensors), target or Target(), meter)


class Transfer:
    """Without `checks`, whoever reads its jobs must see to their checksums."""

    def __init__(
        self, table: Table, target: Target, meter: Meter | None, hashed: bool, checks: bool = True
    ) -> None:
        self._table, self._target, self._meter = table, target, meter
        cut = Cutter(table, target.packs)
        self.jobs, self.needs = cut.jobs, cut.needs
        self._buffers: list[Array] = []  # free for the next job
        is_hashing = hashed or (checks and cut.needs & VERIFY)
        self._hashes = Hashes(table, target, hashed, check) if is_hashing else None
        # A hash must cover the very bytes that are written, and user code may change any array.
        self._may_share = not (hashed or cut.needs & USER_CODE)

    def run(self) -> list[str]:
        jobs, needs = self.jobs, self.needs
        if needs & USER_CODE and not is_sharing():
            with sharing(SharedResults(self._table.objects())):
                return self.run()
        is_local = not needs & (DISTANT | IN_ORDER)
        if len(jobs) == 1 and is_local and type(jobs[0]) is Job:  # there is nothing to schedule
            self._put(jobs[0], self.read(jobs[0]))
        elif jobs:
            self._conditions = Conditions(needs, self._target.is_ordered(), bool(self._hashes))
            with crew.ticking(self._report) if self._meter else nullcontext(), one_version():
                for alone, run in groupby(jobs, lambda job: runs_alone(job, self._conditions)):
                    if alone:
                        for group in run:
                            self._run_group(group)
                    else:
                        self._run(list(run))
        return self._hashes.digests if self._hashes else []

    def _run_group(self, group: JobGroup) -> None:
        with ExitStack() as stack:
            stack.enter_context(reading_from(prefetch(group.held)))
            in_session = bool(group.needs & USER_CODE)
            if in_session:
                stack.enter_context(session(group.boxes()))
            self._run(group.jobs, in_session, runs_alone(group, self._conditions))

    def _run(self, jobs: Sequence[Work], in_session: bool = False, outermost: bool = True) -> None:
        most, only_writes = thread_count(self.needs), all(map(self._only_writes, jobs))
        plan = schedule(jobs, self._conditions, most, in_session, only_writes)
        crew.run(
            lambda batch: [self._start(job, job in plan.in_caller) for job in batch],
            plan.batches,
            plan.threads,
            lambda rests: [rest() for rest in rests],
            plan.ahead,
            self._abandon if outermost else lambda: None,
        )

    def _only_writes(self, job: Work) -> bool:
        """Whether all of a job's bytes can go to the target from where they lie."""
        if self._hashes or not (self._may_share and self._target.borrows) or type(job) is not Job:
            return False
        return self._target.room(job.pieces[0], job.position) is None and all(
            type(piece) is SmallArrays or piece.borrow(True) is not None for piece in job.pieces
        )

    def _start(self, job: Work, in_caller: bool) -> Callable[[], object]:
        """Do all of a job that any thread may, and return the rest for the calling thread."""
        if isinstance(job, JobGroup):
            self._run_group(job)
            return self._report
        try:
            crew.check_wanted()
            requests = job.requests() + (self._hashes.requests(job) if self._hashes else [])
            cache = prefetch(requests) if should_prefetch(job, len(requests), in_caller) else {}
            if in_caller:
                return lambda: self._put(job, self.read(job, cache))
            read = self.read(job, cache)
        except BaseException:
            self._abandon(job.row, job.pieces[0].skip)
            raise
        if self._conditions.is_ordered:
            return partial(self._put, job, read)
        self._put(job, read)
        return self._report

    def read(self, job: Job, cache: Prefetched | None = None) -> Read:
        """Read each piece into the target's own memory, or else borrow it, or else copy it."""
        if cache:
            with reading_from(cache):
                return self.read(job)
        target, pages, buffer = self._target, Pages(), None
        chunks: list[Chunk] = []
        borrowed: list[Piece] = []
        position, used, sent, lone = job.position, 0, 0, len(job.pieces) == 1
        for piece in job.pieces:
            if self._hashes:
                self._hashes.before(piece)
            room: Any = target.room(piece, position)
            position += piece.size
            may_borrow = target.borrows and (lone or piece.size >= _WORTH_A_WRITE)
            if room is not None:
                piece.read_into(room, pages)
            elif may_borrow and (chunk := piece.borrow(self._may_share)) is not None:
                if buffer is not None and sent < used:
                    chunks.append(buffer[sent:used])
                chunks.append(chunk)
                borrowed.append(piece)
                sent, room = used, [chunk]
            else:
                buffer = self._take_buffer(job.size) if buffer is None else buffer
                room = [buffer[used : used + piece.size]]
                used += piece.size
                piece.read_into(room, pages)
            if self._hashes:
                self._hashes.after(piece, room)
        pages.release()
        if buffer is not None and sent < used:
            chunks.append(buffer[sent:used])
        return chunks, buffer, borrowed

    def _take_buffer(self, size: int) -> Array:
        try:
            buffer = self._buffers.pop()
        except IndexError:
            return self._target.buffer(size if len(self.jobs) == 1 else max(size, CHUNK_BYTES))
        return buffer if buffer.size >= size else self._target.buffer(size)

    def _put(self, job: Job, read: Read) -> None:
        if read[0]:
            self._target.put(job, read[0])
        self.release(read)
        if self._meter:
            self._meter.add(job.size)

    def release(self, read: Read) -> None:
        _, buffer, borrowed = read
        for piece in borrowed:
            piece.release()
        if buffer is not None:
            self._buffers.append(buffer)

    def _report(self) -> None:
        if self._meter:
            self._meter.add()

    def _abandon(self, row: int | None = None, position: int = 0) -> None:
        if self._hashes:
            self._hashes.turns.abandon(row, position)
