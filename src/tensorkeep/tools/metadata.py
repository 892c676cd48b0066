"""`set_metadata`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.format import records
from tensorkeep.format.index import Listing
from tensorkeep.read import safetensors, shards
from tensorkeep.read.folder import RANK_FILE
from tensorkeep.read.formats import Options, Probe
from tensorkeep.read.opener import PathOrURL, read_location
from tensorkeep.storage.local import locate
from tensorkeep.storage.location import Location
from tensorkeep.tensor.transfer import Meter, Progress
from tensorkeep.write.plan import FilePlan
from tensorkeep.write.save import write_file


def set_metadata(
    path: PathOrURL,
    metadata: Mapping[str, str],
    *,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
    stem: str | None = None,
    variant: str | None = None,
) -> None:
    """Replace the metadata of a file, or of each shard. Tensors and records stay as they are."""
    fields = records.check_metadata(metadata)
    with changing(locate(path, storage_options), stem, variant) as (head, listing):
        # Everything is checked before the first file changes.
        plans = []
        for file in [head] if listing is None else map(head.parent().child, listing):
            table, header = safetensors.read_stored(Probe(file.open("copy", keep_open=False)))
            kept = {
                k: v for k, v in (header.metadata or {}).items() if k.startswith(records.PREFIX)
            }
            file.check_can_replace()
            plans.append((FilePlan(table, fields | kept or None), file))
        meter = Meter(progress, sum(plan.size for plan, _ in plans))
        for plan, file in plans:
            write_file(plan, file, meter=meter)


@contextmanager
def changing(
    location: Location, stem: str | None, variant: str | None
) -> Iterator[tuple[Location, Listing | None]]:
    """A sound checkpoint's file or index, and its weight map, while it holds the folder's lock."""
    options = Options("copy", "safetensors", stem=stem, variant=variant)
    first = read_location(location, options).file
    assert first
    if RANK_FILE.fullmatch(first.name) and first.path != location.path:
        raise UnsupportedError(
            f"{location.label} is a distributed checkpoint, which cannot be changed where it is. "
            "Save it as an ordinary one first."
        )
    with first.parent().locked():
        head = read_location(location, options).file  # another writer may have had its turn
        assert head
        probe = Probe(head.open("copy", keep_open=False))
        yield head, shards.listing_of(probe.source) if probe.container == "index" else None
