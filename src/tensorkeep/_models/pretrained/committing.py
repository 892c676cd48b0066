"""Replaces a model's folder as one unit: it is all old, all new, or has no config.

No loader reads a folder without its config, which is here called the *marker*. So:

1. The weights are written under staged names, and then the other files. A full disk shows here.
2. The old marker is set aside, with the old files that no new one replaces. Then the weights
   replace the old ones.
3. The other files take their names, and the new marker comes last.

After an error, this goes back or goes on, by which weights are there. After a kill, the files that
are left say how to finish. Writers take turns, by a lock. On a store, one that finds that its
weights have been replaced stops. The Hub takes the whole folder as one commit.
"""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from ..._core.errors import add_note
from ..._core.header.dtypes import U8, Spec
from ..._core.messages import quoted
from ..._core.storage.local import LocalPath
from ..._core.storage.location import Location, overtaken
from ..._core.storage.locks import FOLDER
from ..._core.storage.source import Source
from ..._core.tensor.base import Tensor
from ..._core.tensor.equality import are_equal
from ..._core.tensor.stored import Stored
from ..._core.tensor.table import Table
from ..._core.tensor.transfer import transfer
from ..._core.writer.emitting import IntoSink
from ..._core.writer.writing import SaveResult
from . import side_files

_STAGED = re.compile(r"\.(.+)\.[0-9a-f]{16}\.new")
# Writes the weights, and calls its argument just before they replace the old ones.
WriteWeights = Callable[[Callable[[], object]], SaveResult]


def aside(name: str) -> str:
    return f".{quote(name, safe='')}.replaced"


def _is_aside(name: str) -> bool:
    inner = unquote(name[1:].removesuffix(".replaced"))
    is_known = any(map(side_files.is_read, (inner, inner.rpartition("/")[2])))
    return name == aside(inner) and (is_known or inner == side_files.ADAPTER_CONFIG)


def present_in(folder: Location, names: Iterable[str]) -> set[str]:
    """The folder's files, with those of the subfolders that `names` lie in."""
    present: set[str] = set()
    with suppress(FileNotFoundError):
        present = set(side_files.names_in(folder))
    for parent in {name.rpartition("/")[0] for name in names} - {""}:
        with suppress(FileNotFoundError):
            present |= {f"{parent}/{name}" for name in folder.child(parent).names()}
    return present


def check_finished(folder: Location, marker: str) -> None:
    """Raise if a save into a folder that is now a source was cut off. To repeat it is no remedy."""
    names = [] if side_files.is_on_the_web(folder) else folder.names()
    staged = [found for found in map(_STAGED.fullmatch, names) if found and found[1] == marker]
    if marker not in names and (staged or aside(marker) in names):
        raise ValueError(f"A save into {folder.label} was cut off. {_how_to_finish(marker, names)}")


def _how_to_finish(marker: str, names: Sequence[str]) -> str:
    go_on = f"rename each file .NAME.ID.new there to its NAME, with {marker} last"
    if aside(marker) not in names:
        return f"Its weights are the new ones, so {go_on}."
    return (
        f"Its weights are whole, and either the old or the new ones. If they are the old, rename "
        f"each file .NAME.replaced there to its NAME. If they are the new, {go_on}."
    )


class Unit:
    """`heads` are the names that the weights' one file or their index may have."""

    def __init__(
        self,
        folder: Location,
        files: Mapping[str, Source],
        marker: str,
        heads: Sequence[str],
        durable: bool | None,
    ) -> None:
        self._folder, self._files, self._marker, self._heads = folder, files, marker, heads
        self._durable = durable
        self._id = os.urandom(8).hex()
        self._is_aside = False
        self._present: set[str] = set()  # these three are known once the folder is locked
        self._stale: set[str] = set()
        self._new: list[str] = []

    def commit(self, write_weights: WriteWeights, stale: Callable[[], set[str]]) -> SaveResult:
        """`stale` gives the old files to delete, once no other writer can add to them."""
        folder = self._folder
        is_new = isinstance(folder, LocalPath) and not folder.is_on_disk()
        folder.make_folder()
        try:
            result = self._in_turn(write_weights, stale)
        except BaseException:
            with suppress(OSError):
                if is_new:
                    folder.remove_folder()  # which fails unless it is empty
            raise
        names = [str(folder.child(name)) for name in self._files]
        size = result.nbytes + sum([source.size for source in self._files.values()])
        return SaveResult([*names, *result.files], size, result.aliases)

    def _in_turn(self, write_weights: WriteWeights, stale: Callable[[], set[str]]) -> SaveResult:
        folder, marker = self._folder, self._marker
        with folder.locked(FOLDER):
            self._present, self._stale = present_in(folder, self._files), stale()
            self._new = [name for name in self._files if not self._is_there(name)]
            if marker in self._files and (self._new or self._stale or not self._heads):
                self._new = [*[name for name in self._new if name != marker], marker]
            if marker in self._present and (self._new or self._stale):
                return self._replace(write_weights)
            result = write_weights(lambda: None)
            self._finish(lambda name: self._write(name, self._made(name)))
            return result

    def _is_there(self, name: str) -> bool:
        if name not in self._present:
            return False
        there, source = self._folder.child(name).open("copy", keep_open=False), self._files[name]
        return there.identity() == source.identity() or are_equal(_bytes(there), _bytes(source))

    def _head(self) -> Source | None:
        for name in self._heads:
            with suppress(FileNotFoundError):
                # Held open, its inode cannot pass to a new file. Windows could not replace it then.
                return self._folder.child(name).open("copy", keep_open=sys.platform != "win32")
        return None

    def _staged(self, name: str) -> Location:
        return self._folder.child(f".{quote(name, safe='')}.{self._id}.new")

    def _made(self, name: str) -> Location:
        """A file's place, in a subfolder that exists."""
        if "/" in name:
            self._folder.child(name).parent().make_folder()
        return self._folder.child(name)

    def _write(self, name: str, file: Location) -> None:
        with file.replacing(
            name in self._present if self._durable is None else self._durable
        ) as sink:
            sink.reserve(self._files[name].size)
            transfer(Table.of_tensors({name: _bytes(self._files[name])}), IntoSink(sink, 0))

    def _replace(self, write_weights: WriteWeights) -> SaveResult:
        at, old, durable = self._folder.child, self._head(), self._durable is not False

        def set_aside() -> None:
            for name in self._new:
                self._write(name, self._staged(name))
            self._is_aside = True
            for name in dict.fromkeys([self._marker, *sorted(self._stale)]):
                at(name).move(at(aside(name)), durable)
            if durable:
                self._folder.sync()

        try:
            result = write_weights(set_aside)
            old = None
            self._finish(self._move)
        except BaseException as error:
            try:
                self._recover(old)
            except Exception:
                with suppress(Exception):
                    if self._marker not in (names := self._folder.names()):
                        add_note(error, self._way_out(names))
            raise
        return result

    def _way_out(self, names: list[str]) -> str:
        again = f"{self._folder.label} has no {self._marker} now. Save to it again"
        if not self._heads:
            return f"{again}."
        return f"{again}, unless it is the source too. {_how_to_finish(self._marker, names)}"

    def _move(self, name: str) -> None:
        self._staged(name).move(self._made(name), self._durable is not False)

    def _finish(self, put: Callable[[str], object]) -> None:
        ours = None if self._folder.has_locks else self._head()
        names = self._folder.names()
        old = [name for name in names if _is_aside(name)]
        old.sort(key=lambda name: name != aside(self._marker))
        old += [] if self._is_aside else sorted(self._stale)
        old += [n for n in names if _STAGED.fullmatch(n) and self._id not in n]
        for name in [*old, *self._new]:
            if ours and not ours.is_current():
                raise overtaken(self._folder.label)
            if name in self._new:
                put(name)
            else:
                self._folder.child(name).remove()

    def _recover(self, old: Source | None) -> None:
        """`old` is the old weights' head, unless they have surely been replaced."""
        names, at = set(self._folder.names()), self._folder.child
        if self._is_aside and self._marker not in names:
            now = self._head()
            if not (now and self._folder.has_locks):  # on a store, they may be another writer's
                raise FileNotFoundError(quoted(self._marker))
            if old and old.is_current() and now.identity() == old.identity():
                for name in [*(self._stale - {self._marker}), self._marker]:
                    if aside(name) in names:
                        at(aside(name)).move(at(name), True)
            else:
                self._new = [name for name in self._new if self._staged(name).name in names]
                self._finish(self._move)
        for name in self._new:
            self._staged(name).remove()


def at_once(
    folder: Location, save: Callable[[Location], SaveResult], obsolete: set[str]
) -> SaveResult:
    """Save to a local folder, and make all of it one commit of the Hub's."""
    with tempfile.TemporaryDirectory(prefix="tensorkeep-") as scratch:
        result = save(LocalPath(scratch))
        added = {Path(os.path.relpath(file, scratch)).as_posix(): file for file in result.files}
        folder.commit(added, sorted(obsolete - added.keys()))
    return SaveResult([str(folder.child(name)) for name in added], result.nbytes, result.aliases)


def _bytes(source: Source) -> Tensor:
    return Stored(source, 0, Spec(U8, (source.size,)))
