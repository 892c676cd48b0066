"""Signals that ask a run to stop, held back until the run asks about them.

torchrun and Slurm send the signal to a DataLoader's workers too. torch lets them die of it, and
then raises in the main process, wherever that is. So a worker that is forked meanwhile ignores it.
Any other dies, but torch is kept from raising, so that the step under way can end and be saved.
"""

from __future__ import annotations

import multiprocessing.util
import os
import signal
import threading
from collections.abc import Iterable
from typing import Any

from .._core.errors import add_note

_TORCHS_WATCH = "torch.utils.data._utils.signal_handling"


class Stopping:
    def __init__(self, signals: Iterable[int]) -> None:
        self.signals = list(dict.fromkeys(map(signal.Signals, signals)))
        self.received: int | None = None
        self.is_answered = False  # whether the run has been told to stop
        self.has_started = False
        self._handlers: dict[int, Any] = {}

    def start(self) -> None:
        self._process, self.has_started = os.getpid(), True
        try:
            for number in self.signals:
                self._handlers[number] = signal.signal(number, self._handle)
        except BaseException:
            self._give_back()
            raise
        if self.signals and hasattr(signal, "sigwaitinfo"):
            multiprocessing.util.register_after_fork(self, Stopping._shield)  # while `self` lives

    def _shield(self) -> None:
        """In a new process. Blocking outlasts the handler that torch then sets."""
        target = getattr(multiprocessing.current_process(), "_target", None)
        if self._handlers and getattr(target, "__name__", "") == "_worker_loop":
            signal.pthread_sigmask(signal.SIG_BLOCK, self.signals)
            threading.Thread(target=self._end_with_parents_signal, daemon=True).start()

    def _end_with_parents_signal(self) -> None:
        while signal.sigwaitinfo(self.signals).si_pid != os.getppid():
            pass
        os._exit(0)  # as torch's handler does

    def _handle(self, number: int, frame: object) -> None:
        # A forked worker must still die of it.
        if self.received is None and os.getpid() == self._process:
            self.received = number
            watch = hasattr(signal, "SIGCHLD") and signal.getsignal(signal.SIGCHLD)
            if getattr(watch, "__module__", "") == _TORCHS_WATCH:
                self._handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return
        self.is_answered = True
        self._give_back()
        signal.raise_signal(number)

    def _give_back(self) -> None:
        while self._handlers:
            number, old = self._handlers.popitem()
            signal.signal(number, signal.SIG_DFL if old is None else old)

    def give_way_to(self, error: Exception) -> None:
        """Passing the signal on would end the process before the error is shown."""
        if self.received is not None and not self.is_answered:
            self.is_answered = True
            name = signal.Signals(self.received).name
            add_note(
                error, f"{name} had asked the run to stop, and it had not yet called should_stop."
            )

    def end(self) -> None:
        self._give_back()
        if self.received is not None and not self.is_answered:
            self.is_answered = True
            signal.raise_signal(self.received)
