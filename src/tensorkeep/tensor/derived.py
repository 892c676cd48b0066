"""Tensors that are computed from others, a block at a time."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from math import prod

import numpy as np

from tensorkeep.format.dtypes import Array, Spec
from tensorkeep.format.records import View
from tensorkeep.storage import threads
from tensorkeep.tensor.base import Place, Reindex, Tensor
from tensorkeep.tensor.blocks import cut, regroup
from tensorkeep.tensor.rounding import Converter

# Small enough that the range check leaves the values in cache for the conversion.
_CAST_TILE = 1 << 17


class Cast(Tensor):
    def __init__(self, source: Tensor, converter: Converter) -> None:
        self.spec = Spec(converter.target, source.shape)
        self.inputs = (source,)
        self._converter = converter

    def key(self) -> Hashable:
        return self.spec.type, self._converter.saturate, self.inputs[0].key()

    def reindex(self, how: Reindex) -> Tensor:
        return Cast(self.inputs[0].reindex(how), self._converter)

    def blocks(self, limit: int) -> Iterator[Array]:
        source = self.inputs[0]
        limit = min(limit, source.block_size())
        buffer = np.empty(min(limit, self.spec.size), self.spec.dtype)
        for block in source.blocks(limit):
            self._convert(block, buffer[: block.size])
            yield buffer[: block.size]

    def _convert(self, block: Array, out: Array) -> None:
        def convert_tile(start: int) -> None:
            tile = slice(start, start + _CAST_TILE)
            self._converter.convert(block[tile], out[tile])

        threads.for_each(convert_tile, range(0, block.size, _CAST_TILE), threads.cores())


class Concatenated(Tensor):
    def __init__(self, parts: Sequence[Tensor], axis: int) -> None:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        self.spec = Spec(parts[0].spec.type, tuple(shape))
        self.inputs = tuple(parts)
        self._axis = axis

    def key(self) -> Hashable:
        return "concat", self._axis, *[part.key() for part in self.inputs]

    def reindex(self, how: Reindex) -> Tensor:
        wanted = how.ranges[self._axis]
        rising = wanted if wanted.step > 0 else wanted[::-1]
        parts = []
        start = 0
        for part in self.inputs:
            stop = start + part.shape[self._axis]
            before, until = (len(range(rising.start, edge, rising.step)) for edge in (start, stop))
            own = rising[before:until] if wanted.step > 0 else rising[before:until][::-1]
            ranges = list(how.ranges)
            ranges[self._axis] = range(own.start - start, own.stop - start, own.step)
            parts.append(part.reindex(Reindex(tuple(ranges), how.axes)))
            start = stop
        return Concatenated(parts if wanted.step > 0 else parts[::-1], how.axes.index(self._axis))

    def blocks(self, limit: int) -> Iterator[Array]:
        """Seen as rows, one for each index before the axis, the parts lie side by side."""
        parts = [part for part in self.inputs if part.spec.size]
        rows = prod(self.shape[: self._axis])
        widths = [prod(part.shape[self._axis :]) for part in parts]
        if rows == 1 or len(parts) < 2:
            for part in parts:
                yield from part.blocks(limit)
        elif sum(widths) <= limit:
            sizes = [limit // sum(widths) * width for width in widths]
            streams = [regroup(p.blocks(n), n) for p, n in zip(parts, sizes, strict=True)]
            for pieces in zip(*streams, strict=True):
                columns = [p.reshape(-1, width) for p, width in zip(pieces, widths, strict=True)]
                yield np.concatenate(columns, axis=1).reshape(-1)
        else:
            share = max(1, limit // len(parts))
            streams = [cut(p.blocks(share), width) for p, width in zip(parts, widths, strict=True)]
            for _ in range(rows):
                for stream, left in zip(streams, widths, strict=True):
                    while left:
                        piece = next(stream)
                        left -= piece.size
                        yield piece
            for stream in streams:
                next(stream, None)


class _Same(Tensor):
    """The same tensor, read in another way."""

    def __init__(self, inner: Tensor) -> None:
        self.spec = inner.spec
        self.inputs = (inner,)

    def key(self) -> Hashable:
        return self.inputs[0].key()

    def place(self) -> Place | None:
        return self.inputs[0].place()

    def view_of(self) -> tuple[Hashable, View] | None:
        return self.inputs[0].view_of()

    def reindex(self, how: Reindex) -> Tensor:
        return type(self)(self.inputs[0].reindex(how))

    def blocks(self, limit: int) -> Iterator[Array]:
        return self.inputs[0].blocks(limit)

    def chunks(self) -> Iterator[Array]:
        return self.inputs[0].chunks()

    def checked_chunks(self) -> Iterator[Array]:
        return self.inputs[0].checked_chunks()


class Copied(_Same):
    """Never gives a view."""


class Verified(_Same):
    """Checks the recorded checksums on the way."""

    def array(self) -> Array:
        return self.inputs[0].checked_array()

    def raw(self) -> Array:
        self.check()
        return self.inputs[0].raw()

    def blocks(self, limit: int) -> Iterator[Array]:
        self.check()
        return super().blocks(limit)

    def chunks(self) -> Iterator[Array]:
        return self.checked_chunks()
