"""Checks that the ranks of one save agree, since only one rank's copy of anything is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..concurrency import USER_CODE, Ranks
from ..messages import listed
from ..storage.locating import resolved
from ..storage.location import Location
from ..tensor.checksum import sha256
from .emitting import digests
from .options import SaveOptions
from .plan import FilePlan

# What must be the same on every rank: of each tensor, and of all the rest.
Summary = tuple[dict[str, Any], str]


def check_destinations(group: Ranks, target: Location, options: SaveOptions) -> None:
    naming = options.max_shard_size is None, options.stem or "model", options.variant
    labels, namings = zip(*group.share(lambda: (target.label, naming)), strict=True)
    # Only if it must: on NFS, a host that looks for a new folder remembers that it was absent.
    places = group.share(lambda: resolved(target)) if len(set(labels)) > 1 else labels
    for rank in range(group.size):
        if places[rank] != places[0] and labels[rank] != labels[0]:
            what = f"{labels[0]} and {labels[rank]}"
        elif namings[rank] != namings[0]:
            what = "stem, variant or shards"
        else:
            continue
        raise ValueError(
            f"Ranks 0 and {rank} differ in their destinations ({what}), and a group saves one "
            "checkpoint. Pass the same on every rank, or leave out group= to save one each."
        )


def function_rows(file: FilePlan) -> list[int]:
    """The rows that a caller's function makes."""
    return [row for row, need in enumerate(file.table.needs_by_row()) if need & USER_CODE]


def summary(files: list[FilePlan], numbers: Mapping[Any, int]) -> Summary:
    """`numbers` has the tensor that stands for each DTensor. No caller's function is run."""
    tensors: dict[str, Any] = {}
    rest = sha256()
    for file in files:
        rest.update(file.header)
        names, specs = file.table.names, file.table.specs
        found = [numbers.get(file.table.tensor_at(row)) for row in range(len(names))]
        plain = {row for row, number in enumerate(found) if number is None}
        hashed = digests(file.table.take(sorted(plain.difference(function_rows(file)))))
        for name, spec, number in zip(names, specs, found, strict=True):
            tensors[name] = str(spec), hashed.get(name, number)
    return tensors, rest.hexdigest()


def check_tensors(summaries: list[Summary]) -> None:
    first, first_rest = summaries[0]
    for rank, (tensors, rest) in enumerate(summaries):
        if names := first.keys() ^ tensors.keys():
            raise ValueError(
                f"Ranks 0 and {rank} differ in the names {listed(sorted(names))}, or in their "
                "ties. Tie the same names on every rank. For names of its own, each passes a dict."
            )
        odd = [name for name in first if first[name] != tensors[name]]
        if odd or rest != first_rest:
            what = listed(odd) if odd else "plain values, metadata or options"
            raise ValueError(
                f"Ranks 0 and {rank} differ in {what}, and only one rank's would be saved. Make "
                "what is each rank's own a DTensor, or wrap it in tk.PerRank in a tree. For "
                "buffers, give save_tree or a manager the module itself."
            )
