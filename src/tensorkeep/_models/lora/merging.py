"""A weight plus the product of two factors, as lazy tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from ..._core.header.dtypes import BY_CODE, Array, DType, Shape, Spec
from ..._core.produced import Produced, Producer
from ..._core.tensor import loading
from ..._core.tensor.base import Tensor
from ..._core.tensor.derived import Computed, Operation
from ..._core.tensor.rounding import TILE, Cast
from ..._core.tensor.stored import InMemory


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
        lengths = Produced(_Lengths(weight.shape, axis, name), (plain,))
        arguments = [*arguments, magnitude, lengths]
    operation = _Merge(scale, rank, element, name, None if magnitude is None else axis)
    return Computed(operation, arguments, weight.spec)


class _Merge(Operation):
    elementwise = False
    scratch = 2

    def __init__(self, scale: float, rank: int, target: DType, name: str, axis: int | None) -> None:
        self._scale, self._rank, self._axis = scale, rank, axis
        self._cast = Cast(target, None, name)

    def recipe(self) -> Any:
        return "lora", self._scale, self._axis

    def regions(self, box: tuple[range, ...]) -> Sequence[Iterable[range]]:
        ranks = range(self._rank)
        stretches = [] if self._axis is None else [[box[self._axis]]] * 2
        return [box, (box[0], ranks), (ranks, *box[1:]), *stretches]

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        wide = np.float64 if out.itemsize == 8 else np.float32
        weight, left, right = [block.reshape(len(block), -1) for block in blocks[:3]]
        left, right, result = left.astype(wide), right.astype(wide), out.reshape(weight.shape)
        with np.errstate(all="ignore"):
            stretch = (
                (blocks[3].astype(np.float64) / blocks[4]).astype(wide) if blocks[3:] else None
            )
        step = max(1, TILE // weight.shape[1])
        for start in range(0, len(weight), step):
            rows = slice(start, start + step)
            values = left[rows] @ right
            values *= wide(self._scale)
            values += weight[rows].astype(wide, copy=False)
            if stretch is not None:
                values *= stretch if self._axis else stretch[rows, None]
            self._cast.convert(values.reshape(-1), result[rows].reshape(-1))


class _Lengths(Producer):
    """Measures the Euclidean length of each slice along an axis, in one streaming pass."""

    holds_inputs = False

    def __init__(self, shape: Shape, axis: int, name: str) -> None:
        super().__init__(None, Spec(BY_CODE["F64"], (shape[axis],)), name, concurrent=True)
        self._axis = axis

    def identity(self) -> Hashable:
        return id(self)

    def read(self, tensor: Tensor) -> Array:
        squares = np.zeros(self.spec.shape)
        width, done = prod(tensor.shape[1:]), 0

        def add(block: Array) -> None:
            nonlocal done
            # A block is whole rows, or a part of one.
            rows = np.square(block, dtype=np.float64).reshape(-1, min(width, block.size))
            row, column = divmod(done, width)
            sums = rows.sum(1 - self._axis)
            squares[column if self._axis else row :][: sums.size] += sums
            done += block.size

        loading.stream(tensor, add)
        return np.sqrt(squares)

    def blocks(self, arrays: list[Array]) -> Iterator[Tensor]:
        yield InMemory(arrays[0], self.name)
