"""Replacing a checkpoint in a folder, so that at every moment the old or the new one opens.

"Index last" is not enough, since the old index names the files that the new shards replace. So:

1. Write every shard under a staged name, unique to this save.
2. Write a journal of the old shards. After a kill, it tells the next save what to clear.
3. Publish an interim index that names the staged files. The new checkpoint is now the live one.
4. Link each staged file to its final name, and publish the final index.
5. Remove the staged names, the old shards and the journal.

Where there is no old checkpoint and a move would copy, shards go straight to their final names.
Readers notice a replaced index and start again.

Writers take turns, by the folder's lock. A store has none, nor have some mounts, and a killed
writer looks like a slow one. So there a writer begins with its journal, and deletes any other's.
Before it publishes or deletes anything, it checks that its own is still there, and that the old
checkpoint is the one that it first saw. Of two that overlap, one or both raise, and the folder
keeps one whole checkpoint.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .. import crew
from ..concurrency import request_threads
from ..errors import FormatError
from ..header import index
from ..reader.folder import is_index
from ..reader.shards import listing_of
from ..storage import atomic
from ..storage.local import LocalPath
from ..storage.location import Location, Support, overtaken
from ..storage.source import Source

_TEMPORARY = re.compile(r"\.tensorkeep-([0-9a-f]{16}\.tmp|[0-9a-f]{8}\.new)")

WriteFiles = Callable[[list[Location]], None]


def staged_prefix() -> str:
    return f".tensorkeep-{os.urandom(8).hex()}-"


def is_temporary(name: str) -> bool:
    """Whether it is the name of one file that is being replaced."""
    return _TEMPORARY.fullmatch(name) is not None


class Replacement:
    """One change to a folder. The caller holds its lock.

    `finals` are the files to write. `homes` maps every stored tensor to its file, one of those or
    one that stays; without it there is no index. `single` is the file that would shadow the index.
    """

    def __init__(
        self,
        folder: Location,
        finals: Sequence[str],
        homes: Mapping[str, str] | None,
        index_fields: Mapping[str, Any],
        index_name: str,
        single: str,
        durable: bool,
    ) -> None:
        self._folder = folder
        self._finals = list(finals)
        self._homes = homes
        self._index_fields = index_fields
        self._index_name = index_name
        self._single = single
        self._durable = durable
        self._prefix = staged_prefix()
        self._staged = [self._prefix + name.replace("/", "-") for name in finals]
        self._journal = self._prefix + index.journal_of(index_name)
        self._journaled = False
        self._has_taken_over = False  # whether its journal stands for another save's too
        self._heads: dict[str, Source] = {}  # on a store: the old checkpoint, as it was first seen
        self._is_committing = False
        self._only_copy = False  # whether the staged files are all that is left
        self._protected: set[str] = set()
        self.index = b"" if homes is None else index.encode(homes, index_fields)
        self.names = [*finals, index_name] if self.index else self._finals

    def run(self, write_files: WriteFiles) -> None:
        at = self._folder.child
        present = set(self._folder.names())
        heads = present & {self._single, self._index_name}
        if not self._folder.has_locks:
            self._heads = {name: at(name).open("copy") for name in heads}
        old = self._named_by([self._index_name] if self._index_name in present else [])
        journals = self._other_journals(present)
        self._protected = self._of_other_checkpoints(present)
        needed = {*self.names, *(self._homes or {}).values()}
        leftovers = (old | self._named_by(journals)) & present - self._protected - needed
        if self._folder.commits_at_once():
            self._commit_at_once(write_files, sorted(leftovers | heads - needed))
            return
        doomed = heads | leftovers | present.intersection(self._finals)
        self._check_can_replace(doomed)
        try:
            if not self._folder.has_locks:
                self._take_over(journals, leftovers)
            elif heads:  # a killed save's shards may be what fills the disk
                self._clear(name for name in present - old if name.endswith(".safetensors"))
            support = self._choose_route(not heads and present.isdisjoint(self._finals), leftovers)
            self._write_staged(
                write_files, present, min(heads - {self._index_name} | old & present, default=None)
            )
            self._check_can_replace(doomed)
            self._write_journal(leftovers)
            self._check_heads()
            self._is_committing = True
            self._commit(present, support)
        except BaseException:
            with suppress(Exception):
                self._roll_back(present, old)
            raise
        now = set(self._folder.names())
        if self._journal in now:  # or else a later writer has taken over, and will do this
            self._remove(leftovers)
            self._clear({n for n in now - needed if n in present or n.startswith(self._prefix)})
        self._settle()

    def _choose_route(self, is_new: bool, leftovers: set[str]) -> Support:
        """Find out what the folder can do. If staging would only cost copies, do without it."""
        folder = self._folder
        support = folder.child(self._prefix + "probe").support()
        if not is_new and not support.replaces:
            raise atomic.cannot_overwrite(folder.label)
        at_once = folder.publishes_whole or (self.index and folder.has_locks)
        if is_new and at_once and not support.renames_freely:
            self._staged = self._finals
            self._write_journal(leftovers)
        return support

    def _other_journals(self, names: Iterable[str]) -> set[str]:
        kind = index.unstaged(self._journal)
        return {name for name in names if index.unstaged(name) == kind} - {self._journal}

    def _of_other_checkpoints(self, present: set[str]) -> set[str]:
        """The files that belong to another stem, even those that a killed save left live."""
        indexes = [n for n in present if is_index(n) and n != self._index_name and n[0] != "."]
        journals = {name for name in present if index.unstaged(name).endswith(index.JOURNAL)}
        journals -= self._other_journals(present)
        files = self._named_by(indexes) | journals
        if not self._folder.has_locks:  # their writers may be at work
            prefixes = tuple([name[: len(self._prefix)] for name in journals])
            files |= {name for name in present if name.startswith(prefixes)}
        return files

    def _take_over(self, journals: set[str], leftovers: set[str]) -> None:
        """Write the journal before looking again, so that of two writers one sees the other."""
        self._write_journal(leftovers)
        if not journals.issuperset(self._other_journals(self._folder.names())):
            raise overtaken(self._folder.label)
        self._has_taken_over = bool(journals)
        self._remove(journals)

    def _check_turn(self) -> None:
        if not self._folder.has_locks and self._journal not in self._folder.names():
            raise overtaken(self._folder.label)

    def _check_heads(self) -> None:
        """On a store, raise unless the old checkpoint is still the one that was first seen."""
        if self._folder.has_locks:
            return
        now = set(self._folder.names())
        heads = now & {self._single, self._index_name}
        if self._staged == self._finals:
            heads -= set(self._finals)  # this save's own
        is_same = heads == self._heads.keys() and all(h.is_current() for h in self._heads.values())
        if not is_same or (self._journaled and self._journal not in now):
            raise overtaken(self._folder.label)

    def _only_if(self, name: str, old: Source | None) -> Location:
        return self._folder.child(name).only_if(old, self._folder.child(self._journal))

    def _check_can_replace(self, names: set[str]) -> None:
        if isinstance(self._folder, LocalPath):
            for name in sorted(names):
                self._folder.child(name).check_can_replace()

    def _write_staged(self, write_files: WriteFiles, present: set[str], model: str | None) -> None:
        at = self._folder.child
        staged = [self._only_if(n, None) if n in self._finals else at(n) for n in self._staged]
        for location, final in zip(staged, self._finals, strict=True):
            location.stage(at(final))
        try:
            write_files(staged)
            for location, final in zip(staged, self._finals, strict=True):
                location.take_mode(at(final if final in present else model or final))
        except FileNotFoundError:
            self._check_turn()  # a writer that takes over deletes these
            raise

    def _write_journal(self, leftovers: set[str]) -> None:
        if not self._journaled:
            doomed = {name: name for name in leftovers.union(self._finals)}
            self._publish(self._folder.child(self._journal), index.encode(doomed, {}))
            self._journaled = True

    def _commit_at_once(self, write_files: WriteFiles, removed: list[str]) -> None:
        import tempfile

        with tempfile.TemporaryDirectory(prefix="tensorkeep-") as scratch:
            files = {name: os.path.join(scratch, str(i)) for i, name in enumerate(self.names)}
            staged: list[Location] = [LocalPath(files[name]) for name in self._finals]
            for location in staged:
                location.stage(location)
            write_files(staged)
            if self.index:
                with open(files[self._index_name], "wb") as file:
                    file.write(self.index)
            self._check_heads()
            self._folder.commit(files, removed)

    def _commit(self, present: set[str], support: Support) -> None:
        at = self._folder.child
        finals = dict(zip(self._staged, self._finals, strict=True))
        moves = [staged for staged, final in finals.items() if staged != final]

        head = self._only_if(self._index_name, self._heads.get(self._index_name))

        def move(staged: str) -> None:
            self._check_turn()
            at(staged).move(at(finals[staged]), self._durable)

        def link(staged: str) -> None:
            self._check_turn()
            at(finals[staged]).remove()
            at(staged).link(at(finals[staged]))

        if self._homes is None:
            self._for_each(move, moves)
            self._settle()
            self._remove(present & {self._index_name})
            return
        if self._index_name in present and support.links:
            staged_of = dict(zip(self._finals, self._staged, strict=True))
            interim = {name: staged_of.get(file, file) for name, file in self._homes.items()}
            self._publish(head, index.encode(interim, self._index_fields))
            if not self._folder.has_locks:
                head = self._only_if(self._index_name, at(self._index_name).open("copy"))
            self._drop_single(present)
            self._settle()
            self._for_each(link, moves)
        else:
            if self._index_name in present:
                # With no index, a crash gives an error and never a mix of old and new.
                self._only_copy = self._single not in present
                at(self._index_name).remove()
                head = self._only_if(self._index_name, None)
                self._settle()
            self._for_each(move, moves)
        self._settle()
        self._publish(head, self.index)
        self._drop_single(present)

    def _drop_single(self, present: set[str]) -> None:
        if self._single in present and self._single not in (self._homes or {}).values():
            self._folder.child(self._single).remove()

    def _for_each(self, work: Callable[[str], object], names: Iterable[str]) -> None:
        crew.run(work, sorted(names), request_threads(self._folder.needs))

    def _remove(self, names: Iterable[str]) -> None:
        self._for_each(lambda name: self._folder.child(name).remove(), names)

    def _settle(self) -> None:
        """With `durable`, what was done so far reaches the disk before what comes next."""
        if self._durable:
            self._folder.sync()

    def _publish(self, file: Location, data: bytes) -> None:
        is_checked = self._journaled and isinstance(file, LocalPath)  # `only_if` is a store's
        with file.replacing(
            self._durable, self._check_turn if is_checked else lambda: None
        ) as sink:
            sink.reserve(len(data))
            sink.write(0, [data])

    def _roll_back(self, before: set[str], old: set[str]) -> None:
        """Remove what this save made and the folder does not need, judging by what is there now."""
        present = set(self._folder.names())
        if self._only_copy and self._index_name not in present:
            return
        live = self._named_by(present & {self._index_name})
        # Once the new checkpoint is live, the journal must stay for the old one's files.
        committed = self._is_committing and (live != old or not present.issuperset(self._staged))
        had_files = any(not name.startswith(".") for name in before)
        keeps_journal = self._has_taken_over or (
            committed and had_files and self._staged != self._finals
        )
        doomed = {name for name in present if name.startswith(self._prefix)}
        if self._folder.has_locks or self._journal in present:  # or they may be another writer's
            doomed |= present.intersection(self._finals) - before - {self._single}
        for name in sorted(doomed - live, key=lambda name: name == self._journal):
            if name != self._journal or not keeps_journal:
                self._folder.child(name).remove()

    def _named_by(self, indexes: Iterable[str]) -> set[str]:
        """The shards that indexes or journals name. Never other files, whatever they say."""
        files: set[str] = set()
        for name in indexes:
            with suppress(FormatError, FileNotFoundError):
                files.update(listing_of(self._folder.child(name).open("copy")))
        return {file for file in files if file.endswith(".safetensors")}

    def _clear(self, names: Iterable[str]) -> None:
        """Remove the temporary files among `names`, of this save or a killed one. Journals last."""
        doomed = {n for n in names if index.unstaged(n) or _TEMPORARY.fullmatch(n)}
        doomed -= self._protected
        journals = {name for name in doomed if name.endswith(index.JOURNAL)}
        self._remove(doomed - journals)
        self._remove(journals)
