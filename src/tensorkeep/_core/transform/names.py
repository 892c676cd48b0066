"""Transforms that change which names there are."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import compress, repeat
from typing import Any

import numpy as np

from ..header.dtypes import Array
from ..messages import listed, quoted
from ..tensor.contents import Contents, Origin
from ..tensor.nesting import plain_names
from ..tensor.table import Rule, Table, collision, entry_of
from .choice import Choice, chosen, compiled, unmatched

# A rule as data: a pattern and its template, or the changes that a callable made.
Renaming = tuple[re.Pattern[str], str] | dict[str, str]


def renamed(table: Table, names: list[str]) -> Table:
    """The table under new names, none of which may repeat."""
    if len(set(names)) < len(names):
        firsts: dict[str, str] = {}
        for name, source_name in zip(names, table.source_names, strict=True):
            if name in firsts:
                raise collision(name, firsts[name], source_name)
            firsts[name] = source_name
    return table.take(None, names)


def select(
    contents: Contents,
    include: Sequence[re.Pattern[str]],
    exclude: Sequence[re.Pattern[str]],
    where: Choice,
) -> Contents:
    table = contents.table
    names = table.names
    keep = _matching(names, include, exclude)
    if where is not None:
        keep &= np.fromiter(map(set(chosen(table, where)).__contains__, names), bool, len(names))

    def change(leaves: list[str]) -> list[str | None]:
        matched = _matching(leaves, include, exclude)
        if isinstance(where, re.Pattern):  # a function has seen only the tensors
            matched &= _matching(leaves, [where], ())
        return [name if stays else None for name, stays in zip(leaves, matched, strict=True)]

    origin = Origin(select, (include, exclude, where), [contents])
    if keep.all():
        return contents.derive(table.take(None), origin, change)
    result = contents.derive(table.take(np.flatnonzero(keep).tolist()), origin, change)
    result.dropped += (list(compress(table.source_names, (~keep).tolist())),)
    return result


def _matching(
    names: list[str], include: Sequence[re.Pattern[str]], exclude: Sequence[re.Pattern[str]]
) -> Array:
    keep = np.full(len(names), not include)
    for patterns, verdict in ((include, True), (exclude, False)):
        for pattern in patterns:
            keep[np.fromiter(map(bool, map(pattern.search, names)), bool, len(names))] = verdict
    return keep


def require_match(contents: Contents, patterns: Sequence[re.Pattern[str]]) -> None:
    """Raise unless one of the patterns, if there are any, matches a tensor or a plain value."""

    def matches(names: Iterable[str]) -> bool:
        return any(any(map(pattern.search, names)) for pattern in patterns)

    if patterns and not matches(contents.table) and not matches(plain_names(contents.trees)):
        raise unmatched(patterns, contents.table)


def rename_by(contents: Contents, rules: Iterable[Rule], strict: bool) -> Contents:
    """Check each rule against the names that it will meet, and run the callables."""
    renamings: list[Renaming] = []
    names = contents.table.names

    def plain() -> list[str]:
        return reduce(_after, renamings, plain_names(contents.trees))

    for rule in rules:
        renaming = (
            _changes(rule, names) if callable(rule) else _substitution(rule, names, plain, strict)
        )
        names = _after(names, renaming)
        renamings.append(renaming)
    return _rename(contents, renamings, names)


def apply_rule(names: list[str], rule: Rule) -> list[str]:
    """The names after one rule, which must match some of them."""
    if not callable(rule) and len(rule) == 2 and not any(map(compiled(rule[0]).search, names)):
        raise ValueError(f"The pattern {quoted(rule[0])} matches none of {listed(names, 5)}.")
    renaming = _changes(rule, names) if callable(rule) else _substitution(rule, names, list, False)
    return _after(names, renaming)


def _rename(
    contents: Contents, renamings: list[Renaming], names: list[str] | None = None
) -> Contents:
    """`names` are the tensors' new names, where those are known already."""
    change = partial(reduce, _after, renamings)
    table = renamed(contents.table, change(list(contents.table)) if names is None else names)
    return contents.derive(table, Origin(_rename, (renamings,), [contents]), change)


def _changes(function: Callable[[str], str], names: list[str]) -> dict[str, str]:
    changes = {name: new for name in names if (new := function(name)) != name}
    for name, new in changes.items():
        if not isinstance(new, str):
            raise TypeError(
                f"A renaming function gave {quoted(new)} for {quoted(name)}, not a string."
            )
    return changes


def _substitution(
    rule: Any, names: list[str], plain: Callable[[], list[str]], strict: bool
) -> Renaming:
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
    if (
        strict
        and not any(map(pattern.search, names))
        and (callable(template) or not any(map(pattern.search, plain())))
    ):
        raise unmatched([pattern], names)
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


def tie(table: Table, name: str, target: str) -> Table:
    return table.replace({}, [(name, entry_of(table, target))])
