"""`fingerprint`. docs/format.md defines it, and it must never change."""

from __future__ import annotations

import hashlib
import struct
from typing import TYPE_CHECKING

from .._core.checkpoint import options_of
from .._core.concurrency import capped
from .._core.errors import public
from .._core.options import OpenKeywords
from .._core.reader.opener import Openable, open_with
from .._core.writer.emitting import digests
from .._core.writer.intake import take_in

if TYPE_CHECKING:
    from typing_extensions import Unpack


@public
def fingerprint(source: Openable, **open_options: Unpack[OpenKeywords]) -> str:
    """Return an ID of a checkpoint's tensors: their names, dtypes, shapes and values.

    It is the same for any format, sharding, order, metadata or way of storing ties, and in every
    release. A tree's plain values do not count. It reads each stored tensor once.

    Parameters
    ----------
    source : source
        Anything that `load` takes.
    **open_options
        The options of `open`: `mode`, `format`, `root`, `verify`, `repair`, `storage_options`,
        `framework`, `device`, `stem`, `variant` and `threads`.

    Returns
    -------
    str
        A SHA-256, as 64 hexadecimal digits.

    Raises
    ------
    FormatError, OSError
        As `open` does.
    ChecksumError
        If a tensor fails its recorded checksum.

    Examples
    --------
    >>> w = np.ones(3)
    >>> tk.fingerprint({"a": w, "b": w}) == tk.fingerprint(tk.dumps({"b": w + 0, "a": w + 0}))
    True
    """
    checkpoint = open_with(source, open_options, streams="spool")
    table = take_in(checkpoint)
    ties = table.aliases(views=False)
    with capped(options_of(checkpoint).threads):
        found = digests(table.without(ties))
    state = hashlib.sha256()
    for name, spec in sorted(zip(table.names, table.specs, strict=True), key=lambda row: row[0]):
        for text in (name.encode(), spec.element.code.encode()):
            state.update(struct.pack("<Q", len(text)) + text)
        state.update(struct.pack(f"<{1 + len(spec.shape)}Q", len(spec.shape), *spec.shape))
        state.update(bytes.fromhex(found[ties.get(name, name)]))
    return state.hexdigest()
