"""Finds out whether a caller's tensors were changed while they were being saved."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from tensorkeep import threads
from tensorkeep.errors import Error
from tensorkeep.tensor.base import Tensor, graph_of
from tensorkeep.tensor.table import Table


class Watch:
    """Made before the first read. Only torch counts changes, so other arrays always pass."""

    def __init__(self, tables: Iterable[Table]) -> None:
        self._versions: list[tuple[Tensor, int | None]] = []
        if "torch" in sys.modules:
            roots = [
                t for table in tables for t in table.objects() if t.needs & threads.CALLERS_MEMORY
            ]
            self._versions = [(node, node.version()) for node in graph_of(*roots)]

    def check(self) -> None:
        if self._versions and any(node.version() != old for node, old in self._versions):
            raise Error(
                "Some tensors were changed while they were being saved, so the file would mix old "
                "and new values. To save while training goes on, use a BackgroundSaver or a "
                "CheckpointManager from the training thread."
            )
