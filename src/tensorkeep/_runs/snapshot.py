"""A copy of all that a planned save will read, so that the caller may change its tensors."""

from __future__ import annotations

from contextlib import suppress
from itertools import accumulate

import numpy as np

from .._core.concurrency import capped
from .._core.header.dtypes import Array
from .._core.storage.sinks import MemorySink
from .._core.storage.source import Buffer
from .._core.tensor.table import FileData, Table
from .._core.tensor.transfer import check, required_checksums, transfer
from .._core.tensor.user_code import SharedResults, sharing
from .._core.writer.emitting import IntoSink
from .._core.writer.intake import Watch
from .._core.writer.prepared import Prepared


def take(prepared: Prepared, spare: list[Array]) -> Array:
    """Make `prepared` read from a copy, and return that memory. It is `spare`'s if that will do.

    Ties and views are in the headers by now, so only what is stored is copied.
    """
    tables = prepared.held()
    size = sum([table.nbytes for table in tables])
    memory = np.empty(0, np.uint8)
    with suppress(IndexError):
        memory = spare.pop()
    spare.clear()
    if memory.size < size:
        del memory  # the old goes before the new comes
        memory = np.empty(size, np.uint8)
    start, copies, watch = 0, [], Watch(tables)
    results = SharedResults([tensor for table in tables for tensor in table.objects()])
    with capped(prepared.options.threads), sharing(results):
        for table in tables:
            *offsets, stop = accumulate([spec.nbytes for spec in table.specs], initial=0)
            part = memory[start : start + stop]
            if prepared.options.checksums:  # they must not bless damage
                tensors = map(table.tensor_at, range(len(table)))
                check([c for held in tensors for c in required_checksums(held, every=True)])
            transfer(table, IntoSink(MemorySink(part), 0))
            # A source for each, since an executor pickles it into that file's task.
            data = FileData(Buffer(part, "view"), 0)
            copies.append(Table.of_file(data, table.names, table.specs, offsets, False))
            start += stop
    watch.check()
    prepared.hold(copies)
    return memory
