"""Short-lived threads, for work that releases the GIL. None outlives the call that starts it.

A *crew* is the calling thread and a few helpers, which take numbered jobs in order. Results wait in
a dict until the calling thread delivers them, in that order too. After a failure or Ctrl-C, the
crew sets its `_Stop`. That starts no further job, and wakes any thread that waits for a network, in
this crew or in one that its jobs have started.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, Generic, TypeVar

from .concurrency import thread_cap
from .errors import Error

Task = TypeVar("Task")
Result = TypeVar("Result")


_TICK_SECONDS = 0.1

# The crews that this thread works for, the outermost first.
_stops: ContextVar[tuple[_Stop, ...]] = ContextVar("tensorkeep stops", default=())
_tick: ContextVar[tuple[int, Callable[[], object]] | None] = ContextVar(
    "tensorkeep tick", default=None
)


class _Cancelled(BaseException):
    """Carries what a tick raised past the handlers that would take it for a store's own error."""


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
    woken, end = threading.Event(), time.monotonic() + seconds
    with waking(woken.set):
        wait_until(
            lambda most: woken.wait(min(most or seconds, seconds)) or time.monotonic() >= end
        )
    check_wanted()


@contextmanager
def ticking(tick: Callable[[], object]) -> Iterator[None]:
    """Within the block, this thread calls `tick` now and then while it only waits."""
    token = _tick.set((threading.get_ident(), tick))
    try:
        yield
        return
    except _Cancelled as cancelled:
        error = cancelled.args[0]
    finally:
        _tick.reset(token)
    raise error


def wait_until(is_over: Callable[[float | None], object]) -> None:
    """`is_over` waits for at most so many seconds, and says whether that was enough."""
    owner, tick = _tick.get() or (None, lambda: None)
    while not is_over(_TICK_SECONDS if owner == threading.get_ident() else None):
        token = _tick.set(None)
        try:
            tick()
        except Exception as error:
            raise _Cancelled(error) from None
        finally:
            _tick.reset(token)


def run(
    work: Callable[[Task], Result],
    jobs: Sequence[Task],
    threads: int,
    then: Callable[[Result], object] = lambda result: None,
    ahead: int | None = None,
    on_failure: Callable[[], object] = lambda: None,
) -> None:
    """Start `work` on each job in order, in the calling thread and up to `threads - 1` others.

    `then` gets each result in the jobs' order, in the calling thread. No more than `ahead` jobs
    are under way or waiting for it. The failure that is raised is that of the earliest job.
    `on_failure` runs before the other threads are awaited, to wake any that wait for a turn.
    """
    if threads < 2 or len(jobs) < 2:
        for job in jobs:
            then(work(job))
        return
    _Crew(work, jobs, ahead or len(jobs)).run(threads, then, on_failure)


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
                wait_until(lambda _: self._step(then))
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
        token, stops = thread_cap.set(self._share), _stops.set(self._stops)
        try:
            self._finished[number] = self._work(self._jobs[number]), None
        except deferred as error:
            self._stopped = True
            self._finished[number] = None, error
        finally:
            thread_cap.reset(token)
            _stops.reset(stops)
        with self._changed:
            self._changed.notify_all()
