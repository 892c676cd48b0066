"""`as_file`."""

from __future__ import annotations

import io
import operator
import threading
from collections.abc import Mapping
from typing import Any

from ..concurrency import USER_CODE, capped
from ..errors import public
from ..tensor.transfer import Target, transfer
from ..tensor.transfer.seeking import Seeker
from .intake import Watch
from .options import Dedup, SaveOptions
from .plan import FilePlan, plan

_AHEAD_BYTES = 8192


@public
def as_file(
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, str] | None = None,
    dedup: Dedup = "tied",
    checksums: bool | None = None,
    align: int = 8,
    threads: int | None = None,
) -> PlannedFile:
    """Return the file that `save` would write, as a file object that is computed as it is read.

    It is binary, read-only and seekable, and takes constant memory. So it can be given to an HTTP
    client, an upload or `tarfile`, or answer a server's ranges, with no copy on a disk.

    Parameters
    ----------
    tensors : mapping
        Anything that `save` takes. Do not change its arrays until the file has been read.
    metadata, dedup, align, threads
        As for `save`.
    checksums : bool, optional
        As for `save`. They lie in the header, so this call then reads every tensor once.

    Returns
    -------
    binary file object
        Its attribute `size` is the number of its bytes.

    Raises
    ------
    TypeError, ValueError
        If a name, a value or an option is wrong, or checksums would run a function twice.

    Notes
    -----
    The function of a `Lazy` or a `map` runs only once. A seek or a read that would run it again
    raises `io.UnsupportedOperation`. Threads that share one such file share its position, so give
    each request its own.

    Examples
    --------
    >>> ckpt = tk.open({"w": np.ones(4, "float32")}).cast("float16")
    >>> with tk.as_file(ckpt) as file:
    ...     _ = file.seek(-2, 2)
    ...     file.size, file.read()
    (72, b'\\x00<')
    """
    options = SaveOptions(metadata, dedup, None, checksums, threads=threads, align=align)
    options = options.checked(tensors)
    [file], _ = plan(tensors, options)
    if file.checksums and file.table.needs() & USER_CODE:
        raise ValueError(
            "Checksums come first in a file, so the functions of Lazy or map would run twice. "
            "Pass checksums=False, or save the file."
        )
    return PlannedFile(file, options.threads)


class PlannedFile(io.BufferedIOBase):
    mode = "rb"

    def __init__(self, file: FilePlan, threads: int | None) -> None:
        self.size = file.size
        self._position = 0
        self._threads = threads
        self._lock = threading.RLock()
        self._data = Seeker(file.table)
        self._watch = Watch([file.table])
        self._header = memoryview(file.header)
        if file.checksums:
            with capped(threads):
                digests = transfer(file.table, Target(), hashed=True)
            self._header = memoryview(file.header_with(digests))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file.")

    def tell(self) -> int:
        self._check_open()
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._lock:
            origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.tell(), io.SEEK_END: self.size}
            if whence not in origins or (position := origins[whence] + operator.index(offset)) < 0:
                raise ValueError(f"Cannot seek to {offset} with whence={whence}.")
            if len(self._header) <= position < self.size:
                self._data.check_reachable(position - len(self._header))
            self._position = position
            return position

    def _at(self, position: int) -> memoryview:
        """Some bytes from there, which is before the end. They last until the next call."""
        offset = position - len(self._header)
        if offset < 0:
            return self._header[position:]
        if (held := self._data.held_at(offset)) is None:
            with capped(self._threads):
                self._data.move_to(offset)
            held = self._data.held_at(offset)
        assert held is not None
        return held

    def _left(self, size: int | None) -> int:
        left = max(0, self.size - self.tell())
        return left if size is None or size < 0 else min(size, left)

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")
        with self._lock:
            done, size = 0, self._left(len(out))
            while done < size:
                part = self._at(self._position + done)[: size - done]
                out[done : done + len(part)] = part
                done += len(part)
            return self._advance(size)

    def read(self, size: int | None = -1) -> bytes:
        with self._lock:
            size = self._left(size)
            first = self._at(self._position) if size else memoryview(b"")
            if size <= len(first):
                data = bytes(first[:size])
                self._advance(size)
                return data
            whole = io.BytesIO(bytes(size))  # which lends its bytes, and gives them up uncopied
            self.readinto(whole.getbuffer())
            return whole.getvalue()

    def _advance(self, size: int) -> int:
        self._position += size
        if size and self._position == self.size:
            self._position -= size
            self._watch.check()  # before the last byte, so that a mixed file is never whole
            self._position += size
        return size

    def read1(self, size: int = -1) -> bytes:
        return self.read(_AHEAD_BYTES if size < 0 else size)

    def readline(self, size: int | None = -1) -> bytes:
        """The inherited one takes a call for each byte."""
        with self._lock:
            line, size = bytearray(), self._left(size)
            while len(line) < size and not line.endswith(b"\n"):
                ahead = bytes(self._at(self._position)[: min(_AHEAD_BYTES, size - len(line))])
                line += self.read(ahead.find(b"\n") + 1 or len(ahead))
            return bytes(line)

    def close(self) -> None:
        if hasattr(self, "_data"):
            with self._lock:
                self._data.close()
                del self._data
        super().close()
