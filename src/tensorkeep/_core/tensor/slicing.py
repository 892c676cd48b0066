"""numpy's basic indexing on a lazy tensor, and lists of its rows."""

from __future__ import annotations

import operator
from itertools import pairwise
from typing import Any

import numpy as np

from ..concurrency import DISTANT
from ..header.dtypes import Array, Shape, Spec
from ..messages import quoted
from ..storage.source import as_bytes
from .base import Reindex, Tensor, as_slice
from .derived import FEW_NODES, Computed, Derived, Guarded, Steps, Tiled
from .stored import InMemory, Stored


def indexed(tensor: Tensor, index: Any, name: str) -> tuple[Tensor, Shape]:
    """The part that `index` takes, and its shape once axes are dropped and added."""
    first, *rest = index if isinstance(index, tuple) and index else [index]
    if not isinstance(first, (list, range)) and not getattr(first, "ndim", 0):
        how, shape = parse_index(index, tensor.shape, name)
        return tensor.reindex(how), shape
    shape = tensor.shape
    if rest or not shape:
        how, shape = parse_index((slice(None), *rest), shape, name)
        tensor = tensor.reindex(how)
    if any(item is None or item is ... for item in rest) and not all(
        item is None or item is ... or isinstance(item, slice) for item in rest
    ):
        raise TypeError(
            f"With a list of rows of tensor {quoted(name)}, numpy would reorder the axes for such "
            "an index. Take the rows first, and index the result."
        )
    rows = _rows(first, tensor.shape[0], name)
    return _gathered(tensor, rows.reshape(-1)), (*rows.shape, *shape[1:])


def _gathered(tensor: Tensor, rows: Array) -> Tensor:
    """The fast path, which takes the rows where they lie. `_by_runs` is its plain twin."""
    if tensor.needs & DISTANT or not (rows.size and tensor.spec.size) or tensor.nodes > FEW_NODES:
        return _by_runs(tensor, rows)
    if type(tensor) in (Stored, InMemory):
        return _Rows(tensor, rows)
    if type(tensor) is Guarded:
        return Guarded(_gathered(tensor.inputs[0], rows), tensor.copy, tensor.verify)
    if type(tensor) is Computed and tensor.operation.elementwise:
        parts = [_gathered(part, rows) for part in tensor.inputs]
        return Computed(tensor.operation, parts, Spec(tensor.spec.element, parts[0].shape))
    return _by_runs(tensor, rows)


def _by_runs(tensor: Tensor, rows: Array) -> Tensor:
    """Each run of consecutive rows is one read."""
    starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
    runs = [range(rows[i], rows[j - 1] + 1) for i, j in pairwise([*starts, len(rows)])]
    parts = [tensor.reindex(Reindex.box([run, *map(range, tensor.shape[1:])])) for run in runs]
    if not parts:
        return Tiled(Spec(tensor.spec.element, (0, *tensor.shape[1:])), [])
    return Tiled.joining(parts, 0)


class _Rows(Derived):
    """Some rows of a tensor that lies in a source or in memory."""

    def __init__(self, whole: Tensor, rows: Array) -> None:
        self._derive(Spec(whole.spec.element, (len(rows), *whole.shape[1:])), [whole])
        self.inputs, self._rows = (whole,), rows

    def recipe(self) -> Any:
        return id(self)

    def narrowed(self, how: Reindex) -> Tensor:
        assert how.axes == tuple(range(len(how.axes)))  # only a transfer cuts it, into boxes
        [whole] = self.inputs
        columns = whole.reindex(Reindex.box([range(whole.shape[0]), *how.ranges[1:]]))
        return _Rows(columns, self._rows[as_slice(how.ranges[0])])

    def steps(self, out: Array) -> Steps:
        [whole] = self.inputs
        if (values := whole.view()) is not None:
            if values.flags.c_contiguous and values.flags.aligned:
                values.take(self._rows, 0, out, "clip")  # which would copy any other array whole
            else:
                out[...] = values[self._rows]
        elif (extent := whole.extent()) and whole.spec.element.bits >= 8 and out.flags.c_contiguous:
            matrix = as_bytes(out).reshape(len(out), -1)
            extent.source.read_rows(extent.offset + self._rows * matrix.shape[1], matrix)
        else:
            yield _by_runs(whole, self._rows), out


def reshaped(value: Any, old: Shape, new: Shape) -> Any:
    """Drop and add axes. torch holds F4 in pairs, along a last axis that has stayed the last."""
    return value.reshape(new if old == tuple(value.shape) else (*new[:-1], value.shape[-1]))


def _rows(index: Any, length: int, name: str) -> Array:
    """The rows, counted from the start, in the shape of `index`."""
    is_foreign = hasattr(index, "tolist") and not isinstance(index, np.ndarray)
    rows = np.asarray(index.tolist() if is_foreign else index)
    if rows.size and rows.dtype.kind not in "iu":
        raise TypeError(
            f"The rows of tensor {quoted(name)} must be integers. For a mask, pass "
            "np.flatnonzero(mask)."
        )
    low, high = (int(rows.min()), int(rows.max())) if rows.size else (0, -1)
    if low < -length or high >= length:
        raise IndexError(
            f"Row {high if high >= length else low} is out of bounds for tensor {quoted(name)}, "
            f"which has {length:,}."
        )
    rows = rows.astype(np.int64, copy=False)
    return rows % length if low < 0 else rows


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
