"""S3, on s3fs's client, which retries a request but not the reading of its body."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any

from fsspec.asyn import sync
from s3fs.core import S3_RETRYABLE_ERRORS

from tensorkeep import threads
from tensorkeep.format.dtypes import Array
from tensorkeep.storage.remote.client import ChangedError, Info, ObjectStore, place
from tensorkeep.storage.remote.failures import retrying
from tensorkeep.storage.remote.http import DROPPED
from tensorkeep.storage.sinks import Chunk, Sink

PART_BYTES = 5 << 20  # the least that S3 takes
_MOST_PARTS = 9000  # of the 10,000 that it allows


class S3(ObjectStore):
    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        bucket, key, version = self.fs.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={offset}-{offset + out.size - 1}"}
        request |= {"VersionId": version} if version else {}

        async def fetch() -> tuple[int, bool]:
            response = await self.fs._call_s3("get_object", **request)
            try:
                tags = response.get("ETag"), info.version.get("ETag")
                if all(tags) and tags[0] != tags[1]:
                    raise ChangedError
                return place(await response["Body"].read(), out), all(tags)
            finally:
                response["Body"].close()

        answer: tuple[int, bool]
        answer = retrying(lambda: sync(self.fs.loop, fetch), (*DROPPED, *S3_RETRYABLE_ERRORS))
        return answer

    @contextmanager
    def writing(self, path: str) -> Iterator[Sink]:
        upload = _Upload(self.fs, path)
        try:
            yield upload
            upload.finish()
        except BaseException:
            with suppress(Exception):
                upload.abort()
            raise
        finally:
            self.forget(path)


class _Upload(Sink):
    """Sends parts side by side, on fsspec's own loop. s3fs would send one at a time."""

    def __init__(self, fs: Any, path: str) -> None:
        self._fs = fs
        bucket, key, _ = fs.split_path(path)
        self._object = {"Bucket": bucket, "Key": key}
        self._part_size = PART_BYTES
        self._most_in_flight = threads.count(threads.DISTANT)
        self._partial = bytearray()
        self._parts = 0
        self._rewinds = False
        self._header_size = 0
        self._held: list[bytearray] = []  # the first parts, while the header may be written again
        self._in_flight: deque[Future[dict[str, Any]]] = deque()
        self._sent: list[dict[str, Any]] = []

    def reserve(self, size: int) -> None:
        self._part_size = max(PART_BYTES, -(-size // _MOST_PARTS))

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
            started = self._fs.call_s3("create_multipart_upload", **self._object)
            self._object["UploadId"] = started["UploadId"]
        holds = self._rewinds and self._parts * self._part_size < self._header_size
        part, self._partial, self._parts = self._partial, bytearray(), self._parts + 1
        if holds:
            self._held.append(part)
        else:
            self._send(self._parts, part)

    def _send(self, number: int, part: bytearray) -> None:
        async def send() -> dict[str, Any]:
            answer = await self._fs._call_s3(
                "upload_part", PartNumber=number, Body=part, **self._object
            )
            fields = [field for field in ("ETag", "ChecksumSHA256") if field in answer]
            return {"PartNumber": number, **{field: answer[field] for field in fields}}

        self._await(self._most_in_flight - 1)
        self._in_flight.append(asyncio.run_coroutine_threadsafe(send(), self._fs.loop))

    def _await(self, most: int) -> None:
        while len(self._in_flight) > most:
            self._sent.append(self._in_flight[0].result())
            self._in_flight.popleft()

    def finish(self) -> None:
        if not self._parts:
            self._fs.call_s3("put_object", Body=bytes(self._partial), **self._object)
            return
        self._end_part()
        for number, part in enumerate(self._held, 1):
            self._send(number, part)
        self._await(0)
        parts = {"Parts": sorted(self._sent, key=lambda part: part["PartNumber"])}
        self._fs.call_s3("complete_multipart_upload", MultipartUpload=parts, **self._object)

    def abort(self) -> None:
        wait(self._in_flight)  # a part that lands after the abort would be kept, and billed
        if "UploadId" in self._object:
            self._fs.call_s3("abort_multipart_upload", **self._object)
