"""The one process that changes a run's folder: it saves a step, and then rotates the old ones."""

from __future__ import annotations

from contextlib import ExitStack, suppress

from tensorkeep.errors import Error, add_note
from tensorkeep.runs import steps
from tensorkeep.runs.reuse import Reuse
from tensorkeep.runs.rotation import Policy
from tensorkeep.runs.steps import Step
from tensorkeep.storage.location import Location
from tensorkeep.threads import ProcessLock, capped
from tensorkeep.write.prepared import Prepared, Ranks
from tensorkeep.write.result import SaveResult


class RunWriter:
    """Every rank has one. Only rank 0's locks, numbers and deletes."""

    def __init__(self, run: Location, policy: Policy, durable: bool, reuse: bool) -> None:
        self._run = run
        self._policy = policy
        self._durable = durable
        self._reuse = Reuse() if reuse else None
        self._lock = ProcessLock()
        self._claim: ExitStack | None = None
        self._sequence = 0
        # As far as this writer knows, so that a long run does not open all its steps at each save.
        self._complete: dict[int, Step] = {}
        self._untidy: set[int] = set()

    def next_sequence(self) -> int:
        with self._lock():
            if self._claim is None:
                self._begin()
            self._sequence += 1
            return self._sequence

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
            self._claim = claim.pop_all()

    def release(self) -> None:
        if self._claim is not None:
            self._claim.close()

    def write(self, step: Step, prepared: Prepared, ranks: Ranks) -> SaveResult:
        folder = steps.folder_of(self._run, step.number)
        with capped(prepared.settings.threads):
            fingerprints = self._reuse.arrange(prepared) if self._reuse else {}
            try:
                ranks.by_the_first(lambda: self._before(step.number, folder))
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

    def _before(self, number: int, folder: Location) -> None:
        with suppress(OSError):  # which is raised after the save, since that matters more
            self._tidy()
        self._untidy.add(number)
        steps.begin(folder, self._durable)

    def _after_failure(self, number: int, folder: Location, ranks: Ranks) -> None:
        if not ranks.rank:
            self._complete.pop(number, None)
            with suppress(Exception):  # the old save of that step, or this one, may be whole
                self._complete[number] = steps.read(folder, number)
            self._tidy()

    def _tidy(self) -> None:
        for number in sorted(self._untidy):
            steps.tidy(steps.folder_of(self._run, number))
            self._untidy.remove(number)

    def _after(self, step: Step) -> None:
        present = set(steps.numbers_in(self._run))  # the user may have moved some away
        self._complete = {n: own for n, own in self._complete.items() if n in present}
        # Read back, since older steps are deleted on the strength of it.
        self._complete[step.number] = steps.read(
            steps.folder_of(self._run, step.number), step.number
        )
        self._tidy()
        while doomed := self._policy.doomed(
            ordered := sorted(self._complete.values(), key=steps.order)
        ):
            # Look again before deleting: at those that go, and at those that are the reason why.
            kept = (
                ordered[-(self._policy.keep or 1) :]
                + self._policy.ranked(ordered)[: self._policy.keep_best]
            )
            if self._are_as_known({own.number for own in [*doomed, *kept]} - {step.number}):
                for own in doomed:
                    self._untidy.add(own.number)
                    steps.delete(steps.folder_of(self._run, own.number), self._durable)
                    del self._complete[own.number]
                    self._untidy.remove(own.number)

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
