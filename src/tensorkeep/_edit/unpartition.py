"""`unpartition`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .._core.checkpoint import Checkpoint, options_of
from .._core.errors import public
from .._core.messages import listed, quoted
from .._core.reader.opener import Openable, open_plainly
from .._core.tensor.contents import Contents, Origin
from .._core.tensor.equality import are_equal
from .._core.tensor.nesting import plain_leaves, values_agree
from .._core.transform import shapes
from .._core.transform.choice import changed


@public
def unpartition(*parts: Openable, axes: Mapping[Any, int | None]) -> Checkpoint[Any]:
    """Join the ranks' parts of each tensor: the inverse of `Checkpoint.partition`.

    It is for plain files that do not say how they were cut, such as `consolidated.00.pth`. Nothing
    in those shows that a rank is missing or out of order.

    Parameters
    ----------
    *parts : sources
        Every rank's, in the order of the ranks.
    axes : dict
        From a pattern to the axis to join along, or to None for no join. The first pattern that
        matches a name counts. A tensor that is not joined must be equal in all parts, which is
        checked at once.

    Returns
    -------
    Checkpoint
        A lazy one, with the first part's metadata.

    Raises
    ------
    ValueError
        If a pattern matches nothing, or the parts differ in their names, their plain values or a
        tensor that is not joined.

    Examples
    --------
    >>> ranks = [{"up": np.full((2, 4), rank), "norm": np.ones(4)} for rank in range(3)]
    >>> [array.shape for array in tk.unpartition(*ranks, axes={"up": 0}).values()]
    [(6, 4), (4,)]
    """
    if not parts:
        raise ValueError("unpartition needs every rank's source, and got none.")
    opened = [open_plainly(part, "unpartition") for part in parts]
    rules = shapes.rules_of(opened[0].table, axes, True)
    _check(opened, rules)
    return Checkpoint(_joined(*opened, rules), options_of(parts[0]))


def _check(parts: list[Contents], rules: list[tuple[re.Pattern[str], int | None]]) -> None:
    first = parts[0].table
    values = [{leaf.name: leaf.value for leaf in plain_leaves(part.trees)} for part in parts]
    for rank, part in enumerate(parts[1:], 1):
        if odd := (first.keys() ^ part.table.keys()) | (values[0].keys() ^ values[rank].keys()):
            raise ValueError(
                f"Parts 0 and {rank} differ in the names {listed(sorted(odd))}. To put different "
                "names together, use merge."
            )
        if other := [n for n, v in values[0].items() if not values_agree(v, values[rank][n])]:
            raise ValueError(
                f"Parts 0 and {rank} differ in the plain values {listed(other)}, so they may be "
                "from different steps. If not, pick the weights with open(..., root=) or select."
            )
        for name in first:
            is_whole = shapes.axis_for(name, rules) is None
            if is_whole and not are_equal(first[name].tensor, part.table[name].tensor):
                raise ValueError(
                    f"Tensor {quoted(name)} differs between parts 0 and {rank}. If each has a part "
                    "of it, give its axis in axes=. If not, they are from different steps."
                )


def _joined(*arguments: Any) -> Contents:
    *parts, rules = arguments
    first: Contents = parts[0]
    tensors = {
        name: shapes.joined([(name, part.table[name].tensor) for part in parts], axis)
        for name in first.table
        if (axis := shapes.axis_for(name, rules)) is not None
    }
    origin = Origin(_joined, (rules,), parts)
    return first.derive(changed(first.table, tensors), origin).reading(*parts)
