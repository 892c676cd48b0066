"""Recorded checksums, and hashing bytes that arrive on many threads."""

from __future__ import annotations

import threading
import zlib
from typing import Any

from tensorkeep.errors import ChecksumError, Error, quoted
from tensorkeep.storage.source import Source, stream
from tensorkeep.threads import ProcessLock


def sha256() -> Any:
    import hashlib  # loads OpenSSL, which most programs can do without

    return hashlib.sha256()


class _Crc32:
    value = 0

    def update(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)

    def hexdigest(self) -> str:
        return f"{self.value:08x}"


class Checksum:
    """What a range of a source should hash to: our SHA-256, or a zip member's CRC-32."""

    def __init__(self, name: str, source: Source, offset: int, size: int, digest: str) -> None:
        self.name = name
        self.source = source.pristine()
        self.offset = offset
        self.size = size
        self.digest = digest
        self.is_crc = len(digest) == 8
        self.passed = False
        self._lock = ProcessLock()

    def start(self) -> Any:
        return _Crc32() if self.is_crc else sha256()

    def check(self) -> None:
        """Read and hash the range, unless it has passed."""
        with self._lock():
            if not self.passed:
                state = self.start()
                for chunk in stream(self.source, self.offset, self.size):
                    state.update(chunk)
                self.judge(state.hexdigest())

    def judge(self, digest: str) -> None:
        if digest != self.digest:
            raise ChecksumError(
                f"{self.source.label}: tensor {quoted(self.name)} is damaged. The "
                f"{'CRC-32' if self.is_crc else 'SHA-256'} checksum of its {self.size:,} bytes is "
                f"{digest}, and {self.digest} was recorded. Restore the file from another copy."
            )
        self.passed = True


class Turns:
    """Lets the parts of each tensor through in order, whichever threads bring them."""

    def __init__(self) -> None:
        self._done: dict[int, int] = {}
        self._failed: dict[int | None, int] = {}  # row, or None for all -> where
        self._changed = threading.Condition()

    def wait(self, row: int, position: int) -> None:
        with self._changed:
            while self._done.get(row, 0) != position:
                if None in self._failed or self._failed.get(row, position) < position:
                    raise AbandonedError
                self._changed.wait()

    def reach(self, row: int, position: int) -> None:
        with self._changed:
            self._done[row] = position
            self._changed.notify_all()

    def abandon(self, row: int | None = None, position: int = 0) -> None:
        """The part at `position` has failed, so those after it wait in vain."""
        with self._changed:
            self._failed[row] = min(position, self._failed.get(row, position))
            self._changed.notify_all()


class AbandonedError(Error):
    """Work that this needs has failed. That failure is the one to report."""
