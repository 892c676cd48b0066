"""A tensor's statistics, in two streaming passes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .._core.header.dtypes import Array
from .._core.tensor import loading
from .._core.tensor.base import Tensor
from .._core.tensor.table import Table
from .._core.tensor.transfer import Progress

BINS = 16
_BLOCK = 1 << 17


@dataclass
class Stats:
    """Over the finite values, or None without any. Complex values count by magnitude."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    nan: int = 0
    inf: int = 0
    histogram: list[int] = field(default_factory=list)  # equal bins from min to max


def _each_piece(tensor: Tensor, take: Callable[[Array], None]) -> None:
    def take_block(block: Array) -> None:
        for start in range(0, block.size, _BLOCK):
            piece = block[start : start + _BLOCK]
            with np.errstate(all="ignore"):
                if piece.dtype.kind == "c":
                    piece = np.abs(piece.astype(np.complex128))
                take(piece if piece.dtype.kind in "iu" else piece.astype(np.float64))

    loading.stream(tensor, take_block)


def count_nonfinite(table: Table, progress: Progress) -> dict[str, tuple[int, int]]:
    """The numbers of NaNs and of infinities, for each tensor that has any. It takes one pass."""
    tensors = {n: e.tensor for n, e in table.items() if e.tensor.dtype.kind not in "biu"}
    total, done, found = sum([tensor.spec.nbytes for tensor in tensors.values()]), 0, {}
    for name, tensor in tensors.items():
        counts = [0, 0]

        def add(piece: Array, counts: list[int] = counts) -> None:
            if bad := piece.size - int(np.count_nonzero(np.isfinite(piece))):
                counts[0] += (nans := int(np.count_nonzero(np.isnan(piece))))
                counts[1] += bad - nans

        loading.stream(tensor, add)
        progress(done := done + tensor.spec.nbytes, total)
        if any(counts):
            found[name] = counts[0], counts[1]
    return found


def measure(tensor: Tensor) -> Stats:
    stats = Stats()
    low, high = math.inf, -math.inf

    def survey(piece: Array) -> None:
        nonlocal low, high
        finite = _finite(piece)
        nans = int(np.count_nonzero(np.isnan(piece))) if finite.size < piece.size else 0
        stats.nan += nans
        stats.inf += piece.size - finite.size - nans
        if finite.size:
            low, high = min(low, finite.min().item()), max(high, finite.max().item())

    _each_piece(tensor, survey)
    if low > high:
        return stats
    # Scaled to [0, 1], so that neither a large offset nor a large range loses the deviation.
    half_range = high / 2 - low / 2 or 1.0
    bins = np.zeros(BINS + 1, np.int64)
    count, mean, squares = 0, 0.0, 0.0

    def tally(piece: Array) -> None:
        nonlocal count, mean, squares
        unit = (_finite(piece) / 2 - low / 2) / half_range
        if unit.size:
            bins[:] += np.bincount((unit * BINS).astype(np.intp), minlength=BINS + 1)
            unit_mean = float(unit.mean())
            share = unit.size / (count + unit.size)
            squares += float(unit.var()) * unit.size + (unit_mean - mean) ** 2 * count * share
            mean += (unit_mean - mean) * share
            count += unit.size

    _each_piece(tensor, tally)
    bins[-2] += bins[-1]  # the maximum belongs to the last bin
    stats.min, stats.max, stats.histogram = low, high, bins[:-1].tolist()
    stats.mean = 2 * (low / 2 + mean * half_range)
    stats.std = 2 * math.sqrt(squares / count) * half_range
    return stats


def _finite(piece: Array) -> Array:
    mask = np.isfinite(piece)
    return piece if mask.all() else piece[mask]
