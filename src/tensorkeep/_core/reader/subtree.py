"""`root=`: one part of nested state as a checkpoint of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ..header import notes as noting
from ..header import skeleton
from ..messages import advice, listed, quoted
from ..tensor.contents import Contents, Origin
from ..tensor.nesting import Nesting, record_of


class FlatSourceError(ValueError):
    """`root` was given for a source that has no nesting to pick from."""


def descend(
    value: Any,
    key: Any,
    label: str,
    children_of: Callable[[Any], Iterable[tuple[Any, Any]] | None] = skeleton.children,
) -> Any:
    children = dict(children_of(value) or ())
    if key in children:
        return children[key]
    # As typed on a command line: an int as text, or a path with dots.
    by_text = {str(child_key): child for child_key, child in children.items()}
    if str(key) in by_text:
        return by_text[str(key)]
    head, dot, rest = str(key).partition(".")
    if dot and head in by_text:
        return descend(by_text[head], rest, label, children_of)
    raise KeyError(
        f"{label} has no key {quoted(key)} for {advice('root=', '--root')}. "
        f"The keys there are: {listed(children, 50)}."
    )


def subtree(contents: Contents, root: tuple[Any, ...], label: str) -> Contents:
    if contents.nesting is None:
        raise FlatSourceError(
            f"{label} has flat names, and "
            + advice(
                "root= is for nested state. Use select()",
                "--root is for nested state. Use --select",
            )
            + " instead."
        )
    node = contents.nesting.skeleton()
    for key in root:
        node = descend(node, key, label)
    shape, old_names = skeleton.renamed(node, None)
    rows = contents.table.rows
    for name in old_names.values():
        if name not in rows:
            raise skeleton.disagreement(f"names the tensor {quoted(name)}, which is not there")
    names = sorted(old_names, key=lambda name: rows[old_names[name]])
    table = contents.table.take([rows[old_names[name]] for name in names], names)
    old = contents.nesting
    notes = old.notes().under(".".join(map(str, root))) if old.notes else noting.empty()
    record = old.record and not old.unrecorded and record_of(shape, notes)
    nesting = Nesting(
        lambda: shape, record or None, old.is_whole, old.is_transformed, notes=lambda: notes
    )
    origin = Origin(subtree, (root, label), [contents])
    return Contents(table, contents.metadata, origin, nesting, contents.file).reading(contents)
