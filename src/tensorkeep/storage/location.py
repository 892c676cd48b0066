"""`Location`: the name of a file or a folder, and all that reading and writing ask of it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from tensorkeep.errors import printable
from tensorkeep.storage.sinks import Sink
from tensorkeep.storage.source import Mode, Source


class Support(NamedTuple):
    """What a folder's store or mount can do."""

    replaces: bool  # a file can take another's place
    links: bool  # a file can have a second name, if only by a copy
    renames_freely: bool  # moving a file copies nothing


class Location:
    path: str
    needs = 0  # of requests to its store
    publishes_whole = False  # whether `writing` shows nothing of a file until it is complete

    def __str__(self) -> str:
        """As a caller would write it."""
        return self.path

    @property
    def label(self) -> str:
        """For messages: it holds no secret."""
        return printable(str(self))

    @property
    def name(self) -> str:
        """The last part of its path."""
        return os.path.basename(self.path)

    def child(self, name: str) -> Location:
        raise NotImplementedError

    def parent(self) -> Location:
        raise NotImplementedError

    def open(self, mode: Mode, keep_open: bool = True) -> Source:
        """Raises IsADirectoryError for a folder. Without `keep_open`, it holds no descriptor."""
        raise NotImplementedError

    def names(self) -> list[str]:
        """What this folder holds."""
        raise NotImplementedError

    def changed_at(self) -> object:
        """Differs after this folder's names have changed, as far as the store says."""
        return None

    def make_folder(self) -> None:
        raise NotImplementedError

    def check_can_replace(self) -> None:
        """Raise now, if no file can take this name: it is a store's folder, or Windows holds it."""

    def locked(self) -> AbstractContextManager[object]:
        """Within the block, no other writer has this folder, if its store has locks."""
        return nullcontext()

    def replacing(
        self, durable: bool, last_check: Callable[[], object] = lambda: None
    ) -> AbstractContextManager[Sink]:
        """A sink whose bytes replace this file atomically, if the block and `last_check` pass."""
        raise NotImplementedError

    def stage(self, final: Location) -> None:
        """Get this new name ready for `writing`, to replace `final` later."""

    def take_mode(self, old: Location) -> None:
        """Give this file the permissions of `old`, if that exists."""

    def writing(self, durable: bool) -> AbstractContextManager[Sink]:
        """A sink for a staged name. It may be opened in another process."""
        raise NotImplementedError

    def support(self) -> Support:
        """Try it out beside this new name. It may leave files whose names begin so."""
        raise NotImplementedError

    def link(self, to: Location) -> None:
        """Give these bytes a second name, which is free."""
        raise NotImplementedError

    def move(self, to: Location, durable: bool) -> None:
        raise NotImplementedError

    def remove(self) -> None:
        """Remove this file, if it is there."""
        raise NotImplementedError

    def commits_at_once(self) -> bool:
        """Whether `commit` is the way to change this folder."""
        return False

    def commit(self, added: Mapping[str, str], removed: Sequence[str]) -> None:
        """In one step, put local files into this folder by name, and remove others."""
        raise NotImplementedError

    def sync(self) -> None:
        """Make this folder's entries survive a loss of power."""
