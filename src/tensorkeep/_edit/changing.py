"""Opens a saved checkpoint's files in order to change them. For `update` and `set_metadata`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .._core import crew
from .._core.concurrency import request_threads
from .._core.errors import Error, UnsupportedError, redirecting
from .._core.header import codec, records
from .._core.header.index import Listing
from .._core.options import OpenOptions
from .._core.reader import safetensors, shards
from .._core.reader.folder import RANK_FILE
from .._core.reader.formats import read_probed
from .._core.reader.opener import read_location
from .._core.reader.sniff import Probe
from .._core.storage.location import Location
from .._core.storage.source import Source
from .._core.tensor.table import Table


class SavedFile(NamedTuple):
    name: str  # as the index has it; empty for a checkpoint of one file
    location: Location
    source: Source
    table: Table  # all that it holds, with its aliases and any stale tensors
    header: codec.HeaderColumns

    @property
    def metadata(self) -> dict[str, str]:
        return self.header.metadata or {}

    @property
    def user_metadata(self) -> dict[str, str]:
        return {k: v for k, v in self.metadata.items() if not k.startswith(records.PREFIX)}


class Saved(NamedTuple):
    head: Location  # the one file, or the index
    source: Source  # of `head`
    listing: Listing | None
    files: list[SavedFile]
    folder: Location  # which is locked


@contextmanager
def changing(location: Location, stem: str | None, variant: str | None) -> Iterator[Saved]:
    """A sound checkpoint's files. Within the block, this holds the lock of their folder."""
    options = OpenOptions("copy", "safetensors", stem=stem, variant=variant)
    way_out = "To change it, first save what tensorkeep.open gives with that option."
    with redirecting("repair=", way_out):
        first = read_location(location, options).file
    assert first
    if RANK_FILE.fullmatch(first.name) and first.path != location.path:
        raise UnsupportedError(
            f"{location.label} is a distributed checkpoint, which cannot be changed where it is. "
            "Save it as an ordinary one first."
        )
    with (folder := first.parent()).locked():
        head = read_location(location, options).file  # another writer may have had its turn
        assert head
        probe = Probe(head.open("copy", keep_open=False))
        if probe.container != "index":
            yield Saved(head, probe.source, None, [_saved_file("", head, probe)], folder)
            return

        def open_shard(name: str) -> SavedFile:
            shard = head.parent().child(name)
            return _saved_file(name, shard, Probe(shard.open("copy", keep_open=False)))

        listing = shards.listing_of(probe.source)
        files = crew.gather(open_shard, list(listing), request_threads(head.needs))
        yield Saved(head, probe.source, listing, files, folder)


def _saved_file(name: str, location: Location, probe: Probe) -> SavedFile:
    table = read_probed(probe, OpenOptions("copy", "safetensors")).table
    return SavedFile(name, location, probe.source, table, safetensors.read_stored(probe)[1])


def check_current(sources: Iterable[Source]) -> None:
    """A save of one file takes no lock, and stores have none. One that came meanwhile must stay."""
    for source in sources:
        if not source.is_current():
            raise replaced(source)


def replaced(source: Source) -> Error:
    return Error(
        f"{source.label} was replaced while it was being changed, and has been left as that save "
        "wrote it. To change the new one, try again."
    )
