"""What goes into which file, and in what order. Planning reads no data."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, get_args

from tensorkeep.checkpoint import contents_of, is_checkpoint
from tensorkeep.errors import advice, quoted
from tensorkeep.format import header, limits, records
from tensorkeep.format.compact import NBYTES
from tensorkeep.format.dtypes import Spec
from tensorkeep.format.records import Alias
from tensorkeep.tensor.base import Tensor, walk
from tensorkeep.tensor.table import Table
from tensorkeep.write.aliasing import Dedup, find_aliases
from tensorkeep.write.intake import take_in

# accelerate and transformers 4 refuse a file that has metadata, as our records are, without this.
TORCH_METADATA = {"format": "pt"}
_DEDUPS = get_args(Dedup)
_UNITS = {"": 1, "K": 1000, "M": 1000**2, "G": 1000**3, "T": 1000**4}
_UNITS |= {"KI": 1 << 10, "MI": 1 << 20, "GI": 1 << 30, "TI": 1 << 40}


class FilePlan:
    """One file. `metadata` is written as it is given, and left out if it is None."""

    def __init__(
        self, table: Table, metadata: dict[str, str] | None, checksums: bool = False
    ) -> None:
        names, specs = table.columns[:2]
        rows = list(range(len(names)))
        order = sorted(rows, key=names.__getitem__)
        if len({spec.element for spec in set(specs)}) > 1:
            order.sort(key=[spec.element.rank for spec in specs].__getitem__)
        self.table = table if order == rows else table.take(order)
        self.metadata = metadata
        self.checksums = checksums and bool(order)
        # Digests have a fixed length, so this holds their place until they are known.
        self.header = self.header_with(["0" * 64] * len(order))
        self.data_size = sum(map(NBYTES, specs))
        self.size = len(self.header) + self.data_size

    def header_with(self, digests: list[str]) -> bytes:
        metadata = self.metadata
        names, specs = self.table.columns[:2]
        if self.checksums:
            record = records.encode(records.CHECKSUMS, dict(zip(names, digests, strict=True)))
            metadata = {**(metadata or {}), records.CHECKSUMS: record}
        return header.encode(names, specs, metadata)


class WithTree(dict[str, Any]):
    """A tree's tensors by name, and the record of the rest."""

    record: str | None = None


def plan(
    tensors: Any,
    metadata: Mapping[str, str] | None,
    dedup: Dedup,
    checksums: bool,
    shard_size: int | None = None,
) -> tuple[list[FilePlan], dict[str, str]]:
    """The files, and the aliases among their tensors."""
    if dedup not in _DEDUPS:
        raise ValueError(f"dedup must be 'tied', 'views' or 'none', not {quoted(dedup)}.")
    tree = tensors.record if type(tensors) is WithTree else None
    if is_checkpoint(tensors):
        contents = contents_of(tensors)
        metadata = contents.metadata if metadata is None else metadata
        tree = contents.nesting.record if contents.nesting else None
    common = {} if metadata is None else records.check_metadata(metadata)
    table = take_in(tensors)
    aliases = find_aliases(table, dedup)
    if not common and (aliases or checksums or tree) and holds_torch(table):
        common = dict(TORCH_METADATA)
    table = table.without(aliases)
    shards = [table] if shard_size is None else _fill(table, shard_size)
    files: list[FilePlan] = []
    for shard, own in zip(shards, _distribute(aliases, shards), strict=True):
        fields = common if files or tree is None else {**common, records.TREE: tree}
        files.append(plan_file(shard, fields, own, checksums))
    return files, {name: alias.target for name, alias in aliases.items()}


def plan_file(
    table: Table, metadata: dict[str, str], aliases: dict[str, Alias], checksums: bool
) -> FilePlan:
    if not aliases:
        return FilePlan(table, metadata or None, checksums)
    file = FilePlan(
        table, {**metadata, records.ALIASES: records.encode_aliases(aliases)}, checksums
    )
    _check_views(file, aliases)
    return file


def holds_torch(table: Table) -> bool:
    tensors = [item for item in table.columns.items if isinstance(item, Tensor)]
    return any(tensor.is_from_torch for tensor in walk(*tensors))


def _fill(table: Table, shard_size: int) -> list[Table]:
    """Greedily, in the mapping's order. A tensor above the size gets a shard to itself."""
    shards: list[list[int]] = [[]]
    filled = 0
    for row, spec in enumerate(table.columns.specs):
        if shards[-1] and filled + spec.nbytes > shard_size:
            shards.append([])
            filled = 0
        shards[-1].append(row)
        filled += spec.nbytes
    return [table.take(rows) for rows in shards]


def _distribute(aliases: dict[str, Alias], shards: list[Table]) -> list[dict[str, Alias]]:
    """Each alias is recorded in its target's shard."""
    result: list[dict[str, Alias]] = [{} for _ in shards]
    if aliases:
        homes = {name: own for shard, own in zip(shards, result, strict=True) for name in shard}
        for name, alias in aliases.items():
            homes[alias.target][name] = alias
    return result


def _check_views(file: FilePlan, aliases: dict[str, Alias]) -> None:
    """Never write what the reader's limit would refuse."""
    expanded = sum(
        Spec(file.table[target].tensor.spec.element, view.shape).nbytes
        for target, view in aliases.values()
        if view
    )
    if expanded > (most := limits.most_expanded(file.size)):
        raise ValueError(
            f"The views add up to {expanded:,} bytes, past the limit of {most:,} for a file of "
            "this size. Save fewer of them, or pass " + advice("dedup='tied'.", "--dedup tied.")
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
        f"{advice('max_shard_size', '--max-shard-size')} must be a positive size such as 1000000, "
        f"'5GB' or '2GiB', not {quoted(size)}."
    )
