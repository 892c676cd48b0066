"""The table of one safetensors file, which makes a tensor only when it is asked for one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import numpy as np

from tensorkeep.format.dtypes import BY_CODE, PACKED, Array, Spec
from tensorkeep.format.header import Header
from tensorkeep.format.records import Alias
from tensorkeep.storage.source import CHUNK_BYTES, Source
from tensorkeep.tensor.checksum import Checksum
from tensorkeep.tensor.stored import Stored
from tensorkeep.tensor.table import Entry, Table, fill_all, read_all

_TYPE, _DTYPE, _SHAPE = attrgetter("type"), attrgetter("dtype"), attrgetter("shape")
_MOST_BUFFERS = 1024  # that one preadv takes


class ColumnTable(Table):
    def __init__(self, source: Source, header: Header) -> None:
        self.source = source
        self.header = header
        # The reader fills these two in, from the file's records.
        self.recorded = {name: Alias(target) for name, target in header.shared.items()}
        self.digests: dict[str, str] | None = None
        self._checksums: dict[str, Checksum] = {}

    @cached_property
    def rows(self) -> dict[str, int]:
        return dict(zip(self.header.names, range(len(self.header.names)), strict=True))

    def stored(self, name: str) -> Stored:
        header, row = self.header, self.rows[name]
        start, spec = header.data_start + header.begins[row], header.specs[row]
        checksum = None
        if self.digests and name in self.digests:
            # Kept, so that a tensor that has passed is not hashed again.
            checksum = Checksum(name, self.source, start, spec.nbytes, self.digests[name])
            checksum = self._checksums.setdefault(name, checksum)
        return Stored(self.source, start, spec, checksum=checksum)

    def __getitem__(self, name: str) -> Entry:
        target, view = self.recorded.get(name) or (name, None)
        tensor = self.stored(target)
        return Entry(tensor if view is None else tensor.recorded_view(view), name)

    def __iter__(self) -> Iterator[str]:
        return chain(self.header.names, self.recorded)

    def __len__(self) -> int:
        return len(self.header.names) + len(self.recorded)

    def aliases(self) -> dict[str, str]:
        return {name: alias.target for name, alias in self.recorded.items()}

    def arrays(self) -> dict[str, Array]:
        names = self.header.names
        header, source = self.header, self.source
        if not PACKED.isdisjoint(map(_TYPE, header.specs)):
            stored = read_all([self.stored(name) for name in names])
        elif (data := source.view(header.data_start, source.size - header.data_start)) is not None:
            stored = views(data, header.specs, header.begins)
        else:
            stored = copies(source, header.data_start, header.specs, header.begins)
        arrays = dict(zip(names, stored, strict=True))
        if self.recorded:
            self.add_aliases(arrays, self.aliases())
        return arrays

    def copy_of(self, name: str) -> Array:
        header, row = self.header, self.rows[name]
        if header.specs[row].type.bits < 8:
            return self.stored(name).copy()
        return copies(self.source, header.data_start, [header.specs[row]], [header.begins[row]])[0]

    def raw_copies(self, rows: Sequence[int]) -> list[Array]:
        header = self.header
        specs = [Spec(BY_CODE["U8"], (header.specs[row].nbytes,)) for row in rows]
        return copies(self.source, header.data_start, specs, [header.begins[row] for row in rows])


# Two fast paths: arrays straight from the columns, with no other object for each tensor.
# Their plain twin is `Stored.array`. Neither takes F4 or F6.


def views(data: Array, specs: list[Spec], begins: list[int]) -> list[Array]:
    make: Any = np.ndarray
    return list(map(make, map(_SHAPE, specs), map(_DTYPE, specs), repeat(data), begins))


def copies(source: Source, start: int, specs: list[Spec], begins: list[int]) -> list[Array]:
    """Each run of neighbouring tensors is filled by one scattering read."""
    arrays: list[Array] = list(map(np.empty, map(_SHAPE, specs), map(_DTYPE, specs)))
    reads: list[tuple[Source, int, list[Array]]] = []
    run: list[Array] = []
    end = limit = -1
    for array, spec, begin in zip(arrays, specs, begins, strict=True):
        if begin != end or begin + spec.nbytes > limit or len(run) == _MOST_BUFFERS:
            run, limit = [], begin + CHUNK_BYTES
            reads.append((source, start + begin, run))
        run.append(array)
        end = begin + spec.nbytes
    fill_all(reads)
    return arrays
