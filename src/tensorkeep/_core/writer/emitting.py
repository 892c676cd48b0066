"""A planned file's bytes, into a sink."""

from __future__ import annotations

from collections.abc import Sequence

from ..header.dtypes import Array
from ..messages import quoted
from ..storage.sinks import Chunk, Sink
from ..tensor.table import Table
from ..tensor.transfer import Job, Meter, Piece, Target, transfer
from ..tensor.user_code import sharing
from .plan import FilePlan


class IntoSink(Target):
    """The rows laid end to end in a file, from `start`."""

    def __init__(self, sink: Sink, start: int) -> None:
        self._sink = sink
        self._start = start

    def room(self, piece: Piece, position: int) -> Sequence[Array] | None:
        memory = self._sink.memory(self._start + position, piece.size)
        return None if memory is None else [memory]

    def put(self, job: Job, chunks: Sequence[Chunk]) -> None:
        self._sink.write(self._start + job.position, chunks)

    def is_ordered(self) -> bool:
        return not self._sink.is_positioned()


def emit(file: FilePlan, sink: Sink, meter: Meter | None = None, hashed: bool = False) -> list[str]:
    """Write a file. With checksums or `hashed`, return the SHA-256 of each of its tensors."""
    header, expected = file.header, None
    if file.checksums and not sink.can_rewind():
        with sharing(None):
            expected = transfer(file.table, Target(), hashed=True)
        header = file.header_with(expected)
    sink.reserve(file.size)
    sink.write(0, [header])
    if meter:
        meter.add(len(header))
    with sharing(file.results):
        digests = transfer(file.table, IntoSink(sink, len(header)), meter, hashed or file.checksums)
    if file.checksums and expected is None:
        sink.write(0, [file.header_with(digests)])
    elif file.checksums and expected and digests != expected:
        name = next(n for n, a, b in zip(file.table, digests, expected, strict=True) if a != b)
        raise ValueError(
            f"Tensor {quoted(name)} gave other values the second time, so its checksum is wrong. A "
            "stream that cannot seek takes two passes: make it deterministic, or save to a path."
        )
    return digests


def digests(table: Table) -> dict[str, str]:
    return dict(zip(table, transfer(table, Target(), hashed=True), strict=True))
