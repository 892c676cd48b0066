"""What a caller may pass as a tensor: an array of some kind, or a `Lazy`."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from tensorkeep.errors import quoted
from tensorkeep.format import dtypes
from tensorkeep.format.dtypes import Array, Shape, Spec
from tensorkeep.storage.threads import ProcessLock
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.frameworks import from_torch, is_torch
from tensorkeep.tensor.memory import InMemory

# Held while a caller's function runs and its result is consumed, since it may reuse one buffer.
USER_CODE = ProcessLock()


class Lazy:
    """A tensor that is made when it is saved.

    `produce()` returns an array of this dtype and shape, or an iterable of blocks of its rows.
    """

    def __init__(self, dtype: Any, shape: Iterable[int], produce: Callable[[], Any]) -> None:
        if not callable(produce):
            raise TypeError(f"produce must be a function, not a {type(produce).__name__}.")
        found = dtypes.resolve(dtype)
        self.dtype = found.numpy
        self.shape = checked_shape(shape, found)
        self.produce = produce

    def __repr__(self) -> str:
        return f"Lazy({self.dtype.name}, {self.shape})"


def checked_shape(shape: Any, dtype: dtypes.DType) -> Shape:
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    problem = dtypes.shape_problem(lengths, dtype)
    if problem:
        raise ValueError(f"A tensor of shape {quoted(lengths)} {problem}.")
    return lengths


def is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__")


def as_item(value: Any, name: str) -> Array | Tensor:
    """A plain numpy array where `value` is or gives one, else a lazy tensor."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Lazy):
        return Produced(value, name)
    if is_torch(value):
        return from_torch(value, name)
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(
            f"Tensor {quoted(name)} has a mask, which would be lost. Pass its filled()."
        )
    if not is_array(value):
        raise TypeError(
            f"The value at {quoted(name)} is a {type(value).__name__}, not an array. Convert "
            "it with "
            "np.asarray, or use tk.save_tree for nested state and plain values."
        )
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"The value at {quoted(name)} gives no numpy array: {error}") from error


def as_tensor(value: Any, name: str) -> Tensor:
    item = as_item(value, name)
    return item if isinstance(item, Tensor) else InMemory(item, name)


class Produced(Tensor):
    calls_user_code = True

    def __init__(self, lazy: Lazy, name: str) -> None:
        self.spec = Spec(dtypes.resolve(lazy.dtype), lazy.shape)
        self._lazy = lazy
        self._name = name

    def key(self) -> Hashable:
        return self._lazy

    def _parts(self) -> Iterator[Any]:
        with USER_CODE():
            result = self._lazy.produce()
            whole = is_array(result) or not isinstance(result, Iterable)
            parts = iter([result] if whole else result)
        while True:
            with USER_CODE():
                part = next(parts, parts)
            if part is parts:
                return
            yield part

    def blocks(self, limit: int) -> Iterator[Array]:
        spec = self.spec
        rows, wanted = 0, spec.shape[0] if spec.shape else 1
        for value in self._parts():
            part = as_tensor(value, self._name)
            rows += part.shape[0] if part.shape else 1
            alike = part.spec.type is spec.type and len(part.shape) == len(spec.shape)
            if not alike or part.shape[1:] != spec.shape[1:] or rows > wanted:
                raise self._mismatch(f"{part.spec}, which brings it to {rows:,} rows")
            yield from part.blocks(limit)
            del part, value  # before the next one is made
        if rows != wanted:
            raise self._mismatch(f"only {rows:,} rows")

    def _mismatch(self, got: str) -> ValueError:
        return ValueError(
            f"Lazy tensor {quoted(self._name)} is declared as {self.spec}, but produce() "
            f"gave {got}."
        )
