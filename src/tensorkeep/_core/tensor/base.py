"""`Tensor`, the lazy tensor that every source makes, every transform wraps and `transfer` moves.

Nothing reads a large tensor in one go: `transfer` cuts it into boxes with `reindex`. Tensors form a
graph through `inputs`. It may be thousands of tensors deep, so nothing here recurses over it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..errors import UnsupportedError
from ..header.dtypes import UNSUPPORTED, Array, Shape, Spec
from ..header.records import View
from ..header.strides import significant
from ..messages import advice
from ..storage.source import Source
from .checksum import Checksum

Vertex = TypeVar("Vertex")


class Extent(NamedTuple):
    """The bytes of a tensor, exactly as a safetensors file would hold them."""

    source: Source
    offset: int
    size: int
    checksum: Checksum | None  # of these bytes, or of a larger range that holds them


class Footprint(NamedTuple):
    """Where a tensor's elements lie. Tensors with the same footprint and spec are tied."""

    space: Hashable  # main memory, a device or a source, and how its bytes are to be read
    address: int  # in bits, since F4 and F6 start within a byte
    strides: Shape  # in bits

    def key(self, spec: Spec) -> Hashable:
        strides = significant(spec.shape, self.strides)
        return self.space, self.address, spec.element.code, spec.shape, strides


class Reindex(NamedTuple):
    """Any slice, flip or transpose: take `ranges` of each axis, then reorder the axes as `axes`."""

    ranges: tuple[range, ...]
    axes: tuple[int, ...]

    @staticmethod
    def of(
        shape: Shape, slices: dict[int, slice] | None = None, axes: Shape | None = None
    ) -> Reindex:
        ranges = tuple(range(n)[(slices or {}).get(i, slice(None))] for i, n in enumerate(shape))
        return Reindex(ranges, tuple(range(len(shape))) if axes is None else axes)

    @staticmethod
    def box(ranges: Iterable[range]) -> Reindex:
        box = tuple(ranges)
        return Reindex(box, tuple(range(len(box))))

    @property
    def shape(self) -> Shape:
        return tuple([len(self.ranges[axis]) for axis in self.axes])

    def slices(self) -> tuple[Any, ...]:
        """An index that takes the ranges, and gives an array even of a scalar."""
        return (*map(as_slice, self.ranges), ...)

    def apply(self, array: Array) -> Array:
        part: Array = array[self.slices()]
        return part.transpose(self.axes)

    def then(self, how: Reindex) -> Reindex:
        ranges = list(self.ranges)
        for axis, part in zip(self.axes, how.ranges, strict=True):
            ranges[axis] = ranges[axis][as_slice(part)]
        return Reindex(tuple(ranges), tuple([self.axes[axis] for axis in how.axes]))

    def within(self, corner: Shape, shape: Shape) -> tuple[Shape, Reindex] | None:
        """Where a box of the whole lands in the result, and how to take it. None if it does not."""
        places, ranges = [], []
        for wanted, start, length in zip(self.ranges, corner, shape, strict=True):
            edges = (start, start + length) if wanted.step > 0 else (start + length - 1, start - 1)
            before, until = [len(range(wanted.start, edge, wanted.step)) for edge in edges]
            inner = wanted[before:until]
            if not inner:
                return None
            places.append(before)
            ranges.append(range(inner.start - start, inner.stop - start, inner.step))
        return tuple([places[axis] for axis in self.axes]), Reindex(tuple(ranges), self.axes)


def as_slice(part: range) -> slice:
    if not part:
        return slice(0)
    return slice(part.start, part.stop if part.stop >= 0 else None, part.step)


def box_at(corner: Shape, shape: Shape) -> tuple[Any, ...]:
    return (*[slice(i, i + n) for i, n in zip(corner, shape, strict=True)], ...)


class Tensor:
    """Base class of lazy tensors. They are immutable and thread-safe.

    A subclass must define the first group of members. The others have defaults that are correct.
    """

    # Required.

    spec: Spec  # the element type and the shape

    def reindex(self, how: Reindex) -> Tensor:
        """A slice, flip or transpose of this tensor, which reads no more than it must."""
        raise NotImplementedError

    def read_into(self, out: Array) -> None:
        """Fill `out`, which has this tensor's dtype and shape, and any strides."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    # The graph. Checksums, overlap checks, pickling and jobs follow `inputs`, and nothing else.

    inputs: tuple[Tensor, ...] = ()  # every tensor that this one's values come from
    needs = 0  # what reading it and its inputs requires: a set of the flags in `concurrency`
    nodes = 1  # the size of its graph, counted only until recursion would be unsafe
    checksum: Checksum | None = None  # one that its source records for the bytes behind it
    is_from_torch = False  # whether a caller gave it as a torch tensor

    def key(self) -> Hashable:
        """An ID of the tensor's contents. Tensors with equal IDs are tied, and stored once."""
        footprint = self.footprint()
        return id(self) if footprint is None else footprint.key(self.spec)

    def version(self) -> int | None:
        """How often a caller has changed its values in place, if its framework counts that."""
        return None

    # Zero-copy. Each returns None where it does not apply, and then `read_into` is used.

    def extent(self) -> Extent | None:
        """The range of a source that holds exactly the bytes that a file would store for it."""
        return None

    def view(self) -> Array | None:
        """The values without a copy, for a caller to keep."""
        return None

    def borrow(self) -> Array | None:
        """The values without a copy, to be read at once and then released."""
        return None

    def release(self) -> None:
        """Drop the memory-mapped pages behind `borrow`."""

    def footprint(self) -> Footprint | None:
        """Where its elements lie, which shows ties, views and overlaps."""
        return None

    def view_of(self) -> tuple[Hashable, View] | None:
        """If a file recorded it as a view: the key of the base, and where it lies in that."""
        return None

    def copies_are_read_only(self) -> bool:
        """Whether a copy stands in for a read-only view, and so must be read-only too."""
        return False

    # Hints for cutting it into jobs. They affect speed and memory, never values.

    @property
    def width(self) -> int:
        """The most bytes that a read holds in memory for each element."""
        return self.spec.element.itemsize

    def is_scattered(self) -> bool:
        """Whether each run of its values comes from all over its source, as in a transpose."""
        return False

    def least_box(self) -> int:
        """The fewest elements that are worth reading in one go."""
        return 1


class Unreadable(Tensor):
    """A tensor of a kind that cannot be read. It is listed, so that it is never silently lost."""

    def __init__(self, message: str) -> None:
        self.spec = Spec(UNSUPPORTED, ())
        self._message = f"{message} To take the others, leave it out with " + advice(
            "select(exclude=...).", "convert's --exclude."
        )

    def error(self) -> UnsupportedError:
        return UnsupportedError(self._message)

    def read_into(self, out: Array) -> None:
        raise self.error()


def readable(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Unreadable):
        raise tensor.error()
    return tensor


def inputs_first(
    roots: Iterable[Vertex], inputs: Callable[[Vertex], Iterable[Vertex]]
) -> Iterator[Vertex]:
    """Yield each node of a graph once, after its inputs. Pickling in this order never recurses."""
    seen = set()
    waiting: list[tuple[Any, Iterator[Vertex]]] = [(None, iter(roots))]
    while waiting:
        for node in waiting[-1][1]:
            if id(node) not in seen:
                seen.add(id(node))
                waiting.append((node, iter(inputs(node))))
                break
        else:
            done = waiting.pop()[0]
            if waiting:
                yield done


def graph_of(*roots: Tensor) -> Iterator[Tensor]:
    """Yield these tensors and all that they are made from, each once."""
    return inputs_first(roots, lambda tensor: tensor.inputs)


def strided(flat: Array, offset: int, shape: Shape, strides: Shape) -> Array:
    """A view of a contiguous array, in elements. numpy checks the bounds."""
    if 0 in shape:
        return flat.reshape(-1)[:0].reshape(shape)
    size = flat.itemsize
    steps = [stride * size for stride in significant(shape, strides)]
    return np.ndarray(shape, flat.dtype, flat, offset * size, steps)
