"""Fills a torch module's tensors, and runs its own `load_state_dict`."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..._core import frameworks
from ..._core.errors import warn
from ..._core.messages import listed, quoted
from .fitting import spec_of
from .parts import Made, all_fit
from .report import Finding, loaded
from .torch_modules import ModulePart, is_lazy, takes

_REFUSAL = "Error(s) in loading state_dict"


class Backup:
    """A host copy of some tensors, and of which tensors some modules have, to undo a load."""

    def __init__(self, modules: list[Any], tensors: list[Any]) -> None:
        parts = [item for module in modules for item in module.modules()]
        self._tables = [(t, dict(t)) for item in parts for t in (item._parameters, item._buffers)]
        self._arrays = [(item, item.copy()) for item in tensors if not hasattr(item, "detach")]
        tensors = [*tensors, *[item for table, _ in self._tables for item in table.values()]]
        self._tensors = [
            (item, item.data, getattr(item, "_local_tensor", item).detach().to("cpu", copy=True))
            for item in {id(item): item for item in tensors if hasattr(item, "detach")}.values()
            if not item.is_meta and not is_lazy(item)
        ]

    def put_back(self) -> None:
        for table, old in self._tables:
            table.clear()
            table.update(old)
        for array, values in self._arrays:
            array[...] = values
        for tensor, data, values in self._tensors:
            if not hasattr(tensor, "_local_tensor"):
                tensor.data = data  # which undoes a resize
            getattr(data, "_local_tensor", data).detach().copy_(values)


@contextmanager
def leaving_meta(modules: Iterable[Any]) -> Iterator[None]:
    """A recurrent layer's weak references would keep its weights from leaving the meta device."""
    layers = [
        layer
        for module in modules
        for layer in module.modules()
        if isinstance(layer, sys.modules["torch"].nn.RNNBase)
        and any(parameter.is_meta for parameter in layer.parameters())
    ]
    for layer in layers:
        layer._flat_weight_refs = []
    try:
        yield
    finally:
        for layer in layers:
            layer._init_flat_weights()


def load_module(
    plan: ModulePart, made: Made, failed: set[str], strict: bool, device: Any
) -> tuple[list[Finding], str | None]:
    """Run the module's own code. Returns what becomes of the doubts, and any refusal of torch's.

    `failed` has the names that are known not to fit.
    """
    anatomy = plan.anatomy
    if not (anatomy.has_hooks or anatomy.custom or plan.given):
        return [], None
    state = _state_dict(plan, made, failed)
    torch: Any = frameworks.named("torch")
    # torch's copy onto the meta device does nothing, so those get memory first.
    empty = [t for t in anatomy.custom_tensors.values() if t.is_meta and not is_lazy(t)]
    for tensor in empty:
        torch.become(tensor, torch.blank(tensor, spec_of(tensor, ""), device))
    versions = [tensor._version for tensor in empty]
    load, result, refusal = plan.old.load_state_dict, None, None
    try:
        result = load(state) if strict or not takes(load, "strict") else load(state, strict=False)
    except RuntimeError as error:
        if not str(error).startswith(_REFUSAL):
            raise
        refusal = str(error)
    finally:
        unset = {id(t): t for t, old in zip(empty, versions, strict=True) if t._version == old}
        for tensor in unset.values():
            torch.become(tensor, tensor.detach().to("meta"))
    stuck = [plan.start + key for key, entry in anatomy.entries.items() if id(entry) in unset]
    return _verdict(plan, result, refusal) + [Finding("missing", name) for name in stuck], refusal


def _state_dict(plan: ModulePart, made: Made, failed: set[str]) -> Any:
    entries, state = plan.anatomy.entries, OrderedDict[str, Any]()
    values = {key: entries[key].detach() for key in plan.filled if plan.start + key not in failed}
    values |= {key: part.result(made) for key, part in plan.given.items() if all_fit([part])}
    state.update({key: values[key] for key in {**entries, **values} if key in values})
    state._metadata = _versions(plan)  # type: ignore[attr-defined]
    return state


def _versions(plan: ModulePart) -> dict[str, Any] | None:
    """The versions that the state was saved at. If they are unknown and all fits: today's."""
    todays = getattr(plan.anatomy.entries, "_metadata", None)
    if plan.versions is not None:
        return {n: dict(plan.versions.get(n, {"version": 1})) for n in todays or plan.versions}
    if plan.lacks_counters or plan.doubts:
        return None
    versioned = [
        name or type(module).__name__
        for name, module in plan.anatomy.custom.items()
        if module._version > 1 and not type(module).__module__.startswith("torch.")
    ]
    if versioned:
        warn(
            f"The checkpoint does not say at which version {listed(versioned, 5)} was saved, so it "
            "is taken as the present one. save_tree records versions."
        )
    return todays


def _verdict(plan: ModulePart, result: Any, refusal: str | None) -> list[Finding]:
    """The doubts that the module's own code did not clear, and the others as loaded."""
    cleared = loaded(doubt.name for doubt in plan.doubts if doubt.kind != "unused")
    if refusal is None:
        missing = [Finding("missing", plan.start + k) for k in getattr(result, "missing_keys", ())]
        unused = [Finding("unused", plan.start + k) for k in getattr(result, "unexpected_keys", ())]
        return cleared + missing + unused
    upheld = [
        doubt
        for doubt in plan.doubts
        if doubt.kind != "mismatched" or doubt.name.removeprefix(plan.start) in refusal
    ]
    why = f"is refused with {quoted(refusal)}"
    return cleared + (upheld or [Finding("mismatched", plan.path or "the module", why)])
