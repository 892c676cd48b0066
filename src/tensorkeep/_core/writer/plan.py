"""What goes into which file, and in what order. Planning reads no data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..checkpoint import contents_of, is_checkpoint
from ..header import codec, limits, records
from ..header.compact import NBYTES
from ..header.dtypes import Spec
from ..header.records import Alias
from ..messages import advice
from ..storage.location import Location
from ..tensor.base import graph_of
from ..tensor.table import Table
from ..tensor.user_code import SharedResults
from .intake import take_in
from .options import SaveOptions

# accelerate and transformers 4 refuse a file that has metadata, as our records are, without this.
TORCH_METADATA = {"format": "pt"}


class FilePlan:
    """One file. `metadata` is written as it is given, and left out if it is None."""

    results: SharedResults | None = None  # the function results that it shares with other files
    aliases: Mapping[str, Alias] = {}  # those that its metadata records
    twin: Location | None = None  # a file with the very same bytes, to be linked if that works

    def __init__(
        self, table: Table, metadata: dict[str, str] | None, checksums: bool = False, align: int = 8
    ) -> None:
        names, specs = table.names, table.specs
        order = codec.file_order(names, specs, align)
        self.table = table if order == list(range(len(order))) else table.take(order)
        self.align = align
        self.metadata = metadata
        self.checksums = checksums and bool(order or records.TREE in (metadata or ()))
        # Digests have a fixed length, so this holds their place until they are known.
        self.header = self.header_with(["0" * 64] * len(order))
        self.data_size = sum(map(NBYTES, specs))
        self.size = len(self.header) + self.data_size

    def header_with(self, digests: list[str]) -> bytes:
        metadata = self.metadata
        names, specs = self.table.names, self.table.specs
        if self.checksums:
            metadata = records.with_checksums(
                metadata or {}, dict(zip(names, digests, strict=True))
            )
        return codec.encode(names, specs, metadata, self.align)


class WithTree(dict[str, Any]):
    """A tree's tensors by name, and the record of the rest."""

    record: str | None = None
    types: Mapping[str, str] = {}  # as in its notes
    buffers: Sequence[str] = ()  # the names whose values may differ between ranks


class Shard(NamedTuple):
    """What one file is to store, before the aliases are added to its metadata."""

    table: Table
    metadata: dict[str, str]
    checksums: bool


class SavePlan(NamedTuple):
    files: list[FilePlan]
    aliases: dict[str, str]  # name -> the stored tensor whose bytes it shares


def plan(tensors: Any, options: SaveOptions) -> SavePlan:
    """Decide which tensors are stored, and where. Every bad value raises here."""
    metadata, checksums = options.metadata, bool(options.checksums)
    tree = tensors.record if type(tensors) is WithTree else None
    if is_checkpoint(tensors):
        contents = contents_of(tensors)
        metadata = contents.metadata if metadata is None else metadata
        if options.checksums is None:
            checksums = contents.has_checksums
        if nesting := contents.nesting:
            tree = nesting.record
            nesting.warn_of_left_out()
    common = records.check_metadata(metadata) if metadata else {}
    table = take_in(tensors)
    aliases: dict[str, Alias] = {}
    if options.dedup == "views" or not table.surely_untied():
        from .aliasing import find_aliases

        aliases = find_aliases(table, options.dedup)
    if not common and (aliases or checksums or tree) and holds_torch(table):
        common = dict(TORCH_METADATA)
    table = table.without(aliases)
    head = {**common, records.TREE: tree} if tree else common
    if options.max_shard_size is None and not aliases:
        return SavePlan([FilePlan(table, head or None, checksums, options.align)], {})
    first, *rest = cut_shards(table, options.max_shard_size) if options.max_shard_size else [table]
    shards = [Shard(first, head, checksums)]
    shards += [Shard(part, common, checksums) for part in rest]
    return lay_out(shards, aliases, options.align)


def lay_out(shards: Sequence[Shard], aliases: dict[str, Alias], align: int) -> SavePlan:
    """The files for these shards. Each alias is recorded in its target's file."""
    recorded: list[dict[str, Alias]] = [{} for _ in shards]
    if aliases:
        homes = {
            n: of_file for shard, of_file in zip(shards, recorded, strict=True) for n in shard.table
        }
        for name, alias in aliases.items():
            homes[alias.target][name] = alias
    files = []
    for (table, metadata, checksums), of_file in zip(shards, recorded, strict=True):
        fields = (
            {**metadata, records.ALIASES: records.encode_aliases(of_file)} if of_file else metadata
        )
        files.append(FilePlan(table, fields or None, checksums, align))
        if of_file:
            files[-1].aliases = of_file
            _check_views(files[-1], of_file)
    if len(files) > 1:
        results = SharedResults([tensor for file in files for tensor in file.table.objects()])
        for file in files:
            file.results = results
    return SavePlan(files, {name: alias.target for name, alias in aliases.items()})


def holds_torch(table: Table) -> bool:
    return any(tensor.is_from_torch for tensor in graph_of(*table.objects()))


def cut_shards(table: Table, shard_size: int, used: int = 0) -> list[Table]:
    """Fill shards greedily, in order. A tensor above the size gets a shard to itself.

    The first shard holds `used` bytes already.
    """
    shards: list[list[int]] = [[]]
    for row, spec in enumerate(table.specs):
        if (shards[-1] or used) and used + spec.nbytes > shard_size:
            shards.append([])
            used = 0
        shards[-1].append(row)
        used += spec.nbytes
    return [table.take(rows) for rows in shards]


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
