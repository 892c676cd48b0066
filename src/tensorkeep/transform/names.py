"""Transforms that change which names there are."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np

from tensorkeep.errors import advice, listed, quoted
from tensorkeep.tensor.table import Table, collision, entry_of
from tensorkeep.transform.choice import Choice, Pattern, chosen, compiled

Rule = tuple[Pattern, str | Callable[[re.Match[str]], str]] | Callable[[str], str]
# A rule as data: a pattern and its template, or the changes that a callable made.
Renaming = tuple[re.Pattern[str], str] | dict[str, str]


def renamed(table: Table, names: list[str]) -> Table:
    """The table under new names, none of which may repeat."""
    if len(set(names)) < len(names):
        firsts: dict[str, str] = {}
        for name, source_name in zip(names, table.columns.source_names, strict=True):
            if name in firsts:
                raise collision(name, firsts[name], source_name)
            firsts[name] = source_name
    return table.take(None, names)


def select(
    table: Table,
    include: Sequence[re.Pattern[str]],
    exclude: Sequence[re.Pattern[str]],
    where: Choice,
) -> Table:
    names = table.columns.names
    keep = np.full(len(names), not include)
    for patterns, verdict in ((include, True), (exclude, False)):
        for pattern in patterns:
            keep[np.fromiter(map(bool, map(pattern.search, names)), bool, len(names))] = verdict
    if where is not None:
        keep &= np.fromiter(map(set(chosen(table, where)).__contains__, names), bool, len(names))
    return table.take(None if keep.all() else np.flatnonzero(keep).tolist())


def resolve_rules(
    names: list[str], rules: Iterable[Rule], strict: bool
) -> tuple[list[Renaming], list[str]]:
    """Check each rule against the names that it will meet, and run the callables.

    Gives the rules as data, and the names after the last.
    """
    renamings = []
    for rule in rules:
        renaming = _changes(rule, names) if callable(rule) else _substitution(rule, names, strict)
        names = _after(names, renaming)
        renamings.append(renaming)
    return renamings, names


def _changes(function: Callable[[str], str], names: list[str]) -> dict[str, str]:
    changes = {name: new for name in names if (new := function(name)) != name}
    for name, new in changes.items():
        if not isinstance(new, str):
            raise TypeError(
                f"A renaming function gave {quoted(new)} for {quoted(name)}, not a string."
            )
    return changes


def _substitution(rule: Any, names: list[str], strict: bool) -> Renaming:
    if not isinstance(rule, (tuple, list)) or len(rule) != 2:
        raise TypeError(
            f"A rule is a (pattern, replacement) pair or a function, not {quoted(rule)}. "
            "Write rename(('old', 'new'))."
        )
    pattern, template = compiled(rule[0]), rule[1]
    if isinstance(template, str) and re.search(r"\$(\d|\{\w+\})", template):
        raise ValueError(
            f"The replacement {quoted(template)} would put its $ into the name as it is. "
            "Write \\1 or \\g<name> for a group."
        )
    if strict and not any(map(pattern.search, names)):
        raise ValueError(
            f"The pattern {quoted(pattern.pattern)} matches no name. "
            + advice("Correct it, or pass rename(strict=False).", "Correct that --rename.")
            + f" The names at this point are {listed(names, 8)}."
        )
    if callable(template):
        return _changes(lambda name: pattern.sub(template, name), names)
    return pattern, template


def _after(names: list[str], renaming: Renaming) -> list[str]:
    if isinstance(renaming, dict):
        return [renaming.get(name, name) for name in names]
    pattern, template = renaming
    try:
        return list(map(pattern.sub, repeat(template), names))
    except (re.error, IndexError) as error:
        raise ValueError(f"The replacement {quoted(template)} is not valid: {error}.") from None


def rename(table: Table, renamings: Iterable[Renaming]) -> Table:
    return renamed(table, reduce(_after, renamings, table.columns.names))


def renumber(table: Table) -> Table:
    paths = [name.split(".") for name in table]
    numbers = [
        [i for i, part in enumerate(path) if re.fullmatch("[0-9]{1,18}", part)] for path in paths
    ]
    siblings: dict[tuple[str, ...], set[int]] = {}
    for path, places in zip(paths, numbers, strict=True):
        for i in places:
            siblings.setdefault(tuple(path[:i]), set()).add(int(path[i]))
    ranks = {
        parent: {n: str(i) for i, n in enumerate(sorted(found))}
        for parent, found in siblings.items()
    }
    for path, places in zip(paths, numbers, strict=True):
        for i in reversed(places):  # from the right, while the parents still have their old numbers
            path[i] = ranks[tuple(path[:i])][int(path[i])]
    return renamed(table, list(map(".".join, paths)))


def tie(table: Table, name: str, target: str) -> Table:
    return table.replace({}, [(name, entry_of(table, target))])
