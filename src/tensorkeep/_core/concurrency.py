"""What reading something requires, and how many threads that gets."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from .messages import quoted

# What reading something requires. A `needs` is a set of these flags, and a tensor has its inputs'.
IN_ORDER = 1  # it is not thread-safe: one read at a time, in the calling thread
DISK = 2  # it gains from a few reads in flight, even on one core, when the cache is cold
DISTANT = 4  # each request waits on a network: join them, and keep many in flight
USER_CODE = 8  # it runs a caller's function
CALLERS_MEMORY = 16  # it lies in memory that such a function could change
VERIFY = 32  # it must pass a checksum before it is read
_DISK_THREADS = 4
_DISTANT_THREADS = 32
thread_cap: ContextVar[int | None] = ContextVar("tensorkeep threads", default=None)


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def thread_count(needs: int) -> int:
    """How many threads to use here, the calling one included."""
    cap = thread_cap.get()
    if needs & DISTANT:
        return cap or _DISTANT_THREADS
    wanted = max(cores(), _DISK_THREADS if needs & DISK else 1)
    return min(wanted, cap or wanted)


def request_threads(*needs: int) -> int:
    """How many threads for work that only waits: one, unless all of it is on a network."""
    return thread_count(DISTANT) if all(need == DISTANT for need in needs) else 1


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
        wanted, outer = self._threads, thread_cap.get()
        self._token = thread_cap.set(min(wanted, outer or wanted) if wanted else outer)

    def __exit__(self, *exception: object) -> None:
        thread_cap.reset(self._token)


class ProcessLock:
    """A re-entrant lock that a forked child gets afresh, whichever thread held the parent's."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        pid = os.getpid()
        return self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock())

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()


T = TypeVar("T")


class Ranks:
    """The processes that take part in a save. This base class is one process by itself."""

    rank, size = 0, 1

    def share(self, work: Callable[[], Any]) -> list[Any]:
        """Each rank's result of `work`. If it raises on any rank, this raises on all."""
        return [work()]

    def all_or_none(self, work: Callable[[], T]) -> T:
        """As `share`, for a result that stays here."""
        results: list[T] = []
        self.share(lambda: results.append(work()))
        return results[0]

    def by_the_first(self, work: Callable[[], T]) -> T:
        """Rank 0 runs `work`, and every rank gets its result."""
        result: T = self.share(lambda: None if self.rank else work())[0]
        return result
