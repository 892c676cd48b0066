"""`Direct`: a store that is read by plain ranged requests, where those can stand in for its client.

fsspec keeps the credentials, and does the listing and the writing. Its own reads remain the other
route, for options that this one does not know and for servers that it cannot reach.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from ...errors import Error
from ...header.dtypes import Array
from . import ranged
from .client import ChangedError, Info, ObjectStore
from .failures import StatusError, is_passing
from .ranged import Link, Reader, Transport
from .sockets import Sockets

T = TypeVar("T")

# fsspec's own options, none of which changes a request.
_NEUTRAL = {
    *("skip_instance_cache", "use_listings_cache", "listings_expiry_time", "max_paths"),
    *("asynchronous", "loop", "block_size", "cache_type", "cache_options", "version_aware"),
    *("default_block_size", "default_cache_type", "default_fill_cache", "max_concurrency"),
}
# One failure may be a wrong region, which the store's own client then learns.
_MOST_DOUBTS = 2


def knows(options: Mapping[str, Any] | None, *names: str) -> bool:
    """Whether every option that is set is one of `names`."""
    given = {key for key, value in (options or {}).items() if value is not None and value != {}}
    return given <= {*names, *_NEUTRAL}


class Direct(ObjectStore):
    """A subclass defines the first three methods. The `own_` ones are the other route."""

    uses_proxies = True  # whether the store's own client takes them from the environment
    refuses_cookies = False

    def is_understood(self) -> bool:
        """Whether `link` does all that the user's options and settings ask for."""
        raise NotImplementedError

    def link(self, file: Any) -> Link:
        """How to read a file, named as `key` names it."""
        raise NotImplementedError

    def version_of(self, headers: Any) -> dict[str, str]:
        """What `own_info` would give as the version."""
        raise NotImplementedError

    def key(self, path: str, info: Info) -> Hashable:
        return path

    def authorities(self) -> str | None:
        """The file of certificates that the store's own client trusts, if not the usual ones."""
        return None

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._doubts = 0
        self._reader: Reader | None = None
        if self.is_understood():
            client = weakref.proxy(self)
            self._reader = self.reader_on(
                Sockets(self.uses_proxies, self.refuses_cookies, lambda: client.authorities())
            )

    def reader_on(self, transport: Transport) -> Reader:
        client = weakref.proxy(self)  # so that the connections close as soon as this is freed
        return Reader(transport, lambda file: client.link(file))

    def by_a_route(self, direct: Callable[[Reader], T], by_client: Callable[[], T]) -> T:
        """The store's own client has the last word on a refusal, and knows how to explain it."""
        reader = self._reader
        if reader is None:
            return by_client()
        try:
            return direct(reader)
        except (Error, ChangedError, MemoryError):
            raise
        except Exception as error:
            status = error.status if isinstance(error, StatusError) else 0
            if is_passing(status) or (reader.has_worked and isinstance(error, OSError)):
                raise  # it has been tried again already, and the other route would fare no better
        result = by_client()
        if not (status == 404 and isinstance(result, Info) and result.size is None):  # a folder
            self._doubts += 1
            self._reader = reader if self._doubts < _MOST_DOUBTS else None
        return result

    def info(self, path: str, again: bool) -> Info:
        def direct(reader: Reader) -> Info:
            info = reader.info(path, again, self.version_of)
            self.has_bucket = True
            return info if info.size else self.own_info(path, again)  # it may mark a folder

        if again and not (self._reader and self._reader.has_worked):
            return self.own_info(path, again)  # a save, which mostly asks for what is not there
        return self.by_a_route(direct, lambda: self.own_info(path, again))

    def own_info(self, path: str, again: bool) -> Info:
        return super().info(path, again)

    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        return self.by_a_route(
            lambda reader: self.read_by(reader, path, info, offset, out),
            lambda: self.own_read(path, info, offset, out),
        )

    def read_by(
        self, reader: Reader, path: str, info: Info, offset: int, out: Array
    ) -> tuple[int, bool]:
        answer = reader.get(self.key(path, info), offset, out)
        return answer.size, ranged.check(
            answer, path, info, offset, self.version_of(answer.headers)
        )

    def own_read(self, path: str, info: Info, offset: int, out: Array) -> tuple[int, bool]:
        return super().read(path, info, offset, out, {})
