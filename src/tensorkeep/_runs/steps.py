"""The steps in a run's folder: what state each is in, and how one is begun and deleted.

A step is an ordinary sharded checkpoint, whose tree record holds its sequence number and metrics.
So nothing outside a step has to be kept true. Its *head* is the index, or the only file, which a
save publishes last and a deletion removes first. The marker is there from before either begins
until it has ended:

    head, and it opens       complete. With a marker, it may hold a killed save's temporary files
    marker, and no head      incomplete: ours to delete
    anything else            unreadable: never touched, since it may be a copy under way
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import NamedTuple

from .._core import crew
from .._core.concurrency import request_threads
from .._core.errors import Error, FormatError, UnsupportedError
from .._core.header import index, records, tree_record
from .._core.options import OpenOptions
from .._core.reader.folder import MARKER
from .._core.reader.opener import read_location
from .._core.reader.shards import listing_of
from .._core.storage.local import LocalPath
from .._core.storage.location import Location
from .._core.storage.source import one_version
from .._core.writer.shards import is_temporary

Metrics = dict[str, float]
_NAMING = index.Naming()
_HEADS = (_NAMING.index, _NAMING.single)
_VERSION = 1
_NOTE = b"tensorkeep is saving or deleting this step. The run's next save clears what is left.\n"


class Step(NamedTuple):
    number: int
    sequence: int  # counts the run's saves
    metrics: Metrics

    def field(self) -> dict[str, object]:
        """What the tree record holds of it."""
        metrics = tree_record.to_json(self.metrics)
        return {"version": _VERSION, "sequence": self.sequence, "metrics": metrics}


class Survey(NamedTuple):
    complete: list[Step]  # oldest save first
    unreadable: dict[int, str]  # each with why
    untidy: list[int]  # incomplete, or complete with a marker


def folder_of(run: Location, number: int) -> Location:
    return run.child(f"step-{number:08d}")


def numbers_in(run: Location) -> list[int]:
    found = [re.fullmatch(r"step-([0-9]{8}|[1-9][0-9]{8,17})", name) for name in _names(run)]
    return sorted([int(match[1]) for match in found if match])


def _names(folder: Location) -> list[str]:
    """A local folder that is not there is empty. A store raises if it cannot tell."""
    try:
        return folder.names()
    except FileNotFoundError:
        if isinstance(folder, LocalPath):
            return []
        raise


def survey(run: Location) -> Survey:
    """The steps as they were at one moment, though a writer may be at work."""
    found: dict[int, tuple[Step | str | None, bool]] = {}
    while True:
        numbers = numbers_in(run)
        # A writer completes one step before it deletes another. So look again at the others.
        doubtful = [n for n in numbers if not isinstance(found.get(n, (None,))[0], Step)]
        count = request_threads(run.needs)
        looks = dict(
            zip(doubtful, crew.gather(lambda n: _look(run, n), doubtful, count), strict=True)
        )
        before, found = found, {n: looks.get(n) or found[n] for n in numbers}
        if {n: type(outcome) for n, (outcome, _) in before.items()} == {
            n: type(outcome) for n, (outcome, _) in found.items()
        }:
            break
    return Survey(
        sorted([outcome for outcome, _ in found.values() if isinstance(outcome, Step)], key=order),
        {n: outcome for n, (outcome, _) in found.items() if isinstance(outcome, str)},
        [
            n
            for n, (outcome, is_untidy) in found.items()
            if is_untidy and not isinstance(outcome, str)
        ],
    )


def order(step: Step) -> tuple[int, int]:
    return step.sequence, step.number


def _look(run: Location, number: int) -> tuple[Step | str | None, bool]:
    """The step, or why it is unreadable, or None if there is none; and whether to tidy up."""
    folder = folder_of(run, number)
    try:
        names = _names(folder)
        if all(map(is_temporary, names)) or (MARKER in names and set(names).isdisjoint(_HEADS)):
            return None, True
        return _glance(folder, number, names) or read(folder, number), MARKER in names
    except NotADirectoryError:
        return None, False
    except (Error, OSError) as error:
        return str(error), False


def _glance(folder: Location, number: int, names: list[str]) -> Step | None:
    """From the index and the first shard. A load and a deletion still look at every shard."""
    if _NAMING.index not in names or _NAMING.single in names:
        return None
    with suppress(Error, OSError):  # `read` says what is wrong
        shards = listing_of(folder.child(_NAMING.index).open("copy"))
        if shards and shards.keys() <= set(names):
            return read(folder.child(min(shards)), number)
    return None


def read(folder: Location, number: int) -> Step:
    with one_version():
        nesting = read_location(folder, OpenOptions("copy", "safetensors")).nesting
    text = nesting and nesting.record
    field = text and records.decode(records.TREE, text, folder.label)[1].get(records.STEP)
    match field:
        case {"version": 1, "sequence": int(sequence), "metrics": metrics}:
            values = tree_record.decode(metrics, folder.label)
            if type(values) is dict and {int, float}.issuperset(map(type, values.values())):
                return Step(number, sequence, values)
        case {"version": int(version)} if version > _VERSION:
            raise UnsupportedError(
                f"{folder.label} holds version {version} of a step's metadata. It comes from a "
                "later release: upgrade tensorkeep."
            )
    raise FormatError(f"{folder.label} is a checkpoint that no CheckpointManager saved.")


def begin(folder: Location, durable: bool) -> None:
    """Get ready to save into a step's folder, which may hold that step already."""
    folder.make_folder()
    has_head = not set(folder.names()).isdisjoint(_HEADS)
    _mark(folder, durable)
    if durable:
        folder.parent().sync()
    probe = folder.child(f".tensorkeep-{os.urandom(8).hex()}-probe")
    if has_head and not folder.commits_at_once() and not probe.support().links:
        raise FileExistsError(
            f"{folder.label} holds this step already, and its file system has no hard links, so "
            "it could not be replaced safely. Save under another number, or delete it first."
        )


def _mark(folder: Location, durable: bool) -> None:
    with folder.child(MARKER).replacing(durable) as sink:
        sink.reserve(len(_NOTE))
        sink.write(0, [_NOTE])


def delete(folder: Location, durable: bool) -> None:
    if isinstance(folder, LocalPath) and os.path.islink(folder.path):
        folder.remove()  # and not what it leads to
        return
    if names := _names(folder):
        _mark(folder, durable)
        for head in set(names).intersection(_HEADS):
            folder.child(head).remove()
        if durable:
            folder.sync()
    tidy(folder)


def tidy(folder: Location) -> None:
    """End a save or a deletion, whether it finished or not. Files of the user's own stay."""
    names = set(_names(folder))
    if MARKER not in names and not all(map(is_temporary, names)):
        return
    live = names & {_NAMING.single}
    if not live and _NAMING.index in names:
        live = {_NAMING.index, *listing_of(folder.child(_NAMING.index).open("copy"))}
    ours = {
        name for name in names - {MARKER} if name.startswith(".tensorkeep-") or _NAMING.owns(name)
    }
    count = request_threads(folder.needs)
    crew.run(lambda name: folder.child(name).remove(), sorted(ours - live), count)
    # Without the marker, a folder that holds only the user's files would pass for a damaged step.
    if live or not names - ours - {MARKER}:
        folder.child(MARKER).remove()
    if not names - (ours - live) - {MARKER}:
        with suppress(FileNotFoundError):
            folder.remove_folder()
