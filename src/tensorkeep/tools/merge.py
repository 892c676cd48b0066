"""`merge`."""

from __future__ import annotations

from typing import Any

from tensorkeep.checkpoint import Checkpoint
from tensorkeep.errors import listed, quoted
from tensorkeep.read.opener import open_contents
from tensorkeep.tensor.contents import Contents
from tensorkeep.tensor.table import Entry, Table


def merge(*checkpoints: Any, on_conflict: str = "error") -> Checkpoint:
    """One Checkpoint with the tensors and metadata of all. Reads no data.

    A conflict is a name in two sources, or a metadata key with two values. `on_conflict` is
    "error", "first" or "last".
    """
    if on_conflict not in ("error", "first", "last"):
        raise ValueError(
            f"on_conflict must be 'error', 'first' or 'last', not {quoted(on_conflict)}."
        )
    return Checkpoint(_merged([open_contents(source) for source in checkpoints], on_conflict))


def _merged(parts: list[Contents], on_conflict: str) -> Contents:
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        names = [name for name in part.table if name in entries]
        keys = [key for key, value in part.metadata.items() if metadata.get(key, value) != value]
        if on_conflict == "error" and (names or keys):
            found = [
                f"the {kind} {listed(group)}"
                for kind, group in (("tensors", names), ("metadata keys", keys))
                if group
            ]
            raise ValueError(
                f"Source {number} conflicts with an earlier one on {' and '.join(found)}. "
                "Rename or leave out one side, or pass on_conflict='first' or 'last'."
            )
        last = on_conflict == "last"
        entries |= {
            name: entry for name, entry in part.table.items() if last or name not in entries
        }
        metadata |= {
            key: value for key, value in part.metadata.items() if last or key not in metadata
        }
    return Contents(Table(entries), metadata, (_merged, (parts, on_conflict)))
