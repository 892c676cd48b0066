"""torch, jax and cupy. Each has a module here, which is imported only when it is used.

The contract, which `Framework` spells out:

    describe(value)            the spec of a caller's tensor
    download(value)            a caller's tensor as one of ours, read a box at a time
    allocate(spec, device)     a new tensor
    memory(value)              its own bytes, to be read into in place, if it has such
    upload_buffer, uploader    otherwise, a pinned buffer and a copy from it
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from .base import Framework

_CLASSES = {"torch": "Tensor", "jax": "Array", "cupy": "ndarray"}


@cache
def named(name: str) -> Framework:
    if name == "torch":
        from .torch import FRAMEWORK as torch

        return torch
    if name == "jax":
        from .jax import FRAMEWORK as jax

        return jax
    from .cupy import FRAMEWORK as cupy

    return cupy


def owner_of(value: Any) -> Framework | None:
    """Nothing is imported to find out: a caller who has such a tensor has its package."""
    for name, kind in _CLASSES.items():
        if isinstance(value, getattr(sys.modules.get(name), kind, ())):
            return named(name)
    return None
