"""numpy's basic indexing on a lazy tensor, and lists of its rows."""

from __future__ import annotations

import operator
from itertools import pairwise
from typing import Any

import numpy as np

from ..header.dtypes import Shape, Spec
from ..messages import quoted
from .base import Reindex, Tensor
from .derived import Tiled


def indexed(tensor: Tensor, index: Any, name: str) -> tuple[Tensor, Shape]:
    """The part that `index` takes, and its shape once axes are dropped and added."""
    first, *rest = index if isinstance(index, tuple) and index else [index]
    if not isinstance(first, (list, range)) and not getattr(first, "ndim", 0):
        how, shape = parse_index(index, tensor.shape, name)
        return tensor.reindex(how), shape
    how, shape = parse_index((slice(None), *rest), tensor.shape, name)
    if any(item is None or item is ... for item in rest) and not all(
        item is None or item is ... or isinstance(item, slice) for item in rest
    ):
        raise TypeError(
            f"With a list of rows of tensor {quoted(name)}, numpy would reorder the axes for such "
            "an index. Take the rows first, and index the result."
        )
    rows = _rows(first, tensor.shape[0], name)
    # Runs of consecutive rows are one read each.
    starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
    runs = [range(rows[i], rows[j - 1] + 1) for i, j in pairwise([*starts, len(rows)])]
    parts = [tensor.reindex(Reindex.box([run, *how.ranges[1:]])) for run in runs]
    empty = Tiled(Spec(tensor.spec.element, (0, *how.shape[1:])), [])
    return Tiled.joining(parts, 0) if parts else empty, (len(rows), *shape[1:])


def reshaped(value: Any, old: Shape, new: Shape) -> Any:
    """Drop and add axes. torch holds F4 in pairs, along a last axis that has stayed the last."""
    return value.reshape(new if old == tuple(value.shape) else (*new[:-1], value.shape[-1]))


def _rows(index: Any, length: int, name: str) -> list[int]:
    rows = np.asarray(index.tolist() if hasattr(index, "tolist") else index)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(
            f"The rows of tensor {quoted(name)} must be a flat list of integers. For a mask, pass "
            "np.flatnonzero(mask)."
        )
    outside = rows[(rows < -length) | (rows >= length)]
    if outside.size:
        raise IndexError(
            f"Row {outside[0]} is out of bounds for tensor {quoted(name)}, which has {length:,}."
        )
    return [row % length for row in rows.tolist()]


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
            f"Tensor {quoted(name)} takes integers, slices, ... and None, and a list of rows "
            f"first, not this {type(item).__name__}. Slice the range that you need, "
            "and index the result."
        )
    return operator.index(item)
