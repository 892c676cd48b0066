"""HTTP. With options other than headers, fsspec's aiohttp session makes the requests."""

from __future__ import annotations

import asyncio
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp

from ...header.dtypes import Array
from . import failures
from .client import Info, place
from .direct import Direct, knows
from .ranged import Answer, Link, Reader, Transport, has_range

DROPPED = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, asyncio.TimeoutError)
# In order of trust: mirrors of one file agree on the first, and may not on its time.
_VALIDATORS = ("ETag", "x-goog-generation", "x-amz-version-id", "Last-Modified")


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


class _Session(Transport):
    """It follows redirects itself, with its cookies."""

    dropped = DROPPED

    def __init__(self, fs: Any) -> None:
        self._fs = fs

    def request(self, method: str, url: str, headers: dict[str, str], out: Array) -> Answer:
        return failures.awaited(self._fs.loop, self._request(method, url, headers, out))

    async def _request(self, method: str, url: str, headers: dict[str, str], out: Array) -> Answer:
        options = {"allow_redirects": True, **self._fs.kwargs}
        options["headers"] = {**(options.get("headers") or {}), **headers}
        if "timeout" not in self._fs.client_kwargs:
            stall = failures.STALL_SECONDS
            options.setdefault(
                "timeout", aiohttp.ClientTimeout(sock_connect=stall, sock_read=stall)
            )
        session = await self._fs.set_session()
        async with session.request(method, self._fs.encode_url(url), **options) as response:
            size, is_sized = 0, response.status == 206 or response.content_length is not None
            if has_range(response.status, headers):
                size = await drain(response.content, out, is_sized)
            if not options["allow_redirects"] and 300 <= response.status < 400:
                raise failures.StatusError(response.status)
            return Answer(response.status, response.headers, size)


class Http(Direct):
    uses_proxies = False
    refuses_cookies = True
    has_bucket = True

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._client_reader = Reader(_Session(fs), Link)

    def join(self, folder: str, name: str) -> str:
        path, mark, query = folder.partition("?")
        return f"{path.rstrip('/')}/{quote(name)}{mark}{query}"

    def parent(self, path: str) -> str:
        path, mark, query = path.partition("?")
        return f"{path.rpartition('/')[0]}{mark}{query}"

    def is_understood(self) -> bool:
        return knows(self.fs.storage_options, "headers", "encoded", "simple_links", "same_scheme")

    def link(self, file: str) -> Link:
        if "@" in urlsplit(file).netloc:
            raise ValueError("A login in the URL is for aiohttp")
        return Link(str(self.fs.encode_url(file)), dict(self.fs.kwargs.get("headers") or {}))

    def version_of(self, headers: Any) -> dict[str, str]:
        found = [(key, headers[key].removeprefix("W/")) for key in _VALIDATORS if key in headers]
        return dict(found[:1])

    def download(self, path: str, file: Any) -> None:
        stall = failures.STALL_SECONDS
        timeout = aiohttp.ClientTimeout(sock_connect=stall, sock_read=stall)
        options = (
            {} if "timeout" in {*self.fs.kwargs, *self.fs.client_kwargs} else {"timeout": timeout}
        )
        failures.awaited(self.fs.loop, self.fs._get_file(path, file, **options))

    def own_info(self, path: str, again: bool) -> Info:
        return self._client_reader.info(path, again, self.version_of)

    def own_read(self, path: str, info: Info, offset: int, out: Array) -> tuple[int, bool]:
        return self.read_by(self._client_reader, path, info, offset, out)
