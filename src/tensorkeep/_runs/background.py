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
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any

from .._core.concurrency import ProcessLock, Ranks
from .._core.errors import add_note, public
from .._core.header.dtypes import Array
from .._core.storage.location import Location
from .._core.writer.options import Destination, Make, SaveKeywords, SaveOptions, destination
from .._core.writer.plan import plan
from .._core.writer.prepared import Prepared
from .._core.writer.writing import SaveResult
from .._state.recording import taken_apart
from . import snapshot
from .exiting import AwaitedThread, FailureAtExit

if TYPE_CHECKING:
    from typing_extensions import Unpack

_POLL_SECONDS = 0.05


class _Future(Future[SaveResult]):
    """A save's future. If the save fails and nobody finds out, the exit status says so."""

    error: BaseException  # of a failure, from before the future is done

    def __init__(self) -> None:
        super().__init__()
        self.unseen = FailureAtExit()

    def result(self, timeout: float | None = None) -> SaveResult:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.unseen.cancel()
        return error


class _Save:
    """One accepted save. It runs once: on a thread of its own, or else in whoever waits for it."""

    def __init__(
        self, work: Callable[[], SaveResult], after: list[_Save], failures: list[_Future]
    ) -> None:
        self.future = _Future()
        self._ended: list[object] = []
        self.process = os.getpid()
        self.thread: threading.Thread | None = None
        self._work = [work]  # whoever takes it out runs it
        self._after = after
        self._failures = failures
        self._runner: int | None = None
        self._gate = threading.Lock()  # opens when the future is done, before its other callbacks
        self._gate.acquire()
        self.future.set_running_or_notify_cancel()
        # Not a method, which would make a cycle through the future.
        self.future.add_done_callback(partial(_finish, self._ended, self._gate))

    def start(self) -> None:
        # At exit, nothing would wait for a new thread.
        if threading.main_thread().is_alive():
            # A free-threaded Python would pass on the context of whatever call this one is within.
            run = partial(Context().run, self._run)
            thread = AwaitedThread(target=run, name="tensorkeep saver", daemon=False)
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
            self.future.error = error
            self.future.unseen.arm(
                f"A background save failed, and nothing waited for it: {error!r}. Call wait(), or "
                "save inside a with block."
            )
            self._failures.append(self.future)
            self.future.set_exception(error)
        else:
            self.future.set_result(result)

    @property
    def is_done(self) -> bool:
        return bool(self._ended)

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


def _finish(ended: list[object], gate: threading.Lock, _: object) -> None:
    ended.append(True)
    gate.release()


@public
class BackgroundSaver:
    """Save in a background thread while training goes on.

    Each call returns once it holds a copy of the tensors, with their ties. One save runs at a time,
    so the next call waits for it, and then reuses its memory. Use it as a context manager: the end
    of the block waits, and frees that memory.

    A signal handler or a future's callback may call it. Ctrl-C ends only the waiting: a save that
    has returned its future is still finished. At interpreter exit, a call saves before it returns.

    With `group`, every rank makes the same calls in the same order, so not from a signal handler.
    Each copies only its own shards. Every save talks over gloo connections of its own, and so never
    races the collectives of training.

    Raises
    ------
    Exception
        A failed save's error, from the next call, from `wait` or at the end of the block. The next
        call still starts its own save, unless that goes to a file object, and a note on the error
        says which. If the program ends, and neither that nor the future has told it of a failure,
        the error is printed and the exit status is 120.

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
        self._failures: list[_Future] = []  # those that no call has raised yet
        self._lock = ProcessLock()
        self._groups: dict[Any, Any] = {}  # for each of the caller's, one with its own connections

    def save(
        self, tensors: Mapping[str, Any], dest: Destination, **save_options: Unpack[SaveKeywords]
    ) -> Future[SaveResult]:
        """Copy tensors, and start to save the copy.

        Parameters
        ----------
        tensors : mapping
            Anything that `tensorkeep.save` takes.
        dest : path, URL or binary file object
            As for `tensorkeep.save`.
        **save_options
            The options of `tensorkeep.save`. `progress` is called in the background thread.

        Returns
        -------
        concurrent.futures.Future
            The future of the `SaveResult`.

        Raises
        ------
        TypeError, ValueError
            At once, if a value or an option is wrong.
        """
        return self._submit(lambda _: tensors, dest, SaveOptions.of(save_options))

    def _submit(
        self,
        make: Make,
        dest: Destination | Location,
        options: SaveOptions,
        write: Callable[[Prepared, Ranks], SaveResult] = lambda prepared, _: prepared.write(),
    ) -> Future[SaveResult]:
        """Plan and copy the tensors that `make` returns, and `write` them in the background."""
        while True:
            for earlier in self._running():
                earlier.wait()
            with self._lock():
                if self._running():  # another thread came first
                    continue
                has_failed = bool(self._failures)
                if has_failed and hasattr(dest, "write"):  # a second try would append to it
                    self._raise_failure("This call's save was not started: call it again.")
                ranks, prepared = self._prepared(make, dest, options)
                memory = ranks.all_or_none(partial(snapshot.take, prepared, self._spare))
                work = partial(
                    _then_give_back, partial(write, prepared, ranks), memory, self._spare
                )
                save = _Save(work, self._running(), self._failures)
                self._saves.append(save)
            break
        save.start()
        if has_failed or save.thread is None:
            self._raise_failure(
                "This call's save was started all the same." if has_failed else None
            )
        return save.future

    def _prepared(
        self, make: Make, dest: Destination | Location, options: SaveOptions
    ) -> tuple[Ranks, Prepared]:
        group = options.group
        if group is None:
            options = options.checked(tensors := make(Ranks()))
            target = destination(dest, options)
            return Ranks(), Prepared(plan(tensors, options), target, options)
        from .._core.writer import groups, ranks

        if group not in self._groups:
            self._groups[group] = groups.Group(group)
        return self._groups[group], ranks.prepare(make, dest, options, self._groups[group])

    def save_tree(
        self, tree: Any, dest: Destination, **save_options: Unpack[SaveKeywords]
    ) -> Future[SaveResult]:
        """Copy a tree, and start to save the copy.

        Parameters
        ----------
        tree : object
            Anything that `tensorkeep.save_tree` takes.
        dest : path, URL or binary file object
            As for `tensorkeep.save`.
        **save_options
            The options of `tensorkeep.save`. `progress` is called in the background thread.

        Returns
        -------
        concurrent.futures.Future
            The future of the `SaveResult`.

        Raises
        ------
        TypeError, ValueError
            At once, if a value or an option is wrong.
        """
        return self._submit(partial(taken_apart, tree), dest, SaveOptions.of(save_options))

    def _running(self) -> list[_Save]:
        for save in list(self._saves):
            if save.is_done and not (save.thread and save.thread.is_alive()):
                with suppress(ValueError):
                    self._saves.remove(save)
        return [save for save in list(self._saves) if save.is_awaitable()]

    def wait(self) -> None:
        """Wait until no save is running. If one has failed, raise its error."""
        while True:
            for save in self._running():
                save.wait()
            # Its callbacks may start another save. Two callbacks must not wait for each other.
            threads = [save.thread for save in list(self._saves) if save.thread and save.is_done]
            if threading.current_thread() not in threads:
                for thread in threads:
                    thread.join()
            if not self._running():
                break
        self._raise_failure()

    def _raise_failure(self, note: str | None = None) -> None:
        with self._lock():
            failure = self._failures.pop(0) if self._failures else None
        if failure is None:
            return
        failure.unseen.cancel()
        if note:
            add_note(failure.error, f"This is the failure of an earlier background save. {note}")
        raise failure.error

    def __enter__(self) -> BackgroundSaver:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.wait()
        finally:
            self._spare.clear()
            self._groups.clear()


def _then_give_back(
    write: Callable[[], SaveResult], memory: Array, spare: list[Array]
) -> SaveResult:
    try:
        return write()
    finally:
        spare.append(memory)
