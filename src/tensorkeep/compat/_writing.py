"""`serialize`, `serialize_file` and `TensorSpec`, and saving for every framework."""

from __future__ import annotations

import ctypes
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._core.header import dtypes, records
from .._core.header.dtypes import Spec, unpaired, unsupported_dtype
from .._core.messages import addressing, quoted
from .._core.storage.local import LocalPath
from .._core.storage.source import Buffer
from .._core.tensor.stored import Stored
from .._core.writer.intake import take_in
from .._core.writer.plan import FilePlan
from .._core.writer.save import to_bytes
from .._core.writer.writing import write_file
from ._errors import SafetensorError, require, translated
from ._frameworks import NUMPY, Converter

Metadata = dict[str, str] | None
Filename = str | os.PathLike[str]


class TensorSpec:
    """A tensor by its address. The caller keeps that memory alive until it is serialized."""

    def __init__(self, *, dtype: str, shape: Iterable[int], data_ptr: int, data_len: int) -> None:
        require(dtype, str, "dtype")
        *lengths, self._data_ptr, self._data_len = numbers = [
            operator.index(n) for n in (*shape, data_ptr, data_len)
        ]
        if min(numbers) < 0:
            raise OverflowError("A shape, an address and a length cannot be negative.")
        found = dtypes.BY_TORCH_NAME.get(dtype)
        if found is None:
            raise SafetensorError(
                f"The dtype {quoted(dtype)} is unknown. Use one of: "
                f"{', '.join(dtypes.BY_TORCH_NAME)}."
            )
        self._spec = Spec(found, unpaired(found, tuple(lengths)))

    @property
    def dtype(self) -> str:
        return self._spec.element.code

    @property
    def shape(self) -> list[int]:
        return list(self._spec.shape)

    @property
    def data_ptr(self) -> int:
        return self._data_ptr

    @property
    def data_len(self) -> int:
        return self._data_len

    def __repr__(self) -> str:
        return (
            f"TensorSpec(dtype={self.dtype!r}, shape={self.shape}, data_ptr={self.data_ptr}, "
            f"data_len={self.data_len})"
        )


def _from_specs(tensor_dict: dict[str, TensorSpec]) -> dict[str, Stored]:
    require(tensor_dict, dict, "tensor_dict")
    tensors = {}
    for name, given in tensor_dict.items():
        require(given, TensorSpec, f"The value at {quoted(name)}")
        spec = given._spec
        if given.data_len != spec.nbytes or (spec.nbytes and not given.data_ptr):
            raise SafetensorError(
                f"Tensor {quoted(name)} is {spec}, which takes {spec.nbytes:,} bytes, but its "
                f"data is {given.data_len:,} bytes at the address {given.data_ptr}."
            )
        data = (ctypes.c_ubyte * spec.nbytes).from_address(given.data_ptr) if spec.nbytes else b""
        tensors[name] = Stored(Buffer(data, "view"), 0, spec)
    return tensors


def serialize(tensor_dict: dict[str, TensorSpec], metadata: Metadata = None) -> bytes:
    """The bytes of a file that holds these tensors."""
    return save(_from_specs(tensor_dict), metadata)


def serialize_file(
    tensor_dict: dict[str, TensorSpec], filename: Filename, metadata: Metadata = None
) -> None:
    """Write a file that holds these tensors."""
    save_file(_from_specs(tensor_dict), filename, metadata)


def arrays(tensors: Mapping[str, Any], framework: Converter) -> dict[str, Any]:
    module = framework.imported()
    result = dict(tensors.items())
    for name, value in result.items():
        if framework is not NUMPY:
            value = result[name] = framework.to_numpy(module, value)
        if not isinstance(value, np.ndarray):
            raise AttributeError(
                f"The value at {quoted(name)} is a {type(value).__name__}, not a numpy array."
            )
        if dtypes.find(value.dtype) is None:
            raise translated(unsupported_dtype(name, value.dtype))
    return result


def _plan(tensors: Mapping[str, Any], metadata: Metadata) -> FilePlan:
    try:
        fields = None if metadata is None else records.check_metadata(metadata, allow_records=True)
        return FilePlan(take_in(tensors), fields)
    except ValueError as error:
        raise translated(error) from None


def save(tensors: Mapping[str, Any], metadata: Metadata) -> bytes:
    with addressing("drop-in"):
        return to_bytes(_plan(tensors, metadata))


def save_file(tensors: Mapping[str, Any], filename: Filename, metadata: Metadata) -> None:
    path = os.fspath(filename)
    require(path, str, "filename")
    try:
        with addressing("drop-in"):
            write_file(_plan(tensors, metadata), LocalPath(path))
    except OSError as error:
        raise SafetensorError(f"Could not write {path}: {error}") from error
