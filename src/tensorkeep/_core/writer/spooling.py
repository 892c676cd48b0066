"""`Writer`, for tensors whose names or lengths are not known up front."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..concurrency import ProcessLock, capped
from ..errors import Error, add_note, public, warn
from ..header import limits
from ..header.codec import check_names
from ..header.dtypes import Spec
from ..messages import quoted
from ..storage import atomic
from ..storage.local import LocalPath
from ..storage.local_sources import PlainFile
from ..storage.location import Location
from ..storage.sinks import Descriptor, FileSink
from ..tensor.base import Tensor
from ..tensor.derived import Tiled
from ..tensor.stored import Stored
from ..tensor.transfer import transfer
from .emitting import IntoSink
from .intake import take_in
from .options import Destination, SaveOptions, destination
from .plan import TORCH_METADATA, holds_torch, plan
from .writing import SaveResult, write

_LEAST_ENTRY = len('"":{"dtype":"I8","shape":[],"data_offsets":[0,0]}')


@public
class Writer:
    """Save tensors one at a time, when their names or lengths are not known in advance.

    The header comes first in a file and needs every name. So the data waits in a spool file beside
    `dest`, or in the temporary folder for a URL or a stream, and twice the space is needed.
    `close`, or the end of a `with` block, writes what `save` would. If the block raises, nothing is
    written. A Writer that is dropped unclosed warns. Only the process that made it may use it.

    Parameters
    ----------
    dest : path, URL, binary file object or writable buffer
        As for `save`.
    metadata, max_shard_size, checksums, durable, storage_options, stem, variant, align, threads
        As for `save`.

    Raises
    ------
    TypeError, ValueError, OSError
        At once, if an option is wrong or `dest` cannot be written.

    Examples
    --------
    >>> with tk.Writer("activations.safetensors") as writer:
    ...     writer.add("first", np.zeros(4))
    ...     for _ in range(3):
    ...         writer.extend("rows", np.ones((10, 4)))
    >>> tk.open("activations.safetensors").infos["rows"].shape
    (30, 4)
    """

    _spool: Any = None

    def __init__(
        self,
        dest: Destination,
        *,
        metadata: Mapping[str, str] | None = None,
        max_shard_size: int | str | None = None,
        checksums: bool | None = None,
        durable: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
        stem: str | None = None,
        variant: str | None = None,
        align: int = 8,
        threads: int | None = None,
    ) -> None:
        self._options = SaveOptions(
            metadata,
            "tied",
            max_shard_size,
            checksums,
            durable,
            storage_options=storage_options,
            stem=stem,
            variant=variant,
            threads=threads,
            align=align,
        ).checked()
        self._target = destination(dest, self._options)
        self._folder = None
        is_sharded = self._options.max_shard_size is not None
        if isinstance(self._target, LocalPath):
            self._folder = self._target.spool_folder(is_sharded)
        elif isinstance(self._target, Location) and is_sharded:
            with suppress(IsADirectoryError, FileNotFoundError, PermissionError):
                raise atomic.not_a_folder(self._target.open("copy").label)
        elif isinstance(self._target, Location):
            self._target.check_can_replace()
        # Each name's blocks of rows: where they start in the spool. Tied names share one list.
        self._blocks: dict[str, list[tuple[int, Spec]]] = {}
        self._end = 0
        self._least_header = 0
        self._has_torch = False
        self._result: SaveResult | None = None
        self._lock = ProcessLock()
        import tempfile

        self._spool = tempfile.TemporaryFile(dir=self._folder, prefix=".tensorkeep-", buffering=0)  # noqa: SIM115
        self._process = os.getpid()

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise Error(
                "This Writer was made before a fork, so what this process adds would not be in its "
                "file. Send the tensors to the process that made it, or give each its own Writer."
            )

    def __del__(self) -> None:
        if self._spool is not None and not self._spool.closed:
            self._spool.close()
            if self._process == os.getpid():
                warn(
                    f"A Writer with {len(self._blocks):,} tensors was dropped unclosed, so nothing "
                    "was saved. Call close(), or use it in a with block."
                )

    @property
    def result(self) -> SaveResult:
        """The `SaveResult`, once the Writer has been closed without an error."""
        if self._result is None:
            raise ValueError(
                "There is no result until the Writer has been closed without an error."
            )
        return self._result

    def _check_name(self, name: str, is_new: bool) -> None:
        if self._spool.closed:
            raise ValueError("This Writer is closed. Add tensors inside its with block.")
        self._check_process()
        check_names([name])
        if is_new and name in self._blocks:
            raise ValueError(f"The name {quoted(name)} has been added already.")

    def add(self, name: str, array: Any) -> None:
        """Add a tensor. It is copied before this returns, and never deduplicated.

        Parameters
        ----------
        name : str
            A name that has not been added.
        array : array
            Any value that `save` takes.

        Raises
        ------
        ValueError
            If the name is taken, or the header would pass the format's limit. The Writer stays
            usable.
        """
        with self._lock():
            self._check_name(name, True)
            self._spool_block(name, array, False)

    def extend(self, name: str, rows: Any) -> None:
        """Append rows to a tensor, along its first axis. The first call adds the tensor.

        Parameters
        ----------
        name : str
            The tensor's name.
        rows : array
            With the same dtype and other axes as the rows before.

        Raises
        ------
        ValueError
            If the rows do not fit those before.
        """
        with self._lock():
            self._check_name(name, False)
            self._spool_block(name, rows, True)

    def _spool_block(self, name: str, value: Any, are_rows: bool) -> None:
        table = take_in({name: value})
        [spec] = table.specs
        blocks = self._blocks.get(name, [])
        last = blocks[-1][1] if blocks else spec
        if are_rows and not (spec.shape and last.shape):
            raise ValueError(f"Tensor {quoted(name)} cannot have rows, since a scalar has no axis.")
        if (spec.element, spec.shape[1:]) != (last.element, last.shape[1:]):
            raise ValueError(
                f"Tensor {quoted(name)} has rows of {Spec(last.element, last.shape[1:])}, and "
                f"these are {Spec(spec.element, spec.shape[1:])}. Cast or reshape them first."
            )
        digest = len(name) + 70 if self._options.checksums else 0
        header = 0 if blocks else len(name) + _LEAST_ENTRY + digest
        if (
            self._options.max_shard_size is None
            and self._least_header + header > limits.HEADER_BYTES
        ):
            raise ValueError(
                f"With tensor {quoted(name)}, the header would be past the format's limit of "
                f"{limits.HEADER_BYTES:,} bytes. Close this Writer, and add the rest to another."
            )
        with capped(self._options.threads):
            transfer(table, IntoSink(Descriptor(self._spool.fileno()), self._end))
        self._has_torch = self._has_torch or holds_torch(table)
        if blocks and blocks[-1][0] + last.nbytes == self._end:
            longer = last.shape[0] + spec.shape[0], *spec.shape[1:]
            blocks[-1] = blocks[-1][0], Spec(spec.element, longer)
        else:
            blocks.append((self._end, spec))
        self._blocks[name] = blocks
        self._end += spec.nbytes
        self._least_header += header

    def alias(self, name: str, target: str) -> None:
        """Add a second name for a tensor. Rows that either name gets later belong to both.

        Parameters
        ----------
        name : str
            The new name.
        target : str
            A name that has been added.

        Raises
        ------
        KeyError
            If `target` has not been added.
        """
        with self._lock():
            self._check_name(name, True)
            if target not in self._blocks:
                raise KeyError(f"Add the tensor {quoted(target)} before {quoted(name)}, its alias.")
            self._blocks[name] = self._blocks[target]

    def close(self) -> SaveResult:
        """Write the checkpoint, and return its `SaveResult`. A second call returns the same.

        Raises
        ------
        OSError
            If writing fails. The Writer then still holds all its tensors, so make room and call
            this again. That works after a `with` block too, but not for a stream that cannot seek.
        """
        with self._lock():
            if not self._spool.closed:
                self._check_process()
                try:
                    self._result = self._save()
                except BaseException as error:
                    add_note(
                        error, "The Writer still holds its tensors: call close() to try again."
                    )
                    raise
                self._spool.close()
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
        options = self._options
        has_record = options.checksums or len(set(map(id, self._blocks.values()))) < len(tensors)
        if self._has_torch and has_record and not options.metadata:
            options = options._replace(metadata=TORCH_METADATA)
        if isinstance(self._target, FileSink):
            self._target.start_over()
        return write(plan(tensors, options), self._target, options)

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with self._lock():
            if kind is None and not self._spool.closed:
                self.close()
            self._spool.close()
