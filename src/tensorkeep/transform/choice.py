"""Which tensors a transform applies to."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from itertools import islice

from tensorkeep.errors import listed, quoted, warn
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.table import Table, TensorInfo

Pattern = str | re.Pattern[str]
Where = Pattern | Callable[[str, TensorInfo], object] | None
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


def choose(table: Table, where: Where) -> Choice:
    if callable(where):
        return frozenset(name for name, entry in table.items() if where(name, entry.info()))
    return None if where is None else compiled(where)


def choose_some(table: Table, where: Where) -> Choice:
    """`choose`, with a warning for a pattern that matches nothing."""
    choice = choose(table, where)
    if isinstance(choice, re.Pattern) and not any(map(choice.search, table)):
        warn_unmatched(choice, table, "where=")
    return choice


def warn_unmatched(pattern: re.Pattern[str], table: Table, argument: str = "") -> None:
    warn(
        f"The pattern {argument}{quoted(pattern.pattern)} matches no name. Patterns are regular "
        f"expressions, and the names are {listed(islice(table, 8))}."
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
