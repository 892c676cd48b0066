"""One writer at a time in a local folder. The system frees a killed writer's lock."""

from __future__ import annotations

import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .atomic import LACKING

NAME = ".tensorkeep-lock"  # for one save, which others wait for
FOLDER = ".tensorkeep-folder-lock"  # the same, around a save and the files that go with it
CLAIM = ".tensorkeep-claim"  # for a whole run, so others are refused

# Threads take turns here, so that one that would wait for itself is found out.
_held: dict[tuple[Any, ...], tuple[int, threading.Event]] = {}  # by process, folder and name


@contextmanager
def locked(folder: str, name: str = NAME) -> Iterator[bool]:
    """Yields False if the mount has no locks, so that only this process's threads are kept out."""
    status = os.stat(folder)
    key, free = (os.getpid(), status.st_dev, status.st_ino, name), threading.Event()
    claim = threading.get_ident(), free
    try:
        while (holder := _held.setdefault(key, claim)) is not claim:
            if name == CLAIM:
                raise _taken(folder)
            if holder[0] == claim[0]:
                raise OSError(
                    errno.EDEADLK,
                    "A signal handler or a callback cannot change a folder in the middle of a "
                    "save to it. Save to another folder",
                    folder,
                )
            holder[1].wait()
        with _between_processes(os.path.join(folder, name)) as is_locked:
            yield is_locked
    finally:
        if _held.get(key) is claim:
            del _held[key]
        free.set()


def _taken(folder: str) -> OSError:
    message = "Another CheckpointManager saves to this folder. Close it, or use another folder"
    return BlockingIOError(errno.EAGAIN, message, folder)


if sys.platform == "win32":

    @contextmanager
    def _between_processes(path: str) -> Iterator[bool]:
        import msvcrt

        # The last handle to close removes the file, even in a process that is killed.
        for patience in range(200, -1, -1):
            try:
                fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TEMPORARY)
                break
            except PermissionError:  # also while that removal is under way
                if not patience:
                    raise
                time.sleep(0.01)
        try:
            while True:
                with suppress(PermissionError):
                    msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
                    break
                if path.endswith(CLAIM):
                    raise _taken(os.path.dirname(path))
                time.sleep(0.01)
            yield True
        finally:
            os.close(fd)

else:
    # The lock is flock's. A record lock ends when its process closes any descriptor of the file, as
    # a copy of the folder does. But flock's is passed to a forked child, such as a data loader's
    # worker, which could outlive a killed run. So a child lets go of these.
    _descriptors: set[int] = set()

    def _let_go() -> None:
        while _descriptors:
            nothing = os.open(os.devnull, os.O_RDONLY)
            os.dup2(nothing, _descriptors.pop(), inheritable=False)  # its owner still closes it
            os.close(nothing)

    os.register_at_fork(after_in_child=_let_go)

    @contextmanager
    def _between_processes(path: str) -> Iterator[bool]:
        process = os.getpid()
        while True:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                _descriptors.add(fd)
                # The last holder removes the file, so a lock counts only on the one that is there.
                try:
                    if (is_locked := _lock(fd, path)) and not _is_at(fd, path):
                        continue
                except OSError as error:
                    if error.errno == errno.ESTALE:  # how NFS says that another host removed it
                        continue
                    raise
                try:
                    yield is_locked
                finally:
                    with suppress(OSError):
                        if process == os.getpid():  # a forked child never held it
                            os.unlink(path)
                return
            finally:
                _descriptors.discard(fd)
                os.close(fd)

    def _lock(fd: int, path: str) -> bool:
        import fcntl

        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (fcntl.LOCK_NB if path.endswith(CLAIM) else 0))
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise _taken(os.path.dirname(path)) from None
            if error.errno in LACKING or error.errno in (errno.ENOLCK, errno.EINVAL):
                return False
            raise
        return True

    def _is_at(fd: int, path: str) -> bool:
        try:
            return os.path.samestat(os.fstat(fd), os.stat(path))
        except FileNotFoundError:
            return False
