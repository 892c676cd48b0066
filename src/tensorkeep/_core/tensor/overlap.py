"""Whether writing to some of a caller's tensors would change what others read."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Mapping
from itertools import accumulate
from types import SimpleNamespace

import numpy as np

from ..concurrency import CALLERS_MEMORY
from ..header.dtypes import Array
from ..header.strides import span
from .base import Tensor, graph_of
from .stored import InMemory, Stored


class Written:
    """The memory of tensors that are about to be overwritten.

    It goes by the ends of each, on whatever device, so it may see an overlap that is none.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        spans = sorted(filter(None, map(_addresses, tensors)))
        self._lows = [low for low, _ in spans]
        self._reach = list(accumulate([high for _, high in spans], max))

    def is_read_by(self, tensor: Tensor) -> bool:
        for node in graph_of(tensor):
            if span := _addresses(node):
                before = bisect_left(self._lows, span[1])
                if before and self._reach[before - 1] > span[0]:
                    return True
        return False


def _addresses(tensor: Tensor) -> tuple[int, int] | None:
    if tensor.inputs or not tensor.needs & CALLERS_MEMORY or not tensor.spec.size:
        return None
    if isinstance(tensor, Stored):  # the caller may hold views of a copy-on-write map
        data = tensor.source.borrow(*tensor.covering()[1:])
        return None if data is None else _addresses(InMemory(data, ""))
    footprint = tensor.footprint()
    if footprint is None:
        return None
    low, high = span(footprint.address, tensor.shape, footprint.strides)
    return low, high - 1 + tensor.spec.element.bits


def overlapping(tensors: Mapping[str, Tensor]) -> tuple[str, str] | None:
    """Two of a caller's tensors that truly share an element, or one that repeats its own, twice."""
    spans = sorted([(span, name) for name, t in tensors.items() if (span := _addresses(t))])
    open_: list[tuple[int, str]] = []
    for (low, high), name in spans:
        shadow, space = _shadow(tensors[name])
        if 0 in [step for step, n in zip(shadow.strides, shadow.shape, strict=True) if n > 1]:
            return name, name
        open_ = [(reach, other) for reach, other in open_ if reach > low]
        for _, other in open_:
            theirs, their_space = _shadow(tensors[other])
            if space == their_space and np.shares_memory(shadow, theirs):
                return other, name
        open_.append((high, name))
    return None


def _shadow(tensor: Tensor) -> tuple[Array, Hashable]:
    """An array at a tensor's address, with a byte for each of its bits. It must never be read."""
    footprint = tensor.footprint()
    assert footprint
    interface = {
        "version": 3,
        "typestr": f"V{tensor.spec.element.bits}",
        "shape": tensor.shape,
        "strides": footprint.strides,
        "data": (footprint.address, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)), footprint.space
