"""A skeleton as the text of a tree record, and back. docs/format.md has the grammar."""

from __future__ import annotations

import base64
import math
import re
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from ..errors import FormatError
from ..messages import quoted
from . import jsontext, limits, records, skeleton
from .skeleton import DeviceName, DTypeName, GeneratorState, Slot

_EXACT = 1 << 53  # many JSON readers would round a larger int
_FRAMEWORKS = ("numpy", "torch", "jax", "cupy")


def encode(root: Any, optional: Mapping[str, Any] | None = None) -> str:
    """The oldest version that can say it all, so that earlier releases read it too."""
    encoder = _Encoder()
    body = encoder.node(root)
    text = records.encode(records.TREE, body, encoder.version, optional)
    records.check_text(text, "The tree")
    jsontext.check_size(text.encode(), "The tree", *records.TREE_BOUNDS)
    return text


def to_json(value: Any) -> Any:
    """Plain values as nodes, for an optional field. `decode` reads them."""
    return _Encoder().node(value)


def _is_json_already(items: Sequence[Any]) -> bool:
    """The fast path for a list of scalars. Its plain twin is `_Encoder.node` of each."""
    kinds = set(map(type, items))
    if kinds == {int}:
        return bool(min(items) > -_EXACT and max(items) < _EXACT)
    return math.isfinite(sum(items)) if kinds == {float} else kinds <= {str, bool, type(None)}


def _has_equal_hashes(keys: Sequence[Any]) -> bool:
    """Tuples and large ints can be chosen to share one hash, which makes a dict quadratic."""
    hashes = Counter([hash(key) for key in keys if type(key) is not str])
    return max(hashes.values(), default=0) > limits.EQUAL_HASHES


class _Encoder:
    version = 1

    def _since(self, version: int, node: Any) -> Any:
        self.version = max(self.version, version)
        return node

    def _items(self, items: Sequence[Any]) -> list[Any]:
        return list(items if _is_json_already(items) else map(self.node, items))

    def _pairs(self, node: dict[Any, Any]) -> list[list[Any]]:
        """As pairs, since a JSON object would turn int keys into strings."""
        if tuple in set(map(type, node)):
            self._check_keys(list(node))
            self.version = 3
        return [[self.node(key), self.node(value)] for key, value in node.items()]

    def _check_keys(self, keys: list[Any]) -> None:
        if _has_equal_hashes(keys):
            raise ValueError(
                f"A set or a dict is past the limit of {limits.EQUAL_HASHES} keys with one hash."
            )

    def node(self, node: Any) -> Any:
        kind = type(node)
        if kind is float and node - node != 0:
            return {"float": repr(node)}
        if kind is int and abs(node) >= _EXACT:
            return {"int": hex(node)}
        if kind in skeleton.SCALARS:
            return node
        if kind is Slot:
            word, _, generator = node.kind.partition(":")
            if generator:
                return self._since(2, {word: node.name, "impl": generator})
            return {word: node.name, **({"from": node.framework} if node.framework else {})}
        if kind is dict:
            return {"dict": self._pairs(node)}
        if kind in (list, tuple):
            return self._items(node) if kind is list else {"tuple": self._items(node)}
        if kind is bytes:
            return self._since(2, {"bytes": base64.b64encode(node).decode()})
        if isinstance(node, PurePath):
            return self._since(2, {"path": node.as_posix()})
        if isinstance(node, (DTypeName, np.dtype)):
            return self._since(2, {"dtype": getattr(node, "name", str(node))})
        return self._since(3, self._of_version_3(node))

    def _of_version_3(self, node: Any) -> Any:
        if type(node) is deque:
            return {"deque": self._items(node), "maxlen": node.maxlen}
        if type(node) is Namespace:
            return {"namespace": self._pairs(vars(node))}
        if type(node) is DeviceName:
            return {"device": str(node)}
        if type(node) is GeneratorState:
            return {"generator": node.kind, "state": self.node(node.state)}
        assert type(node) in (set, frozenset)
        # Sorted, since a set's own order differs between processes.
        members = sorted(node, key=repr)
        self._check_keys(members)
        return {type(node).__name__: self._items(members)}


def decode(node: Any, label: str, depth: int = 0) -> Any:
    """The skeleton in a tree record's body."""
    if depth > limits.TREE_DEPTH:
        raise _damaged(label, f"is past the limit of {limits.TREE_DEPTH} levels")
    match node:
        case None | bool() | int() | float() | str():
            return node
        case list() if skeleton.is_long_list(node):
            return list(node)
        case list():
            return [decode(item, label, depth + 1) for item in node]
        case {"tensor": _}:  # the commonest
            pass
        case {"tuple": list(items)}:
            return tuple(decode(items, label, depth))
        case {"dict": list(pairs)} if (found := _dict(pairs, label, depth)) is not None:
            return found
        case {"namespace": list(pairs)} if (found := _dict(pairs, label, depth)) is not None:
            if all(type(key) is str for key in found):
                return skeleton.namespace(found.items())
        case {"deque": list(items), "maxlen": None | int() as most}:
            if most is None or len(items) <= most < 1 << 63:
                return deque(decode(items, label, depth), most)
        case {"set": list(items)} | {"frozenset": list(items)}:
            members = decode(items, label, depth)
            if all(map(skeleton.is_member, members)) and not _has_equal_hashes(members):
                return set(members) if "set" in node else frozenset(members)
        case {"generator": str(kind), "state": state}:
            return GeneratorState(kind, decode(state, label, depth + 1))
    return _leaf(node, label)


def _leaf(node: Any, label: str) -> Any:
    match node:
        case {"tensor": str(name)} | {"scalar": str(name)}:
            framework = node["from"] if node.get("from") in _FRAMEWORKS else None
            return Slot(name, "scalar" if "scalar" in node else "tensor", framework)
        case {"key": str(name), "impl": str(generator)}:
            return Slot(name, f"key:{generator}", "jax")
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case {"path": str(text)}:
            return Path(text)
        case {"dtype": str(text)} if re.fullmatch(r"(torch\.)?\w{1,32}", text):
            return np.dtype(np.sctypeDict[text]) if text in np.sctypeDict else DTypeName(text)
        case {"device": str(text)} if re.fullmatch(r"\w{1,32}(:\d{1,3})?", text):
            return DeviceName(text)
        case {"bytes": str(text)}:
            with suppress(ValueError):
                return base64.b64decode(text, validate=True)
        case {"int": str(text)}:
            with suppress(ValueError):
                return int(text, 16)
    raise _damaged(label, f"holds {quoted(node, 80)}, which is not a valid node")


def _dict(pairs: list[Any], label: str, depth: int) -> dict[Any, Any] | None:
    if not all(type(pair) is list and len(pair) == 2 for pair in pairs):
        return None
    keys = [decode(key, label, depth) for key, _ in pairs]
    if not all(map(skeleton.is_key, keys)):
        raise _damaged(label, "has a key that is not text, a 64-bit int or a small tuple")
    if _has_equal_hashes(keys):
        raise _damaged(label, f"is past the limit of {limits.EQUAL_HASHES} keys with one hash")
    result = {key: decode(pair[1], label, depth + 1) for key, pair in zip(keys, pairs, strict=True)}
    return result if len(result) == len(pairs) else None


def _damaged(label: str, problem: str) -> FormatError:
    return records.damaged(records.TREE, label, problem)
