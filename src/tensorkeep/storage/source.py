"""`Source`: bytes that can be read at any offset, from any thread. Reads are whole, or raise."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from tensorkeep.errors import Error, FormatError
from tensorkeep.format.dtypes import Array
from tensorkeep.storage.threads import ProcessLock

# The most that streaming holds of one tensor at a time.
CHUNK_BYTES = 8 << 20
MODES = ("view", "writable", "copy")


class Source:
    label: str  # for messages
    size: int
    mode: str
    gap = 4096  # reading this many unwanted bytes costs less than another read
    parallel = False  # whether reads gain from threads
    editable = False  # whether a caller's edits to views show in later reads

    def read_into(self, offset: int, out: Array) -> None:
        """Fill `out`, a flat uint8 array."""
        raise NotImplementedError

    def scatter(self, offset: int, arrays: list[Array]) -> None:
        """Fill C-order arrays of any dtype, one after another, by one read."""
        outs = [array.reshape(-1).view(np.uint8) for array in arrays]
        if len(outs) == 1:
            self.read_into(offset, outs[0])
            return
        data = np.empty(sum(map(len, outs)), np.uint8)
        self.read_into(offset, data)
        for out in outs:
            out[:], data = data[: out.size], data[out.size :]

    def read(self, offset: int, size: int) -> bytes:
        out = np.empty(size, np.uint8)
        self.read_into(offset, out)
        return out.tobytes()

    def view(self, offset: int, size: int) -> Array | None:
        """The bytes without a copy, if this source and its mode allow that."""
        return None

    def release(self, offset: int, size: int) -> None:
        """Say that a view has been streamed, and need not stay resident."""

    def pristine(self) -> Source:
        """The same bytes without the caller's edits."""
        return self

    def is_current(self) -> bool:
        """Whether its name still leads to these bytes."""
        return True

    def fetch(self, offset: int, size: int) -> Array:
        """A view if there is one, else a copy."""
        data = self.view(offset, size)
        if data is None:
            data = np.empty(size, np.uint8)
            self.read_into(offset, data)
        return data

    def short_read(self, offset: int, wanted: int, got: int) -> FormatError:
        return FormatError(
            f"{self.label} is cut short: a read of {wanted:,} bytes at {offset:,} gave {got:,}. "
            "It was truncated while open, or the transfer broke off. Open it again."
        )

    def changed(self) -> Error:
        return Error(f"{self.label} has changed since it was opened. Open it again.")


class Buffer(Source):
    """Bytes in memory."""

    def __init__(self, data: Any, mode: str, label: str = "<bytes>") -> None:
        self.root: Array = np.frombuffer(memoryview(data).toreadonly(), np.uint8)
        self.label = label
        self.size = self.root.size
        self.mode = mode

    def read_into(self, offset: int, out: Array) -> None:
        out[:] = self.root[offset : offset + out.size]

    def read(self, offset: int, size: int) -> bytes:
        return self.root[offset : offset + size].tobytes()

    def view(self, offset: int, size: int) -> Array | None:
        # There is no copy-on-write for a caller's buffer, so "writable" copies.
        return self.root[offset : offset + size] if self.mode == "view" else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.root.tobytes(), self.mode, self.label)


class FileObject(Source):
    """A binary file object, from its first byte. Never by fileno(), which may be a gzip's."""

    def __init__(self, file: Any, mode: str) -> None:
        name = getattr(file, "name", None)
        self.label = name if isinstance(name, str) and name else f"<{type(file).__name__}>"
        if isinstance(file, io.TextIOBase):
            raise TypeError(f"{self.label} is open as text. Open it with mode 'rb'.")
        if not hasattr(file, "seek") or not getattr(file, "seekable", lambda: True)():
            raise ValueError(f"{self.label} cannot seek. Pass its bytes: tk.loads(file.read()).")
        self.mode = mode
        self._file = file
        self._lock = ProcessLock()
        self.size = file.seek(0, io.SEEK_END) or file.tell()

    def read_into(self, offset: int, out: Array) -> None:
        with self._lock():
            self._file.seek(offset)
            done = 0
            while done < out.size:
                data = self._file.read(min(CHUNK_BYTES, out.size - done))
                if not data:
                    raise self.short_read(offset, out.size, done)
                out[done : done + len(data)] = np.frombuffer(data, np.uint8)
                done += len(data)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"{self.label} is a file object, which cannot be pickled. Open it by path.")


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
            self._source.read_into(self._position, np.frombuffer(buffer, np.uint8, size))
        self._position += size
        return size
