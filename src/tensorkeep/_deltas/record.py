"""A delta's record, and how its tensors are cut into blocks. docs/format.md has the layout."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any, NamedTuple

from .._core.errors import FormatError
from .._core.header import dtypes, records
from .._core.header.compact import METADATA
from .._core.header.dtypes import Shape, Spec
from .._core.messages import quoted

BLOCK_VALUES = 1 << 20
# The file's own tensors. The changes may be cut into several, which are numbered from 0.
BLOCKS, CHANGES = "blocks", "changes.{}"

Box = tuple[range, ...]


class Grid:
    """Cuts a shape into blocks: the largest runs of whole rows that have at most 2**20 values."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        room, block = BLOCK_VALUES, []
        for length in reversed(shape):
            block.append(max(1, min(length, room)))
            room = room // max(1, length)
        self.block = tuple(reversed(block))  # the shape of a full block
        self.counts = tuple([-(-n // step) for n, step in zip(shape, self.block, strict=True)])
        self.count = prod(self.counts)

    def touching(self, box: Box) -> Box:
        """The blocks that a box of values touches, as a box of the grid."""
        steps = zip(box, self.block, strict=True)
        return tuple([range(part.start // step, -(-part.stop // step)) for part, step in steps])

    def values_of(self, blocks: Box) -> Box:
        axes = zip(blocks, self.block, self.shape, strict=True)
        return tuple([range(r.start * step, min(n, r.stop * step)) for r, step, n in axes])

    def number(self, place: Shape) -> int:
        """A block's position in C order."""
        number = 0
        for index, count in zip(place, self.counts, strict=True):
            number = number * count + index
        return number

    def each(self, blocks: Box) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """Each block's number, and its index in an array that holds `values_of(blocks)`."""
        for place in product(*blocks):
            axes = zip(place, blocks, self.block, strict=True)
            index = [slice((i - r.start) * step, (i - r.start + 1) * step) for i, r, step in axes]
            yield self.number(place), (*index, ...)


class Record(NamedTuple):
    """The new checkpoint, but for its values and its tree."""

    tensors: dict[str, Spec]  # those that have blocks, in the order of the blocks
    aliases: dict[str, str]
    dropped: list[str]  # the base's names that it lacks
    metadata: dict[str, str]

    def names(self) -> list[str]:
        return [*self.tensors, *self.aliases]

    def encode(self) -> str:
        tensors = {name: [spec.element.code, spec.shape] for name, spec in self.tensors.items()}
        others = {"aliases": self.aliases, "dropped": self.dropped, "metadata": self.metadata}
        return records.encode(records.DELTA, tensors, 1, {k: v for k, v in others.items() if v})


def decode(fields: dict[str, Any], label: str) -> Record:
    tensors, aliases = fields["tensors"], fields.get("aliases", {})
    dropped, metadata = fields.get("dropped", []), fields.get("metadata", {})
    if {type(tensors), type(aliases), type(metadata)} != {dict} or type(dropped) is not list:
        raise damaged(label, "has a field of the wrong type")
    if {*map(type, [*aliases.values(), *dropped, *metadata.values()])} - {str}:
        raise damaged(label, "has a name or a metadata value that is not text")
    if METADATA in tensors or METADATA in aliases:
        raise damaged(label, f"has the name {METADATA!r}")
    if any(key.startswith(records.PREFIX) for key in metadata):
        raise damaged(label, "has a reserved metadata key")
    for name, target in aliases.items():
        if name in tensors or target not in tensors:
            raise damaged(label, f"ties {quoted(name)} to {quoted(target)}, which cannot be")
    specs = {name: _spec(entry, name, label) for name, entry in tensors.items()}
    return Record(specs, aliases, dropped, metadata)


def _spec(entry: Any, name: str, label: str) -> Spec:
    is_pair = type(entry) is list and len(entry) == 2 and type(entry[0]) is str
    element = dtypes.BY_CODE.get(entry[0]) if is_pair else None
    problem = dtypes.shape_problem(entry[1], element) if element else "has no known dtype"
    if problem or not element:
        raise damaged(label, f"describes a tensor {quoted(name)} that {problem}")
    return Spec(element, tuple(entry[1]))


def damaged(label: str, problem: str) -> FormatError:
    return FormatError(f"The delta {label} {problem}. It is damaged: get another copy.")
