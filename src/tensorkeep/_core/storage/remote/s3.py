"""S3: read by presigned URLs, or by s3fs's client, which does not retry the reading of a body."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar

from s3fs.core import S3_RETRYABLE_ERRORS

from ...header.dtypes import Array
from ..sinks import Sink
from .client import ABSENT, ChangedError, Info, described
from .direct import Direct, knows
from .failures import (
    StatusError,
    awaited,
    retrying,
    retrying_on_the_loop,
)
from .http import DROPPED, drain
from .ranged import Link
from .uploads import Upload

T = TypeVar("T")

_LOGIN = ("anon", "key", "secret", "token", "username", "password", "profile")
_PLACE = ("endpoint_url", "region_name", "use_ssl", "cache_regions")
_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_CONFIG = ("max_pool_connections", "signature_version", "region_name", "s3")


def _version(tag: str | None, time: Any, number: str | None) -> dict[str, str]:
    """The tag alone would not do: an index may be replaced by one with the same bytes."""
    fields = {"tag": tag and tag.strip('"'), "time": time and int(time.timestamp())}
    fields["id"] = None if number == "null" else number
    return {key: str(value) for key, value in fields.items() if value}


def _keep_version_4(signature_version: Any, **_: Any) -> str | None:
    """botocore presigns with version 2 in old regions, which their new buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None


class S3(Direct):
    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        # Older releases of s3fs send requester_pays with only some of their requests.
        fs.s3_additional_kwargs = {**fs.req_kw, **fs.s3_additional_kwargs}

    def patiently(self, request: Callable[[], T]) -> T:
        """Since 1.44, botocore gives up on a 500 or a 503 within a quarter of a second.

        Its retries also come from one small quota, which parallel requests use up at once.
        """
        return retrying(request)

    def is_understood(self) -> bool:
        fs = self.fs
        return (
            knows(fs.storage_options, *_LOGIN, *_PLACE, "client_kwargs", "config_kwargs")
            and knows(fs.client_kwargs, *_PLACE, *_KEYS)
            and knows(fs.config_kwargs, *_CONFIG)
        )

    def authorities(self) -> str | None:
        setting = self.fs.session.get_config_variable("ca_bundle")
        return setting or os.environ.get("REQUESTS_CA_BUNDLE") or None

    def link(self, file: str) -> Link:
        bucket, key, _ = self.fs.split_path(file)

        async def sign() -> str:
            await self.fs.set_session()
            events = (await self.fs.get_s3(bucket)).meta.events
            events.register_first("choose-signer.s3", _keep_version_4, "tensorkeep")
            return str(await self.fs._url(file))

        if not key:
            raise StatusError(404)  # as for any other folder
        return Link(awaited(self.fs.loop, sign()))

    def version_of(self, headers: Any) -> dict[str, str]:
        time = headers.get("Last-Modified")
        time = time and parsedate_to_datetime(time)
        return _version(headers.get("ETag"), time, headers.get("x-amz-version-id"))

    def described(self, info: Mapping[str, Any]) -> Info:
        version = _version(info.get("ETag"), info.get("LastModified"), info.get("VersionId"))
        return described(info)._replace(version=version)

    def own_read(self, path: str, info: Info, offset: int, out: Array) -> tuple[int, bool]:
        bucket, key, version = self.fs.split_path(path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={offset}-{offset + out.size - 1}"}
        request |= {"VersionId": version} if version else {}

        async def fetch() -> tuple[int, bool]:
            response = await self.fs._call_s3("get_object", **request)
            try:
                tags = response.get("ETag", "").strip('"'), info.version.get("tag")
                if all(tags) and tags[0] != tags[1]:
                    raise ChangedError
                if offset and not response.get("ContentRange", "").startswith(f"bytes {offset}-"):
                    raise OSError("The server answered with another range than was asked for")
                return await drain(response["Body"], out), all(tags)
            finally:
                response["Body"].close()

        return retrying(lambda: awaited(self.fs.loop, fetch()), (*DROPPED, *S3_RETRYABLE_ERRORS))

    def writing(self, path: str, expected: Info | None) -> AbstractContextManager[Sink]:
        return _Upload(self, path, expected).running()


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
        fields = [field for field in ("ETag", "ChecksumSHA256") if field in answer]
        return {"PartNumber": number, **{field: answer[field] for field in fields}}

    def complete(self, parts: list[Any]) -> None:
        self._call(
            "complete_multipart_upload", MultipartUpload={"Parts": parts}, **self._condition()
        )

    def discard(self) -> None:
        self._call("abort_multipart_upload")
