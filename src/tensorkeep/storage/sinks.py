"""`Sink`: where the writer's bytes go. Writes are whole, or raise."""

from __future__ import annotations

import errno
import io
import os
from typing import Any

import numpy as np

from tensorkeep.storage import kernel


class Sink:
    def reserve(self, size: int) -> None:
        """Say how many bytes will come."""

    def write(self, data: memoryview) -> None:
        raise NotImplementedError

    def can_rewind(self) -> bool:
        return False

    def rewrite_start(self, data: bytes) -> None:
        """Replace the first bytes. Only after the last `write`, and only if `can_rewind()`."""
        raise NotImplementedError


class Descriptor(Sink):
    """A new regular file."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def reserve(self, size: int) -> None:
        kernel.reserve(self._fd, size)

    def write(self, data: memoryview) -> None:
        while data:
            count = os.write(self._fd, data)
            if not count:
                raise OSError(errno.EIO, "The disk accepts no more bytes")
            data = data[count:]

    def can_rewind(self) -> bool:
        return True

    def rewrite_start(self, data: bytes) -> None:
        os.lseek(self._fd, 0, os.SEEK_SET)
        self.write(memoryview(data))


class FileSink(Sink):
    """A caller's binary file object, from its current position."""

    def __init__(self, file: Any) -> None:
        if isinstance(file, io.TextIOBase):
            raise TypeError("The destination is open as text. Open it with mode 'wb'.")
        self._file = file
        self._written = 0

    def write(self, data: memoryview) -> None:
        self._written += len(data)
        while data:
            count = self._file.write(data)
            if count is None and not isinstance(self._file, io.RawIOBase):
                return  # many wrappers return nothing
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
            os.fsync(raw.fileno())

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

    def rewrite_start(self, data: bytes) -> None:
        end = self._file.tell()
        start = end - self._written
        self._file.seek(start)
        self.write(memoryview(data))
        self._file.flush()
        if self._file.tell() != start + len(data):
            raise OSError(errno.ESPIPE, "The file only appends. Open it with mode 'wb' or 'ab'.")
        self._file.seek(end)


class BytesSink(Sink):
    """One `bytes` object, filled in place."""

    def reserve(self, size: int) -> None:
        # A BytesIO lends out the bytes that it alone holds, and later gives them up uncopied.
        self._file = io.BytesIO(bytes(size))
        self._buffer = np.frombuffer(self._file.getbuffer(), np.uint8)
        self._position = 0
        kernel.prefer_huge_pages(self._buffer)

    def write(self, data: memoryview) -> None:
        self._buffer[self._position : self._position + len(data)] = np.frombuffer(data, np.uint8)
        self._position += len(data)

    def can_rewind(self) -> bool:
        return True

    def rewrite_start(self, data: bytes) -> None:
        self._position = 0
        self.write(memoryview(data))

    def result(self) -> bytes:
        del self._buffer
        return self._file.getvalue()
