"""Between a tree and a flat dict whose names are paths joined with dots."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from .._core.errors import public
from .._core.header import limits
from .._core.messages import quoted
from .nodes import map_tree


@public
def flatten(tree: Any) -> dict[str, Any]:
    """Turn a tree into a flat dict, whose names are the leaves' paths joined with dots.

    Parameters
    ----------
    tree : object
        Nested dicts, lists, tuples and dataclasses.

    Returns
    -------
    dict
        Every leaf, array or not. A tree that is one leaf has the name "tensor".

    Raises
    ------
    ValueError
        If two paths join to one name.

    Examples
    --------
    >>> tk.flatten({"layers": [{"size": 2}], "step": 9})
    {'layers.0.size': 2, 'step': 9}
    """
    flat: dict[str, Any] = {}
    map_tree(tree, lambda name, value: add_new(flat, name, value), lambda node, pairs: None)
    return flat


def add_new(flat: dict[str, Any], name: str, value: Any) -> None:
    check_new(flat, name)
    flat[name] = value


def check_new(names: Container[str], name: str) -> None:
    if name in names:
        raise ValueError(
            f"Two paths in the tree collide: both join to the name {quoted(name)}. Rename one key."
        )


class _Branch(dict[str, Any]):
    """A level made here, as opposed to a leaf that happens to be a dict."""


@public
def unflatten(flat: Mapping[str, Any]) -> Any:
    """Turn a flat dict with dotted names into nested dicts.

    Parameters
    ----------
    flat : mapping
        Any values, by name.

    Returns
    -------
    dict or list
        A level whose keys are 0, 1, 2 and so on becomes a list.

    Raises
    ------
    ValueError
        If one path is both a leaf and a level.

    Examples
    --------
    >>> tk.unflatten({"layers.0.size": 2, "step": 9})
    {'layers': [{'size': 2}], 'step': 9}
    """
    root = _Branch()
    for name, value in flat.items():
        if not isinstance(name, str):
            raise TypeError(f"The name {quoted(name)} is not a string.")
        *parents, last = name.split(".", limits.TREE_DEPTH)
        if len(parents) >= limits.TREE_DEPTH:
            raise ValueError(
                f"The name {quoted(name)} is past the limit of {limits.TREE_DEPTH} levels."
            )
        branch = root
        for part in parents:
            branch = branch.setdefault(part, _Branch())
            if not isinstance(branch, _Branch):
                break
        if not isinstance(branch, _Branch) or last in branch:
            raise ValueError(
                f"The name {quoted(name)} collides with another: one path is both a leaf and a "
                "level. Rename one."
            )
        branch[last] = value
    return _plain(root)


def _plain(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    if node and all(str(i) in node for i in range(len(node))):
        return [_plain(node[str(i)]) for i in range(len(node))]
    return {key: _plain(value) for key, value in node.items()}
