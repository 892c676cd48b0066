"""A planned file's bytes, into a sink."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from tensorkeep.errors import quoted
from tensorkeep.format.dtypes import BY_CODE, Spec
from tensorkeep.storage.sinks import Sink
from tensorkeep.storage.source import Source
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.checksum import sha256
from tensorkeep.tensor.stored import Stored
from tensorkeep.tensor.values import USER_CODE
from tensorkeep.write.intake import Item, lazy
from tensorkeep.write.plan import FilePlan

Progress = Callable[[int, int], object]
Advance = Callable[[int], object]
Row = tuple[str, Item, Spec]

_SMALL = 32 << 10  # below this, copying into a batch costs less than a system call
_BATCH = 512 << 10


def advancing(progress: Progress | None, total: int, done: int = 0) -> Advance:
    """Adds up steps, and reports each sum to `progress`."""

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress is not None:
            progress(done, total)

    return advance


def emit(file: FilePlan, sink: Sink, advance: Advance | None = None) -> None:
    """Write the file. `advance(n)` is told of every n bytes."""
    header, expected = file.header, None
    if file.checksums and not sink.can_rewind():
        expected = _write_hashed(file, lambda chunk: None)
        header = file.header_with(expected)
    sink.reserve(file.size)
    out = _Batcher(sink, advance)
    out.add(header)
    if not file.checksums:
        write_data(file, out)
        out.flush()
        return
    digests = _write_hashed(file, out.add_chunk)
    out.flush()
    if expected is None:
        sink.rewrite_start(file.header_with(digests))
    elif digests != expected:
        name = next(
            n for n, a, b in zip(file.batch.names, digests, expected, strict=True) if a != b
        )
        raise ValueError(
            f"Tensor {quoted(name)} gave other values the second time, so its checksum is wrong. A "
            "stream that cannot seek takes two passes: make it deterministic, or save to a path."
        )


def write_data(file: FilePlan, out: _Batcher) -> None:
    rows: Iterable[Row] = zip(*file.batch, strict=True)
    if Stored in set(map(type, file.batch.items)):
        rows = joined(rows)
    for name, item, spec in rows:
        # The fast path: a small contiguous array is its own bytes.
        if (
            type(item) is np.ndarray
            and spec.nbytes < _SMALL
            and spec.type.bits >= 8
            and item.flags.c_contiguous
        ):
            out.pending.append(item)
            out.size += spec.nbytes
            if out.size >= _BATCH:
                out.flush()
        else:
            consume(lazy(item, name), out.add_chunk, before_user_code=out.flush)


def joined(rows: Iterable[Row]) -> Iterator[Row]:
    """A fast path: tensors that lie side by side in their source, as one run of bytes."""
    source, start, size = None, 0, 0
    for row in rows:
        item = row[1]
        if type(item) is not Stored or not (plain := item.byte_range()):
            yield from _run(source, start, size)
            source = None
            yield row
        elif item.source is source and plain[0] == start + size:
            size += plain[1]
        else:
            yield from _run(source, start, size)
            source, (start, size) = item.source, plain
    yield from _run(source, start, size)


def _run(source: Source | None, start: int, size: int) -> Iterator[Row]:
    if source is not None:
        spec = Spec(BY_CODE["U8"], (size,))
        yield "", Stored(source, start, spec), spec


def _write_hashed(file: FilePlan, write: Callable[[Any], object]) -> list[str]:
    digests = []
    for name, item in zip(file.batch.names, file.batch.items, strict=True):
        state = sha256()
        consume(lazy(item, name), state.update, write, checked=True)
        digests.append(state.hexdigest())
    return digests


def consume(
    tensor: Tensor,
    *takers: Callable[[Any], object],
    checked: bool = False,
    before_user_code: Callable[[], object] = lambda: None,
) -> None:
    """Give each chunk of a tensor to each taker."""
    theirs = any(part.calls_user_code for part in tensor.tree())
    if theirs:
        before_user_code()
    with USER_CODE() if theirs else nullcontext():
        for chunk in tensor.checked_chunks() if checked else tensor.chunks():
            for take in takers:
                take(chunk)


class _Batcher:
    """Joins small pieces into large writes."""

    def __init__(self, sink: Sink, advance: Advance | None) -> None:
        self.pending: list[Any] = []
        self.size = 0
        self._sink = sink
        self._advance = advance

    def add(self, data: bytes) -> None:
        self.pending.append(data)
        self.size += len(data)
        if self.size >= _BATCH:
            self.flush()

    def add_chunk(self, chunk: Any) -> None:
        if chunk.size < _SMALL:
            self.add(chunk.tobytes())  # copied, since its memory may be reused
        else:
            self.flush()
            self._write(chunk.data)

    def flush(self) -> None:
        if self.pending:
            data = b"".join(self.pending)
            self.pending, self.size = [], 0
            self._write(memoryview(data))

    def _write(self, data: memoryview) -> None:
        self._sink.write(data)
        if self._advance:
            self._advance(len(data))
