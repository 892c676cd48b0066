"""Plain containers and values from what a pickle describes.

Each node is converted once, so what the pickle shares stays shared and the work stays linear.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ...errors import FormatError
from ...header import limits
from ...tensor import loading
from .pickles import Call, Global, Persistent, Span
from .tensors import Builder, is_torch_tensor, numpy_kind

_DICTS = {
    "builtins.dict",
    "collections.OrderedDict",
    "collections.defaultdict",
    "collections.Counter",
    "argparse.Namespace",
}
_SETS = {"builtins.set", "builtins.frozenset"}
_SCALARS = {str, int, float, bool, bytes, type(None)}


class Placeholder:
    """An object that only its own code could rebuild. `name` is its class or function."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<placeholder for {self.name!r}>"


class UnbuiltTensor:
    """A tensor that is not built yet: errors need its name, and `root` may leave it out."""

    def __init__(self, node: Any, scalar: bool = False) -> None:
        self.node = node
        self.scalar = scalar


class PickledModule(dict[Any, Any]):
    """An nn.Module's parameters, persistent buffers and children."""


def past_limit(label: str, limit: str) -> FormatError:
    return FormatError(
        f"{label} holds a structure past the limit of {limit}. If you trust the file, load it with "
        "torch and save the weights alone."
    )


class Simplifier:
    def __init__(self, builder: Builder, label: str) -> None:
        self._builder = builder
        self._label = label
        self._done: dict[int, Any] = {}
        self._open: dict[int, int] = {}  # a node in progress -> how many objects were open then
        self._objects = 0
        self._tensorless: set[int] = set()
        self._work = limits.TREE_NODES
        self.versions: dict[int, dict[str, Any]] = {}  # each state dict's `_metadata`, by its id

    def _spend(self, work: int) -> None:
        self._work -= work
        if self._work < 0:
            raise past_limit(self._label, f"{limits.TREE_NODES:,} nodes")

    def convert(self, node: Any) -> Any:
        if type(node) in _SCALARS:
            return node
        if id(node) in self._done:
            return self._done[id(node)]
        if id(node) in self._open:
            if self._open[id(node)] == self._objects:
                raise FormatError(
                    f"{self._label} holds a container that contains itself, so its tensors have "
                    "no names. Save it without the cycle."
                )
            return Placeholder("a reference to a parent")
        if len(self._open) > limits.TREE_DEPTH:
            raise past_limit(self._label, f"{limits.TREE_DEPTH} levels")
        self._open[id(node)] = self._objects
        value = self._done[id(node)] = self._convert(node)
        del self._open[id(node)]
        return value

    def _all(self, nodes: Any) -> list[Any]:
        self._spend(len(nodes))
        return [self.convert(node) for node in nodes]

    def _convert(self, node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(self._all(node))
        if type(node) is Span:
            return self._builder.as_bytes(node)
        if type(node) is Global:
            # A dtype, as its name.
            is_token = node.name.startswith("torch.") and node.name.count(".") == 1
            return node.name if is_token and node.name.islower() else Placeholder(node.name)
        if is_torch_tensor(node):
            return UnbuiltTensor(node)
        if type(node) is Persistent:
            raise FormatError(
                f"{self._label} refers to a storage that it does not describe. Download it again."
            )
        if kind := numpy_kind(node):
            return UnbuiltTensor(node, scalar=kind == "scalar")
        return self._call(node)

    def _call(self, node: Any) -> Any:
        """What a call of a class or a function stands for."""
        if node.name in _DICTS:
            result = self._dict(self._pairs(node))
            is_state_dict = node.name == "collections.OrderedDict"
            if is_state_dict and (versions := self._fields(node.state).get("_metadata")):
                self.versions[id(result)] = self.convert(versions)
            return result
        if node.name in _SETS:
            members = self._members(node)
            plain = all(
                type(member) in _SCALARS
                or (type(member) is tuple and not self._holds_tensor(member))
                for member in members
            )
            return set(self._keys(members)) if plain else self._all(members)
        match node.name, node.args:
            case "torch.Size", (tuple(lengths),):
                return tuple(self._all(lengths))
            case "torch.device", (str(kind),):
                return kind
            case "torch.device", (str(kind), int(number)) if (
                len(kind) < 32 and abs(number) < 1 << 31
            ):
                return f"{kind}:{number}"
            case "builtins.complex", (float(real), float(imaginary)):
                return complex(real, imaginary)
            case name, (value, *_) if name.startswith("torch.jit._pickle."):  # a type's tag
                return self.convert(value)
        data = self._builder.as_bytes(node)
        if data is not None:
            return data
        self._objects += 1
        value = self._object(node)
        self._objects -= 1
        return value

    def _object(self, node: Call) -> Any:
        """An object of a class that we do not know. Its tensors must not be lost with it."""
        fields = self._fields(node.state)
        module = self._as_module(node, fields)
        if module is not None:
            return module
        if not self._holds_tensor(node):
            return Placeholder(node.name)
        if not (node.items or fields or node.elements or node.state):
            return tuple(self._all(node.args))
        if node.elements and not (node.items or self._holds_tensor((node.state, node.args))):
            return self._all(node.elements)
        # A dict subclass may hold each value twice, as an item and as an attribute.
        pairs = self._pairs(node)
        items = self._dict(pairs)
        same = {id(value) for _, value in pairs}
        rest = [
            (key, value)
            for key, value in fields.items()
            if type(value) in _SCALARS or id(value) not in same
        ]
        extras = {
            "args": node.args,
            "elements": node.elements,
            "state": None if fields else node.state,
        }
        rest += [(key, value) for key, value in extras.items() if self._holds_tensor(value)]
        for key, value in rest:
            if key not in items:
                items[key] = self.convert(value)
            elif self._holds_tensor(value):
                items[f"{key} (attribute)"] = self.convert(value)
        return items

    def _as_module(self, node: Call, fields: dict[str, Any]) -> PickledModule | None:
        # A quantized layer keeps its weights among its other attributes.
        if ".quantized." in node.name:
            return None
        if node.name in (self._builder.script or ()) and type(node.state) is Call:
            return self._script_module(node.name, fields)
        if node.name.endswith(".OptimizedModule") and node.args:  # torch.compile's
            return PickledModule(_orig_mod=self.convert(node.args[0]))
        # torch.fx passes a module's attributes as an argument, to the function that rebuilds it.
        for attributes in (fields, *[self._fields(argument) for argument in node.args[:2]]):
            if attributes.keys() >= {"_parameters", "_buffers", "_modules"}:
                return self._module(attributes)
        return None

    def _script_module(self, name: str, fields: dict[str, Any]) -> PickledModule:
        classes = self._builder.script or {}
        state = classes[name]
        self._spend(len(state or ()))
        attributes = [
            key for key in (fields if state is None else state) if is_torch_tensor(fields.get(key))
        ]
        # Also objects that are not modules: quantized weights are packed into such.
        children = [
            key
            for key, value in fields.items()
            if type(value) is Call
            and value.name.startswith("__torch__.")
            and (value.name in classes or self._holds_tensor(value))
        ]
        return PickledModule({key: self.convert(fields[key]) for key in [*attributes, *children]})

    def _module(self, fields: dict[str, Any]) -> PickledModule:
        transient = fields.get("_non_persistent_buffers_set")
        hidden = (
            {name for name in self._members(transient) if type(name) is str}
            if type(transient) is Call
            else set()
        )
        module = PickledModule()
        for group in ("_parameters", "_buffers", "_modules"):
            for key, value in self._fields(fields[group]).items():
                if value is not None and not (group == "_buffers" and key in hidden):
                    module[key] = self.convert(value)
        return module

    def _members(self, node: Call) -> list[Any]:
        given = node.args[0] if node.args and type(node.args[0]) in (list, tuple) else ()
        self._spend(len(given) + len(node.elements))
        return [*given, *node.elements]

    def _pairs(self, node: Call) -> list[tuple[Any, Any]]:
        flat = [node.items]
        match node.name, node.args:
            case "argparse.Namespace", _ if type(node.state) is Call:
                flat = [node.state.items]
            case "collections.Counter", (Call(items=items),):
                flat.insert(0, items)
            case "collections.OrderedDict", (list(pairs),):  # as Python 2 wrote it
                if not all(type(pair) in (list, tuple) and len(pair) == 2 for pair in pairs):
                    raise FormatError(
                        f"{self._label} holds a damaged OrderedDict. Download it again."
                    )
                flat[:0] = pairs
        self._spend(sum(map(len, flat)) // 2)
        return [pair for items in flat for pair in zip(items[::2], items[1::2], strict=True)]

    def _fields(self, state: Any) -> dict[str, Any]:
        """The attributes in an object's state, not yet converted."""
        parts = state if type(state) is tuple and len(state) == 2 else [state]  # a dict, and slots
        if not all(part is None or (type(part) is Call and part.name in _DICTS) for part in parts):
            return {}
        pairs = [pair for part in parts if part for pair in self._pairs(part)]
        keys = self._keys([key for key, _ in pairs])
        return dict(zip(keys, [value for _, value in pairs], strict=True))

    def _dict(self, pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
        keys = self._keys([key for key, _ in pairs])
        return {key: self.convert(value) for key, (_, value) in zip(keys, pairs, strict=True)}

    def _keys(self, nodes: list[Any]) -> list[Any]:
        keys = [self._key(node, [limits.KEY_PARTS]) for node in nodes]
        # Tuples can be chosen to share one hash, which makes a dict quadratic.
        hashes = Counter(hash(key) for key in keys if type(key) is tuple)
        if max(hashes.values(), default=0) > limits.EQUAL_HASHES:
            raise past_limit(self._label, f"{limits.EQUAL_HASHES} keys with one hash")
        return keys

    def _key(self, node: Any, parts: list[int]) -> Any:
        """A key that is quick to hash. `parts` counts down over a whole tuple."""
        parts[0] -= 1
        if parts[0] < 0:
            raise past_limit(self._label, f"{limits.KEY_PARTS} parts in a key")
        if type(node) is tuple:
            self._spend(4 * len(node))
            return tuple([self._key(part, parts) for part in node])
        if type(node) is Call:
            if numpy_kind(node) == "scalar":
                self._spend(32)
                return loading.read(self._builder.build(node, "a key")).item()
            node = self._builder.as_bytes(node) or Placeholder(node.name)
        if type(node) in (str, bytes) and len(node) > limits.KEY_LENGTH:
            raise past_limit(self._label, f"{limits.KEY_LENGTH:,} characters in a key")
        if type(node) is int and node.bit_length() > 64:
            raise past_limit(self._label, "64 bits in a key")
        return node if type(node) in _SCALARS or type(node) is Placeholder else Placeholder("a key")

    def _holds_tensor(self, root: Any) -> bool:
        seen = set()
        waiting = [root]
        while waiting:
            node = waiting.pop()
            if type(node) in _SCALARS or id(node) in seen or id(node) in self._tensorless:
                continue
            if is_torch_tensor(node):
                return True
            seen.add(id(node))
            parts: Iterable[Any] = node if type(node) in (list, tuple) else ()
            if type(node) is Call:
                parts = (node.args, node.state, node.items, node.elements)
            before = len(waiting)
            waiting += parts
            self._spend(len(waiting) - before)
        self._tensorless |= seen - {id(root)}  # the root may be a temporary, whose id is reused
        return False
