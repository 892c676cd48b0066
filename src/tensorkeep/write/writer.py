"""`Writer`, for tensors whose names or lengths are not known up front."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from tensorkeep.errors import quoted, warn
from tensorkeep.format import records
from tensorkeep.format.dtypes import Spec
from tensorkeep.storage import threads as threading
from tensorkeep.storage.files import PlainFile
from tensorkeep.storage.local import LocalPath
from tensorkeep.storage.sinks import Descriptor
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.derived import Tiled
from tensorkeep.tensor.stored import Stored
from tensorkeep.tensor.transfer import transfer
from tensorkeep.write.emit import IntoSink
from tensorkeep.write.intake import check_names, take_in
from tensorkeep.write.plan import TORCH_METADATA, holds_torch
from tensorkeep.write.save import Destination, SaveResult, destination, save


class Writer:
    """Takes tensors one at a time, and writes what `save` would when it is closed.

    The header comes first and needs every name, so the data waits in a spool file beside `dest`.
    If its `with` block raises, nothing is published.
    """

    _spool: Any = None

    def __init__(
        self,
        dest: Destination,
        *,
        metadata: Mapping[str, str] | None = None,
        max_shard_size: int | str | None = None,
        checksums: bool = False,
        durable: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        stem: str | None = None,
        variant: str | None = None,
        threads: int | None = None,
    ) -> None:
        import tempfile

        self._output: Any = destination(dest, max_shard_size, storage_options, stem, variant)
        folder = None
        if isinstance(self._output.target, LocalPath):
            folder = self._output.target.spool_folder(self._output.shard_size is not None)
        self._metadata = None if metadata is None else records.check_metadata(metadata)
        self._checksums = checksums
        self._durable = durable
        self._threads = threading.checked_cap(threads)
        # Each name's blocks of rows: where they start in the spool. Tied names share one list.
        self._blocks: dict[str, list[tuple[int, Spec]]] = {}
        self._end = 0
        self._has_torch = False
        self._result: SaveResult | None = None
        self._lock = threading.ProcessLock()
        self._process = os.getpid()
        self._spool = tempfile.TemporaryFile(dir=folder, prefix=".tensorkeep-", buffering=0)  # noqa: SIM115

    def __del__(self) -> None:
        if self._spool is not None and not self._spool.closed:
            self._spool.close()
            if self._process == os.getpid():
                warn(
                    f"A Writer with {len(self._blocks):,} tensors was dropped unclosed, so nothing "
                    "was saved. Call close(), or use it in a with block.",
                    RuntimeWarning,
                )

    @property
    def result(self) -> SaveResult:
        if self._result is None:
            raise ValueError(
                "There is no result until the Writer has been closed without an error."
            )
        return self._result

    def _check_name(self, name: str, is_new: bool) -> None:
        if self._spool.closed:
            raise ValueError("This Writer is closed. Add tensors inside its with block.")
        check_names([name])
        if is_new and name in self._blocks:
            raise ValueError(f"The name {quoted(name)} has been added already.")

    def add(self, name: str, array: Any) -> None:
        """Copy a tensor out before returning, so that the caller may reuse its memory."""
        with self._lock():
            self._check_name(name, True)
            self._spool_block(name, array, False)

    def extend(self, name: str, rows: Any) -> None:
        """Append rows to a tensor, along its first axis. The first call adds it."""
        with self._lock():
            self._check_name(name, False)
            self._spool_block(name, rows, True)

    def _spool_block(self, name: str, value: Any, are_rows: bool) -> None:
        table = take_in({name: value})
        [spec] = table.columns.specs
        blocks = self._blocks.get(name, [])
        last = blocks[-1][1] if blocks else spec
        if are_rows and not (spec.shape and last.shape):
            raise ValueError(f"Tensor {quoted(name)} cannot have rows, since a scalar has no axis.")
        if (spec.element, spec.shape[1:]) != (last.element, last.shape[1:]):
            raise ValueError(
                f"Tensor {quoted(name)} has rows of {Spec(last.element, last.shape[1:])}, and "
                f"these are {Spec(spec.element, spec.shape[1:])}. Cast or reshape them first."
            )
        with threading.capped(self._threads):
            transfer(table, IntoSink(Descriptor(self._spool.fileno()), self._end))
        self._has_torch = self._has_torch or holds_torch(table)
        if blocks and blocks[-1][0] + last.nbytes == self._end:
            longer = last.shape[0] + spec.shape[0], *spec.shape[1:]
            blocks[-1] = blocks[-1][0], Spec(spec.element, longer)
        else:
            blocks.append((self._end, spec))
        self._blocks[name] = blocks
        self._end += spec.nbytes

    def alias(self, name: str, target: str) -> None:
        """Tie `name` to a tensor that has been added, with any rows that either gets later."""
        with self._lock():
            self._check_name(name, True)
            if target not in self._blocks:
                raise KeyError(f"Add the tensor {quoted(target)} before {quoted(name)}, its alias.")
            self._blocks[name] = self._blocks[target]

    def close(self) -> SaveResult:
        """Write the checkpoint. A second call gives the same result."""
        with self._lock():
            if not self._spool.closed:
                with self._spool:
                    self._result = self._save()
            return self.result

    def _save(self) -> SaveResult:
        fd = self._spool.fileno()
        source = PlainFile("", "<spool>", os.fstat(fd), "copy", fd)
        try:
            return self._save_from(source)
        finally:
            source.fd = None  # the spool closes it

    def _save_from(self, source: PlainFile) -> SaveResult:
        tensors: dict[str, Tensor] = {}
        for name, blocks in self._blocks.items():
            parts = [Stored(source, *block) for block in blocks]
            tensors[name] = Tiled.joining(parts, 0) if parts[1:] else parts[0]
        has_record = self._checksums or len(set(map(id, self._blocks.values()))) < len(tensors)
        metadata = self._metadata or (TORCH_METADATA if self._has_torch and has_record else None)
        return save(
            tensors,
            self._output,
            metadata=metadata,
            checksums=self._checksums,
            durable=self._durable,
            threads=self._threads,
        )

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with self._lock():
            if kind is None and not self._spool.closed:
                self.close()
            self._spool.close()
