"""The table of one safetensors file, which makes a tensor only when it is asked for one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from tensorkeep.format.dtypes import BY_CODE, Array, Spec
from tensorkeep.format.header import Header
from tensorkeep.format.records import Alias
from tensorkeep.storage.source import Source
from tensorkeep.tensor.checksum import Checksum
from tensorkeep.tensor.stored import Stored
from tensorkeep.tensor.table import Entry, Table, fill_all, read_all

_WINDOW = 128 << 10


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
        if any(spec.type.bits < 8 for spec in set(header.specs)):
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
    make = np.ndarray
    return [
        make(spec.shape, spec.dtype, data, begin) for spec, begin in zip(specs, begins, strict=True)
    ]


def copies(source: Source, start: int, specs: list[Spec], begins: list[int]) -> list[Array]:
    """`begins` must rise. Small tensors come out of one read of their neighbourhood."""
    arrays = []
    large = []
    make = np.ndarray
    window, low, high = None, 0, -1
    end = begins[-1] + specs[-1].nbytes if specs else 0
    for spec, begin in zip(specs, begins, strict=True):
        if spec.nbytes >= _WINDOW // 4:
            array = np.empty(spec.shape, spec.dtype)
            large.append((source, start + begin, array))
        else:
            if begin + spec.nbytes > high:
                low, high = begin, min(end, begin + _WINDOW)
                window = source.fetch(start + low, high - low)
            array = make(spec.shape, spec.dtype, window, begin - low).copy()
        arrays.append(array)
    fill_all(large)
    if source.mode == "view":
        for array in arrays:
            array.setflags(write=False)
    return arrays
