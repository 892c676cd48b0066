"""Requests by urllib3, in the calling thread, with a fraction of an async client's CPU time."""

from __future__ import annotations

import socket
import ssl
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3
from urllib3.exceptions import HTTPError, ReadTimeoutError

from ... import crew
from ...concurrency import ProcessLock
from ...header.dtypes import Array
from . import failures
from .client import place
from .ranged import Answer, Transport, has_range

_CONNECT_SECONDS = 5.0
_STEP = 256 << 10  # small enough to stay in the cache on its way to the destination
_MOST_IDLE = 64  # connections to one host
_MOST_DISCARDED = 16 << 10  # of an unwanted body, to keep its connection


class UnfitError(Exception):
    """This transport cannot do what the server asks for."""


def _hang_up(connected: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(connected, socket.SHUT_RDWR)  # below TLS, which another thread uses


class _Interruptible:
    """Mixed into a connection, so that another thread can end a wait for the server."""

    sock: Any

    def connect(self) -> None:
        with ExitStack() as self._connecting:
            super().connect()  # type: ignore[misc]

    def _new_conn(self) -> socket.socket:
        made: socket.socket = super()._new_conn()  # type: ignore[misc]
        with ExitStack() as on_error:
            on_error.callback(made.close)
            twin = self._connecting.enter_context(made.dup())  # TLS takes the socket itself over
            self._connecting.enter_context(crew.waking(partial(_hang_up, twin)))
            on_error.pop_all()
        return made

    def getresponse(self) -> Any:
        with crew.waking(hang_up := partial(_hang_up, self.sock)):
            response = super().getresponse()  # type: ignore[misc]
        response.hang_up = hang_up
        return response


class _Plain(urllib3.HTTPConnectionPool):
    class ConnectionCls(_Interruptible, urllib3.connection.HTTPConnection):
        pass


class _Secure(urllib3.HTTPSConnectionPool):
    class ConnectionCls(_Interruptible, urllib3.connection.HTTPSConnection):
        pass


class Sockets(Transport):
    """Its connections close when it is freed."""

    dropped = (HTTPError, OSError)
    is_optional = True

    def __init__(
        self,
        uses_proxies: bool,
        refuses_cookies: bool = False,
        authorities: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._authorities = authorities
        self._uses_proxies = uses_proxies
        self._refuses_cookies = refuses_cookies
        self._managers: dict[tuple[str, str], urllib3.PoolManager] = {}
        self._lock = ProcessLock()

    def _manager(self, scheme: str, host: str) -> urllib3.PoolManager:
        with self._lock():
            if (scheme, host) not in self._managers:
                self._managers[scheme, host] = self._new_manager(scheme, host)
            return self._managers[scheme, host]

    def _new_manager(self, scheme: str, host: str) -> urllib3.PoolManager:
        options: dict[str, Any] = {"maxsize": _MOST_IDLE}
        if scheme == "https":
            # One for all connections, since each would otherwise load the certificates again.
            options["ssl_context"] = ssl.create_default_context(cafile=self._authorities())
        proxies = urllib.request.getproxies() if self._uses_proxies else {}
        proxy = proxies.get(scheme) or proxies.get("all")
        if proxy and not urllib.request.proxy_bypass(host):
            login = urllib3.util.parse_url(proxy).auth
            headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
            manager: Any = urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
        else:
            manager = urllib3.PoolManager(**options)
        manager.pool_classes_by_scheme = {"http": _Plain, "https": _Secure}
        return manager  # type: ignore[no-any-return]

    def request(self, method: str, url: str, headers: dict[str, str], out: Array) -> Answer:
        try:
            return self._request(method, url, headers, out)
        except self.dropped as error:
            crew.check_wanted()
            if isinstance(error, ReadTimeoutError):
                raise TimeoutError from None
            # urllib3 quotes the path with its query, which is the signature.
            raise ConnectionError(str(error).replace(urlsplit(url).query or "\0", "***")) from None

    def _request(self, method: str, url: str, headers: dict[str, str], out: Array) -> Answer:
        crew.check_wanted()
        response: Any = self._manager(*urlsplit(url)[:2]).urlopen(
            method,
            url,
            headers=headers,
            redirect=False,
            retries=False,
            preload_content=False,
            decode_content=False,
            timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=failures.STALL_SECONDS),
        )
        try:
            wanted = has_range(response.status, headers)
            if wanted and response.headers.get("Content-Encoding", "identity") != "identity":
                raise UnfitError("The server compresses its answer")
            if self._refuses_cookies and all(
                key in response.headers for key in ("Set-Cookie", "Location")
            ):
                raise UnfitError("The server's redirect needs a cookie")
            with crew.waking(response.hang_up):
                size = _read(response, out) if wanted else 0
                if response.length_remaining in range(_MOST_DISCARDED) and not response.closed:
                    response.drain_conn()
            return Answer(response.status, response.headers, size)
        finally:
            response.close()  # with its connection, unless that has gone back to the pool
            response.release_conn()


def _read(response: Any, out: Array) -> int:
    done = 0
    try:
        while done < out.size and (data := response.read(min(_STEP, out.size - done))):
            done += place(data, out[done:])
    except HTTPError:
        # Only a size that the answer states can tell a short file from a broken one.
        if not done or (response.status == 200 and response.length_remaining is None):
            raise
    crew.check_wanted()
    return done
