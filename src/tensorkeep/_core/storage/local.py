"""Files and folders on this machine."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from . import atomic, kernel
from .local_sources import BINARY, absolute, open_file
from .location import Location, Support
from .sinks import Descriptor, FileSink, Sink
from .source import Mode, Source


class LocalPath(Location):
    """It means what it meant when it was made, whatever `chdir` follows."""

    _rewrites = False  # whether `stage` found that a file here can be opened and written again

    def __init__(self, path: str, shown: str | None = None) -> None:
        self.path = absolute(path) if path else path
        self._shown = path if shown is None else shown

    def __str__(self) -> str:
        return self._shown

    def child(self, name: str) -> Location:
        return LocalPath(os.path.join(self.path, name), os.path.join(self._shown, name))

    def parent(self) -> Location:
        return LocalPath(os.path.dirname(self.path), os.path.dirname(self._shown))

    def open(self, mode: Mode, keep_open: bool = True) -> Source:
        try:
            return open_file(self.path, mode, keep_open, self._shown)
        except PermissionError:
            if os.path.isdir(self.path):  # how Windows refuses to open a folder
                raise IsADirectoryError(errno.EISDIR, "Is a folder", self._shown) from None
            raise

    def changed_at(self) -> object:
        return os.stat(self.path).st_mtime_ns

    def is_on_disk(self) -> bool:
        return os.access(self.path, os.F_OK)  # which is quicker to say no than a stat

    def check_can_replace(self) -> None:
        if sys.platform == "win32":
            from . import windows

            windows.check_can_replace(self.path)

    @contextmanager
    def locked(self, name: str | None = None) -> Iterator[None]:
        from . import locks

        with locks.locked(self.path, name or locks.NAME) as self.has_locks:
            yield

    def claimed(self) -> AbstractContextManager[object]:
        from . import locks

        return self.locked(locks.CLAIM)

    def names(self) -> list[str]:
        return os.listdir(self.path)

    def make_folder(self) -> None:
        try:
            status = os.stat(self.path)  # makedirs would hide a failing disk behind "File exists"
        except FileNotFoundError:
            os.makedirs(self.path, exist_ok=True)
        else:
            if not stat.S_ISDIR(status.st_mode):
                raise atomic.not_a_folder(self._shown)

    def replacing(
        self, durable: bool, last_check: Callable[[], object] = lambda: None
    ) -> AbstractContextManager[Sink]:
        if self._is_device():
            return _device(self.path)
        return atomic.replacing(self.path, durable, last_check)

    def _is_device(self) -> bool:
        """Whether this is the likes of /dev/null or a named pipe, which must not be replaced."""
        if self.path in ("/dev/stdout", "/dev/stderr") or self.path.startswith("/dev/fd/"):
            return True
        try:
            mode = os.stat(self.path).st_mode
        except OSError:
            mode = stat.S_IFREG
        if stat.S_ISDIR(mode) or self._shown.endswith(("/", os.sep)):
            raise atomic.not_a_file(self._shown)
        return not stat.S_ISREG(mode)

    def spool_folder(self, sharded: bool) -> str | None:
        """An existing folder on the disk that will hold this. None for a pipe or device."""
        if not sharded:
            return None if self._is_device() else os.path.dirname(self.path) or "."
        folder = self.path
        while folder and not os.path.exists(folder) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        return folder or "."

    def take_mode(self, old: Location) -> None:
        atomic.keep_mode(old.path, self.path)

    def stage(self, final: Location) -> None:
        if isinstance(final, LocalPath) and final._is_device():
            raise ValueError(f"{final.label} is a pipe or a device, which cannot be replaced.")
        self._rewrites = atomic.can_rewrite(self.path)

    @contextmanager
    def writing(self, durable: bool) -> Iterator[Sink]:
        # Where it can, the caller creates the file and the task only opens it, so that a task
        # that starts late cannot leave litter.
        fd = os.open(self.path, os.O_WRONLY | BINARY if self._rewrites else atomic.CREATE, 0o666)
        try:
            yield Descriptor(fd, lambda: self._rewrites, durable)
            if durable:
                kernel.sync(fd)
        finally:
            os.close(fd)

    def support(self) -> Support:
        first, second, third = (f"{self.path}.{n}" for n in range(3))
        os.close(os.open(first, atomic.CREATE, 0o666))
        links = hasattr(os, "link") and _works(os.link, first, second)  # Pyodide has none
        renames = _works(os.replace, first, third)
        return Support(renames, links, renames)

    def link(self, to: Location) -> None:
        if not hasattr(os, "link"):
            raise OSError(errno.ENOSYS, "This Python has no hard links")
        os.link(self.path, to.path)

    def move(self, to: Location, durable: bool) -> None:
        atomic.move(self.path, to.path, durable)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            atomic.patiently(lambda: os.unlink(self.path), self.path)

    def remove_folder(self) -> None:
        with suppress(FileNotFoundError):
            os.rmdir(self.path)

    def sync(self) -> None:
        atomic.sync_folder(self.path or ".")


@contextmanager
def _device(path: str) -> Iterator[Sink]:
    with open(path, "wb") as file:
        yield FileSink(file)


def _works(call: Any, *arguments: str) -> bool:
    try:
        call(*arguments)
    except OSError as error:
        # EINVAL: how Windows refuses a link on FAT.
        if error.errno not in atomic.LACKING and error.errno != errno.EINVAL:
            raise
        return False
    return True
