"""Which names need no bytes of their own."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Container, Hashable
from typing import NamedTuple

from ..header.dtypes import Shape
from ..header.records import Alias, View
from ..header.strides import is_contiguous, significant, span
from ..tensor.table import Table
from .options import Dedup


def find_aliases(table: Table, dedup: Dedup) -> dict[str, Alias]:
    if dedup == "none":
        return {}
    ties = table.aliases(views=False)
    views = _views(table, ties) if dedup == "views" else {}
    # Readers refuse chains, so a name tied to a view gets that view's record.
    return views | {name: views.get(target) or Alias(target) for name, target in ties.items()}


def aliases_as_they_are(table: Table, stored: Container[str]) -> dict[str, Alias]:
    """The ties, and the recorded views whose base is left, except for the names in `stored`."""
    names = table.names
    table = table.take(sorted(range(len(names)), key=lambda row: names[row] not in stored))
    aliases = {}
    for name, target in table.aliases().items():
        if name not in stored:
            view = table[name].tensor.view_of()
            is_view = view and view[0] == table[target].tensor.key()
            aliases[name] = Alias(target, view[1] if view and is_view else None)
    return aliases


class _Region(NamedTuple):
    """A tensor's place, in elements."""

    name: str
    offset: int
    shape: Shape
    strides: Shape
    size: int


def _views(table: Table, ties: dict[str, str]) -> dict[str, Alias]:
    groups: dict[Hashable, list[_Region]] = {}
    for row, (name, spec) in enumerate(zip(table, table.specs, strict=True)):
        footprint = table.tensor_at(row).footprint() if spec.size and name not in ties else None
        if footprint is None:
            continue
        bits = spec.element.bits
        strides = significant(spec.shape, footprint.strides)
        # A broadcast is written in full, and so is what does not step by whole elements.
        if all(n == 1 or (s and s % bits == 0) for n, s in zip(spec.shape, strides, strict=True)):
            region = _Region(
                name,
                footprint.address // bits,
                spec.shape,
                tuple(s // bits for s in strides),
                spec.size,
            )
            groups.setdefault((footprint.space, spec.element, footprint.address % bits), []).append(
                region
            )
    views = {}
    for regions in groups.values():
        views.update(_views_within(regions))
    return views


def _views_within(regions: list[_Region]) -> dict[str, Alias]:
    # Only a C-contiguous base is stored as it lies in memory, so only there do offsets carry over.
    bases: list[_Region] = []
    whole = [region for region in regions if is_contiguous(region.shape, region.strides)]
    for region in sorted(whole, key=lambda r: (r.offset, -r.size)):
        if not bases or region.offset + region.size > bases[-1].offset + bases[-1].size:
            bases.append(region)
    starts = [base.offset for base in bases]
    views = {}
    for region in regions:
        low, high = span(region.offset, region.shape, region.strides)
        at = bisect_right(starts, low)
        base = bases[at - 1] if at else region
        if base is not region and high <= base.offset + base.size and region.size <= base.size:
            views[region.name] = Alias(
                base.name, View(region.offset - base.offset, region.shape, region.strides)
            )
    return views
