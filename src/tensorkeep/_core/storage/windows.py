"""Windows will not replace or remove a file that is open or mapped. Find that out in time."""

from __future__ import annotations

import errno
import gc
import os
import stat
import sys
import time
from collections.abc import Callable

from ..messages import advice

_HELD = (5, 32, 33, 1224)  # access denied; sharing and lock violations; a mapped section
# Scanners and indexers open a new file for a moment.
_PAUSES = (0.01, 0.05, 0.2, 0.5)


def patiently(work: Callable[[], object], path: str) -> None:
    """Do `work` on `path`. On Windows, wait a little if that is held, and then say so."""
    for pause in (*_PAUSES, None):
        try:
            work()
            return
        except OSError as error:
            if getattr(error, "winerror", None) not in _HELD:
                raise
        if pause is not None:
            gc.collect()  # a cycle may be all that keeps a view
            time.sleep(pause)
    copies = advice(
        "Delete the arrays that were loaded from it, or load them with mode='copy'",
        "Close that program",
        "Delete the tensors that were loaded from it, or load them with backend='pread'",
    )
    raise PermissionError(
        errno.EACCES,
        "Windows will not replace this file while it is open or mapped, here or in another "
        f"program. {copies}, or save under another name",
        path,
    )


def check_can_replace(path: str) -> None:
    if sys.platform == "win32" and os.path.isfile(path):
        if not os.stat(path).st_mode & stat.S_IWRITE:
            message = "This file is read-only. Clear that attribute, or save under another name"
            raise PermissionError(errno.EACCES, message, path)
        patiently(lambda: _open_alone(path), path)


def _open_alone(path: str) -> None:
    if sys.platform == "win32":
        import ctypes
        from ctypes import wintypes

        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateFileW.restype = wintypes.HANDLE
        # To delete it, shared with nobody, if it exists; a link itself, and not its target.
        handle = kernel.CreateFileW(path, 0x10000, 0, None, 3, 0x200000, None)
        if handle != wintypes.HANDLE(-1).value:
            kernel.CloseHandle(wintypes.HANDLE(handle))
        elif ctypes.get_last_error() in _HELD:
            raise ctypes.WinError(ctypes.get_last_error())
