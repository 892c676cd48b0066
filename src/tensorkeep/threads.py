"""Short-lived threads, for work that releases the GIL. None outlives the call that starts it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, Generic, TypeVar

from tensorkeep.errors import Error, quoted

Task = TypeVar("Task")
Result = TypeVar("Result")

# What reading something requires. A `needs` is a set of these flags, and a tensor has its inputs'.
IN_ORDER = 1  # it is not thread-safe: one read at a time, in the calling thread
DISK = 2  # it gains from a few reads in flight, even on one core, when the cache is cold
DISTANT = 4  # each request waits on a network: join them, and keep many in flight
USER_CODE = 8  # it runs a caller's function
CALLERS_MEMORY = 16  # it lies in memory that such a function could change
VERIFY = 32  # it must pass a checksum before it is read

_DISK_THREADS = 4
_DISTANT_THREADS = 32
_TICK_SECONDS = 0.1

_cap: ContextVar[int | None] = ContextVar("tensorkeep threads", default=None)
# The crews that this thread works for, the outermost first.
_stops: ContextVar[tuple[_Stop, ...]] = ContextVar("tensorkeep stops", default=())


class AbandonedError(Error):
    """Raised in a thread that stops because another has failed. The caller never sees it."""


class _Stop:
    """Is set when a crew's work is no longer wanted, after a failure or Ctrl-C."""

    def __init__(self) -> None:
        self.is_set = False
        self.wakers: set[Callable[[], object]] = set()

    def set(self) -> None:
        self.is_set = True
        for wake in self.wakers.copy():
            wake()


def check_wanted() -> None:
    if any(stop.is_set for stop in _stops.get()):
        raise AbandonedError


@contextmanager
def waking(wake: Callable[[], object]) -> Iterator[None]:
    """If this thread's work is given up within the block, another thread calls `wake`."""
    stops = _stops.get()
    try:
        for stop in stops:
            stop.wakers.add(wake)
        check_wanted()
        yield
    finally:
        for stop in stops:
            stop.wakers.discard(wake)


def pause(seconds: float) -> None:
    """Sleep, unless this thread's work is given up."""
    woken = threading.Event()
    with waking(woken.set):
        woken.wait(seconds)
    check_wanted()


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def count(needs: int) -> int:
    """How many threads to use here, the calling one included."""
    cap = _cap.get()
    if needs & DISTANT:
        return cap or _DISTANT_THREADS
    wanted = max(cores(), _DISK_THREADS if needs & DISK else 1)
    return min(wanted, cap or wanted)


def for_requests(*needs: int) -> int:
    """How many threads for work that only waits: one, unless all of it is on a network."""
    return count(DISTANT) if all(own == DISTANT for own in needs) else 1


def checked_cap(threads: int | None) -> int | None:
    if threads is not None and (type(threads) is bool or not hasattr(threads, "__index__")):
        raise TypeError(f"threads must be a whole number or None, not {quoted(threads)}.")
    if threads is not None and threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}.")
    return threads


class capped:
    """Within the block, use at most this many threads. A tighter cap around it still holds."""

    def __init__(self, threads: int | None) -> None:
        self._threads = checked_cap(threads)

    def __enter__(self) -> None:
        own, outer = self._threads, _cap.get()
        self._token = _cap.set(min(own, outer or own) if own else outer)

    def __exit__(self, *exception: object) -> None:
        _cap.reset(self._token)


def run(
    work: Callable[[Task], Result],
    jobs: Sequence[Task],
    threads: int,
    then: Callable[[Result], object] = lambda result: None,
    ahead: int | None = None,
    on_failure: Callable[[], object] = lambda: None,
    tick: Callable[[], object] = lambda: None,
) -> None:
    """Start `work` on each job in order, in the calling thread and up to `threads - 1` others.

    `then` gets each result in the jobs' order, in the calling thread. No more than `ahead` jobs
    are under way or waiting for it. The failure that is raised is that of the earliest job.
    `on_failure` runs before the other threads are awaited, to wake any that wait for a turn.
    `tick` runs now and then in the calling thread, while that only waits.
    """
    if threads < 2 or len(jobs) < 2:
        for job in jobs:
            then(work(job))
        return
    _Crew(work, jobs, ahead or len(jobs)).run(threads, then, on_failure, tick)


def gather(work: Callable[[Task], Result], jobs: Sequence[Task], threads: int) -> list[Result]:
    results: list[Result] = []
    run(work, jobs, threads, results.append)
    return results


class _Crew(Generic[Task, Result]):
    def __init__(self, work: Callable[[Task], Result], jobs: Sequence[Task], ahead: int) -> None:
        self._work = work
        self._jobs = jobs
        self._ahead = ahead
        self._started = self._delivered = 0
        self._stopped = False
        self._finished: dict[int, tuple[Any, BaseException | None]] = {}
        self._changed = threading.Condition()
        self._stops = (*_stops.get(), _Stop())

    def run(
        self,
        threads: int,
        then: Callable[[Result], object],
        on_failure: Callable[[], object],
        tick: Callable[[], object],
    ) -> None:
        size = min(threads, len(self._jobs))
        # Work that spreads itself over threads gets what this crew leaves.
        self._share = threads // size
        helpers = []
        try:
            for _ in range(size - 1):
                helper = threading.Thread(
                    target=copy_context().run, args=[self._help], name="tensorkeep"
                )
                try:
                    helper.start()
                except RuntimeError:  # no more threads may start: at a limit, or in an atexit hook
                    break
                helpers.append(helper)
            while self._delivered < len(self._jobs):
                if not self._step(then):
                    tick()
        except BaseException:
            self._stopped = True
            self._stops[-1].set()
            on_failure()
            raise
        finally:
            with self._changed:
                self._stopped = True
                self._changed.notify_all()
            for helper in helpers:
                helper.join()
            self._finished.clear()

    def _may_start(self) -> bool:
        limit = min(len(self._jobs), self._delivered + self._ahead)
        return self._started < limit and not self._stopped

    def _claim(self) -> int:
        self._started += 1
        return self._started - 1

    def _step(self, then: Callable[[Result], object]) -> bool:
        """Deliver the next result if it is there, and otherwise work. False if it only waited."""
        with self._changed:
            while self._delivered not in self._finished and not self._may_start():
                if not self._changed.wait(_TICK_SECONDS):
                    return False
            finished = self._finished.pop(self._delivered, None)
            number = -1 if finished else self._claim()
        if finished is None:
            self._do(number, Exception)
            return True
        if finished[1] is not None:
            try:
                raise finished[1]
            finally:
                del finished  # or the traceback would hold itself, and with it open files
        then(finished[0])
        with self._changed:
            self._delivered += 1
            if self._ahead < len(self._jobs):
                self._changed.notify_all()
        return True

    def _help(self) -> None:
        while True:
            with self._changed:
                while not self._may_start():
                    if self._stopped or self._started == len(self._jobs):
                        return
                    self._changed.wait()
                number = self._claim()
            self._do(number, BaseException)

    def _do(self, number: int, deferred: type[BaseException]) -> None:
        token, stops = _cap.set(self._share), _stops.set(self._stops)
        try:
            self._finished[number] = self._work(self._jobs[number]), None
        except deferred as error:
            self._stopped = True
            self._finished[number] = None, error
        finally:
            _cap.reset(token)
            _stops.reset(stops)
        with self._changed:
            self._changed.notify_all()


class ProcessLock:
    """A re-entrant lock that a forked child gets afresh, whichever thread held the parent's."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        pid = os.getpid()
        return self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock())

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()
