"""`transfer`: the one way that bytes move, from any table to any target.

It alone joins ranges, spreads them over threads, stages, verifies and reports progress.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from tensorkeep import threads
from tensorkeep.errors import ChecksumError
from tensorkeep.format import packing
from tensorkeep.format.dtypes import Array
from tensorkeep.storage.sinks import Chunk
from tensorkeep.storage.source import (
    CHUNK_BYTES,
    Source,
    Stage,
    as_bytes,
    one_version,
    read_ahead,
    staging,
)
from tensorkeep.tensor.base import Tensor, walk
from tensorkeep.tensor.checksum import AbandonedError, Checksum, Turns, sha256
from tensorkeep.tensor.derived import Guarded
from tensorkeep.tensor.jobs import Job, Piece, Plan
from tensorkeep.tensor.table import Store, Table
from tensorkeep.tensor.user_code import SharedResults, current_session, is_sharing, session, sharing

Progress = Callable[[int, int], object]

_WORTH_A_WRITE = 512 << 10  # a smaller piece is copied next to its neighbours
_STRETCH = 8  # jobs in a row for one thread: a cold disk's read-ahead serves long runs best


class Target:
    """Where the bytes go. As it stands, nowhere."""

    packs = True  # whether F4 and F6 arrive as their stored bytes, and not as a byte for each value
    borrows = True  # whether `put` takes any memory, and not just that of `buffer`

    def room(self, piece: Piece, position: int) -> Sequence[Array] | None:
        """Memory for the piece to be read straight into: one C-order array, or one for each row."""
        return None

    def buffer(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def put(self, job: Job, chunks: Sequence[Chunk]) -> None:
        """Take the job's pieces that had no room, laid end to end."""

    def is_ordered(self) -> bool:
        """Whether `put` must get the jobs in order, in the calling thread."""
        return False

    def damaged(self, error: ChecksumError) -> None:
        raise error


class Meter:
    """Adds up bytes on any thread, and reports the sum in the thread that made it."""

    def __init__(self, progress: Progress | None, total: int, done: int = 0) -> None:
        self._progress = progress
        self._total = total
        self._done = done
        self._steps: deque[int] = deque()
        self._owner = threading.get_ident()
        self._cancelled = False

    def cancel(self) -> None:
        """Stop the transfers that count on this, after a failure beside them."""
        self._cancelled = True

    def add(self, nbytes: int = 0) -> None:
        if self._cancelled:
            raise AbandonedError
        if self._progress is not None:
            self._steps.append(nbytes)
            if threading.get_ident() == self._owner:
                while self._steps:
                    self._done += self._steps.popleft()
                self._progress(self._done, self._total)


def required_checksums(tensor: Tensor, every: bool = False) -> list[Checksum]:
    """Those that must pass before `tensor` is read. With `every`, all that its sources record."""
    roots = [tensor]
    if not every:
        nodes = walk(tensor) if tensor.verifies else ()
        roots = [node for node in nodes if isinstance(node, Guarded) and node.verify]
    return list(
        {id(node.checksum): node.checksum for node in walk(*roots) if node.checksum}.values()
    )


def transfer(
    table: Table, target: Target, meter: Meter | None = None, hashed: bool = False
) -> list[str]:
    """With `hashed`, check every checksum of the source, and return each row's SHA-256."""
    return _Transfer(table, target, meter, hashed).run()


# The chunks to put, the buffer that they lie in, and what lets go of those that are borrowed.
_Filled = tuple[list[Chunk], Array | None, list[Callable[[], None]]]


class _Transfer:
    def __init__(self, table: Table, target: Target, meter: Meter | None, hashed: bool) -> None:
        self._table = table
        self._target = target
        self._meter = meter
        planned = Plan(table, target.packs)
        self._jobs, self._concurrency = planned.jobs, planned.concurrency
        self._buffers: list[Array] = []
        self._hashes = _Hashes(table, target, hashed) if hashed or planned.verifies else None
        # A hash must cover the very bytes that are written, and user code may change any array.
        unsafe = hashed or self._concurrency & threads.USER_CODE
        self._borrows = target.borrows and not unsafe
        self._ordered = False

    def run(self) -> list[str]:
        if self._concurrency & threads.USER_CODE and not is_sharing():
            with sharing(SharedResults(self._table.objects())):
                return self.run()
        jobs = self._jobs
        remote = self._concurrency & (threads.DISTANT | threads.IN_ORDER)
        if len(jobs) == 1 and not remote and jobs[0].inner is None:
            self._put(jobs[0], self._fill(jobs[0]))
        elif jobs:
            self._ordered = self._target.is_ordered()
            with one_version():
                for alone, group in groupby(jobs, self._runs_alone):
                    if alone:
                        for job in group:
                            self._run_inner(job)
                    else:
                        self._run(list(group))
        return self._hashes.digests if self._hashes else []

    def _needs_caller(self, job: Job) -> bool:
        waits = self._concurrency & threads.USER_CODE and job.concurrency & threads.CALLERS_MEMORY
        return bool(
            job.concurrency & threads.IN_ORDER or (waits and self._concurrency & threads.IN_ORDER)
        )

    def _runs_alone(self, job: Job) -> bool:
        return job.inner is not None and bool(job.held or self._ordered or self._needs_caller(job))

    def _is_only_a_put(self, job: Job) -> bool:
        """Whether it needs no reading. One lock covers a file's writes, so threads would queue."""
        if self._hashes or not self._borrows or job.inner:
            return False
        return self._target.room(job.pieces[0], job.position) is None and all(
            piece.item is None or self._borrow(piece, []) is not None for piece in job.pieces
        )

    def _run_inner(self, job: Job) -> None:
        assert job.inner
        with ExitStack() as stack:
            stack.enter_context(staging(read_ahead(job.held)))
            has_session = bool(job.concurrency & threads.USER_CODE)
            if has_session:
                stack.enter_context(session([own.pieces[0].tensor() for own in job.inner]))
            self._run(job.inner, has_session, self._runs_alone(job))

    def _run(self, jobs: list[Job], in_session: bool = False, outermost: bool = True) -> None:
        """Other threads do all that they can of each job, and the calling thread does the rest."""
        kept = {job for job in jobs if in_session or self._needs_caller(job)}
        idle = len(kept) == len(jobs) and not self._concurrency & threads.DISTANT
        count = (
            1 if idle or all(map(self._is_only_a_put, jobs)) else threads.count(self._concurrency)
        )

        def work(job: Job) -> Callable[[], object]:
            if job.inner:
                self._run_inner(job)
                return self._report
            try:
                requests = job.requests()
                # One request of a plain piece can go straight to its place.
                direct = len(requests) == len(job.pieces) == 1 and job not in kept
                stage = read_ahead(requests) if requests and not direct else {}
                if job in kept:
                    return lambda: self._put(job, self._fill(job, stage))
                filled = self._fill(job, stage)
            except BaseException:
                self._abandon(job.pieces[0].row, job.pieces[0].skip)
                raise
            if self._ordered:
                return partial(self._put, job, filled)
            self._put(job, filled)
            return self._report

        in_order = self._ordered or kept
        stretch = 1
        if self._hashes and not in_order:
            jobs = list(_interleaved(jobs, count))
        elif self._concurrency & threads.DISK and not in_order:
            stretch = max(1, min(_STRETCH, len(jobs) // (4 * count)))
        threads.run(
            lambda first: [work(job) for job in jobs[first : first + stretch]],
            range(0, len(jobs), stretch),
            count,
            lambda rests: [rest() for rest in rests],
            count + 2 if in_order else None,
            self._abandon if outermost else lambda: None,
        )

    def _abandon(self, row: int | None = None, position: int = 0) -> None:
        if self._hashes:
            self._hashes.turns.abandon(row, position)

    def _report(self) -> None:
        if self._meter:
            self._meter.add()

    def _put(self, job: Job, filled: _Filled) -> None:
        chunks, buffer, releases = filled
        if chunks:
            self._target.put(job, chunks)
        for release in releases:
            release()
        if buffer is not None:
            self._buffers.append(buffer)
        if self._meter:
            self._meter.add(job.size)

    def _take_buffer(self, size: int) -> Array:
        try:
            buffer = self._buffers.pop()
        except IndexError:
            return self._target.buffer(size if len(self._jobs) == 1 else max(size, CHUNK_BYTES))
        return buffer if buffer.size >= size else self._target.buffer(size)

    def _fill(self, job: Job, stage: Stage | None = None) -> _Filled:
        if stage:
            with staging(stage):
                return self._fill(job)
        chunks: list[Chunk] = []
        releases: list[Callable[[], None]] = []
        buffer = None
        pages = _Pages()
        position, used, sent, lone = job.position, 0, 0, len(job.pieces) == 1
        for piece in job.pieces:
            if self._hashes:
                self._hashes.before(piece)
            room: Any = self._target.room(piece, position)
            position += piece.size
            if room is not None:
                self._read(piece, room, pages)
            elif (lone or piece.size >= _WORTH_A_WRITE) and (
                chunk := self._borrow(piece, releases)
            ) is not None:
                if buffer is not None and sent < used:
                    chunks.append(buffer[sent:used])
                chunks.append(chunk)
                sent, room = used, [chunk]
            else:
                buffer = self._take_buffer(job.size) if buffer is None else buffer
                room = [buffer[used : used + piece.size]]
                used += piece.size
                self._read(piece, room, pages)
            if self._hashes:
                self._hashes.after(piece, room)
        pages.release()
        if buffer is not None and sent < used:
            chunks.append(buffer[sent:used])
        return chunks, buffer, releases

    def _borrow(self, piece: Piece, releases: list[Callable[[], None]]) -> Chunk | None:
        """The piece's bytes where they lie, if they can be written from there."""
        item = piece.item
        if item is None:
            arrays = self._table.columns.items[piece.row : piece.stop]
            return b"".join(arrays) if self._target.borrows else None
        if not self._borrows:
            return None
        if isinstance(item, Source):
            releases.append(partial(item.release, piece.where, piece.size))
            return item.borrow(piece.where, piece.size)
        values = item.borrow() if item.spec.element.bits >= 8 else None
        if values is None or not values.flags.c_contiguous:
            return None
        return as_bytes(values)[piece.skip :][: piece.size]

    def _read(self, piece: Piece, room: Sequence[Array], pages: _Pages) -> None:
        item = piece.item
        if item is None:
            joined = b"".join(self._table.columns.items[piece.row : piece.stop])
            room[0][:] = np.frombuffer(joined, np.uint8)
        elif isinstance(item, Source):
            view = item.borrow(piece.where, piece.size) if len(room) == 1 else None
            if view is not None:
                pages.touch(item, piece.where, piece.size)
                as_bytes(room[0])[:] = view
            elif piece.size:
                item.read_into(piece.where, room)
        else:
            tensor, data = piece.tensor(), as_bytes(room[0])
            packed = self._target.packs and tensor.spec.element.bits < 8
            out = np.ndarray(tensor.shape, tensor.dtype, None if packed else data)
            if not piece.item.concurrency & threads.USER_CODE:
                tensor.read_into(out)
            elif piece.where is None:
                with session([tensor]):
                    tensor.read_into(out)
            else:
                tensor.read_into(out)
                current_session().next_box()
            if packed:
                data[:] = packing.pack(out.reshape(-1), tensor.spec.element)


class _Pages:
    """Releases the mapped pages behind small neighbouring reads with one call."""

    source: Source | None = None
    low = high = 0

    def touch(self, source: Source, offset: int, size: int) -> None:
        low, high = min(self.low, offset), max(self.high, offset + size)
        if source is not self.source or high - low > 2 * CHUNK_BYTES:
            self.release()
            low, high = offset, offset + size
        self.source, self.low, self.high = source, low, high

    def release(self) -> None:
        if self.source is not None:
            self.source.release(self.low, self.high - self.low)


def _interleaved(jobs: list[Job], count: int) -> Iterator[Job]:
    """A tensor is hashed in order, so take the jobs of `count` tensors in turn."""
    tensors = groupby(jobs, lambda job: (job.inner or [job])[0].pieces[0].row)
    waiting = deque(deque(own) for _, own in tensors)
    lanes: deque[deque[Job]] = deque()
    while waiting or lanes:
        lane = waiting.popleft() if waiting and len(lanes) < count else lanes.popleft()
        yield lane.popleft()
        if lane:
            lanes.append(lane)


class _Hashes:
    """The checksums that a transfer must check, and the digests that it is asked for."""

    def __init__(self, table: Table, target: Target, hashed: bool) -> None:
        self.digests = [""] * len(table) if hashed else []
        self.turns = Turns()
        self._target = target
        self._specs = table.columns.specs
        self._states: dict[int, tuple[Any, Any]] = {}
        self._on_the_way: dict[int, Checksum] = {}  # those that cover exactly a row's bytes
        self._first: dict[int, list[Checksum]] = {}  # the others, which cost a read of their own
        for row, item in enumerate(table.columns.items):
            if type(item) is np.ndarray or (type(item) is Store and not item.checksums):
                continue
            tensor = table.tensor_at(row)
            checksums, extent = required_checksums(tensor, hashed), tensor.extent()
            exact = extent and (target.packs or tensor.spec.element.bits >= 8)
            for checksum in checksums:
                own = checksum.source, checksum.offset, checksum.size, checksum
                if exact and extent == own:
                    self._on_the_way[row] = checksum
                else:
                    self._first.setdefault(row, []).append(checksum)

    def before(self, piece: Piece) -> None:
        for row in range(piece.row, piece.stop) if self._first else ():
            for checksum in self._first.get(row, ()):
                checksum.check()

    def after(self, piece: Piece, parts: Sequence[Any]) -> None:
        datas = [memoryview(part if type(part) is bytes else as_bytes(part)) for part in parts]  # type: ignore[arg-type]
        if piece.stop == piece.row + 1:
            self._update(piece.row, piece.skip, datas[0])
            return
        done = 0
        for i, row in enumerate(range(piece.row, piece.stop)):
            size = self._specs[row].nbytes
            self._update(row, 0, datas[i] if len(datas) > 1 else datas[0][done : done + size])
            done += size

    def _update(self, row: int, skip: int, data: memoryview) -> None:
        recorded = self._on_the_way.get(row)
        if not recorded and not self.digests:
            return
        if skip:
            self.turns.wait(row, skip)
        else:
            ours = sha256() if self.digests else None
            theirs = recorded.start() if recorded and (recorded.is_crc or not ours) else None
            self._states[row] = ours, theirs
        for state in filter(None, self._states[row]):
            state.update(data)
        if skip + len(data) < self._specs[row].nbytes:
            self.turns.reach(row, skip + len(data))
            return
        ours, theirs = self._states.pop(row)
        if ours:
            self.digests[row] = ours.hexdigest()
        if recorded:
            try:
                recorded.judge((theirs or ours).hexdigest())
            except ChecksumError as error:
                self._target.damaged(error)
