"""`verify`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorkeep.errors import Error, quoted
from tensorkeep.format import skeleton
from tensorkeep.read.opener import open_contents
from tensorkeep.tensor.base import Unreadable
from tensorkeep.tensor.contents import Contents
from tensorkeep.tensor.stored import Stored
from tensorkeep.write.emit import Progress, advancing


@dataclass(frozen=True)
class Verification:
    problems: list[str]
    checked: int  # how many names had a checksum. With none, damaged values cannot be seen.

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(source: Any, *, progress: Progress | None = None, **open_options: Any) -> Verification:
    """Check a source's structure and all its checksums. A bad file is reported, not raised."""
    try:
        contents = open_contents(source, **{**open_options, "verify": True})
        problems = dict.fromkeys(_tree_problems(contents))
    except Error as error:
        return Verification([str(error)], 0)
    checked = 0
    advance = advancing(
        progress, sum(entry.tensor.spec.nbytes for entry in contents.table.values())
    )
    for entry in contents.table.values():
        try:
            for part in entry.tensor.tree():
                if isinstance(part, Stored) and part.spec.size:
                    part.source.read(part.start, 0)  # a zip member finds and checks its own header
            if isinstance(entry.tensor, Unreadable):
                raise entry.tensor.error()
            checked += bool(entry.tensor.check())
        except Error as error:
            problems[str(error)] = None
        advance(entry.tensor.spec.nbytes)
    return Verification(list(problems), checked)


def _tree_problems(contents: Contents) -> list[str]:
    if contents.nesting is None:
        return []
    slots = {
        node.name
        for _, node in skeleton.walk(contents.nesting.skeleton())
        if isinstance(node, skeleton.Slot)
    }
    odd = sorted(slots ^ set(contents.table))
    return [
        f"The tree record and the tensors disagree on {quoted(name)}. If this is one shard, "
        "verify its folder."
        for name in odd
    ]
