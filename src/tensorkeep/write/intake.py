"""A caller's mapping as checked columns. Bad values are found here, before a byte is written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import numpy as np

from tensorkeep.checkpoint import contents_of, is_checkpoint
from tensorkeep.errors import quoted
from tensorkeep.format import dtypes, records
from tensorkeep.format.compact import METADATA
from tensorkeep.format.dtypes import Array, Shape, Spec
from tensorkeep.produced import as_item, as_items, not_a_name
from tensorkeep.tensor.base import Tensor, readable
from tensorkeep.tensor.stored import InMemory
from tensorkeep.tensor.table import Table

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
                    f"Tensor {quoted(names[row])} is {spec}, whose "
                    f"{spec.size * spec.element.bits:,} bits do not fill whole bytes as the format "
                    "requires. Pad it, or cast it."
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
    items = as_items(names, items, _item)
    found = [item.spec if isinstance(item, Tensor) else specs[_KIND(item)] for item in items]
    return Table.of_items(names, found, items)


def _item(value: Any, name: str) -> Array | Tensor:
    item = as_item(value, name)
    return (
        item if isinstance(item, Tensor) or item.dtype in dtypes.BY_NUMPY else InMemory(item, name)
    )


def check_names(names: list[Any]) -> None:
    try:
        "".join(names).encode()
    except (TypeError, UnicodeEncodeError):
        for name in names:
            if not isinstance(name, str):
                raise not_a_name(name) from None
            records.check_text(name, f"The name {quoted(name)}")
    if METADATA in names:
        raise ValueError(f"The format reserves the name {METADATA!r}. Rename that tensor.")
