"""A checksum that a file records for a range of its bytes. `transfer` checks it."""

from __future__ import annotations

import zlib
from typing import Any

from ..concurrency import ProcessLock
from ..errors import ChecksumError
from ..messages import quoted
from ..storage.source import Source

UNCHECKED = "To read it as it is, use tensorkeep.open(path, verify=False)."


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
        self.lock = ProcessLock()  # held while it is being checked

    def start(self) -> Any:
        return _Crc32() if self.is_crc else sha256()

    def judge(self, digest: str) -> None:
        if digest != self.digest:
            raise ChecksumError(
                f"{self.source.label}: tensor {quoted(self.name)} is damaged. The "
                f"{'CRC-32' if self.is_crc else 'SHA-256'} checksum of its {self.size:,} bytes is "
                f"{digest}, and {self.digest} was recorded. Restore the file from another copy. "
                + UNCHECKED
            )
        self.passed = True
