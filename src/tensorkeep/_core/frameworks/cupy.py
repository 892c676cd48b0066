"""cupy.

Each copy first waits for its whole device. A caller's stream cannot be borrowed: the per-thread one
is another stream on a worker's thread, and leaving `with stream` undoes the caller's `use()`.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import cupy
import numpy as np

from ..concurrency import CALLERS_MEMORY
from ..header import dtypes
from ..header.dtypes import Array, Shape, Spec, unsupported_dtype
from ..messages import quoted
from ..tensor.base import Footprint, Reindex, Tensor
from ..tensor.blocks import boxes_between, copy_into
from .base import Framework, Upload


def _pinned(size: int) -> Array:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(max(size, 1)), np.uint8, size)


def _integers(value: Any) -> Any:
    """cupy has kernels for these, whatever it has for the dtype itself."""
    return value.view(f"u{value.itemsize}")


class _Download(Tensor):
    needs = CALLERS_MEMORY

    def __init__(self, value: Any, element: dtypes.DType) -> None:
        self.spec = Spec(element, value.shape)
        self._value = value

    def reindex(self, how: Reindex) -> Tensor:
        return _Download(how.apply(self._value), self.spec.element)

    def read_into(self, out: Array) -> None:
        if out.size:
            with (device := self._value.device):
                device.synchronize()
                host = np.ndarray(out.shape, f"u{out.itemsize}", _pinned(out.nbytes))
                _integers(self._value).copy(order="C").get(out=host)
                device.synchronize()
            copy_into(out, host)

    def footprint(self) -> Footprint:
        value = self._value
        strides = tuple([stride * 8 for stride in value.strides])
        return Footprint(
            (f"cuda:{value.device.id}", None, False, False), value.data.ptr * 8, strides
        )


class _Upload(Upload):
    def __init__(self, value: Any) -> None:
        self._value = _integers(value)

    def write(self, skip: int, data: Array) -> None:
        value, size = self._value, self._value.itemsize
        source = data.view(value.dtype)
        with (device := value.device):
            device.synchronize()
            for box in boxes_between(value.shape, skip // size, (skip + data.size) // size):
                part = value[Reindex.box(box).slices()]
                host, source = source[: part.size].reshape(part.shape), source[part.size :]
                if part.flags.c_contiguous:
                    part.set(host)
                else:
                    part[...] = cupy.asarray(host)
            device.synchronize()


class Cupy(Framework):
    name = "cupy"

    def describe(self, value: Any, name: str) -> Spec:
        element = dtypes.find(value.dtype)
        if element is None or element.bits < 8:
            raise unsupported_dtype(name, value.dtype)
        return Spec(element, value.shape)

    def download(self, value: Any, name: str) -> Tensor:
        return _Download(value, self.describe(value, name).element)

    def device(self, given: Any) -> Any:
        if isinstance(given, str):
            kind, _, number = given.partition(":")
            if kind != "cuda" or not (number or "0").isdigit():
                raise ValueError(f"cupy has no device {quoted(given)}. Pass 'cuda:0', or a number.")
            given = int(number) if number else None
        return given if isinstance(given, cupy.cuda.Device) else cupy.cuda.Device(given)

    def lacks(self, spec: Spec) -> str | None:
        try:
            holds = spec.element.bits >= 8 and cupy.empty(0, spec.dtype).dtype == spec.dtype
        except (TypeError, ValueError):
            holds = False
        return None if holds else "which this cupy has no type for. Cast it with where=."

    def allocate(self, spec: Spec, device: Any) -> Any:
        with device:
            return cupy.empty(spec.shape, spec.dtype)

    def identity(self, value: Any) -> Hashable:
        return value.device.id, value.data.ptr, value.shape, value.strides, value.dtype

    def upload_buffer(self, size: int, values: Sequence[Any]) -> Array:
        with values[0].device:  # or a new thread would make a context on device 0
            return _pinned(size)

    def uploader(self, value: Any) -> Upload:
        return _Upload(value)

    def part(self, base: Any, offset: int, shape: Shape, strides: Shape) -> Any:
        steps = [stride * base.itemsize for stride in strides]
        return cupy.lib.stride_tricks.as_strided(base.reshape(-1)[offset:], shape, steps)


FRAMEWORK = Cupy()
