"""Opens a delta, and applies it lazily to a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.checkpoint import Checkpoint, contents_of, options_of
from .._core.errors import ChecksumError, FormatError
from .._core.header.dtypes import U8, Array, Spec
from .._core.messages import advice, listed, quoted
from .._core.options import SourceKeywords
from .._core.reader.opener import Openable, open_with
from .._core.storage.source import reading_from
from .._core.tensor import loading
from .._core.tensor.base import Reindex, Tensor, readable
from .._core.tensor.contents import Contents, Origin
from .._core.tensor.derived import Guarded, Tiled
from .._core.tensor.table import Table
from . import codes
from .patched import ANOTHER_BASE, Step, patched
from .record import BLOCKS, CHANGES, Grid, damaged, decode

if TYPE_CHECKING:
    from typing_extensions import Unpack


def open_delta(source: Openable, options: Any) -> Delta:
    contents = contents_of(open_with(source, options, allows_delta=True))
    if contents.delta is not None:
        return Delta(contents, contents.label)
    raise FormatError(
        f"{contents.label} is a whole checkpoint, and not "
        "a delta. " + advice("Open it with tensorkeep.open or load_into.", "Pass it as the source.")
    )


class Delta:
    """An open delta. Its record and its table of blocks have been read and checked."""

    def __init__(self, contents: Contents, label: str) -> None:
        assert contents.delta
        self.contents, self.label = contents, label
        self.record = decode(contents.delta, label)
        table = contents.table
        names = [CHANGES.format(i) for i in range(max(1, len(table) - 1))]
        if {BLOCKS, *names} != table.keys():
            raise damaged(label, "lacks some of its tensors, as one shard of several would")
        parts = [table[name].tensor for name in names]
        if any(part.spec.element is not U8 or len(part.shape) != 1 for part in parts):
            raise damaged(label, "has changes that are not bytes")
        self.changes = parts[0] if len(parts) == 1 else Tiled.joining(parts, 0)
        self.steps = dict(self._steps(table[BLOCKS].tensor))

    def _steps(self, blocks: Tensor) -> Iterator[tuple[str, tuple[int, Step]]]:
        """For each tensor, where its changes start, and its step."""
        grids = {name: Grid(spec.shape) for name, spec in self.record.tensors.items()}
        if str(blocks.spec) != f"U32 {[sum([grid.count for grid in grids.values()]), 2]}":
            raise damaged(self.label, "has a table of blocks that does not fit its tensors")
        # It follows the header, so from a store it has mostly come with that.
        extent = blocks.extent()
        assert extent
        data = np.frombuffer(extent.source.read(extent.offset, extent.size), np.uint8)
        with reading_from({extent.source: ([extent.offset], [data])}):
            crcs, sizes = loading.read(Guarded(blocks, True, True)).T
        edges = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        if edges[-1] != self.changes.spec.size:
            raise damaged(self.label, "has a table of blocks that does not fit its changes")
        first = 0
        for name, grid in grids.items():
            stop, whole = first + grid.count, _whole_sizes(grid, self.record.tensors[name])
            if (sizes[first:stop] > whole).any():
                raise damaged(self.label, f"has too large a block in tensor {quoted(name)}")
            needs_base = bool((sizes[first:stop] < whole).any())
            relative = edges[first : stop + 1] - edges[first]
            yield (
                name,
                (int(edges[first]), Step(self.label, crcs[first:stop], relative, needs_base)),
            )
            first = stop

    def size_of(self, name: str) -> int:
        """The bytes that it holds for a tensor. They are none if that has not changed."""
        return int(self.steps[name][1].edges[-1])

    def tensor(self, name: str, base: Tensor | None, checks: bool = True) -> Tensor:
        spec, (start, step) = self.record.tensors[name], self.steps[name]
        if step.needs_base and (base is None or readable(base).spec != spec):
            raise ChecksumError(
                f"The delta {self.label} needs the tensor {quoted(name)} as {spec}, and the base "
                f"has {base.spec if base else 'none'}. {ANOTHER_BASE}"
            )
        data = self.changes.reindex(Reindex.box([range(start, start + self.size_of(name))]))
        return patched(name, spec, base, step, data, checks)

    def applied_to(self, base: Contents) -> Contents:
        old, record = base.table, self.record
        known = {*record.names(), *record.dropped}
        if extra := [name for name in old if name not in known]:
            raise ChecksumError(
                f"The delta {self.label} knows nothing of the base's tensors {listed(extra, 5)}. "
                f"{ANOTHER_BASE}"
            )
        tensors = {n: self.tensor(n, old[n].tensor if n in old else None) for n in record.tensors}
        tensors |= {name: tensors[target] for name, target in record.aliases.items()}
        origin = Origin(_applied_again, (self.label,), [base, self.contents])
        table = Table.of_tensors(tensors)
        result = Contents(table, record.metadata, origin, self.contents.nesting, base.file)
        return result.reading(base)


def _applied_again(base: Contents, delta: Contents, label: str) -> Contents:
    return Delta(delta, label).applied_to(base)


def _whole_sizes(grid: Grid, spec: Spec) -> Array:
    """The size of each block if it were whole. Only the last along the cut axis is smaller."""
    full = codes.whole_size(prod(grid.block), spec.element)
    if grid.count < 2:
        return np.full(grid.count, full)
    last = grid.values_of(tuple([range(count - 1, count) for count in grid.counts]))
    sizes = np.full((grid.count // (run := [n for n in grid.counts if n > 1][-1]), run), full)
    sizes[:, -1] = codes.whole_size(prod(map(len, last)), spec.element)
    return sizes.reshape(-1)


def delta(
    source: Openable, **open_options: Unpack[SourceKeywords]
) -> Callable[[Checkpoint[Any]], Checkpoint[Any]]:
    """Make an adapter that turns a delta's base into the new checkpoint.

    The result is lazy, and has the new checkpoint's names, ties, metadata and tree. Each read makes
    copies of the blocks that it touches, and checks them. Pass several adapters, oldest first, to
    apply a chain: its base is still read once.

    Parameters
    ----------
    source : path, URL, bytes or file object
        A delta that `save_delta` wrote.
    **open_options
        These options of `open`: `mode`, `verify`, `storage_options`, `stem`, `variant` and
        `threads`.

    Returns
    -------
    callable
        An adapter for `Checkpoint.adapt`.

    Raises
    ------
    FormatError
        If the source is not a delta, or its record is damaged.
    ChecksumError
        If the checkpoint is not the delta's base. Other names and shapes show when the adapter is
        applied, and other values when a tensor is read.

    Examples
    --------
    >>> old = {"w": np.zeros(3)}
    >>> _ = tk.save_delta({"w": np.arange(3.0)}, "step.safetensors", base=old)
    >>> tk.open(old).adapt(tk.adapters.delta("step.safetensors"))["w"].tolist()
    [0.0, 1.0, 2.0]
    """
    return partial(_with_delta, open_delta(source, open_options))


def _with_delta(delta: Delta, checkpoint: Checkpoint[Any]) -> Checkpoint[Any]:
    return Checkpoint(delta.applied_to(contents_of(checkpoint)), options_of(checkpoint))
