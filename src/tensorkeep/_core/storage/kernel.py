"""Memory maps and disk reservation, through libc where Python's own calls fall short."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
from typing import Any, ClassVar

import numpy as np

from ..header.dtypes import Array

HUGE_PAGE = 2 << 20
_LINUX = sys.platform == "linux"
# Python's mmap keeps a descriptor for each map until 3.13. libc's keeps none.
_USE_LIBC = os.name == "posix" and sys.maxsize > 1 << 32
# Without it, Linux refuses a copy-on-write map that is larger than memory.
_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if _LINUX else 0)
# Linux allows a process 65,530 maps, and with none left it cannot start a thread or load a module.
_MOST_MAPS = 20_000
_SYNC_FILE_RANGE_WRITE = 2
_FAILED = ctypes.c_void_p(-1).value

if _USE_LIBC:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    if _LINUX:
        _libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
        _libc.sync_file_range.argtypes = [ctypes.c_int, *[ctypes.c_int64] * 2, ctypes.c_uint]


class _Map:
    """Owns mapped pages. It is the base of every view, and has no way to close but to be freed."""

    alive: ClassVar[set[int]] = set()  # the address of each

    def __init__(self, address: int, size: int, writable: bool) -> None:
        # Held here, since the module's globals may go first at exit.
        self._unmap: Any = (_libc.munmap, address, size)
        self.alive.add(address)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writable),
        }

    def __del__(self) -> None:
        unmap, address, size = self._unmap
        self.alive.discard(address)
        unmap(address, size)


def map_file(fd: int, size: int, writable: bool) -> Array | None:
    """The file as a uint8 array. None if the mount refuses, or too many files are mapped.

    The pages are copy-on-write even if the array is not `writable`. Some code writes in spite of
    that flag, as a tensor from `torch.from_numpy` does, and on read-only pages that is a crash.
    """
    if not _USE_LIBC:
        try:
            pages = memoryview(mmap.mmap(fd, size, access=mmap.ACCESS_COPY))
        except (OSError, ValueError, OverflowError):
            return None
        return np.frombuffer(pages if writable else pages.toreadonly(), np.uint8)
    if len(_Map.alive) >= _MOST_MAPS:
        return None
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _NORESERVE
    address = _libc.mmap(None, size, protection, flags, fd, 0)
    return None if address == _FAILED else np.asarray(_Map(address, size, writable))


def address_of(array: Array) -> int:
    return int(array.ctypes.data)


def drop_pages(root: Array, start: int, stop: int) -> None:
    """Take part of a map out of resident memory, with any edits. Touching it maps it again."""
    if _USE_LIBC:
        # A fault may map a whole huge page, so go back to the start of one.
        base = address_of(root)
        first = max(base, (base + start) // HUGE_PAGE * HUGE_PAGE)
        last = min(base + root.size, -(-(base + stop) // HUGE_PAGE) * HUGE_PAGE)
        _libc.madvise(first, last - first, mmap.MADV_DONTNEED)


def prefer_huge_pages(buffer: Array) -> None:
    """Ask for huge pages in a fresh buffer: faults on small ones cost more than filling it."""
    if _USE_LIBC and _LINUX and buffer.nbytes >= 2 * HUGE_PAGE:
        address = address_of(buffer)
        skip = -address % mmap.PAGESIZE
        _libc.madvise(address + skip, buffer.nbytes - skip, getattr(mmap, "MADV_HUGEPAGE", 0))


def reserve(fd: int, size: int) -> None:
    """Allocate a file's blocks in one go, which is faster and finds a full disk at the start."""
    # Not posix_fallocate: where the mount lacks this, glibc writes to every block instead.
    if _USE_LIBC and _LINUX and size and _libc.fallocate(fd, 0, 0, size):
        code = ctypes.get_errno()
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise OSError(code, os.strerror(code))


def start_sync(fd: int, start: int, size: int) -> None:
    """Put the disk to work on a range now. This waits for nothing: `sync` reports any failure."""
    if _USE_LIBC and _LINUX and size >= HUGE_PAGE:
        _libc.sync_file_range(fd, start, size, _SYNC_FILE_RANGE_WRITE)


def sync(fd: int) -> None:
    """Have a file's bytes, or a folder's entries, survive a loss of power."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # there, fsync stops at the drive's own cache
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # as SMB answers
                raise
        else:
            return
    os.fsync(fd)
