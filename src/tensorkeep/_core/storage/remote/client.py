"""`Client`: what we ask of a store, by the calls that every fsspec file system has.

What those really do, which shapes this package:
- A file opened for writing is published by `close()`, even from `__del__` or after an exception.
  `autocommit=False` is no cure: memory:// ignores it and hf:// refuses it.
- Files of one file system may share a position, as those of tar:// and memory:// do.
- `mv`, `copy` and `rm` expand brackets in a path as a glob. `cp_file` and `rm_file` do not.
- Listings are cached and answer `info`, so another process's write stays unseen. adlfs drops only
  the very path that it is asked to.
- Over HTTP, `info` calls every failure a missing file, and `cat_file` gives the whole body if the
  server ignores the range.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import fsspec
import numpy as np

from ...concurrency import DISTANT, IN_ORDER, ProcessLock
from ...errors import UnsupportedError
from ...header.dtypes import Array
from ...messages import printable, redacted
from ..local_sources import lock_of
from ..location import Support
from ..sinks import FileSink, Sink
from .failures import awaited, status_of

T = TypeVar("T")

HEAD_BYTES = 64 << 10  # holds most headers, and costs less than a second request
# Not "time" or anything with "access", which a read changes.
_VERSION_FIELD = re.compile(r"etag|^generation|blob_id|mtime|modif|^updated|creat|^version_?id")
_LOWEST = {
    "aiohttp": "3.9.1",  # 3.9.0 reuses a cancelled request's connection, and so mixes up bodies
    "gcsfs": "2026.10",  # an older one would ignore the generation of a read
    "huggingface_hub": "1.0",
}


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)))


def refuse_if_old(package: str) -> None:
    if package in _LOWEST and package in sys.modules:
        found, lowest = sys.modules[package].__version__, _LOWEST[package]
        if _numbers(found) < _numbers(lowest):
            raise ImportError(f"This needs {package} {lowest} or later, not {found}. Upgrade it.")


class Info(NamedTuple):
    size: int | None  # None for a folder, and -1 if the store does not say
    version: dict[str, str]
    head: bytes = b""  # the first bytes, if the look-up brought them along
    obstacle: str = ""  # why it can be read only whole


ABSENT = Info(None, {})  # what a write expects of a name that is free
COMPRESSED = "its server sends it compressed, with Content-Encoding"


def only_whole(path: str, why: str) -> UnsupportedError:
    return UnsupportedError(
        f"{printable(redacted(path))} cannot be read in parts, since {why}. Use load, or download "
        "it first."
    )


class ChangedError(Exception):
    """The store says that the file is no longer the version that was asked for."""


class Client:
    """For a store of which nothing is known: one request at a time."""

    needs = IN_ORDER
    gap = 64 << 10
    publishes_whole = False
    has_folders = True

    def __init__(self, fs: Any) -> None:
        self.fs = fs
        # An archive's position is that of the file that it lies in.
        self._lock_of_position = lock_of(getattr(fs, "fo", fs))

    def turn(self) -> AbstractContextManager[object]:
        return self._lock_of_position() if self.needs & IN_ORDER else nullcontext()

    def patiently(self, request: Callable[[], T]) -> T:
        """Make a request. A subclass repeats it if the store's own client gives up too soon."""
        return request()

    def join(self, folder: str, name: str) -> str:
        return f"{folder.rstrip('/')}/{name}" if folder else name

    def parent(self, path: str) -> str:
        return path.rpartition("/")[0]

    def forget(self, path: str) -> None:
        """Drop the listings that could answer for `path`."""
        while path:
            self.fs.invalidate_cache(path)
            path = path.rpartition("/")[0]

    def info(self, path: str, again: bool) -> Info:
        """Never from a listing made before this client. With `again`, not from its own either."""
        self.forget(path)
        return described(self.fs.info(path))

    def lacks_bucket(self, path: str) -> bool:
        """Asked when `path` is missing: whether that is because its whole bucket is."""
        return False

    def names(self, path: str) -> list[str]:
        self.forget(path)
        listed = self.patiently(lambda: self.fs.ls(path, detail=False))
        paths = [found.rstrip("/") for found in listed]
        # A store that marks a folder with an empty object lists that too.
        return [found.rpartition("/")[2] for found in paths if found != path.rstrip("/")]

    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        """Fill the start of `out`. Gives its size, and whether it is surely of that version.

        `kept` is the client's own, for as long as this file is open in this process.
        """
        if "file" not in kept:
            kept["file"] = self.open(path, info)
        kept["file"].seek(offset)
        return place(kept["file"].read(out.size), out), False

    def open(self, path: str, info: Info) -> Any:
        return self.fs.open(path, "rb", cache_type="none")

    def download(self, path: str, file: Any) -> None:
        """For a file with an `obstacle`."""
        raise UnsupportedError(f"Download {printable(redacted(path))} first, since {COMPRESSED}.")

    def writing(self, path: str, expected: Info | None) -> AbstractContextManager[Sink]:
        """If the store has a conditional put, this fails unless `expected` is what it replaces."""
        return self.writing_in_turn(path)

    @contextmanager
    def writing_in_turn(self, path: str) -> Iterator[Sink]:
        file = self.fs.open(path, "wb")
        try:
            yield FileSink(file)
            file.close()
        except BaseException:
            with suppress(Exception):
                if isinstance(file, fsspec.spec.AbstractBufferedFile):
                    file.closed = True  # or __del__ would publish the part that was written
                    file.discard()
                else:
                    file.close()
            raise

    def support(self, path: str) -> Support:
        fs, base = self.fs, fsspec.AbstractFileSystem
        renames = not fs.async_impl and type(fs).mv is not base.mv
        return Support(True, bool(fs.async_impl or type(fs).cp_file is not base.cp_file), renames)

    def copy(self, path: str, to: str) -> None:
        self.patiently(lambda: self.fs.cp_file(path, to))

    def move(self, path: str, to: str) -> None:
        if self.support(to).renames_freely:
            self.fs.mv(path, to)
        else:
            self.copy(path, to)
            self.remove(path)

    def remove(self, path: str) -> None:
        self.patiently(lambda: self.fs.rm_file(path))

    def commits_at_once(self, folder: str) -> bool:
        return False

    def commit(self, folder: str, added: Mapping[str, str], removed: Sequence[str]) -> None:
        raise NotImplementedError


def described(info: Mapping[str, Any]) -> Info:
    if info["type"] == "directory":
        return Info(None, {})
    version = {k: str(v) for k, v in info.items() if v and _VERSION_FIELD.search(k.lower())}
    return Info(-1 if info.get("size") is None else int(info["size"]), version)


def place(data: Any, out: Array) -> int:
    if len(data) <= out.size:
        out[: len(data)] = np.frombuffer(data, np.uint8)
    return len(data)


class Memory(Client):
    needs = 0
    _store_lock = ProcessLock()  # all instances list one dict, which a write changes

    def turn(self) -> AbstractContextManager[object]:
        return self._store_lock()

    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        return place(self.fs.cat_file(path, offset, offset + out.size), out), False


class ObjectStore(Client):
    """Bears many requests at once."""

    needs = DISTANT
    gap = 256 << 10  # what one connection brings while a request makes its round trip
    publishes_whole = True
    has_folders = False  # making one would try to create the bucket
    has_bucket = False  # True once that is known

    def __init__(self, fs: Any) -> None:
        refuse_if_old("aiohttp")
        super().__init__(fs)

    def info(self, path: str, again: bool) -> Info:
        self.forget(path)
        found = self.patiently(lambda: awaited(self.fs.loop, self.fs._info(path)))
        self.has_bucket = True
        return self.described(found)

    def described(self, info: Mapping[str, Any]) -> Info:
        return described(info)

    def lacks_bucket(self, path: str) -> bool:
        def is_absent(look: Callable[[str], object]) -> bool:
            try:
                self.forget(bucket := path.lstrip("/").partition("/")[0])
                look(bucket)
            except Exception as error:  # credentials for one folder may not look at its bucket
                return isinstance(error, FileNotFoundError) and status_of(error) in (None, 404)
            return False

        # Some stores describe no bucket, and list it all the same.
        self.has_bucket = self.has_bucket or not (is_absent(self.fs.info) and is_absent(self.fs.ls))
        return not self.has_bucket

    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        work = self.fs._cat_file(path, start=offset, end=offset + out.size)
        return place(awaited(self.fs.loop, work), out), False


class Cached(Client):
    """simplecache::, filecache:: and blockcache::. Only reads go through the cache.

    A cache does not know when its copy is stale, so a note beside each says which version it is.
    """

    def __init__(self, fs: Any, inner: Client) -> None:
        super().__init__(fs)
        self._inner = inner
        self._copies_whole = hasattr(fs, "local_file")  # and not blocks as they come
        self.publishes_whole = inner.publishes_whole
        self.has_folders = inner.has_folders

    def join(self, folder: str, name: str) -> str:
        return self._inner.join(folder, name)

    def parent(self, path: str) -> str:
        return self._inner.parent(path)

    def info(self, path: str, again: bool) -> Info:
        return self._inner.info(path, again)._replace(head=b"", obstacle="")

    def lacks_bucket(self, path: str) -> bool:
        return self._inner.lacks_bucket(path)

    def names(self, path: str) -> list[str]:
        return self._inner.names(path)

    def _note(self, path: str) -> str:
        return os.path.join(self.fs.storage[-1], f"{self.fs.hash_name(path)}.tensorkeep")

    def _evict(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._note(path))
        if not self._copies_whole:
            shutil.rmtree(f"{self._note(path)}-blocks", ignore_errors=True)
            return
        with suppress(FileNotFoundError):
            self.fs.pop_from_cache(path)
        with suppress(FileNotFoundError):  # simplecache keeps no list of its files
            os.unlink(os.path.join(self.fs.storage[-1], self.fs.hash_name(path)))

    def open(self, path: str, info: Info) -> Any:
        wanted, noted = repr((info.size, sorted(info.version.items()))), ""
        with suppress(FileNotFoundError), open(self._note(path), encoding="utf-8") as note:
            noted = note.read()
        token, _, version = noted.partition(" ")
        # No note may stand during a download, since one that breaks off leaves a part of the file.
        is_gone = self._copies_whole and not self.fs._check_file(path)
        if stale := version != wanted or not (token.isalnum() and info.version) or is_gone:
            self._evict(path)
            token = os.urandom(8).hex()
        fs = self.fs
        if not self._copies_whole:
            # blockcache never forgets which blocks it had, and gives zeros for them after an
            # eviction. So each copy has a cache to itself.
            folder = os.path.join(f"{self._note(path)}-blocks", token)
            fs = type(fs)(fs=fs.fs, cache_storage=folder, skip_instance_cache=True)
        file = fs.open(path, "rb")
        if stale:
            with ExitStack() as on_error:
                on_error.callback(file.close)
                if self.info(path, again=True) != info:
                    raise ChangedError
                with open(self._note(path), "w", encoding="utf-8") as note:
                    note.write(f"{token} {wanted}")
                on_error.pop_all()
        return file

    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        count, _ = self._inner.patiently(partial(super().read, path, info, offset, out, kept))
        return count, self._copies_whole

    @contextmanager
    def writing(self, path: str, expected: Info | None) -> Iterator[Sink]:
        with self._inner.writing(path, expected) as sink:
            yield sink
        self._evict(path)

    def support(self, path: str) -> Support:
        return self._inner.support(path)

    def copy(self, path: str, to: str) -> None:
        self._inner.copy(path, to)
        self._evict(to)

    def move(self, path: str, to: str) -> None:
        self._inner.move(path, to)
        self._evict(to)

    def remove(self, path: str) -> None:
        self._evict(path)
        self._inner.remove(path)

    def commits_at_once(self, folder: str) -> bool:
        return self._inner.commits_at_once(folder)

    def commit(self, folder: str, added: Mapping[str, str], removed: Sequence[str]) -> None:
        self._inner.commit(folder, added, removed)
        for name in [*added, *removed]:
            self._evict(self.join(folder, name))
