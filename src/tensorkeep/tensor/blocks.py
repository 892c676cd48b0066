"""Cutting arrays into blocks, and streams of blocks into other sizes.

A *block* is a flat, contiguous, native-order array. A tensor's blocks hold its values in C order.
Each is valid only until the next is asked for, since its producer may reuse the memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np

from tensorkeep.format.dtypes import Array, Shape, byteswapped
from tensorkeep.storage import threads

_TILE = 256
_CACHE_LINE = 64


def boxes(shape: Shape, limit: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cover a non-empty shape in C order, with at most `limit` elements each."""
    axis, inner = len(shape), 1
    while axis and inner * shape[axis - 1] <= limit:
        axis -= 1
        inner *= shape[axis]
    if not axis:
        yield (...,)
        return
    step = limit // inner
    for outer in product(*map(range, shape[: axis - 1])):
        for start in range(0, shape[axis - 1], step):
            yield (*[slice(i, i + 1) for i in outer], slice(start, start + step))


def blocks_of(array: Array, limit: int) -> Iterator[Array]:
    """The blocks of an array of any strides and byte order."""
    if not array.size:
        return
    if array.flags.c_contiguous:
        flat = array.reshape(-1)
        blocks: Iterable[Array] = (flat[i : i + limit] for i in range(0, flat.size, limit))
    else:
        blocks = _gathered(array, limit)
    yield from blocks if array.dtype.isnative else map(byteswapped, blocks)


def _gathered(array: Array, limit: int) -> Iterator[Array]:
    buffer = np.empty(min(limit, array.size), array.dtype)
    for box in boxes(array.shape, limit):
        part = array[box]
        copy_into(buffer[: part.size].reshape(part.shape), part)
        yield buffer[: part.size]


def copy_into(out: Array, source: Array) -> None:
    """`out[...] = source` for equal dtypes, in tiles if that is a transpose."""
    if source.itemsize in (1, 2, 4, 8) and out.dtype == source.dtype:
        # numpy moves integers faster than it does ml_dtypes' types.
        out, source = out.view(f"u{out.itemsize}"), source.view(f"u{out.itemsize}")
    if out.size > _TILE * _TILE and _fastest_axis(out) != _fastest_axis(source):
        copy_tiled(out, source)
    else:
        out[...] = source


def _fastest_axis(array: Array) -> int:
    steps = zip(array.shape, array.strides, strict=True)
    return int(
        np.argmin([abs(stride) if length > 1 and stride else np.inf for length, stride in steps])
    )


def copy_tiled(out: Array, source: Array, tile: int = _TILE) -> None:
    """A transposing copy that stays in cache.

    Rows a power of two apart share a few cache sets and evict each other. So each tile first goes,
    row by row, to a scratch array whose rows are padded, and is transposed from there.
    """
    across, along = _fastest_axis(out), _fastest_axis(source)
    if across == along or min(out.shape[across], out.shape[along]) < tile // 4:
        out[...] = source
        return
    out, source = (np.moveaxis(a, (across, along), (-2, -1)) for a in (out, source))
    *outer, rows, columns = out.shape

    def copy_strip(job: tuple[tuple[int, ...], int]) -> None:
        at, column = job
        scratch = np.empty((tile, tile + _CACHE_LINE // out.itemsize), out.dtype)
        for row in range(0, rows, tile):
            box: tuple[Any, ...] = (*at, slice(row, row + tile), slice(column, column + tile))
            part = source[box]
            staged = scratch[: part.shape[0], : part.shape[1]]
            staged[...] = part
            out[box] = staged

    jobs = list(product(product(*map(range, outer)), range(0, columns, tile)))
    threads.for_each(copy_strip, jobs, threads.cores())


def cut(blocks: Iterable[Array], period: int) -> Iterator[Array]:
    """The same values, with no block crossing a multiple of `period`."""
    room = period
    for block in blocks:
        while block.size:
            piece, block = block[:room], block[room:]
            room = room - piece.size or period
            yield piece


def regroup(blocks: Iterable[Array], size: int) -> Iterator[Array]:
    """The same values in blocks of exactly `size`, but for the last."""
    buffer = None
    filled = 0
    for piece in cut(blocks, size):
        if piece.size == size:
            yield piece
            continue
        if buffer is None:
            buffer = np.empty(size, piece.dtype)
        buffer[filled : filled + piece.size] = piece
        filled += piece.size
        if filled == size:
            filled = 0
            yield buffer
    if buffer is not None and filled:
        yield buffer[:filled]
