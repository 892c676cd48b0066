"""`Contents`: all that a checkpoint holds, and how to make it again in another process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorkeep.tensor.table import Entry, Table

Call = tuple[Callable[..., Any], tuple[Any, ...]]


class Nesting(NamedTuple):
    """The structure that the tensors were saved in."""

    skeleton: Callable[[], Any]  # made on demand: few callers want it
    record: str | None  # as a safetensors file held it; None for another format


class Contents:
    """Immutable. It pickles as its `origin` and `steps`, whatever the number of tensors."""

    __slots__ = ("metadata", "nesting", "origin", "steps", "table")

    def __init__(
        self,
        table: Table,
        metadata: dict[str, str],
        origin: Call,
        nesting: Nesting | None = None,
        steps: tuple[Call, ...] = (),
    ) -> None:
        self.table = table
        self.metadata = metadata
        self.origin = origin  # returns these contents as they were before any step
        self.nesting = nesting
        self.steps = steps

    def then(self, step: Callable[..., dict[str, Entry]], *arguments: Any) -> Contents:
        """The result of `step(table, *arguments)`. The old nesting need not fit it, so it goes."""
        table = Table(step(self.table, *arguments))
        return Contents(table, self.metadata, self.origin, None, (*self.steps, (step, arguments)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _replay, (self.origin, self.steps)


def _replay(origin: Call, steps: tuple[Call, ...]) -> Contents:
    contents: Contents = origin[0](*origin[1])
    for step, arguments in steps:
        contents = contents.then(step, *arguments)
    return contents
