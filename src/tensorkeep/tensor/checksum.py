"""Recorded checksums, and checking bytes against them."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from tensorkeep.errors import ChecksumError, quoted
from tensorkeep.format.dtypes import Array
from tensorkeep.storage.source import CHUNK_BYTES, Source


def sha256() -> Any:
    import hashlib  # loads OpenSSL, which most programs can do without

    return hashlib.sha256()


def stream(source: Source, start: int, size: int) -> Iterator[Array]:
    """A range of bytes in chunks, releasing mapped pages behind it."""
    for offset in range(start, start + size, CHUNK_BYTES):
        count = min(CHUNK_BYTES, start + size - offset)
        yield source.fetch(offset, count)
        source.release(offset, count)


class _Crc32:
    value = 0

    def update(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)

    def hexdigest(self) -> str:
        return f"{self.value:08x}"


class Checksum:
    """What a range of a source should hash to: our SHA-256, or a zip member's CRC-32."""

    def __init__(self, name: str, source: Source, start: int, size: int, digest: str) -> None:
        self.name = name
        self.source = source
        self.start = start
        self.size = size
        self.digest = digest
        self._passed = False

    def check(self) -> None:
        if not self._passed:
            for _ in self.watch(stream(self.source.pristine(), self.start, self.size)):
                pass

    def watch(self, chunks: Iterable[Array]) -> Iterator[Array]:
        """Pass on the whole range's chunks, and raise after the last if they are not right."""
        state, kind = (_Crc32(), "CRC-32") if len(self.digest) == 8 else (sha256(), "SHA-256")
        for chunk in chunks:
            state.update(chunk)
            yield chunk
        if state.hexdigest() != self.digest:
            raise ChecksumError(
                f"{self.source.label}: tensor {quoted(self.name)} is damaged. The {kind} "
                "checksum of "
                f"its {self.size:,} bytes is {state.hexdigest()}, and {self.digest} was recorded. "
                "Restore the file from another copy."
            )
        self._passed = True
