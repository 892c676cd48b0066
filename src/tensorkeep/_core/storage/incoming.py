"""`Incoming`: a stream that cannot seek, such as a pipe or the body of a request, as a `Source`.

Its bytes can be read once, in order. A range that is needed more than once is *held*. Nothing is
ever read ahead, so the stream stays at the end of what has been asked for.
"""

from __future__ import annotations

import errno
import io
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np

from ..concurrency import IN_ORDER
from ..errors import FormatError
from ..header.dtypes import Array
from . import kernel
from .local_sources import label_of
from .source import CHUNK_BYTES, Mode, Source, short_read

# These surely have a `readinto` that works, and that makes no copy.
_OF_IO = (io.BufferedReader, io.BufferedRWPair, io.FileIO, io.BytesIO)
_GROWTH = 4  # the most that is allocated at once, in times the bytes that have come


class Incoming(Source):
    """`size` is set by whoever reads the header. `on_end` may raise a better error than ours."""

    needs = IN_ORDER

    def __init__(self, file: Any, mode: Mode = "view") -> None:
        self.label = label_of(file)
        self.mode = mode
        self.position = 0
        self.on_end: Callable[[int], object] = lambda position: None
        self._file = file
        self._starts: list[int] = []
        self._held: list[Array] = []

    def _fill(self, out: Array) -> int:
        """Read until `out` is full or the stream ends, and return the count."""
        done = 0
        while done < out.size:
            part = out[done : done + CHUNK_BYTES].data
            if type(self._file) in _OF_IO:
                count = self._file.readinto(part)
            elif (data := self._file.read(len(part))) is None:
                count = None
            elif (count := len(data)) <= len(part):
                part[:count] = data
            else:
                raise FormatError(f"{self.label} gave {count:,} bytes for a read of {len(part):,}.")
            if count is None:
                raise BlockingIOError(errno.EAGAIN, "No bytes are ready. Pass a blocking stream.")
            if not count:
                break
            done += count
            self.position += count
        return done

    def take(self, size: int) -> Array:
        """The next bytes, or fewer at the end. The array grows as they come, as `size` may lie."""
        data, done = np.empty(min(size, self._most_allocated()), np.uint8), 0
        while (done := done + self._fill(data[done:])) == data.size < size:
            data.resize(min(size, self._most_allocated()), refcheck=False)
            kernel.prefer_huge_pages(data)
        return data[:done]

    def _most_allocated(self) -> int:
        return CHUNK_BYTES + _GROWTH * self.position

    def _ended(self, offset: int, size: int) -> FormatError:
        self.on_end(self.position)
        return short_read(self, offset, size, max(0, self.position - offset))

    def skip_to(self, offset: int, sink: Callable[[Any], object] = lambda data: None) -> None:
        """Pass over the bytes before `offset`, and give them to `sink`."""
        assert offset >= self.position
        buffer = np.empty(min(CHUNK_BYTES, offset - self.position), np.uint8)
        while self.position < offset:
            part = buffer[: offset - self.position]
            if self._fill(part) < part.size:
                raise self._ended(offset, 0)
            sink(part.data)

    def hold(self, offset: int, size: int) -> None:
        self.skip_to(offset)
        data = self.take(size)
        if data.size < size:
            raise self._ended(offset, size)
        data.setflags(write=self.mode != "view")
        self._starts.append(offset)
        self._held.append(data)

    def let_go(self) -> None:
        self._starts, self._held = [], []

    def view(self, offset: int, size: int) -> Array | None:
        at = bisect_right(self._starts, offset) - 1
        if at < 0 or offset + size > self._starts[at] + self._held[at].size:
            return None
        return self._held[at][offset - self._starts[at] :][:size]

    def _read(self, offset: int, out: Array) -> None:
        if not out.size:
            return
        if (held := self.view(offset, out.size)) is not None:
            out[:] = held
            return
        if offset < self.position:
            raise self._ended(offset, out.size)
        self.skip_to(offset)
        if self._fill(out) < out.size:
            raise self._ended(offset, out.size)
