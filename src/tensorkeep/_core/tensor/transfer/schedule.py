"""Decides in what order a transfer's jobs run, and on which threads. Nothing here has an effect."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ...concurrency import CALLERS_MEMORY, DISK, DISTANT, IN_ORDER, USER_CODE
from .jobs import Job, JobGroup, Work

_LONGEST_BATCH = 8  # jobs in a row for one thread: a cold disk's read-ahead serves long runs best


class Conditions(NamedTuple):
    """The facts about a whole transfer that its schedule depends on."""

    needs: int  # of all its jobs
    is_ordered: bool = False  # whether the target takes jobs only in order, in the calling thread
    is_hashing: bool = False


class Schedule(NamedTuple):
    batches: list[Sequence[Work]]  # threads take these in order, one at a time
    threads: int  # with the calling one
    in_caller: frozenset[Work]  # other threads may prefetch these, and only the caller reads them
    ahead: int | None  # the most batches that may be started and unfinished; None for any number


def schedule(
    jobs: Sequence[Work],
    conditions: Conditions,
    most_threads: int,
    in_session: bool = False,
    only_writes: bool = False,
) -> Schedule:
    """`in_session` says that the jobs share a run of a function; `only_writes` that none reads."""
    in_caller = frozenset(job for job in jobs if in_session or needs_caller(job, conditions))
    nothing_to_share = len(in_caller) == len(jobs) and not conditions.needs & DISTANT
    # One lock covers a file's writes, so threads that only write would queue.
    threads = 1 if nothing_to_share or only_writes else most_threads
    size, ahead = 1, None
    if conditions.is_ordered or in_caller:
        ahead = threads + 2  # finished jobs wait in memory for their turn
    elif conditions.is_hashing:
        jobs = list(_interleaved(jobs, threads))
    elif conditions.needs & DISK:
        size = max(1, min(_LONGEST_BATCH, len(jobs) // (4 * threads)))
    batches = [jobs[first : first + size] for first in range(0, len(jobs), size)]
    return Schedule(batches, threads, in_caller, ahead)


def needs_caller(job: Work, conditions: Conditions) -> bool:
    """Whether the calling thread must read a job, at its turn.

    That holds for a caller's arrays too, if a function that runs in order could change them.
    """
    has_functions = conditions.needs & USER_CODE and conditions.needs & IN_ORDER
    return bool(job.needs & IN_ORDER or (has_functions and job.needs & CALLERS_MEMORY))


def runs_alone(job: Work, conditions: Conditions) -> bool:
    """Whether a group runs by itself, from the calling thread, and not as one job among others."""
    return isinstance(job, JobGroup) and bool(
        job.held or conditions.is_ordered or needs_caller(job, conditions)
    )


def should_prefetch(job: Job, requests: int, in_caller: bool) -> bool:
    """Whether to fetch a job's ranges first. A lone request goes straight to its place."""
    return requests > 0 and (in_caller or not requests == len(job.pieces) == 1)


def _interleaved(jobs: Sequence[Work], count: int) -> Iterator[Work]:
    """Take the jobs of `count` tensors in turn, since one tensor must be hashed in order."""
    waiting = deque(deque(group) for _, group in groupby(jobs, lambda job: job.row))
    lanes: deque[deque[Work]] = deque()
    while waiting or lanes:
        lane = waiting.popleft() if waiting and len(lanes) < count else lanes.popleft()
        yield lane.popleft()
        if lane:
            lanes.append(lane)
