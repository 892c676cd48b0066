"""Matches a torch module to its part of a checkpoint, for the result of `load_state_dict`.

Most tensors are filled where they lie. A submodule with code of its own for loading, such as a hook
that migrates old names, is *custom*: its tensors are read as copies and handed to that code, which
also decides whether the names and shapes fit. Until it has run, what does not fit is only a
*doubt*.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from ..._core.header import skeleton
from ..._core.header.dtypes import Spec
from ..._core.tensor import loading
from ..._core.tensor.base import Tensor, readable
from ..identities import WRAPPERS, unwrapped
from ..nodes import is_tensor, map_tree
from .filling import model_for
from .fitting import MismatchError, identity, spec_of
from .parts import NewTensor, Part, all_fit, walk
from .report import Finding, loaded
from .saved import ABSENT
from .saved_parts import AsSaved

# Their hooks reshard or rename, and accept nothing that a plain module would not.
_HARMLESS = (
    "torch.distributed.fsdp._fully_shard",
    "torch.distributed.algorithms._checkpoint",
    "torch.nn.modules.batchnorm",
)
_COUNTER = "num_batches_tracked"  # batch norm does without it, in a state dict before version 2
ON_META = "is a buffer on the meta device"


class Anatomy:
    """What a module holds, and which of its submodules have code of their own for loading."""

    def __init__(self, module: Any) -> None:
        keeps = takes(module.state_dict, "keep_vars")
        self.entries = module.state_dict(keep_vars=True) if keeps else module.state_dict()
        parts = dict(module.named_modules(remove_duplicate=False))
        tables = [table for part in parts.values() for table in (part._parameters, part._buffers)]
        self.live = {id(t): t for table in tables for t in table.values() if t is not None}
        self.custom = {name: part for name, part in parts.items() if _is_custom(part)}
        if _overrides(module, "load_state_dict"):
            self.custom = {"": module}
        self.custom_tensors = {
            id(t): t
            for part in self.custom.values()
            for t in chain(part.parameters(), part.buffers())
        }
        # A hook that runs afterwards may excuse a missing or an unused name.
        judges = [
            name
            for name, part in parts.items()
            if any(map(_matters, part._load_state_dict_post_hooks.values()))
        ]
        self.judged = tuple(unwrapped(f"{n}.") if n else "" for n in [*self.custom, *judges])
        self.has_hooks = any(
            part._load_state_dict_pre_hooks or part._load_state_dict_post_hooks
            for part in parts.values()
        )

    def is_judged(self, key: str) -> bool:
        judged = self.judged
        return bool(judged) and (key.startswith(judged) or unwrapped(key).startswith(judged))


@dataclass(eq=False)
class ModulePart(Part):
    """`torch_loading` does the work. The keys are those of the module's state dict."""

    path: str | None = None
    anatomy: Anatomy = field(kw_only=True)
    filled: list[str] = field(default_factory=list)  # the keys whose tensors are filled in place
    given: dict[str, Part] = field(default_factory=dict)  # the others, for its own code
    doubts: list[Finding] = field(default_factory=list)
    versions: dict[str, Any] | None = None  # torch's `_metadata` as it was saved, if that is known
    lacks_counters: bool = False

    @property
    def start(self) -> str:
        return "" if self.path is None else f"{self.path}."


def match_module(
    module: Any,
    path: str | None,
    as_saved: AsSaved,
    match_leaf: Callable[[str, Any, bool, str | None], Part],
    match_tree: Callable[[Any, str], Part],
) -> Part:
    return _ModuleMatcher(module, path, as_saved).match(match_leaf, match_tree)


class _ModuleMatcher:
    def __init__(self, module: Any, path: str | None, as_saved: AsSaved) -> None:
        self._anatomy = Anatomy(module)
        self._plan = ModulePart(module, path=path, anatomy=self._anatomy)
        self._start = start = self._plan.start
        self._as_saved, self._saved = replace(as_saved, is_torch=True), as_saved.saved
        stored = [n.removeprefix(start) for n in self._saved.table if n.startswith(start)]
        stored = [name for name in stored if not skeleton.is_rank_copy(name)]
        keys = list(map(str, self._anatomy.entries))
        self._saved_wrappers, self._wrappers = _wrappers_of(stored), _wrappers_of(keys)
        self._saved_keys = _by_other_wrappers(keys, stored)
        self._versions = self._saved.notes.versions.get(path or "")

    def _as_saved_key(self, key: str) -> str:
        return self._saved_wrappers + key.removeprefix(self._wrappers)

    def _as_our_key(self, key: str) -> str:
        return self._wrappers + key.removeprefix(self._saved_wrappers)

    def match(self, match_leaf: Any, match_tree: Any) -> ModulePart:
        plan, anatomy, leaves = self._plan, self._anatomy, list[Part]()
        for key, entry in anatomy.entries.items():
            name = self._start + str(key)
            saved_as = self._start + self._saved_keys.get(key, str(key))
            is_live = id(entry) in anatomy.live
            is_judged = anatomy.is_judged(str(key)) or id(entry) in anatomy.custom_tensors
            if saved_as in self._saved.table:
                if is_live and not self._needs_copy(entry, saved_as):
                    plan.filled.append(key)
                    leaves.append(match_leaf(name, entry, True, saved_as))
                else:
                    plan.given[key] = self._copy(key, saved_as, is_judged or not is_live)
            elif not is_live and (extra := self._extra_state(entry, self._as_saved_key(str(key)))):
                plan.given[key] = extra
            elif not is_tensor(entry):
                plan.given[key] = match_tree(entry, name)
            elif is_live and str(key).endswith(_COUNTER) and self._version(str(key)) < 2:
                plan.given[key], plan.lacks_counters = Part(entry), True
            elif tied := self._tied_copy(key, entry):
                plan.given[key] = tied
            elif is_judged:
                plan.doubts.append(Finding("missing", name))
            else:
                leaves.append(match_leaf(name, entry, is_live, None))
                plan.filled += [key] if is_live else []
        self._offer_unused(leaves)
        if self._versions is not None:
            plan.versions = {self._as_our_key(f"{k}.")[:-1]: v for k, v in self._versions.items()}
        plan.children = [*leaves, *plan.given.values()]
        plan.findings = self._meta_buffers()
        return plan

    def _version(self, key: str) -> int:
        fields = (self._versions or {}).get(self._as_saved_key(key).rpartition(".")[0], {})
        return fields["version"] if type(fields.get("version")) is int else 1

    def _needs_copy(self, entry: Any, saved_as: str) -> bool:
        tensor = readable(self._saved.table[saved_as].tensor)
        if id(entry) in self._anatomy.custom_tensors or is_lazy(entry):
            return True
        if entry.is_meta:
            return False
        spec = spec_of(entry, saved_as)
        if spec.shape != tensor.shape:
            return (spec.shape, tensor.shape) == ((), (1,))
        # torch converts between integers and floats. For a weight, that is a quantised model's.
        is_buffer = not isinstance(entry, sys.modules["torch"].nn.Parameter)
        return is_buffer and spec.element.family != tensor.spec.element.family

    def _copy(self, key: str, saved_as: str, is_judged: bool) -> Part:
        """A saved tensor, for the module's own code to take."""
        name, entry = self._start + str(key), self._anatomy.entries.get(key)
        tensor = readable(self._saved.tensor(saved_as))
        is_live, findings = id(entry) in self._anatomy.live, loaded([name])
        if entry is None:
            self._plan.doubts.append(Finding("unused", saved_as))
            findings = []
        elif is_judged and is_tensor(entry) and not is_lazy(entry) and entry.shape != tensor.shape:
            why = MismatchError(tensor.spec, spec_of(entry, name))
            self._plan.doubts.append(Finding("mismatched", name, str(why)))
            findings = []
        elif is_live and _would_be_cut(
            tensor, spec_of(entry, name) if not is_lazy(entry) else tensor.spec
        ):
            problem = f"is {tensor.spec} in the checkpoint, with values that {entry.dtype} lacks"
            return Part(entry, [Finding("mismatched", name, problem)], [saved_as], fits=False)
        slot = skeleton.Slot(saved_as, framework="torch")
        if str(key).endswith("_extra_state"):
            slot = self._saved.slots.get(saved_as, skeleton.Slot(saved_as))
        model = model_for(slot, tensor, _place_for_copy(entry, tensor, is_live), True)
        return NewTensor(model, findings, [saved_as], slot=slot, tensor=tensor)

    def _tied_copy(self, key: str, entry: Any) -> Part | None:
        """A name that the module ties to a copied one needs no value of its own."""
        if id(entry) not in self._anatomy.custom_tensors:
            return None
        for other, twin in self._anatomy.entries.items():
            saved_as = self._start + self._saved_keys.get(other, str(other))
            if twin is entry and saved_as in self._saved.table:
                return self._copy(key, saved_as, False)
        return None

    def _extra_state(self, entry: Any, saved_key: str) -> Part | None:
        """It comes as it was saved, whatever the fresh module has there."""
        node = self._saved.value(self._start + saved_key)
        if node is ABSENT:
            return None
        part = self._as_saved.match(entry, node, self._start + saved_key)
        return replace(part, fits=all_fit([part]))

    def _offer_unused(self, leaves: list[Part]) -> None:
        """The module's own code may have a use for saved names that its state dict lacks."""
        if not self._anatomy.judged:
            return
        plan, saved = self._plan, self._saved
        used = {
            n for root in [*leaves, *plan.given.values()] for p, _ in walk(root) for n in p.used
        }
        node = saved.value(plan.path)
        tops = [str(key) for key in node] if type(node) is dict else []
        for name in saved.unused(used):
            if not name.startswith(self._start):
                continue
            saved_key = name.removeprefix(self._start)
            top = next((top for top in tops if saved_key.startswith(f"{top}.")), saved_key)
            if name in saved.table and not top.endswith("_extra_state"):
                top = saved_key
            key = self._as_our_key(top)
            if not self._anatomy.is_judged(key) or key in plan.given:
                continue
            if top == saved_key and name in saved.table:
                plan.given[key] = self._copy(key, name, True)
            elif extra := self._extra_state(None, top):
                plan.given[key] = extra
                plan.doubts.append(Finding("unused", self._start + top))

    def _meta_buffers(self) -> list[Finding]:
        """The buffers that would stay on the meta device, since no state dict holds them."""
        if not any(tensor.is_meta for tensor in self._anatomy.live.values()):
            return []
        values: list[Any] = []
        map_tree(self._anatomy.entries, lambda _, value: values.append(value), lambda *_: None)
        kind = sys.modules["torch"].Tensor
        covered = {identity(v) for v in values if isinstance(v, kind) and not is_lazy(v)}
        return [
            Finding("missing", self._start + key, ON_META)
            for key, buffer in self._plan.old.named_buffers()
            if buffer.is_meta and identity(buffer) not in covered
        ]


def _place_for_copy(entry: Any, tensor: Tensor, is_live: bool) -> Any:
    """A parameter's copy waits on the host, since the device may not hold two models."""
    if not is_live or (hasattr(entry, "device_mesh") and entry.shape == tensor.shape):
        return entry
    is_parameter = isinstance(entry, sys.modules["torch"].nn.Parameter)
    return None if is_parameter or entry.is_meta or is_lazy(entry) else entry


def _would_be_cut(tensor: Tensor, spec: Spec) -> bool:
    """Whether torch's copy of these values into integers of that type would change some."""
    if spec.element.family not in ("int", "bool") or spec.element is tensor.spec.element:
        return False
    values = loading.read(tensor)
    with np.errstate(all="ignore"):
        return bool((values.astype(spec.dtype) != values).any())


def _overrides(module: Any, method: str) -> bool:
    """Whether the module, or its class, has replaced a method of torch's."""
    function = getattr(getattr(module, method), "__func__", None)
    return function is not getattr(sys.modules["torch.nn"].Module, method)


def _matters(function: Any) -> bool:
    function = getattr(function, "hook", function)
    function = getattr(function, "func", function)
    return not str(getattr(function, "__module__", "")).startswith(_HARMLESS)


def _is_custom(module: Any) -> bool:
    if _overrides(module, "_load_from_state_dict") and _matters(module._load_from_state_dict):
        return True
    return any(map(_matters, module._load_state_dict_pre_hooks.values()))


def takes(method: Any, argument: str) -> bool:
    parameters = inspect.signature(method).parameters
    return argument in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def is_lazy(value: Any) -> bool:
    return bool(sys.modules["torch"].nn.parameter.is_lazy(value))


def _wrappers_of(keys: list[str]) -> str:
    """The wrappers' names that all the keys begin with."""
    prefix = ""
    while found := [
        w for w in WRAPPERS if keys and all(k.startswith(f"{prefix}{w}.") for k in keys)
    ]:
        prefix += f"{found[0]}."
    return prefix


def _by_other_wrappers(keys: list[str], saved: list[str]) -> dict[str, str]:
    """For each key that was not saved: the one spare name that differs only in its wrappers."""
    wanted, spare = set(keys) - set(saved), set(saved) - set(keys)
    if not (wanted and spare):
        return {}
    ours: dict[str, list[str]] = {}
    theirs: dict[str, list[str]] = {}
    for side, names in ((ours, wanted), (theirs, spare)):
        for name in names:
            side.setdefault(unwrapped(name), []).append(name)
    return {
        names[0]: theirs[plain][0]
        for plain, names in ours.items()
        if len(names) == len(theirs.get(plain, ())) == 1
    }
