"""The members of a zip archive as sources. `zipfile` reads only the directory.

Its own `read` would copy, and refuses the CRC of 0 that torch may write.
"""

from __future__ import annotations

import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from ..concurrency import IN_ORDER, ProcessLock, request_threads
from ..errors import ChecksumError, FormatError, UnsupportedError
from ..header import limits
from ..header.dtypes import Array
from ..messages import quoted, repair_advice
from ..storage.source import (
    CHUNK_BYTES,
    Range,
    Source,
    Stream,
    Window,
    as_bytes,
    prefetch,
    reading_from,
)
from . import sniff

_STEP = 1 << 20
_LOCAL_HEADER = 30
_USUAL_PADDING = 256  # torch pads a local header by up to 68 bytes, and zip64 adds 20
_END = b"PK\x05\x06"
_END_BYTES = 22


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


def members(source: Source, strict: bool = True) -> dict[str, Member]:
    stream = _Directory(source)
    tail = min(source.size, 1 << 16)
    try:
        with reading_from(prefetch(source.requests(source.size - tail, tail))):
            with zipfile.ZipFile(stream) as archive:
                infos = archive.infolist()
            _check_whole(source, infos, archive, strict)
    except FormatError:
        raise
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error, Warning) as error:
        raise stream.failure or FormatError(
            f"{source.label} begins like a zip archive (PyTorch or .npz), but is cut short or "
            f"damaged: {quoted(str(error))}. Download it again."
        ) from None
    limits.check_expansion(sum(info.file_size for info in infos), source.size, source.label)
    found: dict[str, Member] = {}
    spool = _Spool()
    for info in infos:
        name = info.filename.replace("\\", "/")
        # Folders, and what macOS adds when it zips one.
        if name.endswith("/") or name.startswith("__MACOSX/"):
            continue
        if name in found:
            raise FormatError(f"{source.label} holds {quoted(name)} twice. Get a sound copy.")
        is_stored = info.compress_type == zipfile.ZIP_STORED
        found[name] = Member(source, info) if is_stored else Compressed(source, info, spool)
    return found


def _check_whole(source: Source, infos: list[zipfile.ZipInfo], archive: Any, strict: bool) -> None:
    """`zipfile` finds the last archive in a file, and passes over whatever lies around it."""
    before = min([info.header_offset for info in infos], default=archive.start_dir)
    if before > 0:
        raise FormatError(
            f"{source.label} holds several zip archives laid end to end: the last begins at byte "
            f"{before:,}. For a .distcp file, open its folder. After several torch.save calls on "
            "one file, save each object to a file of its own."
        )
    after = 0
    if source.read(source.size - _END_BYTES - len(archive.comment), 4) != _END:
        size = min(source.size, _END_BYTES + (1 << 16))
        at = source.read(source.size - size, size).rfind(_END)
        after = size - at - _END_BYTES - len(archive.comment)
    if after > 0 and strict:
        rest = source.read(source.size - after, min(after, sniff.PREFIX_BYTES))
        raise FormatError(
            f"{source.label} has {after:,} bytes after the end of its zip archive, which look like "
            f"{sniff.resemblance(rest)}. " + repair_advice("to read the archive alone")
        )


class Member(Window):
    """A member that is stored as it is."""

    def __init__(self, archive: Source, info: zipfile.ZipInfo) -> None:
        super().__init__(archive, -1, min(info.file_size, info.compress_size))
        self._info = info
        self.crc = info.CRC

    def _damaged(self, problem: str) -> FormatError:
        name = quoted(self._info.filename)
        return FormatError(
            f"{self.label} is damaged: its member {name} {problem}. Download it again."
        )

    @property
    def start(self) -> int:
        """Found on first use, since it costs a read: the local header has padding of its own."""
        if self._start >= 0:
            return self._start
        info, archive = self._info, self.whole
        if info.flag_bits & 1 or info.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise UnsupportedError(
                f"{self.label}: the member {quoted(info.filename)} is encrypted, or compressed by "
                "a method other than deflate. Unpack the archive and zip it again plainly."
            )
        if not 0 <= info.header_offset <= archive.size - _LOCAL_HEADER:
            raise self._damaged("lies outside the file")
        header = archive.read(info.header_offset, _LOCAL_HEADER)
        magic, name, extra = struct.unpack("<4s22xHH", header)
        start = info.header_offset + _LOCAL_HEADER + int(name) + int(extra)
        if magic != b"PK\x03\x04" or start + info.compress_size > archive.size:
            raise self._damaged("is not where the directory says")
        self._start = start
        return start

    def locate(self) -> None:
        _ = self.start

    def pristine(self) -> Source:
        clean = self.whole.pristine()
        return self if clean is self.whole else Member(clean, self._info)

    def requests(self, offset: int, size: int) -> list[Range]:
        if self._start >= 0:
            return super().requests(offset, size)
        # The header too, and enough to hold the range wherever the header turns out to end.
        first, archive = self._info.header_offset, self.whole
        slack = _LOCAL_HEADER + len(self._info.filename.encode()) + _USUAL_PADDING
        if not 0 <= first <= archive.size - _LOCAL_HEADER - offset:
            return []
        wanted = min(size + slack, archive.size - first - offset)
        return archive.requests(first, _LOCAL_HEADER) + archive.requests(first + offset, wanted)


class _Spool:
    """One temporary file for the inflated members of an archive. It is made on first use."""

    def __init__(self) -> None:
        self.lock = ProcessLock()
        self._files: dict[Any, IO[bytes]] = {}  # by process, since a fork shares the position

    def __reduce__(self) -> tuple[Any, ...]:
        return _Spool, ()

    def __del__(self) -> None:
        for file in self._files.values():
            file.close()

    def file(self) -> IO[bytes]:
        import tempfile

        if self.lock() not in self._files:
            self._files[self.lock()] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        return self._files[self.lock()]


class Compressed(Member):
    """A deflated member. It inflates forward, and starts again to go back.

    One that keeps going back, as many views of one storage do, is inflated into a spool instead.
    """

    def __init__(self, archive: Source, info: zipfile.ZipInfo, spool: _Spool) -> None:
        super().__init__(archive, info)
        self.size = info.file_size
        self.gap = CHUNK_BYTES
        self.needs |= IN_ORDER
        self._spool = spool
        self._spooled: dict[IO[bytes], int] = {}  # where in which spool
        self._inflated = 0  # in all
        self._rest: tuple[int, bytes, Iterator[bytes]] | None = None  # position, bytes, the others

    def __reduce__(self) -> tuple[Any, ...]:
        return Compressed, (self.whole, self._info, self._spool)

    def view(self, offset: int, size: int) -> None:
        return None

    borrow = view

    def pristine(self) -> Source:
        return self  # it gives no views to edit

    def release(self, offset: int, size: int) -> None:
        """Reads have released their input already."""

    def requests(self, offset: int, size: int) -> list[Range]:
        packed = self._info.compress_size
        if self._spooled or (packed > CHUNK_BYTES and offset + size > 4096):
            return []  # `_pieces` reads far enough ahead by itself
        return super().requests(0, packed if offset + size > 4096 else min(packed, 4096))

    def _scatter(self, offset: int, buffers: Sequence[Array]) -> None:
        with self._spool.lock():
            for buffer in buffers:
                self._read(offset, as_bytes(buffer))
                offset += buffer.nbytes

    def _read(self, offset: int, out: Array) -> None:
        # Taken while in use, so that a read that fails halfway leaves no state behind.
        rest, self._rest = self._rest, None
        if rest is None or offset < rest[0]:
            if self._spooled or self._inflated > max(self.size * 3 // 2, _STEP):
                self._read_spooled(offset, out)
                return
            rest = 0, b"", self._pieces()
        position, data, pieces = rest
        end = offset + out.size
        while True:
            low, high = max(offset, position), min(end, position + len(data))
            if low < high:
                out[low - offset : high - offset] = np.frombuffer(
                    data, np.uint8, high - low, low - position
                )
            if position + len(data) >= end:
                break
            position, data = position + len(data), next(pieces)
        # After a mere header, starting again is cheaper than holding a window for each member.
        if 4096 < end < self.size:
            self._rest = position, data, pieces

    def _read_spooled(self, offset: int, out: Array) -> None:
        file = self._spool.file()
        if file not in self._spooled:
            start = file.seek(0, 2)
            for data in self._pieces():
                while data:
                    data = data[file.write(data) :]
            self._spooled[file] = start
        file.seek(self._spooled[file] + offset)
        for done in range(0, out.size, _STEP):
            part = out[done : done + _STEP]
            part[:] = np.frombuffer(file.read(part.size), np.uint8)

    def _pieces(self) -> Iterator[bytes]:
        """The member's bytes from its start, in steps that grow. The last comes after its check."""
        inflater, archive = zlib.decompressobj(-15), self.whole.pristine()
        most = _STEP * request_threads(archive.needs)
        position = consumed = crc = 0
        waiting = memoryview(b"")
        while position < self.size:
            if not inflater.unconsumed_tail and not waiting:
                size = min(most if consumed else 4096, self._info.compress_size - consumed)
                waiting = memoryview(archive.read(self.start + consumed, size))
                consumed += size
            packed: Any = inflater.unconsumed_tail
            if not packed:
                packed, waiting = waiting[:_STEP], waiting[_STEP:]
            try:
                data = inflater.decompress(
                    packed, min(_STEP if position else 4096, self.size - position)
                )
            except zlib.error as error:
                raise self._damaged(f"does not inflate ({error})") from None
            if not data and (inflater.eof or not packed):
                raise self._damaged(f"ends after {position:,} of its {self.size:,} bytes")
            position += len(data)
            self._inflated += len(data)
            crc = zlib.crc32(data, crc)
            if position == self.size and self.crc and self.crc != crc:
                raise ChecksumError(*self._damaged("fails its CRC").args)
            yield data
