"""Replace a local file all at once, or not at all."""

from __future__ import annotations

import errno
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..messages import advice
from . import kernel
from .local_sources import BINARY, HANDLES_BLOCK
from .sinks import Descriptor, Sink
from .source import CHUNK_BYTES

# How mounts say that they lack a call. FAT and many FUSE drivers answer EPERM.
LACKING = frozenset({errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EPERM, errno.EXDEV})
CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY


@contextmanager
def replacing(path: str, durable: bool, last_check: Callable[[], object]) -> Iterator[Sink]:
    """A sink whose bytes appear at `path` if the block ends well, and nowhere if it does not."""
    folder = os.path.dirname(path) or "."
    temporary = os.path.join(folder, temporary_name())
    fd = None
    try:
        fd = _open_unnamed(folder)
        unnamed = fd is not None
        if fd is None:
            fd = os.open(temporary, CREATE, 0o666)
        keep_mode(path, fd if unnamed else temporary)
        yield Descriptor(fd, lambda: unnamed or _probe(folder), durable)
        if durable:
            kernel.sync(fd)
        last_check()
        if unnamed:
            _publish_unnamed(fd, path, temporary, durable)
        else:
            # Network mounts report a failed write on close, and Windows moves no open file.
            closing, fd = fd, None
            os.close(closing)
            move(temporary, path, durable)
    except BaseException as error:
        if fd is not None:  # Windows removes no open file
            closing, fd = fd, None
            with suppress(OSError):
                os.close(closing)
        with suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.filename == temporary:
            error.filename = path
            del error.filename2
        raise
    finally:
        if fd is not None:
            os.close(fd)
    if durable:
        sync_folder(folder)


def temporary_name() -> str:
    return f".tensorkeep-{os.urandom(8).hex()}.tmp"


def can_rewrite(path: str) -> bool:
    """Whether a file here can be opened again, and written anywhere. If so, `path` is left, empty.

    A mount over an object store writes a file once, from its start to its end.
    """
    fd = os.open(path, CREATE, 0o666)
    try:
        try:
            for data in (b"ab", b"c"):
                Descriptor(fd).write(0, [data])
            os.ftruncate(fd, 0)
        finally:
            os.close(fd)
        os.close(os.open(path, os.O_WRONLY))
    except OSError:
        with suppress(FileNotFoundError):
            os.unlink(path)
        return False
    return True


def _probe(folder: str) -> bool:
    path = os.path.join(folder, temporary_name())
    try:
        if found := can_rewrite(path):
            os.unlink(path)
    except BaseException:
        with suppress(OSError):
            os.unlink(path)
        raise
    return found


def patiently(work: Callable[[], object], path: str) -> None:
    """Do `work` on `path`. On Windows, wait a little if another program holds that."""
    if HANDLES_BLOCK:
        from . import windows

        windows.patiently(work, path)
    else:
        work()


def move(source: str, path: str, durable: bool) -> None:
    """Rename. Where the mount cannot, a new file is written directly, and an old one is kept."""
    try:
        patiently(lambda: os.replace(source, path), path)
    except OSError as error:
        if error.errno not in LACKING:
            raise
        if os.path.lexists(path):
            raise cannot_overwrite(path, error.errno) from None
        with open(source, "rb") as file:
            _copy(file.fileno(), path, durable)
        os.unlink(source)


def cannot_overwrite(path: str, code: int | None = errno.EOPNOTSUPP) -> OSError:
    in_place = advice(
        ", or pass a file object, open(path, 'wb'), to overwrite in place",
        "",
        ", or remove the old file first",
    )
    message = (
        "Renaming is refused here, so an overwrite could not be undone if it failed. Save under a "
        f"new name{in_place}"
    )
    return OSError(code, message, path)


def not_a_file(path: str) -> OSError:
    message = "This is a folder. Name a file in it" + advice(
        ", or pass max_shard_size", ", or pass --max-shard-size", ""
    )
    if path.endswith(".safetensors"):
        message = "This is a folder with the name of a file. Remove it, or save under another name"
    return IsADirectoryError(errno.EISDIR, message, path)


def not_a_folder(path: str) -> OSError:
    message = "This is a file, and shards need a folder. Remove it, or save under another name"
    return NotADirectoryError(errno.ENOTDIR, message, path)


def keep_mode(old: str, new: str | int) -> None:
    try:
        status = os.stat(old)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ELOOP):
            return
        raise
    try:
        os.chmod(new, stat.S_IMODE(status.st_mode))
    except OSError as error:
        if error.errno not in LACKING:
            raise


def sync_folder(folder: str) -> None:
    if os.name == "posix":
        fd = os.open(folder, os.O_RDONLY)
        try:
            kernel.sync(fd)
        except OSError as error:
            if error.errno != errno.EINVAL and error.errno not in LACKING:
                raise
        finally:
            os.close(fd)


def _open_unnamed(folder: str) -> int | None:
    """A file with no name, which even a kill cannot leave behind."""
    if hasattr(os, "O_TMPFILE") and hasattr(os, "link"):
        try:
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise
    return None


def _publish_unnamed(fd: int, path: str, temporary: str, durable: bool) -> None:
    try:
        _link(fd, path)
    except FileExistsError:
        _replace_unnamed(fd, path, temporary, durable)
    except OSError as error:
        if error.errno not in LACKING and error.errno != errno.ENOENT:  # ENOENT: there is no /proc
            raise
        _copy(fd, temporary, durable)
        keep_mode(path, temporary)
        move(temporary, path, durable)


def _link(fd: int, path: str) -> None:
    # Any src_dir_fd makes Python call linkat, which can follow the link in /proc.
    os.link(f"/proc/self/fd/{fd}", path, src_dir_fd=fd, follow_symlinks=True)


def _replace_unnamed(fd: int, path: str, temporary: str, durable: bool) -> None:
    """Link beside `path`, then rename: Linux cannot link over a file.

    A kill between the two calls leaves the link. So its name depends on `path` alone, where the
    next save will look, and a lock tells a live writer's link from a dead one's.
    """
    folder, name = os.path.split(path)
    spare = os.path.join(folder, f".tensorkeep-{zlib.crc32(os.fsencode(name)):08x}.new")
    try:
        if not _try_lock(fd) or not _claim(fd, spare):
            _link(fd, temporary)
            spare = temporary
        move(spare, path, durable)
    except BaseException:
        with suppress(OSError):
            _unlink_if_open(spare, fd)
        raise


def _claim(fd: int, spare: str) -> bool:
    with suppress(FileExistsError):
        _link(fd, spare)
        return True
    with suppress(OSError):
        left = os.open(spare, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if _try_lock(left):
                _unlink_if_open(spare, left)
        finally:
            os.close(left)
    return False


def _unlink_if_open(path: str, fd: int) -> None:
    if os.path.samestat(os.lstat(path), os.fstat(fd)):
        os.unlink(path)


def _try_lock(fd: int) -> bool:
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def _copy(fd: int, path: str, durable: bool) -> None:
    """Write the contents of `fd` to a new file."""
    with open(path, "xb", buffering=0) as file:
        try:
            position = os.lseek(fd, 0, os.SEEK_SET)
            while data := os.read(fd, CHUNK_BYTES):
                Descriptor(file.fileno()).write(position, [data])
                position += len(data)
            if durable:
                kernel.sync(file.fileno())
        except BaseException:
            with suppress(OSError):
                file.close()
            with suppress(OSError):
                os.unlink(path)
            raise
