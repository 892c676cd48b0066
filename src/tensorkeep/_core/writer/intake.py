"""A caller's mapping as checked columns. Bad values are found here, before a byte is written."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import numpy as np

from ..checkpoint import contents_of, is_checkpoint
from ..concurrency import CALLERS_MEMORY
from ..errors import Error
from ..header import codec, dtypes
from ..header.codec import check_names
from ..header.dtypes import Array, Shape, Spec
from ..messages import quoted
from ..tensor.base import Tensor, graph_of, readable
from ..tensor.stored import InMemory
from ..tensor.table import Table

_KIND = attrgetter("dtype", "shape")


class _SpecsByKind(dict[tuple[Any, Shape], Spec]):
    def __missing__(self, key: tuple[Any, Shape]) -> Spec:
        spec = self[key] = Spec(dtypes.BY_NUMPY[key[0]], key[1])
        return spec


def take_in(tensors: Any) -> Table:
    table = contents_of(tensors).table if is_checkpoint(tensors) else _of_mapping(tensors)
    names, specs = table.names, table.specs
    check_names(names)
    for spec in set(specs):
        if spec.element.bits < 8:
            row = specs.index(spec) if not spec.element.bits or not spec.fills_bytes() else None
            if row is not None and readable(table.tensor_at(row)):
                raise ValueError(
                    f"Tensor {quoted(names[row])} {codec.unfilled(spec)}. Pad it, or cast it."
                )
    return table


def _of_mapping(tensors: Any) -> Table:
    if type(tensors) is not dict:
        if not isinstance(tensors, Mapping):
            way_out = (
                "To save tensors as they are made, use tk.Writer."
                if isinstance(tensors, Iterator)
                else "They come first, before the destination. For lists, dataclasses and "
                "modules, use tk.save_tree."
            )
            raise TypeError(
                "The tensors must be a mapping of names to arrays, not a "
                f"{type(tensors).__name__}. {way_out}"
            )
        # Held until the save ends: a freed array's address is reused, and would look like a tie.
        tensors = {name: tensors[name] for name in tensors}
    names, items = list(tensors), list(tensors.values())
    specs = _SpecsByKind()
    if set(map(type, items)) == {np.ndarray}:
        # The fast path: a native-order array stays as it is, which saves an object for each.
        try:
            found = list(map(specs.__getitem__, map(_KIND, items)))
            return Table.of_items(names, found, items)
        except KeyError:
            pass
    from ..produced import as_item, as_items

    items = as_items(names, items, lambda value, name: _plain(as_item(value, name), name))
    found = [item.spec if isinstance(item, Tensor) else specs[_KIND(item)] for item in items]
    return Table.of_items(names, found, items)


def _plain(item: Array | Tensor, name: str) -> Array | Tensor:
    return (
        item if isinstance(item, Tensor) or item.dtype in dtypes.BY_NUMPY else InMemory(item, name)
    )


class Watch:
    """Made before the first read. Only torch counts changes, so other arrays always pass."""

    def __init__(self, tables: Iterable[Table]) -> None:
        self._versions: list[tuple[Tensor, int | None]] = []
        if "torch" in sys.modules:
            roots = [t for table in tables for t in table.objects() if t.needs & CALLERS_MEMORY]
            self._versions = [(node, node.version()) for node in graph_of(*roots)]

    def check(self) -> None:
        if self._versions and any(node.version() != old for node, old in self._versions):
            raise Error(
                "Some tensors were changed while they were being saved, so the file would mix old "
                "and new values. To save while training goes on, use a BackgroundSaver or a "
                "CheckpointManager from the training thread."
            )
