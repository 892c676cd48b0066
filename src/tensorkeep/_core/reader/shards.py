"""Several files as one checkpoint, by their index."""

from __future__ import annotations

import errno
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from .. import crew
from ..concurrency import request_threads
from ..errors import FormatError
from ..header import index
from ..messages import advice, listed, quoted, repair_advice
from ..options import OpenOptions
from ..storage.location import Location
from ..storage.source import Source
from ..tensor.contents import Contents, Origin
from ..tensor.equality import are_equal
from ..tensor.table import Table
from .formats import open_file, read_source

T = TypeVar("T")

# Past this many files, plain reads open theirs each time: macOS allows 256 descriptors.
_MOST_KEPT_OPEN = 64
_NOT_A_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)


def listing_of(source: Source) -> index.Listing:
    index.check_size(source.size, source.label)
    return index.decode(source.read(0, source.size), source.label)


def open_each(
    folder: Location,
    names: Sequence[str],
    options: OpenOptions,
    read: Callable[[Source, OpenOptions], T],
    missing: Callable[[str], FormatError],
) -> list[T]:
    """Open files of one checkpoint, side by side where each waits on a network."""

    def open_one(name: str) -> T:
        try:
            source = open_file(folder.child(name), options, len(names) <= _MOST_KEPT_OPEN)
        except OSError as error:
            if error.errno not in _NOT_A_FILE:
                raise
            raise missing(name) from None
        return read(source, options)

    return crew.gather(open_one, names, request_threads(folder.needs))


def read(source: Source, folder: Location, options: OpenOptions) -> Contents:
    listing = listing_of(source)

    def missing(name: str) -> FormatError:
        return FormatError(
            f"The shard {quoted(name)} is missing, and {source.label} puts "
            f"{listed(listing[name], 3)} there. "
            + (_other_build(folder, name, list(listing)) or "Download it into the same folder.")
        )

    shards = open_each(folder, list(listing), options, read_source, missing)
    return _joined(shards, source, options.strict, listing)


def _other_build(folder: Location, absent: str, wanted: list[str]) -> str | None:
    present = []
    with suppress(OSError):
        present = sorted(set(folder.names()) - set(wanted))
    family = index.without_number(absent)
    others = [name for name in present if index.without_number(name) == family]
    counts = Counter(index.shard_count(name) or 1 for name in others)
    whole = [name for name in others if counts[n := index.shard_count(name) or 1] == n]
    if not whole:
        return None
    return (
        "The index is stale: it is left from another build, and the folder holds "
        f"{listed(whole, 4)} instead. Get the index that belongs to those, or "
        + advice("open them with tensorkeep.merge(*paths).", "pass them all to convert.")
    )


def _joined_again(*arguments: Any) -> Contents:
    *shards, source, strict = arguments
    return _joined(shards, source, strict, listing_of(source))


def _joined(
    shards: list[Contents], source: Source, strict: bool, listing: index.Listing
) -> Contents:
    """The index decides each name that it lists. What it lists nowhere belongs too."""
    parts = [shard.table for shard in shards]
    if any(
        names != part.names and sorted(names) != sorted(part)
        for names, part in zip(listing.values(), parts, strict=True)
    ):
        parts = without_stale(parts, listing, strict, source.label)
    table = Table.join(parts)
    table.is_untied = not any(part.aliases() for part in parts)  # no tie spans two files
    metadata: dict[str, str] = {}
    for shard in shards:
        metadata = shard.metadata | metadata
    nesting = next((s.nesting for s in shards if s.nesting and s.nesting.record), None)
    origin = Origin(_joined_again, (source, strict), shards)
    contents = Contents(table.aliases_last(), metadata, origin, nesting)
    contents.is_rooted = any(shard.is_rooted for shard in shards)
    contents.delta = next((shard.delta for shard in shards if shard.delta), None)
    return contents.reading(*shards)


def without_stale(
    parts: list[Table], listing: index.Listing, strict: bool, label: str
) -> list[Table]:
    """Each shard's tensors that count. Of equal copies that the index lacks, that is the first."""
    files = {name: file for file, names in listing.items() for name in names}
    kept = []
    unlisted: dict[str, tuple[str, Table]] = {}
    for table, (file, names) in zip(parts, listing.items(), strict=True):
        if strict and (lost := [name for name in names if name not in table.rows]):
            raise FormatError(
                f"{label} puts tensor {quoted(lost[0])} in {quoted(file)}, which does not hold it. "
                "If the index and the shards come from different checkpoints, download them again. "
                + repair_advice("to read the rest")
            )
        aliases = table.aliases()
        # An alias that the index does not list is as stale as its target.
        stale = {n for n in table if files.get(n, files.get(aliases.get(n, n), file)) != file}
        for name in sorted(table.keys() - stale - files.keys()):
            first, other = unlisted.setdefault(name, (file, table))
            if first == file:
                continue
            if not are_equal(other[name].tensor, table[name].tensor):
                raise FormatError(
                    f"The shards {quoted(first)} and {quoted(file)} hold different values for the "
                    f"tensor {quoted(name)}, and {label} does not say which counts. Add the name "
                    "to its weight_map, with the right shard."
                )
            stale.add(name)
        kept.append(table.without(stale))
    return kept
