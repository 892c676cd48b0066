"""Tensors that are made from others: computed, tiled or guarded."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from ..concurrency import DISTANT, IN_ORDER, VERIFY
from ..header.dtypes import Array, Shape, Spec
from ..header.records import View
from .base import Extent, Footprint, Reindex, Tensor, box_at, inputs_first
from .blocks import copy_into
from .checksum import Checksum, sha256

# Yields a tensor with the array that it is to fill, or with None to be sent its values.
Steps = Generator[tuple[Tensor, Array | None], Any, None]
Tile = tuple[Shape, Tensor]  # the corner at which it lies

FEW_NODES = 24  # a graph of this many can be followed by recursion
_LEAST_OF_EACH_TILE = 1024


class Derived(Tensor):
    """Base class of tensors that are made from others.

    A subclass defines `steps`, `narrowed` and `recipe`. None of them reads an input: `steps` is a
    generator that asks for each, so that a deep graph is read without recursion.
    """

    _key: Hashable = None
    _width = 1

    def _derive(self, spec: Spec, inputs: Iterable[Tensor]) -> None:
        self.spec = spec
        self._width = spec.element.itemsize
        for tensor in inputs:
            self.needs |= tensor.needs
            self.nodes = min(FEW_NODES + 1, self.nodes + tensor.nodes)
            self._width = max(self._width, tensor.width)

    @property
    def width(self) -> int:
        return self._width

    def steps(self, out: Array) -> Steps:
        raise NotImplementedError

    def narrowed(self, how: Reindex) -> Tensor:
        """`reindex`, passed down to the inputs."""
        raise NotImplementedError

    def recipe(self) -> Any:
        """All that decides the values besides the spec and the inputs. `key` hashes its repr."""
        raise NotImplementedError

    def reindex(self, how: Reindex) -> Tensor:
        return self.narrowed(how) if self.nodes <= FEW_NODES else _Deferred(self, how)

    def key(self) -> Hashable:
        def unknown(tensor: Tensor) -> list[Tensor]:
            return [part for part in tensor.inputs if isinstance(part, Derived) and not part._key]

        if self._key is None:
            # A digest, since nested tuples would be hashed by recursion, and again for each use.
            for tensor in inputs_first([self], unknown):  # type: ignore[arg-type]
                assert isinstance(tensor, Derived)
                keys = [part.key() for part in tensor.inputs]
                state = sha256()
                state.update(repr((tensor.recipe(), str(tensor.spec), keys)).encode())
                tensor._key = state.digest()
        return self._key

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_key": None}  # keys hold addresses

    def read_into(self, out: Array) -> None:
        under_way = [(self.steps(out), out)]
        values = None
        try:
            while under_way:
                steps, filled = under_way[-1]
                try:
                    tensor, into = steps.send(values)
                except StopIteration:
                    under_way.pop()
                    values = filled
                    continue
                if into is None:
                    if (values := tensor.borrow()) is not None:
                        continue
                    into = np.empty(tensor.shape, tensor.dtype)
                if isinstance(tensor, Derived):
                    under_way.append((tensor.steps(into), into))
                    values = None
                else:
                    tensor.read_into(into)
                    values = into
        finally:
            while under_way:  # after a failure, they may hold locks
                under_way.pop()[0].close()


class Same(Derived):
    """Base class of tensors that have the values of their one input."""

    def steps(self, out: Array) -> Steps:
        yield self.inputs[0], out

    def recipe(self) -> Any:
        return None


class _Deferred(Same):
    """A reindex of a large graph, which is passed down only when, and as far as, it is read."""

    def __init__(self, whole: Derived, how: Reindex) -> None:
        self._derive(Spec(whole.spec.element, how.shape), [whole])
        self._whole = whole
        self._how = how

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        return (self._whole.narrowed(self._how),)

    def reindex(self, how: Reindex) -> Tensor:
        return self._whole.reindex(self._how.then(how))

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, self.inputs


def _itself(tensor: Tensor) -> Tensor:
    return tensor


class Guarded(Same):
    """A tensor that gives no views (`copy`), or must pass its checksums first (`verify`)."""

    copy: bool
    verify: bool

    def __init__(self, inner: Tensor, copy: bool, verify: bool) -> None:
        if isinstance(inner, Guarded):
            copy, verify = copy or inner.copy, verify or inner.verify
            inner = inner.inputs[0]
        self._derive(inner.spec, [inner])
        self.inputs = (inner,)
        self.copy = copy
        self.verify = verify
        self.needs |= VERIFY if verify else 0
        self._key = None

    def narrowed(self, how: Reindex) -> Tensor:
        return Guarded(self.inputs[0].reindex(how), self.copy, self.verify)

    def key(self) -> Hashable:
        return self.inputs[0].key()

    def extent(self) -> Extent | None:
        return self.inputs[0].extent()

    def view(self) -> Array | None:
        return None if self.copy else self.inputs[0].view()

    def borrow(self) -> Array | None:
        return self.inputs[0].borrow()

    def release(self) -> None:
        self.inputs[0].release()

    def copies_are_read_only(self) -> bool:
        return not self.copy and self.inputs[0].copies_are_read_only()

    def footprint(self) -> Footprint | None:
        return self.inputs[0].footprint()

    def view_of(self) -> tuple[Hashable, View] | None:
        return self.inputs[0].view_of()


class Untied(Same):
    """The same values under a key of its own, so that a save stores them again."""

    def __init__(self, inner: Tensor) -> None:
        self._derive(inner.spec, [inner])
        self.inputs = (inner,)

    def narrowed(self, how: Reindex) -> Tensor:
        return self.inputs[0].reindex(how)

    def recipe(self) -> Any:
        return id(self)


class WithChecksum(Same):
    """A tensor that was built from values read earlier, with the checksum that covers those."""

    def __init__(self, inner: Tensor, checksum: Checksum) -> None:
        self._derive(inner.spec, [inner])
        self.inputs = (inner,)
        self.checksum: Checksum = checksum

    def narrowed(self, how: Reindex) -> Tensor:
        return WithChecksum(self.inputs[0].reindex(how), self.checksum)


class Operation:
    """Base class of what a `Computed` tensor computes. It must be picklable and thread-safe.

    By default it is elementwise. One that is not sets `elementwise` to False, and defines `cover`
    and `regions`.
    """

    elementwise = True
    scratch = 0  # bytes for each element that `compute` holds, besides its arguments and result
    least_box = 1  # as for a tensor
    most_held = 1 << 62  # bytes of local arguments that are worth holding for a transposed result

    def recipe(self) -> Any:
        raise NotImplementedError

    def cover(self, box: tuple[range, ...]) -> tuple[range, ...]:
        """The smallest box that can be computed and holds `box`. All ranges have a step of 1."""
        return box

    def regions(self, box: tuple[range, ...]) -> Sequence[Iterable[range]]:
        """The box of each argument that such a box of the result is computed from."""
        raise NotImplementedError

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        """Fill `out`, which is in C order. The blocks may be read-only, unaligned or strided."""
        raise NotImplementedError


class Computed(Derived):
    """A region of an operation's result, which is made from regions of its arguments."""

    def __init__(self, operation: Operation, arguments: Sequence[Tensor], spec: Spec) -> None:
        self._derive(spec, arguments)
        held = sum([a.spec.size * a.spec.element.itemsize for a in arguments]) // (spec.size or 1)
        self._width = max(self._width, held + operation.scratch)
        self.operation = operation
        self.inputs = tuple(arguments)
        self._region = Reindex.of(spec.shape)
        self._box = self._region.ranges  # of the whole result: what `inputs` are enough for
        self._corners = [(0,) * len(tensor.shape) for tensor in arguments]  # of each input

    def recipe(self) -> Any:
        return self.operation.recipe(), self._region

    def narrowed(self, how: Reindex) -> Tensor:
        spec, operation = Spec(self.spec.element, how.shape), self.operation
        if operation.elementwise:
            parts = {tensor: tensor.reindex(how) for tensor in set(self.inputs)}
            return Computed(operation, [parts[tensor] for tensor in self.inputs], spec)
        region, box, corners, inputs = self._region.then(how), self._box, self._corners, self.inputs
        if spec.size:
            box = operation.cover(tuple([_hull(part) for part in region.ranges]))
            wanted = list(map(tuple, operation.regions(box)))
            inputs = tuple(map(_box_of, inputs, corners, wanted))
            corners = [tuple([part.start for part in wanted_box]) for wanted_box in wanted]
        part = type(self)(operation, inputs, spec)
        part._region, part._box, part._corners, part._width = region, box, corners, self._width
        return part

    def least_box(self) -> int:
        return self.operation.least_box

    def is_scattered(self) -> bool:
        size = sum(
            [argument.spec.size * argument.spec.element.itemsize for argument in self.inputs]
        )
        is_cheap = not self.needs & (DISTANT | IN_ORDER)
        return self._region.axes[:1] > (0,) and not (is_cheap and size > self.operation.most_held)

    def steps(self, out: Array) -> Steps:
        if not out.size and not self.operation.elementwise:
            return
        blocks: dict[Tensor, Array] = {}
        for tensor in self.inputs:
            if tensor not in blocks:
                blocks[tensor] = yield tensor, None
        exact = self._region == Reindex.box(self._box) and out.flags.c_contiguous
        result = out if exact else np.empty(tuple(map(len, self._box)), out.dtype)
        if out.size:
            self.operation.compute(result, self._box, *[blocks[part] for part in self.inputs])
        if not exact and out.size:
            landed = self._region.within(tuple([part.start for part in self._box]), result.shape)
            assert landed
            copy_into(out, landed[1].apply(result))
        for tensor in blocks:
            tensor.release()


def _box_of(part: Tensor, corner: Shape, box: tuple[range, ...]) -> Tensor:
    """A box of a whole tensor, from a part that holds it and begins at `corner`."""
    ranges = [range(r.start - at, r.stop - at) for r, at in zip(box, corner, strict=True)]
    return part.reindex(Reindex.box(ranges))


def aligned(part: range, unit: int, length: int) -> range:
    """The least range that holds `part` and has its ends on multiples of `unit`, or at `length`."""
    return range(part.start // unit * unit, min(length, -(-part.stop // unit) * unit))


def _hull(part: range) -> range:
    return range(min(part[0], part[-1]), max(part[0], part[-1]) + 1)


class Tiled(Derived):
    """A tensor made of boxes that cover it, with no overlap."""

    def __init__(self, spec: Spec, tiles: Iterable[Tile]) -> None:
        self._tiles = [tile for tile in tiles if tile[1].spec.size]
        self._derive(spec, [tensor for _, tensor in self._tiles])
        self._nested = any(type(tensor) is Tiled for _, tensor in self._tiles)

    @staticmethod
    def joining(parts: Sequence[Tensor], axis: int) -> Tiled:
        shape = parts[0].shape
        *starts, length = accumulate([part.shape[axis] for part in parts], initial=0)
        before, after = (0,) * axis, (0,) * (len(shape) - axis - 1)
        spec = Spec(parts[0].spec.element, (*shape[:axis], length, *shape[axis + 1 :]))
        return Tiled(spec, zip([(*before, start, *after) for start in starts], parts, strict=True))

    @property
    def tiles(self) -> list[Tile]:
        """Flattened on first use, and not when made, which would make a chain quadratic."""
        if self._nested:
            flat = []
            waiting = self._tiles[::-1]
            while waiting:
                corner, tensor = waiting.pop()
                if type(tensor) is Tiled:
                    for inner, part in reversed(tensor._tiles):
                        waiting.append((tuple(map(sum, zip(corner, inner, strict=True))), part))
                else:
                    flat.append((corner, tensor))
            self._tiles, self._nested = flat, False
        return self._tiles

    @property
    def inputs(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple([tensor for _, tensor in self.tiles])

    def __reduce__(self) -> tuple[Any, ...]:
        return Tiled, (self.spec, self.tiles)

    def recipe(self) -> Any:
        return [corner for corner, _ in self.tiles]

    @cached_property
    def _sorted(self) -> tuple[int, list[Tile], list[int], list[int]]:
        """The axis with the most cuts; the tiles along it; their starts, and their reach so far."""
        cuts = [len(set(starts)) for starts in zip(*self.recipe(), strict=True)]
        axis = cuts.index(max(cuts))
        tiles = sorted(self.tiles, key=lambda tile: tile[0][axis])
        stops = [corner[axis] + tensor.shape[axis] for corner, tensor in tiles]
        return axis, tiles, [corner[axis] for corner, _ in tiles], list(accumulate(stops, max))

    def reindex(self, how: Reindex) -> Tensor:
        # A slice lets go at once of the tiles that it does not cover.
        is_slice = prod(how.shape) < self.spec.size
        return self.narrowed(how) if is_slice else super().reindex(how)

    def narrowed(self, how: Reindex) -> Tensor:
        spec = Spec(self.spec.element, how.shape)
        near = self.tiles if spec.size else []
        if len(near) > 1:
            axis, tiles, starts, reach = self._sorted
            hull = _hull(how.ranges[axis])
            near = tiles[bisect_right(reach, hull.start) : bisect_left(starts, hull.stop)]
        found = []
        for corner, tensor in near:
            if landed := how.within(corner, tensor.shape):
                whole = landed[1] == Reindex.box(map(range, tensor.shape))
                found.append((landed[0], tensor if whole else tensor.reindex(landed[1])))
        if len(found) == 1:
            # Still a copy, as the whole was: a view would share memory where nobody asked.
            return Guarded(found[0][1], True, False)
        return Tiled(spec, found)

    def least_box(self) -> int:
        axis = next((axis for axis, length in enumerate(self.shape) if length > 1), None)
        if axis is None or not self.tiles:
            return 1
        rows = len({corner[axis] for corner, _ in self.tiles})
        return len(self.tiles) // rows * _LEAST_OF_EACH_TILE

    def steps(self, out: Array) -> Steps:
        for corner, tensor in self.tiles:
            yield tensor, out[box_at(corner, tensor.shape)]
