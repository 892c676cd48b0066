"""Transforms that rearrange values."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..header.dtypes import Shape
from ..messages import listed, quoted
from ..tensor.base import Reindex, Tensor, readable
from ..tensor.derived import Guarded, Tiled
from ..tensor.table import Entry, Table, entry_of
from .choice import Choice, changed, choose, chosen, compiled


def _axis(axis: int, tensor: Tensor, name: str) -> int:
    if not -len(tensor.shape) <= operator.index(axis) < len(tensor.shape):
        raise ValueError(f"Tensor {quoted(name)} of shape {tensor.shape} has no axis {axis}.")
    return operator.index(axis) % len(tensor.shape)


def transpose(table: Table, where: Choice, axes: Shape | None) -> Table:
    result = {}
    for name in chosen(table, where):
        tensor = readable(table[name].tensor)
        natural = list(range(len(tensor.shape)))
        order = natural[::-1] if axes is None else [_axis(axis, tensor, name) for axis in axes]
        if sorted(order) != natural:
            raise ValueError(
                f"The axes {axes} do not reorder tensor {quoted(name)} of shape {tensor.shape}."
            )
        result[name] = tensor.reindex(Reindex.of(tensor.shape, axes=tuple(order)))
    return changed(table, result)


def split(table: Table, name: str, into: list[str] | dict[str, int], axis: int) -> Table:
    entry = entry_of(table, name)
    tensor = readable(entry.tensor)
    axis = _axis(axis, tensor, name)
    length = tensor.shape[axis]
    if isinstance(into, dict):
        sizes = list(map(operator.index, into.values()))
    else:
        sizes = [length // len(into) for _ in into]
    if not sizes or sum(sizes) != length or min(sizes) < 0:
        parts = f"parts of {sizes}" if isinstance(into, dict) else f"{len(into)} equal parts"
        raise ValueError(
            f"Axis {axis} of tensor {quoted(name)} has length {length}, which does not split "
            f"into {parts}."
        )
    pieces = []
    start = 0
    for new, size in zip(into, sizes, strict=True):
        how = Reindex.of(tensor.shape, {axis: slice(start, start + size)})
        pieces.append((new, entry.holding(tensor.reindex(how))))
        start += size
    return table.replace({name: pieces})


Rules = list[tuple[re.Pattern[str], int | None]]


def rules_of(table: Table, axes: Mapping[Any, int | None], strict: bool) -> Rules:
    if not isinstance(axes, Mapping):
        raise TypeError(f"axes is a dict from patterns to axes, not {quoted(axes)}.")
    rules = [(compiled(pattern), axis) for pattern, axis in axes.items()]
    for pattern, _ in rules:
        choose(table, pattern, strict)
    return rules


def axis_for(name: str, rules: Rules) -> int | None:
    return next((axis for pattern, axis in rules if pattern.search(name)), None)


def partition(table: Table, rank: int, world: int, rules: Rules) -> Table:
    parts = {}
    for name in table:
        if (axis := axis_for(name, rules)) is not None:
            tensor = readable(table[name].tensor)
            axis = _axis(axis, tensor, name)
            size = -(-tensor.shape[axis] // world)
            cut = slice(rank * size, (rank + 1) * size)
            part = tensor.reindex(Reindex.of(tensor.shape, {axis: cut}))
            parts[name] = part if part.extent() else Guarded(part, True, False)  # no strided view
    return changed(table, parts)


def concat(table: Table, names: Sequence[str], into: str, axis: int) -> Table:
    if not names:
        raise ValueError(f"concat needs at least one tensor to make {quoted(into)} from.")
    whole = joined([(name, entry_of(table, name).tensor) for name in names], axis)
    entry = Entry(whole, "+".join(dict.fromkeys(table[name].source_name for name in names)))
    return table.replace({name: [(into, entry)] if name == names[0] else [] for name in names})


def joined(named: Sequence[tuple[str, Tensor]], axis: int) -> Tensor:
    parts = [readable(tensor) for _, tensor in named]
    axis = _axis(axis, parts[0], named[0][0])
    others = {(p.spec.element, len(p.shape), p.shape[:axis], p.shape[axis + 1 :]) for p in parts}
    if len(others) > 1:
        found = listed(f"{name}: {part.spec}" for name, part in named)
        raise ValueError(
            f"To be joined, tensors must agree in dtype and on every axis but {axis}: {found}."
        )
    return Tiled.joining(parts, axis)
