"""`diff`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkeep.format.dtypes import Array
from tensorkeep.read.opener import open_contents
from tensorkeep.tensor.base import Tensor, readable
from tensorkeep.tensor.blocks import regroup
from tensorkeep.write.emit import Progress, advancing

_BLOCK = 1 << 18  # comparing makes about ten float64 arrays of this length


@dataclass(frozen=True)
class Change:
    """How a tensor differs between two checkpoints."""

    reason: str  # "shape", "dtype" or "values": the first that applies
    max_error: float | None  # the largest |a - b|; inf for NaN against a number; None for "shape"
    count: int | None  # the elements outside the tolerance; None for "shape"


@dataclass(frozen=True)
class Diff:
    only_a: list[str]
    only_b: list[str]
    changed: dict[str, Change]

    @property
    def equal(self) -> bool:
        return not (self.only_a or self.only_b or self.changed)


def diff(
    a: Any, b: Any, *, rtol: float = 0.0, atol: float = 0.0, progress: Progress | None = None
) -> Diff:
    """Compare two sources. Values agree if |a - b| <= atol + rtol * |b|, or both are NaN."""
    if not (0 <= rtol < np.inf and atol >= 0):
        raise ValueError(f"rtol and atol must be numbers of at least 0, not {rtol} and {atol}.")
    left, right = (open_contents(source).table for source in (a, b))
    known: dict[Any, Change | None] = {}
    changed = {}
    common = [name for name in left if name in right]
    advance = advancing(progress, sum(left[name].tensor.spec.nbytes for name in common))
    for name in common:
        x, y = readable(left[name].tensor), readable(right[name].tensor)
        pair = x.key(), y.key()
        if pair not in known:
            known[pair] = _compare(x, y, rtol, atol)
        if change := known[pair]:
            changed[name] = change
        advance(x.spec.nbytes)
    return Diff(
        [name for name in left if name not in right],
        [name for name in right if name not in left],
        changed,
    )


def _compare(a: Tensor, b: Tensor, rtol: float, atol: float) -> Change | None:
    if a.shape != b.shape:
        return Change("shape", None, None)
    same_type = a.spec.type is b.spec.type
    worst, count = 0.0, 0
    size = min(_BLOCK, a.spec.size) or 1
    for x, y in zip(*(regroup(t.blocks(t.block_size()), size) for t in (a, b)), strict=True):
        if same_type and np.array_equal(x.view(np.uint8), y.view(np.uint8)):
            continue
        with np.errstate(all="ignore"):
            errors, magnitude = _errors(x, y)
            count += int(np.count_nonzero((errors > atol + rtol * magnitude) | np.isinf(errors)))
        worst = max(worst, float(errors.max()))
    if not same_type:
        return Change("dtype", worst, count)
    return Change("values", worst, count) if count else None


def _errors(a: Array, b: Array) -> tuple[Array, Array]:
    """|a - b|, which is 0 only where they are equal; and |b|, or 0 where that is not finite."""
    (x, x_rest), (y, y_rest) = _exactly(a), _exactly(b)
    errors = _gap(x.real, y.real, x_rest - y_rest)
    if np.iscomplexobj(x) or np.iscomplexobj(y):
        errors = np.hypot(errors, _gap(x.imag, y.imag, 0.0))
    return errors, np.where(np.isfinite(y), np.abs(y), 0.0)


def _gap(x: Array, y: Array, rest: Any) -> Array:
    agree = ((x == y) | (np.isnan(x) & np.isnan(y))) & (rest == 0)
    gap = np.abs(x - y + rest)
    return np.where(agree, 0.0, np.where(np.isnan(gap), np.inf, gap))


def _exactly(values: Array) -> tuple[Array, Any]:
    """The values as float64 or complex128, and what that rounded off a 64-bit integer."""
    wide = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return wide, 0.0
    low = values & values.dtype.type(0xFFFFFFFF)
    return wide, (values - low).astype(np.float64) - wide + low.astype(np.float64)
