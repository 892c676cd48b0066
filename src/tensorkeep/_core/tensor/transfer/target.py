"""The base class of a transfer's destinations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...errors import ChecksumError
from ...header.dtypes import Array
from ...storage.sinks import Chunk
from .jobs import Job
from .pieces import Piece


class Target:
    """Base class of a transfer's destinations. It discards the bytes, which is enough to verify.

    A subclass either offers its own memory in `room`, or takes the bytes in `put`. Both must be
    thread-safe, unless `is_ordered` is true.
    """

    packs = True  # whether F4 and F6 arrive as their stored bytes, and not as a byte for each value
    borrows = True  # whether `put` accepts any memory, and not only what `buffer` returned

    def room(self, piece: Piece, position: int) -> Sequence[Array] | None:
        """Memory to read the piece straight into: one C-order array, or one for each row."""
        return None

    def buffer(self, size: int) -> Array:
        """Allocate memory for the pieces that have no room."""
        return np.empty(size, np.uint8)

    def put(self, job: Job, chunks: Sequence[Chunk]) -> None:
        """Take the job's pieces that had no room, laid end to end. The chunks are then reused."""

    def is_ordered(self) -> bool:
        """Whether `put` must get the jobs in order, in the calling thread."""
        return False

    def damaged(self, error: ChecksumError) -> None:
        """Handle a tensor that fails its checksum. By default that ends the transfer."""
        raise error
