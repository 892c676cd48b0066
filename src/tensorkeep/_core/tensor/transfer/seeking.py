"""`Seeker`: a transfer that is pulled, from any position, for a file that is never written.

It has the jobs of an ordinary transfer, and holds the bytes of a few neighbouring ones: the
*window*. While reads follow each other, the window grows, and its jobs run on threads. What a group
of jobs shares, such as one run of a caller's function, stays open from one window to the next.
"""

from __future__ import annotations

import io
from bisect import bisect_right
from itertools import accumulate

from ... import crew
from ...concurrency import DISTANT, IN_ORDER, USER_CODE, VERIFY, thread_count
from ...messages import quoted
from ...storage.source import Prefetched, one_version, prefetch, reading_from
from ..table import Table
from ..user_code import Session, SharedResults, sharing
from .hashing import required_checksums
from .jobs import Job, JobGroup
from .pieces import TensorBox
from .running import Read, Transfer, check
from .schedule import should_prefetch
from .target import Target

_MOST_JOBS, _MOST_DISTANT_JOBS = 4, 16  # in a window


class Seeker:
    """The rows' bytes, laid end to end. It is not thread-safe."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._reader = Transfer(table, Target(), None, False, checks=False)
        self._jobs: list[Job] = []
        self._groups: list[JobGroup | None] = []  # of each job
        for work in self._reader.jobs:
            members = work.jobs if isinstance(work, JobGroup) else [work]
            self._jobs += members
            self._groups += [work if isinstance(work, JobGroup) else None] * len(members)
        self._starts = [job.position for job in self._jobs]
        self._results = SharedResults(table.objects())
        self._spent: set[int] = set()  # the jobs that only running a function again could give
        self._window = range(0)
        self._reads: list[Read] = []
        self._edges = [0]  # of the window's chunks
        self._chunks: list[memoryview] = []
        self._group: JobGroup | None = None
        self._held: Prefetched = {}
        self._session: Session | None = None
        self._next_box = 0  # the job that the session stands at

    def held_at(self, position: int) -> memoryview | None:
        """Some bytes from `position`, if the window has them. They last until it moves."""
        at = bisect_right(self._edges, position) - 1
        if 0 <= at < len(self._chunks):
            return self._chunks[at][position - self._edges[at] :]
        return None

    def check_reachable(self, position: int) -> None:
        number = bisect_right(self._starts, position) - 1
        if number in self._spent and self.held_at(position) is None:
            job = self._jobs[number]
            row = next(p.row for p in job.pieces if isinstance(p, TensorBox) and _runs_code(p))
            raise io.UnsupportedOperation(
                f"Going back to tensor {quoted(self._table.names[row])} would run its function "
                "again, which might give other values. Read the file once, in order, or save it."
            )

    def move_to(self, position: int) -> None:
        self.check_reachable(position)
        first = bisect_right(self._starts, position) - 1
        is_next = first == self._window.stop
        most = _MOST_DISTANT_JOBS if self._reader.needs & DISTANT else _MOST_JOBS
        stop = min(len(self._jobs), first + (min(most, 2 * len(self._window)) if is_next else 0))
        self._drop_window()
        end = first + 1
        while end < stop and self._can_share_window(first, end):
            end += 1
        self._enter_group(first)
        jobs = self._jobs[first:end]
        count = 1 if jobs[0].needs & (IN_ORDER | USER_CODE) else thread_count(self._reader.needs)
        with one_version(), sharing(self._results), reading_from(self._held, releases=False):
            self._check(jobs)
            if jobs[0].needs & USER_CODE:
                self._reads = [self._run_function(first)]
            else:
                self._reads = crew.gather(self._read, jobs, count if self._has_work(jobs) else 1)
        self._window = range(first, end)
        self._chunks = [memoryview(chunk) for read in self._reads for chunk in read[0]]  # type: ignore[arg-type]
        self._edges = list(accumulate(map(len, self._chunks), initial=jobs[0].position))

    def _can_share_window(self, first: int, other: int) -> bool:
        needs = self._jobs[first].needs | self._jobs[other].needs
        return self._groups[first] is self._groups[other] and not needs & (IN_ORDER | USER_CODE)

    def _has_work(self, jobs: list[Job]) -> bool:
        return any(piece.borrow(True) is None for job in jobs for piece in job.pieces[:1])

    def _check(self, jobs: list[Job]) -> None:
        """A whole tensor passes its checksum before any of it is given out."""
        if self._reader.needs & VERIFY:
            rows = range(jobs[0].row, jobs[-1].pieces[-1].stop)
            check([c for row in rows for c in required_checksums(self._table.tensor_at(row))])

    def _read(self, job: Job) -> Read:
        requests = job.requests()
        is_worth_it = should_prefetch(job, len(requests), False)
        return self._reader.read(job, prefetch(requests) if is_worth_it else None)

    def _run_function(self, number: int) -> Read:
        job, group = self._jobs[number], self._group
        if group is None:
            self._spent.add(number)
            return self._read(job)
        first = number - group.jobs.index(job)
        assert self._session
        for _ in range(self._next_box, number - first):
            self._session.next_box()
        self._next_box = number - first + 1
        self._spent.update(range(first, number + 1))
        try:
            with self._session.resumed(is_last=self._next_box == len(group.jobs)):
                return self._read(job)
        except BaseException:
            self._leave_group()
            raise

    def _enter_group(self, number: int) -> None:
        group = self._groups[number]
        if group is not self._group:
            self._leave_group()
            self._held = prefetch(group.held) if group else {}
            self._group = group
            if group and group.needs & USER_CODE:
                self._session, self._next_box = Session(group.boxes()), 0

    def _leave_group(self) -> None:
        if self._session and self._next_box:
            self._spent.update(n for n, group in enumerate(self._groups) if group is self._group)
        with reading_from(self._held):  # which releases its pages
            self._group, self._held, self._session = None, {}, None

    def _drop_window(self) -> None:
        reads, self._reads, self._chunks, self._window = self._reads, [], [], range(0)
        for read in reads:
            self._reader.release(read)

    def close(self) -> None:
        self._drop_window()
        self._leave_group()


def _runs_code(piece: TensorBox) -> bool:
    return bool(piece.whole.needs & USER_CODE)
