"""Counts the bytes that a transfer has moved, for the caller's `progress` callback."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Progress = Callable[[int, int], object]


class Meter:
    """A thread-safe sum of bytes. The callback runs only in the thread that made the meter."""

    def __init__(self, progress: Progress | None, total: int, done: int = 0) -> None:
        self._progress = progress
        self._total = total
        self._done = done
        self._steps: deque[int] = deque()
        self._owner = threading.get_ident()

    def add(self, nbytes: int = 0) -> None:
        if self._progress is not None:
            self._steps.append(nbytes)
            if threading.get_ident() == self._owner:
                while self._steps:
                    self._done += self._steps.popleft()
                self._progress(min(self._done, self._total), self._total)


_of_load: ContextVar[Meter | None] = ContextVar("tensorkeep meter", default=None)


def meter_of_load() -> Meter | None:
    return _of_load.get()


@contextmanager
def metering(meter: Meter | None) -> Iterator[None]:
    """Within the block, a transfer that is given no meter uses this one."""
    token = _of_load.set(meter)
    try:
        yield
    finally:
        _of_load.reset(token)


@contextmanager
def reporting(progress: Progress | None, total: Callable[[], int]) -> Iterator[None]:
    """Report the transfers within the block as one load. Views move nothing, and count last."""
    if progress is None:
        yield
        return
    meter = Meter(progress, size := total())
    meter.add()
    with metering(meter):
        yield
    meter.add(size)
