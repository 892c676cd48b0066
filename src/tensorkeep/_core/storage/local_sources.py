"""Local files as sources: mapped, read plainly, or through a caller's file object."""

from __future__ import annotations

import errno
import io
import os
import stat
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from ..concurrency import CALLERS_MEMORY, DISK, IN_ORDER, ProcessLock
from ..errors import Error, FormatError
from ..header.compact import NBYTES
from ..header.dtypes import Array
from ..messages import printable, redacted
from . import kernel
from .source import CHUNK_BYTES, Mode, Source, as_bytes, changed, short_read

BINARY = getattr(os, "O_BINARY", 0)
# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_READ = os.O_RDONLY | BINARY | getattr(os, "O_NONBLOCK", 0)
_HEAD_BYTES = 4096
# Up to this size, reading a whole file costs less than mapping it.
SMALL_BYTES = 256 << 10
# Whether a file that is open or mapped cannot be replaced or removed.
HANDLES_BLOCK = os.name == "nt"
# Not the ctime, which a rename or a new link changes too.
_stamp = attrgetter("st_size", "st_mtime_ns")
MOST_BUFFERS = 1024  # that one preadv or pwritev takes
# For each file object that is being read, by its ID: a lock from a seek to the end of its read.
_SEEKING: weakref.WeakValueDictionary[int, ProcessLock] = weakref.WeakValueDictionary()


def absolute(path: str) -> str:
    if path.startswith("/") and os.sep == "/":
        return path
    # Not abspath on POSIX, where it misreads ".." after a symlink. Windows itself reads it so.
    return os.path.join(os.getcwd(), path) if os.sep == "/" else os.path.abspath(path)


def open_file(path: str, mode: Mode, keep_open: bool = True, shown: str = "") -> LocalFile:
    """Map `path` if the mode and the mount allow. Else read it plainly.

    Without `keep_open`, each plain read opens it again. Messages call it `shown`.
    """
    shown = shown or path
    try:
        fd = os.open(path, _READ)
    except OSError as error:
        error.filename = shown
        raise
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), shown)
            raise OSError(
                errno.ESPIPE, "A pipe or device cannot seek; give load the open file", shown
            )
        source: LocalFile | None = None
        is_small = mode != "copy" and status.st_size <= SMALL_BYTES
        # Cheaper than a page fault, and it often holds the whole header.
        head = os.read(fd, status.st_size if is_small else _HEAD_BYTES)
        if is_small and len(head) == status.st_size:
            source = SmallFile(path, shown, status, "view", np.frombuffer(head, np.uint8))
            if mode == "writable":
                source = WritableFile(source.root.copy(), source)
        elif HANDLES_BLOCK:
            source = UnheldFile(path, shown, status, mode, None)
        elif mode != "copy":
            source = _mapped(fd, path, shown, status, mode)
        if source is None:
            source = PlainFile(path, shown, status, mode, fd if keep_open else None)
            fd = -1 if keep_open else fd
        source.head = head
        return source
    finally:
        if fd >= 0:
            os.close(fd)


def _mapped(fd: int, path: str, shown: str, status: os.stat_result, mode: Mode) -> LocalFile | None:
    """Two maps: one for our reads, whose pages are dropped after use, and one for a caller's."""
    root = kernel.map_file(fd, status.st_size, False)
    lent = None if root is None else kernel.map_file(fd, status.st_size, mode == "writable")
    if root is None or lent is None:
        return None
    clean = MappedFile(path, shown, status, "view", root)
    if mode == "writable":
        return WritableFile(lent, clean)
    clean.lent = lent
    return clean


def _reopen(path: str, mode: Mode, stamp: tuple[int, int], keep_open: bool) -> LocalFile:
    source = open_file(path, mode, keep_open)
    if source.stamp != stamp:
        raise changed(source)
    return source


def _check_unchanged(source: Source, fd: int, stamp: tuple[int, int]) -> None:
    """For after a read: a write sets the time before it changes a byte."""
    now = _stamp(os.fstat(fd))
    if now[0] < stamp[0]:
        raise FormatError(
            f"{source.label} has changed since it was opened: it was cut short, from {stamp[0]:,} "
            f"bytes to {now[0]:,}. Open it again."
        )
    if now != stamp:
        raise changed(source)


def _read_at(source: LocalFile | FileObject, fd: int, offset: int, out: Array) -> None:
    done = 0
    while done < out.size:
        rest = out[done : done + (1 << 30)].data  # macOS refuses 2 GiB at once
        if hasattr(os, "preadv"):
            count = os.preadv(fd, [rest], offset + done)
        else:
            with source.turn(), io.FileIO(fd, closefd=False) as file:
                file.seek(offset + done)
                count = file.readinto(rest) or 0
        if not count:
            raise short_read(source, offset, out.size, done)
        done += count


class LocalFile(Source):
    fd: int | None = None
    head = b""

    def __init__(
        self, path: str, shown: str, status: os.stat_result, mode: Mode, fd: int | None = None
    ) -> None:
        self.label = printable(shown)
        self.path = absolute(path)
        self.status = status
        self.stamp = _stamp(status)
        self.size = status.st_size
        self.mode = mode
        self.fd = fd

    def read(self, offset: int, size: int) -> bytes:
        if offset + size <= len(self.head):
            return self.head[offset : offset + size]
        return super().read(offset, size)

    def turn(self) -> AbstractContextManager[object]:
        """Held from a seek to the end of its read. A descriptor for one read needs none."""
        return (
            nullcontext() if self.fd is None else vars(self).setdefault("_seeking", ProcessLock())()
        )

    def is_same(self, status: os.stat_result) -> bool:
        return os.path.samestat(status, self.status) and _stamp(status) == self.stamp

    def identity(self) -> Hashable:
        return self.status.st_dev, self.status.st_ino

    def is_current(self) -> bool:
        try:
            return self.is_same(os.stat(self.path))
        except FileNotFoundError:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.mode, self.stamp, self.fd is not None)


class MappedFile(LocalFile):
    gap = CHUNK_BYTES

    def __init__(
        self, path: str, shown: str, status: os.stat_result, mode: Mode, root: Array
    ) -> None:
        LocalFile.__init__(self, path, shown, status, mode)
        self.root = self.lent = root

    def _scatter(self, offset: int, buffers: Sequence[Array]) -> None:
        super()._scatter(offset, buffers)
        self.release(offset, sum(map(NBYTES, buffers)))

    def _read(self, offset: int, out: Array) -> None:
        out[:] = self.root[offset : offset + out.size]

    def view(self, offset: int, size: int) -> Array:
        return self.lent[offset : offset + size]

    def borrow(self, offset: int, size: int) -> Array:
        return self.root[offset : offset + size]

    def release(self, offset: int, size: int) -> None:
        if self.prefetched(offset, size) is None:
            kernel.drop_pages(self.root, offset, offset + size)


class SmallFile(MappedFile):
    """A whole file that has been read, which stands in for a map of it."""

    def release(self, offset: int, size: int) -> None:
        """There are no pages to drop."""


class WritableFile(MappedFile):
    """A copy-on-write map."""

    needs = CALLERS_MEMORY

    def __init__(self, root: Array, clean: LocalFile) -> None:
        super().__init__(clean.path, clean.label, clean.status, "writable", root)
        self._clean = clean
        self._lent: set[int] = set()  # the chunks in which a caller may have made edits

    def view(self, offset: int, size: int) -> Array:
        self._lent.update(range(offset // CHUNK_BYTES, (offset + size) // CHUNK_BYTES + 1))
        return self.root[offset : offset + size]

    borrow = view

    def release(self, offset: int, size: int) -> None:
        """Keep the pages: dropping them would discard the edits."""

    def pristine(self) -> Source:
        return self._clean

    def __reduce__(self) -> tuple[Any, ...]:
        for chunk in sorted(self._lent):
            start = chunk * CHUNK_BYTES
            ours = self.root[start : start + CHUNK_BYTES]
            if not np.array_equal(ours, self._clean.fetch(start, ours.size)):
                raise ValueError(
                    f"Arrays from {self.label} have been edited, and another process would read "
                    "the file without the edits. Save the checkpoint and open the new file first."
                )
            self._clean.release(start, CHUNK_BYTES)
        return super().__reduce__()


class PlainFile(LocalFile):
    """Positioned reads. It owns `fd`; with None, it opens the path for each read."""

    needs = DISK

    # `close` is bound here, since the module's globals may go first at exit.
    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.fd is not None:
            close(self.fd)

    def _open_again(self) -> int:
        fd = os.open(self.path, _READ)
        try:
            status = os.fstat(fd)
            if not os.path.samestat(status, self.status):
                raise changed(self)
            _check_unchanged(self, fd, self.stamp)
        except BaseException:
            os.close(fd)
            raise
        return fd

    def _scatter(self, offset: int, buffers: Sequence[Array]) -> None:
        fd = self._open_again() if self.fd is None else self.fd
        try:
            arrays: Any = buffers
            size = sum(map(NBYTES, buffers))
            at_once = size <= 1 << 30 and hasattr(os, "preadv")
            if not at_once or os.preadv(fd, arrays, offset) < size:
                for buffer in buffers:  # this goes on after a short read, or says why not
                    _read_at(self, fd, offset, as_bytes(buffer))
                    offset += buffer.nbytes
            _check_unchanged(self, fd, self.stamp)
        finally:
            if self.fd is None:
                os.close(fd)

    def read_rows(self, offsets: Array, out: Array) -> None:
        """The fast path: one loop in C, with one check at the end."""
        if self.fd is not None and hasattr(os, "preadv"):
            count = sum(map(os.preadv, repeat(self.fd), zip(out), offsets.tolist()))
            _check_unchanged(self, self.fd, self.stamp)
            if count == out.size:
                return
        super().read_rows(offsets, out)


class UnheldFile(PlainFile):
    """For Windows. It holds nothing between reads, and a map only as long as views of it live.

    So a save can replace its own source, and a file can be removed after an error.
    """

    def __init__(
        self, path: str, shown: str, status: os.stat_result, mode: Mode, fd: int | None
    ) -> None:
        super().__init__(path, shown, status, mode, fd)
        is_writable = mode == "writable"
        self.needs |= CALLERS_MEMORY if is_writable else 0
        self._root: Callable[[], Array | None] = lambda: None
        self._edited: WritableFile | None = None  # kept from the first view on, for its edits
        self._clean = UnheldFile(path, shown, status, "view", None) if is_writable else None
        self._lock = ProcessLock()

    def view(self, offset: int, size: int) -> Array | None:
        with self._lock():
            root = self._root()
            if root is None and self.mode != "copy" and self.size:
                fd = self._open_again()
                try:
                    root = kernel.map_file(fd, self.size, self.mode == "writable")
                finally:
                    os.close(fd)
            if root is None:
                return None
            self._root = weakref.ref(root)
            if self._clean:
                self._edited = self._edited or WritableFile(root, self._clean)
                return self._edited.view(offset, size)
            return root[offset : offset + size]

    def borrow(self, offset: int, size: int) -> Array | None:
        return self._edited.view(offset, size) if self._edited else None

    def _scatter(self, offset: int, buffers: Sequence[Array]) -> None:
        if self._edited:
            self._edited.read_into(offset, buffers)
        else:
            super()._scatter(offset, buffers)

    def pristine(self) -> Source:
        return self._clean or self

    def __reduce__(self) -> tuple[Any, ...]:
        return self._edited.__reduce__() if self._edited else super().__reduce__()


def label_of(file: Any) -> str:
    """What messages call a caller's file object, which must be binary."""
    name = getattr(file, "name", None)
    label = f"<{type(file).__name__}>"
    if isinstance(name, str) and name:
        label = printable(redacted(name))
    if isinstance(file, io.TextIOBase):
        raise TypeError(f"{label} is open as text. Open it with mode 'rb'.")
    return label


def can_seek(file: Any) -> bool:
    try:
        return hasattr(file, "seek") and (not hasattr(file, "seekable") or file.seekable())
    except AttributeError:  # a member of a tar archive that is itself a stream
        return False


def lock_of(file: Any) -> ProcessLock:
    """One for all that read through the same innermost object, as an archive's members do."""
    while inner := [getattr(file, name) for name in ("raw", "fileobj") if hasattr(file, name)]:
        if inner[0] is None or inner[0] is file:
            break
        file = inner[0]
    return _SEEKING.setdefault(id(file), ProcessLock())


class FileObject(Source):
    """A caller's binary file object, from its first byte."""

    def __init__(self, file: Any, mode: Mode) -> None:
        self.label = label_of(file)
        self.mode = mode
        self._file = file
        self.turn = lock_of(file)
        self._process = os.getpid()
        with self.turn():
            self.size = file.seek(0, io.SEEK_END) or file.tell()
        # Only what `open` returns is read by its descriptor: a gzip file has one too.
        buffered = type(file) in (io.BufferedReader, io.BufferedRandom)
        self._stamp = None
        if type(file.raw if buffered else file) is io.FileIO:
            file.flush()
            status = os.fstat(file.fileno())
            self._stamp, self._identity = _stamp(status), (status.st_dev, status.st_ino)
        self._positioned = self._stamp is not None and hasattr(os, "preadv")
        self.needs = DISK if self._positioned else IN_ORDER

    def _read(self, offset: int, out: Array) -> None:
        if self._positioned:
            _read_at(self, self._file.fileno(), offset, out)
        else:
            self._seek_and_read(offset, out)
        if self._stamp:
            _check_unchanged(self, self._file.fileno(), self._stamp)

    def identity(self) -> Hashable:
        return self._identity if self._stamp else id(self)

    def _seek_and_read(self, offset: int, out: Array) -> None:
        if os.getpid() != self._process and not isinstance(self._file, io.BytesIO):
            raise Error(
                f"{self.label} is a file object from before a fork, so other processes may move "
                "its position. Open the checkpoint by its path, or in each worker."
            )
        with self.turn():
            self._file.seek(offset)
            done = 0
            while done < out.size:
                data = self._file.read(min(CHUNK_BYTES, out.size - done))
                if not data:
                    raise short_read(self, offset, out.size, done)
                out[done : done + len(data)] = np.frombuffer(data, np.uint8)
                done += len(data)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"{self.label} is a file object, which cannot be pickled. Open it by path.")


class Spooled(FileObject):
    """A temporary file, which lasts as long as this does. Fill `file`, then call `finished`."""

    def __init__(self, mode: Mode, label: str) -> None:
        import tempfile

        self.file = tempfile.TemporaryFile(prefix=".tensorkeep-")  # noqa: SIM115
        self.mode, self.label = mode, label

    def finished(self) -> Spooled:
        label = self.label
        super().__init__(self.file, self.mode)
        self.label = label
        return self

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()
