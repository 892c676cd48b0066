"""Several files as one checkpoint, by their index."""

from __future__ import annotations

import errno
from collections.abc import Callable

from tensorkeep.errors import FormatError, listed, quoted
from tensorkeep.format import index
from tensorkeep.read.options import Options
from tensorkeep.storage.location import Location
from tensorkeep.storage.source import Source
from tensorkeep.tensor.contents import Contents
from tensorkeep.tensor.table import Entry, Table

# Past this many shards, plain reads open the file each time: macOS allows 256 descriptors.
_MOST_HELD = 64
_NOT_A_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)


def weight_map(source: Source) -> dict[str, str]:
    index.check_size(source.size, source.label)
    return index.decode(source.read(0, source.size), source.label)


def read(
    source: Source,
    folder: Location,
    options: Options,
    read_shard: Callable[[Source, Options], Contents],
) -> Contents:
    files = weight_map(source)
    names = sorted(set(files.values()))
    shards = {}
    for name in names:
        try:
            shard = folder.child(name).open(options.mode, hold=len(names) <= _MOST_HELD)
        except OSError as error:
            if error.errno not in _NOT_A_FILE:
                raise
            lost = listed((tensor for tensor, file in files.items() if file == name), 3)
            raise FormatError(
                f"The shard {quoted(name)} is missing, and {source.label} puts {lost} there. "
                "Download it into the same folder."
            ) from None
        shards[name] = read_shard(shard, options)
    return combine(source, shards, files)


def combine(
    source: Source, shards: dict[str, Contents], files: dict[str, str] | None = None
) -> Contents:
    files = weight_map(source) if files is None else files
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    for file, shard in shards.items():
        metadata = shard.metadata | metadata
        aliases = shard.table.aliases()
        for name in shard.table:
            # The index decides. It lists no aliases, so one counts where its target does.
            if files.get(name, files.get(aliases[name]) if name in aliases else None) != file:
                continue
            if name in entries:
                raise FormatError(
                    f"Two shards of {source.label} record the alias {quoted(name)}: they come from "
                    "different checkpoints. Add the name to the index, with the shard that counts."
                )
            entries[name] = shard.table[name]
    for name, file in files.items():
        if name not in entries:
            raise FormatError(
                f"{source.label} puts tensor {quoted(name)} in {quoted(file)}, which does not hold "
                "it. The index and the shards come from different checkpoints: download them again."
            )
    nestings = [
        shard.nesting for shard in shards.values() if shard.nesting and shard.nesting.record
    ]
    origin = combine, (source, shards)
    return Contents(
        Table(entries).aliases_last(), metadata, origin, nestings[0] if nestings else None
    )
