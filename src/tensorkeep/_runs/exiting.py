"""The end of a program: its saves are finished, and a failure that it never saw is shown."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from functools import cache
from typing import Any

from .._core.errors import Error


class AwaitedThread(threading.Thread):
    """The program's end waits for it while executors still take tasks.

    Python closes them before it joins an ordinary thread. The stores' clients need the one that
    asyncio has, to look up a host or to sign a request.
    """

    def start(self) -> None:
        _hook_the_exit()
        super().start()


@cache
def _hook_the_exit() -> None:
    # These hooks run last first, so the one that this import registers must be there already.
    import concurrent.futures.thread  # noqa: F401

    threading._register_atexit(_join_awaited)  # type: ignore[attr-defined]  # atexit is too late


def _join_awaited() -> None:
    # A future's callback may start another.
    while running := [
        thread
        for thread in threading.enumerate()
        if isinstance(thread, AwaitedThread) and thread.is_alive()
    ]:
        running[0].join()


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
