"""`Location`: the name of a file or a folder, and all that reading and writing ask of it."""

from __future__ import annotations

from contextlib import AbstractContextManager

from tensorkeep.errors import printable
from tensorkeep.storage.sinks import Sink
from tensorkeep.storage.source import Source


class Location:
    path: str

    def __str__(self) -> str:
        """As a caller would write it."""
        return self.path

    @property
    def label(self) -> str:
        return printable(str(self))

    def child(self, name: str) -> Location:
        raise NotImplementedError

    def parent(self) -> Location:
        raise NotImplementedError

    def open(self, mode: str, hold: bool = True) -> Source:
        """Raises IsADirectoryError for a folder. Without `hold`, no descriptor stays open."""
        raise NotImplementedError

    def names(self) -> list[str]:
        """What this folder holds."""
        raise NotImplementedError

    def make_folder(self) -> None:
        raise NotImplementedError

    def replacing(self, durable: bool) -> AbstractContextManager[Sink]:
        """A sink whose bytes replace this file at once, when the block ends well."""
        raise NotImplementedError

    def stage(self, final: Location) -> None:
        """Get this new name ready for `filling`, to replace `final` later."""

    def take_mode(self, old: Location) -> None:
        """Give this file the permissions of `old`, if that exists."""

    def filling(self, durable: bool) -> AbstractContextManager[Sink]:
        """A sink for a staged name. It may be opened in another process."""
        return self.replacing(durable)

    def abilities(self) -> tuple[bool, bool]:
        """Whether files can be renamed, and linked, here. Leaves files whose names begin so."""
        return True, True

    def link(self, to: Location) -> None:
        """Give these bytes a second name, which is free."""
        raise NotImplementedError

    def move(self, to: Location, durable: bool) -> None:
        raise NotImplementedError

    def remove(self) -> None:
        """Remove this file, if it is there."""
        raise NotImplementedError

    def sync(self) -> None:
        """Make this folder's entries survive a loss of power."""
