"""How a torch module takes its part of a checkpoint, with the result of `load_state_dict`.

Most tensors are filled where they lie. A submodule with code of its own for loading, such as a hook
that migrates old names, is *custom*: its tensors are read as copies and handed to that code, which
also decides whether the names and shapes fit. `load_state_dict` runs last, so that hooks do.
"""

from __future__ import annotations

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from tensorkeep import frameworks
from tensorkeep.errors import listed, quoted, warn
from tensorkeep.format import skeleton
from tensorkeep.tensor.base import Tensor, readable
from tensorkeep.tree.filling import Filling
from tensorkeep.tree.identities import WRAPPERS, unwrapped
from tensorkeep.tree.matching import Matcher, MismatchError, RestoreReport, spec_of
from tensorkeep.tree.nodes import children, is_tensor, map_tree, same_type_as
from tensorkeep.tree.optimizers import has_lost_bits
from tensorkeep.tree.stateful import Whole, model_for

# Their hooks reshard or rename, and accept nothing that a plain module would not.
_HARMLESS = (
    "torch.distributed.fsdp._fully_shard",
    "torch.distributed.algorithms._checkpoint",
    "torch.nn.modules.batchnorm",
)
_COUNTER = "num_batches_tracked"  # batch norm does without it, in a state dict before version 2
_REFUSAL = "Error(s) in loading state_dict"

MatchLeaf = Callable[[str, Any, bool, str | None], None]


def _is_own(module: Any, method: str) -> bool:
    """Whether the module, or its class, has replaced a method of torch's."""
    function = getattr(getattr(module, method), "__func__", None)
    return function is not getattr(sys.modules["torch.nn"].Module, method)


def _matters(function: Any) -> bool:
    function = getattr(function, "hook", function)
    function = getattr(function, "func", function)
    return not str(getattr(function, "__module__", "")).startswith(_HARMLESS)


def _is_custom(module: Any) -> bool:
    overrides = _is_own(module, "_load_from_state_dict") and _matters(module._load_from_state_dict)
    return overrides or any(map(_matters, module._load_state_dict_pre_hooks.values()))


def _takes(method: Any, argument: str) -> bool:
    parameters = inspect.signature(method).parameters
    return argument in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _is_lazy(value: Any) -> bool:
    return bool(sys.modules["torch"].nn.parameter.is_lazy(value))


def _wrappers_of(keys: list[str]) -> str:
    """The wrappers' names that all the keys begin with."""
    prefix = ""
    while found := [
        w for w in WRAPPERS if keys and all(k.startswith(f"{prefix}{w}.") for k in keys)
    ]:
        prefix += f"{found[0]}."
    return prefix


class Module:
    def __init__(self, path: str | None, module: Any, matcher: Matcher) -> None:
        self.module = module
        self.doubts = RestoreReport()  # what does not fit, unless the module's own code says so
        self.path = path
        self._start = "" if path is None else f"{path}."
        self._matcher = matcher
        keeps = _takes(module.state_dict, "keep_vars")
        self._entries = module.state_dict(keep_vars=True) if keeps else module.state_dict()
        parts = dict(module.named_modules(remove_duplicate=False))
        tables = [table for own in parts.values() for table in (own._parameters, own._buffers)]
        self._live = {id(own): own for t in tables for own in t.values() if own is not None}
        self._copies: dict[str, tuple[Tensor, skeleton.Slot]] = {}  # by key
        self._wholes: dict[str, Whole] = {}
        self._values: dict[str, Any] = {}
        self._filled: list[str] = []  # the keys that are filled in place
        self._others: dict[str, Any] = {}  # containers that are matched by their structure
        self._versions: dict[str, Any] | None = matcher.notes.versions.get(path or "")
        self.on_meta: list[str] = []  # the buffers that no checkpoint holds
        custom = {name: own for name, own in parts.items() if _is_custom(own)}
        if _is_own(module, "load_state_dict"):
            custom = {"": module}
        self._custom = custom
        self._custom_tensors = {
            id(t): t for own in custom.values() for t in chain(own.parameters(), own.buffers())
        }
        # A hook that runs afterwards may excuse a missing or an unused name.
        judges = [
            n
            for n, own in parts.items()
            if any(map(_matters, own._load_state_dict_post_hooks.values()))
        ]
        self._judged = tuple(_prefix(name) for name in [*custom, *judges])
        self._has_hooks = any(
            own._load_state_dict_pre_hooks or own._load_state_dict_post_hooks
            for own in parts.values()
        )

    def match(self, match_leaf: MatchLeaf) -> None:
        matcher = self._matcher
        saved = [n.removeprefix(self._start) for n in matcher.table if n.startswith(self._start)]
        keys = list(map(str, self._entries))
        self._wrappers = _wrappers_of(saved), _wrappers_of(keys)
        others = _by_other_wrappers(keys, saved)
        for key, entry in self._entries.items():
            name, saved_as = self._start + str(key), self._start + others.get(key, str(key))
            is_live = id(entry) in self._live
            is_judged = self._is_judged(str(key)) or id(entry) in self._custom_tensors
            if saved_as in matcher.table:
                tensor = readable(matcher.table[saved_as].tensor)
                if is_live and not self._needs_copy(entry, tensor, name):
                    self._filled.append(key)
                    match_leaf(name, entry, True, saved_as)
                else:
                    self._add_copy(key, saved_as, is_judged or not is_live)
            elif not is_live and self._take_plain(key, self._respelled(str(key), 1, 0)):
                pass
            elif not is_tensor(entry):
                self._others[key] = entry
            elif is_live and str(key).endswith(_COUNTER) and self._version(str(key)) < 2:
                self._values[key] = entry
            elif is_judged:
                self.doubts.missing.append(name)
            else:
                self._filled += [key] if is_live else []
                match_leaf(name, entry, is_live, None)
        leaf: Any = lambda name, old: match_leaf(name, old, False, None)  # noqa: E731
        map_tree(self._others, leaf, lambda *_: None, matcher.is_whole, start=self.path)
        self._match_ties()
        self._match_unused()
        if any(own.is_meta for own in self._live.values()):
            self._match_meta_buffers()

    def _match_meta_buffers(self) -> None:
        identity, matcher = frameworks.named("torch").identity, self._matcher
        covered = {identity(own) for own in self._leaves() if not _is_lazy(own)}
        for key, buffer in self.module.named_buffers():
            if buffer.is_meta and identity(buffer) not in covered:
                self.on_meta.append(self._start + key)
                matcher.report.missing.append(self.on_meta[-1])

    def _leaves(self) -> list[Any]:
        found: list[Any] = []
        map_tree(self._entries, lambda _, own: found.append(own), lambda *_: None)
        return [own for own in found if isinstance(own, sys.modules["torch"].Tensor)]

    def _is_judged(self, key: str) -> bool:
        judged = self._judged
        return bool(judged) and (key.startswith(judged) or unwrapped(key).startswith(judged))

    def _respelled(self, key: str, old: int, new: int) -> str:
        """A key with the other side's wrappers. Side 0 is the checkpoint, and 1 the module."""
        return self._wrappers[new] + key.removeprefix(self._wrappers[old])

    def _version(self, key: str) -> int:
        own = (self._versions or {}).get(self._respelled(key, 1, 0).rpartition(".")[0], {})
        return own["version"] if type(own.get("version")) is int else 1

    def _needs_copy(self, entry: Any, tensor: Tensor, name: str) -> bool:
        if id(entry) in self._custom_tensors or _is_lazy(entry):
            return True
        spec = spec_of(entry, name)
        if entry.is_meta or spec.shape != tensor.shape:
            return not entry.is_meta and (spec.shape, tensor.shape) == ((), (1,))
        # torch converts between integers and floats. For a weight, that is a quantised model's.
        is_buffer = not isinstance(entry, sys.modules["torch"].nn.Parameter)
        return is_buffer and spec.element.family != tensor.spec.element.family

    def _add_copy(self, key: str, saved_as: str, is_judged: bool) -> None:
        matcher, name, entry = self._matcher, self._start + str(key), self._entries.get(key)
        tensor, slot = matcher.table[saved_as].tensor, matcher.slots.get(saved_as)
        self._copies[key] = readable(tensor), slot or skeleton.Slot(saved_as)
        matcher.use(saved_as, None)
        if entry is None:
            self.doubts.unused.append(saved_as)
        elif is_judged and is_tensor(entry) and not _is_lazy(entry) and entry.shape != tensor.shape:
            why = MismatchError(tensor.spec, spec_of(entry, name))
            self.doubts.mismatched[name] = str(why)
        else:
            matcher.report.loaded.append(name)

    def _take_plain(self, key: str, saved_key: str) -> bool:
        """Extra state comes as it was saved, whatever the fresh module has there."""
        matcher, name = self._matcher, self._start + saved_key
        if name not in matcher.values or matcher.values[name] is matcher.root:
            return False
        part = _Extra(name, self._entries.get(key), matcher, True)
        part.fits = True
        part.match()
        self._wholes[key] = part
        return True

    def _match_ties(self) -> None:
        """A name that the module ties to a copied one needs no value of its own."""
        given = {id(self._entries[k]): k for k in self._copies if k in self._entries}
        for key, entry in self._entries.items():
            name = self._start + str(key)
            if id(entry) in given and id(entry) in self._live and key not in self._copies:
                self._copies[key] = self._copies[given[id(entry)]]
                for own in (self.doubts.missing, self._matcher.report.missing):
                    own[:] = [other for other in own if other != name]
                self._matcher.report.loaded.append(name)

    def _match_unused(self) -> None:
        matcher = self._matcher
        node = matcher.root if self.path is None else matcher.values.get(self.path)
        plain = [str(key) for key, _ in children(node) or ()] if type(node) is dict else []
        for name in matcher.unused() if self._judged else ():
            saved_key = name.removeprefix(self._start)
            top = next((own for own in plain if saved_key.startswith(f"{own}.")), saved_key)
            top = top if top.endswith("_extra_state") or name not in matcher.table else saved_key
            key = self._respelled(top, 0, 1)
            if name.startswith(self._start) and self._is_judged(key) and key not in self._wholes:
                if top == saved_key and name in matcher.table:
                    self._add_copy(key, name, True)
                elif self._take_plain(key, top):
                    self.doubts.unused.append(self._start + top)

    def plan(self, filling: Filling) -> None:
        torch = sys.modules["torch"]
        for key, (tensor, slot) in self._copies.items():
            old = self._entries.get(key)
            is_sharded = hasattr(old, "device_mesh") and old.shape == tensor.shape
            # A parameter's copy waits on the host, since the device may not hold two models.
            if not is_sharded and (
                id(old) in self._live
                and (isinstance(old, torch.nn.Parameter) or old.is_meta or _is_lazy(old))
            ):
                old = None
            slot = (
                slot
                if key.endswith("_extra_state")
                else skeleton.Slot(slot.name, framework="torch")
            )
            model = model_for(slot, tensor, old, True)
            filling.add(self._start + str(key), model, tensor, in_place=False, may_tie=False)
        for part in self._wholes.values():
            if part.fits:
                part.plan(filling)

    def before_filling(self) -> None:
        """A recurrent layer's weak references would keep its weights from leaving `meta`."""
        self._recurrent = [
            own
            for own in self.module.modules()
            if isinstance(own, sys.modules["torch"].nn.RNNBase)
            and any(parameter.is_meta for parameter in own.parameters())
        ]
        for own in self._recurrent:
            own._flat_weight_refs = []

    def after_filling(self) -> None:
        for own in self._recurrent:
            own._init_flat_weights()

    def load(self, made: Mapping[str, Any], strict: bool, device: Any) -> str | None:
        """Run the module's own code. Returns torch's message if that refuses."""
        if not (self._has_hooks or self._custom or self._copies or self._wholes or self._others):
            return None
        state, torch = self._state(made), frameworks.named("torch")
        self._warn_of_casts(state)
        # torch's copy onto the meta device does nothing, so those get memory first.
        empty = [t for t in self._custom_tensors.values() if t.is_meta and not _is_lazy(t)]
        for tensor in empty:
            torch.become(tensor, torch.blank(tensor, spec_of(tensor, ""), device))  # type: ignore[attr-defined]
        versions = [tensor._version for tensor in empty]
        loader, refusal = self.module.load_state_dict, None
        try:
            result = (
                loader(state)
                if strict or not _takes(loader, "strict")
                else loader(state, strict=False)
            )
        except RuntimeError as error:
            if not str(error).startswith(_REFUSAL):
                raise
            result, refusal = None, str(error)
        finally:
            unset = [t for t, old in zip(empty, versions, strict=True) if t._version == old]
            for tensor in unset:
                torch.become(tensor, tensor.detach().to("meta"))  # type: ignore[attr-defined]
        self._settle(result, refusal, {id(tensor) for tensor in unset})
        return refusal

    def _state(self, made: Mapping[str, Any]) -> Any:
        report, state = self._matcher.report, OrderedDict[str, Any]()
        failed = (*report.missing, *report.mismatched)
        others = map_tree(
            self._others, made.get, same_type_as, self._matcher.is_whole, start=self.path
        )
        values = {key: self._entries[key].detach() for key in self._filled} | self._values
        values |= {key: made[self._start + str(key)] for key in self._copies}
        values |= {key: part.value(made) for key, part in self._wholes.items() if part.fits}
        values |= {
            key: own
            for key, own in others.items()
            if not any(f"{name}.".startswith(f"{self._start}{key}.") for name in failed)
        }
        left_out = set(failed)
        for key in {**self._entries, **values}:
            if key in values and self._start + str(key) not in left_out:
                state[key] = values[key]
        state._metadata = self._metadata()  # type: ignore[attr-defined]
        return state

    def _metadata(self) -> dict[str, Any] | None:
        """The versions that the state was saved at. If they are unknown and all fits: today's."""
        own = getattr(self._entries, "_metadata", None)
        if self._versions is not None:
            saved = {self._respelled(f"{k}.", 0, 1)[:-1]: v for k, v in self._versions.items()}
            return {name: dict(saved.get(name, {"version": 1})) for name in own or saved}
        if self._values or has_problems(self.doubts):
            return None
        versioned = [
            name or type(module).__name__
            for name, module in self._custom.items()
            if module._version > 1 and not type(module).__module__.startswith("torch.")
        ]
        if versioned:
            warn(
                f"The checkpoint does not say at which version {listed(versioned, 5)} was saved, "
                "so it is taken as the present one. save_tree records versions."
            )
        return own

    def _warn_of_casts(self, state: Mapping[str, Any]) -> None:
        for key in self._copies:
            old = self._entries.get(key)
            is_integer = id(old) in self._live and not old.is_floating_point()
            if is_integer and has_lost_bits(state.get(key), old):
                warn(
                    f"Tensor {quoted(self._start + key)} is cast from {state[key].dtype} to "
                    f"{old.dtype}, as torch does, and that changes its values."
                )

    def _settle(self, result: Any, refusal: str | None, unset: set[int]) -> None:
        """Report the doubts that the module's own code did not clear."""
        report, doubts = self._matcher.report, self.doubts
        missing, unused = doubts.missing, doubts.unused
        mismatched = {
            name: why
            for name, why in doubts.mismatched.items()
            if refusal and name.removeprefix(self._start) in refusal
        }
        if refusal is None:
            said = [getattr(result, own, ()) for own in ("missing_keys", "unexpected_keys")]
            missing, unused = ([self._start + key for key in keys] for keys in said)
        elif not (mismatched or missing or unused):
            mismatched = {self.path or "the module": f"is refused with {quoted(refusal)}"}
        stuck = [self._start + key for key, own in self._entries.items() if id(own) in unset]
        known = {*report.missing, *report.mismatched, *mismatched}
        report.missing.extend([n for n in dict.fromkeys([*missing, *stuck]) if n not in known])
        report.unused.extend(unused)
        report.mismatched.update(mismatched)
        failed = {*report.missing, *report.unused, *report.mismatched}
        cleared = [*doubts.missing, *doubts.mismatched]
        report.loaded[:] = [n for n in dict.fromkeys([*report.loaded, *cleared]) if n not in failed]


class _Extra(Whole):
    def check(self) -> None:
        """Anything fits."""


def has_problems(report: RestoreReport) -> bool:
    return bool(report.missing or report.unused or report.mismatched)


def _prefix(name: str) -> str:
    return unwrapped(f"{name}.") if name else ""


def _by_other_wrappers(keys: list[str], saved: list[str]) -> dict[str, str]:
    """For each key that was not saved: the one spare name that differs only in its wrappers."""
    wanted, spare = set(keys) - set(saved), set(saved) - set(keys)
    sides: list[dict[str, list[str]]] = [{}, {}]
    for side, names in zip(sides, (wanted, spare), strict=True):
        for name in names if wanted and spare else ():
            side.setdefault(unwrapped(name), []).append(name)
    return {
        own[0]: sides[1][plain][0]
        for plain, own in sides[0].items()
        if len(own) == len(sides[1].get(plain, ())) == 1
    }


class Backup:
    """A host copy of some tensors, and of which tensors some modules have, to undo a load."""

    def __init__(self, modules: list[Any], tensors: list[Any]) -> None:
        parts = [own for module in modules for own in module.modules()]
        self._tables = [(t, dict(t)) for own in parts for t in (own._parameters, own._buffers)]
        self._arrays = [(own, own.copy()) for own in tensors if not hasattr(own, "detach")]
        tensors = [*tensors, *[own for table, _ in self._tables for own in table.values()]]
        self._tensors = [
            (own, own.data, getattr(own, "_local_tensor", own).detach().to("cpu", copy=True))
            for own in {id(own): own for own in tensors if hasattr(own, "detach")}.values()
            if not own.is_meta and not _is_lazy(own)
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
