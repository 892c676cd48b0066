"""Short-lived threads, for work that releases the GIL. None outlives the call that starts it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return min(8, len(affinity(0)) if affinity else os.cpu_count() or 1)


def for_each(work: Callable[[T], object], jobs: Sequence[T], threads: int) -> None:
    """Run `work` on every job, in the calling thread and up to `threads - 1` others."""
    waiting = list(reversed(jobs))
    failures: list[BaseException] = []

    def drain() -> None:
        while not failures:
            try:
                job = waiting.pop()
            except IndexError:
                return
            try:
                work(job)
            except BaseException as error:
                failures.append(error)

    helpers = []
    try:
        for _ in range(min(threads, len(jobs)) - 1):
            helper = threading.Thread(target=drain, name="tensorkeep")
            try:
                helper.start()
            except RuntimeError:  # no more threads may start: at a limit, or in an atexit hook
                break
            helpers.append(helper)
        drain()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if failures:
        raise failures.pop(0)


class ProcessLock:
    """A re-entrant lock that a forked child gets afresh, whichever thread held the parent's."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        pid = os.getpid()
        return self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock())
