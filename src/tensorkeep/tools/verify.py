"""`verify`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import ChecksumError, Error, quoted
from tensorkeep.format import skeleton
from tensorkeep.read.delta import Delta
from tensorkeep.read.opener import IsDeltaError, Openable, OpenOptions, open_contents
from tensorkeep.storage.source import prefetch, reading_from
from tensorkeep.tensor.base import graph_of, readable
from tensorkeep.tensor.checksum import Checksum
from tensorkeep.tensor.contents import Contents
from tensorkeep.tensor.patched import Patched
from tensorkeep.tensor.stored import Stored, sources_of
from tensorkeep.tensor.table import Table
from tensorkeep.tensor.transfer import Meter, Progress, Target, check, required_checksums, transfer
from tensorkeep.threads import capped

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. It is true if there are no problems.

    Attributes
    ----------
    problems : list of str
        A message for each.
    checked : int
        How many names had a checksum that passed. Without checksums, damaged values cannot be seen.
    """

    problems: list[str]
    checked: int

    @property
    def ok(self) -> bool:
        """Whether there are no problems."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


class _Findings(Target):
    def __init__(self) -> None:
        self.problems: list[str] = []

    def damaged(self, error: ChecksumError) -> None:
        self.problems.append(str(error))


def verify(
    source: Openable, *, progress: Progress | None = None, **open_options: Unpack[OpenOptions]
) -> Verification:
    """Check a checkpoint's structure and all its checksums. Zip files are checked by their CRCs.

    A delta is checked by itself. To see whether it fits a base, verify the adapted Checkpoint.

    Parameters
    ----------
    source : source
        Anything that `open` takes.
    progress : callable, optional
        Called with `(done_bytes, total_bytes)`, in the calling thread.
    **open_options
        The options of `open`: `mode`, `format`, `root`, `verify`, `repair`, `storage_options`,
        `framework`, `device`, `stem`, `variant` and `threads`.

    Returns
    -------
    Verification
        A malformed or damaged file is reported here, and not raised.

    Raises
    ------
    OSError
        If the source is missing or cannot be read.

    Examples
    --------
    >>> data = tk.dumps({"w": np.ones(2)}, checksums=True)
    >>> tk.verify(data).ok, tk.verify(data[:-1] + b"!").ok
    (True, False)
    """
    options: Any = {**open_options, "verify": True}
    try:
        contents, problems = _opened(source, options)
    except Error as error:
        return Verification([str(error)], 0)
    tensors = [entry.tensor for entry in contents.table.values()]
    sources = sources_of(*tensors)
    found: list[list[Checksum]] = []
    with capped(open_options.get("threads")):
        with reading_from(prefetch([r for s in sources for r in s.requests(0, 0)])):
            for tensor in tensors:
                try:
                    for node in graph_of(readable(tensor)):
                        if isinstance(node, Stored) and node.spec.size:
                            node.source.locate()
                    found.append(required_checksums(tensor, every=True))
                except Error as error:
                    problems.append(str(error))
        checksums = list({id(own): own for group in found for own in group}.values())
        patched = [node for node in graph_of(*tensors) if isinstance(node, Patched)]
        total = sum([own.size for own in checksums if not own.passed])
        meter = Meter(progress, total + sum([node.spec.nbytes for node in patched]))
        problems += _damage(checksums, meter)
        problems += (misfits := _misfits(patched, meter))
    checked = sum([bool(group) and all(own.passed for own in group) for group in found])
    checked = 0 if misfits else checked
    return Verification(list(dict.fromkeys(problems)), checked)


def _opened(source: Openable, options: Any) -> tuple[Contents, list[str]]:
    try:
        contents = open_contents(source, **options)
    except IsDeltaError as found:
        delta = Delta(found.contents, found.label)
        return delta.contents, _tree_problems(delta.contents, delta.record.names())
    return contents, _tree_problems(contents, contents.table)


def _misfits(patched: list[Patched], meter: Meter) -> list[str]:
    """A delta's checksums are of its result, so only applying it checks them."""
    problems = []
    for node in patched:
        try:
            transfer(Table.of_tensors({"": node}), Target(), meter)
        except Error as error:
            problems.append(str(error))
    return problems


def _damage(checksums: list[Checksum], meter: Meter) -> list[str]:
    findings = _Findings()
    try:
        check(checksums, findings, meter)
    except Error:  # something cannot even be read, so take each by itself
        for own in checksums:
            try:
                check([own])
            except Error as error:
                findings.problems.append(str(error))
    return sorted(findings.problems)


def _tree_problems(contents: Contents, names: Iterable[str]) -> list[str]:
    if contents.nesting is None:
        return []
    slots = {
        node.name
        for _, node in skeleton.walk(contents.nesting.skeleton())
        if isinstance(node, skeleton.Slot)
    }
    odd = sorted(slots ^ set(names))
    return [
        f"The tree record and the tensors disagree on {quoted(name)}. If this is one shard, "
        "verify its folder."
        for name in odd
    ]
