"""Objects with `state_dict` and `load_state_dict`: how each takes its part of a checkpoint."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from tensorkeep import frameworks
from tensorkeep.errors import quoted
from tensorkeep.format import skeleton
from tensorkeep.read.pytorch.objects import Placeholder
from tensorkeep.tensor.base import Tensor
from tensorkeep.tree.files import with_tensors
from tensorkeep.tree.filling import Filling
from tensorkeep.tree.matching import Matcher, MismatchError, fitted_tensor, wants_tensor
from tensorkeep.tree.nodes import children, map_tree, state_children

# What torch's optimizers hold for each element of a parameter.
_MOMENTS = (
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "momentum_buffer",
    "square_avg",
    "sum",
    "exp_inf",
)


class Whole:
    """A saved part that is taken as it is, since the template cannot say what it will hold."""

    def __init__(self, path: str | None, now: Any, matcher: Matcher, is_torch: bool) -> None:
        self.path = path
        self.saved: Any = matcher.root if path is None else matcher.values.get(path)
        self.fits = skeleton.children(self.saved) is not None
        self._now = now
        self._tensors: dict[str, Tensor] = {}
        self._matcher = matcher
        self._is_torch = is_torch or matcher.is_torch
        # Name -> a tensor that the new one should be like, where there is one.
        self.models: dict[str, Any] = {}
        map_tree(
            now, self.models.__setitem__, lambda *_: None, children_of=state_children, start=path
        )

    def mismatch(self, name: str, why: object) -> None:
        self._matcher.report.mismatched[name] = str(why)
        self.fits = False

    def check(self) -> None:
        """Look for what else would not fit."""

    def match(self) -> None:
        matcher, report = self._matcher, self._matcher.report
        if not self.fits:
            report.missing.append(self.path or "the whole state")
            return
        names = matcher.use(self.path, self.saved)
        self.check()
        keys = {str(key) for key, _ in skeleton.children(self.saved) or ()}
        for key, value in children(self._now) or ():
            # A distributed checkpoint leaves out what is empty.
            if str(key) not in keys and children(value) != []:
                report.missing.append(skeleton.join(self.path, key))
                self.fits = False
        for name in names:
            old, saved = self.models.get(name), matcher.values.get(name)
            if isinstance(saved, Placeholder):
                self.mismatch(
                    name, f"is a {quoted(saved.name)}, which only its own code can rebuild"
                )
            elif name in matcher.table:
                tensor = matcher.table[name].tensor
                try:
                    self._tensors[name] = (
                        fitted_tensor(old, tensor, name) if wants_tensor(old) else tensor
                    )
                except MismatchError as error:
                    self.mismatch(name, error)
        if self.fits:
            report.loaded.extend(names)

    def plan(self, filling: Filling) -> None:
        for name, tensor in self._tensors.items():
            old = self.models.get(name)
            if not wants_tensor(old):
                old = sys.modules["torch"].empty(0, device="cpu") if self._is_torch else np.empty(0)
            elif old is not None and getattr(frameworks.owner_of(old), "name", None) == "torch":
                old = old.detach()
            filling.add(name, old, tensor, in_place=False, may_tie=False)

    def value(self, made: Mapping[str, Any]) -> Any:
        def tensor(slot: skeleton.Slot) -> Any:
            value = made[slot.name]
            return np.asarray(value)[()] if slot.kind == "scalar" else value

        return _like(self._now, with_tensors(self.saved, tensor, self._is_torch))


def _like(now: Any, saved: Any) -> Any:
    """`saved` in the kinds of dict that `now` has, such as a scheduler's Counter."""
    if not isinstance(now, dict) or type(saved) is not dict:
        return saved
    keys = {str(key): key for key in now}
    result = copy.copy(now)
    result.clear()
    for key, value in saved.items():
        own = key if key in now else keys.get(str(key), key)
        result[own] = _like(now.get(own), value)
    for key, value in now.items():
        if key not in result and children(value) == []:
            result[key] = value
    return result


class Stateful(Whole):
    """A scheduler or its like, which gets all that was saved of it."""

    def __init__(self, path: str | None, owner: Any, matcher: Matcher) -> None:
        is_torch = any(base.__module__.startswith("torch.") for base in type(owner).__mro__)
        super().__init__(path, owner.state_dict(), matcher, is_torch)
        self._owner = owner

    def load(self, made: Mapping[str, Any]) -> None:
        self._owner.load_state_dict(self.value(made))


class Optimizer(Stateful):
    """A fresh one has no state, so its parameters say what that should be like."""

    def __init__(self, path: str | None, owner: Any, matcher: Matcher) -> None:
        super().__init__(path, owner, matcher)
        self._placed: dict[str, Any] = {}  # name -> the parameter beside which it goes

    def check(self) -> None:
        try:
            self._find_models()
        except (LookupError, TypeError, AttributeError):
            self.mismatch(self.path or "the whole state", "is not an optimizer's state")

    def _find_models(self) -> None:
        ours, theirs = (
            [group["params"] for group in groups]
            for groups in (self._owner.param_groups, self.saved["param_groups"])
        )
        if list(map(len, ours)) != list(map(len, theirs)):
            sizes = [f"groups of {list(map(len, groups))} parameters" for groups in (theirs, ours)]
            self.mismatch(skeleton.join(self.path, "param_groups"), MismatchError(*sizes))
            return
        # By text, since a distributed checkpoint has made text of the keys and not of the lists.
        pairs = zip(chain(*theirs), chain(*ours), strict=True)
        parameters = {str(key): (key, parameter) for key, parameter in pairs}
        self._keys = {text: key for text, (key, _) in parameters.items()}
        for key, state in self.saved.get("state", {}).items():
            if str(key) not in parameters or type(state) is not dict:
                continue
            parameter = parameters[str(key)][1]
            for field, slot in state.items():
                if isinstance(slot, skeleton.Slot) and slot.name in self._matcher.table:
                    spec = self._matcher.table[slot.name].tensor.spec
                    fits = spec.shape == tuple(parameter.shape) and field != "step"
                    if field in _MOMENTS and not fits:
                        wanted = f"for a parameter of {list(parameter.shape)}"
                        self.mismatch(slot.name, MismatchError(spec, wanted))
                    self.models.pop(slot.name, None)
                    if fits:
                        self._placed[slot.name] = parameter

    def plan(self, filling: Filling) -> None:
        self.models |= self._placed
        super().plan(filling)

    def load(self, made: Mapping[str, Any]) -> None:
        state = self.value(made)
        state["state"] = {self._keys.get(str(k), k): own for k, own in state["state"].items()}
        self._owner.load_state_dict(state)


def for_object(path: str | None, owner: Any, matcher: Matcher) -> Stateful:
    is_optimizer = isinstance(owner, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))
    return (Optimizer if is_optimizer else Stateful)(path, owner, matcher)
