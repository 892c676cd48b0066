"""Files and folders behind fsspec URLs.

What fsspec's file systems really do, which shapes this module:
- A file opened for writing is published by `close()`, even from `__del__` or after an exception.
  `autocommit=False` is no cure: memory:// ignores it and hf:// refuses it.
- `cat_file` over HTTP gives the whole body if the server ignores the range; `read` raises.
- memory:// hands every reader the same file object, position and all.
- `mv`, `copy` and `rm` expand brackets in a path as a glob. `cp_file` and `rm_file` do not.
- Listings are cached, so another process's write stays unseen until the cache is dropped.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.format.dtypes import Array
from tensorkeep.storage.local import LocalPath
from tensorkeep.storage.location import Location
from tensorkeep.storage.sinks import FileSink, Sink
from tensorkeep.storage.source import CHUNK_BYTES, Source
from tensorkeep.storage.threads import ProcessLock

try:
    import fsspec
except ImportError as error:
    raise ImportError("URLs need fsspec: install tensorkeep with its extra `remote`.") from error

_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "blob_id", "mtime", "created", "modify")


def locate_url(url: str, options: dict[str, Any]) -> Location:
    fs, path = fsspec.core.url_to_fs(url, **options)
    if _speaks(fs, "file"):
        return LocalPath(path)
    return RemotePath(url, options, path, url, {os.getpid(): fs})


def _speaks(fs: Any, *protocols: str) -> bool:
    own = (fs.protocol,) if isinstance(fs.protocol, str) else fs.protocol
    return any(protocol in own for protocol in protocols)


class RemotePath(Location):
    def __init__(
        self, url: str, options: dict[str, Any], path: str, shown: str, systems: dict[int, Any]
    ) -> None:
        self._url = url
        self._options = options
        self._shown = shown
        self._systems = systems  # by process, since a file system does not survive a fork
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePath, (self._url, self._options, self.path, self._shown, {})

    def __str__(self) -> str:
        return self._shown

    @property
    def fs(self) -> Any:
        if os.getpid() not in self._systems:
            self._systems[os.getpid()] = fsspec.core.url_to_fs(self._url, **self._options)[0]
        return self._systems[os.getpid()]

    def _at(self, path: str) -> RemotePath:
        return RemotePath(
            self._url, self._options, path, self.fs.unstrip_protocol(path), self._systems
        )

    def child(self, name: str) -> Location:
        return self._at(f"{self.path.rstrip('/')}/{name}" if self.path else name)

    def parent(self) -> Location:
        return self._at(self.path.rpartition("/")[0])

    def info(self) -> dict[str, Any]:
        fs = self.fs
        fs.invalidate_cache(self.path)
        try:
            return dict(fs.info(self.path))
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(self)) from error

    def open(self, mode: str, hold: bool = True) -> Source:
        info = self.info()
        if info["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "Is a folder", str(self))
        if info.get("size") is None:
            raise UnsupportedError(f"The server gives no size for {self.label}. Download it first.")
        return RemoteFile(self, mode, _version(info))

    def names(self) -> list[str]:
        fs = self.fs
        fs.invalidate_cache(self.path)
        try:
            paths = fs.ls(self.path, detail=False)
        except FileNotFoundError:
            return []  # an object store has no empty folders
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def make_folder(self) -> None:
        # On S3 this would try to create the bucket.
        if not self._publishes_whole():
            self.fs.makedirs(self.path, exist_ok=True)

    def _publishes_whole(self) -> bool:
        """Whether an upload is known to appear only once it is complete."""
        return _speaks(self.fs, "s3", "hf")

    @contextmanager
    def replacing(self, durable: bool) -> Iterator[Sink]:
        if self._publishes_whole():
            with self.filling(durable) as sink:
                yield sink
            return
        temporary = self.parent().child(f".tensorkeep-{os.urandom(8).hex()}.tmp")
        try:
            with temporary.filling(durable) as sink:
                yield sink
            temporary.move(self, durable)
        except BaseException:
            with suppress(Exception):
                temporary.remove()
            raise

    @contextmanager
    def filling(self, durable: bool) -> Iterator[Sink]:
        fs = self.fs
        file = fs.open(self.path, "wb")
        try:
            yield _Upload(file) if _speaks(fs, "s3") else FileSink(file)
            file.close()
        except BaseException:
            with suppress(Exception):
                if isinstance(file, fsspec.spec.AbstractBufferedFile):
                    file.closed = True  # or __del__ would publish the part that was written
                    file.discard()
                else:
                    file.close()
            raise

    def link(self, to: Location) -> None:
        self.fs.cp_file(self.path, to.path)

    def abilities(self) -> tuple[bool, bool]:
        fs, base = self.fs, fsspec.AbstractFileSystem
        return True, bool(fs.async_impl or type(fs).cp_file is not base.cp_file)

    def move(self, to: Location, durable: bool) -> None:
        if type(self.fs).mv is fsspec.AbstractFileSystem.mv:
            self.link(to)
            self.remove()
        else:
            self.fs.mv(self.path, to.path)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)


class _Upload(FileSink):
    """An S3 upload. s3fs holds two or three parts in memory, and its own are 50 MiB each."""

    def reserve(self, size: int) -> None:
        self._file.blocksize = max(CHUNK_BYTES, size // 9000)  # S3 takes 10,000 parts


def _version(info: dict[str, Any]) -> dict[str, Any]:
    return {field: info[field] for field in _VERSION_FIELDS if field in info}


def _reopen(location: RemotePath, mode: str, version: dict[str, Any]) -> RemoteFile:
    source = RemoteFile(location, mode, version)
    if not source.is_current():
        raise source.changed()
    return source


class RemoteFile(Source):
    """Fetches exactly the ranges asked for, and all from one version of the file."""

    gap = 64 << 10

    def __init__(self, location: RemotePath, mode: str, version: dict[str, Any]) -> None:
        self._location = location
        self._version = version
        self._files: dict[int, Any] = {}  # by process
        self._lock = ProcessLock()
        self.label = location.label
        self.size = version["size"]
        self.mode = mode

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._location, self.mode, self._version)

    def is_current(self) -> bool:
        try:
            return _version(self._location.info()) == self._version
        except FileNotFoundError:
            return False

    def read_into(self, offset: int, out: Array) -> None:
        fs = self._location.fs
        try:
            for done in range(0, out.size, CHUNK_BYTES):
                size = min(CHUNK_BYTES, out.size - done)
                data = self._range(fs, offset + done, size)
                if len(data) != size:
                    raise self.short_read(offset + done, size, len(data))
                out[done : done + size] = np.frombuffer(data, np.uint8)
        except OSError as error:
            if not self.is_current():
                raise self.changed() from error
            raise
        # s3fs sends If-Match with each read. The Hub limits such look-ups: pin a revision there.
        if not _speaks(fs, "s3", "hf") and not self.is_current():
            raise self.changed()

    def _range(self, fs: Any, offset: int, size: int) -> bytes:
        if _speaks(fs, "memory"):
            return bytes(fs.cat_file(self._location.path, offset, offset + size))
        with self._lock():
            file = self._files.get(os.getpid())
            if file is None:
                file = fs.open(self._location.path, "rb", cache_type="none")
                if _speaks(fs, "s3") and file.details.get("ETag") != self._version.get("ETag"):
                    raise self.changed()
                self._files[os.getpid()] = file
            try:
                file.seek(offset)
                return bytes(file.read(size))
            except ValueError as error:  # how fsspec says that a server serves no ranges
                raise UnsupportedError(f"{self.label} cannot be read in parts: {error}") from error
