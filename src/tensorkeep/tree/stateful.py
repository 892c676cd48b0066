"""Saved parts that are taken whole: what has grown, and objects with `load_state_dict`."""

from __future__ import annotations

import copy
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkeep import frameworks
from tensorkeep.errors import quoted
from tensorkeep.format import skeleton
from tensorkeep.read.pytorch.objects import Placeholder
from tensorkeep.tensor.base import Tensor, readable
from tensorkeep.tree import per_rank
from tensorkeep.tree.files import as_slot_says, with_tensors
from tensorkeep.tree.filling import Filling
from tensorkeep.tree.matching import Matcher, MismatchError, spec_of, wants_tensor
from tensorkeep.tree.nodes import children, is_key, map_tree, state_children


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
        # Name -> a tensor on whose device, or device mesh, the new one should lie.
        self.models: dict[str, Any] = {}
        map_tree(
            now,
            self.models.__setitem__,
            lambda *_: None,
            lambda _, node: skeleton.is_long_list(node),
            state_children,
            path,
        )

    def mismatch(self, name: str, why: object) -> None:
        self._matcher.report.mismatched[name] = str(why)
        self.fits = False

    def check(self) -> None:
        """Look for what else would not fit."""
        is_sequence = isinstance(self._now, deque), type(self.saved) in skeleton.SEQUENCES
        if is_sequence[0] != is_sequence[1]:
            kinds = type(self.saved).__name__, type(self._now).__name__
            self.mismatch(self.path or "the whole state", MismatchError(*kinds))

    def match(self) -> None:
        matcher, report = self._matcher, self._matcher.report
        if not self.fits:
            report.missing.append(self.path or "the whole state")
            return
        matcher.use(self.path, self.saved)
        self.check()  # which may leave parts out
        names = matcher.use(self.path, self.saved)
        for name in names:
            saved = matcher.values.get(name)
            if isinstance(saved, Placeholder):
                self.mismatch(
                    name, f"is a {quoted(saved.name)}, which only its own code can rebuild"
                )
            elif name in matcher.slots and name not in matcher.table:
                raise skeleton.disagreement(f"names the tensor {quoted(name)}, which is not there")
            elif name in matcher.table:
                self._tensors[name] = readable(matcher.table[name].tensor)
                try:
                    self.check_tensor(name, self._tensors[name], self.models.get(name))
                except MismatchError as error:
                    self.mismatch(name, error)
        if self.fits:
            report.loaded.extend(names)

    def check_tensor(self, name: str, tensor: Tensor, old: Any) -> None:
        """Raise MismatchError unless the saved tensor can stand for `old`."""

    def plan(self, filling: Filling) -> None:
        for name, tensor in self._tensors.items():
            old = model_for(
                self._matcher.slots[name], tensor, self.models.get(name), self._is_torch
            )
            filling.add(name, old, tensor, in_place=False, may_tie=False)

    def value(self, made: Mapping[str, Any]) -> Any:
        def tensor(slot: skeleton.Slot) -> Any:
            value = made[slot.name]
            return as_slot_says(slot, np.asarray(value) if slot.kind == "scalar" else value)

        saved = with_tensors(self.saved, tensor, "torch" in sys.modules)
        return _like(self._now, saved, self.path)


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


def _like(now: Any, saved: Any, path: str | None) -> Any:
    """`saved` in the kinds of container that `now` has, such as a scheduler's Counter."""
    if per_rank.is_per_rank(now) and per_rank.is_saved_part(saved):
        if not per_rank.is_for_this_rank(saved, skeleton.name_at(path)):
            return now
        own = _like(per_rank.value_of(now), saved[per_rank.PARTS][per_rank.place()[0]], path)
        if isinstance(now, per_rank.PerRank):
            return per_rank.PerRank(own)
        now.load_state_dict(own)
        return now
    if isinstance(now, deque) and type(saved) in (list, tuple):  # as a transform leaves it
        return deque(saved, now.maxlen if len(saved) <= (now.maxlen or 0) else None)
    if isinstance(now, Namespace) and type(saved) is dict:  # as a PyTorch file gives it
        return skeleton.namespace([(str(key), value) for key, value in saved.items()])
    if not isinstance(now, dict) or type(saved) is not dict:
        return saved
    keys = {str(key): key for key in now}
    result = copy.copy(now)
    result.clear()
    for key, value in saved.items():
        own = key if key in now else keys.get(str(key), key)
        result[own] = _like(now.get(own), value, skeleton.join(path, key))
    for key, value in now.items():
        if key not in result and children(value) == []:
            result[key] = value
    return result


class Stateful(Whole):
    """A scheduler or its like, whose own `load_state_dict` gets all that was saved of it."""

    def __init__(self, path: str | None, owner: Any, matcher: Matcher) -> None:
        is_torch = any(base.__module__.startswith("torch.") for base in type(owner).__mro__)
        super().__init__(path, owner.state_dict(), matcher, is_torch)
        self._owner = owner

    def check(self) -> None:
        keys = {str(key) for key, _ in skeleton.children(self.saved) or ()}
        for key, value in children(self._now) or ():
            # A distributed checkpoint leaves out what is empty.
            if str(key) not in keys and children(value) != []:
                self._matcher.report.missing.append(skeleton.join(self.path, key))
                self.fits = False

    def check_tensor(self, name: str, tensor: Tensor, old: Any) -> None:
        """One that is empty in the template may have grown."""
        if wants_tensor(old):
            self._matcher.check_key(name, old)
            spec = spec_of(old, name)
            if spec.size and spec.shape != tensor.shape:
                raise MismatchError(tensor.spec, spec)

    def load(self, made: Mapping[str, Any]) -> None:
        self._owner.load_state_dict(self.value(made))
