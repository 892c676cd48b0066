"""Running a caller's functions: one at a time, in order, and safe from a reused buffer.

A function gives a tensor's rows from first to last, and `transfer` asks for boxes. A *session*
lasts while one tensor is read, and keeps each function's place between those boxes.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import numpy as np

from tensorkeep.errors import quoted, warn
from tensorkeep.format.dtypes import Array
from tensorkeep.storage.threads import ProcessLock
from tensorkeep.tensor.base import Reindex, Tensor, box_at
from tensorkeep.tensor.stored import InMemory

PATIENCE = 30.0  # seconds
_LOCK = ProcessLock()


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.sessions: list[Session] = []


_thread = _OfThisThread()


class Cursor:
    """One run of a function, as the blocks of rows that are still wanted."""

    def __init__(self, blocks: Iterator[Tensor]) -> None:
        self._blocks = blocks
        self._kept: list[tuple[int, Tensor]] = []  # each with its first row
        self._is_borrowed = False  # whether the last of them is still in the function's memory
        self._rows = 0

    @property
    def first_row(self) -> int:
        return self._kept[0][0] if self._kept else self._rows

    def own(self) -> None:
        if self._is_borrowed and self._kept:
            start, block = self._kept.pop()
            copy = np.empty(block.shape, block.dtype)
            block.read_into(copy)
            self._kept.append((start, InMemory(copy, "")))
        self._is_borrowed = False

    def _next(self) -> Tensor | None:
        # Any function may be about to overwrite what any other returned.
        self.own()
        for session in _thread.sessions:
            while session.borrowing:
                session.borrowing.pop().own()
        return next(self._blocks, None)

    def read_into(self, out: Array, how: Reindex) -> None:
        rows = how.ranges[0] if how.ranges else range(1)
        last = max(rows[0], rows[-1])
        # Transposed or flipped, each box needs rows that an earlier one has passed.
        keep_from = 0 if how.axes[:1] > (0,) or rows.step < 0 else last
        for start, block in self._kept:
            _copy(out, how, start, block)
        self._kept = [kept for kept in self._kept if _stop(*kept) > keep_from]
        while self._rows <= last and (block := self._next()) is not None:  # type: ignore[assignment]
            start, self._rows = self._rows, _stop(self._rows, block)
            _copy(out, how, start, block)
            if self._rows > keep_from:
                self._kept.append((start, block))
                self._is_borrowed = True
            del block  # before the next one is made
        _thread.sessions[-1].borrowing.add(self)

    def finish(self) -> None:
        """Run the function to its end, which is where a wrong number of rows shows."""
        self._kept = []
        while self._next() is not None:
            pass


def _stop(start: int, block: Tensor) -> int:
    return start + (block.shape[0] if block.shape else 1)


def _copy(out: Array, how: Reindex, start: int, block: Tensor) -> None:
    corner = (start, *[0] * (len(block.shape) - 1)) if block.shape else ()
    if landed := how.within(corner, block.shape):
        block.reindex(landed[1]).read_into(out[box_at(landed[0], landed[1].shape)])


class Session:
    def __init__(self) -> None:
        self.cursors: dict[Hashable, list[Cursor]] = {}  # by function
        self.borrowing: set[Cursor] = set()
        self.lock: threading.RLock | None = None

    def take_turn(self, name: str) -> None:
        if self.lock is None:
            lock = _LOCK()
            if not lock.acquire(timeout=PATIENCE):
                warn(
                    f"Tensor {quoted(name)} has waited {PATIENCE:g} s for the lock that runs Lazy "
                    "and map functions one at a time. If such a function waits for threads that "
                    "read other Lazy or mapped tensors, this never ends: give it concurrent=True.",
                    RuntimeWarning,
                )
                lock.acquire()
            self.lock = lock


@contextmanager
def session() -> Iterator[Session]:
    own = Session()
    _thread.sessions.append(own)
    try:
        yield own
        for cursors in own.cursors.values():
            for cursor in cursors:
                cursor.finish()
    finally:
        _thread.sessions.pop()
        if own.lock is not None:
            own.lock.release()


def current_session() -> Session:
    return _thread.sessions[-1]
