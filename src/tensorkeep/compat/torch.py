"""`safetensors.torch`: dicts of torch tensors, and whole models."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch

from .._core.frameworks.torch import FRAMEWORK
from .._core.header.dtypes import BY_TORCH_NAME
from .._core.header.strides import span
from .._core.messages import listed, quoted
from . import _reading, _writing
from ._frameworks import TORCH
from ._reading import safe_open
from ._writing import Filename, Metadata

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


# Names with an underscore that the reference has too, and that public programs import.
_TYPES = {
    element.code: getattr(torch, name)
    for name, element in BY_TORCH_NAME.items()
    if hasattr(torch, name) and element.bits >= 8
}


def _getdtype(dtype_str: str) -> Any:
    return _TYPES[dtype_str]


def _to_ndarray(tensor: Any) -> tuple[Any, Any]:
    """A contiguous tensor's bytes, and what keeps them alive."""
    tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return FRAMEWORK.memory(tensor), tensor


def _is_complete(tensor: Any) -> bool:
    size = tensor.numel() * tensor.element_size()
    return bool(tensor.data_ptr() == storage_ptr(tensor) and size == storage_size(tensor))


def _find_shared_tensors(state_dict: dict[str, Any]) -> list[set[str]]:
    """The names in groups whose memory overlaps, groups of one included."""
    storages: dict[tuple[Any, int], list[tuple[int, int, str]]] = {}
    for name, tensor in state_dict.items():
        if tensor.numel() and not tensor.is_meta and (address := storage_ptr(tensor)):
            start = tensor.data_ptr()
            stop = start + span(0, tensor.shape, tensor.stride())[1] * tensor.element_size()
            storages.setdefault((tensor.device, address), []).append((start, stop, name))
    groups: list[set[str]] = []
    for ranges in storages.values():
        reach = 0
        for start, stop, name in sorted(ranges):
            if start >= reach:
                groups.append(set())
            groups[-1].add(name)
            reach = max(reach, stop)
    return groups


def _remove_duplicate_names(
    state_dict: dict[str, Any],
    *,
    preferred_names: Container[str] | None = None,
    discard_names: Container[str] | None = None,
) -> dict[str, list[str]]:
    """A name that covers its whole storage -> the others that share it, and can go."""
    removed: dict[str, list[str]] = defaultdict(list)
    for group in _overlapping(state_dict):
        whole = [name for name in group if _is_complete(state_dict[name])]
        if not whole:
            raise RuntimeError(
                f"The tensors {listed(group)} share memory, and none covers all of it, so none can "
                "stand for the others. Clone them, or use tensorkeep.save."
            )
        preferred = [name for name in whole if name in (preferred_names or ())]
        kept = min(preferred or [n for n in whole if n not in (discard_names or ())] or whole)
        removed[kept] += [name for name in group if name != kept]
    return removed


def _overlapping(tensors: dict[str, Any]) -> list[list[str]]:
    return [sorted(group) for group in _find_shared_tensors(tensors) if len(group) > 1]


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
    removed = _remove_duplicate_names(state, preferred_names=preferred)
    return {name: kept for kept, names in removed.items() for name in names}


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
