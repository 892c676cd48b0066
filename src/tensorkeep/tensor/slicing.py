"""numpy's basic indexing on a lazy tensor."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tensorkeep.errors import quoted
from tensorkeep.format.dtypes import Array, Shape
from tensorkeep.tensor.base import Reindex, Tensor


class Sliced:
    """Index this to read part of a tensor."""

    def __init__(self, tensor: Tensor, name: str) -> None:
        self._tensor = tensor
        self._name = name
        self.dtype = tensor.dtype
        self.shape = tensor.shape

    def __getitem__(self, index: Any) -> Array:
        how, shape = parse_index(index, self.shape, self._name)
        return self._tensor.reindex(how).array().reshape(shape)


def parse_index(index: Any, shape: Shape, name: str) -> tuple[Reindex, Shape]:
    """The part that `index` takes, and its shape once axes are dropped and added."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, item in enumerate(items) if item is ...]
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise IndexError(
            f"Too many indices for tensor {quoted(name)} of shape {shape}: {quoted(index)}."
        )
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * spare
    slices: dict[int, slice] = {}
    result = []
    for item in items:
        axis = len(slices)
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            result.append(len(range(shape[axis])[item]))
            slices[axis] = item
        else:
            position = _integer(item, name)
            if not -shape[axis] <= position < shape[axis]:
                raise IndexError(
                    f"Index {position} is out of bounds for axis {axis} of tensor {quoted(name)}, "
                    f"whose shape is {shape}."
                )
            slices[axis] = slice(position, position + 1 or None)
    return Reindex.of(shape, slices), tuple(result)


def _integer(item: Any, name: str) -> int:
    if isinstance(item, (bool, np.bool_)) or not hasattr(item, "__index__") or np.ndim(item):
        raise TypeError(
            f"Tensor {quoted(name)} can be sliced by integers, slices, ... and None, not by a "
            f"{type(item).__name__}. Slice the range that you need, and index the result."
        )
    return operator.index(item)
