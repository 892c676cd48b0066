"""Checks a source's checksums and computes new ones, from the bytes that a transfer reads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...concurrency import DISTANT, VERIFY
from ...crew import AbandonedError
from ...errors import ChecksumError
from ...storage.source import CHUNK_BYTES, Range, as_bytes
from ..base import Tensor, graph_of
from ..checksum import Checksum, sha256
from ..derived import Guarded
from ..table import FileData, Table
from .jobs import Job
from .pieces import Piece
from .target import Target


def required_checksums(tensor: Tensor, every: bool = False) -> list[Checksum]:
    """The checksums that must pass before `tensor` is read. With `every`, all that cover it."""
    roots = [tensor]
    if not every:
        nodes = graph_of(tensor) if tensor.needs & VERIFY else ()
        roots = [node for node in nodes if isinstance(node, Guarded) and node.verify]
    return list(
        {id(node.checksum): node.checksum for node in graph_of(*roots) if node.checksum}.values()
    )


class _Turns:
    """Makes each part of a tensor wait until the parts before it have been hashed."""

    def __init__(self) -> None:
        self._done: dict[int, int] = {}
        self._failed: dict[int | None, int] = {}  # row, or None for all -> where
        self._changed = threading.Condition()

    def wait(self, row: int, position: int) -> None:
        with self._changed:
            while self._done.get(row, 0) != position:
                if None in self._failed or self._failed.get(row, position) < position:
                    raise AbandonedError
                self._changed.wait()

    def reach(self, row: int, position: int) -> None:
        with self._changed:
            self._done[row] = position
            self._changed.notify_all()

    def abandon(self, row: int | None, position: int) -> None:
        """Make the parts after a failed one raise, instead of waiting for it."""
        with self._changed:
            self._failed[row] = min(position, self._failed.get(row, position))
            self._changed.notify_all()


class Hashes:
    """The checksums that a transfer must check, and the digests that it is asked for."""

    def __init__(
        self, table: Table, target: Target, hashed: bool, check: Callable[[list[Checksum]], None]
    ) -> None:
        self._check = check
        self.digests = [""] * len(table) if hashed else []
        self.turns = _Turns()
        self._target = target
        self._specs = table.columns.specs
        self._states: dict[int, tuple[Any, Any]] = {}
        self._on_the_way: dict[int, Checksum] = {}  # those that cover exactly a row's bytes
        self._first: dict[int, list[Checksum]] = {}  # the others, which cost a read of their own
        for row, item in enumerate(table.columns.items):
            if type(item) is np.ndarray or (type(item) is FileData and not item.checksums):
                continue
            tensor = table.tensor_at(row)
            checksums, extent = required_checksums(tensor, hashed), tensor.extent()
            exact = extent and (target.packs or tensor.spec.element.bits >= 8)
            for checksum in checksums:
                span = checksum.source, checksum.offset, checksum.size, checksum
                if exact and extent == span:
                    self._on_the_way[row] = checksum
                else:
                    self._first.setdefault(row, []).append(checksum)

    def requests(self, job: Job) -> list[Range]:
        """The small ranges that `before` will ask of a store. They can come with the job's own."""
        pieces = job.pieces if self._first and job.needs & DISTANT else ()
        return [
            request
            for piece in pieces
            for row in range(piece.row, piece.stop)
            for checksum in self._first.get(row, ())
            if not checksum.passed and checksum.size <= min(CHUNK_BYTES, 2 * piece.size + 4096)
            for request in checksum.source.requests(checksum.offset, checksum.size)
        ]

    def before(self, piece: Piece) -> None:
        """Check what cannot be hashed on the way, such as the input of a cast."""
        if not self._first:
            return
        for row in range(piece.row, piece.stop):
            for checksum in self._first.get(row, ()):
                with checksum.lock():  # other threads with parts of this row wait for the answer
                    self._check([checksum])

    def after(self, piece: Piece, parts: Sequence[Any]) -> None:
        """Hash a piece that has been read into `parts`."""
        datas = [memoryview(part if type(part) is bytes else as_bytes(part)) for part in parts]  # type: ignore[arg-type]
        if piece.stop == piece.row + 1:
            self._update(piece.row, piece.skip, datas[0])
            return
        done = 0
        for i, row in enumerate(range(piece.row, piece.stop)):
            size = self._specs[row].nbytes
            self._update(row, 0, datas[i] if len(datas) > 1 else datas[0][done : done + size])
            done += size

    def _update(self, row: int, skip: int, data: memoryview) -> None:
        recorded = self._on_the_way.get(row)
        if not recorded and not self.digests:
            return
        if skip:
            self.turns.wait(row, skip)
        else:
            ours = sha256() if self.digests else None
            theirs = recorded.start() if recorded and (recorded.is_crc or not ours) else None
            self._states[row] = ours, theirs
        for state in filter(None, self._states[row]):
            state.update(data)
        if skip + len(data) < self._specs[row].nbytes:
            self.turns.reach(row, skip + len(data))
            return
        ours, theirs = self._states.pop(row)
        if ours:
            self.digests[row] = ours.hexdigest()
        if recorded:
            try:
                recorded.judge((theirs or ours).hexdigest())
            except ChecksumError as error:
                self._target.damaged(error)
