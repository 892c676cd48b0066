"""`Tensor`, which every source makes, every transform wraps and the writer consumes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.format import packing
from tensorkeep.format.dtypes import UNSUPPORTED, Array, Shape, Spec
from tensorkeep.format.records import View
from tensorkeep.format.strides import significant
from tensorkeep.storage.source import CHUNK_BYTES
from tensorkeep.tensor.blocks import blocks_of, regroup


class Place(NamedTuple):
    """Where a tensor's elements lie. Two with the same place and spec are the same tensor."""

    space: Hashable  # main memory, a device or a source, and how its bytes are to be read
    address: int  # in bits, since F4 and F6 start within a byte
    strides: Shape  # in bits

    def key(self, spec: Spec) -> Hashable:
        return (
            self.space,
            self.address,
            spec.type,
            spec.shape,
            significant(spec.shape, self.strides),
        )


class Reindex(NamedTuple):
    """Take `ranges` of each axis, then order the axes as `axes`: any slice, flip or transpose."""

    ranges: tuple[range, ...]
    axes: tuple[int, ...]

    @staticmethod
    def of(
        shape: Shape, slices: dict[int, slice] | None = None, axes: Shape | None = None
    ) -> Reindex:
        ranges = tuple(range(n)[(slices or {}).get(i, slice(None))] for i, n in enumerate(shape))
        return Reindex(ranges, tuple(range(len(shape))) if axes is None else axes)

    @property
    def shape(self) -> Shape:
        return tuple(len(self.ranges[axis]) for axis in self.axes)

    def apply(self, array: Array) -> Array:
        slices = [
            slice(r[0], r.stop if r.stop >= 0 else None, r.step) if r else slice(0)
            for r in self.ranges
        ]
        return array[(*slices, ...)].transpose(self.axes)


class Tensor:
    """Immutable, and safe to share among threads. A subclass defines `blocks` or `array`."""

    spec: Spec
    inputs: tuple[Tensor, ...] = ()
    calls_user_code = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    def array(self) -> Array:
        """All the values: a view where that is possible."""
        return self.copy()

    def copy(self) -> Array:
        """All the values, in a new C-order array."""
        out = np.empty(self.spec.shape, self.spec.dtype)
        flat = out.reshape(-1)
        done = 0
        for block in self.blocks(self.block_size()):
            flat[done : done + block.size] = block
            done += block.size
        return out

    def blocks(self, limit: int) -> Iterator[Array]:
        """The values in blocks of at most `limit`. Run it to its end: that is where checks fail."""
        yield from blocks_of(self.array(), limit)
        self.release()

    def block_size(self) -> int:
        return CHUNK_BYTES // self.spec.type.itemsize

    def chunks(self) -> Iterator[Array]:
        """The bytes that a file stores, as blocks of uint8."""
        dtype = self.spec.type
        if dtype.bits >= 8:
            for block in self.blocks(self.block_size()):
                yield block.view(np.uint8)
            return
        if not self.spec.fills_bytes():
            raise ValueError(f"A tensor of {self.spec} does not fill whole bytes. Pad or cast it.")
        size = CHUNK_BYTES // 8  # packing makes several temporaries
        for block in regroup(self.blocks(size), size):
            yield packing.pack(block, dtype)

    def raw(self) -> Array:
        """All of `chunks()` in one array."""
        data = bytearray()
        for chunk in self.chunks():
            data += chunk.data
        return np.frombuffer(data, np.uint8)

    def release(self) -> None:
        """Let go of the mapped pages behind `array()`."""
        for tensor in self.inputs:
            tensor.release()

    def reindex(self, how: Reindex) -> Tensor:
        """Subclasses pass this down to their inputs where they can, so that less is read."""
        return Reindexed(self, how)

    def place(self) -> Place | None:
        return None

    def key(self) -> Hashable:
        """Equal for two tensors only if their values must be."""
        place = self.place()
        return self if place is None else place.key(self.spec)

    def view_of(self) -> tuple[Hashable, View] | None:
        """The key of the tensor that a file recorded this one as a view of, and how."""
        return None

    def check(self) -> int:
        """Compare the source's bytes with its recorded checksums, and say how many there are."""
        return sum(tensor.check() for tensor in self.inputs)

    def checked_chunks(self) -> Iterator[Array]:
        self.check()
        return self.chunks()

    def checked_array(self) -> Array:
        self.check()
        return self.array()

    def tree(self) -> Iterator[Tensor]:
        yield self
        for tensor in self.inputs:
            yield from tensor.tree()


class Reindexed(Tensor):
    """A slice or transpose of a tensor that only comes whole."""

    def __init__(self, whole: Tensor, how: Reindex) -> None:
        self.spec = Spec(whole.spec.type, how.shape)
        self.inputs = (whole,)
        self._how = how

    def array(self) -> Array:
        return self._how.apply(self.inputs[0].array())

    def key(self) -> Hashable:
        return self._how, self.inputs[0].key()


class Unreadable(Tensor):
    """A tensor of a kind that cannot be read. It is listed, so that it is never silently lost."""

    def __init__(self, message: str) -> None:
        self.spec = Spec(UNSUPPORTED, ())
        self._message = f"{message} To take the others, leave it out with select(exclude=...)."

    def error(self) -> UnsupportedError:
        return UnsupportedError(self._message)

    def array(self) -> Array:
        raise self.error()

    def chunks(self) -> Iterator[Array]:
        raise self.error()


def readable(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Unreadable):
        raise tensor.error()
    return tensor


def strided(flat: Array, offset: int, shape: Shape, strides: Shape) -> Array:
    """A view of a contiguous array, in elements. numpy checks the bounds."""
    if 0 in shape:
        return flat.reshape(-1)[:0].reshape(shape)
    size = flat.itemsize
    steps = [stride * size for stride in significant(shape, strides)]
    return np.ndarray(shape, flat.dtype, flat, offset * size, steps)


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
