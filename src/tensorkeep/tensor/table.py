"""Tables of tensors by name: their ties, and reading them all."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorkeep.errors import quoted, suggestion
from tensorkeep.format.dtypes import Array, Shape
from tensorkeep.storage import threads
from tensorkeep.storage.source import CHUNK_BYTES, Source
from tensorkeep.tensor.base import Tensor, strided
from tensorkeep.tensor.stored import Stored

# At least this many threads read, to keep a disk's queue full when the cache is cold.
_READERS = 4


@dataclass(frozen=True)
class TensorInfo:
    """What is known of a tensor without reading it."""

    dtype: np.dtype[Any]
    code: str  # the format's name for the dtype, such as "BF16"
    shape: Shape
    nbytes: int  # as a file stores it
    source_name: str  # its name when it was opened


class Entry(NamedTuple):
    tensor: Tensor
    source_name: str

    def info(self) -> TensorInfo:
        spec = self.tensor.spec
        return TensorInfo(spec.dtype, spec.type.code, spec.shape, spec.nbytes, self.source_name)

    def holding(self, tensor: Tensor) -> Entry:
        return Entry(tensor, self.source_name)


Entries = Mapping[str, Entry]


class Table(Entries):
    """An immutable mapping of entries. A subclass may make them on demand."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def aliases(self) -> dict[str, str]:
        """Name -> the first name of the same tensor, or of the tensor it is a recorded view of."""
        firsts: dict[Hashable, str] = {}
        tensors = [(name, entry.tensor) for name, entry in self.items() if entry.tensor.spec.size]
        views = [(name, tensor, tensor.view_of()) for name, tensor in tensors]
        for name, tensor, view in views:
            if view is None:
                firsts.setdefault(tensor.key(), name)
        targets = {
            name: (
                firsts[view[0]]
                if view and view[0] in firsts
                else firsts.setdefault(tensor.key(), name)
            )
            for name, tensor, view in views
        }
        return {name: target for name, target in targets.items() if name != target}

    def aliases_last(self) -> Table:
        aliases = self.aliases()
        return Table({name: self[name] for name in sorted(self, key=aliases.__contains__)})

    def arrays(self) -> dict[str, Array]:
        """Every tensor's values, with each alias sharing its target's memory."""
        aliases = self.aliases()
        stored = {name: entry.tensor for name, entry in self.items() if name not in aliases}
        arrays = dict(zip(stored, read_all(list(stored.values())), strict=True))
        self.add_aliases(arrays, aliases)
        return {name: arrays[name] for name in self} if aliases else arrays

    def add_aliases(self, arrays: dict[str, Array], aliases: dict[str, str]) -> None:
        for name, target in aliases.items():
            tensor, array = self[name].tensor, arrays[target]
            view = tensor.view_of()
            if view and view[0] == self[target].tensor.key():
                array = strided(array, *view[1])
            arrays[name] = array


def entry_of(entries: Entries, name: str) -> Entry:
    try:
        return entries[name]
    except KeyError:
        raise KeyError(
            f"There is no tensor {quoted(name)}.{suggestion(str(name), entries)}"
        ) from None


def read_all(tensors: list[Tensor]) -> list[Array]:
    """`[t.array() for t in tensors]`, with large plain reads spread over threads."""
    arrays = []
    large = []
    for tensor in tensors:
        if isinstance(tensor, Stored) and (plain := _large_plain_read(tensor)):
            arrays.append(np.empty(tensor.shape, tensor.dtype))
            large.append((tensor.source, plain[0], arrays[-1:]))
        else:
            arrays.append(tensor.array())
    fill_all(large)
    return arrays


def fill_all(reads: list[tuple[Source, int, list[Array]]]) -> None:
    """Fill each run of C-order arrays from its source and offset."""
    jobs = []
    for source, start, run in reads:
        if run[0].nbytes > CHUNK_BYTES:  # such an array is alone in its run
            data = run[0].reshape(-1).view(np.uint8)
            jobs += [
                (source, start + i, [data[i : i + CHUNK_BYTES]])
                for i in range(0, data.size, CHUNK_BYTES)
            ]
        else:
            jobs.append((source, start, run))
    if len(jobs) > 1 and all(source.parallel for source, _, _ in jobs):
        threads.for_each(
            lambda job: job[0].scatter(job[1], job[2]), jobs, max(_READERS, threads.cores())
        )
    else:
        for source, start, run in jobs:
            source.scatter(start, run)
    for source, _, run in reads:
        if source.mode == "view":  # a copy that stands in for a view is read-only too
            for array in run:
                array.setflags(write=False)


def _large_plain_read(tensor: Stored) -> tuple[int, int] | None:
    spec = tensor.spec
    worth_it = tensor.source.parallel and spec.nbytes >= 1 << 17 and spec.type.bits >= 8
    return tensor.byte_range() if worth_it else None
