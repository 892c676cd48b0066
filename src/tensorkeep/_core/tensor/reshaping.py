"""A tensor's values under another shape."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import lcm, prod
from typing import Any

from ..header.dtypes import Array, Shape, Spec
from .base import Tensor
from .derived import Computed, Operation, aligned


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    """The same values in C order, under a shape of the same size."""
    if tensor.shape == shape:
        return tensor
    is_alike = [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]
    operation = (_UnitAxes if is_alike else _Reshape)(tensor.shape, shape)
    return Computed(operation, [tensor], Spec(tensor.spec.element, shape))


class _UnitAxes(Operation):
    """Adds and drops axes of length 1, which leaves any box a box."""

    elementwise = False

    def __init__(self, old: Shape, new: Shape) -> None:
        self._old, self._new = old, new

    def recipe(self) -> Any:
        return "unit axes", self._old, self._new

    def regions(self, box: tuple[range, ...]) -> Sequence[Iterable[range]]:
        parts = iter([part for part, n in zip(box, self._new, strict=True) if n != 1])
        return [[range(1) if n == 1 else next(parts) for n in self._old]]

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        out[...] = blocks[0].reshape(out.shape)


class _Reshape(Operation):
    """The axes before `axis` stay. On it, a box holds whole rows of both shapes."""

    elementwise = False

    def __init__(self, old: Shape, new: Shape) -> None:
        self._old, self._new = old, new
        self._axis = 0
        while self._axis < min(len(old), len(new)) - 1 and old[self._axis] == new[self._axis]:
            self._axis += 1
        self._old_row, self._new_row = (prod(shape[self._axis + 1 :]) for shape in (old, new))

    def recipe(self) -> Any:
        return "reshape", self._old, self._new

    def cover(self, box: tuple[range, ...]) -> tuple[range, ...]:
        axis, unit = self._axis, lcm(self._old_row, self._new_row) // self._new_row
        rows = aligned(box[axis], unit, self._new[axis])
        return (*box[:axis], rows, *map(range, self._new[axis + 1 :]))

    def regions(self, box: tuple[range, ...]) -> Sequence[Iterable[range]]:
        axis = self._axis
        edges = [
            edge * self._new_row // self._old_row for edge in (box[axis].start, box[axis].stop)
        ]
        return [(*box[:axis], range(*edges), *map(range, self._old[axis + 1 :]))]

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        out[...] = blocks[0].reshape(out.shape)
