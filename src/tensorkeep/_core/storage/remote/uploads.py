"""`Upload`: a file that goes to an object store in small parts, side by side."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any

from ...concurrency import DISTANT, thread_count
from ...messages import printable
from ..location import overtaken
from ..sinks import Chunk, Sink
from .client import ABSENT, Client, Info
from .failures import status_of

PART_BYTES = 5 << 20  # the least that S3 and GCS take
MOST_PARTS = 9000  # of the 10,000 that they allow


class Upload(Sink):
    """Base class. The parts go out on fsspec's own loop, and a subclass makes the five requests."""

    def put_whole(self, data: bytes) -> None:
        """Store a file that is no larger than one part."""
        raise NotImplementedError

    def begin(self) -> None:
        """Called before the first part."""

    async def put_part(self, number: int, data: bytearray) -> Any:
        """Send a part, numbered from 1, and return what `complete` needs to know of it."""
        raise NotImplementedError

    def complete(self, parts: list[Any]) -> None:
        raise NotImplementedError

    def discard(self) -> None:
        """Drop the parts, if the upload has begun."""

    def __init__(self, client: Client, path: str, expected: Info | None) -> None:
        self.expected = expected  # what `put_whole` and `complete` may replace; None for anything
        self.fs, self.path, self._client = client.fs, path, client
        self._part_size = PART_BYTES
        self._most_in_flight = max(1, thread_count(DISTANT) // 2)  # each holds a part
        self._partial = bytearray()
        self._parts = 0
        self._rewinds = False
        self._header_size = 0
        self._held: list[bytearray] = []  # the first parts, while the header may be written again
        self._in_flight: deque[tuple[int, Future[Any]]] = deque()
        self._sent: dict[int, Any] = {}

    def reserve(self, size: int) -> None:
        self._part_size = max(PART_BYTES, -(-size // MOST_PARTS))

    def can_rewind(self) -> bool:
        self._rewinds = True
        return True

    def write(self, position: int, chunks: Sequence[Chunk]) -> None:
        if not position and self._header_size:
            header = b"".join(chunks)  # type: ignore[arg-type]
            for part in [*self._held, self._partial]:
                size = min(len(part), len(header))
                part[:size], header = header[:size], header[size:]
            return
        self._header_size = self._header_size or sum(map(len, chunks))
        for chunk in chunks:
            data = memoryview(chunk)  # type: ignore[arg-type]
            while data:
                if len(self._partial) == self._part_size:
                    self._end_part()
                room = self._part_size - len(self._partial)
                self._partial += data[:room]
                data = data[room:]

    def _end_part(self) -> None:
        if not self._parts:
            self.begin()
        holds = self._rewinds and self._parts * self._part_size < self._header_size
        part, self._partial, self._parts = self._partial, bytearray(), self._parts + 1
        if holds:
            self._held.append(part)
        else:
            self.send(self._parts, part)

    def send(self, number: int, part: bytearray) -> None:
        self.start(number, lambda: self.put_part(number, part))

    def start(self, number: int, request: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        self._await(self._most_in_flight - 1)
        self._in_flight.append((number, asyncio.run_coroutine_threadsafe(request(), self.fs.loop)))

    def landed(self) -> list[Any]:
        self._await(0)
        return [self._sent[number] for number in sorted(self._sent)]

    def _await(self, most: int) -> None:
        while len(self._in_flight) > most:
            number, future = self._in_flight[0]
            self._sent[number] = future.result()
            self._in_flight.popleft()

    def _finish(self) -> None:
        if not self._parts:
            self._if_unchanged(lambda: self.put_whole(bytes(self._partial)))
            return
        self._end_part()
        for number, part in enumerate(self._held, 1):
            self.send(number, part)
        parts = self.landed()
        self._if_unchanged(lambda: self.complete(parts))

    def _if_unchanged(self, publish: Callable[[], None]) -> None:
        try:
            publish()
        except Exception as error:
            status = 412 if isinstance(error, FileExistsError) else status_of(error)  # from gcsfs
            if self.expected is None or status not in (400, 404, 409, 412, 501):
                raise
            now = ABSENT
            with suppress(FileNotFoundError):
                now = self._client.info(self.path, again=True)
            if now[:2] != self.expected[:2]:
                raise overtaken(printable(self.path)) from None
            self.expected = None  # stores that only imitate S3 may refuse any condition
            publish()

    @contextmanager
    def running(self) -> Iterator[Sink]:
        """The file appears if the block passes, and otherwise nothing is left."""
        with self.cleaning_up():
            yield self
            self._finish()

    @contextmanager
    def cleaning_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(Exception):
                # A part that lands afterwards would be kept, and billed.
                wait([future for _, future in self._in_flight])
                self.discard()
            raise
        finally:
            self._client.forget(self.path)
