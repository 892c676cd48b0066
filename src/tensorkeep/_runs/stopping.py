"""Signals that ask a run to stop, held back until the run asks about them."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterable
from typing import Any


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

    def _handle(self, number: int, frame: object) -> None:
        # A forked worker must still die of it.
        if self.received is None and os.getpid() == self._process:
            self.received = number
            return
        self.is_answered = True
        self._give_back()
        signal.raise_signal(number)

    def _give_back(self) -> None:
        while self._handlers:
            number, old = self._handlers.popitem()
            signal.signal(number, signal.SIG_DFL if old is None else old)

    def end(self) -> None:
        self._give_back()
        if self.received is not None and not self.is_answered:
            self.is_answered = True
            signal.raise_signal(self.received)
