"""`verify`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._core.checkpoint import contents_of
from .._core.concurrency import capped
from .._core.errors import ChecksumError, Error, public
from .._core.header import skeleton
from .._core.messages import quoted
from .._core.options import OpenKeywords
from .._core.reader import streams
from .._core.reader.opener import Openable, open_with
from .._core.storage.incoming import Incoming
from .._core.storage.local_sources import can_seek
from .._core.storage.source import Source, prefetch, reading_from
from .._core.tensor.base import graph_of, readable
from .._core.tensor.checksum import Checksum
from .._core.tensor.contents import Contents
from .._core.tensor.stored import Stored, sources_of
from .._core.tensor.table import Table
from .._core.tensor.transfer import (
    Meter,
    Progress,
    Target,
    check,
    required_checksums,
    transfer,
)
from .._deltas.opening import Delta
from .._deltas.patched import Patched

if TYPE_CHECKING:
    from typing_extensions import Unpack


@public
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


@public
def verify(
    source: Openable, *, progress: Progress | None = None, **open_options: Unpack[OpenKeywords]
) -> Verification:
    """Check a checkpoint's structure and all its checksums. Zip files are checked by their CRCs.

    A delta is checked by itself. To see whether it fits a base, verify the adapted Checkpoint.

    Parameters
    ----------
    source : source
        Anything that `load` takes. A stream that cannot seek is read to its end, in constant
        memory. A file that is named .safetensors must be one.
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
    if hasattr(source, "read") and not (isinstance(source, Source) or can_seek(source)):
        return _verify_stream(Incoming(source), options, progress)
    return _verify(source, options, progress)


def _verify_stream(stream: Incoming, options: Any, progress: Progress | None) -> Verification:
    result = _verify(stream, options, progress)
    try:
        if hasattr(stream, "size"):  # its header was sound
            streams.check_ends(stream, not options.get("repair"))
    except Error as error:
        return Verification(list(dict.fromkeys([*result.problems, str(error)])), result.checked)
    return result


def _verify(source: Any, options: Any, progress: Progress | None) -> Verification:
    try:
        contents, problems = _opened(source, options)
    except Error as error:
        return Verification([str(error)], 0)
    tensors = [entry.tensor for entry in contents.table.values()]
    sources = sources_of(*tensors)
    found: list[list[Checksum]] = []
    with capped(options.get("threads")):
        with reading_from(prefetch([r for s in sources for r in s.requests(0, 0)])):
            for tensor in tensors:
                try:
                    for node in graph_of(readable(tensor)):
                        if isinstance(node, Stored) and node.spec.size:
                            node.source.locate()
                    found.append(required_checksums(tensor, every=True))
                except Error as error:
                    problems.append(str(error))
        checksums = list({id(checksum): checksum for group in found for checksum in group}.values())
        if isinstance(source, Incoming):
            checksums.sort(key=lambda checksum: checksum.offset)
        patched = [node for node in graph_of(*tensors) if isinstance(node, Patched)]
        total = sum([checksum.size for checksum in checksums if not checksum.passed])
        meter = Meter(progress, total + sum([node.spec.nbytes for node in patched]))
        problems += _damage(checksums, meter)
        problems += (misfits := _misfits(patched, meter))
    checked = sum([bool(group) and all(checksum.passed for checksum in group) for group in found])
    checked = 0 if misfits else checked
    return Verification(list(dict.fromkeys(problems)), checked)


def _opened(source: Openable, options: Any) -> tuple[Contents, list[str]]:
    contents = contents_of(
        open_with(source, options, allows_delta=True, checks_names=True, streams="once")
    )
    if contents.delta is None:
        return contents, _tree_problems(contents, contents.table)
    return contents, _tree_problems(contents, Delta(contents, contents.label).record.names())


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
        for checksum in checksums:
            try:
                check([checksum])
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
    odd = sorted(
        slots ^ {name for name in names if name in slots or not skeleton.is_rank_copy(name)}
    )
    return [
        f"The tree record and the tensors disagree on {quoted(name)}. If this is one shard, "
        "verify its folder."
        for name in odd
    ]
