"""`BackgroundSaver`."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkeep.checkpoint import delivery_of
from tensorkeep.errors import warn
from tensorkeep.format.compact import NBYTES
from tensorkeep.format.dtypes import Array
from tensorkeep.storage.sinks import MemorySink
from tensorkeep.storage.source import Buffer
from tensorkeep.storage.threads import capped
from tensorkeep.tensor import loading
from tensorkeep.tensor.table import Store, Table
from tensorkeep.tensor.transfer import required_checksums, transfer
from tensorkeep.tree.files import taken_apart
from tensorkeep.write.emit import IntoSink
from tensorkeep.write.plan import FilePlan, plan
from tensorkeep.write.save import Destination, SaveOptions, SaveResult, destination, write_all

if TYPE_CHECKING:
    from typing_extensions import Unpack


class BackgroundSaver:
    """Saves while the caller goes on. Each call returns once it holds a copy of the tensors.

    One save runs at a time, so the next call waits for it, and then reuses its memory. A failure
    is raised by the next call, by `wait`, or at the end of the `with` block.
    """

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._lock = threading.RLock()

    def save(
        self, tensors: Mapping[str, Any], dest: Destination, **save_options: Unpack[SaveOptions]
    ) -> Future[SaveResult]:
        """As `tensorkeep.save`. `progress` is called from the background."""
        options: dict[str, Any] = dict(save_options)
        if unknown := options.keys() - SaveOptions.__annotations__.keys():
            raise TypeError(f"save() got an unexpected keyword argument {min(unknown)!r}")
        if options.get("group") is not None:
            raise ValueError(
                "A BackgroundSaver takes no group, since its collectives would race those of "
                "training. Call tk.save or tk.save_tree on every rank."
            )
        places = map(options.get, ("max_shard_size", "storage_options", "stem", "variant"))
        output = destination(dest, *places)
        threads = options.get("threads", delivery_of(tensors).threads)
        future: Future[SaveResult] = Future()

        def write() -> None:
            try:
                with capped(threads):
                    durable = options.get("durable", False)
                    rest = options.get("progress"), options.get("executor")
                    future.set_result(write_all(files, aliases, output, durable, *rest))
            except BaseException as error:
                self._failure = error
                future.set_exception(error)

        with self._lock, capped(threads):
            self.wait()
            how = options.get("dedup", "tied"), options.get("checksums", False)
            files, aliases = plan(tensors, options.get("metadata"), *how, output.shard_size)
            self._snapshot(files)
            future.set_running_or_notify_cancel()
            thread = threading.Thread(target=write, name="tensorkeep saver", daemon=False)
            thread.start()
            self._thread = thread
        return future

    def save_tree(
        self, tree: Any, dest: Destination, **save_options: Unpack[SaveOptions]
    ) -> Future[SaveResult]:
        """As `tensorkeep.save_tree`."""
        return self.save(taken_apart(tree), dest, **save_options)

    def _snapshot(self, files: list[FilePlan]) -> None:
        """Copy each file's data. Ties and views are in its header by now."""
        size = sum([file.data_size for file in files])
        if self._memory.size < size:
            self._memory = np.empty(0, np.uint8)  # the old goes before the new comes
            self._memory = np.empty(size, np.uint8)
        source, start = Buffer(self._memory, "view"), 0
        for file in files:
            table = file.table
            if file.checksums:  # they must not bless damage
                tensors = map(table.tensor_at, range(len(table)))
                loading.check([c for own in tensors for c in required_checksums(own, every=True)])
            transfer(table, IntoSink(MemorySink(self._memory), start))
            offsets = list(accumulate(map(NBYTES, table.columns.specs), initial=0))[:-1]
            stores = [Store(source, start)] * len(table)
            file.table = Table(table.columns._replace(items=stores, offsets=offsets))
            start += file.data_size

    def wait(self) -> None:
        """Return when no save is running, and raise its failure if it had one."""
        with self._lock:
            if self._thread is not None:
                self._thread.join()
            self._thread = None
            failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def __enter__(self) -> BackgroundSaver:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.wait()
        finally:
            self._memory = np.empty(0, np.uint8)

    def __del__(self) -> None:
        if self._failure is not None:
            warn(
                f"A background save failed, and nothing waited for it: {self._failure!r}. Call "
                "wait(), or use the BackgroundSaver in a with block.",
                RuntimeWarning,
            )
