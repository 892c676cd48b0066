"""What goes into which file, and in what order. Planning reads no data."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tensorkeep.checkpoint import Checkpoint, contents_of
from tensorkeep.errors import quoted
from tensorkeep.format import header, limits, records
from tensorkeep.format.compact import NBYTES
from tensorkeep.format.dtypes import Spec
from tensorkeep.format.records import Alias
from tensorkeep.write.aliasing import DEDUPS, find_aliases
from tensorkeep.write.intake import Batch, take_in

_UNITS = {"": 1, "K": 1000, "M": 1000**2, "G": 1000**3, "T": 1000**4}
_UNITS |= {"KI": 1 << 10, "MI": 1 << 20, "GI": 1 << 30, "TI": 1 << 40}


class FilePlan:
    """One file. `metadata` is written as it is given, and left out if it is None."""

    def __init__(
        self, batch: Batch, metadata: dict[str, str] | None, checksums: bool = False
    ) -> None:
        order = sorted(range(len(batch.names)), key=batch.names.__getitem__)
        if len({spec.type for spec in set(batch.specs)}) > 1:
            order.sort(key=[spec.type.rank for spec in batch.specs].__getitem__)
        self.batch = batch.take(order)
        self.metadata = metadata
        self.checksums = checksums and bool(order)
        # Digests have a fixed length, so this holds their place until they are known.
        self.header = self.header_with(["0" * 64] * len(order))
        self.data_size = sum(map(NBYTES, batch.specs))
        self.size = len(self.header) + self.data_size

    def header_with(self, digests: list[str]) -> bytes:
        metadata = self.metadata
        if self.checksums:
            body = dict(zip(self.batch.names, digests, strict=True))
            metadata = {
                **(metadata or {}),
                records.CHECKSUMS: records.encode(records.CHECKSUMS, body),
            }
        return header.encode(self.batch.names, self.batch.specs, metadata)


def plan(
    tensors: Any,
    metadata: Mapping[str, str] | None,
    dedup: str,
    checksums: bool,
    shard_size: int | None = None,
) -> tuple[list[FilePlan], dict[str, str]]:
    """The files, and the aliases among their tensors."""
    if dedup not in DEDUPS:
        raise ValueError(f"dedup must be 'tied', 'views' or 'none', not {quoted(dedup)}.")
    tree = None
    if isinstance(tensors, Checkpoint):
        contents = contents_of(tensors)
        metadata = contents.metadata if metadata is None else metadata
        tree = contents.nesting.record if contents.nesting else None
    common = {} if metadata is None else records.check_metadata(metadata)
    batch = take_in(tensors)
    aliases = find_aliases(batch, dedup)
    if aliases:
        batch = batch.take([row for row, name in enumerate(batch.names) if name not in aliases])
    shards = [batch] if shard_size is None else _fill(batch, shard_size)
    files: list[FilePlan] = []
    for shard, own in zip(shards, _distribute(aliases, shards), strict=True):
        fields = dict(common)
        if own:
            fields[records.ALIASES] = records.encode_aliases(own)
        if tree is not None and not files:
            fields[records.TREE] = tree
        files.append(FilePlan(shard, fields or None, checksums))
        _check_views(files[-1], own)
    return files, {name: alias.target for name, alias in aliases.items()}


def _fill(batch: Batch, shard_size: int) -> list[Batch]:
    """Greedily, in the mapping's order. A tensor above the size gets a shard to itself."""
    shards: list[list[int]] = [[]]
    filled = 0
    for row, spec in enumerate(batch.specs):
        if shards[-1] and filled + spec.nbytes > shard_size:
            shards.append([])
            filled = 0
        shards[-1].append(row)
        filled += spec.nbytes
    return [batch.take(rows) for rows in shards]


def _distribute(aliases: dict[str, Alias], shards: list[Batch]) -> list[dict[str, Alias]]:
    """Each alias is recorded in its target's shard."""
    result: list[dict[str, Alias]] = [{} for _ in shards]
    if aliases:
        homes = {
            name: own for shard, own in zip(shards, result, strict=True) for name in shard.names
        }
        for name, alias in aliases.items():
            homes[alias.target][name] = alias
    return result


def _check_views(file: FilePlan, aliases: dict[str, Alias]) -> None:
    """Never write what the reader's limit would refuse."""
    views = [(target, view.shape) for target, view in aliases.values() if view]
    specs = dict(zip(file.batch.names, file.batch.specs, strict=True)) if views else {}
    expanded = sum(Spec(specs[target].type, shape).nbytes for target, shape in views)
    if expanded > limits.most_expanded(file.size):
        raise ValueError(
            f"The views add up to {expanded:,} bytes, past the limit of "
            f"{limits.most_expanded(file.size):,} "
            "for a file of this size. Save fewer of them, or save with dedup='tied'."
        )


def shard_bytes(size: int | str | None) -> int | None:
    if size is None:
        return None
    if isinstance(size, bool) or not (isinstance(size, str) or hasattr(size, "__index__")):
        raise TypeError(
            f"max_shard_size must be an int or a string such as '5GB', not {quoted(size)}."
        )
    found = re.fullmatch(r"(\d+)(?:\.(\d+))? *([KMGT]I?|)B?", str(size).strip().upper())
    if found:
        fraction = found[2] or ""
        nbytes = int(found[1] + fraction) * _UNITS[found[3]] // int(10 ** len(fraction))
        if nbytes:
            return nbytes
    raise ValueError(
        "max_shard_size must be a positive size such as 1000000, '5GB' or '2GiB', not "
        f"{quoted(size)}."
    )
