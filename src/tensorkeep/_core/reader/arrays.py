"""A caller's mapping of arrays as a source."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..produced import as_items, as_tensor
from ..tensor.contents import Contents, Origin
from ..tensor.table import Table


def read(values: Mapping[str, Any]) -> Contents:
    # Each is fetched once and held, since a freed value's id is reused.
    held = dict(values.items())
    tensors = as_items(list(held), list(held.values()), as_tensor)
    return of_table(Table.of_tensors(dict(zip(held, tensors, strict=True))))


def of_table(table: Table) -> Contents:
    return Contents(table, {}, Origin(of_table, (table,)))
