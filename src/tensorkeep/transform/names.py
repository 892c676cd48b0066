"""Transforms that change which names there are."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tensorkeep.errors import listed, quoted
from tensorkeep.tensor.table import Entries, Entry, entry_of
from tensorkeep.transform.choice import Choice, Pattern, chosen, compiled

Rule = tuple[Pattern, str | Callable[[re.Match[str]], str]] | Callable[[str], str]
# A rule as data: a pattern and its template, or the changes that a callable made.
Renaming = tuple[re.Pattern[str], str] | dict[str, str]


def collect(pairs: Iterable[tuple[str, Entry]]) -> dict[str, Entry]:
    """A table from `pairs`, none of which may share a name."""
    entries: dict[str, Entry] = {}
    for name, entry in pairs:
        if not isinstance(name, str):
            raise TypeError(
                f"The new name of {quoted(entry.source_name)} is {quoted(name)}, not a string."
            )
        if name in entries:
            raise ValueError(
                f"The tensors from {quoted(entries[name].source_name)} and "
                f"{quoted(entry.source_name)} "
                f"would collide: both would be named {quoted(name)}. Give one another name, or "
                "leave it out."
            )
        entries[name] = entry
    return entries


def select(
    entries: Entries, include: Sequence[Choice], exclude: Sequence[Choice], where: Choice
) -> dict[str, Entry]:
    return {
        name: entries[name]
        for name in entries
        if (not include or any(chosen(pattern, name) for pattern in include))
        and not any(chosen(pattern, name) for pattern in exclude)
        and chosen(where, name)
    }


def resolve_rules(names: list[str], rules: Iterable[Rule], strict: bool) -> list[Renaming]:
    """Check each rule against the names that it will meet, and run the callables."""
    renamings = []
    for rule in rules:
        renaming = _changes(rule, names) if callable(rule) else _substitution(rule, names, strict)
        names = _renamed(names, renaming)
        renamings.append(renaming)
    return renamings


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
            f"The pattern {quoted(pattern.pattern)} matches no name. Correct it, or pass "
            f"rename(strict=False). The names at this point are {listed(names, 8)}."
        )
    if callable(template):
        return _changes(lambda name: pattern.sub(template, name), names)
    return pattern, template


def _renamed(names: list[str], renaming: Renaming) -> list[str]:
    if isinstance(renaming, dict):
        return [renaming.get(name, name) for name in names]
    pattern, template = renaming
    try:
        return [pattern.sub(template, name) for name in names]
    except (re.error, IndexError) as error:
        raise ValueError(f"The replacement {quoted(template)} is not valid: {error}.") from None


def rename(entries: Entries, renamings: Iterable[Renaming]) -> dict[str, Entry]:
    names = list(entries)
    for renaming in renamings:
        names = _renamed(names, renaming)
    return collect(zip(names, entries.values(), strict=True))


def renumber(entries: Entries) -> dict[str, Entry]:
    paths = [name.split(".") for name in entries]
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
    return collect(zip(map(".".join, paths), entries.values(), strict=True))


def tie(entries: Entries, name: str, target: str) -> dict[str, Entry]:
    return collect([*entries.items(), (name, entry_of(entries, target))])
