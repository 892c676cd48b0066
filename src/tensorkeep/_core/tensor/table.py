"""`Table`: an immutable, ordered mapping from names to lazy tensors.

A Python object for each tensor would cost more than a whole load. So a table is held as columns,
in which a tensor of a safetensors file is only a `FileData` and an offset, and it makes a `Tensor`
when one is asked for. The columns are private to this package. Others use:

    names, specs, source_names   a list of each, in the rows' order
    table[name], tensor_at(row)  one entry, or one tensor
    take(rows, names)            some rows, perhaps under new names
    join(tables)                 the rows of all, whose names must differ
    replace(changes)             a few names changed, at the cost of a few names
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain
from operator import add, attrgetter, iadd, or_
from typing import Any, NamedTuple

import numpy as np

from ..concurrency import CALLERS_MEMORY
from ..errors import public
from ..header.compact import NBYTES
from ..header.dtypes import Array, Shape, Spec
from ..header.records import Alias
from ..messages import quoted, suggestion
from ..storage.source import Source
from .base import Tensor, graph_of
from .checksum import Checksum
from .derived import Guarded
from .stored import InMemory, Stored, key_of_bytes

_OWNS_DATA = attrgetter("flags.owndata")


@public
@dataclass(frozen=True)
class TensorInfo:
    """What is known of a tensor without reading it.

    Attributes
    ----------
    dtype : numpy.dtype
        The dtype that a numpy read gives.
    code : str
        The safetensors name of that dtype, such as "BF16".
    shape : tuple of int
        The number of values along each axis.
    nbytes : int
        Its size as a file stores it.
    source_name : str
        Its name when it was opened. After `concat`, the parts' names joined with "+".
    """

    dtype: np.dtype[Any]
    code: str
    shape: Shape
    nbytes: int
    source_name: str


class Entry(NamedTuple):
    tensor: Tensor
    source_name: str

    def info(self) -> TensorInfo:
        spec = self.tensor.spec
        return TensorInfo(spec.dtype, spec.element.code, spec.shape, spec.nbytes, self.source_name)

    def holding(self, tensor: Tensor) -> Entry:
        return Entry(tensor, self.source_name)


class FileData:
    """The data of one safetensors file, from `start`. `copy` and `verify` are as in `Guarded`."""

    __slots__ = ("checksums", "copy", "source", "start", "verify")

    def __init__(self, source: Source, start: int) -> None:
        self.source = source
        self.start = start
        self.copy = self.verify = False
        # By offset and size: the name and digest, and from their first use the Checksum.
        self.checksums: dict[tuple[int, int], Any] = {}

    def record_checksum(self, name: str, offset: int, size: int, digest: str) -> None:
        self.checksums[offset, size] = name, digest

    def guarded(self, copy: bool, verify: bool) -> FileData:
        data = FileData(self.source, self.start)
        data.checksums = self.checksums
        data.copy, data.verify = (
            copy or self.copy,
            (verify and bool(self.checksums)) or self.verify,
        )
        return data

    def copies_are_read_only(self) -> bool:
        return self.source.mode == "view" and not self.copy

    def checksum(self, offset: int, size: int) -> Checksum | None:
        known = self.checksums.get((offset, size))
        if type(known) is tuple:
            known = Checksum(known[0], self.source, self.start + offset, size, known[1])
            self.checksums[offset, size] = known
        return known

    def stored(self, offset: int, spec: Spec) -> Stored:
        checksum = self.checksum(offset, spec.nbytes)
        return Stored(self.source, self.start + offset, spec, checksum=checksum)

    def tensor(self, offset: int, spec: Spec) -> Tensor:
        tensor = self.stored(offset, spec)
        return Guarded(tensor, self.copy, self.verify) if self.copy or self.verify else tensor


# On its way to a file, a caller's native-order array is an item as it is.
Item = FileData | Tensor | Array


class Columns(NamedTuple):
    names: list[str]
    specs: list[Spec]
    items: list[Any]  # each an `Item`
    offsets: list[int]  # in a FileData
    source_names: list[str]


Row = tuple[str, Spec, Item, int, str]  # one of each column
Entries = Mapping[str, Entry]
# Name -> what stands in its place: no entry, one or several.
Changes = Mapping[str, Sequence[tuple[str, Entry]]]
# Sorts a row among the others: a position, then a position among those that replaced it, and so on.
_Rank = tuple[int, ...]
_Edits = dict[str, tuple[_Rank, Row] | None]


class Table(Entries):
    is_untied = False  # True once it is known that no two rows have one key
    _rows: dict[str, int] | None = None

    def __init__(self, columns: Columns, is_untied: bool = False) -> None:
        self.columns = columns
        self.is_untied = is_untied

    @staticmethod
    def of(entries: Entries) -> Table:
        return _of_rows([_row(name, entry) for name, entry in entries.items()])

    @staticmethod
    def of_tensors(tensors: Mapping[str, Tensor]) -> Table:
        return _of_rows([(name, tensor.spec, tensor, 0, name) for name, tensor in tensors.items()])

    @staticmethod
    def of_items(names: list[str], specs: list[Spec], items: list[Any]) -> Table:
        """Each item is a `Tensor`, or a native-order numpy array, which then needs no object."""
        return Table(Columns(names, specs, items, [0] * len(names), names))

    @staticmethod
    def of_file(
        data: FileData, names: list[str], specs: list[Spec], offsets: list[int], is_untied: bool
    ) -> Table:
        return Table(Columns(names, specs, [data] * len(names), offsets, names), is_untied)

    def with_aliases(self, aliases: Mapping[str, Alias]) -> Table:
        """One file's table, with a row at the end for each alias that its record names."""
        columns = self.take([self.rows[alias.target] for alias in aliases.values()]).columns
        for row, (name, (_, view)) in enumerate(aliases.items()):
            columns.names[row] = columns.source_names[row] = name
            if view is not None:
                base = columns.items[row].stored(columns.offsets[row], columns.specs[row])
                columns.items[row] = base.recorded_view(view)
                columns.specs[row] = columns.items[row].spec
        return Table(Columns._make(map(add, self.columns, columns)))

    @property
    def names(self) -> list[str]:
        return self.columns.names

    @property
    def specs(self) -> list[Spec]:
        return self.columns.specs

    @property
    def source_names(self) -> list[str]:
        return self.columns.source_names

    @property
    def nbytes(self) -> int:
        """The bytes that a file would store for all the rows."""
        return sum(map(NBYTES, self.columns.specs))

    @property
    def rows(self) -> dict[str, int]:
        if self._rows is None:
            names = self.columns.names
            self._rows = dict(zip(names, range(len(names)), strict=True))
        return self._rows

    def tensor_at(self, row: int) -> Tensor:
        return _entry(self._row_at(row)).tensor

    def _row_at(self, row: int) -> Row:
        names, specs, items, offsets, source_names = self.columns
        return names[row], specs[row], items[row], offsets[row], source_names[row]

    def _find(self, name: str) -> tuple[_Rank, Row] | None:
        row = self.rows.get(name)
        return None if row is None else ((row,), self._row_at(row))

    def __getitem__(self, name: str) -> Entry:
        found = self._find(name)
        if found is None:
            raise KeyError(name)
        return _entry(found[1])

    def __contains__(self, name: Any) -> bool:
        return self._find(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns.names)

    def __len__(self) -> int:
        return len(self.columns.names)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (list(graph_of(*self.objects())), self.columns)

    def objects(self) -> list[Tensor]:
        """The rows that are `Tensor` objects. The others are plain arrays and bytes of files."""
        return [item for item in self.columns.items if isinstance(item, Tensor)]

    def take(self, rows: Sequence[int] | None, names: list[str] | None = None) -> Table:
        columns = self.columns
        if rows is not None:
            columns = Columns._make([[column[row] for row in rows] for column in columns])
        is_untied = self.is_untied and (rows is None or len(set(rows)) == len(rows))
        return Table(columns if names is None else Columns(names, *columns[1:]), is_untied)

    @staticmethod
    def join(tables: Sequence[Table]) -> Table:
        sizes = list(map(len, tables))
        largest = sizes.index(max(sizes)) if tables else 0
        if not tables or sizes[largest] < 8 * (sum(sizes) - sizes[largest]):
            parts = [[table.columns[i] for table in tables] for i in range(len(Columns._fields))]
            return Table(Columns._make([reduce(iadd, column, []) for column in parts]))
        before, after = (
            [row for table in side for row in zip(*table.columns, strict=True)]
            for side in (tables[:largest], tables[largest + 1 :])
        )
        return _Edited(tables[largest], {}, before, after) if before or after else tables[largest]

    def replace(self, changes: Changes, added: Sequence[tuple[str, Entry]] = ()) -> Table:
        """`added` goes at the end. A new name that another has too raises `ValueError`."""
        new: dict[str, str] = {}
        for name, entry in chain(*changes.values(), added):
            if not isinstance(name, str):
                raise TypeError(
                    f"The new name of {quoted(entry.source_name)} is {quoted(name)}, not a string."
                )
            if name in new or (name in self and name not in changes):
                other = new[name] if name in new else self[name].source_name
                raise collision(name, other, entry.source_name)
            new[name] = entry.source_name
        edits: _Edits = dict.fromkeys(changes)
        for old, pairs in changes.items():
            found = self._find(old)
            assert found
            for i, (name, entry) in enumerate(pairs):
                edits[name] = (*found[0], i) if len(pairs) > 1 else found[0], _row(name, entry)
        return _Edited(self, edits, [], [_row(*pair) for pair in added]) if edits or added else self

    def guarded(self, copy: bool, verify: bool) -> Table:
        """Every tensor as `Guarded` would make it."""
        made = {
            item: item.guarded(copy, verify)
            if type(item) is FileData
            else Guarded(item, copy, verify)
            for item in set(self.columns.items)
            if type(item) is FileData or item.spec.element.bits
        }
        items = list(map(made.get, self.columns.items, self.columns.items))
        return Table(self.columns._replace(items=items), self.is_untied)

    def needs(self) -> int:
        """The needs of all the rows together."""
        items = self.columns.items
        return reduce(or_, map(_needs, dict(zip(map(id, items), items, strict=True)).values()), 0)

    def needs_by_row(self) -> list[int]:
        return list(map(_needs, self.columns.items))

    def keys_by_row(self) -> list[Hashable]:
        keys = []
        for name, spec, item, offset, _ in zip(*self.columns, strict=True):
            if type(item) is FileData:
                keys.append(key_of_bytes(item.source, item.start + offset, spec))
            elif isinstance(item, Tensor):
                keys.append(item.key())
            else:
                keys.append(InMemory(item, name).key())
        return keys

    def surely_untied(self) -> bool:
        """The fast path: plain arrays, or bytes of files, that all start at different places."""
        items, offsets = self.columns.items, self.columns.offsets
        kinds = set(map(type, items))
        if kinds == {np.ndarray}:
            # Arrays that own their memory share none, and an id costs far less than an address.
            if all(map(_OWNS_DATA, items)):
                return len(set(map(id, items))) == len(items)
            return len({array.ctypes.data for array in items}) == len(items)
        if kinds != {FileData}:
            return False
        files = set(items)
        if len(files) > 1:
            # Two offsets that met by chance would only send us the slow way.
            bases = {data: id(data.source) % 65521 << 44 for data in files}
            offsets = list(map(add, map(bases.get, items), offsets))
        return len(set(offsets)) == len(items)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: spec.shape for name, spec in zip(self.names, self.specs, strict=True)}

    def aliases(self, views: bool = True) -> dict[str, str]:
        """Name -> the first name of the same tensor, or of the tensor it is a recorded view of."""
        if self.is_untied or self.surely_untied():
            self.is_untied = True
            return {}
        names, specs, items, _, _ = self.columns
        rows = [
            (name, key, item.view_of() if views and isinstance(item, Tensor) else None)
            for name, spec, item, key in zip(names, specs, items, self.keys_by_row(), strict=True)
            if spec.size
        ]
        firsts = {key: name for name, key, view in reversed(rows) if view is None}
        targets = [
            (name, firsts[view[0]] if view and view[0] in firsts else firsts.setdefault(key, name))
            for name, key, view in rows
        ]
        return {name: target for name, target in targets if name != target}

    def without(self, names: Mapping[str, Any] | set[str]) -> Table:
        if not names:
            return self
        return self.take([row for row, name in enumerate(self) if name not in names])

    def aliases_last(self) -> Table:
        aliases = self.aliases()
        if not aliases:
            return self
        names = self.columns.names
        return self.take(sorted(range(len(names)), key=lambda row: names[row] in aliases))


class _Edited(Table):
    """A table and the edits to it, which become columns only when something needs all the rows.

    Edits are kept in layers that at least halve in size, so a chain of n costs n log n.
    """

    def __init__(self, table: Table, edits: _Edits, before: list[Row], after: list[Row]) -> None:
        self._base: Table = table
        layers: tuple[_Edits, ...] = ()
        low, high = 0, len(table)
        if isinstance(table, _Edited):
            self._base, layers, (low, high) = table._base, table._layers, table._ends
        change = sum([(row is not None) - (name in table) for name, row in edits.items()])
        self._length = len(table) + change + len(before) + len(after)
        self._ends: tuple[int, int] = low - len(before), high + len(after)
        for start, rows in ((low - len(before), before), (high, after)):
            edits.update({row[0]: ((start + i,), row) for i, row in enumerate(rows)})
        while layers and len(layers[0]) <= 2 * len(edits):
            edits, layers = layers[0] | edits, layers[1:]
        self._layers: tuple[_Edits, ...] = (edits, *layers)  # the newest first

    def __len__(self) -> int:
        return self._length

    def _find(self, name: str) -> tuple[_Rank, Row] | None:
        for layer in self._layers:
            if name in layer:
                return layer[name]
        return self._base._find(name)

    @cached_property
    def columns(self) -> Columns:  # type: ignore[override]
        edits: _Edits = {}
        for layer in reversed(self._layers):
            edits.update(layer)
        rows = zip(*self._base.columns, strict=True)
        ranked: list[Any] = [((i,), row) for i, row in enumerate(rows) if row[0] not in edits]
        ranked += [edit for edit in edits.values() if edit]
        ranked.sort(key=lambda pair: pair[0])
        return _of_rows([row for _, row in ranked]).columns


def _needs(item: Item) -> int:
    if isinstance(item, np.ndarray):
        return CALLERS_MEMORY
    return item.source.needs if isinstance(item, FileData) else item.needs


def _of_rows(rows: Sequence[Row]) -> Table:
    return Table(Columns._make([[row[i] for row in rows] for i in range(len(Columns._fields))]))


def _row(name: str, entry: Entry) -> Row:
    return name, entry.tensor.spec, entry.tensor, 0, entry.source_name


def _entry(row: Row) -> Entry:
    name, spec, item, offset, source_name = row
    if isinstance(item, FileData):
        return Entry(item.tensor(offset, spec), source_name)
    return Entry(item if isinstance(item, Tensor) else InMemory(item, name), source_name)


def _unpickled(tensors: Iterable[Tensor], columns: Columns) -> Table:
    return Table(columns)


def collision(name: str, first: str, second: str) -> ValueError:
    return ValueError(
        f"The tensors from {quoted(first)} and {quoted(second)} would collide: both would be named "
        f"{quoted(name)}. Give one another name, or leave it out."
    )


def entry_of(entries: Entries, name: str) -> Entry:
    try:
        return entries[name]
    except KeyError:
        raise KeyError(
            f"There is no tensor {quoted(name)}.{suggestion(str(name), entries)}"
        ) from None


Pattern = str | re.Pattern[str]
Where = Pattern | Callable[[str, TensorInfo], object] | None

Rule = tuple[Pattern, str | Callable[[re.Match[str]], str]] | Callable[[str], str]
