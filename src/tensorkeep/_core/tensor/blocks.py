"""Cutting a shape into boxes, and copying between arrays."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any

import numpy as np

from ..header.dtypes import Array, Shape

_TILE = 256
_CACHE_LINE = 64


def boxes(shape: Shape, limit: int, multiple: int = 1) -> Iterator[tuple[range, ...]]:
    """Boxes that cover a non-empty shape in C order, with about `limit` elements each at most.

    Each but the last holds a `multiple` of elements, even if that takes more.
    """
    whole = tuple(map(range, shape))
    axis, inner = len(shape), 1
    while axis and (
        inner * shape[axis - 1] <= limit or (axis > 1 and prod(shape[axis - 1 :]) % multiple)
    ):
        axis -= 1
        inner *= shape[axis]
    if not axis:
        yield whole
        return
    unit = multiple if inner % multiple else 1
    step = max(1, limit // inner // unit) * unit
    for outer in product(*whole[: axis - 1]):
        for start in range(0, shape[axis - 1], step):
            part = whole[axis - 1][start : start + step]
            yield (*[range(i, i + 1) for i in outer], part, *whole[axis:])


def boxes_between(shape: Shape, start: int, stop: int) -> Iterator[tuple[range, ...]]:
    """The few boxes that hold the elements from `start` to `stop`, counted in C order."""
    whole = tuple(map(range, shape))
    while start < stop:
        axis, inner = len(shape), 1
        while (
            axis
            and start % (inner * shape[axis - 1]) == 0
            and inner * shape[axis - 1] <= stop - start
        ):
            axis -= 1
            inner *= shape[axis]
        if not axis:
            yield whole
            return
        *outer, first = map(int, np.unravel_index(start // inner, shape[:axis]))
        part = whole[axis - 1][first : first + (stop - start) // inner]
        yield (*[range(i, i + 1) for i in outer], part, *whole[axis:])
        start += len(part) * inner


def copy_into(out: Array, source: Array) -> None:
    """`out[...] = source` for equal dtypes, in tiles if that is a transpose."""
    # numpy moves integers faster than it does ml_dtypes' types.
    out, source = out.view(f"u{out.itemsize}"), source.view(f"u{out.itemsize}")
    if out.size > _TILE * _TILE and _fastest_axis(out) != _fastest_axis(source):
        copy_tiled(out, source)
    else:
        out[...] = source


def _fastest_axis(array: Array) -> int:
    steps = [
        abs(s) if n > 1 and s else np.inf for n, s in zip(array.shape, array.strides, strict=True)
    ]
    return steps.index(min(steps))


def copy_tiled(out: Array, source: Array, tile: int = _TILE) -> None:
    """A transposing copy that stays in cache.

    Rows a power of two apart share a few cache sets and evict each other. So each tile first goes,
    row by row, to a scratch array whose rows are padded, and is transposed from there.
    """
    across, along = _fastest_axis(out), _fastest_axis(source)
    if across == along or min(out.shape[across], out.shape[along]) < tile // 8:
        out[...] = source
        return
    out, source = (np.moveaxis(a, (across, along), (-2, -1)) for a in (out, source))
    *outer, rows, columns = out.shape
    width = min(tile, columns)
    height = tile * tile // width
    scratch = np.empty((height, width + _CACHE_LINE // out.itemsize), out.dtype)
    for *at, column, row in product(
        *map(range, outer), range(0, columns, tile), range(0, rows, height)
    ):
        box: tuple[Any, ...] = (*at, slice(row, row + height), slice(column, column + tile))
        part = source[box]
        padded = scratch[: part.shape[0], : part.shape[1]]
        padded[...] = part
        out[box] = padded
