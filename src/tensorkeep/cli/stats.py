"""A tensor's statistics, in two streaming passes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tensorkeep.format.dtypes import Array
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.blocks import cut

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


def _pieces(tensor: Tensor) -> Iterator[Array]:
    for block in cut(tensor.blocks(tensor.block_size()), _BLOCK):
        if block.dtype.kind == "c":
            yield np.abs(block.astype(np.complex128))
        else:
            yield block if block.dtype.kind in "iu" else block.astype(np.float64)


def measure(tensor: Tensor) -> Stats:
    stats = Stats()
    low, high, count = math.inf, -math.inf, 0
    with np.errstate(all="ignore"):
        for piece in _pieces(tensor):
            finite = _finite(piece)
            nans = int(np.count_nonzero(np.isnan(piece))) if finite.size < piece.size else 0
            stats.nan += nans
            stats.inf += piece.size - finite.size - nans
            if finite.size:
                low, high = min(low, finite.min().item()), max(high, finite.max().item())
                count += finite.size
        if not count:
            return stats
        # Scaled to [0, 1], so that neither a large offset nor a large range loses the deviation.
        half_range = high / 2 - low / 2 or 1.0
        bins = np.zeros(BINS + 1, np.int64)
        seen, mean, squares = 0, 0.0, 0.0
        for piece in map(_finite, _pieces(tensor)):
            if piece.size:
                unit = (piece / 2 - low / 2) / half_range
                bins += np.bincount((unit * BINS).astype(np.intp), minlength=BINS + 1)
                own = float(unit.mean())
                share = piece.size / (seen + piece.size)
                squares += float(unit.var()) * piece.size + (own - mean) ** 2 * seen * share
                mean += (own - mean) * share
                seen += piece.size
    bins[-2] += bins[-1]  # the maximum belongs to the last bin
    stats.min, stats.max, stats.histogram = low, high, bins[:-1].tolist()
    stats.mean = 2 * (low / 2 + mean * half_range)
    stats.std = 2 * math.sqrt(squares / count) * half_range
    return stats


def _finite(piece: Array) -> Array:
    mask = np.isfinite(piece)
    return piece if mask.all() else piece[mask]
