"""Transforms that rearrange values."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from tensorkeep.errors import listed, quoted
from tensorkeep.format.dtypes import Shape
from tensorkeep.tensor.base import Reindex, Tensor, readable
from tensorkeep.tensor.derived import Concatenated
from tensorkeep.tensor.table import Entries, Entry, entry_of
from tensorkeep.transform.choice import Choice, chosen
from tensorkeep.transform.names import collect


def _axis(axis: int, tensor: Tensor, name: str) -> int:
    if not -len(tensor.shape) <= operator.index(axis) < len(tensor.shape):
        raise ValueError(f"Tensor {quoted(name)} of shape {tensor.shape} has no axis {axis}.")
    return operator.index(axis) % len(tensor.shape)


def transpose(entries: Entries, where: Choice, axes: Shape | None) -> dict[str, Entry]:
    result = dict(entries)
    names = [name for name in entries if chosen(where, name)]
    if not names and where is not None and not isinstance(where, frozenset):
        # On square weights nothing else would show the mistake.
        raise ValueError(
            f"The pattern {quoted(where.pattern)} matches no name, so nothing would be transposed."
        )
    for name in names:
        tensor = readable(result[name].tensor)
        natural = list(range(len(tensor.shape)))
        order = natural[::-1] if axes is None else [_axis(axis, tensor, name) for axis in axes]
        if sorted(order) != natural:
            raise ValueError(
                f"The axes {axes} do not reorder tensor {quoted(name)} of shape {tensor.shape}."
            )
        result[name] = result[name].holding(
            tensor.reindex(Reindex.of(tensor.shape, axes=tuple(order)))
        )
    return result


def split(
    entries: Entries, name: str, into: list[str] | dict[str, int], axis: int
) -> dict[str, Entry]:
    entry = entry_of(entries, name)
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
    return _replaced(entries, [name], pieces)


def concat(entries: Entries, names: Sequence[str], into: str, axis: int) -> dict[str, Entry]:
    if not names:
        raise ValueError(f"concat needs at least one tensor to make {quoted(into)} from.")
    parts = [readable(entry_of(entries, name).tensor) for name in names]
    axis = _axis(axis, parts[0], names[0])
    if len({(p.spec.type, len(p.shape), p.shape[:axis], p.shape[axis + 1 :]) for p in parts}) > 1:
        found = listed(f"{name}: {part.spec}" for name, part in zip(names, parts, strict=True))
        raise ValueError(
            f"To be joined, tensors must agree in dtype and on every axis but {axis}: {found}."
        )
    source_name = "+".join(entries[name].source_name for name in names)
    return _replaced(entries, names, [(into, Entry(Concatenated(parts, axis), source_name))])


def _replaced(
    entries: Entries, old: Sequence[str], new: list[tuple[str, Entry]]
) -> dict[str, Entry]:
    """`entries` without `old`, and with `new` where the first of them stood."""
    gone = set(old)
    pairs = []
    for name, entry in entries.items():
        if name == old[0]:
            pairs += new
        elif name not in gone:
            pairs.append((name, entry))
    return collect(pairs)
