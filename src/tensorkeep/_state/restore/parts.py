"""The plan of a restore: a tree of parts, one for each node of the template."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..._core.header import skeleton
from ..._core.tensor.base import Tensor
from ..nodes import same_type_as
from ..trees import as_slot_says
from .filling import Filling
from .in_place import can_change, is_mutable, overwritten, updated
from .report import Finding, has_problems

Made = Mapping[str, Any]  # the tensors that have been read, by name


@dataclass(eq=False)
class Part:
    """Base class. By itself it stands for a node that stays as it is."""

    old: Any
    findings: Sequence[Finding] = ()
    used: Sequence[str] = ()  # the saved names that it answers for, whether or not they fit
    children: Sequence[Part] = ()
    fits: bool = True  # if not, nothing under it is loaded

    def request(self, filling: Filling) -> None:
        """Ask for the tensors that it needs."""

    def result(self, made: Made) -> Any:
        """What stands in the place of `old` afterwards."""
        return self.old

    def needs_parent(self) -> bool:
        """Whether `result` is another object than `old`, even in place."""
        return False


def walk(root: Part) -> Iterator[tuple[Part, bool]]:
    """Every part, parents first, with whether it will be loaded."""
    waiting = [(root, True)]
    while waiting:
        part, is_loaded = waiting.pop()
        yield part, (is_loaded := is_loaded and part.fits)
        waiting += [(child, is_loaded) for child in reversed(part.children)]


def all_fit(parts: Iterable[Part]) -> bool:
    return not any(has_problems(part.findings) for root in parts for part, _ in walk(root))


@dataclass(eq=False)
class Value(Part):
    """A plain value, with what it becomes."""

    new: Any = None
    in_place: bool = False

    def result(self, made: Made) -> Any:
        return overwritten(self.old, self.new) if self.in_place else self.new

    def needs_parent(self) -> bool:
        return not is_mutable(self.old)


@dataclass(eq=False)
class Leaf(Part):
    """A tensor of the template. Without a `tensor`, it keeps its values."""

    name: str = ""
    tensor: Tensor | None = None
    in_place: bool = False  # whether `old` itself is filled
    is_weak: bool = False  # whether it was a weakly typed jax array

    def request(self, filling: Filling) -> None:
        if self.tensor is not None:
            filling.add(self.name, self.old, self.tensor, self.in_place, is_weak=self.is_weak)

    def result(self, made: Made) -> Any:
        return self.old if self.in_place else made.get(self.name, self.old)

    def needs_parent(self) -> bool:
        return self.tensor is not None and not self.in_place


@dataclass(eq=False)
class Branch(Part):
    """A container of the template, with a child for each of its `keys`."""

    keys: Sequence[Any] = ()
    in_place: bool = False

    def result(self, made: Made) -> Any:
        pairs = [(k, child.result(made)) for k, child in zip(self.keys, self.children, strict=True)]
        return updated(self.old, pairs) if self.in_place else same_type_as(self.old, pairs)

    def needs_parent(self) -> bool:
        return not can_change(self.old) and any(child.needs_parent() for child in self.children)


@dataclass(eq=False)
class NewTensor(Part):
    """A saved tensor as it is. `old` only says which framework and device."""

    slot: skeleton.Slot = field(kw_only=True)
    tensor: Tensor = field(kw_only=True)
    is_weak: bool = False

    def request(self, filling: Filling) -> None:
        filling.add(self.slot.name, self.old, self.tensor, False, False, self.is_weak)

    def result(self, made: Made) -> Any:
        value = made[self.slot.name]
        return as_slot_says(self.slot, np.asarray(value) if self.slot.kind == "scalar" else value)


@dataclass(eq=False)
class NewContainer(Part):
    """A saved container, which `build` makes from its children's results."""

    build: Callable[[list[Any]], Any] = list
    in_place: bool = False

    def result(self, made: Made) -> Any:
        if not self.fits:
            return self.old
        new = self.build([child.result(made) for child in self.children])
        return overwritten(self.old, new) if self.in_place else new


@dataclass(eq=False)
class Stateful(Part):
    """A scheduler or its like, whose own `load_state_dict` gets the result of its one child."""

    def result(self, made: Made) -> Any:
        if self.fits:
            self.old.load_state_dict(self.children[0].result(made))
        return self.old
