"""A weight plus the product of two factors, as lazy tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from math import prod
from typing import Any

import numpy as np

from tensorkeep.format.dtypes import BY_CODE, Array, DType, Spec
from tensorkeep.storage import threads
from tensorkeep.tensor import loading
from tensorkeep.tensor.base import Reindex, Tensor
from tensorkeep.tensor.derived import Computed, Operation
from tensorkeep.tensor.rounding import TILE, Cast


def merged(
    weight: Tensor,
    left: Tensor,
    right: Tensor,
    scale: float,
    name: str,
    magnitude: Tensor | None = None,
    axis: int = 0,
) -> Tensor:
    """`weight + scale * left @ right`, with `right`'s further axes flattened.

    With `magnitude`, as in DoRA, each slice along `axis` is then stretched to that length.
    """
    element, rank = weight.spec.element, left.shape[1]
    arguments = [weight, left, right]
    if magnitude is not None:
        wide = BY_CODE["F64" if element.bits == 64 else "F32"]
        plain = Computed(_Merge(scale, rank, wide, name, None), arguments, Spec(wide, weight.shape))
        arguments = [*arguments, _Stretches(plain, magnitude, axis)]
    operation = _Merge(scale, rank, element, name, None if magnitude is None else axis)
    return Computed(operation, arguments, weight.spec)


class _Merge(Operation):
    elementwise = False
    scratch = 2

    def __init__(self, scale: float, rank: int, target: DType, name: str, axis: int | None) -> None:
        self._scale, self._rank, self._axis = scale, rank, axis
        self._cast = Cast(target, False, name)

    def recipe(self) -> Any:
        return "lora", self._scale, self._axis

    def regions(self, box: tuple[range, ...]) -> Sequence[Iterable[range]]:
        ranks = range(self._rank)
        stretches = [] if self._axis is None else [[box[self._axis]]]
        return [box, (box[0], ranks), (ranks, *box[1:]), *stretches]

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        wide = np.float64 if out.itemsize == 8 else np.float32
        weight, left, right = [block.reshape(len(block), -1) for block in blocks[:3]]
        left, right, result = left.astype(wide), right.astype(wide), out.reshape(weight.shape)
        step = max(1, TILE // weight.shape[1])
        for start in range(0, len(weight), step):
            rows = slice(start, start + step)
            values = left[rows] @ right
            values *= wide(self._scale)
            values += weight[rows].astype(wide, copy=False)
            if self._axis is not None:
                values *= blocks[3] if self._axis else blocks[3][rows, None]
            self._cast.convert(values.reshape(-1), result[rows].reshape(-1))


class _Lengths:
    """The length of each slice of a tensor along an axis. Finding them takes a pass, so once."""

    def __init__(self, values: Tensor, axis: int) -> None:
        self._values, self._axis = values, axis
        self._found: Array | None = None
        self._lock = threads.ProcessLock()

    def get(self) -> Array:
        with self._lock():
            if self._found is None:
                self._found = self._measure()
            return self._found

    def _measure(self) -> Array:
        squares = np.zeros(self._values.shape[self._axis])
        width, done = prod(self._values.shape[1:]), 0

        def add(block: Array) -> None:
            nonlocal done
            # A block is whole rows, or a part of one.
            rows = np.square(block, dtype=np.float64).reshape(-1, min(width, block.size))
            row, column = divmod(done, width)
            sums = rows.sum(1 - self._axis)
            squares[column if self._axis else row :][: sums.size] += sums
            done += block.size

        loading.stream(self._values, add)
        return np.sqrt(squares)


class _Stretches(Tensor):
    """What each slice must be multiplied by, to have the wanted length."""

    def __init__(self, values: Tensor, magnitude: Tensor, axis: int) -> None:
        self.spec = Spec(values.spec.element, magnitude.shape)
        self.arguments = values, magnitude
        self.concurrency = (values.concurrency | magnitude.concurrency) & threads.IN_ORDER
        self._lengths = _Lengths(values, axis)
        self._axis = axis
        self._region = Reindex.of(magnitude.shape)

    def key(self) -> Hashable:
        return "stretches", self._axis, self._region, *[part.key() for part in self.arguments]

    def reindex(self, how: Reindex) -> Tensor:
        part = _Stretches(*self.arguments, self._axis)
        part._lengths, part._region = self._lengths, self._region.then(how)
        part.spec = Spec(self.spec.element, how.shape)
        return part

    def read_into(self, out: Array) -> None:
        wanted = loading.read(self.arguments[1].reindex(self._region)).astype(np.float64)
        with np.errstate(all="ignore"):
            out[...] = wanted / self._region.apply(self._lengths.get())
