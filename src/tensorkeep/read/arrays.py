"""A caller's mapping of arrays, or Checkpoint, as a source."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorkeep.errors import quoted
from tensorkeep.tensor.base import Tensor, Unreadable
from tensorkeep.tensor.contents import Contents
from tensorkeep.tensor.table import Entry, Table
from tensorkeep.tensor.values import as_tensor


def read(values: Mapping[str, Any]) -> Contents:
    # Each is fetched once and held, since a freed value's id is reused.
    pairs = list(values.items())
    tensors: dict[int, Tensor] = {}
    for name, value in pairs:
        if not isinstance(name, str):
            raise TypeError(
                f"The key {quoted(name)} is not a string. Use tk.save_tree for other keys."
            )
        if id(value) not in tensors:
            tensors[id(value)] = as_tensor(value, name)
    return _from_tensors({name: tensors[id(value)] for name, value in pairs})


def _from_tensors(tensors: dict[str, Tensor]) -> Contents:
    table = Table({name: Entry(tensor, name) for name, tensor in tensors.items()})
    return Contents(table, {}, (_from_tensors, (tensors,)))


def wrapped(contents: Contents, wrapper: Any) -> Contents:
    """The same contents, read through `Copied` or `Verified`."""
    table = Table(
        {
            name: entry
            if isinstance(entry.tensor, Unreadable)
            else entry.holding(wrapper(entry.tensor))
            for name, entry in contents.table.items()
        }
    )
    return Contents(table, contents.metadata, (wrapped, (contents, wrapper)), contents.nesting)
