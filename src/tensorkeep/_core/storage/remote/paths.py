"""A URL as a `Location`, and its bytes as a `Source`."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import fsspec
from fsspec.implementations.cached import CachingFileSystem

from ... import crew
from ...concurrency import DISTANT, request_threads
from ...header.dtypes import Array
from ...messages import printable, redacted
from .. import atomic
from ..local import LocalPath
from ..local_sources import Spooled
from ..location import Location, Support, overtaken
from ..sinks import Chunk, Sink
from ..source import (
    CHUNK_BYTES,
    Mode,
    Source,
    changed,
    confirm_later,
    short_read,
)
from .client import (
    ABSENT,
    HEAD_BYTES,
    Cached,
    ChangedError,
    Client,
    Info,
    Memory,
    ObjectStore,
    only_whole,
    refuse_if_old,
)
from .failures import (
    MissingBucketError,
    missing_bucket,
    translating,
    without_private_names,
)

# Protocol -> the package whose file system our client for it knows.
_PACKAGES = {
    "memory": "fsspec",
    "abfs": "adlfs",
    "gs": "gcsfs",
    "http": "fsspec",
    "s3": "s3fs",
    "hf": "huggingface_hub",
}
_LEAST_SHARE = 512 << 10  # of one read, for a thread


def _protocols(fs: Any) -> tuple[str, ...]:
    return (fs.protocol,) if isinstance(fs.protocol, str) else tuple(fs.protocol)


def _client_for(fs: Any) -> Client:
    if isinstance(fs, CachingFileSystem):
        return Cached(fs, _client_for(fs.fs))
    protocol = next((name for name in _protocols(fs) if name in _PACKAGES), None)
    if protocol is None:
        return Client(fs)
    if not any(kind.__module__.startswith(_PACKAGES[protocol]) for kind in type(fs).__mro__):
        return ObjectStore(fs) if fs.async_impl else Client(fs)
    refuse_if_old(_PACKAGES[protocol])
    match protocol:
        case "abfs":
            from .azure import Azure

            return Azure(fs)
        case "gs":
            from .google import Google

            return Google(fs)
        case "http":
            from .http import Http

            return Http(fs)
        case "s3":
            from .s3 import S3

            return S3(fs)
        case "hf":
            from .hub import Hub

            return Hub(fs)
    return Memory(fs)


def locate_url(url: str, options: dict[str, Any]) -> Location:
    if url.startswith(("s3://", "s3a://")):
        # botocore's own pool has 10 connections.
        options["config_kwargs"] = {
            "max_pool_connections": 64,
            **(options.get("config_kwargs") or {}),
        }
    with translating(printable(redacted(url))):
        fs, path = fsspec.core.url_to_fs(url, **options)
    if "file" in _protocols(fs):
        return LocalPath(path)
    return RemotePath(url, options, path, url, {os.getpid(): _client_for(fs)})


class RemotePath(Location):
    has_locks = False
    _expected: Info | None = None  # these two are set by `only_if`
    _token: RemotePath | None = None

    def __init__(
        self, url: str, options: dict[str, Any], path: str, shown: str, clients: dict[int, Client]
    ) -> None:
        self._url = url
        self._options = options
        self._shown = shown
        self._clients = clients  # by process, since a file system does not survive a fork
        self.path = path
        self.needs = self.client.needs
        self.publishes_whole = self.client.publishes_whole

    def __reduce__(self) -> tuple[Any, ...]:
        condition = {"_expected": self._expected, "_token": self._token}
        return RemotePath, (self._url, self._options, self.path, self._shown, {}), condition

    def __str__(self) -> str:
        return self._shown

    @property
    def label(self) -> str:
        return printable(redacted(self._shown))

    @property
    def name(self) -> str:
        return self.path.partition("?")[0].rpartition("/")[2]

    @property
    def client(self) -> Client:
        if os.getpid() not in self._clients:
            fs = fsspec.core.url_to_fs(self._url, **self._options)[0]
            self._clients[os.getpid()] = _client_for(fs)
        return self._clients[os.getpid()]

    @contextmanager
    def asking(self) -> Iterator[Client]:
        with translating(without_private_names(self.label)), self.client.turn():
            yield self.client

    @contextmanager
    def _looking(self) -> Iterator[Client]:
        """As `asking`, for a look-up. Most clients take a missing bucket for a missing file."""
        try:
            with self.asking() as client:
                yield client
        except FileNotFoundError:
            if self.client.lacks_bucket(self.path):
                raise missing_bucket(without_private_names(self.label)) from None
            raise

    def _at(self, path: str) -> RemotePath:
        # The URL as the caller wrote it, with its chain and its host, where that can be done.
        old = self.path.strip("/")
        # The path is in the first part of a chain that has one. Later parts may repeat its text.
        parts = re.split(r"(::)(?=[\w+.-]+(?:://|::))", self._shown)
        at = next(
            i
            for i, part in enumerate(parts)
            if ("://" in part and old in part) or i == len(parts) - 1
        )
        before, found, after = parts[at].rpartition(old) if old else (parts[at], "/", "")
        parts[at] = before + path.strip("/") + after.removeprefix("/")
        shown = "".join(parts) if found else self.client.fs.unstrip_protocol(path)
        return RemotePath(self._url, self._options, path, shown, self._clients)

    def child(self, name: str) -> Location:
        return self._at(self.client.join(self.path, name))

    def parent(self) -> Location:
        return self._at(self.client.parent(self.path))

    def info(self, again: bool = False) -> Info:
        with self._looking() as client:
            return client.info(self.path, again)

    def open(self, mode: Mode, keep_open: bool = True) -> Source:
        return self._opened(mode, self.info())

    def open_whole(self, mode: Mode, keep_open: bool = True) -> Source:
        info = self.info()
        if not info.obstacle:
            return self._opened(mode, info)
        spooled = Spooled(mode, self.label)
        try:
            with self.asking() as client:
                client.download(self.path, spooled.file)
        except OSError as error:
            error.strerror = f"{error.strerror}. It must come in one piece, since {info.obstacle}"
            raise
        return spooled.finished()

    def _opened(self, mode: Mode, info: Info) -> Source:
        if info.size is None:
            raise IsADirectoryError(errno.EISDIR, "Is a folder", self.label)
        if info.size < 0:
            raise only_whole(self.label, info.obstacle or "its server gives no size")
        return RemoteFile(self, mode, info)

    def names(self) -> list[str]:
        try:
            with self._looking() as client:
                return client.names(self.path)
        except MissingBucketError:
            raise
        except FileNotFoundError:
            return []  # an object store has no empty folders

    def _is_folder(self) -> bool | None:
        """None if nothing is there, or if the credentials may write and not look."""
        try:
            return self.info(again=True).size is None
        except MissingBucketError:
            raise
        except (FileNotFoundError, PermissionError):
            return None

    def make_folder(self) -> None:
        # A store would hold both, and go on giving the file.
        if self._is_folder() is False:
            raise atomic.not_a_folder(self.label)
        with self.asking() as client:
            if client.has_folders:
                client.fs.makedirs(self.path, exist_ok=True)

    def only_if(self, old: Source | None, token: Location | None = None) -> Location:
        assert isinstance(token, RemotePath | None)
        location = self._at(self.path)
        location._expected = old.info if isinstance(old, RemoteFile) else ABSENT
        location._token = token
        return location

    def _check_token(self) -> None:
        if self._token is not None:
            try:
                self._token.info(again=True)
            except FileNotFoundError:
                raise overtaken(self.parent().label) from None

    def check_can_replace(self) -> None:
        if self._is_folder():
            raise atomic.not_a_file(self.label)

    @contextmanager
    def replacing(
        self, durable: bool, last_check: Callable[[], object] = lambda: None
    ) -> Iterator[Sink]:
        if self.publishes_whole:
            with self.writing(durable) as sink:
                yield sink
                last_check()
            return
        temporary = self.parent().child(atomic.temporary_name())
        try:
            with temporary.writing(durable) as sink:
                yield sink
            last_check()
            self._check_token()
            temporary.move(self, durable)
        except BaseException:
            with suppress(Exception):
                temporary.remove()
            raise

    @contextmanager
    def writing(self, durable: bool) -> Iterator[Sink]:
        # Only the store's own calls are translated, and not what the block raises.
        with ExitStack() as stack:
            with self.asking() as client:
                sink = stack.enter_context(client.writing(self.path, self._expected))
            yield _Asking(sink, self)
            self._check_token()
            with self.asking():
                stack.close()

    def support(self) -> Support:
        with self.asking() as client:
            return client.support(self.path)

    def link(self, to: Location) -> None:
        with self.asking() as client:
            client.copy(self.path, to.path)

    def move(self, to: Location, durable: bool) -> None:
        with self.asking() as client:
            client.move(self.path, to.path)

    def remove(self) -> None:
        self._check_token()
        with suppress(FileNotFoundError), self.asking() as client:
            client.remove(self.path)

    def remove_folder(self) -> None:
        with suppress(FileNotFoundError), self.asking() as client:
            if client.has_folders:
                client.fs.rmdir(self.path)

    def commits_at_once(self) -> bool:
        with self.asking() as client:
            return client.commits_at_once(self.path)

    def commit(self, added: Mapping[str, str], removed: Sequence[str]) -> None:
        with self.asking() as client:
            client.commit(self.path, added, removed)


class _Asking(Sink):
    def __init__(self, sink: Sink, location: RemotePath) -> None:
        self._sink = sink
        self._location = location

    def reserve(self, size: int) -> None:
        self._sink.reserve(size)

    def can_rewind(self) -> bool:
        return self._sink.can_rewind()

    def write(self, position: int, chunks: Sequence[Chunk]) -> None:
        with self._location.asking():
            self._sink.write(position, chunks)


def _reopen(location: RemotePath, mode: Mode, info: Info) -> RemoteFile:
    source = RemoteFile(location, mode, info)
    if not source.is_current():
        raise changed(source)
    return source


class RemoteFile(Source):
    """Fetches the ranges asked for, and all from one version of the file."""

    def __init__(self, location: RemotePath, mode: Mode, info: Info) -> None:
        self._location = location
        self._head = info.head
        self.info = info._replace(head=b"")
        self._kept: dict[int, dict[str, Any]] = {}  # by process
        self.label = location.label
        self.size = info.size or 0
        self.mode = mode
        self.needs = location.needs
        self.gap = location.client.gap

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._location, self.mode, self.info)

    def identity(self) -> Hashable:
        return self._location.path, self.size, *sorted(self.info.version.items())

    def is_current(self) -> bool:
        try:
            return self._location.info(again=True)[:2] == self.info[:2]
        except FileNotFoundError:
            return False

    def read(self, offset: int, size: int) -> bytes:
        if not self._head and offset < HEAD_BYTES and self.needs & DISTANT:
            self._head = super().read(0, min(self.size, HEAD_BYTES))
        if offset + size <= len(self._head):
            return self._head[offset : offset + size]
        return super().read(offset, size)

    def _read(self, offset: int, out: Array) -> None:
        count = request_threads(self.needs)
        step = min(CHUNK_BYTES, max(_LEAST_SHARE, -(-out.size // count)))
        are_sure = crew.gather(
            lambda done: self._request(offset + done, out[done : done + step]),
            range(0, out.size, step),
            count,
        )
        if not all(are_sure):
            confirm_later(self)

    def __del__(self) -> None:
        with suppress(Exception):
            self._kept[os.getpid()]["file"].close()

    def _request(self, offset: int, out: Array) -> bool:
        kept = self._kept.setdefault(os.getpid(), {})
        done, is_sure = 0, True
        try:
            while done < out.size:  # an answer may hold less than was asked for, or break off
                with self._location.asking() as client:
                    path, rest = self._location.path, out[done:]
                    try:
                        count, is_known = client.read(path, self.info, offset + done, rest, kept)
                    except ChangedError:
                        raise changed(self) from None
                if not 0 < count <= rest.size:
                    raise short_read(self, offset, out.size, done + count)
                done, is_sure = done + count, is_sure and is_known
        except (OSError, ValueError) as error:
            # Only a look-up that works, and says so, makes this a changed file.
            with suppress(OSError):
                if not isinstance(error, TimeoutError) and not self.is_current():
                    raise changed(self) from None
            raise
        return is_sure
