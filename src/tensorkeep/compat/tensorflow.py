"""`safetensors.tensorflow`: dicts of TensorFlow tensors."""

from __future__ import annotations

from typing import Any

from . import _reading, _writing
from ._frameworks import TENSORFLOW
from ._reading import safe_open
from ._writing import Filename, Metadata

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]


def save(tensors: dict[str, Any], metadata: Metadata = None) -> bytes:
    return _writing.save(_writing.arrays(tensors, TENSORFLOW), metadata)


def save_file(tensors: dict[str, Any], filename: Filename, metadata: Metadata = None) -> None:
    _writing.save_file(_writing.arrays(tensors, TENSORFLOW), filename, metadata)


def load(data: bytes) -> dict[str, Any]:
    return _reading.load(data, TENSORFLOW)


def load_file(filename: Filename, *, backend: str = "mmap") -> dict[str, Any]:
    return safe_open(filename, "tf", backend=backend).get_tensors()
