"""`safetensors.numpy`: dicts of numpy arrays."""

from __future__ import annotations

from typing import Any

from .._core.header.dtypes import BY_CODE
from . import _reading, _writing
from ._frameworks import NUMPY
from ._reading import safe_open
from ._writing import Filename, Metadata

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]

# The reference has these two as well, and public programs import them.
_TYPES = {code: element.numpy.type for code, element in BY_CODE.items()}


def _getdtype(dtype_str: str) -> Any:
    return _TYPES[dtype_str]


def save(tensor_dict: dict[str, Any], metadata: Metadata = None) -> bytes:
    return _writing.save(_writing.arrays(tensor_dict, NUMPY), metadata)


def save_file(tensor_dict: dict[str, Any], filename: Filename, metadata: Metadata = None) -> None:
    _writing.save_file(_writing.arrays(tensor_dict, NUMPY), filename, metadata)


def load(data: bytes) -> dict[str, Any]:
    return _reading.load(data, NUMPY)


def load_file(filename: Filename, *, backend: str = "mmap") -> dict[str, Any]:
    return safe_open(filename, "numpy", backend=backend).get_tensors()
