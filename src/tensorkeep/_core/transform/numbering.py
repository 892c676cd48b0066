"""`renumber`: closes the gaps in lists of numbered modules."""

from __future__ import annotations

import re

from ..messages import advice, listed, quoted
from ..tensor.contents import Contents, Origin
from ..tensor.nesting import plain_names
from .names import renamed

ListPath = tuple[str, ...]  # the parts of a name before a module's number

_DIGITS = re.compile("[0-9]+")


def renumber(contents: Contents, pattern: re.Pattern[str] | None, strict: bool) -> Contents:
    lists: dict[ListPath, set[int]] = {}
    for name in contents.table:
        path = name.split(".")
        for i in _numbered(name, pattern):
            lists.setdefault(tuple(path[:i]), set()).add(int(path[i]))
    if pattern and strict and not lists:
        raise ValueError(
            f"The pattern {quoted(pattern.pattern)} captures no module's number, as "
            f"'layers\\.(\\d+)' would. The names are {listed(contents.table, 5)}."
        )
    thinned = set() if pattern else _thinned_lists(contents)
    ranks = {
        parent: {number: str(i) for i, number in enumerate(sorted(numbers))}
        for parent, numbers in lists.items()
        if parent in thinned or not thinned
    }

    def new_name(name: str) -> str:
        path = name.split(".")
        for i in reversed(_numbered(name, pattern)):  # while the parents have their old numbers
            level = ranks.get(tuple(path[:i]), {})
            if int(path[i]) in level:
                path[i] = level[int(path[i])]
            elif level and max(level) >= len(level):
                raise ValueError(
                    f"The plain value {quoted(name)} belongs to a module with no tensors, whose "
                    "number another module would take. Leave it out first, with "
                    + advice("select(exclude=).", "--exclude.")
                )
        return ".".join(path)

    def change(names: list[str]) -> list[str]:
        return list(map(new_name, names))

    change(plain_names(contents.trees))  # to raise now, and not at a save
    table = renamed(contents.table, change(list(contents.table)))
    return contents.derive(table, Origin(renumber, (pattern, strict), [contents]), change)


def _numbered(name: str, pattern: re.Pattern[str] | None) -> list[int]:
    """Which of a name's dotted parts are numbers, of those that the pattern's group captures."""
    parts = name.split(".")
    found = [i for i, part in enumerate(parts) if re.fullmatch("[0-9]{1,18}", part)]
    if pattern is None:
        return found
    captured = {(name.count(".", 0, match.start(1)), match[1]) for match in pattern.finditer(name)}
    return [i for i in found if (i, parts[i]) in captured]


def _thinned_lists(contents: Contents) -> set[ListPath]:
    """The lists from which a `select` has dropped a whole entry, by their present names.

    A rename may have come since. So the lists are found among the source names, and the nth number
    of a source name is taken for the nth number of the name that its tensor has now.
    """
    table = contents.table
    dropped = {entry for names in contents.dropped for name in names for entry in _entries(name)}
    if dropped:
        dropped -= {entry for name in table.source_names for entry in _entries(name)}
    starts = {start for start, _ in dropped}
    thinned: set[ListPath] = set()
    for name, source_name in zip(table, table.source_names, strict=True):
        before, now = _entries(source_name.partition("+")[0]), _entries(name)
        if not now or starts.isdisjoint(start for start, _ in before):
            continue
        if len(before) != len(now):
            raise ValueError(
                f"Entries were dropped from a list in {quoted(source_name)}, and which number of "
                f"{quoted(name)} counts that list is not known. Say which, with "
                + advice("renumber(pattern).", "--renumber-only PATTERN.")
            )
        for (old_start, _), (start, _) in zip(before, now, strict=True):
            path = start.split(".")
            if old_start in starts and not path[-1]:  # and not the 2 of "fc2"
                thinned.add(tuple(path[:-1]))
    return thinned


def _entries(name: str) -> list[tuple[str, str]]:
    """Each run of digits in a name, after the text before it."""
    return [(name[: found.start()], found[0]) for found in _DIGITS.finditer(name)]
