"""Nested state without its data: plain containers and values, with a `Slot` for each tensor."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from tensorkeep.errors import FormatError, quoted
from tensorkeep.format import jsontext, limits, records


class Slot:
    """The place of the tensor `name`.

    Its `kind` is "tensor", "scalar" for a numpy scalar, or "key:" and a jax generator's name.
    """

    __slots__ = ("kind", "name")

    def __init__(self, name: str, kind: str = "tensor") -> None:
        self.name = name
        self.kind = kind


class DTypeName(str):
    """A dtype that numpy does not have, such as "torch.bfloat16"."""

    __slots__ = ()


def join(path: str | None, key: object) -> str:
    """The name of a child. The root's path is None, since "" is a key like any other."""
    return str(key) if path is None else f"{path}.{key}"


def name_at(path: str | None) -> str:
    return "tensor" if path is None else path


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and values of a plain container, or None for a leaf."""
    if type(node) is dict:
        return node.items()
    return enumerate(node) if type(node) in (list, tuple) else None


def rebuilt(node: Any, values: list[Any]) -> Any:
    """A plain container like `node`, holding `values`."""
    return dict(zip(node, values, strict=True)) if type(node) is dict else type(node)(values)


def walk(node: Any, path: str | None = None) -> Iterator[tuple[str | None, Any]]:
    """Every node with its path, parents first."""
    yield path, node
    for key, child in children(node) or ():
        yield from walk(child, join(path, key))


def renamed(root: Any, path: str | None) -> tuple[Any, dict[str, str]]:
    """The skeleton with its tensors named as if it lay at `path`, and new name -> old name."""
    old_names: dict[str, str] = {}

    def visit(node: Any, path: str | None) -> Any:
        if isinstance(node, Slot):
            if old_names.setdefault(name_at(path), node.name) != node.name:
                raise disagreement(f"has two paths that join to the name {quoted(name_at(path))}")
            return Slot(name_at(path), node.kind)
        pairs = children(node)
        if pairs is None:
            return node
        return rebuilt(node, [visit(child, join(path, key)) for key, child in pairs])

    return visit(root, path), old_names


def disagreement(problem: str) -> FormatError:
    return FormatError(
        f"The checkpoint's tree record {problem}. If this is one shard, open its folder; if "
        "another library changed the tensors, use tk.unflatten(tk.load(source))."
    )


def encode(skeleton: Any, is_transformed: bool = False) -> str:
    # Version 1 wherever that can say it all, so that earlier releases read it too.
    is_later = any(
        isinstance(node, (bytes, PurePath, DTypeName, np.dtype))
        or (isinstance(node, Slot) and node.kind.startswith("key:"))
        for _, node in walk(skeleton)
    )
    optional = {records.TRANSFORMED: True} if is_transformed else {}
    text = records.encode(records.TREE, _to_json(skeleton), 2 if is_later else 1, optional)
    records.check_text(text, "The tree")
    jsontext.check_size(text.encode(), "The tree", *records.TREE_BOUNDS)
    return text


def _to_json(node: Any) -> Any:
    if isinstance(node, Slot):
        kind, _, generator = node.kind.partition(":")
        return {kind: node.name, "impl": generator} if generator else {kind: node.name}
    if type(node) is bytes:
        return {"bytes": base64.b64encode(node).decode()}
    if isinstance(node, PurePath):
        return {"path": node.as_posix()}
    if isinstance(node, DTypeName):
        return {"dtype": str(node)}
    if isinstance(node, np.dtype):
        return {"dtype": node.name}
    if type(node) is dict:
        # As pairs, since a JSON object would turn int keys into strings.
        return {"dict": [[_to_json(key), _to_json(value)] for key, value in node.items()]}
    if type(node) in (list, tuple):
        items = [_to_json(item) for item in node]
        return items if type(node) is list else {"tuple": items}
    if type(node) is float and node - node != 0:
        return {"float": repr(node)}
    if type(node) is int and abs(node) >= 1 << 53:
        return {"int": hex(node)}  # many JSON readers would round it
    return node


def decode(body: Any, label: str) -> Any:
    """The skeleton in a tree record's body."""

    def build(node: Any, depth: int) -> Any:
        if depth > limits.TREE_DEPTH:
            raise records.damaged(
                records.TREE, label, f"is past the limit of {limits.TREE_DEPTH} levels"
            )
        match node:
            case list():
                return [build(item, depth + 1) for item in node]
            case {"tuple": list(items)}:
                return tuple([build(item, depth + 1) for item in items])
            case {"dict": list(pairs)} if all(type(p) is list and len(p) == 2 for p in pairs):
                result = {_key(key, label): build(value, depth + 1) for key, value in pairs}
                if len(result) == len(pairs):
                    return result
            case {"tensor": str(name)} | {"scalar": str(name)}:
                return Slot(name, "scalar" if "scalar" in node else "tensor")
            case {"key": str(name), "impl": str(generator)}:
                return Slot(name, f"key:{generator}")
        return _value(node, label)

    return build(body, 0)


def _key(node: Any, label: str) -> Any:
    key = _value(node, label)
    if not is_key(key):
        raise records.damaged(
            records.TREE, label, "has a key that is neither text nor a 64-bit int"
        )
    return key


def is_key(key: Any) -> bool:
    # Longer ints can be chosen to share one hash, which makes a dict quadratic.
    return type(key) is str or (type(key) is int and key.bit_length() <= 64)


def _value(node: Any, label: str) -> Any:
    match node:
        case None | bool() | int() | float() | str():
            return node
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case {"path": str(text)}:
            return Path(text)
        case {"dtype": str(text)} if re.fullmatch(r"(torch\.)?\w{1,32}", text):
            return np.dtype(np.sctypeDict[text]) if text in np.sctypeDict else DTypeName(text)
        case {"bytes": str(text)}:
            with suppress(ValueError):
                return base64.b64decode(text, validate=True)
        case {"int": str(text)}:
            with suppress(ValueError):
                return int(text, 16)
    raise records.damaged(
        records.TREE, label, f"holds {quoted(node, 80)}, which is not a valid node"
    )
