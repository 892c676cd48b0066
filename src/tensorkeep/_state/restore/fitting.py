"""Whether one saved value fits one leaf of a template, and what it then becomes."""

from __future__ import annotations

import enum
import sys
from collections.abc import Hashable
from pathlib import PurePath
from typing import Any

import numpy as np

from ..._core import frameworks
from ..._core.header import dtypes, skeleton
from ..._core.header.dtypes import Spec
from ..._core.messages import quoted
from ..._core.reader.pytorch.objects import Placeholder
from ..._core.tensor import loading
from ..._core.tensor.base import Tensor
from ..._core.tensor.rounding import cast
from ..._core.tensor.stored import InMemory
from .. import generators
from ..nodes import is_key, is_tensor
from ..recording import as_dtype, is_device
from ..trees import torch_device, torch_dtype, with_tensors


class MismatchError(Exception):
    """Its text follows a name in the report."""

    def __init__(self, saved: object, wanted: object = None) -> None:
        both = f"is {saved} in the checkpoint and {wanted} in the template"
        super().__init__(f"is {saved}" if wanted is None else both)


def wants_tensor(node: Any) -> bool:
    """Arrays, and descriptions of one such as jax.ShapeDtypeStruct."""
    return is_tensor(node) or (
        hasattr(node, "shape") and hasattr(node, "dtype") and not isinstance(node, (str, type))
    )


def spec_of(old: Any, name: str) -> Spec:
    if is_key(old):
        jax = sys.modules["jax"]
        old = jax.eval_shape(jax.random.key_data, old)
    framework = frameworks.owner_of(old)
    if framework:
        return framework.describe(old, name)
    return Spec(dtypes.resolve(old.dtype), tuple(old.shape))


def identity(old: Any) -> Hashable:
    """Equal for leaves that the caller has tied."""
    if framework := frameworks.owner_of(old):
        return framework.identity(old)
    if isinstance(old, np.ndarray) and old.size and dtypes.find(old.dtype):
        return InMemory(old, "").key()
    return id(old)


def fitted_tensor(old: Any, tensor: Tensor, name: str) -> Any:
    if not wants_tensor(old):
        if tensor.shape or tensor.spec.element is dtypes.UNSUPPORTED:
            raise MismatchError(tensor.spec, type(old).__name__)
        return fitted_value(old, loading.read(tensor).item(), name)
    spec = spec_of(old, name)
    if spec.shape != tensor.shape or spec.element.family != tensor.spec.element.family:
        raise MismatchError(tensor.spec, spec)
    return cast(tensor, spec.element, name)


def check_key(old: Any, slot: skeleton.Slot | None) -> None:
    """Two of jax's generators can have keys of one shape, and would give other numbers."""
    saved = slot.kind.partition(":")[2] if slot else ""
    if saved and is_key(old) and saved != (wanted := str(old.dtype._impl.name)):
        raise MismatchError(f"a key of {quoted(saved)}", f"one of {quoted(wanted)}")


def fitted_value(old: Any, saved: Any, name: str) -> Any:
    """A saved plain value in the type of `old`. For an array, that is a `Tensor`."""
    if wants_tensor(old):
        if type(saved) in (bool, int, float) and abs(saved) < 1 << 63:
            return fitted_tensor(old, InMemory(np.array(saved), name), name)
        raise MismatchError(type(saved).__name__, type(old).__name__)
    if isinstance(old, enum.Enum):
        try:
            return type(old)(saved)
        except ValueError:
            raise MismatchError(quoted(saved), f"a {type(old).__name__}") from None
    if skeleton.holds_tensors(saved):
        raise MismatchError("a container of tensors", type(old).__name__)
    if isinstance(saved, Placeholder):
        what = f"a {quoted(saved.name)} that only its own code can rebuild"
        raise MismatchError(what, type(old).__name__)
    if kind := generators.kind_of(old):
        return _fitted_generator(generators.state_of(old, kind), saved)
    if old is None or saved is None or type(old) is type(saved):
        return with_tensors(saved, lambda slot: slot, "torch" in sys.modules)
    converted = _converted(old, saved)
    if converted is None:
        raise MismatchError(type(saved).__name__, type(old).__name__)
    return converted


def _converted(old: Any, saved: Any) -> Any:
    """`saved` in the type of `old`, where that loses nothing. Else None."""
    if type(old) is int and type(saved) is float:  # a sum that began as 0
        return saved
    if is_device(old):
        return torch_device(saved) if isinstance(saved, str) else None
    if isinstance(dtype := as_dtype(old), str):
        return torch_dtype(saved) if isinstance(saved, str) else None
    if dtype is not None and isinstance(saved, np.dtype):
        return old if dtype == saved else saved
    is_exact = isinstance(old, float) and type(saved) is int and abs(saved) <= 1 << 53
    is_subclass = isinstance(old, type(saved)) and not isinstance(old, bool)
    is_akin = any(isinstance(old, k) and isinstance(saved, k) for k in (PurePath, (set, frozenset)))
    return type(old)(saved) if is_exact or is_subclass or is_akin else None


def _fitted_generator(now: skeleton.GeneratorState, saved: Any) -> Any:
    is_state = isinstance(saved, skeleton.GeneratorState)
    kind = generators.algorithm(saved) if is_state else type(saved).__name__
    if kind != generators.algorithm(now):
        raise MismatchError(quoted(kind), quoted(generators.algorithm(now)))
    return generators.made(saved)
