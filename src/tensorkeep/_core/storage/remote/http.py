"""HTTP, by fsspec's aiohttp session."""

from __future__ import annotations

import asyncio
import string
from contextlib import AsyncExitStack
from typing import Any
from urllib.parse import quote

import aiohttp
import numpy as np
from yarl import URL

from ...header.dtypes import Array
from . import failures
from .client import COMPRESSED, HEAD_BYTES, ChangedError, Info, ObjectStore, only_whole, place
from .ranged import Answer, Link, Reader, Transport, has_range

DROPPED = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, asyncio.TimeoutError)
# In order of trust: mirrors of one file agree on the first, and may not on its time.
_VALIDATORS = ("ETag", "x-goog-generation", "x-amz-version-id", "Last-Modified")
_WEAK = "weak ETag"  # which shows a change, and does not promise the same bytes
_NO_RANGES = "its server does not serve the ranges that are asked for"
_CREDENTIALS = ("headers", "auth", "cookies")


async def drain(content: Any, out: Array, may_break: bool = True) -> int:
    """Read a body into `out`, and no further. One that breaks off gives what came, if any."""
    done = 0
    try:
        while done < out.size and (data := await content.read(out.size - done)):
            done += place(data, out[done:])
    except DROPPED:
        if not done or not may_break:
            raise
    return done


def _options(fs: Any) -> dict[str, Any]:
    stall = failures.STALL_SECONDS
    timeout = aiohttp.ClientTimeout(sock_connect=stall, sock_read=stall)
    return dict(fs.kwargs if "timeout" in fs.client_kwargs else {"timeout": timeout, **fs.kwargs})


class Session(Transport):
    """That of an HTTPFileSystem, with its options and its cookies."""

    dropped = DROPPED

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self.follows_redirects = fs.kwargs.get("allow_redirects", True)

    def request(self, method: str, link: Link, headers: dict[str, str], out: Array) -> Answer:
        return failures.awaited(self._fs.loop, self._request(method, link, headers, out))

    async def _request(self, method: str, link: Link, own: dict[str, str], out: Array) -> Answer:
        session, url = await self._fs.set_session(), self._fs.encode_url(link.url)
        options: dict[str, Any] = _options(self._fs)
        options.update(allow_redirects=False, auto_decompress=False)
        if link.is_redirected:  # a signature holds only for the very text
            url = URL(quote(link.url, string.punctuation), encoded=True)
            options.pop("params", None)
        async with AsyncExitStack() as stack:
            if link.is_foreign:
                options = {key: options[key] for key in options if key not in _CREDENTIALS}
                if any(getattr(session, key, None) for key in _CREDENTIALS):
                    session = await stack.enter_async_context(_without_credentials(session))
            options["headers"] = {**(options.get("headers") or {}), **own}
            response = await stack.enter_async_context(session.request(method, url, **options))
            size, is_sized = 0, response.status == 206 or response.content_length is not None
            if has_range(response.status, own):
                size = await drain(response.content, out, is_sized)
            return Answer(response.status, response.headers, size)


def _without_credentials(session: aiohttp.ClientSession) -> aiohttp.ClientSession:
    shared = {key: getattr(session, key) for key in ("cookie_jar", "timeout", "trust_env")}
    return aiohttp.ClientSession(connector=session.connector, connector_owner=False, **shared)


class Http(ObjectStore):
    has_bucket = True

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._reader = Reader(Session(fs), Link)

    def join(self, folder: str, name: str) -> str:
        path, mark, query = folder.partition("?")
        return f"{path.rstrip('/')}/{quote(name)}{mark}{query}"

    def parent(self, path: str) -> str:
        path, mark, query = path.partition("?")
        return f"{path.rpartition('/')[0]}{mark}{query}"

    def download(self, path: str, file: Any) -> None:
        failures.awaited(self.fs.loop, self.fs._get_file(path, file, **_options(self.fs)), False)

    def info(self, path: str, again: bool) -> Info:
        """With the file's first bytes. Not by HEAD, which a signed URL refuses."""
        self._reader.forget(path)
        head = np.empty(1 if again else HEAD_BYTES, np.uint8)
        answer = self._reader.get(path, 0, head)
        size, version = 0 if answer.status == 416 else answer.total(), _version(answer)
        if answer.is_compressed():
            return Info(-1, version, b"", COMPRESSED)
        if size is None and answer.status == 206:
            size = self._reader.get(path, 0, head[:0], "HEAD").total()
        elif size is None and answer.size < head.size:
            size = answer.size
        data = head[: answer.size].tobytes() if answer.starts_at(0) else b""
        obstacle = ""
        if answer.status == 200 and size != 0:
            obstacle = _NO_RANGES
        elif size != len(data) and version.keys() <= {_WEAK}:
            obstacle = "no strong ETag and no date says that two of its parts are of one version"
        return Info(-1 if size is None else size, version, data, obstacle)

    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        if info.obstacle:
            raise only_whole(path, info.obstacle)
        answer = self._reader.get(path, offset, out)
        is_comparable = (version := _version(answer)).keys() == info.version.keys()
        if is_comparable and version != info.version:
            raise ChangedError
        check_range(answer, path, info, offset)
        return answer.size, is_comparable


def _version(answer: Answer) -> dict[str, str]:
    found = {key: answer.headers[key] for key in _VALIDATORS if key in answer.headers}
    weak = {_WEAK: found.pop("ETag")} if found.get("ETag", "").startswith("W/") else {}
    return dict([*found.items()][:1]) | weak


def check_range(answer: Answer, path: str, info: Info, offset: int) -> None:
    if answer.status == 416 or answer.total() not in (None, info.size):
        raise ChangedError
    if not answer.starts_at(offset):
        raise only_whole(path, _NO_RANGES)
