"""Making and filling a caller's tensors, with one transfer for all of each framework's."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..._core import frameworks
from ..._core.concurrency import CALLERS_MEMORY
from ..._core.errors import warn
from ..._core.header import skeleton
from ..._core.header.dtypes import Array
from ..._core.messages import quoted
from ..._core.tensor import loading
from ..._core.tensor.base import Tensor
from ..._core.tensor.overlap import Written
from ..._core.tensor.stored import InMemory
from ..._core.tensor.table import Table
from ..._core.tensor.transfer import Progress, reporting, transfer
from ..._core.tensor.user_code import SharedResults, sharing
from ..nodes import is_key
from .fitting import identity, spec_of, wants_tensor


def can_be_filled(old: Any) -> bool:
    if isinstance(old, np.ndarray):
        return bool(old.flags.writeable)
    return getattr(frameworks.owner_of(old), "name", "jax") != "jax"


def _is_jax(old: Any) -> bool:
    jax = sys.modules.get("jax")
    return bool(jax and isinstance(old, (jax.Array, jax.ShapeDtypeStruct)))


class Filling:
    """Is told of each tensor first, which changes nothing. `run` then gives them by name."""

    def __init__(self, device: Any, progress: Progress | None = None) -> None:
        self._progress = progress
        self._device = device
        self._wanted: dict[Hashable, tuple[str, Any, Tensor, bool]] = {}
        self._keys: dict[str, Hashable] = {}
        self._weak: set[str] = set()

    def add(
        self,
        name: str,
        old: Any,
        tensor: Tensor,
        in_place: bool,
        may_tie: bool = True,
        is_weak: bool = False,
    ) -> None:
        """A tensor like `old`, or with `in_place`, `old` itself."""
        key: Hashable = name
        if _is_jax(old):
            # A step that donates its arguments needs a buffer for each, unless it had only one.
            is_array = may_tie and isinstance(old, sys.modules["jax"].Array)
            key = (id(old), tensor.key()) if is_array else name
            frameworks.named("jax").check(Table.of_tensors({name: tensor}))
        elif framework := frameworks.owner_of(old):
            piece, _ = framework.local(old, name)
            if in_place and framework.name == "torch" and not old.is_meta:
                check_has_room(piece, name)
        if may_tie and not _is_jax(old):
            # Only what the caller has tied is tied, however the file stores it.
            key = (  # type: ignore[assignment]
                identity(old),
                id(old) if getattr(old, "is_meta", False) and in_place else None,
                in_place or (tensor.key(), type(old)),
            )
        self._keys[name] = key
        if is_weak:
            self._weak.add(name)
        self._wanted.setdefault(key, (name, old, tensor, in_place))

    def run(self) -> dict[str, Any]:
        tensors = [tensor for _, _, tensor, _ in self._wanted.values()]
        with (
            sharing(SharedResults(tensors)),
            reporting(self._progress, lambda: sum([tensor.spec.nbytes for tensor in tensors])),
        ):
            return self._run()

    def _run(self) -> dict[str, Any]:
        self._copy_what_will_change()
        made: dict[Hashable, Any] = {}
        groups: dict[Any, dict[Hashable, tuple[str, Any, Tensor, bool]]] = {}
        for key, wanted in self._wanted.items():
            old = wanted[1]
            group = "jax" if _is_jax(old) else frameworks.owner_of(old)
            groups.setdefault(group, {})[key] = wanted
        for group, members in groups.items():
            make = {None: self._numpy, "jax": self._jax}.get(group, self._mutable)
            made.update(zip(members, make(list(members.values())), strict=True))
        return {name: made[key] for name, key in self._keys.items()}

    def _copy_what_will_change(self) -> None:
        """A source may be made of the target's own tensors, swapped or transposed."""
        exposed = {
            key: wanted for key, wanted in self._wanted.items() if wanted[2].needs & CALLERS_MEMORY
        }
        if not exposed:
            return
        written = Written(
            _memory_of(old, name)
            for name, old, _, in_place in self._wanted.values()
            if in_place and not getattr(old, "is_meta", False)
        )
        for key, (name, old, tensor, in_place) in exposed.items():
            if written.is_read_by(tensor):
                [copy] = loading.copies_of(Table.of_tensors({name: tensor}))
                self._wanted[key] = name, old, InMemory(copy, name), in_place

    def _numpy(self, wanted: list[tuple[str, Any, Tensor, bool]]) -> list[Any]:
        arrays: list[Array] = [
            np.asarray(old) if in_place else np.empty(tensor.shape, tensor.dtype)
            for _, old, tensor, in_place in wanted
        ]
        table = Table.of_tensors({name: tensor for name, _, tensor, _ in wanted})
        transfer(table, loading.IntoAnyArrays(arrays))
        results = []
        for array, (_, old, _, in_place) in zip(arrays, wanted, strict=True):
            if in_place:
                results.append(old)
            else:
                results.append(array[()] if isinstance(old, np.generic) else array)
        return results

    def _jax(self, wanted: list[tuple[str, Any, Tensor, bool]]) -> list[Any]:
        jax, framework = sys.modules["jax"], frameworks.named("jax")
        tensors: dict[Any, dict[str, Tensor]] = {}
        for name, old, tensor, _ in wanted:
            # An array that jax was free to move stays so.
            place = old.sharding if getattr(old, "committed", True) and not is_key(old) else None
            tensors.setdefault(_concrete(place), {})[name] = tensor
        made: dict[str, Any] = {}
        for place, group in tensors.items():
            device = framework.device(self._device) if place is None else place
            made.update(zip(group, framework.tensors(Table.of_tensors(group), device), strict=True))
        for name, old, _, _ in wanted:
            if name in self._weak:  # jax has no public call that makes an array weak
                convert = sys.modules["jax._src.lax.lax"]._convert_element_type
                made[name] = convert(made[name], made[name].dtype, weak_type=True)
            if is_key(old):
                made[name] = jax.random.wrap_key_data(made[name], impl=old.dtype._impl)
                if getattr(old, "committed", True) and (place := _concrete(old.sharding)):
                    made[name] = jax.device_put(made[name], place)
        return [made[name] for name, *_ in wanted]

    def _mutable(self, wanted: list[tuple[str, Any, Tensor, bool]]) -> list[Any]:
        framework: Any = frameworks.owner_of(wanted[0][1])
        values, pieces, tensors = [], [], {}
        for name, old, tensor, in_place in wanted:
            is_there = in_place and not getattr(old, "is_meta", False)
            values.append(old if is_there else framework.blank(old, tensor.spec, self._device))
            piece, region = framework.local(values[-1], name)
            if region is None or 0 not in region.shape:
                pieces.append(piece)
                tensors[name] = tensor if region is None else tensor.reindex(region)
        framework.fill(Table.of_tensors(tensors), pieces)
        del pieces, piece
        if framework.name != "torch":
            return values
        for i, (_, old, _, in_place) in enumerate(wanted):
            if not in_place:
                values[i] = framework.dressed(values[i], old)
            elif values[i] is not old:
                new, values[i] = values[i], old
                framework.become(old, new)
        return values


def _concrete(sharding: Any) -> Any:
    """A sharding on real devices. `eval_shape` gives an abstract mesh, which names none."""
    kinds = sys.modules["jax"].sharding
    if not isinstance(sharding, kinds.NamedSharding) or isinstance(sharding.mesh, kinds.Mesh):
        return sharding
    mesh = kinds.get_mesh() if hasattr(kinds, "get_mesh") else None
    if mesh is not None and not mesh.empty and mesh.shape_tuple == sharding.mesh.shape_tuple:
        return kinds.NamedSharding(mesh, sharding.spec)
    if sharding.mesh.size > 1:
        warn(
            f"The template is sharded over the abstract mesh {dict(sharding.mesh.shape)}, which "
            "names no devices, so the arrays land on one device. Restore inside `with "
            "jax.set_mesh(mesh):`, or give the template shardings on a real mesh."
        )
    return None


def _memory_of(old: Any, name: str) -> Tensor:
    framework = frameworks.owner_of(old)
    if framework is None:
        return InMemory(np.asarray(old), name)
    return framework.download(framework.local(old, name)[0], name)


def check_has_room(value: Any, name: str) -> None:
    from ..._core.frameworks.torch import check_storage

    check_storage(value, name)
    steps = zip(value.shape, value.stride(), strict=True)
    if value.numel() and any(n > 1 and not s for n, s in steps):
        raise ValueError(
            f"Tensor {quoted(name)} is expanded, so its elements share memory and cannot each take "
            "a value. Make it contiguous() first."
        )


def model_for(slot: skeleton.Slot, tensor: Tensor, old: Any, is_torch: bool) -> Any:
    """A tensor of the framework, and on the device, that a saved one should come back in."""
    olds = getattr(frameworks.owner_of(old), "name", "numpy") if wants_tensor(old) else None
    wanted = slot.framework if slot.framework in sys.modules else None
    wanted = wanted or olds or ("torch" if is_torch else "numpy")
    if wanted == olds == "torch":
        return old.detach()
    if wanted == "jax":
        fits = olds == "jax" and spec_of(old, slot.name).shape == tensor.shape
        fits = fits and is_key(old) <= slot.kind.startswith("key:")
        return old if fits else sys.modules["jax"].ShapeDtypeStruct(tensor.shape, tensor.dtype)
    if wanted == olds:
        return old
    module = sys.modules[wanted]
    return module.empty(0, device="cpu") if wanted == "torch" else module.empty(0)
