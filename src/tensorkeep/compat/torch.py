"""`safetensors.torch`: dicts of torch tensors, and whole models."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch

from tensorkeep.compat import _reading, _writing
from tensorkeep.compat._frameworks import TORCH
from tensorkeep.compat._reading import safe_open
from tensorkeep.compat._writing import Filename, Metadata
from tensorkeep.errors import listed, quoted
from tensorkeep.format.dtypes import BY_TORCH_NAME
from tensorkeep.format.strides import span

__all__ = [
    "load",
    "load_file",
    "load_model",
    "safe_open",
    "save",
    "save_file",
    "save_model",
    "storage_ptr",
    "storage_size",
]


def storage_ptr(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except NotImplementedError:  # a tensor with no storage
        return 0


def storage_size(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage().nbytes())
    except NotImplementedError:
        return int(tensor.numel() * tensor.element_size())


def _overlapping(tensors: dict[str, Any]) -> list[list[str]]:
    """The groups of two or more names whose memory overlaps."""
    storages: dict[tuple[Any, int], list[tuple[int, int, str]]] = {}
    for name, tensor in tensors.items():
        if tensor.numel() and not tensor.is_meta and (address := storage_ptr(tensor)):
            start = tensor.data_ptr()
            stop = start + span(0, tensor.shape, tensor.stride())[1] * tensor.element_size()
            storages.setdefault((tensor.device, address), []).append((start, stop, name))
    groups: list[list[str]] = []
    for ranges in storages.values():
        reach = 0
        for start, stop, name in sorted(ranges):
            if start >= reach:
                groups.append([])
            groups[-1].append(name)
            reach = max(reach, stop)
    return [sorted(group) for group in groups if len(group) > 1]


def _checked(tensors: Any) -> dict[str, Any]:
    """`tensors`, unless the reference refuses them. tensorkeep.save takes most of those."""
    if not isinstance(tensors, dict):
        raise ValueError(f"The tensors must be a dict, not a {type(tensors).__name__}.")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(
                f"The value at {quoted(name)} is a {type(tensor).__name__}, not a torch tensor."
            )
        if tensor.layout != torch.strided:
            raise ValueError(f"Tensor {quoted(name)} is sparse. Convert it with to_dense().")
    if groups := _overlapping(tensors):
        raise RuntimeError(
            f"These tensors share memory, and would come back as separate ones: {listed(groups)}. "
            "Use save_model, or tensorkeep.save, which keeps them tied."
        )
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ValueError(
                f"Tensor {quoted(name)} is not contiguous. Call its contiguous(), or use "
                "tensorkeep.save."
            )
        if tensor.is_meta:
            raise NotImplementedError(
                f"Tensor {quoted(name)} is on the meta device, so it has no values to save."
            )
        if str(tensor.dtype).removeprefix("torch.") not in BY_TORCH_NAME:
            raise KeyError(
                f"Tensor {quoted(name)} has the dtype {tensor.dtype}, which safetensors "
                "cannot hold."
            )
    return tensors


def save(tensors: dict[str, Any], metadata: Metadata = None) -> bytes:
    return _writing.save(_checked(tensors), metadata)


def save_file(tensors: dict[str, Any], filename: Filename, metadata: Metadata = None) -> None:
    _writing.save_file(_checked(tensors), filename, metadata)


def load(data: bytes) -> dict[str, Any]:
    return _reading.load(data, TORCH)


def load_file(
    filename: Filename, device: str | int = "cpu", *, backend: str = "mmap"
) -> dict[str, Any]:
    return safe_open(filename, "pt", device, backend=backend).get_tensors()


def _duplicates(state: dict[str, Any], preferred: Container[str] = ()) -> dict[str, str]:
    """Dropped name -> the kept name that covers their whole storage."""
    dropped = {}
    for group in _overlapping(state):
        whole = [
            name
            for name in group
            if state[name].data_ptr() == storage_ptr(state[name])
            and state[name].numel() * state[name].element_size() == storage_size(state[name])
        ]
        if not whole:
            raise RuntimeError(
                f"The tensors {listed(group)} share memory, and none covers all of it, so none can "
                "stand for the others. Clone them, or use tensorkeep.save."
            )
        kept = next((name for name in whole if name in preferred), whole[0])
        dropped.update({name: kept for name in group if name != kept})
    return dropped


def save_model(
    model: Any, filename: Filename, metadata: Metadata = None, force_contiguous: bool = True
) -> None:
    """Save a module's state. Of names that share memory, one is stored and the rest are noted."""
    state = model.state_dict()
    for name, kept in _duplicates(state).items():
        metadata = {} if metadata is None else metadata
        metadata.setdefault(name, kept)
        del state[name]
    if force_contiguous:
        state = {name: tensor.contiguous() for name, tensor in state.items()}
    save_file(state, filename, metadata)


def load_model(
    model: Any,
    filename: Filename,
    strict: bool = True,
    device: str | int = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Load a file into a module. Returns the missing names and the unexpected ones."""
    state = load_file(filename, device, backend=backend)
    dropped = _duplicates(model.state_dict(), preferred=state)
    absent, unexpected = model.load_state_dict(state, strict=False)
    missing = set(absent) - dropped.keys()
    unexpected += [name for name in dropped if name not in absent]
    if strict and (missing or unexpected):
        raise RuntimeError(
            f"{filename} does not fit {type(model).__name__}. Missing: "
            f"{listed(sorted(missing), 100)}. "
            f"Unexpected: {listed(sorted(unexpected), 100)}. Pass strict=False to load the rest."
        )
    return missing, unexpected
