"""HTTP, on fsspec's session. Each answer's own headers say which version its bytes are."""

from __future__ import annotations

import asyncio
import re
from typing import Any
from urllib.parse import quote

import aiohttp
import numpy as np
from fsspec.asyn import sync

from tensorkeep.errors import UnsupportedError, printable, redacted
from tensorkeep.format.dtypes import Array
from tensorkeep.storage.remote.client import HEAD_BYTES, ChangedError, Info, ObjectStore
from tensorkeep.storage.remote.failures import StatusError, retrying

DROPPED = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, asyncio.TimeoutError)
# In order of trust: mirrors of one file agree on the first, and may not on its time.
_VALIDATORS = ("ETag", "x-goog-generation", "x-amz-version-id", "Last-Modified")


def _version(headers: Any) -> dict[str, str]:
    found = [(key, headers[key].removeprefix("W/")) for key in _VALIDATORS if key in headers]
    return dict(found[:1])


async def drain(content: Any, out: Array) -> int:
    """Read a body into `out`, and no further."""
    done = 0
    while done < out.size and (data := await content.read(out.size - done)):
        out[done : done + len(data)] = np.frombuffer(data, np.uint8)
        done += len(data)
    return done


class Http(ObjectStore):
    def join(self, folder: str, name: str) -> str:
        path, mark, query = folder.partition("?")
        return f"{path.rstrip('/')}/{quote(name)}{mark}{query}"

    def parent(self, path: str) -> str:
        path, mark, query = path.partition("?")
        return f"{path.rpartition('/')[0]}{mark}{query}"

    async def _ask(self, method: str, url: str, offset: int, out: Array) -> tuple[int, Any, int]:
        """The status, the headers, and how many bytes of the range came."""
        options = dict(self.fs.kwargs)
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        options.setdefault("allow_redirects", True)
        if out.size:
            options["headers"]["Range"] = f"bytes={offset}-{offset + out.size - 1}"
        session = await self.fs.set_session()
        async with session.request(method, self.fs.encode_url(url), **options) as response:
            status = response.status
            if status >= 300 and status != 416:
                raise StatusError(status, response.headers.get("Retry-After"))
            useful = status == 206 or (status == 200 and not offset)
            return status, response.headers, await drain(response.content, out) if useful else 0

    def _request(self, method: str, url: str, offset: int, out: Array) -> tuple[int, Any, int]:
        answer: tuple[int, Any, int]
        answer = retrying(lambda: sync(self.fs.loop, self._ask, method, url, offset, out), DROPPED)
        return answer

    def info(self, path: str, again: bool) -> Info:
        # Not by HEAD, which a URL that is signed for GET refuses.
        head = np.empty(1 if again else HEAD_BYTES, np.uint8)
        status, headers, count = self._request("GET", path, 0, head)
        size = _total(headers) if status == 206 else headers.get("Content-Length")
        if status == 416 or (status == 200 and count < head.size):
            size = count
        elif size is None and status == 206:
            size = self._request("HEAD", path, 0, head[:0])[1].get("Content-Length")
        return Info(-1 if size is None else int(size), _version(headers), head[:count].tobytes())

    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        status, headers, count = self._request("GET", path, offset, out)
        size = _total(headers) if status == 206 else headers.get("Content-Length")
        version = _version(headers)
        comparable = version.keys() == info.version.keys()
        if (
            status == 416
            or int(size or info.size or 0) != info.size
            or (comparable and version != info.version)
        ):
            raise ChangedError
        start = re.match(r"bytes (\d+)-", headers.get("Content-Range", ""))
        if (status != 206 and offset) or (start and int(start[1]) != offset):
            raise UnsupportedError(
                f"{printable(redacted(path))} cannot be read in parts, since its server does not "
                "serve ranges. Download it first, or put simplecache:: before the URL."
            )
        return count, comparable


def _total(headers: Any) -> str | None:
    found = re.search(r"/(\d+)$", headers.get("Content-Range", ""))
    return found[1] if found else None
