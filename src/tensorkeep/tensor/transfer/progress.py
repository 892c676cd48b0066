"""Counts the bytes that a transfer has moved, for the caller's `progress` callback."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from tensorkeep.tensor.checksum import AbandonedError

Progress = Callable[[int, int], object]


class Meter:
    """A thread-safe sum of bytes. The callback runs only in the thread that made the meter."""

    def __init__(self, progress: Progress | None, total: int, done: int = 0) -> None:
        self._progress = progress
        self._total = total
        self._done = done
        self._steps: deque[int] = deque()
        self._owner = threading.get_ident()
        self._cancelled = False

    def cancel(self) -> None:
        """Make every transfer that uses this meter stop, because one of them has failed."""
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
