"""Runs a caller's functions: once for each tensor, in order, and safe from a reused buffer.

A function gives a tensor's rows from first to last, while `transfer` asks for boxes in any order.
Such a function may be random or have side effects, so it must not run again for each box.

- A `Cursor` is one run of a function. It keeps the rows that are still needed.
- A `Session` lasts while one tensor is read. It knows all that tensor's boxes in advance, and so
  tells each cursor which rows to keep.
- `SharedResults` lasts for one save or load. It holds a result that several tensors are made from,
  such as the parts of a split, until the last of them has it.

Unless they are `concurrent`, functions run one at a time in the process. That lock is held while a
function runs and its rows are copied, and never while a source or a destination is waited for.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import numpy as np

from ..concurrency import USER_CODE, ProcessLock
from ..errors import warn
from ..header.dtypes import Array
from ..messages import quoted
from .base import Reindex, Tensor, box_at, graph_of, inputs_first
from .derived import Derived, Steps
from .stored import InMemory

PATIENCE = 30.0  # seconds
_NO_ROW = sys.maxsize
_LOCK = ProcessLock()
# Under that lock: the cursors whose last block lies in the memory of a function that takes it.
_borrowing: WeakSet[Cursor] = WeakSet()

# Like `Steps`, and it returns the blocks of rows that a function gives.
Start = Generator[tuple[Tensor, Array | None], Any, Iterator[Tensor]]


class FunctionResult(Derived):
    """Base class of a region of what a function makes from its whole inputs."""

    region: Reindex
    waits_as: str | None = None  # its tensor's name, if the function must run by itself

    def identity(self) -> Hashable:
        """An ID of the whole result. Regions with equal IDs share one run of the function."""
        raise NotImplementedError

    def whole_rows(self) -> int:
        """The number of rows in the whole result."""
        raise NotImplementedError

    def start(self) -> Start:
        """Read the inputs, and return the result's blocks of rows as an iterator."""
        raise NotImplementedError

    def recipe(self) -> Any:
        return self.identity(), self.region

    def steps(self, out: Array) -> Steps:
        yield from _thread.sessions[-1].read(self, out)


def boxed_inputs(tensor: Tensor) -> tuple[Tensor, ...]:
    """The inputs that a slice of `tensor` narrows. A function's inputs are always read whole."""
    return () if isinstance(tensor, FunctionResult) else tensor.inputs


def _reads_in(tensor: Tensor) -> list[tuple[FunctionResult, int]]:
    """The function results that reading `tensor` reads directly, and how often it reads each."""
    counts = Counter({tensor: 1})
    for node in reversed(list(inputs_first([tensor], boxed_inputs))):
        for part in boxed_inputs(node):
            counts[part] = min(2, counts[part] + counts[node])
    return [(node, n) for node, n in counts.items() if isinstance(node, FunctionResult)]


def _rows_of(how: Reindex) -> tuple[int, int]:
    """The lowest and the highest row that a region takes. A scalar counts as one row."""
    rows = how.ranges[0] if how.ranges else range(1)
    return (min(rows[0], rows[-1]), max(rows[0], rows[-1])) if rows else (_NO_ROW, -1)


class Cursor:
    """One run of a function, and the blocks of its rows that are still needed."""

    def __init__(self, blocks: Iterator[Tensor], waits_as: str | None = None) -> None:
        self._blocks = blocks
        self.waits_as = waits_as
        self._kept: list[tuple[int, Tensor]] = []  # each with its first row
        self._rows = 0  # how many the function has given
        self._keep_from = 0
        self._is_borrowing = False

    @staticmethod
    def over(whole: Tensor) -> Cursor:
        cursor = Cursor(iter(()))
        cursor._kept, cursor._rows = [(0, whole)], _stop(0, whole)
        return cursor

    def turn(self) -> AbstractContextManager[object]:
        """Every other method must be called within this."""
        return nullcontext() if self.waits_as is None else _turn(self.waits_as)

    def own(self) -> None:
        """Copy the last block, which still lies in the function's memory, if it is needed."""
        was_borrowing, self._is_borrowing = self._is_borrowing, False
        if was_borrowing and self._kept and _stop(*self._kept[-1]) == self._rows:
            start, block = self._kept.pop()
            if start < self._keep_from:
                block = block.reindex(
                    Reindex.of(block.shape, {0: slice(self._keep_from - start, None)})
                )
            copy = np.empty(block.shape, block.dtype)
            block.read_into(copy)
            self._kept.append((max(start, self._keep_from), InMemory(copy, "")))

    def _next(self) -> tuple[int, Tensor] | None:
        # Any function may be about to overwrite what any other returned.
        while _thread.borrowing:
            with (other := _thread.borrowing.pop()).turn():
                other.own()
        while self.waits_as is not None and _borrowing:
            _borrowing.pop().own()
        with sharing(None):  # a save or load within the function is one of its own
            block = next(self._blocks, None)
        if block is None:
            return None
        start, self._rows = self._rows, _stop(self._rows, block)
        if self._rows > self._keep_from:
            self._kept.append((start, block))
            self._is_borrowing = True
            _thread.borrowing.add(self)
            if self.waits_as is not None:
                _borrowing.add(self)
        return start, block

    def take_whole(self, rows: int) -> Tensor | None:
        """A copy of the result, if the function gives it in one block."""
        if self._next() is None or not 0 < rows == self._rows:
            return None
        self._next()  # copies the block, and runs the function to its end
        return self._kept[0][1]

    def read_into(self, out: Array, how: Reindex, keep_from: int) -> None:
        """Fill `out` with a region. Rows before `keep_from` will not be asked for again."""
        first, last = _rows_of(how)
        assert first >= self._keep_from
        for start, block in self._kept:
            _copy(out, how, start, block)
        self._keep_from = keep_from
        self._kept = [kept for kept in self._kept if _stop(*kept) > keep_from]
        while self._rows <= last and (found := self._next()):
            _copy(out, how, *found)
            del found  # before the next block is made
        if keep_from == _NO_ROW:
            self.finish()

    def finish(self) -> None:
        """Run the function to its end, which is where a wrong number of rows shows."""
        self._kept, self._keep_from = [], _NO_ROW
        while self._next():
            pass


@contextmanager
def _turn(name: str) -> Iterator[None]:
    lock = _LOCK()
    if not lock.acquire(timeout=PATIENCE):
        warn(
            f"Tensor {quoted(name)} has waited {PATIENCE:g} s for the lock that runs Lazy and map "
            "functions one at a time. If such a function waits for threads that read other Lazy "
            "or mapped tensors, this never ends: give it concurrent=True."
        )
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _stop(start: int, block: Tensor) -> int:
    return start + (block.shape[0] if block.shape else 1)


def _copy(out: Array, how: Reindex, start: int, block: Tensor) -> None:
    corner = (start, *[0] * (len(block.shape) - 1)) if block.shape else ()
    if landed := how.within(corner, block.shape):
        block.reindex(landed[1]).read_into(out[box_at(landed[0], landed[1].shape)])


class _SharedResult:
    def __init__(self, uses: int) -> None:
        self.uses = uses
        self.whole: Tensor | None = None
        self.lock = threading.RLock()


class SharedResults:
    """The function results that more than one of `tensors`, or of their functions, will read."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        readers = [tensor for tensor in tensors if tensor.needs & USER_CODE]
        nodes = [node for node in graph_of(*readers) if isinstance(node, FunctionResult)]
        for node in {node.identity(): node for node in nodes}.values():
            readers += node.inputs
        uses = Counter(
            identity
            for tensor in readers
            for identity in {node.identity() for node, _ in _reads_in(tensor)}
        )
        self.by_identity = {key: _SharedResult(n) for key, n in uses.items() if n > 1}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # another process has other objects, and counts for itself


_shared: ContextVar[SharedResults | None] = ContextVar("tensorkeep results", default=None)


def is_sharing() -> bool:
    return _shared.get() is not None


class sharing:
    """Make the transfers within the block one save or load. With None, each is one of its own."""

    def __init__(self, results: SharedResults | None) -> None:
        self._results = results

    def __enter__(self) -> None:
        self._token = _shared.set(self._results)

    def __exit__(self, *exception: object) -> None:
        _shared.reset(self._token)


class Session:
    """The reading of one tensor by one thread, as `boxes` in that order."""

    def __init__(self, boxes: Sequence[Tensor]) -> None:
        self.cursors: dict[Hashable, Cursor] = {}
        # For each box, from the last: the first row of each result that is needed after a read.
        self._keep_from: list[dict[Hashable, int]] = []
        later: dict[Hashable, int] = {}
        for box in reversed(boxes):
            firsts: dict[Hashable, list[int]] = {}
            for node, count in _reads_in(box):
                firsts.setdefault(node.identity(), []).extend([_rows_of(node.region)[0]] * count)
            keep = {key: later.get(key, _NO_ROW) for key in firsts}
            later |= {key: min(keep[key], *rows) for key, rows in firsts.items()}
            self._keep_from.append(keep | {k: later[k] for k, rows in firsts.items() if rows[1:]})

    def next_box(self) -> None:
        self._keep_from.pop()

    def read(self, node: FunctionResult, out: Array) -> Steps:
        identity = node.identity()
        if identity not in self.cursors:
            self.cursors[identity] = yield from self._cursor(node, identity)
        with (cursor := self.cursors[identity]).turn():
            cursor.read_into(out, node.region, self._keep_from[-1][identity])

    def _cursor(
        self, node: FunctionResult, identity: Hashable
    ) -> Generator[tuple[Tensor, Array | None], Any, Cursor]:
        results = _shared.get()
        shared = results.by_identity.get(identity) if results else None
        if shared is None:
            return Cursor((yield from node.start()), node.waits_as)
        with shared.lock:
            if shared.whole is None:
                cursor = Cursor((yield from node.start()), node.waits_as)
                with cursor.turn():
                    shared.whole = cursor.take_whole(node.whole_rows())
            else:
                cursor = Cursor.over(shared.whole)
            shared.uses -= 1
            if shared.uses < 1:
                shared.whole = None
        return cursor

    @contextmanager
    def resumed(self, is_last: bool = True) -> Iterator[None]:
        """Read some of the boxes in this thread. Another thread may go on with the next."""
        _thread.sessions.append(self)
        try:
            yield
            for cursor in self.cursors.values():
                with cursor.turn():
                    if is_last:
                        cursor.finish()
                    elif cursor.waits_as is None:  # no other function will know of its block
                        cursor.own()
        finally:
            _thread.sessions.pop()
            _thread.borrowing.difference_update(self.cursors.values())


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.sessions: list[Session] = []  # the innermost last
        self.borrowing: set[Cursor] = set()  # those whose last block lies in a function's memory


_thread = _OfThisThread()


def session(boxes: Sequence[Tensor]) -> AbstractContextManager[None]:
    return Session(boxes).resumed()


def current_session() -> Session:
    return _thread.sessions[-1]
