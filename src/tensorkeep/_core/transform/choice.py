"""Which tensors a transform applies to."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from itertools import islice

from ..messages import advice, listed, quoted
from ..tensor.base import Tensor
from ..tensor.table import Pattern, Table, Where

# A `Where` as data: a callable has been run, and the names that it picked stand for it.
Choice = re.Pattern[str] | frozenset[str] | None


def compiled(pattern: Pattern) -> re.Pattern[str]:
    if not isinstance(pattern, (str, re.Pattern)):
        raise TypeError(f"A pattern must be a regular expression, not {quoted(pattern)}.")
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(
            f"{quoted(pattern)} is not a regular expression: {error}. Globs do not apply: "
            "write .* for any text, and escape brackets."
        ) from None


def choose(table: Table, where: Where, strict: bool) -> Choice:
    """With `strict`, a pattern must match a name."""
    if callable(where):
        return frozenset(name for name, entry in table.items() if where(name, entry.info()))
    if where is None:
        return None
    pattern = compiled(where)
    if strict and not any(map(pattern.search, table)):
        raise unmatched([pattern], table)
    return pattern


def unmatched(patterns: Iterable[re.Pattern[str]], names: Iterable[str]) -> ValueError:
    texts = " or ".join([quoted(pattern.pattern) for pattern in patterns])
    return ValueError(
        f"The pattern {texts} matches no name. Patterns are regular expressions, and the names "
        f"here are {listed(islice(names, 8))}. "
        + advice("Correct it, or pass strict=False.", "Correct it, or leave it out.")
    )


def chosen(table: Table, choice: Choice) -> list[str]:
    """The names, in the table's order."""
    if isinstance(choice, frozenset):
        return list(filter(choice.__contains__, table))
    return list(table if choice is None else filter(choice.search, table))


def changed(table: Table, tensors: Mapping[str, Tensor]) -> Table:
    """The table with these tensors under their names."""
    return table.replace(
        {name: [(name, table[name].holding(tensor))] for name, tensor in tensors.items()}
    )
