"""Loads tables and tensors as numpy arrays: views where possible, and otherwise by `transfer`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from ..concurrency import DISTANT, IN_ORDER, USER_CODE, VERIFY
from ..header.dtypes import Array, Shape, Spec, byteswapped
from ..storage.sinks import Chunk
from ..storage.source import CHUNK_BYTES, as_bytes
from .base import Reindex, Tensor, readable, strided
from .blocks import boxes_between, copy_into
from .checksum import Checksum
from .derived import Guarded, WithChecksum
from .table import FileData, Table
from .transfer import Job, Piece, Target, check, required_checksums, transfer
from .user_code import SharedResults, sharing

_ndarray: Any = np.ndarray
_empty = np.empty


class IntoArrays(Target):
    """A target that reads each row straight into a C-order array."""

    def __init__(self, arrays: Sequence[Array], packs: bool = False) -> None:
        self._arrays = arrays
        self.packs = packs

    def room(self, piece: Piece, position: int) -> Sequence[Array]:
        arrays = self._arrays[piece.row : piece.stop]
        if piece.size < arrays[0].nbytes:
            return [as_bytes(arrays[0])[piece.skip : piece.skip + piece.size]]
        return arrays


class IntoAnyArrays(IntoArrays):
    """The same for a caller's arrays, which may have any strides and byte order."""

    def room(self, piece: Piece, position: int) -> Sequence[Array] | None:  # type: ignore[override]
        arrays = self._arrays[piece.row : piece.stop]
        return super().room(piece, position) if all(map(_is_plain, arrays)) else None

    def put(self, job: Job, chunks: Sequence[Chunk]) -> None:
        data = np.concatenate([np.frombuffer(chunk, np.uint8) for chunk in chunks])
        for piece in job.pieces:
            if self.room(piece, 0) is None:
                for array in self._arrays[piece.row : piece.stop]:
                    size = min(piece.size, array.nbytes)
                    _assign(array, piece.skip // array.itemsize, data[:size])
                    data = data[size:]


def _is_plain(array: Array) -> bool:
    return bool(array.flags.c_contiguous and array.dtype.isnative)


def _assign(array: Array, start: int, data: Array) -> None:
    """Write values over those of `array` from `start`, counted in C order."""
    values = data.view(array.dtype)
    values = values if array.dtype.isnative else byteswapped(values)
    for box in boxes_between(array.shape, start, start + values.size):
        part = array[Reindex.box(box).slices()]
        copy_into(part, values[: part.size].reshape(part.shape))
        values = values[part.size :]


class _Stream(Target):
    packs = False

    def __init__(self, take: Callable[[Array], object]) -> None:
        self._take = take

    def put(self, job: Job, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            self._take(np.frombuffer(chunk, np.uint8))

    def is_ordered(self) -> bool:
        return True


class _Windows(dict[tuple[FileData, Spec], Array]):
    """Arrays whose item i is the tensor at byte i. Indexing takes half the time of constructing."""

    def __init__(self, datas: dict[FileData, memoryview]) -> None:
        self._datas = datas

    def __missing__(self, key: tuple[FileData, Spec]) -> Array:
        data, spec = self._datas[key[0]], key[1]
        strides = _ndarray(spec.shape, spec.dtype, data).strides
        shape = len(data) - spec.nbytes + 1, *spec.shape
        return self.setdefault(key, _ndarray(shape, spec.dtype, data, 0, (1, *strides)))


def stream(tensor: Tensor, take: Callable[[Array], object]) -> None:
    """Give `take` the values in C order, as flat blocks that are valid until it returns."""
    transfer(Table.of_tensors({"": tensor}), _Stream(lambda data: take(data.view(tensor.dtype))))


def load(
    table: Table,
    tensors_of: Callable[[Table], list[Any]] | None = None,
    part_of: Callable[[Any, int, Shape, Shape], Any] = strided,
) -> dict[str, Any]:
    """Every tensor's values, with each alias sharing its target's memory.

    A framework passes its own `arrays_of`, and its own `strided`, which may give None.
    """
    aliases = table.aliases()
    stored = table.without(aliases) if aliases else table
    if tensors_of is None:
        tensors_of, values = arrays_of, arrays_of(stored)
    else:
        with sharing(SharedResults(stored.objects())):  # a framework may take several transfers
            values = tensors_of(stored)
    arrays = dict(zip(stored.columns.names, values))  # noqa: B905
    if not aliases:
        return arrays
    for name, target in aliases.items():
        tensor, array = table[name].tensor, arrays[target]
        check(required_checksums(tensor))
        view = tensor.view_of()
        if view and view[0] == table[target].tensor.key():
            array = part_of(array, *view[1])
        arrays[name] = tensors_of(table.take([table.rows[name]]))[0] if array is None else array
    return {name: arrays[name] for name in table}


def arrays_of(table: Table) -> list[Array]:
    """A view for each row that has one, and else a copy."""
    for item in set(table.columns.items):
        if type(item) is not FileData or not (item.copy or item.source.mode == "copy"):
            break
    else:
        return copies_of(table)
    arrays, rows = views_of(table)
    if rows:
        rest = table.take(rows)
        for row, item, array in zip(rows, rest.columns.items, copies_of(rest), strict=True):
            array.setflags(write=not item.copies_are_read_only())
            arrays[row] = array
    return arrays


def views_of(table: Table) -> tuple[list[Any], Sequence[int]]:
    """Each row's view, or None where it has none; and the rows that have none."""
    _, specs, items, offsets, _ = table.columns
    datas = {}
    verifies = False
    for item in (holders := set(items)):
        if type(item) is FileData:
            verifies |= item.verify
            source = item.source
            data = None if item.copy else source.view(item.start, source.size - item.start)
            if data is not None:
                datas[item] = data.data  # numpy takes a memoryview sooner than an array
        else:
            verifies |= bool(item.needs & VERIFY)
    views = _alike_views(table, datas) if len(datas) == len(holders) else None
    rows: list[int] = []
    if views is None:
        views = []
        for spec, item, offset in zip(specs, items, offsets, strict=True):
            if item in datas and spec.element.bits >= 8:
                views.append(_ndarray(spec.shape, spec.dtype, datas[item], offset))
            else:
                views.append(None if type(item) is FileData else item.view())
        rows = [row for row, view in enumerate(views) if view is None]
    if verifies:
        lent = [table.tensor_at(row) for row, view in enumerate(views) if view is not None]
        check([checksum for tensor in lent for checksum in required_checksums(tensor)])
    return views, rows


def _alike_views(table: Table, datas: dict[FileData, memoryview]) -> list[Any] | None:
    """The fast path, for many tensors of few kinds. Its plain twin is `Stored.view`."""
    _, specs, items, offsets, _ = table.columns
    kinds = set(specs)
    if len(specs) <= 8 * len(kinds):
        return None
    # An index gives no view of a scalar, and numpy must be able to count a window's bytes.
    most = sys.maxsize // (max(map(len, datas.values())) + 1)
    if not all(spec.shape and 0 < spec.nbytes < most and spec.element.bits >= 8 for spec in kinds):
        return None
    windows: Any = map(_Windows(datas).__getitem__, zip(items, specs, strict=True))
    return list(map(getitem, windows, offsets))


def copies_of(table: Table) -> list[Array]:
    arrays = [_empty(spec.shape, spec.dtype) for spec in table.columns.specs]
    transfer(table, IntoArrays(arrays))
    return arrays


def read(tensor: Tensor) -> Array:
    """One tensor's values: a view where there can be one."""
    if not readable(tensor).needs & VERIFY:
        if (view := tensor.view()) is not None:
            return view
        plain = not tensor.needs & (USER_CODE | DISTANT | IN_ORDER)
        if plain and tensor.spec.size * tensor.width <= CHUNK_BYTES:  # it would be one piece
            out = np.empty(tensor.shape, tensor.dtype)
            tensor.read_into(out)
            out.setflags(write=not tensor.copies_are_read_only())
            return out
    return arrays_of(Table.of_tensors({"": tensor}))[0]


def read_briefly(tensor: Tensor) -> Array:
    """As `read`, for values that are done with by the time that the tensor is released."""
    values = tensor.borrow() if readable(tensor).copies_are_read_only() else None
    if values is None or values.flags.writeable:
        return read(tensor)
    check(required_checksums(tensor))
    return values


class EarlyReads:
    """Reads small tensors while a transform is set up, such as a LoRA's alpha.

    Those values end up inside an operation, where `inputs` does not lead. `informing` attaches
    their checksums to the result, so that damage to them is found when the result is checked.
    """

    def __init__(self) -> None:
        self._checksums: list[Checksum] = []

    def read(self, tensor: Tensor) -> Array:
        self._checksums += required_checksums(tensor, every=True)
        return np.array(read(tensor))

    def informing(self, result: Tensor) -> Tensor:
        return reduce(WithChecksum, self._checksums, result)


def read_bytes(tensor: Tensor) -> Array:
    """The bytes that a file would store."""
    if not tensor.spec.fills_bytes():
        raise ValueError(f"A tensor of {tensor.spec} does not fill whole bytes. Pad or cast it.")
    extent = tensor.extent()
    if extent and not (isinstance(tensor, Guarded) and tensor.copy):
        view = extent.source.view(extent.offset, extent.size)
        if view is not None:
            check(required_checksums(tensor))
            return view
    out = np.empty(tensor.spec.nbytes, np.uint8)
    transfer(Table.of_tensors({"": tensor}), IntoArrays([out], packs=True))
    return out
