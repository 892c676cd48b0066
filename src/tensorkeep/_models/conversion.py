"""The model as transformers holds it once loaded, and the way to it from the stored tensors.

transformers renames tensors as it loads them, and may stack, join, cut or transpose them. peft
saves those live names. `live.py` describes the steps as plain data, and here they run lazily.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from .._core.errors import UnsupportedError
from .._core.messages import quoted
from .._core.tensor.base import Reindex, Tensor, readable
from .._core.tensor.derived import Tiled
from .._core.tensor.reshaping import reshape
from .._core.tensor.table import Entry, Table
from .._core.transform.choice import changed

Groups = list[list[Tensor]]


class Conversion(NamedTuple):
    """How some stored tensors become live ones."""

    stored: list[list[str]]  # a group for each of the rule's patterns
    # ("stack", axis), ("join", axis), ("cut", axis, lengths), ("swap", axis, axis), or the name of
    # an operation that cannot be inverted.
    steps: list[tuple[Any, ...]]
    live: list[str]


class LiveModel(NamedTuple):
    conversions: list[Conversion]
    names: list[str]  # all that it has, stored or not, with each module's parameters in order
    inputs_first: frozenset[str]  # the weights that lie [inputs, outputs]
    ties: list[list[str]]
    embedding: str | None  # the input embedding's weight, if peft shares its tokens with its ties


def part(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return tensor.reindex(Reindex.of(tensor.shape, {axis: slice(start, stop)}))


def stacked(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    shape = (*tensors[0].shape[:axis], 1, *tensors[0].shape[axis:])
    return Tiled.joining([reshape(tensor, shape) for tensor in tensors], axis)


def unstacked(tensor: Tensor, axis: int = 0) -> list[Tensor]:
    shape = tensor.shape[:axis] + tensor.shape[axis + 1 :]
    return [reshape(part(tensor, axis, i, i + 1), shape) for i in range(tensor.shape[axis])]


def _cut(tensor: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    edges = list(accumulate(lengths, initial=0))
    if edges[-1] != tensor.shape[axis]:
        raise ValueError(f"A tensor of {tensor.spec} does not split into parts of {lengths}.")
    return [part(tensor, axis, *edges[i : i + 2]) for i in range(len(lengths))]


def _joined(tensors: Sequence[Tensor], axis: int) -> Tensor:
    if len({(t.spec.element, t.shape[:axis], t.shape[axis + 1 :]) for t in tensors}) > 1:
        raise ValueError(f"Tensors of {tensors[0].spec} and other kinds cannot be joined.")
    return Tiled.joining(tensors, axis)


def _step(groups: Groups, kind: str, *arguments: Any) -> tuple[Groups, Callable[[Groups], Groups]]:
    """A step's result, and its inverse."""
    rank = len(groups[0][0].shape)
    axis = arguments[0] % (rank + (kind == "stack"))
    if kind == "stack":
        if any(len({str(tensor.spec) for tensor in group}) > 1 for group in groups):
            raise ValueError(f"Tensors of {groups[0][0].spec} and other kinds cannot be stacked.")
        result = [[stacked(group, axis)] for group in groups]
        return result, lambda new: [unstacked(whole, axis) for [whole] in new]
    if kind == "join":
        tensors = [tensor for group in groups for tensor in group]

        def apart(new: Groups) -> Groups:
            parts = iter(_cut(new[0][0], axis, [tensor.shape[axis] for tensor in tensors]))
            return [[next(parts) for _ in group] for group in groups]

        return [[_joined(tensors, axis)]], apart
    if kind == "cut":
        result = [[tensor] for tensor in _cut(groups[0][0], axis, arguments[1])]
        return result, lambda new: [[_joined([tensor for [tensor] in new], axis)]]
    axes = list(range(rank))
    axes[axis], axes[arguments[1]] = axes[arguments[1]], axes[axis]

    def swapped(given: Groups) -> Groups:
        return [[given[0][0].reindex(Reindex.of(given[0][0].shape, axes=tuple(axes)))]]

    return swapped(groups), swapped


class LiveTable:
    """A base's tensors under their live names, with every name of each tie."""

    def __init__(self, base: Table, model: LiveModel) -> None:
        self._base, self._model = base, model
        self._inverses: list[list[Callable[[Groups], Groups]]] = []
        self._refused: dict[str, str] = {}
        entries: dict[str, Entry] = {}
        for stored, steps, live in model.conversions:
            groups = [[base[name].tensor for name in group] for group in stored]
            self._inverses.append([])
            if other := next((step[0] for step in steps if len(step) == 1), None):
                self._refused |= dict.fromkeys(live, other)
                continue
            for step in steps:
                groups, inverse = _step([list(map(readable, tensors)) for tensors in groups], *step)
                self._inverses[-1].insert(0, inverse)
            for name, [tensor] in zip(live, groups, strict=True):
                entries[name] = base[stored[0][0]].holding(tensor)
        self._stored = set(entries)
        for names in model.ties:
            if held := [name for name in names if name in self._stored]:
                entries |= {name: entries[held[0]] for name in names if name not in entries}
        self.table = Table.of(entries)

    def has_all(self, table: Table) -> bool:
        """Whether every stored tensor can be made from `table`, which has live names."""
        return not self._refused and self._stored <= table.keys()

    def check_invertible(self, module: str) -> None:
        for name, operation in self._refused.items():
            if name.rpartition(".")[0] == module:
                raise UnsupportedError(
                    f"transformers makes {quoted(name)} from the stored tensors by {operation}, "
                    "which cannot be undone here. Merge this adapter with peft."
                )

    def stored(self, result: Table, with_ties: bool) -> Table:
        """The base with the changes in `result`. `with_ties` also adds the names that it omits."""
        new: dict[str, Tensor] = {}
        for (stored, _, live), inverses in zip(
            self._model.conversions, self._inverses, strict=True
        ):
            if any(
                n in self._stored and result[n].tensor is not self.table[n].tensor for n in live
            ):
                groups = [[result[name].tensor] for name in live]
                for inverse in inverses:
                    groups = inverse(groups)
                for names, tensors in zip(stored, groups, strict=True):
                    new.update(zip(names, tensors, strict=True))
        omitted = [n for n in result if n not in (self._stored if with_ties else self.table)]
        return changed(self._base, new).replace({}, [(name, result[name]) for name in omitted])
