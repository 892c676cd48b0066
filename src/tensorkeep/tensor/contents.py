"""`Contents`: all that a checkpoint holds, and how to make it again in another process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkeep.tensor.base import inputs_first
from tensorkeep.tensor.table import Table

if TYPE_CHECKING:
    from tensorkeep.storage.location import Location


class Nesting(NamedTuple):
    """The structure that the tensors were saved in."""

    skeleton: Callable[[], Any]  # made on demand: few callers want it
    record: str | None  # as a safetensors file held it; None for another format
    is_whole: bool = (
        False  # whether it has no record, and yet every plain value is part of the state
    )


class Origin:
    """Contents as `function(*parents, *arguments)`. It holds none of their tables."""

    __slots__ = ("arguments", "function", "parents")

    def __init__(
        self,
        function: Callable[..., Contents],
        arguments: tuple[Any, ...],
        parents: Sequence[Contents] = (),
    ) -> None:
        self.function = function
        self.arguments = arguments
        self.parents = [parent.origin for parent in parents] if parents else ()


class Contents:
    """It does not change once it is open, and pickles as its origin, whatever its size."""

    __slots__ = ("file", "is_rooted", "metadata", "nesting", "origin", "table")

    def __init__(
        self,
        table: Table,
        metadata: dict[str, str],
        origin: Origin,
        nesting: Nesting | None = None,
        file: Location | None = None,
    ) -> None:
        self.table = table
        self.metadata = metadata
        self.origin = origin
        self.nesting = nesting
        self.file = file  # what was opened, beside which its config files would lie
        self.is_rooted = False  # whether its reader has applied `root`

    def then(self, step: Callable[..., Table], *arguments: Any) -> Contents:
        """The result of `step(table, *arguments)`. The old nesting need not fit it, so it goes."""
        origin = Origin(Contents.then, (step, *arguments), [self])
        return Contents(step(self.table, *arguments), self.metadata, origin, None, self.file)

    def guarded(self, copy: bool, verify: bool) -> Contents:
        origin = Origin(Contents.guarded, (copy, verify), [self])
        table = self.table.guarded(copy, verify)
        return Contents(table, self.metadata, origin, self.nesting, self.file)

    def __reduce__(self) -> tuple[Any, ...]:
        return _replay, (list(inputs_first([self.origin], lambda o: o.parents)), self.file)


def _replay(origins: list[Origin], file: Location | None) -> Contents:
    uses = Counter(parent for origin in origins for parent in origin.parents)
    made: dict[Origin, Contents] = {}
    for origin in origins:
        made[origin] = origin.function(*[made[p] for p in origin.parents], *origin.arguments)
        for parent in origin.parents:
            uses[parent] -= 1
            if not uses[parent]:
                del made[parent]
    made[origins[-1]].file = file
    return made[origins[-1]]
