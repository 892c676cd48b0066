"""`Sink`: where the writer's bytes go. Writes are whole, or raise."""

from __future__ import annotations

import errno
import io
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..header.dtypes import Array
from . import kernel
from .source import CHUNK_BYTES

Chunk = bytes | Array  # an array is flat uint8


# These are done with a buffer when `write` returns. Another stream may queue it, as asyncio's does.
_OF_IO = (io.BytesIO, io.FileIO, io.BufferedWriter, io.BufferedRandom)


class Sink:
    """Base class of what takes a file's bytes. By default they come in order, from one thread."""

    def reserve(self, size: int) -> None:
        """Say how many bytes will come."""

    def write(self, position: int, chunks: Sequence[Chunk]) -> None:
        """Write the chunks end to end. They are valid only until this returns."""
        raise NotImplementedError

    def memory(self, position: int, size: int) -> Array | None:
        """The very memory of that part of the file, to be filled in place of a `write`."""
        return None

    def is_positioned(self) -> bool:
        """Whether any thread may write at any position."""
        return False

    def can_rewind(self) -> bool:
        """Whether position 0 may be written again, after everything else."""
        return self.is_positioned()


class Descriptor(Sink):
    """A regular file. `probe` says whether its mount takes writes out of order."""

    def __init__(
        self, fd: int, probe: Callable[[], bool] = lambda: True, durable: bool = False
    ) -> None:
        self._fd = fd
        self._durable = durable
        self._probe = probe
        self._positioned: bool | None = None
        self._seeking = threading.Lock()

    def reserve(self, size: int) -> None:
        kernel.reserve(self._fd, size)

    def write(self, position: int, chunks: Sequence[Chunk]) -> None:
        start = position
        for chunk in chunks:
            data = memoryview(chunk)  # type: ignore[arg-type]
            while data:
                if hasattr(os, "pwrite"):
                    count = os.pwrite(self._fd, data, position)
                else:
                    with self._seeking:
                        os.lseek(self._fd, position, os.SEEK_SET)
                        count = os.write(self._fd, data)
                if not count:
                    raise OSError(errno.EIO, "The disk accepts no more bytes")
                data, position = data[count:], position + count
        if self._durable:
            kernel.start_sync(self._fd, start, position - start)

    def is_positioned(self) -> bool:
        if self._positioned is None:
            self._positioned = self._probe()
        return self._positioned


class FileSink(Sink):
    """A caller's binary file object, from its current position."""

    def __init__(self, file: Any) -> None:
        if isinstance(file, io.TextIOBase):
            raise TypeError("The destination is open as text. Open it with mode 'wb'.")
        self._file = file
        self._written = 0
        self._start: int | None = None

    def start_over(self) -> None:
        """Call this before each attempt at a file, so that a later one overwrites a failed one."""
        if not self._written:
            self._start = self._file.tell() if self.can_rewind() else None
        elif self._start is None:
            raise OSError(errno.ESPIPE, "A part of the file has gone to a stream that cannot seek")
        else:
            self._file.seek(self._start)
            self._written = 0

    def write(self, position: int, chunks: Sequence[Chunk]) -> None:
        size = sum(map(len, chunks))
        if position == self._written:
            self._written += size
            self._append(chunks)
            return
        end = self._file.tell()
        start = end - self._written + position
        self._file.seek(start)
        self._append(chunks)
        self._file.flush()
        if self._file.tell() != start + size:
            raise OSError(errno.ESPIPE, "The file only appends. Open it with mode 'wb' or 'ab'.")
        self._file.seek(end)

    def _append(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            data = memoryview(chunk)  # type: ignore[arg-type]
            while data:
                part = data if type(self._file) in _OF_IO else bytes(data[:CHUNK_BYTES])
                count = self._file.write(part)
                if count is None and not isinstance(self._file, io.RawIOBase):
                    count = len(part)  # many wrappers return nothing
                if not count:
                    raise BlockingIOError(
                        errno.EAGAIN, "The stream takes no bytes. Pass a blocking one."
                    )
                data = data[count:]

    def flush(self, durable: bool) -> None:
        """So that a full disk fails the save, and not some later write of the caller's."""
        file = self._file
        if hasattr(file, "flush"):
            file.flush()
        raw = getattr(file, "raw", file)
        if durable and isinstance(raw, io.FileIO) and raw.seekable():
            kernel.sync(raw.fileno())

    def can_rewind(self) -> bool:
        file = self._file
        try:
            if not file.seekable() or "a" in str(getattr(file, "mode", "")):
                return False
            # A gzip file claims to seek, but only goes forward. It refuses this.
            position = file.tell()
            file.seek(0, io.SEEK_END)
            file.seek(position)
        except (AttributeError, OSError, ValueError):
            return False
        return True


class MemorySink(Sink):
    """An array of bytes, filled in place."""

    def __init__(self, memory: Array) -> None:
        self._memory = memory

    def write(self, position: int, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            self._memory.data[position : position + len(chunk)] = chunk  # type: ignore[assignment]
            position += len(chunk)

    def memory(self, position: int, size: int) -> Array:
        return self._memory[position : position + size]

    def is_positioned(self) -> bool:
        return True


class BufferSink(FileSink):
    """A caller's buffer. Its first 8 bytes come last, so a file in it is always whole."""

    def __init__(self, memory: Array) -> None:
        self.buffer = memory
        self._rest = MemorySink(memory)
        self._length = b""

    def start_over(self) -> None:
        """Each attempt starts at the first byte."""

    def reserve(self, size: int) -> None:
        if size > self.buffer.size:
            raise ValueError(
                f"The file takes {size:,} bytes, and the buffer has {self.buffer.size:,}. To know "
                "that in advance, use tensorkeep.as_file(tensors).size."
            )

    def write(self, position: int, chunks: Sequence[Chunk]) -> None:
        if position == 0:
            [header] = chunks
            self._length, chunks = bytes(header[:8]), [bytes(8), header[8:]]
        self._rest.write(position, chunks)

    def memory(self, position: int, size: int) -> Array:
        return self._rest.memory(position, size)

    def is_positioned(self) -> bool:
        return True

    def can_rewind(self) -> bool:
        return True

    def flush(self, durable: bool) -> None:
        self._rest.write(0, [self._length])


class BytesSink(MemorySink):
    """One `bytes` object."""

    def __init__(self, size: int) -> None:
        # A BytesIO lends out the bytes that it alone holds, and later gives them up uncopied.
        self._file = io.BytesIO(bytes(size))
        self._memory = np.frombuffer(self._file.getbuffer(), np.uint8)
        kernel.prefer_huge_pages(self._memory)

    def result(self) -> bytes:
        del self._memory
        return self._file.getvalue()
