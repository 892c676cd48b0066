"""Tensors to and from torch. It is used only if the caller has imported it, or asks for it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorkeep.errors import quoted
from tensorkeep.format import packing
from tensorkeep.format.dtypes import BY_TORCH_NAME, F4, Array, DType, Shape, Spec
from tensorkeep.storage.source import CHUNK_BYTES
from tensorkeep.tensor.base import Place, Tensor
from tensorkeep.tensor.blocks import blocks_of, boxes
from tensorkeep.tensor.memory import unsupported_dtype


def is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def torch_spec(value: Any, name: str) -> Spec:
    dtype = BY_TORCH_NAME.get(str(value.dtype).removeprefix("torch."))
    if dtype is None or (dtype is F4 and not value.dim()):
        raise unsupported_dtype(name, value.dtype)
    return Spec(dtype, unpaired(dtype, tuple(value.shape)))


def unpaired(dtype: DType, shape: Shape) -> Shape:
    """The logical shape of a torch tensor. Its F4 holds two values in each element."""
    return (*shape[:-1], shape[-1] * 2) if dtype is F4 and shape else shape


def torch_layout(spec: Spec) -> tuple[str, Shape] | None:
    """torch's dtype name and shape for `spec`, if it has them."""
    if spec.type is F4 and spec.shape and spec.shape[-1] % 2 == 0:
        return "float4_e2m1fn_x2", (*spec.shape[:-1], spec.shape[-1] // 2)
    return (spec.type.name, spec.shape) if spec.type.bits >= 8 else None


def to_torch(torch: Any, data: Array, offset: int, nbytes: int, dtype: Any, shape: Shape) -> Any:
    """A tensor over writable bytes, aligned or not. `from_numpy` would refuse ml_dtypes' types."""
    if not nbytes:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(data, dtype=dtype, count=nbytes // dtype.itemsize, offset=offset)
    return flat if len(shape) == 1 else flat.view(shape)


def from_torch(value: Any, name: str) -> Array | Tensor:
    """A numpy view of the tensor's memory where there is one, else a lazy tensor."""
    torch = sys.modules["torch"]
    if value.is_meta:
        raise TypeError(
            f"Tensor {quoted(name)} is on the meta device, so it has no values to save."
        )
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(
            f"Tensor {quoted(name)} is sparse, nested or quantized. Convert it to a plain one with "
            "to_dense(), to_padded_tensor() or dequantize()."
        )
    if hasattr(value, "__tensor_flatten__"):
        raise TypeError(
            f"Tensor {quoted(name)} is a {type(value).__name__}, which wraps other tensors. "
            "Convert it to a plain one first, such as with full_tensor() or dequantize()."
        )
    spec = torch_spec(value, name)
    value = value.detach()
    if value.is_cpu and spec.type is not F4 and not value.is_conj() and not value.is_neg():
        return _integers(value).view(spec.dtype)
    return Torch(value, spec)


def _integers(value: Any) -> Array:
    torch = sys.modules["torch"]
    alike = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[value.element_size()]
    return np.asarray(value.view(alike).numpy())


class Torch(Tensor):
    """A torch tensor that needs a copy: it is on a device, conjugated, negated or F4."""

    def __init__(self, value: Any, spec: Spec) -> None:
        self.spec = spec
        self._value = value

    def _elements(self, limit: int) -> Iterator[Array]:
        if self.spec.size:
            for box in boxes(tuple(self._value.shape), limit):
                part = self._value[box].resolve_conj().resolve_neg().cpu()
                yield from blocks_of(_integers(part), limit)

    def blocks(self, limit: int) -> Iterator[Array]:
        for block in self._elements(limit):
            if self.spec.type is F4:
                yield from blocks_of(packing.unpack(block, F4), limit)
            else:
                yield block.view(self.spec.dtype)

    def chunks(self) -> Iterator[Array]:
        return self._elements(CHUNK_BYTES) if self.spec.type is F4 else super().chunks()

    def place(self) -> Place | None:
        value = self._value
        if not value.data_ptr():  # some devices have no addresses
            return None
        strides = [stride * value.element_size() * 8 for stride in value.stride()]
        if self.spec.type is F4:
            if strides[-1] != 8:
                return None
            strides[-1] = 4
        space = (str(value.device), value.is_conj(), value.is_neg())
        return Place(space, value.data_ptr() * 8, tuple(strides))
