"""`Tensor`, which every source makes, every transform wraps and `transfer` moves.

The contract:

    spec             the element type and the shape
    inputs           the tensors that it is made from
    key()            equal for two tensors only if their values must be
    reindex(how)     a slice, flip or transpose of it, which reads no more than it must
    extent()         where its bytes lie, if it is just bytes
    read_into(out)   fill an array of its dtype and shape

Nothing reads a large tensor in one go: `transfer` cuts it into boxes with `reindex`. A graph may be
thousands of tensors deep, so nothing here recurses over `inputs`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorkeep.errors import UnsupportedError, advice
from tensorkeep.format.dtypes import UNSUPPORTED, Array, Shape, Spec
from tensorkeep.format.records import View
from tensorkeep.format.strides import significant
from tensorkeep.storage.source import Source
from tensorkeep.tensor.checksum import Checksum

Vertex = TypeVar("Vertex")


class Extent(NamedTuple):
    """The bytes of a tensor, exactly as a safetensors file would hold them."""

    source: Source
    offset: int
    size: int
    checksum: Checksum | None  # of these bytes, or of a larger range that holds them


class Footprint(NamedTuple):
    """Where a tensor's elements lie. Two with the same place and spec are the same tensor."""

    space: Hashable  # main memory, a device or a source, and how its bytes are to be read
    address: int  # in bits, since F4 and F6 start within a byte
    strides: Shape  # in bits

    def key(self, spec: Spec) -> Hashable:
        strides = significant(spec.shape, self.strides)
        return self.space, self.address, spec.element.code, spec.shape, strides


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

    @staticmethod
    def box(ranges: Iterable[range]) -> Reindex:
        own = tuple(ranges)
        return Reindex(own, tuple(range(len(own))))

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
            own = wanted[before:until]
            if not own:
                return None
            places.append(before)
            ranges.append(range(own.start - start, own.stop - start, own.step))
        return tuple([places[axis] for axis in self.axes]), Reindex(tuple(ranges), self.axes)


def as_slice(part: range) -> slice:
    if not part:
        return slice(0)
    return slice(part.start, part.stop if part.stop >= 0 else None, part.step)


def box_at(corner: Shape, shape: Shape) -> tuple[Any, ...]:
    return (*[slice(i, i + n) for i, n in zip(corner, shape, strict=True)], ...)


class Tensor:
    """Immutable, and safe to share among threads."""

    spec: Spec
    inputs: tuple[Tensor, ...] = ()
    needs = 0  # what reading it, inputs and all, asks of the threads
    nodes = 1  # in its graph, counted until there are many
    verifies = False  # whether something in its graph must pass a checksum before it is read
    is_from_torch = False
    checksum: Checksum | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def width(self) -> int:
        """The most bytes that reading holds for each element."""
        return self.spec.element.itemsize

    def key(self) -> Hashable:
        footprint = self.footprint()
        return id(self) if footprint is None else footprint.key(self.spec)

    def reindex(self, how: Reindex) -> Tensor:
        raise NotImplementedError

    def extent(self) -> Extent | None:
        return None

    def read_into(self, out: Array) -> None:
        """`out` may have any strides."""
        raise NotImplementedError

    # What follows saves copies and reads. A tensor is right without any of it.

    def view(self) -> Array | None:
        """The values without a copy, for a caller to keep."""
        return None

    def borrow(self) -> Array | None:
        """The values without a copy, to be read at once and then released."""
        return None

    def release(self) -> None:
        """Let go of the mapped pages behind `borrow()`."""

    def copies_are_read_only(self) -> bool:
        """Whether a copy stands in for a read-only view."""
        return False

    def footprint(self) -> Footprint | None:
        return None

    def view_of(self) -> tuple[Hashable, View] | None:
        """The key of the tensor that a file recorded this one as a view of, and how."""
        return None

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
    """Each node of a graph once, after its inputs. Pickled in this order, it needs no recursion."""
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
    return inputs_first(roots, lambda tensor: tensor.inputs)


def strided(flat: Array, offset: int, shape: Shape, strides: Shape) -> Array:
    """A view of a contiguous array, in elements. numpy checks the bounds."""
    if 0 in shape:
        return flat.reshape(-1)[:0].reshape(shape)
    size = flat.itemsize
    steps = [stride * size for stride in significant(shape, strides)]
    return np.ndarray(shape, flat.dtype, flat, offset * size, steps)
