"""The three kinds of thing that a transfer reads: a range of a source, small arrays and a box."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ...concurrency import DISTANT, USER_CODE
from ...header import dtypes
from ...header.dtypes import Array
from ...storage.sinks import Chunk
from ...storage.source import CHUNK_BYTES, Range, Source, as_bytes
from ..base import Reindex, Tensor, graph_of, inputs_first
from ..stored import Stored
from ..user_code import boxed_inputs, current_session, session


class Piece:
    """Base class of `size` bytes of a table: rows `row` to `stop`, or one row's from `skip`."""

    __slots__ = ("row", "size", "skip", "stop")
    row: int
    stop: int
    skip: int
    size: int

    def read_into(self, room: Sequence[Array], pages: Pages) -> None:
        """Read the bytes into one C-order array, or into one for each row."""
        raise NotImplementedError

    def borrow(self, may_share: bool) -> Chunk | None:
        """The bytes without a read, if that is possible. Unless `may_share`, only as a copy."""
        raise NotImplementedError

    def release(self) -> None:
        """Drop the memory-mapped pages behind `borrow`."""

    def requests(self) -> list[Range]:
        """The ranges that reading will ask of an object store."""
        return []


class SourceRange(Piece):
    """Bytes that lie in a source just as the target wants them."""

    __slots__ = ("offset", "source")

    def __init__(self, row: int, stop: int, skip: int, size: int, source: Source, offset: int):
        self.row, self.stop, self.skip, self.size = row, stop, skip, size
        self.source, self.offset = source, offset

    def read_into(self, room: Sequence[Array], pages: Pages) -> None:
        view = self.source.borrow(self.offset, self.size) if len(room) == 1 else None
        if view is not None:
            pages.touch(self.source, self.offset, self.size)
            as_bytes(room[0])[:] = view
        elif self.size:
            self.source.read_into(self.offset, room)

    def borrow(self, may_share: bool) -> Chunk | None:
        return self.source.borrow(self.offset, self.size) if may_share else None

    def release(self) -> None:
        self.source.release(self.offset, self.size)

    def requests(self) -> list[Range]:
        return self.source.requests(self.offset, self.size)


class SmallArrays(Piece):
    """A caller's small C-order arrays, which one `join` copies faster than a loop could."""

    __slots__ = ("arrays",)

    def __init__(self, row: int, size: int, arrays: list[Array]) -> None:
        self.row, self.stop, self.skip, self.size = row, row + len(arrays), 0, size
        self.arrays = arrays

    def read_into(self, room: Sequence[Array], pages: Pages) -> None:
        room[0][:] = np.frombuffer(self.borrow(False), np.uint8)

    def borrow(self, may_share: bool) -> bytes:
        return b"".join(self.arrays)  # type: ignore[arg-type]


class TensorBox(Piece):
    """A box of any other tensor, or all of it if `box` is None. `packs` is the target's."""

    __slots__ = ("box", "packs", "whole")

    def __init__(
        self,
        row: int,
        skip: int,
        size: int,
        whole: Tensor,
        box: tuple[range, ...] | None,
        packs: bool,
    ) -> None:
        self.row, self.stop, self.skip, self.size = row, row + 1, skip, size
        self.whole, self.box, self.packs = whole, box, packs

    def tensor(self) -> Tensor:
        return self.whole if self.box is None else self.whole.reindex(Reindex.box(self.box))

    def read_into(self, room: Sequence[Array], pages: Pages) -> None:
        tensor, data = self.tensor(), as_bytes(room[0])
        packed = self.packs and tensor.spec.element.bits < 8
        out = np.ndarray(tensor.shape, tensor.dtype, None if packed else data)
        if not self.whole.needs & USER_CODE:
            tensor.read_into(out)
        elif self.box is None:
            with session([tensor]):
                tensor.read_into(out)
        else:  # its `JobGroup` has one session for all the boxes
            tensor.read_into(out)
            current_session().next_box()
        if packed:
            data[:] = dtypes.pack(out.reshape(-1), tensor.spec.element)

    def borrow(self, may_share: bool) -> Chunk | None:
        values = self.whole.borrow() if may_share and self.whole.spec.element.bits >= 8 else None
        if values is None or not values.flags.c_contiguous:
            return None
        return as_bytes(values)[self.skip :][: self.size]

    def requests(self) -> list[Range]:
        return requests_of(self.tensor(), self.box is None)


def boxed(tensor: Tensor) -> Iterator[Tensor]:
    """The part of a graph that a box narrows. A function's inputs are read whole, by themselves."""
    return inputs_first([tensor], boxed_inputs)


def requests_of(tensor: Tensor, is_whole: bool) -> list[Range]:
    """The ranges that reading a tensor, or a box of one, will ask of an object store."""
    return [
        request
        for node in (graph_of(tensor) if is_whole else boxed(tensor))
        if isinstance(node, Stored) and node.needs & DISTANT
        for source, offset, size in node.ranges()
        if source.prefetched(offset, size) is None
        for request in source.requests(offset, size)
    ]


class Pages:
    """Releases the memory-mapped pages behind small neighbouring reads with one system call."""

    source: Source | None = None
    low = high = 0

    def touch(self, source: Source, offset: int, size: int) -> None:
        low, high = min(self.low, offset), max(self.high, offset + size)
        if source is not self.source or high - low > 2 * CHUNK_BYTES:
            self.release()
            low, high = offset, offset + size
        self.source, self.low, self.high = source, low, high

    def release(self) -> None:
        if self.source is not None:
            self.source.release(self.low, self.high - self.low)
