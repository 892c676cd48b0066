"""Reads ranges of a URL, whichever library makes the requests.

Each answer's own headers say which version of the file its bytes are.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from ...concurrency import ProcessLock
from ...header.dtypes import Array
from .failures import StatusError, retrying

_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)


class Link(NamedTuple):
    """Where a file's bytes are, and what to send along. Both may be secret."""

    url: str
    headers: Mapping[str, str] = {}
    is_redirected: bool = False
    is_foreign: bool = False  # whether it has left the first host, whose credentials stay behind
    tag: str | None = None  # the Hub's name for the content, which it gives as it redirects


class Answer(NamedTuple):
    status: int
    headers: Any  # whose keys ignore case
    size: int  # of the part of the body that was read
    tag: str | None = None  # as in `Link`

    def total(self) -> int | None:
        """The size of the whole file, if the answer says."""
        if self.status != 206:
            length = self.headers.get("Content-Length")
            return None if length is None else int(length)
        found = re.search(r"/(\d+)$", self.headers.get("Content-Range", ""))
        return int(found[1]) if found else None

    def is_compressed(self) -> bool:
        """If so, its range and its sizes count the compressed bytes."""
        return bool(self.headers.get("Content-Encoding", "identity") != "identity")

    def starts_at(self, offset: int) -> bool:
        """Whether the body that was read is the file's bytes from `offset`. A 206 must say so."""
        if self.is_compressed() or self.status != 206:
            return not (offset or self.is_compressed())
        found = re.match(r"bytes[ =](\d+)-(\d+)", self.headers.get("Content-Range", ""))
        return found is not None and int(found[1]) == offset <= int(found[2]) + 1 - self.size


class Transport:
    """Base class of what makes one request, and follows no redirect. It must be thread-safe."""

    dropped: tuple[type[BaseException], ...] = ()  # the errors that are worth another try
    follows_redirects = True

    def request(self, method: str, link: Link, headers: dict[str, str], out: Array) -> Answer:
        """Read the body into `out` if `has_range`. One that breaks off gives what came, if any."""
        raise NotImplementedError


def has_range(status: int, sent: Mapping[str, str]) -> bool:
    """Whether an answer's body starts with the bytes that were asked for."""
    return status == 206 or (status == 200 and sent.get("Range", "").startswith("bytes=0-"))


class Reader:
    """Keeps each file's link until it expires, so that it is redirected only once."""

    def __init__(self, transport: Transport, link_to: Callable[[Any], Link]) -> None:
        self._transport = transport
        self._link_to = link_to
        self._links: dict[Hashable, Link] = {}
        self._locks: dict[Hashable, ProcessLock] = {}

    def get(self, file: Hashable, offset: int, out: Array, method: str = "GET") -> Answer:
        return retrying(lambda: self._get(file, offset, out, method), self._transport.dropped)

    def _get(self, file: Hashable, offset: int, out: Array, method: str) -> Answer:
        link = self._links.get(file)
        if link is not None:
            try:
                return self._follow(link, offset, out, method)[1]
            except StatusError as error:
                if not link.is_redirected or error.status not in (400, 401, 403, 404, 410):
                    raise  # or else the link has expired
        with self._locks.setdefault(file, ProcessLock())():
            renewed = self._links.get(file, link)
            if renewed is link:
                self._links[file], answer = self._follow(self._link_to(file), offset, out, method)
                return answer
        assert renewed
        return self._follow(renewed, offset, out, method)[1]

    def _follow(self, link: Link, offset: int, out: Array, method: str) -> tuple[Link, Answer]:
        asked = {"Accept-Encoding": "identity"}
        asked |= {"Range": f"bytes={offset}-{offset + out.size - 1}"} if out.size else {}
        for _ in range(_MOST_REDIRECTS if self._transport.follows_redirects else 1):
            answer = self._transport.request(method, link, {**link.headers, **asked}, out)
            if answer.status not in _REDIRECTS or "Location" not in answer.headers:
                break
            link = _redirected(link, answer.headers)
        if answer.status >= 300 and answer.status != 416:
            raise StatusError(answer.status, answer.headers)
        return link, answer._replace(tag=link.tag)

    def forget(self, file: Hashable) -> None:
        self._links.pop(file, None)


def _redirected(link: Link, headers: Any) -> Link:
    old, new = urlsplit(link.url), urlsplit(urljoin(link.url, headers["Location"]))
    tag = headers.get("X-Linked-ETag", link.tag)
    if (new.scheme, new.hostname, new.port) != (old.scheme, old.hostname, old.port):
        return Link(new.geturl(), {}, True, True, tag)
    return link._replace(url=new._replace(netloc=old.netloc).geturl(), is_redirected=True, tag=tag)
