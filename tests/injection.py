"""Faults in the calls that a save makes to the operating system."""

import errno
import os
from contextlib import contextmanager

import pytest

from tensorkeep._core.storage import kernel

CALLS = (
    "open close pwrite ftruncate read preadv lseek fsync link replace unlink stat lstat fstat "
    "chmod mkdir rmdir listdir dup"
)
NEED_ROOM = ("pwrite", "reserve", "mkdir", "link")


@contextmanager
def injected(at, fault, after=False, lacking=(), stays=False):
    """Run `fault()` at call number `at`. Yields the names of the calls made.

    If the fault `stays`, as a full disk does, it also hits each later call that needs room.
    """
    made = []

    def wrap(name, real):
        def call(*args, **kwargs):
            if name in lacking or (
                name == "open" and "tmpfile" in lacking and args[1] & os.O_TMPFILE == os.O_TMPFILE
            ):
                raise OSError(errno.EOPNOTSUPP, "not supported")
            made.append(name)
            due = len(made) == at + 1 or (stays and len(made) > at and name in NEED_ROOM)
            if due and not after and name != "close":
                fault()
            result = real(*args, **kwargs)
            if due:
                fault()
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in CALLS.split():
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        patch.setattr(kernel, "reserve", wrap("reserve", kernel.reserve))
        yield made
