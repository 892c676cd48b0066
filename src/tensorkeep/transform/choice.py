"""Which tensors a transform applies to."""

from __future__ import annotations

import re
from collections.abc import Callable

from tensorkeep.errors import quoted
from tensorkeep.tensor.table import Entries, TensorInfo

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


def choose(entries: Entries, where: Where) -> Choice:
    if callable(where):
        return frozenset(name for name, entry in entries.items() if where(name, entry.info()))
    return None if where is None else compiled(where)


def chosen(choice: Choice, name: str) -> bool:
    if isinstance(choice, frozenset):
        return name in choice
    return choice is None or choice.search(name) is not None
