"""The two steps of every scheme: words to codes, and codes to values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import gcd, lcm, prod
from typing import Any

import numpy as np

from ..header.dtypes import U8, Array, DType, Shape, Spec
from ..tensor.base import Tensor
from ..tensor.derived import Computed, Operation, aligned
from ..tensor.rounding import Cast

_WORTH_A_TABLE = 2048  # values in a block
_TILE = 1 << 17


class LayoutError(Exception):
    """The tensors do not have the shapes that their scheme gives them."""


def unpacked(
    words: Tensor, bits: int, length: int | None = None, axis: int = -1, order: Sequence[int] = ()
) -> Tensor:
    """The `length` codes in a stream of bits along `axis`, lowest bit first.

    With `order`, code i of each run of so many is the one at place `order[i]` of the stream.
    """
    if not words.shape or not 1 <= bits <= 8 or words.spec.element.bits < 8:
        raise LayoutError
    axis, width = axis % len(words.shape), words.spec.element.bits
    length = words.shape[axis] * width // bits if length is None else length
    if -(-length * bits // width) != words.shape[axis]:
        raise LayoutError
    shape = (*words.shape[:axis], length, *words.shape[axis + 1 :])
    return Computed(_Unpack(bits, width, axis, length, tuple(order)), [words], Spec(U8, shape))


class _Unpack(Operation):
    elementwise = False
    scratch = 2

    def __init__(self, bits: int, width: int, axis: int, length: int, order: Shape) -> None:
        self._bits, self._width, self._axis, self._length = bits, width, axis, length
        self._order = order

    def recipe(self) -> Any:
        return "unpack", self._bits, self._axis, self._order

    def cover(self, box: tuple[range, ...]) -> tuple[range, ...]:
        unit = lcm(self._width // gcd(self._width, self._bits), len(self._order) or 1)
        return self._with(box, aligned(box[self._axis], unit, self._length))

    def regions(self, box: tuple[range, ...]) -> Sequence[Iterable[range]]:
        codes, bits, width = box[self._axis], self._bits, self._width
        return [self._with(box, range(codes.start * bits // width, -(-codes.stop * bits // width)))]

    def _with(self, box: tuple[range, ...], part: range) -> tuple[range, ...]:
        return (*box[: self._axis], part, *box[self._axis + 1 :])

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        data = np.ascontiguousarray(np.moveaxis(blocks[0], self._axis, -1)).view(np.uint8)
        bits, lead = self._bits, data.shape[:-1]
        # A run of `count` codes fills `size` bytes, and a code lies within two of them.
        size, count = bits // gcd(bits, 8), 8 // gcd(bits, 8)
        if data.shape[-1] % size:
            padding = np.zeros((*lead, -data.shape[-1] % size), np.uint8)
            data = np.concatenate([data, padding], -1)
        runs = data.reshape(*lead, -1, size)
        codes = np.empty((*runs.shape[:-1], count), np.uint8)
        for i in range(count):
            byte, shift = divmod(i * bits, 8)
            code = runs[..., byte] >> shift
            if shift + bits > 8:
                code |= runs[..., byte + 1] << 8 - shift
            np.bitwise_and(code, (1 << bits) - 1, out=codes[..., i])
        if self._order:
            codes = codes.reshape(*lead, -1, len(self._order)).take(self._order, -1)
        np.moveaxis(out, self._axis, -1)[...] = codes.reshape(*lead, -1)[
            ..., : out.shape[self._axis]
        ]


def scaled(
    codes: Tensor,
    levels: Array,
    target: DType,
    name: str,
    block: Shape = (),
    groups: Array | None = None,
    **grids: Tensor | None,
) -> Tensor:
    """(levels[code] - zero) * scale / divisor + bias, in float32, and rounded once to `target`.

    Each of those four that is given has one value for each `block` of codes. With `groups`, that
    says instead which of its rows each row of codes takes.
    """
    given = {role: grid for role, grid in grids.items() if grid is not None}
    if codes.spec.element.bits != 8 or (given and len(block) != len(codes.shape)):
        raise LayoutError
    counts = tuple([-(-n // max(size, 1)) for n, size in zip(codes.shape, block, strict=False)])
    if any(grid.shape != counts for grid in given.values()) or min(block, default=1) < 1:
        raise LayoutError
    if groups is not None and (
        groups.shape != codes.shape[:1] or not ((groups >= 0) & (groups < counts[0])).all()
    ):
        raise LayoutError
    operation = _Scale(levels, Cast(target, None, name), block, counts, groups, tuple(given))
    return Computed(operation, [codes, *given.values()], Spec(target, codes.shape))


class _Scale(Operation):
    elementwise = False
    # GPTQ and AWQ are stored transposed. Reading a large one again and again beats holding it.
    most_held = 64 << 20

    def __init__(
        self,
        levels: Array,
        cast: Cast,
        block: Shape,
        counts: Shape,
        groups: Array | None,
        roles: tuple[str, ...],
    ) -> None:
        self._levels = np.full(256, np.nan, np.float32)
        self._levels[: levels.size] = levels
        self._cast, self._block, self._counts, self._groups = cast, block, counts, groups
        self._roles = roles
        self._by_table = len(block) == 2 and groups is None and prod(block) >= _WORTH_A_TABLE
        self.scratch = 0 if self._by_table else 10

    def recipe(self) -> Any:
        groups = None if self._groups is None else self._groups.tobytes()
        return "scale", self._levels.tobytes(), self._block, groups, self._roles

    def _places(self, box: tuple[range, ...]) -> list[Array]:
        """For each axis, the place in a grid of each index."""
        places = [np.arange(r.start, r.stop) // n for r, n in zip(box, self._block, strict=False)]
        if self._groups is not None:
            places[0] = self._groups[box[0].start : box[0].stop]
        return places

    def regions(self, box: tuple[range, ...]) -> Sequence[Iterable[range]]:
        grid = [range(int(places.min()), int(places.max()) + 1) for places in self._places(box)]
        return [box, *[grid] * len(self._roles)]

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        codes = blocks[0].view(np.uint8)
        grids = [grid.astype(np.float32) for grid in blocks[1:]]
        # Where the box is all of the result, the grids are whole too.
        places = [
            span if grid == count else span - span.min()
            for span, grid, count in zip(
                self._places(box), blocks[-1].shape, self._counts, strict=False
            )
        ]
        if self._by_table and grids[0].size * 256 <= out.size:
            # A value that does not fit is an error only if some code stands for it.
            with suppress(ValueError):
                self.look_up(out, codes, grids, places)
                return
        self.work_out(out, codes, grids, places)

    def _values(self, levels: Array, grids: Iterable[Array]) -> Array:
        steps = {"zero": np.subtract, "scale": np.multiply, "divisor": np.divide, "bias": np.add}
        by_role = dict(zip(self._roles, grids, strict=True))
        with np.errstate(all="ignore"):
            for role, step in steps.items():
                if role in by_role:
                    step(levels, by_role[role], out=levels)
        return levels

    def work_out(self, out: Array, codes: Array, grids: list[Array], places: list[Array]) -> None:
        for axis, along in enumerate(places):
            grids = [g.take(along, axis) if g.shape[axis] > 1 else g for g in grids]
        self._cast.compute(out, (), self._values(self._levels.take(codes, mode="wrap"), grids))

    def look_up(self, out: Array, codes: Array, grids: list[Array], places: list[Array]) -> None:
        """The fast twin: a large block has only 256 values, so round those and look each up."""
        rows, columns = places
        tables = np.empty((*grids[0].shape, 256), out.dtype)
        levels = np.tile(self._levels, (*grids[0].shape, 1))
        self._cast.compute(tables, (), self._values(levels, [grid[..., None] for grid in grids]))
        bits = f"u{out.itemsize}"
        # A power of two, as blocks are, so that one tile's indexes mostly serve the next.
        step = 1 << (_TILE // columns.size or 1).bit_length() - 1
        bands = indexes = rows[:0]
        for row in range(0, rows.size, step):
            tile = slice(row, row + step)
            bands, before = rows[tile] - rows[row], bands
            # An index is the start of its block's table, with the code as its lowest byte.
            if not np.array_equal(bands, before):
                indexes = bands[:, None] * tables[0].size + columns * 256
            indexes.view(np.uint8)[:, :: indexes.itemsize] = codes[tile]
            tables[rows[row] :].view(bits).take(indexes, out=out[tile].view(bits), mode="wrap")


def divided(weight: Tensor, divisor: Tensor, target: DType, name: str) -> Tensor:
    """Each column of a matrix over its divisor, in float32, and rounded once to `target`."""
    return Computed(
        _Divide(Cast(target, None, name)), [weight, divisor], Spec(target, weight.shape)
    )


class _Divide(Operation):
    elementwise = False
    scratch = 4

    def __init__(self, cast: Cast) -> None:
        self._cast = cast

    def recipe(self) -> Any:
        return "divide"

    def regions(self, box: tuple[range, ...]) -> Sequence[Iterable[range]]:
        return [box, box[1:]]

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        with np.errstate(all="ignore"):
            self._cast.compute(out, (), blocks[0].astype(np.float32) / blocks[1].astype(np.float32))
