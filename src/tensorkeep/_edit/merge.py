"""`merge`."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from .._core.checkpoint import Checkpoint, options_of
from .._core.errors import public
from .._core.messages import advice, listed, quoted
from .._core.reader.opener import Openable, open_plainly
from .._core.tensor.contents import Contents, Origin
from .._core.tensor.nesting import plain_leaves, values_agree
from .._core.tensor.table import Entry, Table


@public
def merge(
    *checkpoints: Openable, on_conflict: Literal["error", "first", "last"] = "error"
) -> Checkpoint[Any]:
    """Put the tensors, metadata and plain values of several sources into one lazy Checkpoint.

    Parameters
    ----------
    *checkpoints : sources
        Anything that `open` takes.
    on_conflict : {"error", "first", "last"}
        What to do about a name that two sources have, or a metadata key or a plain value on which
        they differ. With "error", the first value of the key "format" still wins.

    Returns
    -------
    Checkpoint
        It gives the first source's kind of tensor.

    Raises
    ------
    ValueError
        On a conflict, with "error".

    Examples
    --------
    >>> list(tk.merge({"a": np.ones(1)}, tk.dumps({"b": np.ones(1)})))
    ['a', 'b']
    """
    if on_conflict not in ("error", "first", "last"):
        raise ValueError(
            f"on_conflict must be 'error', 'first' or 'last', not {quoted(on_conflict)}."
        )
    contents = _merged(*[open_plainly(source, "merge") for source in checkpoints], on_conflict)
    return Checkpoint(contents, options_of(checkpoints[0] if checkpoints else None))


def _merged(*arguments: Any) -> Contents:
    *sources, on_conflict = arguments
    parts = _with_settled_values(sources, on_conflict)
    tables: list[Table] = [part.table for part in parts]
    holders = _shared_names(tables)
    later: list[list[str]] = [[] for _ in parts]
    for name, numbers in holders.items():
        for number in numbers[1:]:
            later[number].append(name)
    metadata: dict[str, str] = {}
    for number, (part, names) in enumerate(zip(parts, later, strict=True), 1):
        if on_conflict == "error":
            _refuse_conflict(number, names, len(part.table), part.metadata, metadata)
        metadata |= {
            k: v for k, v in part.metadata.items() if on_conflict == "last" or k not in metadata
        }
    # A name keeps the place that it first had.
    changes: list[dict[str, list[tuple[str, Entry]]]] = [
        {n: [] for n in of_table} for of_table in later
    ]
    if on_conflict == "last":
        for name, numbers in holders.items():
            changes[numbers[0]][name] = [(name, tables[numbers[-1]][name])]
    table = Table.join(
        [table.replace(of_table) for table, of_table in zip(tables, changes, strict=True)]
    )
    origin = Origin(_merged, (on_conflict,), sources)
    if not parts:
        return Contents(table, metadata, origin)
    result: Contents = parts[0].derive(
        table, origin, None, parts[:: -1 if on_conflict == "last" else 1]
    )
    result.metadata = metadata
    return result


def _refuse_conflict(
    number: int, names: list[str], count: int, metadata: dict[str, str], earlier: dict[str, str]
) -> None:
    # We add "format" ourselves, for torch.
    keys = [k for k, value in metadata.items() if earlier.get(k, value) != value and k != "format"]
    kinds = {"tensors": names, "metadata keys": keys}
    if found := [f"the {kind} {listed(group)}" for kind, group in kinds.items() if group]:
        way_out = _way_out()
        if len(names) == count > 1:
            way_out = (
                "It has no other tensor. If the sources are ranks' parts of one model, join them "
                f"with tensorkeep.unpartition. If they are whole: {way_out}"
            )
        raise ValueError(
            f"Source {number} conflicts with an earlier one on {' and '.join(found)}. {way_out}"
        )


def _way_out() -> str:
    return "Rename or leave out one side, or pass " + advice(
        "on_conflict='first' or 'last'.", "--on-conflict first or last."
    )


def _with_settled_values(parts: list[Contents], on_conflict: str) -> list[Contents]:
    """The sources, less the side that loses where a plain value meets another, or a tensor."""
    values = [{leaf.name: leaf.value for leaf in plain_leaves(part.trees)} for part in parts]
    losers: list[set[str]] = [set() for _ in parts]
    for name in {name: None for of_source in values for name in of_source}:
        holders = [i for i, part in enumerate(parts) if name in values[i] or name in part.table]
        winner = holders.pop(-1 if on_conflict == "last" else 0)
        for i in holders:
            are_plain = name in values[i] and name in values[winner]
            if are_plain and values_agree(values[i][name], values[winner][name]):
                continue
            if on_conflict == "error":
                raise ValueError(
                    f"Source {i + 1} conflicts with an earlier one on the plain value "
                    f"{quoted(name)}. {_way_out()}"
                )
            losers[i].add(name)
    return [
        part.derive(part.table.without(lost), part.origin, partial(_without, lost))
        if lost
        else part
        for part, lost in zip(parts, losers, strict=True)
    ]


def _without(lost: set[str], names: list[str]) -> list[str | None]:
    return [None if name in lost else name for name in names]


def _shared_names(tables: list[Table]) -> dict[str, list[int]]:
    """The tables that hold each name that several do. The largest is never gone through."""
    largest = max(range(len(tables)), key=lambda number: len(tables[number]), default=0)
    holders: dict[str, list[int]] = {}
    for number, table in enumerate(tables):
        if number == largest:
            continue
        for name in table:
            holders.setdefault(name, [largest] if name in tables[largest] else []).append(number)
    return {name: sorted(numbers) for name, numbers in holders.items() if numbers[1:]}
