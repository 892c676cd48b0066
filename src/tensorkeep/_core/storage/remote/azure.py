"""Azure Blob Storage, on adlfs."""

from __future__ import annotations

import asyncio
import errno
import uuid
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from azure.core import MatchConditions
from fsspec.asyn import sync

from ...header.dtypes import Array
from ..sinks import Sink
from .client import ABSENT, ChangedError, Info, ObjectStore, described, place
from .failures import awaited
from .uploads import Upload

_FILE = {"is_directory": "false"}  # as adlfs marks its own
_POLL_SECONDS = 0.2


def _blob(fs: Any, path: str) -> Any:
    container, name, _ = fs.split_path(path)
    return fs.service_client.get_blob_client(container, name)


class Azure(ObjectStore):
    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        """As adlfs does it, but with the answer's own tag."""

        async def fetch() -> tuple[int, bool]:
            options = {"version_id": self.fs.split_path(path)[2], **self.fs._timeout_kwargs}
            stream = await _blob(self.fs, path).download_blob(offset, out.size, **options)
            if stream.properties.etag.strip('"') != info.version.get("tag"):
                raise ChangedError
            done = 0
            async for chunk in stream.chunks():  # `readall` would copy them twice more
                done += place(chunk, out[done:])
            return done, True

        return awaited(self.fs.loop, fetch())

    def described(self, info: Mapping[str, Any]) -> Info:
        tag = info.get("etag")
        return described(info)._replace(version={"tag": tag.strip('"')} if tag else {})

    def copy(self, path: str, to: str) -> None:
        """The copy goes on in the background, and fails if its source is deleted meanwhile."""

        async def outcome() -> Any:
            blob = _blob(self.fs, to)
            while (copy := (await blob.get_blob_properties()).copy).status == "pending":
                await asyncio.sleep(_POLL_SECONDS)
            return copy

        self.fs.cp_file(path, to)
        copy = sync(self.fs.loop, outcome)
        if copy.status not in ("success", None):
            raise OSError(
                errno.EIO, f"The store's copy has {copy.status}: {copy.status_description}"
            )

    def writing(self, path: str, expected: Info | None) -> AbstractContextManager[Sink]:
        return _Upload(self, path, expected).running()


class _Upload(Upload):
    """Azure has no call that discards blocks. It drops them after a week."""

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"metadata": _FILE}
        if self.expected == ABSENT:
            options["match_condition"] = MatchConditions.IfMissing
        elif self.expected and (tag := self.expected.version.get("tag")):
            options |= {"etag": f'"{tag}"', "match_condition": MatchConditions.IfNotModified}
        return options

    def put_whole(self, data: bytes) -> None:
        blob = _blob(self.fs, self.path)
        sync(self.fs.loop, blob.upload_blob, data, overwrite=True, **self._options())

    async def put_part(self, number: int, data: bytearray) -> str:
        name = uuid.uuid4().hex  # a blob's blocks need names of one length, and adlfs has this one
        await _blob(self.fs, self.path).stage_block(name, memoryview(data), len(data))
        return name

    def complete(self, parts: list[Any]) -> None:
        sync(self.fs.loop, _blob(self.fs, self.path).commit_block_list, parts, **self._options())
