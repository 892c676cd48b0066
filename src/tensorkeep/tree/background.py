"""`BackgroundSaver`.

Any line here may be interrupted by Ctrl-C, or entered again by a signal handler or a callback. So
each save owns its copy of the tensors until it has finished, no lock is held while waiting, and
nothing relies on `Thread.join`, which takes a thread for finished once it has been interrupted.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkeep.checkpoint import delivery_of
from tensorkeep.errors import add_note, warn
from tensorkeep.format.compact import NBYTES
from tensorkeep.format.dtypes import Array
from tensorkeep.storage.sinks import FileSink, MemorySink
from tensorkeep.storage.source import Buffer
from tensorkeep.tensor.table import FileData, Table
from tensorkeep.tensor.transfer import check, required_checksums, transfer
from tensorkeep.tensor.user_code import sharing
from tensorkeep.threads import ProcessLock, capped
from tensorkeep.tree.files import taken_apart
from tensorkeep.write.emit import IntoSink
from tensorkeep.write.plan import FilePlan, plan
from tensorkeep.write.result import SaveResult
from tensorkeep.write.save import write
from tensorkeep.write.settings import Destination, SaveOptions, checked

if TYPE_CHECKING:
    from typing_extensions import Unpack

_POLL_SECONDS = 0.05


class _Failures(list[BaseException]):
    """Failures that have not been raised yet. A running save keeps this alive, not its saver."""

    def __del__(self) -> None:
        for failure in self:
            warn(
                f"A background save failed, and nothing waited for it: {failure!r}. Call "
                "wait(), or use the BackgroundSaver in a with block.",
                RuntimeWarning,
            )


class _Save:
    """One accepted save. It runs once: on a thread of its own, or else in whoever waits for it."""

    def __init__(
        self, work: Callable[[], SaveResult], after: list[_Save], failures: list[BaseException]
    ) -> None:
        self.future: Future[SaveResult] = Future()
        self.is_done = False
        self.process = os.getpid()
        self.thread: threading.Thread | None = None
        self._work = [work]  # whoever takes it out runs it
        self._after = after
        self._failures = failures
        self._runner: int | None = None
        self._gate = threading.Lock()  # opens when the future is done, before its other callbacks
        self._gate.acquire()
        self.future.set_running_or_notify_cancel()
        self.future.add_done_callback(self._finish)

    def start(self) -> None:
        # At exit, nothing would wait for a new thread.
        if threading.main_thread().is_alive():
            thread = threading.Thread(target=self._run, name="tensorkeep saver", daemon=False)
            with suppress(RuntimeError):  # no more threads may start
                thread.start()
                self.thread = thread
        if self.thread is None:
            self._run()

    def _run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:
            return
        self._runner = threading.get_ident()
        try:
            while self._after:
                self._after.pop().wait()
            result = work()
        except BaseException as error:
            self._failures.append(error)
            self.future.set_exception(error)
        else:
            self.future.set_result(result)

    def _finish(self, _: object) -> None:
        self.is_done = True
        self._gate.release()

    def is_awaitable(self) -> bool:
        """False once it is done, and for code that it called, which it would wait for in turn."""
        is_here = self.process == os.getpid() and self._runner != threading.get_ident()
        return is_here and not self.is_done

    def wait(self) -> None:
        while self.is_awaitable():
            if self._gate.acquire(timeout=_POLL_SECONDS):
                self._gate.release()
            elif self.thread is None:  # its start was interrupted
                self._run()


class BackgroundSaver:
    """Save in a background thread while training goes on.

    Each call returns once it holds a copy of the tensors, with their ties. One save runs at a time,
    so the next call waits for it, and then reuses its memory. Use it as a context manager: the end
    of the block waits, and frees that memory.

    A signal handler or a future's callback may call it. Ctrl-C ends only the waiting: a save that
    has returned its future is still finished. At interpreter exit, a call saves before it returns.

    Raises
    ------
    Exception
        A failed save's error, from the next call, from `wait` or at the end of the block. The next
        call still starts its own save, unless that goes to a file object, and a note on the error
        says which.

    Examples
    --------
    >>> state = {"w": np.zeros(2), "step": 1}
    >>> with tk.BackgroundSaver() as saver:
    ...     future = saver.save_tree(state, "run.safetensors")
    ...     state["w"] += 1  # too late to be saved
    >>> tk.load("run.safetensors")["w"].tolist()
    [0.0, 0.0]
    """

    def __init__(self) -> None:
        self._spare: list[Array] = []  # memory that a finished save has given back
        self._saves: list[_Save] = []  # those that may still have a thread, oldest first
        self._failures = _Failures()
        self._lock = ProcessLock()

    def save(
        self, tensors: Mapping[str, Any], dest: Destination, **save_options: Unpack[SaveOptions]
    ) -> Future[SaveResult]:
        """Copy tensors, and start to save the copy.

        Parameters
        ----------
        tensors : mapping
            Anything that `tensorkeep.save` takes.
        dest : path, URL or binary file object
            As for `tensorkeep.save`.
        **save_options
            The options of `tensorkeep.save`, except `group`. `progress` is called in the background
            thread.

        Returns
        -------
        concurrent.futures.Future
            The future of the `SaveResult`.

        Raises
        ------
        TypeError, ValueError
            At once, if a value or an option is wrong. `group` is refused, since its collectives
            would race those of training.
        """
        if save_options.get("group") is not None:
            raise ValueError(
                "A BackgroundSaver takes no group, since its collectives would race those of "
                "training. Call tk.save or tk.save_tree on every rank."
            )
        target, settings = checked(dest, save_options)
        settings = settings._replace(threads=settings.threads or delivery_of(tensors).threads)
        while True:
            for earlier in self._running():
                earlier.wait()
            with self._lock(), capped(settings.threads):
                if self._running():  # another thread came first
                    continue
                has_failed = bool(self._failures)
                if has_failed and isinstance(target, FileSink):  # a second try would append to it
                    self._raise_failure("This call's save was not started: call it again.")
                planned = plan(tensors, settings)
                memory = self._snapshot(planned.files)
                work = partial(_write_and_give_back, memory, self._spare, planned, target, settings)
                own = _Save(work, self._running(), self._failures)
                self._saves.append(own)
            break
        own.start()
        if has_failed or own.thread is None:
            self._raise_failure(
                "This call's save was started all the same." if has_failed else None
            )
        return own.future

    def save_tree(
        self, tree: Any, dest: Destination, **save_options: Unpack[SaveOptions]
    ) -> Future[SaveResult]:
        """Copy a tree, and start to save the copy.

        Parameters
        ----------
        tree : object
            Anything that `tensorkeep.save_tree` takes.
        dest : path, URL or binary file object
            As for `tensorkeep.save`.
        **save_options
            The options of `tensorkeep.save`, except `group`. `progress` is called in the background
            thread.

        Returns
        -------
        concurrent.futures.Future
            The future of the `SaveResult`.

        Raises
        ------
        TypeError, ValueError
            At once, if a value or an option is wrong. `group` is refused, since its collectives
            would race those of training.
        """
        return self.save(taken_apart(tree), dest, **save_options)

    def _running(self) -> list[_Save]:
        for own in list(self._saves):
            if own.is_done and not (own.thread and own.thread.is_alive()):
                with suppress(ValueError):
                    self._saves.remove(own)
        return [own for own in list(self._saves) if own.is_awaitable()]

    def _snapshot(self, files: list[FilePlan]) -> Array:
        """Copy each file's data, and return the memory. Ties and views are in its header by now."""
        size = sum([file.data_size for file in files])
        memory = np.empty(0, np.uint8)
        with suppress(IndexError):
            memory = self._spare.pop()
        self._spare.clear()
        if memory.size < size:
            del memory  # the old goes before the new comes
            memory = np.empty(size, np.uint8)
        start = 0
        for file in files:
            table, part = file.table, memory[start : start + file.data_size]
            if file.checksums:  # they must not bless damage
                tensors = map(table.tensor_at, range(len(table)))
                check([c for own in tensors for c in required_checksums(own, every=True)])
            with sharing(file.results):
                transfer(table, IntoSink(MemorySink(part), 0))
            offsets = list(accumulate(map(NBYTES, table.specs), initial=0))[:-1]
            # A source for each file, since an executor pickles it into that file's task.
            data = FileData(Buffer(part, "view"), 0)
            file.table = Table.of_file(data, table.names, table.specs, offsets, False)
            start += file.data_size
        return memory

    def wait(self) -> None:
        """Wait until no save is running. If one has failed, raise its error."""
        while True:
            for own in self._running():
                own.wait()
            # Its callbacks may start another save. Two callbacks must not wait for each other.
            threads = [own.thread for own in list(self._saves) if own.thread and own.is_done]
            for thread in () if threading.current_thread() in threads else threads:
                thread.join()
            if not self._running():
                break
        self._raise_failure()

    def _raise_failure(self, note: str | None = None) -> None:
        with self._lock():
            failure = self._failures.pop(0) if self._failures else None
        if failure is None:
            return
        if note:
            add_note(failure, f"This is the failure of an earlier background save. {note}")
        raise failure

    def __enter__(self) -> BackgroundSaver:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.wait()
        finally:
            self._spare.clear()


def _write_and_give_back(memory: Array, spare: list[Array], *arguments: Any) -> SaveResult:
    try:
        return write(*arguments)
    finally:
        spare.append(memory)
