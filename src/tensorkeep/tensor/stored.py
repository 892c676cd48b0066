"""A tensor whose elements lie in a source, at any offset and strides."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import pairwise

import numpy as np

from tensorkeep.format import packing
from tensorkeep.format.dtypes import Array, Shape, Spec, byteswapped
from tensorkeep.format.records import View
from tensorkeep.format.strides import c_strides, is_contiguous, significant, span
from tensorkeep.storage.source import CHUNK_BYTES, Source
from tensorkeep.tensor.base import Place, Reindex, Tensor, strided
from tensorkeep.tensor.blocks import boxes, copy_into
from tensorkeep.tensor.checksum import Checksum, stream

# What stands between the stored bytes and the values.
SWAP, CONJ, NEG = 1, 2, 4


class Stored(Tensor):
    """`start` is in bytes; `offset` and `strides` are in elements from there, and in bounds."""

    def __init__(
        self,
        source: Source,
        start: int,
        spec: Spec,
        offset: int = 0,
        strides: Shape | None = None,
        fixes: int = 0,
        checksum: Checksum | None = None,
    ) -> None:
        self.source = source
        self.start = start
        self.spec = spec
        self.offset = offset if spec.size else 0
        self.contiguous = strides is None or not spec.size or is_contiguous(spec.shape, strides)
        self._strides = None if self.contiguous else strides
        self.fixes = fixes
        self.checksum = checksum
        self._view_of: tuple[Hashable, View] | None = None

    @property
    def strides(self) -> Shape:
        return self._strides or c_strides(self.spec.shape)

    def _with(self, offset: int, shape: Shape, strides: Shape) -> Stored:
        spec = Spec(self.spec.type, shape)
        return Stored(self.source, self.start, spec, offset, strides, self.fixes, self.checksum)

    def recorded_view(self, view: View) -> Stored:
        tensor = self._with(*view)
        tensor._view_of = self.key(), view
        return tensor

    def view_of(self) -> tuple[Hashable, View] | None:
        return self._view_of

    def reindex(self, how: Reindex) -> Stored:
        pairs = list(zip(how.ranges, self.strides, strict=True))
        offset = self.offset + sum(r.start * stride for r, stride in pairs)
        return self._with(
            offset, how.shape, tuple(pairs[a][0].step * pairs[a][1] for a in how.axes)
        )

    def place(self) -> Place:
        bits = self.spec.type.bits
        strides = tuple([stride * bits for stride in self.strides])
        return Place((self.source, self.fixes), self.start * 8 + self.offset * bits, strides)

    def key(self) -> Hashable:
        spec = self.spec
        strides = self._strides and significant(spec.shape, self._strides)
        address = self.start * 8 + self.offset * spec.type.bits
        return self.source, self.fixes, address, spec.type, spec.shape, strides

    def byte_range(self) -> tuple[int, int] | None:
        """The start and size of the stored bytes, if a safetensors file would hold the same."""
        bit = self.offset * self.spec.type.bits
        if self.contiguous and not self.fixes and not bit % 8 and self.spec.fills_bytes():
            return self.start + bit // 8, self.spec.nbytes
        return None

    def array(self) -> Array:
        spec = self.spec
        if spec.size and spec.type.bits >= 8 and not self.fixes:
            low, high = self._span()
            data = self.source.view(*self._bytes(low, high))
            if data is not None:
                flat = data.view(spec.dtype)
                if self.contiguous:
                    return flat.reshape(spec.shape)
                return strided(flat, self.offset - low, spec.shape, self.strides)
        # A copy stands in for a view, so in that mode it is read-only too.
        array = self.copy()
        array.setflags(write=self.source.mode != "view")
        return array

    def copy(self) -> Array:
        out = np.empty(self.spec.shape, self.spec.dtype)
        if out.size:
            plain = self.byte_range()
            if plain and self.spec.type.bits >= 8:
                self.source.read_into(plain[0], out.reshape(-1).view(np.uint8))
            else:
                self._gather(out, self.offset)
        return out

    def blocks(self, limit: int) -> Iterator[Array]:
        spec = self.spec
        if self.contiguous:
            end = self.offset + spec.size
            for low in range(self.offset, end, limit):
                high = min(end, low + limit)
                yield self._flat(low, high)
                self.source.release(*self._bytes(low, high))
        elif self._is_transposed():
            # Each block would touch the whole range, so hold it rather than read it many times.
            yield from super().blocks(limit)
        else:
            for box in boxes(spec.shape, limit):
                slices = {axis: part for axis, part in enumerate(box) if part is not ...}
                yield self.reindex(Reindex.of(spec.shape, slices)).copy().reshape(-1)

    def _is_transposed(self) -> bool:
        """Whether a block's worth of consecutive values is spread over more than a chunk."""
        steps = [
            abs(s) * self.spec.type.itemsize
            for n, s in zip(self.shape, self.strides, strict=True)
            if n > 1 and s
        ]
        return any(outer < inner for outer, inner in pairwise(steps)) and not (
            steps[0] == max(steps) and steps[0] <= CHUNK_BYTES
        )

    def chunks(self) -> Iterator[Array]:
        plain = self.byte_range()
        return stream(self.source, *plain) if plain else super().chunks()

    def raw(self) -> Array:
        plain = self.byte_range()
        return self.source.fetch(*plain) if plain else super().raw()

    def release(self) -> None:
        if self.spec.size:
            self.source.release(*self._bytes(*self._span()))

    def check(self) -> int:
        if self.checksum is None:
            return 0
        self.checksum.check()
        return 1

    def _own_checksum(self) -> Checksum | None:
        """The checksum, if it covers exactly the bytes that a read gives: then one read will do."""
        known = self.checksum
        if known and not self.source.editable and self.byte_range() == (known.start, known.size):
            return known
        return None

    def checked_chunks(self) -> Iterator[Array]:
        known = self._own_checksum()
        return known.watch(self.chunks()) if known else super().checked_chunks()

    def checked_array(self) -> Array:
        known = self._own_checksum()
        if not known or self.spec.type.bits < 8 or self.source.view(known.start, 0) is not None:
            return super().checked_array()
        array = self.array()
        list(known.watch([array.reshape(-1).view(np.uint8)]))
        return array

    def _span(self) -> tuple[int, int]:
        if self.contiguous:
            return self.offset, self.offset + self.spec.size
        return span(self.offset, self.spec.shape, self.strides)

    def _bytes(self, low: int, high: int) -> tuple[int, int]:
        """The start and size of the whole groups of bytes that hold elements `low` to `high`."""
        bits = self.spec.type.bits
        group = packing.group(self.spec.type)
        first, last = low // group * group, -(-high // group) * group
        return self.start + first * bits // 8, (last - first) * bits // 8

    def _flat(self, low: int, high: int) -> Array:
        dtype = self.spec.type
        data = self.source.fetch(*self._bytes(low, high))
        if dtype.bits < 8:
            return packing.unpack(data, dtype)[low % packing.group(dtype) :][: high - low]
        values = data.view(dtype.numpy)
        if self.fixes & SWAP:
            values = byteswapped(values)
        if self.fixes & CONJ:
            values = np.conjugate(values)
        if self.fixes & NEG:
            values = np.negative(values)
        return values

    def _gather(self, out: Array, offset: int) -> None:
        """Fill `out` by reads of at most a chunk, which skip the gaps that are worth skipping."""
        shape, strides, itemsize = out.shape, self.strides, out.itemsize
        low, high = span(offset, shape, strides)
        if high - low > 1:
            axis = max((a for a, n in enumerate(shape) if n > 1), key=lambda a: abs(strides[a]))
            length, stride = shape[axis], abs(strides[axis])
            one = high - low - (length - 1) * stride
            sparse = (stride - one) * itemsize > self.source.gap
            if sparse or (high - low) * itemsize > CHUNK_BYTES:
                step = 1 if sparse else max(1, min(CHUNK_BYTES // itemsize // stride, length // 2))
                for i in range(0, length, step):
                    part = out[(*[slice(None)] * axis, slice(i, i + step))]
                    self._gather(part, offset + i * strides[axis])
                return
        copy_into(out, strided(self._flat(low, high), offset - low, shape, strides))
        self.source.release(*self._bytes(low, high))
