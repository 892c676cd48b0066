"""`transfer` moves a table's bytes to a target: arrays, a framework's tensors, a file or nowhere.

Every load, save, comparison and checksum goes through it. It joins small reads, spreads the work
over threads, prefetches from object stores, checks checksums and reports progress.

    pieces     the three kinds of thing that can be read
    jobs       cuts a table into jobs of about 4 MiB
    schedule   decides the order and the threads; a pure function
    running    reads each job and hands it to the target
    seeking    runs those jobs on demand, for `as_file`
    hashing    checks and computes checksums on the way
    progress   counts bytes for the caller's callback
    target     the base class of destinations

A view of a memory-mapped file moves no bytes, and so needs no transfer. These places move tensor
bytes without one:

- `loading.read` reads one small local tensor directly, since planning costs more than that read.
- `writer/rounds.py` sends the pieces of DTensors between ranks, in collectives. To the transfer
  that writes the file, that is a `Source` like any other.
- jax's `device_put` and the drop-in's framework conversions take arrays that a transfer filled.
- `compat.deserialize` slices its argument into the bytearrays that safetensors' API promises.
- `storage/atomic.py` copies a finished file on a mount that cannot rename, and
  `reader/archive.py` inflates a zip member into a temporary file. These copy whole files, and
  know nothing of tensors.
"""

from .hashing import required_checksums
from .jobs import Job
from .pieces import Piece
from .progress import Meter, Progress, reporting
from .running import check, transfer
from .target import Target

__all__ = [
    "Job",
    "Meter",
    "Piece",
    "Progress",
    "Target",
    "check",
    "reporting",
    "required_checksums",
    "transfer",
]
