"""Replacing the checkpoint in a folder, so that at every moment the old or the new one opens.

"Index last" is not enough, since the old index names the files that the new shards replace. So:

1. Write every shard under a staged name, unique to this save.
2. Write a journal of the old shards. After a kill, it tells the next save what to clear.
3. Publish an interim index that names the staged files. The new checkpoint is now the live one.
4. Link each staged file to its final name, and publish the final index.
5. Remove the staged names, the old shards and the journal.

One writer at a time. Readers notice a replaced index and start again.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from tensorkeep.errors import FormatError
from tensorkeep.format import index
from tensorkeep.read.shards import weight_map
from tensorkeep.storage import atomic
from tensorkeep.storage.location import Location
from tensorkeep.write.plan import FilePlan

_STAGED = re.compile(r"\.tensorkeep-[0-9a-f]{16}-.+")
_TEMPORARY = re.compile(r"\.tensorkeep-([0-9a-f]{16}\.tmp|[0-9a-f]{8}\.new)")
_JOURNAL = "journal.json"


def encode_index(files: Sequence[FilePlan], names: Sequence[str]) -> bytes:
    homes = {
        tensor: name for file, name in zip(files, names, strict=True) for tensor in file.batch.names
    }
    return index.encode(homes, sum(file.data_size for file in files))


def staged_prefix() -> str:
    return f".tensorkeep-{os.urandom(8).hex()}-"


class Replacement:
    """One save into a folder."""

    def __init__(self, folder: Location, files: Sequence[FilePlan], durable: bool) -> None:
        self._folder = folder
        self._files = files
        self._durable = durable
        self._prefix = staged_prefix()
        self._finals = index.shard_names(len(files))
        self._staged = [self._prefix + name for name in self._finals]
        self._journaled = False
        self._only_copy = False  # whether the staged files are all that is left
        self.index = encode_index(files, self._finals) if len(files) > 1 else b""
        self.names = [*self._finals, index.INDEX] if self.index else self._finals

    def run(self, fill: Callable[[list[Location]], None]) -> None:
        at = self._folder.child
        self._folder.make_folder()
        present = set(self._folder.names())
        replacing = bool(present & {index.SINGLE, index.INDEX, *self._finals})
        old = self._named_by(index.INDEX) if index.INDEX in present else set()
        journals = [name for name in present if _STAGED.fullmatch(name) and name.endswith(_JOURNAL)]
        leftovers = old.union(*map(self._named_by, journals)) & present
        try:
            # A killed save's shards may be what fills the disk.
            if present & {index.SINGLE, index.INDEX}:
                self._remove(
                    lambda name: name.endswith(".safetensors") and name not in old, present
                )
            can_rename, can_link = (
                at(self._prefix + "probe").abilities() if replacing else (True, False)
            )
            if not can_rename:
                raise atomic.cannot_overwrite(str(self._folder))
            for staged, final in zip(self._staged, self._finals, strict=True):
                at(staged).stage(at(final))
            fill([at(name) for name in self._staged])
            model = min(present & {index.SINGLE, *old}, default=None)
            for staged, final in zip(self._staged, self._finals, strict=True):
                at(staged).take_mode(at(final if final in present else model or final))
            doomed = leftovers | set(self._finals)
            self._publish(self._prefix + _JOURNAL, index.encode({name: name for name in doomed}, 0))
            self._journaled = True
            self._commit(present, can_link)
        except BaseException:
            with suppress(Exception):
                self._roll_back(present, old)
            raise
        for name in leftovers - set(self.names):
            at(name).remove()
        self._remove(lambda name: True, set(self._folder.names()))
        if self._durable:
            self._folder.sync()

    def _commit(self, present: set[str], can_link: bool) -> None:
        at = self._folder.child
        pairs = [
            (at(staged), at(final))
            for staged, final in zip(self._staged, self._finals, strict=True)
        ]
        if not self.index:
            # Readers prefer this file to an index, so the one rename commits.
            pairs[0][0].move(pairs[0][1], self._durable)
            self._settle()
            at(index.INDEX).remove()
            return
        if index.INDEX in present and can_link:
            self._publish(index.INDEX, encode_index(self._files, self._staged))
            at(index.SINGLE).remove()
            self._settle()
            for staged, final in pairs:
                final.remove()
                staged.link(final)
        else:
            if index.INDEX in present:
                # With no index, a crash gives an error and never a mix of old and new.
                self._only_copy = index.SINGLE not in present
                at(index.INDEX).remove()
                self._settle()
            for staged, final in pairs:
                staged.move(final, self._durable)
        self._settle()
        self._publish(index.INDEX, self.index)
        at(index.SINGLE).remove()

    def _settle(self) -> None:
        """With `durable`, what was done so far reaches the disk before what comes next."""
        if self._durable:
            self._folder.sync()

    def _publish(self, name: str, data: bytes) -> None:
        with self._folder.child(name).replacing(self._durable) as sink:
            sink.write(memoryview(data))

    def _roll_back(self, before: set[str], old: set[str]) -> None:
        """Remove what this save made and the folder does not need, judging by what is there now."""
        present = set(self._folder.names())
        if self._only_copy and index.INDEX not in present:
            return
        live = self._named_by(index.INDEX) if index.INDEX in present else set()
        # Once the new checkpoint is live, the journal must stay for the old one's files.
        committed = self._journaled and (live != old or not present.issuperset(self._staged))
        for name in present - live:
            unused_shard = name in self._finals and name not in before and name != index.SINGLE
            own = name.startswith(self._prefix) and not (
                committed and before and name.endswith(_JOURNAL)
            )
            if own or unused_shard:
                self._folder.child(name).remove()

    def _named_by(self, name: str) -> set[str]:
        """The shards that an index or journal names. Never other files, whatever it says."""
        try:
            files = weight_map(self._folder.child(name).open("copy")).values()
        except (FormatError, FileNotFoundError):
            return set()
        return {file for file in set(files) if file.endswith(".safetensors")}

    def _remove(self, wanted: Callable[[str], bool], present: set[str]) -> None:
        """Remove temporary files, of this save or a killed one. Journals go last."""
        for name in sorted(present, key=lambda name: name.endswith(_JOURNAL)):
            if (_STAGED.fullmatch(name) or _TEMPORARY.fullmatch(name)) and wanted(name):
                self._folder.child(name).remove()
