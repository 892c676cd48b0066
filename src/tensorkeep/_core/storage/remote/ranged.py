"""Reads ranges of a URL, whichever library makes the requests.

Each answer's own headers say which version of the file its bytes are.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

import numpy as np

from ...concurrency import ProcessLock
from ...errors import UnsupportedError
from ...header.dtypes import Array
from ...messages import printable, redacted
from .client import HEAD_BYTES, ChangedError, Info
from .failures import StatusError, retrying

_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)


class Link(NamedTuple):
    """Where a file's bytes are, and what to send along. Both may be secret."""

    url: str
    headers: Mapping[str, str] = {}
    first: Any = None  # the headers of the first answer, if that was a redirect


class Answer(NamedTuple):
    status: int
    headers: Any  # whose keys ignore case
    size: int  # of the part of the body that was read
    first: Any = None  # as in `Link`

    def total(self) -> int | None:
        """The size of the whole file, if the answer says."""
        if self.status != 206:
            length = self.headers.get("Content-Length")
            return None if length is None else int(length)
        found = re.search(r"/(\d+)$", self.headers.get("Content-Range", ""))
        return int(found[1]) if found else None


class Transport:
    """Base class of what makes one request. It must be thread-safe."""

    dropped: tuple[type[BaseException], ...] = ()  # the errors that are worth another try
    is_optional = False  # whether there is another route, for what this one cannot reach

    def request(self, method: str, url: str, headers: dict[str, str], out: Array) -> Answer:
        """Read the body into `out` if `has_range`. One that breaks off gives what came, if any."""
        raise NotImplementedError


def has_range(status: int, sent: Mapping[str, str]) -> bool:
    """Whether an answer's body starts with the bytes that were asked for."""
    return status == 206 or (status == 200 and sent.get("Range", "").startswith("bytes=0-"))


class Reader:
    """Keeps each file's link until it expires, so that it is signed or redirected only once."""

    def __init__(self, transport: Transport, link_to: Callable[[Any], Link]) -> None:
        self._transport = transport
        self._link_to = link_to
        self._links: dict[Hashable, Link] = {}
        self._locks: dict[Hashable, ProcessLock] = {}
        self.has_worked = False

    def get(self, file: Hashable, offset: int, out: Array, method: str = "GET") -> Answer:
        # Until one request has worked, a connection that fails may never work on this transport.
        is_sure = self.has_worked or not self._transport.is_optional
        dropped = self._transport.dropped if is_sure else ()
        return retrying(lambda: self._get(file, offset, out, method), dropped)

    def _get(self, file: Hashable, offset: int, out: Array, method: str) -> Answer:
        link = self._links.get(file)
        if link is not None:
            try:
                return self._follow(link, offset, out, method)[1]
            except StatusError as error:
                if error.status not in (400, 401, 403, 404, 410):  # how links expire
                    raise
        with self._locks.setdefault(file, ProcessLock())():
            renewed = self._links.get(file, link)
            if renewed is link:
                self._links[file], answer = self._follow(self._link_to(file), offset, out, method)
                return answer
        assert renewed
        return self._follow(renewed, offset, out, method)[1]

    def _follow(self, link: Link, offset: int, out: Array, method: str) -> tuple[Link, Answer]:
        range_headers = {"Accept-Encoding": "identity"}
        range_headers |= {"Range": f"bytes={offset}-{offset + out.size - 1}"} if out.size else {}
        for _ in range(_MOST_REDIRECTS):
            answer = self._transport.request(
                method, link.url, {**link.headers, **range_headers}, out
            )
            if answer.status not in _REDIRECTS or "Location" not in answer.headers:
                break
            url = urljoin(link.url, answer.headers["Location"])
            is_same_host = urlsplit(url)[:2] == urlsplit(link.url)[:2]
            link = Link(url, link.headers if is_same_host else {}, link.first or answer.headers)
        if answer.status >= 300 and answer.status != 416:
            raise StatusError(answer.status, answer.headers.get("Retry-After"))
        self.has_worked = True
        return link, answer._replace(first=link.first)

    def forget(self, file: Hashable) -> None:
        self._links.pop(file, None)

    def info(self, path: str, again: bool, version_of: Callable[[Any], dict[str, str]]) -> Info:
        """A file's size, version and first bytes. Not by HEAD, which a signed URL refuses."""
        self.forget(path)
        head = np.empty(1 if again else HEAD_BYTES, np.uint8)
        answer = self.get(path, 0, head)
        size = 0 if answer.status == 416 else answer.total()
        if size is None and answer.status == 206:
            size = self.get(path, 0, head[:0], "HEAD").total()
        elif size is None and answer.size < head.size:
            size = answer.size
        data = head[: answer.size].tobytes() if _starts_at(answer, 0) else b""
        has_ranges = answer.status != 200 or size == 0 or again
        return Info(-1 if size is None else size, version_of(answer.headers), data, has_ranges)


def _starts_at(answer: Answer, offset: int) -> bool:
    """Whether the body that was read is the file's bytes from `offset`. A 206 must say so."""
    if answer.status != 206:
        return not offset
    found = re.match(r"bytes[ =](\d+)-(\d+)", answer.headers.get("Content-Range", ""))
    return (
        found is not None and int(found[1]) == offset and offset + answer.size <= int(found[2]) + 1
    )


def check(answer: Answer, path: str, info: Info, offset: int, version: dict[str, str]) -> bool:
    """Raise unless an answer is that range of that file. Says whether it surely is that version."""
    comparable = version.keys() == info.version.keys()
    if answer.status == 416 or answer.total() not in (None, info.size):
        raise ChangedError
    if comparable and version != info.version:
        raise ChangedError
    if not _starts_at(answer, offset):
        raise UnsupportedError(
            f"{printable(redacted(path))} cannot be read in parts, since its server does not "
            "serve the ranges that are asked for. Use load, download it first, or put "
            "simplecache:: before the URL."
        )
    return comparable
