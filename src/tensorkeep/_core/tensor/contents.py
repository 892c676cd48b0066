"""`Contents`: all that a checkpoint holds, and how to make it again in another process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .base import inputs_first
from .table import Table

if TYPE_CHECKING:
    from ..storage.location import Location
    from .nesting import NameChange, Nesting, SourceTree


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
    """All that a checkpoint holds. It is immutable once open, and pickles as its `origin`."""

    label = "The source"  # what was opened, for messages
    is_rooted = False  # whether its reader has applied `root`
    has_checksums = False  # whether a source records ours, and they are checked
    is_foreign = False  # whether a source is of a format whose own writer overwrites in place
    is_dequantized = False  # whether `dequantize` made it, so that its config no longer holds
    dropped: tuple[list[str], ...] = ()  # the source names that each `select` has left out
    delta: dict[str, Any] | None = None  # the fields of its record, if the source is a delta
    _trees: tuple[SourceTree, ...] = ()  # after a transform: the trees that `nesting` is made from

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
        self._nesting = nesting
        self.file = file  # what was opened, beside which its config files would lie

    @property
    def nesting(self) -> Nesting | None:
        if self._trees and self._nesting is None:
            from .nesting import fitted

            self._nesting = fitted(self._trees, self.table)
        return self._nesting

    @property
    def trees(self) -> tuple[SourceTree, ...]:
        if self._trees or not self._nesting:
            return self._trees
        from .nesting import SourceTree

        return (SourceTree(self._nesting),)

    def derive(
        self,
        table: Table,
        origin: Origin,
        change: NameChange | None = None,
        parts: Sequence[Contents] = (),
    ) -> Contents:
        """A transform's result. It keeps the trees of `parts`, which by default is just this."""
        result = Contents(table, self.metadata, origin, None, self.file)
        for part in parts or (self,):
            result._trees += tuple(
                tree._replace(changes=(*tree.changes, change)) if change else tree
                for tree in part.trees
            )
            result.dropped += part.dropped
        return result.reading(*parts or (self,))

    def reading(self, *sources: Contents) -> Contents:
        """Note that this takes tensors from `sources`, and return it."""
        for source in sources:
            self.has_checksums |= source.has_checksums
            self.is_foreign |= source.is_foreign
            self.is_dequantized |= source.is_dequantized
        return self

    def then(self, step: Callable[..., Table], *arguments: Any) -> Contents:
        """The result of `step(table, *arguments)`. Plain values keep their names."""
        origin = Origin(Contents.then, (step, *arguments), [self])
        return self.derive(step(self.table, *arguments), origin)

    def guarded(self, copy: bool, verify: bool) -> Contents:
        origin = Origin(Contents.guarded, (copy, verify), [self])
        table = self.table.guarded(copy, verify)
        result = Contents(table, self.metadata, origin, self._nesting, self.file)
        result._trees, result.dropped, result.delta = self._trees, self.dropped, self.delta
        result.label = self.label
        return result.reading(self)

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
