"""Tensors whose elements lie somewhere: in a source, or in a caller's array."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ..concurrency import CALLERS_MEMORY
from ..header import dtypes
from ..header.dtypes import Array, Shape, Spec, byteswapped, unsupported_dtype
from ..header.records import View
from ..header.strides import c_strides, is_contiguous, significant, span
from ..storage.kernel import address_of
from ..storage.source import CHUNK_BYTES, Range, Source
from .base import Extent, Footprint, Reindex, Tensor, graph_of, strided
from .blocks import copy_into
from .checksum import Checksum

# Adjustments: what stands between the stored bytes and the values.
SWAP, CONJ, NEG = 1, 2, 4


def key_of_bytes(source: Source, offset: int, spec: Spec) -> Hashable:
    """The key of a tensor that is just bytes, without making the tensor."""
    return id(source), 0, offset * 8, spec.element.code, spec.shape, None


class Stored(Tensor):
    """`start` is in bytes; `offset` and `strides` are in elements from there, and in bounds."""

    def __init__(
        self,
        source: Source,
        start: int,
        spec: Spec,
        offset: int = 0,
        strides: Shape | None = None,
        adjustments: int = 0,
        checksum: Checksum | None = None,
    ) -> None:
        self.source = source
        self.start = start
        self.spec = spec
        self.offset = offset if spec.size else 0
        self.contiguous = strides is None or not spec.size or is_contiguous(spec.shape, strides)
        self._strides = None if self.contiguous else strides
        self.adjustments = adjustments
        self.checksum = checksum
        self.needs = source.needs
        self._view_of: tuple[Stored, View] | None = None

    @property
    def strides(self) -> Shape:
        return self._strides or c_strides(self.spec.shape)

    def _with(self, offset: int, shape: Shape, strides: Shape) -> Stored:
        spec = Spec(self.spec.element, shape)
        return Stored(
            self.source, self.start, spec, offset, strides, self.adjustments, self.checksum
        )

    def recorded_view(self, view: View) -> Stored:
        tensor = self._with(*view)
        tensor._view_of = self, view
        return tensor

    def base(self) -> Stored:
        """The tensor that it is a recorded view of, or else itself."""
        return self._view_of[0] if self._view_of else self

    def view_of(self) -> tuple[Hashable, View] | None:
        return self._view_of and (self._view_of[0].key(), self._view_of[1])

    def reindex(self, how: Reindex) -> Stored:
        pairs = list(zip(how.ranges, self.strides, strict=True))
        offset = self.offset + sum([r.start * stride for r, stride in pairs])
        strides = tuple([pairs[axis][0].step * pairs[axis][1] for axis in how.axes])
        return self._with(offset, how.shape, strides)

    def footprint(self) -> Footprint:
        bits = self.spec.element.bits
        strides = tuple([stride * bits for stride in self.strides])
        space = id(self.source), self.adjustments
        return Footprint(space, self.start * 8 + self.offset * bits, strides)

    def key(self) -> Hashable:
        spec = self.spec
        strides = self._strides and significant(spec.shape, self._strides)
        address = self.start * 8 + self.offset * spec.element.bits
        return id(self.source), self.adjustments, address, spec.element.code, spec.shape, strides

    def extent(self) -> Extent | None:
        bit = self.offset * self.spec.element.bits
        if self.contiguous and not self.adjustments and not bit % 8 and self.spec.fills_bytes():
            return Extent(self.source, self.start + bit // 8, self.spec.nbytes, self.checksum)
        return None

    def view(self) -> Array | None:
        return self._over(self.source.view)

    def borrow(self) -> Array | None:
        # A strided view could make far more of the map resident than it holds.
        return self._over(self.source.borrow) if self.contiguous else None

    def _over(self, bytes_at: Callable[[int, int], Array | None]) -> Array | None:
        spec = self.spec
        if not spec.size or spec.element.bits < 8 or self.adjustments:
            return None
        low, high = self._span()
        data = bytes_at(*self._bytes(low, high))
        if data is None:
            return None
        if self.contiguous:
            return np.ndarray(spec.shape, spec.dtype, data)
        return strided(data.view(spec.dtype), self.offset - low, spec.shape, self.strides)

    def release(self) -> None:
        self.source.release(*self.covering()[1:])

    def copies_are_read_only(self) -> bool:
        return self.source.mode == "view"

    def is_scattered(self) -> bool:
        itemsize = self.spec.element.itemsize
        steps = [
            abs(s) * itemsize for n, s in zip(self.shape, self.strides, strict=True) if n > 1 and s
        ]
        return any(outer < inner for outer, inner in pairwise(steps)) and not (
            steps[0] == max(steps) and steps[0] <= CHUNK_BYTES
        )

    def read_into(self, out: Array) -> None:
        if not out.size:
            return
        extent = self.extent()
        if extent and self.spec.element.bits >= 8 and out.flags.c_contiguous:
            self.source.read_into(extent.offset, [out])
            return
        strides = self.strides
        held = (
            self.spec.element.bits >= 8 and self.source.prefetched(*self.covering()[1:]) is not None
        )
        reads = [((...,), self.offset, self.shape)] if held else self._reads()
        for box, offset, shape in reads:
            low, high = span(offset, shape, strides)
            copy_into(out[box], strided(self._flat(low, high), offset - low, shape, strides))
            self.source.release(*self._bytes(low, high))
        if self.adjustments & SWAP:
            copy_into(out, byteswapped(out))
        if self.adjustments & CONJ:
            np.conjugate(out, out=out)
        if self.adjustments & NEG:
            np.negative(out, out=out)

    def covering(self) -> Range:
        """The one range of the source that holds all of it."""
        return self.source, *self._bytes(*self._span())

    def ranges(self) -> list[Range]:
        """What `read_into` reads."""
        if self.contiguous:
            return [self.covering()]
        strides = self.strides
        return [
            (self.source, *self._bytes(*span(offset, shape, strides)))
            for _, offset, shape in self._reads()
        ]

    def _reads(
        self, box: list[range] | None = None, offset: int | None = None
    ) -> Iterator[tuple[tuple[Any, ...], int, Shape]]:
        """Boxes, with their offsets and shapes, that span a chunk at most and no large gap."""
        box = list(map(range, self.shape)) if box is None else box
        offset = self.offset if offset is None else offset
        shape, strides, itemsize = tuple(map(len, box)), self.strides, self.spec.element.itemsize
        low, high = span(offset, shape, strides)
        if high - low > 1:
            axis = max((a for a, n in enumerate(shape) if n > 1), key=lambda a: abs(strides[a]))
            length, stride = shape[axis], abs(strides[axis])
            one = high - low - (length - 1) * stride
            sparse = (stride - one) * itemsize > self.source.gap
            if sparse or (high - low) * itemsize > CHUNK_BYTES:
                step = 1 if sparse else max(1, min(CHUNK_BYTES // itemsize // stride, length // 2))
                for i in range(0, length, step):
                    part = [*box[:axis], box[axis][i : i + step], *box[axis + 1 :]]
                    yield from self._reads(part, offset + i * strides[axis])
                return
        yield Reindex.box(box).slices(), offset, shape

    def _span(self) -> tuple[int, int]:
        if self.contiguous:
            return self.offset, self.offset + self.spec.size
        return span(self.offset, self.spec.shape, self.strides)

    def _bytes(self, low: int, high: int) -> tuple[int, int]:
        """The start and size of the whole groups of bytes that hold elements `low` to `high`."""
        bits = self.spec.element.bits
        group = dtypes.values_per_group(self.spec.element)
        first, last = low // group * group, -(-high // group) * group
        return self.start + first * bits // 8, (last - first) * bits // 8

    def _flat(self, low: int, high: int) -> Array:
        element = self.spec.element
        data = self.source.fetch(*self._bytes(low, high))
        if element.bits < 8:
            return dtypes.unpack(data, element)[low % dtypes.values_per_group(element) :][
                : high - low
            ]
        return data.view(element.numpy)


class InMemory(Tensor):
    """A numpy array of any strides and byte order."""

    needs = CALLERS_MEMORY

    def __init__(self, array: Array, name: str) -> None:
        element = dtypes.find(array.dtype)
        if element is None:
            raise unsupported_dtype(name, array.dtype)
        self.spec = Spec(element, array.shape)
        self._array = array
        self._name = name

    def reindex(self, how: Reindex) -> Tensor:
        return InMemory(how.apply(self._array), self._name)

    def read_into(self, out: Array) -> None:
        copy_into(out, self._array if self._array.dtype.isnative else byteswapped(self._array))

    def borrow(self) -> Array | None:
        return self._array if self._array.dtype.isnative else None

    def view(self) -> Array | None:
        if not self._array.dtype.isnative:
            return None
        view = self._array.view()
        view.flags.writeable = False
        return view

    def footprint(self) -> Footprint:
        array = self._array
        # F4 and F6 take a byte each here, so for them a byte counts as that many bits.
        scale = min(8, self.spec.element.bits)
        strides = tuple([stride * scale for stride in array.strides])
        return Footprint(("memory", array.dtype.isnative), address_of(array) * scale, strides)


def sources_of(*tensors: Tensor) -> set[Source]:
    """The files and buffers that these tensors are read from."""
    return {node.source for node in graph_of(*tensors) if isinstance(node, Stored)}
