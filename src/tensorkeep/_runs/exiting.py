"""Keeps a process from exiting with 0 after a failure that it was never told of."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

from .._core.errors import Error


class FailureAtExit:
    """From `arm` until `cancel`, the end of the program prints a message, and its status is 120."""

    def arm(self, message: str) -> None:
        self._message, self._process = message, os.getpid()
        atexit.register(self._report)

    def cancel(self) -> None:
        atexit.unregister(self._report)

    def _report(self) -> None:
        if self._process == os.getpid():  # a forked child inherits the hook, and not the failure
            sys.stderr = _Unflushable(sys.stderr)
            raise Error(self._message)  # Python prints this, and goes on with the other hooks


class _Unflushable:
    """Standard error, except that Python's last flush of it fails.

    No exit hook can set the status, and `os._exit` would skip the program's other hooks and leave
    its files unflushed. But Python exits with 120 if that flush fails, after all its clean-up.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if sys.is_finalizing():
            raise OSError
