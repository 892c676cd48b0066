"""`safetensors.mlx`: dicts of MLX arrays."""

from __future__ import annotations

from typing import Any

from . import _reading, _writing
from ._frameworks import MLX
from ._reading import safe_open
from ._writing import Filename, Metadata

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]


def save(tensors: dict[str, Any], metadata: Metadata = None) -> bytes:
    return _writing.save(_writing.arrays(tensors, MLX), metadata)


def save_file(tensors: dict[str, Any], filename: Filename, metadata: Metadata = None) -> None:
    _writing.save_file(_writing.arrays(tensors, MLX), filename, metadata)


def load(data: bytes) -> dict[str, Any]:
    return _reading.load(data, MLX)


def load_file(filename: Filename, *, backend: str = "mmap") -> dict[str, Any]:
    return safe_open(filename, "mlx", backend=backend).get_tensors()
