"""The one process that changes a run's folder: it saves a step, and then rotates the old ones."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress

from .._core.concurrency import ProcessLock, Ranks, capped
from .._core.errors import Error, FormatError, UnsupportedError, add_note
from .._core.messages import listed, quoted
from .._core.storage.location import Location
from .._core.writer.prepared import Prepared
from .._core.writer.writing import SaveResult
from . import steps
from .reuse import Reuse
from .rotation import Policy
from .steps import Step


class RunWriter:
    """Every rank has one. Only rank 0's locks, numbers and deletes."""

    def __init__(
        self, run: Location, policy: Policy, durable: bool, reuse: bool, overwrite: bool
    ) -> None:
        self._run = run
        self._policy = policy
        self._durable = durable
        self._reuse = Reuse() if reuse else None
        self._lock = ProcessLock()
        self._claim: ExitStack | None = None
        self._sequence = 0
        self._may_go_back = overwrite  # whether a step may be one that the folder has passed
        self._overwrites = overwrite
        self._seen: int | None = None  # the latest sequence number in the folder at the last look
        self._unreadable: set[int] = set()
        self._has_metric = False
        # As far as this writer knows, so that a long run does not open all its steps at each save.
        self._complete: dict[int, Step] = {}
        self._untidy: set[int] = set()

    def note_load(self, sequence: int, found_step: bool) -> None:
        with self._lock():
            self._may_go_back |= found_step
            if self._claim is None or sequence > (self._seen or 0):
                self.release()  # so that the next save looks at the folder afresh
                self._seen = sequence

    def admit(self, number: int, metrics: steps.Metrics) -> int:
        """The sequence number for a new save, unless that save looks like an accident."""
        with self._lock():
            is_first = self._claim is None
            if is_first:
                self._begin()
            try:
                self._check_step(number, metrics)
            except BaseException:
                if is_first:
                    self.release()
                raise
            self._may_go_back = True
            self._sequence += 1
            return self._sequence

    def _check_step(self, number: int, metrics: steps.Metrics) -> None:
        metric = self._policy.metric
        if metrics and metric is not None and metric not in metrics and not self._has_metric:
            raise ValueError(
                f"The best step is chosen by {quoted(metric)}, which no step has, and the metrics "
                f"are {listed(metrics)}. Correct the name. Or if it is measured only later, pass "
                "float('nan') for it until then."
            )
        if not self._may_go_back:
            last = sorted(self._complete.values(), key=steps.order)[-1:]
            latest = max([*self._unreadable, *[step.number for step in last]], default=-1)
            if number <= latest:
                raise ValueError(
                    f"{self._run.label} holds a run that has reached step {latest}, and this "
                    f"manager has loaded nothing, so step {number} would start it again and delete "
                    "its steps. Call load_into first, use another folder, or pass overwrite=True."
                )
        self._has_metric |= metric in metrics

    def _begin(self) -> None:
        self._run.make_folder()
        with ExitStack() as claim:
            claim.enter_context(self._run.claimed())
            if self._durable:
                self._run.parent().sync()
            found = steps.survey(self._run)
            self._complete = {step.number: step for step in found.complete}
            self._untidy = set(found.untidy)
            self._sequence = max([step.sequence for step in found.complete], default=0)
            if self._seen is not None and self._sequence > self._seen and not self._overwrites:
                raise self._overtaken(found.complete[-1])
            self._seen = self._sequence
            self._unreadable = set(found.unreadable)
            if found.unreadable:
                # Any of those may be the latest, and readable tomorrow. No count can have reached
                # the clock's microseconds.
                self._sequence = max(self._sequence, time.time_ns() // 1000)
            self._has_metric |= any(self._policy.metric in s.metrics for s in found.complete)
            self._claim = claim.pop_all()

    def _overtaken(self, step: Step) -> Error:
        return Error(
            f"Another manager has saved step {step.number} to {self._run.label} since this one "
            "looked, so this one has stopped. Give each run a folder of its own, or go on from "
            "that step with load_into."
        )

    def _check_alone(self) -> set[int]:
        """Raise if another manager has saved meanwhile, as it can where there are no locks.

        Returns the numbers of the steps in the folder.
        """
        present = set(steps.numbers_in(self._run))
        last = sorted(self._complete.values(), key=steps.order)[-1:]
        suspects = present - self._complete.keys() - self._unreadable
        if not self._run.has_locks:  # it may have saved under a number of ours
            suspects |= present & {step.number for step in last}
        for number in sorted(suspects):
            try:
                step = steps.read(steps.folder_of(self._run, number), number)
            except (FormatError, UnsupportedError, FileNotFoundError, NotADirectoryError):
                continue
            is_ours = steps.order(step) in map(steps.order, last)
            if not is_ours and step.sequence > (self._seen or 0):
                raise self._overtaken(step)
        return present

    def release(self) -> None:
        if self._claim is not None:
            self._claim.close()
            self._claim = None

    def write(self, step: Step, prepared: Prepared, ranks: Ranks) -> SaveResult:
        folder = steps.folder_of(self._run, step.number)
        with capped(prepared.options.threads):
            ranks.by_the_first(self._check_alone)
            fingerprints = self._reuse.arrange(prepared) if self._reuse else {}
            try:
                ranks.by_the_first(lambda: self._before(step, folder))
                result = prepared.write()
            except BaseException:
                with suppress(Exception):  # what was written may be what fills the disk
                    self._after_failure(step.number, folder, ranks)
                raise
            if self._reuse:
                self._reuse.remember(prepared, folder, fingerprints)
            try:
                ranks.by_the_first(lambda: self._after(step))
            except Exception as error:
                add_note(
                    error, f"Step {step.number} was saved. This failed in clearing older ones."
                )
                raise
        return result

    def _before(self, step: Step, folder: Location) -> None:
        with suppress(OSError):  # which is raised after the save, since that matters more
            self._tidy()
        self._untidy.add(step.number)
        steps.begin(folder, self._durable)

    def _after_failure(self, number: int, folder: Location, ranks: Ranks) -> None:
        if not ranks.rank:
            self._complete.pop(number, None)
            self._unreadable.add(number)  # if it turns out whole, it is no other manager's
            with suppress(Exception):  # the old save of that step, or this one, may be whole
                self._complete[number] = steps.read(folder, number)
            self._tidy()

    def _tidy(self) -> None:
        for number in sorted(self._untidy):
            steps.tidy(steps.folder_of(self._run, number))
            self._untidy.remove(number)

    def _after(self, step: Step) -> None:
        # Read back, since older steps are deleted on the strength of it.
        self._complete[step.number] = steps.read(
            steps.folder_of(self._run, step.number), step.number
        )
        present = self._check_alone()  # the user may have moved some away
        self._complete = {n: old for n, old in self._complete.items() if n in present}
        self._seen = step.sequence
        self._tidy()
        while doomed := self._policy.doomed(
            ordered := sorted(self._complete.values(), key=steps.order)
        ):
            # Look again before deleting: at those that go, and at those that are the reason why.
            kept = (
                ordered[-(self._policy.keep or 1) :]
                + self._policy.ranked(ordered)[: self._policy.keep_best]
            )
            if self._are_as_known({old.number for old in [*doomed, *kept]} - {step.number}):
                for old in doomed:
                    self._untidy.add(old.number)
                    steps.delete(steps.folder_of(self._run, old.number), self._durable)
                    del self._complete[old.number]
                    self._untidy.remove(old.number)

    def _are_as_known(self, numbers: set[int]) -> bool:
        before = dict(self._complete)
        for number in numbers:
            try:
                self._complete[number] = steps.read(steps.folder_of(self._run, number), number)
            except (Error, FileNotFoundError, PermissionError):
                del self._complete[number]
        return self._complete.keys() == before.keys() and all(
            self._complete[n].sequence == before[n].sequence for n in numbers
        )
