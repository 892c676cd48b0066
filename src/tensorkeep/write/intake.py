"""A caller's mapping as checked columns. Bad values are found here, before a byte is written."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tensorkeep.checkpoint import Checkpoint, contents_of
from tensorkeep.errors import quoted
from tensorkeep.format import dtypes, records
from tensorkeep.format.compact import METADATA
from tensorkeep.format.dtypes import Array, Shape, Spec
from tensorkeep.tensor.base import Tensor, readable
from tensorkeep.tensor.memory import InMemory
from tensorkeep.tensor.values import as_item

# A native-order array stays as it is, which saves an object per tensor.
Item = Array | Tensor


class Batch(NamedTuple):
    names: list[str]
    items: list[Item]
    specs: list[Spec]

    def take(self, rows: list[int]) -> Batch:
        return Batch(
            list(map(self.names.__getitem__, rows)),
            list(map(self.items.__getitem__, rows)),
            list(map(self.specs.__getitem__, rows)),
        )


class _Specs(dict[tuple[Any, Shape], Spec]):
    def __missing__(self, key: tuple[Any, Shape]) -> Spec:
        spec = self[key] = Spec(dtypes.BY_NUMPY[key[0]], key[1])
        return spec


def take_in(tensors: Any) -> Batch:
    if not isinstance(tensors, Mapping):
        raise TypeError(
            "The tensors must be a mapping of names to arrays, not a "
            f"{type(tensors).__name__}. They "
            "come first, before the destination. For lists and dataclasses, use tk.save_tree."
        )
    names = list(tensors)
    check_names(names)
    if isinstance(tensors, Checkpoint):
        values = [entry.tensor for entry in contents_of(tensors).table.values()]
    else:
        # Held until the save ends: a freed array's address is reused, and would look like a tie.
        values = (
            list(tensors.values()) if type(tensors) is dict else [tensors[name] for name in names]
        )
    specs = _Specs()
    if (
        set(map(type, values)) != {np.ndarray}
        or not set(map(attrgetter("dtype"), values)) <= dtypes.BY_NUMPY.keys()
    ):
        values = _converted(names, values)
    kinds = map(attrgetter("dtype", "shape"), values)
    batch = Batch(names, list(values), list(map(specs.__getitem__, kinds)))
    for spec in specs.values():
        if not spec.fills_bytes():
            raise ValueError(
                f"Tensor {quoted(names[batch.specs.index(spec)])} is {spec}, whose "
                f"{spec.size * spec.type.bits:,} "
                "bits do not fill whole bytes as the format requires. Pad it, or cast it."
            )
    return batch


def _converted(names: list[str], values: list[Any]) -> list[Any]:
    done: dict[int, Item] = {}
    for name, value in zip(names, values, strict=True):
        if id(value) not in done:
            item = as_item(value, name)
            if isinstance(item, Tensor):
                item = readable(item)
            elif item.dtype not in dtypes.BY_NUMPY:
                item = InMemory(item, name)
            done[id(value)] = item
    return [done[id(value)] for value in values]


def check_names(names: list[Any]) -> None:
    try:
        "".join(names).encode()
    except (TypeError, UnicodeEncodeError):
        for name in names:
            if not isinstance(name, str):
                raise TypeError(
                    f"The key {quoted(name)} is not a string. Use tk.save_tree for other keys."
                ) from None
            records.check_text(name, f"The name {quoted(name)}")
    if METADATA in names:
        raise ValueError(f"The format reserves the name {METADATA!r}. Rename that tensor.")


def lazy(item: Item, name: str) -> Tensor:
    return item if isinstance(item, Tensor) else InMemory(item, name)
