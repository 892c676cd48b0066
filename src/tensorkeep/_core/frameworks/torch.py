"""torch. Nothing here calls `.numpy()`, which makes a tensor's storage unresizable for good."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ..concurrency import CALLERS_MEMORY, IN_ORDER
from ..header import dtypes
from ..header.dtypes import (
    BY_TORCH_NAME,
    F4,
    Array,
    Shape,
    Spec,
    unpaired,
    unsupported_dtype,
)
from ..header.strides import span
from ..messages import quoted
from ..storage import kernel
from ..storage.source import as_bytes
from ..tensor import loading
from ..tensor.base import Footprint, Reindex, Tensor
from ..tensor.blocks import boxes_between, copy_into
from ..tensor.table import Table
from .base import Framework, Upload

_DTYPES = {
    element: getattr(torch, name) for name, element in BY_TORCH_NAME.items() if hasattr(torch, name)
}
_ELEMENTS = {dtype: element for element, dtype in _DTYPES.items()}
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CPU = torch.device("cpu")


def is_on_host(value: Any) -> bool:
    return bool(value.is_cpu)


def is_distributed(value: Any) -> bool:
    return hasattr(value, "device_mesh") and hasattr(value, "_local_tensor")


def _is_plain(value: Any) -> bool:
    return is_on_host(value) and not value.is_conj() and not value.is_neg()


def _paired(spec: Spec) -> Shape:
    return (*spec.shape[:-1], spec.shape[-1] // 2) if spec.element is F4 else spec.shape


class _Memory:
    """Shows numpy a CPU tensor's elements as integers, and keeps the tensor alive."""

    def __init__(self, value: Any) -> None:
        self._value = value
        size = value.element_size()
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"<u{size}",
            "shape": tuple(value.shape),
            "strides": tuple([stride * size for stride in value.stride()]),
            "data": (value.data_ptr(), False),
        }


def _integers(value: Any) -> Array:
    """Valid only until the tensor's storage is resized, so it is never given to a caller."""
    if not value.numel():
        return np.empty(value.shape, f"u{value.element_size()}")
    return np.asarray(_Memory(value))


def check_storage(value: Any, name: str) -> None:
    if not value.numel() or value.device.type not in ("cpu", "cuda"):
        return
    needed = span(value.storage_offset(), value.shape, value.stride())[1] * value.element_size()
    try:
        storage = value.untyped_storage()
        present = storage.nbytes() if storage.device == value.device and storage.data_ptr() else 0
    except (NotImplementedError, RuntimeError):  # a tensor with no storage, as under vmap
        present = 0
    if present < needed:
        raise ValueError(
            f"Tensor {quoted(name)} needs {needed:,} bytes, and its storage has {present:,}: it "
            "was freed, or the tensor is fake. With FSDP, use the model's state_dict(), or work "
            "inside summon_full_params."
        )


def _stream_of(value: Any) -> Any:
    return torch.cuda.current_stream(value.device) if value.is_cuda else None


@contextmanager
def _on(stream: Any) -> Iterator[None]:
    """A blocking copy on the caller's stream cannot race the caller's kernels.

    A new thread's device is cuda:0. Leaving a stream sets the device that was current on entering
    it, which would make a context there. Leaving `torch.cuda.device` makes none.
    """
    if stream is None:
        yield
        return
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class _Download(Tensor):
    """A region of a caller's tensor."""

    is_from_torch = True

    def __init__(self, value: Any, whole: Spec, name: str, region: Reindex | None = None) -> None:
        self.spec = whole if region is None else Spec(whole.element, region.shape)
        self._value = value
        self._whole = whole
        self._name = name
        self._region = region
        self._stream = _stream_of(value)
        is_thread_safe = value.is_cpu or value.is_cuda
        self.needs = CALLERS_MEMORY | (0 if is_thread_safe else IN_ORDER)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Download, (self._value, self._whole, self._name, self._region)

    def reindex(self, how: Reindex) -> Tensor:
        region = how if self._region is None else self._region.then(how)
        part = _Download(self._value, self._whole, self._name, region)
        part._stream = self._stream
        return part

    def borrow(self) -> Array | None:
        check_storage(self._value, self._name)
        if not _is_plain(self._value) or self.spec.element is F4:
            return None
        array = _integers(self._value).view(self.dtype)
        return array if self._region is None else self._region.apply(array)

    def version(self) -> int | None:
        return None if self._value.is_inference() else int(self._value._version)

    def copies_are_read_only(self) -> bool:
        return True

    def read_into(self, out: Array) -> None:
        values = self.borrow()
        if out.size:
            copy_into(out, self._fetched() if values is None else values)

    def _fetched(self) -> Array:
        region = self._region or Reindex.of(self._whole.shape)
        box = [range(min(r[0], r[-1]), max(r[0], r[-1]) + 1) for r in region.ranges]
        corner = [part.start for part in box]
        if self.spec.element is F4:
            box[-1] = range(box[-1].start // 2, (box[-1].stop + 1) // 2)
            corner[-1] = box[-1].start * 2
        with _on(self._stream):
            part = self._value[Reindex.box(box).slices()].resolve_conj().resolve_neg()
            part = part.view(_CARRIERS[part.element_size()])
            host = torch.empty(part.shape, dtype=part.dtype, device=_CPU, pin_memory=part.is_cuda)
            array = _integers(host.copy_(part))
        if self.spec.element is F4:
            array = dtypes.unpack(array.reshape(-1), F4).reshape(unpaired(F4, array.shape))
        landed = region.within(tuple(corner), array.shape)
        assert landed
        return landed[1].apply(array.view(self.dtype))

    def footprint(self) -> Footprint | None:
        value = self._value
        try:
            address = value.data_ptr() * 8
        except RuntimeError:  # some devices have no addresses
            address = 0
        strides = [stride * value.element_size() * 8 for stride in value.stride()]
        if not address or (self.spec.element is F4 and strides[-1] != 8):
            return None
        storage = None
        if not (is_on_host(value) or value.is_cuda):
            # On MPS, data_ptr() is a handle plus an offset. So each storage is a space of its own.
            storage = value.untyped_storage()._cdata
            start = (storage // 16 % (1 << 20) + 1) << 42
            address = start + value.storage_offset() * value.element_size() * 8
        if self.spec.element is F4:
            strides[-1] = 4
        if self._region is not None:
            pairs = list(zip(self._region.ranges, strides, strict=True))
            address += sum([part.start * stride for part, stride in pairs])
            strides = [pairs[axis][0].step * pairs[axis][1] for axis in self._region.axes]
        if _is_plain(value) and self.spec.element is not F4:
            return Footprint(("memory", True), address, tuple(strides))  # as a numpy array's
        space = str(value.device), storage, value.is_conj(), value.is_neg()
        return Footprint(space, address, tuple(strides))


class _Upload(Upload):
    def __init__(self, value: Any) -> None:
        self._value = value.detach()
        self._stream = _stream_of(value)
        self.is_thread_safe = value.is_cpu or value.is_cuda

    def write(self, skip: int, data: Array) -> None:
        value, size = self._value, self._value.element_size()
        # A copy, where the bytes of a tensor before this one leave them unaligned.
        aligned = data if kernel.address_of(data) % size == 0 else data.copy()
        source = torch.frombuffer(aligned, dtype=value.dtype)
        if not value.is_conj() and not value.is_neg():
            value, source = value.view(_CARRIERS[size]), source.view(_CARRIERS[size])
        # Each thread has a mode of its own, and this one may change any tensor.
        with torch.inference_mode(), _on(self._stream):
            for box in boxes_between(tuple(value.shape), skip // size, (skip + data.size) // size):
                part = value[Reindex.box(box).slices()]
                part.copy_(source[: part.numel()].view(part.shape))
                source = source[part.numel() :]


@lru_cache(256)  # a model has few shapes, and a background save's caller waits for this
def _box_of_rank(shape: Shape, cuts: tuple[tuple[int, int, Any], ...]) -> Reindex | None:
    """Cut each axis's indices as torch cuts a tensor, and see whether this rank's make a box.

    Each cut is the length of an axis of the mesh, this rank's place on it, and the placement.
    """
    indices: dict[int, Any] = {}
    for size, place, placement in cuts:
        if not placement.is_replicate():
            axis = placement.dim
            lengths = [n if i == axis else 1 for i, n in enumerate(shape)]
            positions = indices.get(axis, torch.arange(shape[axis], device=_CPU).view(lengths))
            indices[axis] = placement._split_tensor(positions, size, with_padding=False)[0][place]
    box = list(map(range, shape))
    for axis, positions in indices.items():
        first = int(positions.min()) if positions.numel() else 0
        box[axis] = range(first, first + positions.numel())
        if not torch.equal(positions.flatten(), torch.arange(first, box[axis].stop, device=_CPU)):
            return None
    return Reindex.box(box)


class Torch(Framework):
    name = "torch"

    def describe(self, value: Any, name: str) -> Spec:
        element = _ELEMENTS.get(value.dtype)
        if element is None or (element is F4 and not value.dim()):
            raise unsupported_dtype(name, value.dtype)
        return Spec(element, unpaired(element, tuple(value.shape)))

    def check_plain(self, value: Any, name: str) -> None:
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            raise TypeError(
                f"Tensor {quoted(name)} is sparse, nested or quantized. Convert it to a plain one "
                "with to_dense(), to_padded_tensor() or dequantize()."
            )
        if hasattr(value, "__tensor_flatten__"):
            way_out = (
                "Pass group= on every rank, or convert it with full_tensor()."
                if is_distributed(value)
                else "Convert it to a plain one first, such as with dequantize()."
            )
            raise TypeError(
                f"Tensor {quoted(name)} is a {type(value).__name__}, which wraps other tensors. "
                + way_out
            )

    def download(self, value: Any, name: str) -> Tensor:
        if value.is_meta:
            raise TypeError(
                f"Tensor {quoted(name)} is on the meta device, so it has no values to save."
            )
        self.check_plain(value, name)
        spec = self.describe(value, name)
        check_storage(value, name)
        return _Download(value.detach(), spec, name)

    def device(self, given: Any) -> Any:
        try:
            device = _CPU if given is None else torch.device(given)
        except RuntimeError as error:
            raise ValueError(f"torch has no device {quoted(given)}: {error}") from None
        if device.type == "meta":
            raise ValueError("The meta device holds no values. Use `infos` for dtypes and shapes.")
        return device

    def lacks(self, spec: Spec) -> str | None:
        if spec.element not in _DTYPES:
            return "which torch has no type for. Cast it with where=, or read it with numpy."
        if spec.element is F4 and (not spec.shape or spec.shape[-1] % 2):
            return (
                "and torch holds F4 in pairs along the last axis. Cast it, or read it with numpy."
            )
        return None

    def allocate(self, spec: Spec, device: Any) -> Any:
        value = torch.empty(_paired(spec), dtype=_DTYPES[spec.element], device=device)
        if spec.nbytes > kernel.HUGE_PAGE and value.is_cpu:
            kernel.prefer_huge_pages(_integers(value))
        return value

    def memory(self, value: Any) -> Array | None:
        return as_bytes(_integers(value)) if _is_plain(value) and value.is_contiguous() else None

    def upload_buffer(self, size: int, values: Sequence[Any]) -> Array:
        device = next((value.device for value in values if value.is_cuda), None)
        with torch.cuda.device(device) if device else nullcontext():  # pinning needs a context
            return _integers(
                torch.empty(size, dtype=torch.uint8, device=_CPU, pin_memory=bool(device))
            )

    def uploader(self, value: Any) -> Upload:
        return _Upload(value)

    def part(self, base: Any, offset: int, shape: Shape, strides: Shape) -> Any:
        if min(strides, default=0) < 0 or _ELEMENTS[base.dtype] is F4 or not base.is_contiguous():
            return None
        return base.as_strided(shape, strides, base.storage_offset() + offset)

    def tensors(self, table: Table, device: Any) -> list[Any]:
        if device != _CPU:
            return super().tensors(table, device)
        values = list(map(self._over, loading.views_of(table)[0], table.specs))
        rows = [row for row, value in enumerate(values) if value is None]
        copies = super().tensors(table.take(rows), device) if rows else ()
        for row, value in zip(rows, copies, strict=True):
            values[row] = value
        return values

    def identity(self, value: Any) -> Hashable:
        local = value._local_tensor if is_distributed(value) else value
        if local.layout != torch.strided or local.is_nested or hasattr(local, "__tensor_flatten__"):
            return id(value)
        # The storage itself and not its address, which an empty or a meta tensor lacks.
        place = local.untyped_storage()._cdata, local.storage_offset(), local.stride()
        return *place, value.shape, value.dtype, local.is_conj(), local.is_neg()

    def blank(self, old: Any, spec: Spec, device: Any) -> Any:
        if is_distributed(old):
            mesh = old.device_mesh
            where = (device or mesh.device_type) if old.is_meta else old.device
            piece = self.allocate(Spec(spec.element, tuple(old._local_tensor.shape)), where)
            # Not from_local, which would move a shard that is offloaded to the mesh's device.
            meta = old._spec.tensor_meta._replace(dtype=piece.dtype)
            layout = old._spec.shallow_copy_with_tensor_meta(meta)
            return type(old.detach())(piece, layout, requires_grad=False)
        return self.allocate(spec, self.device(device) if old.is_meta else old.device)

    def dressed(self, new: Any, old: Any) -> Any:
        """`new` as a parameter if `old` is one, and wanting a gradient if that does."""
        if isinstance(old, torch.nn.Parameter):
            return torch.nn.Parameter(new, requires_grad=old.requires_grad)
        return new.requires_grad_(old.requires_grad)

    def become(self, old: Any, new: Any) -> None:
        """Give a meta tensor values. It stays the same object, so its ties and optimizers hold."""
        new = self.dressed(new, old)
        new.__class__ = old.__class__
        vars(new).update(vars(old))
        torch.utils.swap_tensors(old, new)

    def local(self, value: Any, name: str) -> tuple[Any, Reindex | None]:
        if not is_distributed(value):
            self.check_plain(value, name)
            return value, None
        piece, mesh = value._local_tensor, value.device_mesh
        self.check_plain(piece, name)
        coordinate = mesh.get_coordinate()
        if coordinate is None:  # this rank is not in the mesh
            return piece, Reindex.box([range(0)] * value.dim())
        if partial := [p for p in value.placements if not (p.is_replicate() or hasattr(p, "dim"))]:
            raise TypeError(
                f"Tensor {quoted(name)} has the placement {partial[0]}, so no rank has its "
                "values. Redistribute it to Shard or Replicate first."
            )
        cuts = tuple(zip(mesh.shape, coordinate, value.placements, strict=True))
        box = _box_of_rank(tuple(value.shape), cuts)
        if box is None or box.shape != piece.shape or self.describe(value, name).element is F4:
            raise TypeError(
                f"This rank's piece of tensor {quoted(name)} is not the one box of it that "
                f"{value.placements} stand for. Redistribute it to plain Shard placements first."
            )
        return piece, box

    def fill(self, table: Table, values: Sequence[Any]) -> None:
        super().fill(table, values)
        for value in values:
            if not value.is_inference():  # so that autograd knows that its values have changed
                torch.autograd.graph.increment_version(value)

    def view(self, tensor: Tensor) -> Any:
        return self._over(tensor.view(), tensor.spec) if tensor.spec.element in _DTYPES else None

    def _over(self, view: Array | None, spec: Spec) -> Any:
        """A tensor on a view's memory, aligned or not, if torch can have one."""
        if view is None or not spec.size or not view.flags.writeable:
            return None
        if view.flags.c_contiguous:
            flat = torch.frombuffer(view, dtype=_DTYPES[spec.element])
            return flat if len(spec.shape) == 1 else flat.view(spec.shape)
        if min(view.strides) < 0:
            return None
        return torch.from_numpy(view.view(f"i{view.itemsize}")).view(_DTYPES[spec.element])


FRAMEWORK = Torch()
