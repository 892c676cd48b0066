"""S3, by s3fs's client, which does not retry the reading of a body."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
from s3fs.core import S3_RETRYABLE_ERRORS

from ...header.dtypes import Array
from ..sinks import Sink
from .client import ABSENT, HEAD_BYTES, ChangedError, Info, ObjectStore, described
from .failures import awaited, retrying, retrying_on_the_loop, status_of
from .http import DROPPED, drain
from .uploads import MOST_PARTS, Upload

T = TypeVar("T")

_COPY_BYTES = 128 << 20  # for each request


def _version(fields: Mapping[str, Any]) -> dict[str, str]:
    """The tag alone would not do: an index may be replaced by one with the same bytes."""
    tag, time, number = map(fields.get, ("ETag", "LastModified", "VersionId"))
    found = {"tag": tag and tag.strip('"'), "time": time and int(time.timestamp())}
    found["id"] = None if number == "null" else number
    return {key: str(value) for key, value in found.items() if value}


class S3(ObjectStore):
    def patiently(self, request: Callable[[], T]) -> T:
        """Since 1.44, botocore gives up on a 500 or a 503 within a quarter of a second.

        Its retries also come from one small quota, which parallel requests use up at once.
        """
        return retrying(request)

    def described(self, info: Mapping[str, Any]) -> Info:
        return described(info)._replace(version=_version(info))

    def info(self, path: str, again: bool) -> Info:
        bucket, key, _ = self.fs.split_path(path)
        try:
            info = self._with_head(path) if key and not again else None
            return info or super().info(path, again)
        except PermissionError:
            # Credentials for `run/*` may not ask for the object `run`. And S3 says 403 for an
            # absent object, unless they may list the whole bucket.
            with suppress(PermissionError):
                if self._first_key(bucket, f"{key.rstrip('/')}/"):
                    return Info(None, {})
                if self._first_key(bucket, key) != key:
                    raise FileNotFoundError(path) from None
            raise

    def _first_key(self, bucket: str, prefix: str) -> str | None:
        ask = partial(self.fs._call_s3, "list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
        found = self.patiently(lambda: awaited(self.fs.loop, ask()))
        self.has_bucket = True
        return next((row["Key"] for row in found.get("Contents", ())), None)

    def _with_head(self, path: str) -> Info | None:
        """By one request, unless the path is empty or a folder."""
        head = np.empty(HEAD_BYTES, np.uint8)
        try:
            size, fields = self._get(path, 0, head)
        except OSError as error:
            if status_of(error) in (404, 416):
                return None
            raise
        self.has_bucket = True
        total = fields.get("ContentRange", "").rpartition("/")[2] or fields["ContentLength"]
        return Info(int(total), _version(fields), head[:size].tobytes()) if size else None

    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        size, fields = self._get(path, offset, out)
        tags = _version(fields).get("tag"), info.version.get("tag")
        if all(tags) and tags[0] != tags[1]:
            raise ChangedError
        return size, all(tags)

    def _get(self, path: str, offset: int, out: Array) -> tuple[int, dict[str, Any]]:
        bucket, key, version = self.fs.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={offset}-{offset + out.size - 1}"}
        request |= {"VersionId": version} if version else {}

        async def fetch() -> tuple[int, dict[str, Any]]:
            response = await self.fs._call_s3("get_object", **request)
            try:
                if not response.get("ContentRange", "bytes 0-").startswith(f"bytes {offset}-"):
                    raise OSError("The server answered with another range than was asked for")
                return await drain(response["Body"], out), response
            finally:
                response["Body"].close()

        return retrying(lambda: awaited(self.fs.loop, fetch()), (*DROPPED, *S3_RETRYABLE_ERRORS))

    def writing(self, path: str, expected: Info | None) -> AbstractContextManager[Sink]:
        return _Upload(self, path, expected).running()

    def copy(self, path: str, to: str) -> None:
        """s3fs's own leaves the parts of a copy that fails, and those are billed."""
        _Upload(self, to, None).copy(path, self.info(path, again=True).size or 0)


class _Upload(Upload):
    def __init__(self, client: S3, path: str, expected: Info | None) -> None:
        super().__init__(client, path, expected)
        bucket, key, _ = self.fs.split_path(path)
        self._object = {"Bucket": bucket, "Key": key}

    def _call(self, method: str, **fields: Any) -> Any:
        return self._client.patiently(partial(self.fs.call_s3, method, **fields, **self._object))

    def _condition(self) -> dict[str, str]:
        if self.expected == ABSENT:
            return {"IfNoneMatch": "*"}
        tag = self.expected and self.expected.version.get("tag")
        return {"IfMatch": f'"{tag}"'} if tag else {}

    def put_whole(self, data: bytes) -> None:
        self._call("put_object", Body=data, **self._condition())

    def begin(self) -> None:
        self._object["UploadId"] = self._call("create_multipart_upload")["UploadId"]

    async def put_part(self, number: int, data: bytearray) -> dict[str, Any]:
        answer = await retrying_on_the_loop(
            partial(self.fs._call_s3, "upload_part", PartNumber=number, Body=data, **self._object)
        )
        return _part(number, answer)

    def complete(self, parts: list[Any]) -> None:
        self._call(
            "complete_multipart_upload", MultipartUpload={"Parts": parts}, **self._condition()
        )

    def discard(self) -> None:
        if "UploadId" in self._object:
            self._call("abort_multipart_upload")

    def copy(self, path: str, size: int) -> None:
        source = dict(zip(("Bucket", "Key"), self.fs.split_path(path)[:2], strict=True))
        step = max(_COPY_BYTES, -(-size // MOST_PARTS))

        async def copy_part(number: int) -> dict[str, Any]:
            where = f"bytes={(number - 1) * step}-{min(size, number * step) - 1}"
            fields = {"PartNumber": number, "CopySource": source, "CopySourceRange": where}
            answer = await retrying_on_the_loop(
                partial(self.fs._call_s3, "upload_part_copy", **fields, **self._object)
            )
            return _part(number, answer["CopyPartResult"])

        with self.cleaning_up():
            if size <= step:
                self._call("copy_object", CopySource=source)
                return
            self.begin()
            for number in range(1, -(-size // step) + 1):
                self.start(number, partial(copy_part, number))
            self.complete(self.landed())


def _part(number: int, answer: Mapping[str, Any]) -> dict[str, Any]:
    fields = [field for field in ("ETag", "ChecksumSHA256") if field in answer]
    return {"PartNumber": number, **{field: answer[field] for field in fields}}
