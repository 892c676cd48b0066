"""`safe_open` and `deserialize`."""

from __future__ import annotations

import operator
import os
import re
from typing import Any

from tensorkeep.compat import _frameworks
from tensorkeep.compat._errors import SafetensorError, require, translated
from tensorkeep.compat._frameworks import PADDLE, TORCH, Framework
from tensorkeep.errors import FormatError, quoted, suggestion
from tensorkeep.format import sniff
from tensorkeep.format.dtypes import Shape
from tensorkeep.read.safetensors import prefix_of, read_table
from tensorkeep.storage.files import open_file
from tensorkeep.storage.source import Buffer, Source
from tensorkeep.tensor.columns import ColumnTable
from tensorkeep.tensor.slicing import parse_index

_DEVICES = "cpu|mps|(cuda|npu|xpu|xla|mlu|musa|hpu)(:.*)?"


def _table(source: Source) -> ColumnTable:
    prefix = prefix_of(source)
    container = sniff.container(prefix)
    if container not in ("safetensors", None):
        kind = {"index": "JSON", "npy": "a numpy file"}.get(
            str(container), "a PyTorch or .npz file"
        )
        raise SafetensorError(
            f"{source.label} is {kind}, not safetensors. tensorkeep.load reads checkpoints of "
            "that kind."
        )
    if container is None and (mistake := sniff.mistake(prefix)):
        raise SafetensorError(f"{source.label} {mistake}")
    try:
        return read_table(source, prefix=prefix)
    except FormatError as error:
        raise translated(error) from None


def _bytes_table(data: bytes) -> ColumnTable:
    require(data, bytes, "The data")
    return _table(Buffer(data, "copy"))


def deserialize(bytes: bytes) -> list[tuple[str, dict[str, Any]]]:
    """Each tensor's name with its dtype code, shape and data."""
    table = _bytes_table(bytes)
    view = memoryview(bytes)[table.header.data_start :]
    return [
        (
            name,
            {
                "dtype": spec.type.code,
                "shape": list(spec.shape),
                "data": bytearray(view[begin : begin + spec.nbytes]),
            },
        )
        for name, spec, begin in zip(*table.header[1:4], strict=True)
    ]


def load(data: bytes, framework: Framework, device: Any = "cpu") -> dict[str, Any]:
    return _File(_bytes_table(data), framework, device).tensors()


def _device(device: Any, framework: Framework) -> Any:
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
    """A table, read as one framework's tensors on one device."""

    def __init__(self, table: ColumnTable, framework: Framework, device: Any) -> None:
        self.table = table
        self._framework = framework
        self._module = framework.imported()
        self._device = device

    def tensors(self) -> dict[str, Any]:
        if self._framework is TORCH:
            tensors = _frameworks.torch_tensors(self._module, self.table, None, self._device)
            return dict(zip(self.table.header.names, tensors, strict=True))
        arrays = self.table.arrays()
        if self._framework is not _frameworks.NUMPY:
            for name, array in arrays.items():
                arrays[name] = self._framework.from_numpy(self._module, array, self._device)
        return arrays

    def tensor(self, name: str) -> Any:
        if self._framework is TORCH:
            return _frameworks.torch_tensors(self._module, self.table, [name], self._device)[0]
        return self._framework.from_numpy(self._module, self.table.copy_of(name), self._device)

    def part(self, name: str, index: Any) -> Any:
        if self._framework is TORCH and self.table.source.mode == "writable":
            # As in the reference, torch itself indexes a mapped tensor, by its own rules.
            part = _frameworks.torch_tensors(self._module, self.table, [name], "cpu")[0][index]
            return part if self._device == "cpu" else part.to(self._device)
        whole = self.table.stored(name)
        try:
            how, shape = parse_index(_checked(index, whole.shape), whole.shape, name)
        except IndexError as error:
            raise translated(error) from None
        part = whole.reindex(how)
        if self._framework is TORCH:
            return _frameworks.torch_copy(self._module, part, shape).to(self._device)
        return self._framework.from_numpy(self._module, part.copy().reshape(shape), self._device)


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
    if min(part.start or 0, part.stop or 0) < 0:
        raise OverflowError(f"The bounds of {part} must not be negative. Count from the start.")
    if (part.start or 0) >= max(length, 1) or (part.stop or 0) > length:
        raise SafetensorError(f"{part} is out of bounds for an axis of length {length}.")


class PySafeSlice:
    """A tensor that is read when it is indexed."""

    def __init__(self, file: _File, name: str) -> None:
        self._file = file
        self._name = name
        self._spec = file.table.header.specs[file.table.rows[name]]

    def get_shape(self) -> list[int]:
        return list(self._spec.shape)

    def get_dtype(self) -> str:
        return self._spec.type.code

    def __getitem__(self, index: Any) -> Any:
        return self._file.part(self._name, index)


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
        self._file: _File | None = _File(_table(source), found, device)

    def _open(self) -> _File:
        if self._file is None:
            raise SafetensorError("This file is closed. Use it inside its with block.")
        return self._file

    def _holding(self, name: str) -> _File:
        file = self._open()
        require(name, str, "name")
        if name not in file.table.rows:
            raise SafetensorError(
                f"{file.table.source.label} has no tensor "
                f"{quoted(name)}.{suggestion(name, file.table)}"
            )
        return file

    def keys(self) -> list[str]:
        return sorted(self._open().table.header.names)

    def offset_keys(self) -> list[str]:
        return list(self._open().table.header.names)

    def metadata(self) -> dict[str, str] | None:
        metadata = self._open().table.header.metadata
        return None if metadata is None else dict(metadata)

    def get_tensor(self, name: str) -> Any:
        return self._holding(name).tensor(name)

    def get_tensors(self) -> dict[str, Any]:
        return self._open().tensors()

    def get_slice(self, name: str) -> PySafeSlice:
        return PySafeSlice(self._holding(name), name)

    def __enter__(self) -> safe_open:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file = None
