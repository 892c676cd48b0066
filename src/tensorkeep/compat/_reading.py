"""`safe_open` and `deserialize`."""

from __future__ import annotations

import operator
import os
import re
from typing import Any

from .._core import frameworks
from .._core.errors import FormatError, UnsupportedError
from .._core.header.codec import HeaderColumns
from .._core.header.dtypes import Shape, Spec
from .._core.messages import addressing, quoted, suggestion
from .._core.reader import sniff
from .._core.reader.safetensors import read_stored
from .._core.reader.sniff import Probe
from .._core.storage.local_sources import open_file
from .._core.storage.source import Buffer, Source
from .._core.tensor import loading
from .._core.tensor.base import Tensor
from .._core.tensor.slicing import parse_index, reshaped
from .._core.tensor.table import Table
from . import _frameworks
from ._errors import SafetensorError, require, translated
from ._frameworks import PADDLE, TORCH, Converter

_DEVICES = "cpu|mps|(cuda|npu|xpu|xla|mlu|musa|hpu)(:.*)?"


def _stored(source: Source) -> tuple[Table, HeaderColumns]:
    probe = Probe(source)
    if probe.container not in ("safetensors", None):
        kinds = {"index": "JSON", "npy": "a numpy file", "pickle": "a pickle"}
        raise SafetensorError(
            f"{source.label} is {kinds.get(str(probe.container), 'a PyTorch or .npz file')}, not "
            "safetensors. tensorkeep.load reads checkpoints of that kind."
        )
    if probe.container is None and (mistake := sniff.mistake(probe.prefix)):
        raise SafetensorError(f"{source.label} {mistake}")
    try:
        with addressing("drop-in"):
            return read_stored(probe)[:2]
    except FormatError as error:
        raise translated(error) from None


def _buffer(data: bytes) -> Source:
    require(data, bytes, "The data")
    return Buffer(data, "copy")


def deserialize(bytes: bytes) -> list[tuple[str, dict[str, Any]]]:
    """Each tensor's name with its dtype code, shape and data."""
    header = _stored(_buffer(bytes))[1]
    view = memoryview(bytes)[header.data_start :]
    return [
        (
            name,
            {
                "dtype": spec.element.code,
                "shape": list(spec.shape),
                "data": bytearray(view[begin : begin + spec.nbytes]),
            },
        )
        for name, spec, begin in zip(header.names, header.specs, header.begins, strict=True)
    ]


def load(data: bytes, framework: Converter, device: Any = "cpu") -> dict[str, Any]:
    return _File(_buffer(data), framework, device).tensors()


def _device(device: Any, framework: Converter) -> Any:
    if device is None or device == "cpu":
        return "cpu"
    if not (
        re.fullmatch(_DEVICES, device)
        if isinstance(device, str)
        else isinstance(device, int) and device >= 0
    ):
        raise SafetensorError(
            f"The device {quoted(device)} is not valid. Pass a name such as 'cpu' or 'cuda:0', "
            "or a number."
        )
    if isinstance(device, str) and not device.partition(":")[2].isdigit() and ":" in device:
        raise ValueError(f"The device {quoted(device)} needs a number after its colon.")
    if framework not in (TORCH, PADDLE):
        raise SafetensorError(
            f"Only torch and paddle tensors can be put on the device {quoted(device)}."
        )
    return "cuda:0" if device == "cuda" else device


class _File:
    """A file's stored tensors, read as one framework's on one device."""

    def __init__(self, source: Source, framework: Converter, device: Any) -> None:
        self.source = source
        self.table, self.header = _stored(source)
        self._framework = framework
        self._module = framework.imported()
        self._device = device
        self._torch = frameworks.named("torch") if framework is TORCH else None

    def _read(self, table: Table, device: Any) -> list[Any]:
        if self._torch:
            try:
                self._torch.check(table)
            except UnsupportedError as error:
                raise translated(error) from None
            return self._torch.tensors(table, self._torch.device(device))
        arrays = loading.copies_of(table)
        if self._framework is not _frameworks.NUMPY:
            for i, array in enumerate(arrays):
                arrays[i] = self._framework.from_numpy(self._module, array, device)
        return arrays

    def _read_one(self, name: str, tensor: Tensor, device: Any) -> Any:
        if not self._torch:
            return self._framework.from_numpy(self._module, loading.read(tensor), device)
        view = self._torch.view(tensor) if device == "cpu" else None
        return self._read(Table.of_tensors({name: tensor}), device)[0] if view is None else view

    def tensors(self) -> dict[str, Any]:
        return dict(zip(self.header.names, self._read(self.table, self._device), strict=True))

    def tensor(self, name: str) -> Any:
        return self._read_one(name, self.table[name].tensor, self._device)

    def part(self, name: str, index: Any) -> Any:
        whole = self.table[name].tensor
        if self._torch and self.source.mode == "writable":
            if index is ...:
                return self._read_one(name, whole, self._device)
            # As in the reference, torch itself indexes a mapped tensor, by its own rules.
            part = self._read_one(name, whole, "cpu")[index]
            return part if self._device == "cpu" else part.to(self._device)
        try:
            how, shape = parse_index(_checked(index, whole.shape), whole.shape, name)
        except IndexError as error:
            raise translated(error) from None
        if self._torch:
            return reshaped(
                self._read_one(name, whole.reindex(how), self._device), how.shape, shape
            )
        array = loading.read(whole.reindex(how)).reshape(shape)
        return self._framework.from_numpy(self._module, array, self._device)


def _checked(index: Any, shape: Shape) -> tuple[Any, ...]:
    """`index`, if the reference takes it: it is stricter than numpy."""
    if isinstance(index, list) and not index:
        return (slice(0),)
    items = list(index) if isinstance(index, tuple) else [index]
    after_ellipsis = False
    for i, item in enumerate(items):
        after_ellipsis |= item is ...
        if isinstance(item, slice) and len(items) - after_ellipsis <= len(shape):
            _check_slice(item, shape[i - len(items) if after_ellipsis else min(i, len(shape) - 1)])
        elif item is not ... and not isinstance(item, slice):
            try:
                items[i] = operator.index(item)
            except TypeError:
                raise SafetensorError(
                    f"An index is an int, a slice or ..., not {quoted(item)}."
                ) from None
    return tuple(items)


def _check_slice(part: slice, length: int) -> None:
    if part.step is not None and part.step < 1:
        raise SafetensorError(f"A slice's step must be at least 1, not {part.step}.")
    if (part.start or 0) >= max(length, 1) or (part.stop or 0) > length:
        raise SafetensorError(f"{part} is out of bounds for an axis of length {length}.")


class PySafeSlice:
    """A tensor that is read when it is indexed."""

    def __init__(self, file: _File, name: str) -> None:
        self._file = file
        self._name = name
        self._spec = file.header.specs[file.table.rows[name]]

    def get_shape(self) -> list[int]:
        return list(self._spec.shape)

    def get_dtype(self) -> str:
        return self._spec.element.code

    def __getitem__(self, index: Any) -> Any:
        return self._file.part(self._name, index)


class TensorMeta:
    """A tensor's entry in the header. Its offsets count from the start of the data."""

    def __init__(self, spec: Spec, begin: int) -> None:
        self._spec, self._begin = spec, begin

    @property
    def dtype(self) -> str:
        return self._spec.element.code

    @property
    def shape(self) -> list[int]:
        return list(self._spec.shape)

    @property
    def data_offsets(self) -> tuple[int, int]:
        return self._begin, self._begin + self._spec.nbytes

    def __repr__(self) -> str:
        return (
            f'TensorMeta {{ dtype: "{self.dtype}", shape: {self.shape}, '
            f"data_offsets: {self.data_offsets} }}"
        )


class safe_open:
    """Open a safetensors file, and read its tensors on demand."""

    def __init__(
        self,
        filename: str | os.PathLike[str],
        framework: str,
        device: str | int | None = "cpu",
        *,
        backend: str = "mmap",
    ) -> None:
        path = os.fspath(filename)
        require(path, str, "filename")
        require(framework, str, "framework")
        require(backend, str, "backend")
        if backend not in ("mmap", "pread"):
            raise SafetensorError(f"backend must be 'mmap' or 'pread', not {quoted(backend)}.")
        found = _frameworks.named(framework)
        device = _device(device, found)
        # The reference gives other frameworks a fresh copy on each read, as plain reads do.
        source = open_file(path, "writable" if found is TORCH and backend == "mmap" else "copy")
        self._file: _File | None = _File(source, found, device)

    def _open(self) -> _File:
        if self._file is None:
            raise SafetensorError("This file is closed. Use it inside its with block.")
        return self._file

    def _holding(self, name: str) -> _File:
        file = self._open()
        require(name, str, "name")
        if name not in file.table.rows:
            raise SafetensorError(
                f"{file.source.label} has no tensor {quoted(name)}.{suggestion(name, file.table)}"
            )
        return file

    def keys(self) -> list[str]:
        return sorted(self._open().header.names)

    def offset_keys(self) -> list[str]:
        return list(self._open().header.names)

    def metadata(self) -> dict[str, str] | None:
        metadata = self._open().header.metadata
        return None if metadata is None else dict(metadata)

    def get_tensor(self, name: str) -> Any:
        return self._holding(name).tensor(name)

    def get_tensor_meta(self, name: str) -> TensorMeta:
        file = self._holding(name)
        row = file.table.rows[name]
        return TensorMeta(file.header.specs[row], file.header.begins[row])

    def get_tensors(self) -> dict[str, Any]:
        return self._open().tensors()

    def get_slice(self, name: str) -> PySafeSlice:
        return PySafeSlice(self._holding(name), name)

    def __enter__(self) -> safe_open:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file = None
