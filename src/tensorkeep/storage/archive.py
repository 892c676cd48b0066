"""The members of a zip archive as sources. `zipfile` reads only the directory.

Its own `read` would copy, and refuses the CRC of 0 that torch may write.
"""

from __future__ import annotations

import struct
import zipfile
import zlib
from functools import cached_property
from typing import Any

import numpy as np

from tensorkeep.errors import ChecksumError, FormatError, UnsupportedError, quoted
from tensorkeep.format import limits
from tensorkeep.format.dtypes import Array
from tensorkeep.storage.source import Source, Stream
from tensorkeep.storage.threads import ProcessLock

_STEP = 1 << 20


class _Directory(Stream):
    """What `zipfile` reads. It takes the whole directory in one call, which this limits."""

    failure: OSError | None = None  # zipfile would report a failing disk as a bad archive

    def read(self, size: int = -1) -> bytes:
        if size > limits.ZIP_DIRECTORY_BYTES:
            raise zipfile.BadZipFile(
                f"its directory of {size:,} bytes is past the limit of "
                f"{limits.ZIP_DIRECTORY_BYTES:,}"
            )
        try:
            return super().read(size) or b""
        except OSError as error:
            self.failure = error
            raise


def members(source: Source) -> dict[str, Member]:
    stream = _Directory(source)
    try:
        with zipfile.ZipFile(stream) as archive:
            infos = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error, Warning) as error:
        raise stream.failure or FormatError(
            f"{source.label} begins like a zip archive (PyTorch or .npz), but is cut short or "
            f"damaged: {quoted(str(error))}. Download it again."
        ) from None
    limits.check_expansion(sum(info.file_size for info in infos), source.size, source.label)
    found: dict[str, Member] = {}
    for info in infos:
        name = info.filename.replace("\\", "/")
        # Folders, and what macOS adds when it zips one.
        if name.endswith("/") or name.startswith("__MACOSX/"):
            continue
        if name in found:
            raise FormatError(f"{source.label} holds {quoted(name)} twice. Get a sound copy.")
        kind = Member if info.compress_type == zipfile.ZIP_STORED else Compressed
        found[name] = kind(source, info)
    return found


class Member(Source):
    """A member that is stored as it is."""

    def __init__(self, archive: Source, info: zipfile.ZipInfo) -> None:
        self._archive = archive
        self._info = info
        self.label = archive.label
        self.size = info.file_size
        self.crc = info.CRC
        self.mode = archive.mode
        self._prepare()

    def _prepare(self) -> None:
        self.gap = self._archive.gap
        self.parallel = self._archive.parallel
        self.editable = self._archive.editable
        self.size = min(self.size, self._info.compress_size)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._archive, self._info)

    def _damaged(self, problem: str) -> FormatError:
        name = quoted(self._info.filename)
        return FormatError(
            f"{self.label} is damaged: its member {name} {problem}. Download it again."
        )

    @cached_property
    def _start(self) -> int:
        """Found on first use, since it costs a read: the local header has padding of its own."""
        info, archive = self._info, self._archive
        if info.flag_bits & 1 or info.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise UnsupportedError(
                f"{self.label}: the member {quoted(info.filename)} is encrypted, or "
                "compressed by a "
                "method other than deflate. Unpack the archive and zip it again plainly."
            )
        if not 0 <= info.header_offset <= archive.size - 30:
            raise self._damaged("lies outside the file")
        magic, name, extra = struct.unpack("<4s22xHH", archive.read(info.header_offset, 30))
        start = info.header_offset + 30 + int(name) + int(extra)
        if magic != b"PK\x03\x04" or start + info.compress_size > archive.size:
            raise self._damaged("is not where the directory says")
        return start

    def read_into(self, offset: int, out: Array) -> None:
        self._archive.read_into(self._start + offset, out)

    def view(self, offset: int, size: int) -> Array | None:
        return self._archive.view(self._start + offset, size)

    def release(self, offset: int, size: int) -> None:
        self._archive.release(self._start + offset, size)

    def pristine(self) -> Source:
        return Member(self._archive.pristine(), self._info) if self.editable else self


class Compressed(Member):
    """A deflated member. It inflates forward, and starts again to go back."""

    def _prepare(self) -> None:
        self.gap = self.size
        self._lock = ProcessLock()
        self._inflater: Any = None
        self._position = self._consumed = self._running_crc = 0

    def view(self, offset: int, size: int) -> None:
        return None

    def release(self, offset: int, size: int) -> None:
        """Reads have released their input already."""

    def read_into(self, offset: int, out: Array) -> None:
        with self._lock():
            # Taken while in use, so that a read that fails halfway leaves no state behind.
            inflater, self._inflater = self._inflater, None
            if inflater is None or offset < self._position:
                inflater = zlib.decompressobj(-15)
                self._position = self._consumed = self._running_crc = 0
            while self._position < offset:
                self._inflate(inflater, offset - self._position)
            done = 0
            while done < out.size:
                data = self._inflate(inflater, out.size - done)
                out[done : done + len(data)] = np.frombuffer(data, np.uint8)
                done += len(data)
            if self._position < self.size:
                # After a mere header, starting again is cheaper than holding a window per member.
                self._inflater = inflater if self._position >= _STEP else None
            elif self.crc and self.crc != self._running_crc:
                raise ChecksumError(*self._damaged("fails its CRC").args)

    def _inflate(self, inflater: Any, most: int) -> bytes:
        packed = inflater.unconsumed_tail
        if not packed:
            size = min(_STEP, max(most, 4096), self._info.compress_size - self._consumed)
            packed = self._archive.read(self._start + self._consumed, size)
            self._consumed += size
        try:
            data: bytes = inflater.decompress(packed, min(most, _STEP))
        except zlib.error as error:
            raise self._damaged(f"does not inflate ({error})") from None
        if not data and (inflater.eof or not packed):
            raise self._damaged(f"ends after {self._position:,} of its {self.size:,} bytes")
        self._position += len(data)
        self._running_crc = zlib.crc32(data, self._running_crc)
        return data
