"""A caller's own arrays as tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorkeep.errors import quoted
from tensorkeep.format import dtypes
from tensorkeep.format.dtypes import Array, Spec
from tensorkeep.storage.kernel import address_of
from tensorkeep.tensor.base import Place, Reindex, Tensor, read_only
from tensorkeep.tensor.blocks import blocks_of


def unsupported_dtype(name: str, dtype: Any) -> TypeError:
    return TypeError(
        f"Tensor {quoted(name)} has the dtype {dtype}, which safetensors cannot hold. "
        f"Convert it to one of: {', '.join(dtypes.BY_NAME)}."
    )


class InMemory(Tensor):
    """A numpy array of any strides and byte order."""

    def __init__(self, array: Array, name: str) -> None:
        dtype = dtypes.find(array.dtype)
        if dtype is None:
            raise unsupported_dtype(name, array.dtype)
        self.spec = Spec(dtype, array.shape)
        self._array = array
        self._name = name

    def array(self) -> Array:
        return read_only(self._array) if self._array.dtype.isnative else self.copy()

    def blocks(self, limit: int) -> Iterator[Array]:
        return blocks_of(self._array, limit)

    def reindex(self, how: Reindex) -> Tensor:
        return InMemory(how.apply(self._array), self._name)

    def place(self) -> Place:
        array = self._array
        # F4 and F6 take a byte each here, so for them a byte counts as that many bits.
        scale = min(8, self.spec.type.bits)
        strides = tuple([stride * scale for stride in array.strides])
        return Place(("memory", array.dtype.isnative), address_of(array) * scale, strides)
