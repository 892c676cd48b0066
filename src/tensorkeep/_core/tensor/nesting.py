"""The tree that a checkpoint's tensors were saved in, and what becomes of it in a transform.

A transform only notes how it changes names. The new tree is worked out when a save or a restore
first needs it, so a long chain of transforms stays cheap.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import warn
from ..header import records
from ..messages import listed, quoted

if TYPE_CHECKING:
    from ..header.leaves import Leaf
    from ..header.notes import Notes

# Maps names to new ones. None drops a name.
NameChange = Callable[[list[str]], Sequence[Any]]


class Nesting(NamedTuple):
    """A checkpoint's tree: its containers, its plain values and a slot for each tensor."""

    skeleton: Callable[[], Any]  # made on demand: few callers want it
    record: str | None  # what a save writes; None if the tree does not come from a record
    is_whole: bool = False  # whether it has no record, yet every plain value is part of the state
    is_transformed: bool = False  # if so, and with no record, `load_tree` gives only its tensors
    unrecorded: tuple[str, ...] = ()  # plain values that it holds, and `record` does not
    notes: Callable[[], Notes] | None = None  # of its modules and optimizers, while names are kept

    def plain_values(self) -> dict[str, Any]:
        from ..header import leaves

        return leaves.plain_values(self.skeleton())

    def warn_of_left_out(self) -> None:
        """Name the plain values that a save will not write."""
        if names := self.unrecorded if self.record else self.plain_values():
            warn(
                f"The plain values {listed(names, 8)} are left out. They come from a file that "
                "save_tree did not write. Read them with load_tree from the source itself."
            )


class SourceTree(NamedTuple):
    """A source's tree, and the changes of names since it was opened."""

    nesting: Nesting
    changes: tuple[NameChange, ...] = ()

    def leaves(self) -> tuple[list[Leaf], bool]:
        """The leaves that are left, and whether any moved."""
        from ..header import leaves

        found = list(leaves.leaves(self.nesting.skeleton()))
        names = before = [leaf.name for leaf in found]
        for change in self.changes:
            pairs = list(zip(found, change(names), strict=True))
            found = [leaf for leaf, name in pairs if isinstance(name, str)]
            names = [name for _, name in pairs if isinstance(name, str)]
        renamed = [leaf.renamed(name) for leaf, name in zip(found, names, strict=True)]
        return renamed, names != before


def plain_leaves(trees: Sequence[SourceTree]) -> list[Leaf]:
    return [leaf for tree in trees for leaf in tree.leaves()[0] if leaf.is_plain]


def plain_names(trees: Sequence[SourceTree]) -> list[str]:
    return [leaf.name for leaf in plain_leaves(trees)]


def values_agree(a: Any, b: Any) -> bool:
    """Whether two plain values are the same. Equal reprs cover NaN, and a pickle's placeholders."""
    return type(a) is type(b) and (a == b or repr(a) == repr(b))


def fitted(trees: Sequence[SourceTree], names: Collection[str]) -> Nesting | None:
    """One tree for the tensors `names`."""
    from ..header import leaves, skeleton

    kept, unrecorded, has_moved = _kept_leaves(trees, names)
    added = [name for name in names if name not in kept and not skeleton.is_rank_copy(name)]
    has_changed = has_moved or bool(added) or len(trees) > 1
    recorded = [leaf for leaf in kept.values() if leaf.name not in unrecorded]
    first = trees[0].nesting
    # Tensors alone under new names are a flat checkpoint, such as a model taken out of a run.
    has_record = any(leaf.is_plain for leaf in recorded) or (not has_changed and first.record)
    if not (has_record or unrecorded):
        return None
    root, notes = first.skeleton(), first.notes
    if has_changed:
        root, notes = leaves.assembled([*kept.values()], added), None
    record = None
    if has_record:
        written = leaves.assembled(recorded, added) if unrecorded else root
        record = record_of(written, notes() if notes else None)
    return Nesting(lambda: root, record, False, True, tuple(unrecorded), notes)


def _kept_leaves(
    trees: Sequence[SourceTree], names: Collection[str]
) -> tuple[dict[str, Leaf], dict[str, None], bool]:
    """The leaves that are left; the plain ones that no record holds; and whether any moved."""
    from ..header import skeleton

    kept: dict[str, Leaf] = {}
    unrecorded: dict[str, None] = {}
    has_changed = False
    for tree in trees:
        found, has_moved = tree.leaves()
        has_changed |= has_moved
        for leaf in found:
            is_slot = isinstance(leaf.value, skeleton.Slot)
            if is_slot == (leaf.name in names) and leaf.name not in kept:
                kept[leaf.name] = leaf
                if leaf.is_plain and not tree.nesting.record:
                    unrecorded[leaf.name] = None
                continue
            has_changed = True
            if leaf.is_plain and (
                leaf.name in names or not values_agree(kept[leaf.name].value, leaf.value)
            ):
                raise ValueError(
                    f"A transform gave the name {quoted(leaf.name)} to both a plain value and "
                    "something else. Before that, rename one, or leave it out with select."
                )
    return kept, unrecorded, has_changed


def record_of(root: Any, notes: Notes | None, step: Any = None) -> str:
    """The text of a tree record, with those of its optional fields that have a value."""
    from ..header import notes as noting
    from ..header import tree_record

    optional = {
        records.NOTES: notes and noting.encode(notes),
        records.STEP: step,
    }
    return tree_record.encode(root, {key: value for key, value in optional.items() if value})
