"""Files and folders on this machine."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tensorkeep.storage import atomic
from tensorkeep.storage.files import BINARY, absolute, open_file
from tensorkeep.storage.location import Location
from tensorkeep.storage.sinks import Descriptor, FileSink, Sink
from tensorkeep.storage.source import Source


class LocalPath(Location):
    def __init__(self, path: str) -> None:
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalPath, (absolute(self.path),)

    def child(self, name: str) -> Location:
        return LocalPath(os.path.join(self.path, name))

    def parent(self) -> Location:
        return LocalPath(os.path.dirname(self.path))

    def open(self, mode: str, hold: bool = True) -> Source:
        try:
            return open_file(self.path, mode, hold)
        except PermissionError:
            if os.path.isdir(self.path):  # how Windows refuses to open a folder
                raise IsADirectoryError(errno.EISDIR, "Is a folder", self.path) from None
            raise

    def names(self) -> list[str]:
        return os.listdir(self.path)

    def make_folder(self) -> None:
        try:
            os.stat(self.path)  # makedirs would hide a failing disk behind "File exists"
        except FileNotFoundError:
            os.makedirs(self.path, exist_ok=True)

    @contextmanager
    def replacing(self, durable: bool) -> Iterator[Sink]:
        if self._is_device():
            with open(self.path, "wb") as file:
                yield FileSink(file)
        else:
            with atomic.replacing(self.path, durable) as sink:
                yield sink

    def _is_device(self) -> bool:
        """Whether this is the likes of /dev/null or a named pipe, which must not be replaced."""
        if self.path in ("/dev/stdout", "/dev/stderr") or self.path.startswith("/dev/fd/"):
            return True
        mode = stat.S_IFREG
        with suppress(OSError):
            mode = os.stat(self.path).st_mode
        if stat.S_ISDIR(mode) or self.path.endswith(("/", os.sep)):
            message = "This is a folder. Name a file in it, or pass max_shard_size"
            raise IsADirectoryError(errno.EISDIR, message, self.path)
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
        # Created by the caller and only opened by the task, so a late task cannot leave litter.
        os.close(os.open(self.path, atomic.CREATE, 0o666))

    @contextmanager
    def filling(self, durable: bool) -> Iterator[Sink]:
        fd = os.open(self.path, os.O_WRONLY | BINARY)
        try:
            yield Descriptor(fd)
            if durable:
                os.fsync(fd)
        finally:
            os.close(fd)

    def abilities(self) -> tuple[bool, bool]:
        first, second, third = (LocalPath(f"{self.path}.{n}") for n in range(3))
        first.stage(second)
        can_link = _works(os.link, first.path, second.path)
        return _works(os.replace, first.path, third.path), can_link

    def link(self, to: Location) -> None:
        os.link(self.path, to.path)

    def move(self, to: Location, durable: bool) -> None:
        atomic.move(self.path, to.path, durable)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path)

    def sync(self) -> None:
        atomic.sync_folder(self.path or ".")


def _works(call: Any, *arguments: str) -> bool:
    try:
        call(*arguments)
    except OSError as error:
        # EINVAL: how Windows refuses a link on FAT.
        if error.errno not in atomic.LACKING and error.errno != errno.EINVAL:
            raise
        return False
    return True
