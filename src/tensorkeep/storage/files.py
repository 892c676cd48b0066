"""Local files as sources: mapped, or read plainly."""

from __future__ import annotations

import errno
import io
import os
import stat
from typing import Any

import numpy as np

from tensorkeep.errors import printable
from tensorkeep.format.compact import NBYTES
from tensorkeep.format.dtypes import Array
from tensorkeep.storage import kernel
from tensorkeep.storage.source import CHUNK_BYTES, Source
from tensorkeep.storage.threads import ProcessLock

BINARY = getattr(os, "O_BINARY", 0)
# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_READ = os.O_RDONLY | BINARY | getattr(os, "O_NONBLOCK", 0)
_HEAD_BYTES = 4096
_SEEKING = ProcessLock()  # for systems with no positioned read


def absolute(path: str) -> str:
    # Not abspath, which misreads ".." after a symlink.
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def open_file(path: str, mode: str, hold: bool = True) -> LocalFile:
    """Map `path` if the mode and the mount allow. Else keep it open, if `hold`, for plain reads."""
    fd = os.open(path, _READ)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            raise OSError(
                errno.ESPIPE, "A pipe or device cannot seek; save it to a file first", path
            )
        source: LocalFile | None = None
        if mode != "copy" and status.st_size:
            root = kernel.map_file(fd, status.st_size, False)
            if root is not None:
                source = MappedFile(path, status, "view", root)
                if mode == "writable":
                    edited = kernel.map_file(fd, status.st_size, True)
                    source = None if edited is None else WritableFile(path, status, edited, source)
        # Cheaper than a page fault, and it often holds the whole header.
        head = os.read(fd, _HEAD_BYTES)
        if source is None:
            source = PlainFile(path, status, mode, None)
            if hold:
                source.fd, fd = fd, -1
        source.head = head
        return source
    finally:
        if fd >= 0:
            os.close(fd)


def _reopen(path: str, mode: str, stamp: tuple[int, int], hold: bool) -> LocalFile:
    source = open_file(path, mode, hold)
    if _stamp(source.status) != stamp:
        raise source.changed()
    return source


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class LocalFile(Source):
    fd: int | None = None
    head = b""

    def __init__(self, path: str, status: os.stat_result, mode: str) -> None:
        self.label = printable(path)
        self.path = absolute(path)
        self.status = status
        self.size = status.st_size
        self.mode = mode

    def read(self, offset: int, size: int) -> bytes:
        if offset + size <= len(self.head):
            return self.head[offset : offset + size]
        return super().read(offset, size)

    def is_same(self, status: os.stat_result) -> bool:
        return os.path.samestat(status, self.status) and _stamp(status) == _stamp(self.status)

    def is_current(self) -> bool:
        try:
            return self.is_same(os.stat(self.path))
        except FileNotFoundError:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.mode, _stamp(self.status), self.fd is not None)


class MappedFile(LocalFile):
    gap = CHUNK_BYTES

    def __init__(self, path: str, status: os.stat_result, mode: str, root: Array) -> None:
        super().__init__(path, status, mode)
        self.root = root

    def read_into(self, offset: int, out: Array) -> None:
        out[:] = self.root[offset : offset + out.size]
        self.release(offset, out.size)

    def read(self, offset: int, size: int) -> bytes:
        if offset + size <= len(self.head):
            return self.head[offset : offset + size]
        data = self.root[offset : offset + size].tobytes()
        self.release(offset, size)
        return data

    def view(self, offset: int, size: int) -> Array:
        return self.root[offset : offset + size]

    def release(self, offset: int, size: int) -> None:
        kernel.drop_pages(self.root, offset, offset + size)


class WritableFile(MappedFile):
    """A copy-on-write map."""

    editable = True

    def __init__(self, path: str, status: os.stat_result, root: Array, clean: MappedFile) -> None:
        super().__init__(path, status, "writable", root)
        self._clean = clean
        self._lent: set[int] = set()  # the chunks in which a caller may have made edits

    def view(self, offset: int, size: int) -> Array:
        self._lent.update(range(offset // CHUNK_BYTES, (offset + size) // CHUNK_BYTES + 1))
        return super().view(offset, size)

    def release(self, offset: int, size: int) -> None:
        """Keep the pages: dropping them would discard the edits."""

    def pristine(self) -> Source:
        return self._clean

    def __reduce__(self) -> tuple[Any, ...]:
        for chunk in sorted(self._lent):
            part = slice(chunk * CHUNK_BYTES, (chunk + 1) * CHUNK_BYTES)
            if not np.array_equal(self.root[part], self._clean.root[part]):
                raise ValueError(
                    f"Arrays from {self.label} have been edited, and another process would "
                    "read the "
                    "file without the edits. Save the checkpoint and open the new file first."
                )
            self._clean.release(part.start, CHUNK_BYTES)
        return super().__reduce__()


class PlainFile(LocalFile):
    """Positioned reads. It owns `fd`; with None, it opens the path for each read."""

    parallel = True

    def __init__(self, path: str, status: os.stat_result, mode: str, fd: int | None) -> None:
        self.fd = fd
        self._close = os.close  # the module's globals may go first at exit
        super().__init__(path, status, mode)

    def __del__(self) -> None:
        if self.fd is not None:
            self._close(self.fd)

    def read_into(self, offset: int, out: Array) -> None:
        if self.fd is not None:
            self._read(self.fd, offset, out)
            return
        fd = os.open(self.path, _READ)
        try:
            if not self.is_same(os.fstat(fd)):
                raise self.changed()
            self._read(fd, offset, out)
        finally:
            os.close(fd)

    def scatter(self, offset: int, arrays: list[Array]) -> None:
        if self.fd is not None and hasattr(os, "preadv"):
            buffers: list[Any] = arrays
            if os.preadv(self.fd, buffers, offset) == sum(map(NBYTES, arrays)):
                return
        super().scatter(offset, arrays)  # which goes on after a short read, or says why not

    def _read(self, fd: int, offset: int, out: Array) -> None:
        done = 0
        while done < out.size:
            rest = out[done : done + (1 << 30)].data  # macOS refuses 2 GiB at once
            if hasattr(os, "preadv"):
                count = os.preadv(fd, [rest], offset + done)
            else:
                with _SEEKING(), io.FileIO(fd, closefd=False) as file:
                    file.seek(offset + done)
                    count = file.readinto(rest) or 0
            if not count:
                raise self.short_read(offset, out.size, done)
            done += count
