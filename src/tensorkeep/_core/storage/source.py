"""`Source`: bytes that can be read at any offset, with no position that readers share.

Ranges can be *prefetched*: fetched ahead of need, in few requests, and then served from memory to
whatever asks for them. That way no reader needs to know how requests are joined.
"""

from __future__ import annotations

import io
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import numpy as np

from .. import crew
from ..concurrency import (
    CALLERS_MEMORY,
    DISTANT,
    IN_ORDER,
    request_threads,
    thread_count,
)
from ..errors import Error, FormatError
from ..header.dtypes import Array

# The most that a thread reads, converts or writes in one go.
CHUNK_BYTES = 4 << 20
Mode = Literal["view", "writable", "copy"]
Range = tuple["Source", int, int]  # its offset and size
# For each source, the sorted offsets of the ranges that were read ahead, and their bytes.
Prefetched = dict["Source", tuple[list[int], list[Array]]]

# Both are emptied after use, since a store's idle connections keep a copy of the context.
_caches: ContextVar[Sequence[Prefetched]] = ContextVar("tensorkeep prefetched", default=())
_unconfirmed: ContextVar[set[Source] | None] = ContextVar("tensorkeep versions", default=None)


class Source:
    """Base class of byte sources: a memory-mapped file, a descriptor, a zip member, a URL.

    A subclass must define the first group of members. The others have defaults that are correct.
    """

    # Required.

    label: str  # its name in messages, without secrets
    size: int
    mode: Mode  # what `open` was asked for

    def _read(self, offset: int, out: Array) -> None:
        """Fill all of `out`, a flat uint8 array, or raise."""
        raise NotImplementedError

    # Reading. Everything outside a subclass calls these, which look at prefetched ranges first.

    def read_into(self, offset: int, buffers: Sequence[Array]) -> None:
        """Fill C-order arrays, one after another, or raise."""
        if _caches.get():
            data = self.prefetched(offset, sum([buffer.nbytes for buffer in buffers]))
            if data is not None:
                _deal(data, buffers)
                return
        self._scatter(offset, buffers)

    def read(self, offset: int, size: int) -> bytes:
        out = np.empty(size, np.uint8)
        self.read_into(offset, [out])
        return out.tobytes()

    def fetch(self, offset: int, size: int) -> Array:
        """The bytes, to be read and not kept: a view if there is one, and otherwise a copy."""
        data = self.borrow(offset, size)
        if data is None and (data := self.prefetched(offset, size)) is None:
            data = np.empty(size, np.uint8)
            self.read_into(offset, [data])
        return data

    def prefetched(self, offset: int, size: int) -> Array | None:
        """The bytes, if an enclosing `reading_from` block holds them."""
        for cache in _caches.get():
            if self in cache:
                starts, arrays = cache[self]
                at = bisect_right(starts, offset) - 1
                if at >= 0 and offset + size <= starts[at] + arrays[at].size:
                    return arrays[at][offset - starts[at] :][:size]
        return None

    def read_rows(self, offsets: Array, out: Array) -> None:
        """Fill each row of `out`, a C-order uint8 matrix, from its own offset."""
        for offset, row in zip(offsets.tolist(), out, strict=True):
            self.read_into(offset, [row])

    # Zero-copy.

    def _scatter(self, offset: int, buffers: Sequence[Array]) -> None:
        """Fill several arrays from one range. Override it if that can be done without a copy."""
        if len(buffers) == 1:
            self._read(offset, as_bytes(buffers[0]))
        else:
            _deal(self.fetch(offset, sum([buffer.nbytes for buffer in buffers])), buffers)

    def view(self, offset: int, size: int) -> Array | None:
        """The bytes without a copy, for a caller to keep, if the source and its mode allow that."""
        return None

    def borrow(self, offset: int, size: int) -> Array | None:
        """The bytes without a copy, to be read at once and then released."""
        return self.view(offset, size)

    def release(self, offset: int, size: int) -> None:
        """Drop the memory-mapped pages behind `borrow`."""

    # Hints for scheduling reads.

    needs = 0  # whether reads are thread-safe, and how many to run at once: see `concurrency`
    gap = 4096  # reading this many unwanted bytes costs less than another read

    def requests(self, offset: int, size: int) -> list[Range]:
        """The ranges that a read will ask of an object store, as far as that is known."""
        return [(self, offset, size)] if self.needs & DISTANT else []

    # Integrity.

    def locate(self) -> None:
        """Raise unless the bytes are where their container, such as a zip archive, says."""

    def pristine(self) -> Source:
        """The same bytes without a caller's edits to copy-on-write views. By default, itself."""
        return self

    def identity(self) -> Hashable:
        """Equal for two sources that read one file, however each was named."""
        return id(self)

    def is_current(self) -> bool:
        """Whether its path or URL still leads to these bytes."""
        return True


def short_read(source: Source, offset: int, wanted: int, got: int) -> FormatError:
    return FormatError(
        f"{source.label} is cut short: a read of {wanted:,} bytes at {offset:,} gave {got:,}. "
        "It was truncated while open, or the transfer broke off. Open it again."
    )


def changed(source: Source) -> Error:
    return Error(f"{source.label} has changed since it was opened. Open it again.")


def as_bytes(array: Array) -> Array:
    """A C-order array's memory."""
    return array.reshape(-1).view(np.uint8)


def _deal(data: Array, buffers: Sequence[Array]) -> None:
    done = 0
    for buffer in buffers:
        as_bytes(buffer)[:] = data[done : done + buffer.nbytes]
        done += buffer.nbytes


def joined(ranges: Iterable[Range]) -> list[Range]:
    """The fewest reads that cover `ranges`, skipping only the gaps that are worth skipping."""
    groups: dict[Source, list[tuple[int, int]]] = {}
    for source, offset, size in ranges:
        if size:
            groups.setdefault(source, []).append((offset, offset + size))
    reads = []
    for source, spans in groups.items():
        spans.sort()
        start, stop = spans[0]
        for low, high in spans:
            if low > stop + source.gap:
                reads.append((source, start, stop - start))
                start = low
            stop = max(stop, high)
        reads.append((source, start, stop - start))
    return reads


def prefetch(ranges: Iterable[Range]) -> Prefetched:
    """Fetch ranges for `reading_from`, in parallel where their source allows."""
    reads = joined(ranges)
    cache: Prefetched = {}
    needs = 0
    for source, _, _ in reads:
        needs |= source.needs
    count = 1 if needs & IN_ORDER else thread_count(needs)
    fetched = crew.gather(lambda read: read[0].fetch(*read[1:]), reads, count)
    for (source, offset, _), data in zip(reads, fetched, strict=True):
        starts, arrays = cache.setdefault(source, ([], []))
        starts.append(offset)
        arrays.append(data)
    return cache


@contextmanager
def reading_from(cache: Prefetched, releases: bool = True) -> Iterator[None]:
    """Within the block, and on the threads that it starts, reads are served from `cache`."""
    caches = [*_caches.get(), cache]
    token = _caches.set(caches)
    try:
        yield
    finally:
        _caches.reset(token)
        caches.clear()
        if releases:
            for source, (starts, arrays) in cache.items():
                for start, array in zip(starts, arrays, strict=True):
                    source.release(start, array.size)


@contextmanager
def one_version() -> Iterator[None]:
    """Check once, at the end, that no file was replaced, where a store's answers hide it."""
    if _unconfirmed.get() is not None:
        yield
        return
    sources: set[Source] = set()
    token = _unconfirmed.set(sources)
    try:
        yield
    except Error:
        _confirm(list(sources))  # a file that changed midway looks damaged
        raise
    else:
        _confirm(list(sources))
    finally:
        _unconfirmed.reset(token)
        sources.clear()


def confirm_later(source: Source) -> None:
    waiting = _unconfirmed.get()
    if waiting is None:
        _confirm([source])
    else:
        waiting.add(source)


def _confirm(sources: list[Source]) -> None:
    count = request_threads(*[source.needs for source in sources])
    current = crew.gather(lambda source: source.is_current(), sources, count)
    if not all(current):
        raise changed(sources[current.index(False)])


class Buffer(Source):
    """Bytes in memory."""

    needs = CALLERS_MEMORY

    def __init__(self, data: Any, mode: Mode, label: str = "<bytes>") -> None:
        self.root: Array = np.frombuffer(memoryview(data).toreadonly(), np.uint8)
        self.label = label
        self.size = self.root.size
        self.mode = mode

    def _read(self, offset: int, out: Array) -> None:
        out[:] = self.root[offset : offset + out.size]

    def borrow(self, offset: int, size: int) -> Array:
        return self.root[offset : offset + size]

    def read(self, offset: int, size: int) -> bytes:
        return self.root[offset : offset + size].tobytes()

    def view(self, offset: int, size: int) -> Array | None:
        # There is no copy-on-write for a caller's buffer, so "writable" copies.
        return self.root[offset : offset + size] if self.mode == "view" else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.root.tobytes(), self.mode, self.label)


class Window(Source):
    """A range of another source, as if it were a file of its own."""

    def __init__(self, whole: Source, start: int, size: int, label: str | None = None) -> None:
        self.whole = whole
        self._start = start
        self.size = size
        self.label = label or whole.label
        self.mode = whole.mode
        self.needs = whole.needs
        self.gap = whole.gap

    @property
    def start(self) -> int:
        return self._start

    def _scatter(self, offset: int, buffers: Sequence[Array]) -> None:
        self.whole.read_into(self.start + offset, buffers)

    def view(self, offset: int, size: int) -> Array | None:
        return None if self.whole.view(0, 0) is None else self.whole.view(self.start + offset, size)

    def borrow(self, offset: int, size: int) -> Array | None:
        # Asked first, since finding a zip member's start costs a read.
        return (
            None
            if self.whole.borrow(0, 0) is None
            else self.whole.borrow(self.start + offset, size)
        )

    def release(self, offset: int, size: int) -> None:
        self.whole.release(self.start + offset, size)

    def requests(self, offset: int, size: int) -> list[Range]:
        return self.whole.requests(self.start + offset, size)

    def identity(self) -> Hashable:
        return self.whole.identity()

    def pristine(self) -> Source:
        clean = self.whole.pristine()
        return self if clean is self.whole else Window(clean, self.start, self.size, self.label)


class Stream(io.RawIOBase):
    """A source as a file, for parsers that want one."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._source.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._source.size - self._position))
        if size:
            self._source.read_into(self._position, [np.frombuffer(buffer, np.uint8, size)])
        self._position += size
        return size
