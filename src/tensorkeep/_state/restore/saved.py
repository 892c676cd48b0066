"""`Saved`: a checkpoint's tensors and plain values, by the names that a template asks for."""

from __future__ import annotations

import sys
from collections.abc import Collection, Container
from typing import Any

from ..._core.header import notes, skeleton
from ..._core.tensor.base import Tensor
from ..._core.tensor.contents import Contents
from .. import per_rank

ABSENT: Any = object()  # no saved value, or no template


class Saved:
    """Nothing in it changes once it is made."""

    def __init__(self, contents: Contents) -> None:
        nesting = contents.nesting
        self.table = contents.table
        self.is_torch = contents.metadata.get("format") == "pt" and "torch" in sys.modules
        self.root = nesting.skeleton() if nesting else ABSENT
        self.notes = nesting.notes() if nesting and nesting.notes else notes.empty()
        self.slots: dict[str, skeleton.Slot] = {}
        self._values: dict[str, Any] = {}
        nodes = skeleton.walk(self.root) if nesting else ()
        for path, node in nodes:
            if isinstance(node, skeleton.Slot):
                self.slots[node.name] = node
            else:
                self._values[skeleton.name_at(path)] = node
        # A flat file holds no plain values, and a PyTorch file holds many that nobody wants back.
        self.offers_values = bool(nesting and (nesting.record or nesting.is_whole))
        self._unrecorded = set(nesting.unrecorded if nesting else ())

    def tensor(self, name: str) -> Tensor:
        """This rank's own, if each rank saved one."""
        ranks_name = skeleton.rank_copy(name, *per_rank.place())
        return self.table[ranks_name if ranks_name in self.table else name].tensor

    def value(self, path: str | None) -> Any:
        """The plain value or the container at a path, or ABSENT."""
        if path is None:
            return ABSENT if isinstance(self.root, skeleton.Slot) else self.root
        if path in self._values:
            return self._values[path]
        parent, _, key = path.rpartition(".")
        items: Any = self._values.get(parent) if parent else self.root
        is_item = key.isdecimal() and type(items) in skeleton.SEQUENCES and int(key) < len(items)
        return items[int(key)] if is_item and type(items[int(key)]) in skeleton.SCALARS else ABSENT

    def type_at(self, path: str | None) -> str | None:
        """The class that was saved there, if the record's own node does not give it back."""
        return self.notes.types.get(path or "")

    def spare_tensors(self, used: Container[str]) -> list[str]:
        return [n for n in self.table if n not in used and not skeleton.is_rank_copy(n)]

    def spare_values(self, used: Collection[str]) -> list[str]:
        """The plain values that nothing takes. A long list counts by items if some are taken."""
        spare: list[str] = []
        for name, node in self._values.items():
            if name in used or skeleton.branches(node) is not None:
                continue
            path = None if node is self.root else name
            if skeleton.is_long_list(node) and skeleton.join(path, 0) in used:
                items = [skeleton.join(path, i) for i in range(len(node))]
                spare += [item for item in items if item not in used]
            else:
                spare.append(name)
        return spare

    def unused(self, used: Collection[str]) -> list[str]:
        values = self.spare_values(used) if self.offers_values else []
        return self.spare_tensors(used) + [name for name in values if name not in self._unrecorded]


def names_under(path: str | None, saved: Any) -> list[str]:
    """The names of a saved part's leaves."""
    nodes = skeleton.walk(saved, path)
    return [skeleton.name_at(at) for at, node in nodes if skeleton.branches(node) is None]
