"""`Writer`, for tensors whose names are not known up front."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from tensorkeep.errors import quoted
from tensorkeep.format import records
from tensorkeep.format.dtypes import Spec
from tensorkeep.storage.files import PlainFile
from tensorkeep.storage.local import LocalPath
from tensorkeep.storage.sinks import Descriptor
from tensorkeep.storage.threads import ProcessLock
from tensorkeep.tensor.stored import Stored
from tensorkeep.write.emit import consume
from tensorkeep.write.intake import check_names, lazy, take_in
from tensorkeep.write.plan import shard_bytes
from tensorkeep.write.save import SaveResult, destination, save


class Writer:
    """Takes tensors one at a time, and writes what `save` would when its `with` block ends.

    The header comes first and needs every name, so the data waits in a spool file beside `dest`.
    If the block raises, nothing is published.
    """

    def __init__(
        self,
        dest: Any,
        *,
        metadata: Mapping[str, str] | None = None,
        max_shard_size: int | str | None = None,
        checksums: bool = False,
        durable: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        import tempfile

        target = destination(dest, shard_bytes(max_shard_size), storage_options)
        folder = None
        if isinstance(target, LocalPath):
            folder = target.spool_folder(sharded=max_shard_size is not None)
        self._dest = dest
        self._options: dict[str, Any] = {
            "metadata": None if metadata is None else records.check_metadata(metadata),
            "max_shard_size": max_shard_size,
            "checksums": checksums,
            "durable": durable,
            "storage_options": storage_options,
        }
        self._spooled: dict[str, tuple[int, Spec]] = {}
        self._result: SaveResult | None = None
        self._spool = tempfile.TemporaryFile(dir=folder, prefix=".tensorkeep-", buffering=0)  # noqa: SIM115
        self._lock = ProcessLock()

    @property
    def result(self) -> SaveResult:
        if self._result is None:
            raise ValueError("There is no result until the Writer's with block has ended well.")
        return self._result

    def _check_new(self, name: str) -> None:
        if self._spool.closed:
            raise ValueError("This Writer is closed. Add tensors inside its with block.")
        check_names([name])
        if name in self._spooled:
            raise ValueError(f"The name {quoted(name)} has been added already.")

    def add(self, name: str, array: Any) -> None:
        """Copy a tensor out before returning, so that the caller may reuse its memory."""
        with self._lock():
            self._check_new(name)
            _, [item], [spec] = take_in({name: array})
            start = self._spool.tell()
            sink = Descriptor(self._spool.fileno())
            consume(lazy(item, name), lambda chunk: sink.write(chunk.data))
            self._spooled[name] = start, spec

    def alias(self, name: str, target: str) -> None:
        """Tie `name` to a tensor that has been added."""
        with self._lock():
            self._check_new(name)
            if target not in self._spooled:
                raise KeyError(f"Add the tensor {quoted(target)} before {quoted(name)}, its alias.")
            self._spooled[name] = self._spooled[target]

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with self._lock(), self._spool:
            if kind is None and not self._spool.closed:
                fd = self._spool.fileno()
                source = PlainFile("<spool>", os.fstat(fd), "copy", os.dup(fd))
                tensors = {name: Stored(source, *where) for name, where in self._spooled.items()}
                self._result = save(tensors, self._dest, **self._options)
