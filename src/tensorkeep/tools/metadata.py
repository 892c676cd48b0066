"""`set_metadata`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from tensorkeep.format import records, sniff
from tensorkeep.read import folder, safetensors, shards
from tensorkeep.read.opener import open
from tensorkeep.storage.locate import locate
from tensorkeep.storage.location import Location
from tensorkeep.write.emit import Progress, advancing
from tensorkeep.write.intake import take_in
from tensorkeep.write.plan import FilePlan
from tensorkeep.write.save import write_file


def set_metadata(
    path: str | os.PathLike[str],
    metadata: Mapping[str, str],
    *,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Replace the metadata of a file, or of each shard. Tensors and records stay as they are."""
    fields = records.check_metadata(metadata)
    location = locate(path, storage_options)
    # Everything is checked before the first file changes.
    open(path, format="safetensors", storage_options=storage_options).close()
    plans = []
    for file in _files(location):
        table = safetensors.read_table(file.open("copy", hold=False))
        kept = {
            key: text
            for key, text in (table.header.metadata or {}).items()
            if key.startswith(records.PREFIX)
        }
        batch = take_in({name: table.stored(name) for name in table})
        plans.append((FilePlan(batch, fields | kept or None), file))
    advance = advancing(progress, sum(plan.size for plan, _ in plans))
    for plan, file in plans:
        write_file(plan, file, advance=advance)


def _files(location: Location) -> list[Location]:
    try:
        source = location.open("view")
    except IsADirectoryError:
        return _files(folder.pick(location, "safetensors"))
    if sniff.container(safetensors.prefix_of(source)) != "index":
        return [location]
    return [
        location.parent().child(name) for name in sorted(set(shards.weight_map(source).values()))
    ]
