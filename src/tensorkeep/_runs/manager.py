"""`CheckpointManager`."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from .._core.concurrency import Ranks
from .._core.errors import Error, FormatError, public
from .._core.messages import quoted
from .._core.reader.opener import PathOrURL
from .._core.storage.local import LocalPath
from .._core.storage.locating import locate
from .._core.storage.location import Location
from .._core.writer.options import SaveKeywords, SaveOptions
from .._core.writer.writing import SaveResult
from .._state.recording import taken_apart
from .._state.restore.api import Request, run
from . import steps as stepping
from .background import BackgroundSaver
from .rotation import Policy
from .run_writer import RunWriter
from .steps import Step
from .stopping import Stopping

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ATTEMPTS = 20  # to load the latest step, while a writer keeps deleting it


@public
class CheckpointManager:
    """Save a training run's steps in the background, keep some of them, and resume from the latest.

    Each step is a subfolder such as `step-00000120`: an ordinary checkpoint, which can be opened,
    copied or deleted by itself. Old steps are deleted only after a new one is complete and synced,
    so a crash at any moment leaves the newest complete step. Use it as a context manager: the end
    of the block waits for the last save.

    Only a manager that saves changes the folder, and a second one that does so is refused. A
    store has no locks, so there a manager raises once it finds a later step that it did not save.
    Any number of others may read.

    Parameters
    ----------
    folder : path or URL
        The run's folder. The first save creates it.
    keep : int, optional
        How many of the last saves to keep. By default, all.
    keep_every : int, optional
        Also keep each step whose number is a multiple of this.
    minimize, maximize : str, optional
        The metric that makes a step the best. NaN is never best. Until a step has it, a save with
        other metrics must have it too, so that a misspelt name cannot cost the best step.
    keep_best : int
        Also keep this many of the best steps.
    reuse : bool
        Hard-link the shards of unchanged tensors from the step before, or copy them within a
        store. That starts with a process's third save. Linked steps share any damage.
    stop_on : list of signals
        Within the `with` block, these only make `should_stop` true. A second signal, or one that
        nobody has asked about by the end of the block, goes to the old handler. The workers of
        a DataLoader that are forked within the block outlive these signals.
    overwrite : bool
        Allow a first save that is not above the folder's latest step, though nothing was loaded.
        That starts the run again, and its old steps are deleted in their turn.
    **save_options
        The options of `save`, except `stem` and `variant`. `checksums` and `durable` are true by
        default, and `max_shard_size` is "5GB". With `group`, every rank makes the same calls of
        `save`, `load_into` and `should_stop`.

    Raises
    ------
    TypeError, ValueError
        If an option is wrong.

    Examples
    --------
    >>> state = {"w": np.zeros(2)}
    >>> with tk.CheckpointManager("run", keep=2, minimize="loss") as manager:
    ...     start = manager.load_into(state) or 0
    ...     for step in range(start + 1, 6):
    ...         state["w"] += 1
    ...         _ = manager.save(step, state, metrics={"loss": abs(step - 2)})
    >>> manager.steps, manager.best
    ([2, 4, 5], 2)
    """

    def __init__(
        self,
        folder: PathOrURL,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        minimize: str | None = None,
        maximize: str | None = None,
        keep_best: int = 1,
        reuse: bool = False,
        stop_on: Iterable[int] = (),
        overwrite: bool = False,
        **save_options: Unpack[SaveKeywords],
    ) -> None:
        if minimize is not None and maximize is not None:
            raise ValueError("Pass minimize or maximize, not both.")
        metric = maximize if minimize is None else minimize
        if metric is not None and not isinstance(metric, str):
            raise TypeError(f"minimize and maximize take a metric's name, not {quoted(metric)}.")
        if save_options.get("stem") or save_options.get("variant"):
            raise TypeError("A step holds one checkpoint, so pass no stem or variant.")
        self._policy = Policy(
            None if keep is None else _whole(keep, "keep", 1),
            None if keep_every is None else _whole(keep_every, "keep_every", 1),
            metric,
            -1 if minimize is None else 1,
            _whole(keep_best, "keep_best", 0),
        )
        given: Any = {key: value for key, value in save_options.items() if value is not None}
        defaults: Any = {"checksums": True, "durable": True, "max_shard_size": "5GB"}
        self._options = SaveOptions.of(defaults | given).checked()
        self._folder = locate(folder, self._options.storage_options)
        self._stopping = Stopping([stop_on] if isinstance(stop_on, int) else stop_on)
        self._saver = BackgroundSaver()
        self._writer = RunWriter(
            self._folder, self._policy, bool(self._options.durable), reuse, overwrite
        )
        self._control: Ranks | None = None
        self._is_closed = False

    def _ranks(self) -> Ranks:
        """For the caller's thread. The saver has connections of its own."""
        if self._control is None and self._options.group is not None:
            from .._core.writer.groups import Group

            self._control = Group(self._options.group)
        return self._control or Ranks()

    def _where(self, step: int) -> Location:
        return stepping.folder_of(self._folder, step)

    def save(
        self, step: int, tree: Any, *, metrics: Mapping[str, Any] | None = None
    ) -> Future[SaveResult]:
        """Copy a tree, and start to save the copy as a step. Saving a step again replaces it.

        Parameters
        ----------
        step : int
            Its number, from 0.
        tree : object
            Anything that `save_tree` takes.
        metrics : dict, optional
            Numbers by name. With `group`, those of rank 0 are stored.

        Returns
        -------
        concurrent.futures.Future
            The future of the `SaveResult`. It is done when the old steps have been deleted too.

        Raises
        ------
        TypeError, ValueError
            At once, if an argument is wrong, or the save would start the run again by accident.
        BlockingIOError
            If another manager saves to this folder.
        Error
            If another has saved a step since this one loaded or saved.
        Exception
            An earlier save's failure, as from a `BackgroundSaver`.
        """
        if self._is_closed:
            raise ValueError("This CheckpointManager is closed. Save inside its with block.")
        ranks = self._ranks()

        def described() -> Step:
            number, values = _whole(step, "step", 0), self._checked(metrics)
            return Step(number, 0 if ranks.rank else self._writer.admit(number, values), values)

        first, *others = ranks.share(described)
        if odd := {other.number for other in others} - {first.number}:
            raise ValueError(f"Rank 0 saves step {first.number}, and another rank step {min(odd)}.")
        make = partial(taken_apart, tree, step=first.field())
        write = partial(self._writer.write, first)
        return self._saver._submit(make, self._where(first.number), self._options, write)

    def _checked(self, metrics: Mapping[str, Any] | None) -> stepping.Metrics:
        values: stepping.Metrics = {}
        for name, value in dict(metrics or {}).items():
            with suppress(AttributeError, RuntimeError, ValueError):
                value = value.item()
            if not isinstance(name, str) or not isinstance(value, (int, float)):
                raise TypeError(
                    f"metrics must map names to numbers, but {quoted(name)} is {quoted(value)}. "
                    "Put other values in the tree."
                )
            values[str(name)] = int(value) if isinstance(value, int) else float(value)
        return values

    def load_into(self, target: Any, step: int | None = None, **options: Any) -> int | None:
        """Load a step into a live tree, and check its checksums on the way.

        Parameters
        ----------
        target : object
            As for `tensorkeep.load_into`.
        step : int, optional
            Which one. By default, the one that was saved last.
        **options
            The options of `tensorkeep.load_into`, such as `strict`, `root` and `device`.

        Returns
        -------
        int or None
            The step, or None if the run has none yet. Then nothing has changed.

        Raises
        ------
        FormatError
            If the step is damaged. The message names the step before it, and the target may be
            partly filled. Without `step`, also if any step cannot be read, as it may be the latest.
        RestoreError
            If the step does not fit the target.
        OSError
            If there is no such step, or the folder cannot be listed.
        """
        self.wait()
        ranks = self._ranks()
        fields = {
            key: options.pop(key) for key in ("strict", "device", "progress") if key in options
        }
        request = Request(True, ranks=ranks, **fields)
        options.setdefault("threads", self._options.threads)
        for attempts in range(_ATTEMPTS if step is None and ranks.size == 1 else 0, -1, -1):
            number, sequence = ranks.by_the_first(lambda: self._to_load(step))
            if number is None:
                break
            try:
                run(target, self._where(number), request, options)
                break
            except (Error, FileNotFoundError) as error:
                steps = self.steps
                if attempts and steps and number not in steps:  # a writer has moved on
                    continue
                if isinstance(error, FormatError):
                    before = steps[: steps.index(number)] if number in steps else steps
                    error.args = (f"Step {number} is damaged: {error} {_way_back(before)}",)
                raise
        self._writer.note_load(sequence, number is not None)
        return number

    def _to_load(self, step: int | None) -> tuple[int | None, int]:
        """Which step, and the sequence number of the folder's latest save."""
        found = stepping.survey(self._folder)
        sequence = max([complete.sequence for complete in found.complete], default=0)
        if step is not None:
            return _whole(step, "step", 0), sequence
        steps = [step.number for step in found.complete]
        if found.unreadable:
            number, why = max(found.unreadable.items())
            raise FormatError(
                f"Step {number} cannot be read, and may be the latest: {why} Mend it, or move it "
                f"out of {self._folder.label}. {_way_back(steps)}"
            )
        return steps[-1] if steps else None, sequence

    @property
    def steps(self) -> list[int]:
        """The complete steps, oldest save first. This does not wait for a running save."""
        return [step.number for step in stepping.survey(self._folder).complete]

    @property
    def latest(self) -> int | None:
        """The complete step that was saved last, which need not have the highest number."""
        return next(reversed(self.steps), None)

    @property
    def best(self) -> int | None:
        """The complete step with the best value of the metric, or None if none has one."""
        ranked = self._policy.ranked(stepping.survey(self._folder).complete)
        return ranked[0].number if ranked else None

    def path(self, step: int) -> str:
        """The path or URL of a step's folder, for `open` or any other reader.

        Parameters
        ----------
        step : int
            Its number. It need not have been saved.

        Raises
        ------
        TypeError, ValueError
            If that is no whole number from 0.
        """
        folder = self._where(_whole(step, "step", 0))
        return folder.path if isinstance(folder, LocalPath) else str(folder)

    def metrics(self, step: int) -> dict[str, float]:
        """The metrics that a step was saved with.

        Parameters
        ----------
        step : int
            Its number.

        Raises
        ------
        FileNotFoundError
            If there is no such step.
        """
        number = _whole(step, "step", 0)
        return stepping.read(stepping.folder_of(self._folder, number), number).metrics

    def should_stop(self) -> bool:
        """Whether a signal of `stop_on` has reached any rank. All ranks get the same answer.

        Raises
        ------
        ValueError
            If there is `stop_on`, and the `with` block has not begun.
        """
        stopping = self._stopping
        if not stopping.signals or self._is_closed:
            return stopping.received is not None or stopping.is_answered
        if not stopping.has_started:
            raise ValueError(
                "stop_on holds signals back only inside the manager's with block, so a signal "
                "would end this run unsaved. Write `with CheckpointManager(...) as manager:`."
            )
        stopping.is_answered |= any(self._ranks().share(lambda: stopping.received is not None))
        return stopping.is_answered

    def wait(self) -> None:
        """Wait until no save is running. If one has failed, raise its error."""
        self._saver.wait()

    def close(self) -> None:
        """Wait, and then free the copy, the folder's lock and the signals. Reading still works."""
        self._is_closed = True
        try:
            self._saver.__exit__()
        finally:
            # After Ctrl-C a save may still run. It holds the writer, and with that the lock.
            if not self._saver._running():
                self._writer.release()
            self._writer = RunWriter(self._folder, self._policy, True, False, False)
            self._control = None
            self._stopping.end()

    def __enter__(self) -> CheckpointManager:
        self._stopping.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._stopping.give_way_to(error)
        self.close()


def _whole(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {quoted(value)}.")
    if not least <= (number := operator.index(value)) < 10**18:
        raise ValueError(f"{name} must be from {least} to 10**18, not {quoted(number)}.")
    return number


def _way_back(steps: list[int]) -> str:
    if not steps:
        return "There is no complete step before it."
    return f"To resume from the step before it, pass step={steps[-1]}."
