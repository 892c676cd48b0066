"""`Location`: the name of a file or a folder, and all that reading and writing ask of it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ..errors import Error
from ..messages import printable
from .sinks import Sink
from .source import Mode, Source


class Support(NamedTuple):
    """What a folder's store or mount can do."""

    replaces: bool  # a file can take another's place
    links: bool  # a file can have a second name, if only by a copy
    renames_freely: bool  # moving a file copies nothing


def overtaken(label: str) -> Error:
    return Error(
        f"Another writer changed {label} during this save, which has stopped and left that "
        "writer's files alone. Give each writer a folder of its own, or save again when it is done."
    )


class Location:
    """Base class of the name of a file or a folder: `LocalPath`, or `RemotePath` for a URL.

    Methods that raise NotImplementedError here are required. The others have safe defaults.
    """

    # Naming. These do no I/O.

    path: str  # absolute, or as its store spells it

    def __str__(self) -> str:
        """The name as a caller would write it."""
        return self.path

    @property
    def label(self) -> str:
        """The name for messages, without passwords or signatures."""
        return printable(str(self))

    @property
    def name(self) -> str:
        """The last part of the path."""
        return os.path.basename(self.path)

    def child(self, name: str) -> Location:
        raise NotImplementedError

    def parent(self) -> Location:
        raise NotImplementedError

    # Reading.

    needs = 0  # whether requests are thread-safe, and how many to run at once: see `threads`

    def open(self, mode: Mode, keep_open: bool = True) -> Source:
        """Open this file. A folder raises IsADirectoryError. `keep_open` holds a descriptor."""
        raise NotImplementedError

    def open_whole(self, mode: Mode, keep_open: bool = True) -> Source:
        """As `open`, for a caller that will read it all. What has no ranges is downloaded."""
        return self.open(mode, keep_open)

    def names(self) -> list[str]:
        """List this folder."""
        raise NotImplementedError

    def changed_at(self) -> object:
        """A value that changes when this folder's listing does, if the store has one."""
        return None

    # Writing one file.

    def is_on_disk(self) -> bool:
        """Whether something has this name, in a file system that needs a sync to keep a write."""
        return False

    def check_can_replace(self) -> None:
        """Raise now if no file can take this name: it is a store's folder, or Windows holds it."""

    def replacing(
        self, durable: bool, last_check: Callable[[], object] = lambda: None
    ) -> AbstractContextManager[Sink]:
        """A sink whose bytes replace this file atomically, if the block and `last_check` pass."""
        raise NotImplementedError

    # Writing a file under a staged name, perhaps in another process, and moving it into place.

    publishes_whole = False  # whether `writing` shows nothing of a file until it is complete

    def stage(self, final: Location) -> None:
        """Prepare this new name for `writing`. It will replace `final` later."""

    def writing(self, durable: bool) -> AbstractContextManager[Sink]:
        """A sink for this staged name."""
        raise NotImplementedError

    def take_mode(self, old: Location) -> None:
        """Give this file the permissions of `old`, if that exists."""

    def link(self, to: Location) -> None:
        """Give this file a second name, which must be free."""
        raise NotImplementedError

    def move(self, to: Location, durable: bool) -> None:
        raise NotImplementedError

    def remove(self) -> None:
        """Remove this file, if it exists."""
        raise NotImplementedError

    # Changing a folder of shards. `writer/shards.py` has the protocol.

    def make_folder(self) -> None:
        raise NotImplementedError

    def locked(self, name: str | None = None) -> AbstractContextManager[object]:
        """Keep other writers out of this folder within the block, if its store has locks."""
        return nullcontext()

    # If not, a writer must check whether another has come. A mount's is known once it is `locked`.
    has_locks = True

    def only_if(self, old: Source | None, token: Location | None = None) -> Location:
        """This name, for a write that must fail unless `old` is still there, and so is `token`.

        With no `old`, the name must still be free.
        """
        return self

    def claimed(self) -> AbstractContextManager[object]:
        """As `locked`, with a lock of its own. If another has that, this raises BlockingIOError."""
        return nullcontext()

    def remove_folder(self) -> None:
        """Remove this empty folder, if its store has folders."""

    def support(self) -> Support:
        """Test what this new name's folder can do. It may leave files with that prefix."""
        raise NotImplementedError

    def sync(self) -> None:
        """Make this folder's entries survive a loss of power."""

    def commits_at_once(self) -> bool:
        """Whether this folder changes by `commit`, as on the Hub, and not file by file."""
        return False

    def commit(self, added: Mapping[str, str], removed: Sequence[str]) -> None:
        """In one step, put local files into this folder by name, and remove others."""
        raise NotImplementedError
