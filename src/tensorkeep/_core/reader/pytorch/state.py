"""From a PyTorch file's object to named tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ...errors import FormatError, UnsupportedError
from ...header import limits, skeleton
from ...header import notes as noting
from ...messages import advice, quoted
from ...options import OpenOptions
from ...storage.source import Source
from ...tensor.base import Tensor, Unreadable
from ...tensor.contents import Contents, Origin
from ...tensor.nesting import Nesting
from ...tensor.table import Entry, Table
from .. import sniff
from ..sniff import Probe
from ..subtree import descend
from . import containers
from .objects import (
    PickledModule,
    Placeholder,
    Simplifier,
    UnbuiltTensor,
    past_limit,
)
from .tensors import Builder, is_torch_tensor, objects_in


def read(probe: Probe, options: OpenOptions, origin: Origin) -> Contents:
    source = probe.source
    if probe.members:
        container = containers.read_zip(source, probe.members, options.verify is not False)
    elif probe.container == "legacy":
        container = containers.read_legacy(source, options.strict)
    else:
        container = containers.read_bare(source, options.strict)
    tree, entries, has_torch, notes = describe(source, container, options.root)
    if not entries and not options.root:
        _check_has_weights(probe, container)
    # transformers 4 refuses a file without this metadata.
    metadata = {"format": "pt"} if has_torch or probe.container != "pickle" else {}
    origin = origin
    nesting = Nesting(lambda: tree, None, notes=lambda: notes)
    contents = Contents(Table.of(entries).aliases_last(), metadata, origin, nesting)
    contents.is_rooted = True
    return contents


def describe(
    source: Source, container: containers.Container, root: tuple[Any, ...], path: str | None = None
) -> tuple[Any, dict[str, Entry], bool, noting.Notes]:
    """The object at `root`: its skeleton, its tensors, whether any is torch's, and its notes."""
    builder = Builder(source, container)
    objects = objects_in(container.value)  # as np.save wraps a dict
    simplifier = Simplifier(builder, source.label)
    value = simplifier.convert(container.value if objects is None else objects)
    is_zero = type(value) is dict and "param_shapes" in value and "module" in value
    partitioned = _partitioned_by_zero(value) if is_zero else set()
    for key in root:
        value = descend(value, key, source.label, _children)
    _measure(value, {}, source.label)
    namer = _Namer(builder, source.label, simplifier.versions, partitioned)
    tree = namer.name(value, path)
    distinct = {tensor.key(): tensor.spec.nbytes for tensor in namer.tensors.values()}
    limits.check_expansion(sum(distinct.values()), source.size, source.label)
    return tree, namer.entries, builder.has_torch, namer.notes


def _partitioned_by_zero(state: dict[Any, Any]) -> set[UnbuiltTensor]:
    """The parameters in DeepSpeed's model states. ZeRO stage 3 leaves them empty there."""
    module, buffers = state["module"], state.get("buffer_names")
    buffers = {name for name in buffers if type(name) is str} if type(buffers) is list else set()
    pairs = module.items() if isinstance(module, dict) else ()
    return {
        tensor
        for name, tensor in pairs
        if isinstance(tensor, UnbuiltTensor) and name not in buffers
    }


def _check_has_weights(probe: Probe, container: containers.Container) -> None:
    label = probe.source.label
    if probe.container == "pickle":
        is_listing = getattr(container.value, "name", "").endswith("checkpoint.metadata.Metadata")
        raise FormatError(
            f"{label} only lists the pieces of a distributed checkpoint. Open its folder."
            if is_listing
            else f"{label} is a plain pickle with no tensors or arrays in its dicts and lists. If "
            "you trust it, load it with the library that made it, and save the arrays from there."
        )
    if container.script is not None and any("/constants/" in name for name in probe.members or ()):
        raise UnsupportedError(
            f"{label} is a frozen TorchScript module, whose weights are nameless constants of its "
            "program. Save the module before torch.jit.freeze, or save its state_dict()."
        )


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    return value.items() if isinstance(value, PickledModule) else skeleton.children(value)


def _measure(
    value: Any, known: dict[int, tuple[int, int, int]], label: str, depth: int = 0
) -> tuple[int, int, int]:
    """The nodes, name characters and levels below `value`, without visiting shared parts twice."""
    if id(value) not in known:
        nodes = characters = levels = 0
        if depth <= limits.TREE_DEPTH:
            for key, child in _children(value) or ():
                below = (
                    _measure(child, known, label, depth + 1)
                    if isinstance(child, (dict, list, tuple))
                    else (0, 0, 0)
                )
                nodes += below[0] + 1
                characters += below[1] + (below[0] + 1) * (len(str(key)) + 1)
                levels = max(levels, below[2] + 1)
                if characters > limits.TREE_NAME_CHARACTERS:
                    break
        known[id(value)] = nodes, characters, levels
    nodes, characters, levels = known[id(value)]
    for count, limit, what in (
        (depth + levels, limits.TREE_DEPTH, "levels"),
        (nodes, limits.TREE_NODES, "nodes"),
        (characters, limits.TREE_NAME_CHARACTERS, "characters in all names"),
    ):
        if count > limit:
            raise past_limit(label, f"{limit:,} {what}")
    return nodes, characters, levels


def _state_dict(module: PickledModule, path: str | None = None) -> Iterator[tuple[str, Any]]:
    for key, value in module.items():
        if isinstance(value, PickledModule):
            yield from _state_dict(value, skeleton.join(path, key))
        else:
            yield skeleton.join(path, key), value


class _Namer:
    def __init__(
        self,
        builder: Builder,
        label: str,
        versions: dict[int, Any],
        partitioned: set[UnbuiltTensor],
    ) -> None:
        self.notes = noting.empty()
        self._versions = versions
        self._partitioned = partitioned
        self.entries: dict[str, Entry] = {}
        self.tensors: dict[UnbuiltTensor, Tensor] = {}
        self._builder = builder
        self._label = label

    def name(self, value: Any, path: str | None) -> Any:
        """The skeleton of `value`. Its tensors go into `entries`."""
        if isinstance(value, UnbuiltTensor):
            name, kind = (
                self._add(value, skeleton.name_at(path)),
                "scalar" if value.scalar else "tensor",
            )
            return skeleton.Slot(name, kind, "torch" if is_torch_tensor(value.node) else "numpy")
        if isinstance(value, PickledModule):
            return {
                key: self.name(child, skeleton.join(path, key)) for key, child in _state_dict(value)
            }
        children = skeleton.branches(value)
        if children is None:
            return value
        self.notes.add_versions(path, self._versions.pop(id(value), None))
        # A key that is an object has no text, so its position stands for it.
        parts = [
            (i if isinstance(key, Placeholder) else key, child)
            for i, (key, child) in enumerate(children)
        ]
        return skeleton.rebuilt(
            value, [self.name(child, skeleton.join(path, key)) for key, child in parts]
        )

    def _add(self, leaf: UnbuiltTensor, name: str) -> str:
        if name in self.entries:
            raise FormatError(
                f"{self._label} holds two tensors whose keys both join to the name {quoted(name)}. "
                f"Pick a part of the file with {advice('root=', '--root')}."
            )
        if leaf not in self.tensors:
            self.tensors[leaf] = self._builder.build(leaf.node, name)
            if leaf in self._partitioned and self.tensors[leaf].shape == (0,):
                self.tensors[leaf] = Unreadable(
                    f"{self._label} has no values for {quoted(name)}: it {sniff.DEEPSPEED}"
                )
        self.entries[name] = Entry(self.tensors[leaf], name)
        return name
