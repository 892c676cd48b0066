"""Google Cloud Storage, on gcsfs."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from gcsfs.checkers import get_consistency_checker

from ...header.dtypes import Array
from ..atomic import cannot_overwrite
from ..location import Support
from ..sinks import Sink
from .client import COMPRESSED, Info, ObjectStore, described, place
from .failures import awaited
from .uploads import Upload

_BINARY = {"Content-Type": "application/octet-stream"}
# Those that do not change what an upload must send.
_OPTIONS = {
    *("token", "project", "access", "endpoint_url", "default_location", "cache_timeout"),
    *("session_kwargs", "requests_timeout", "block_size", "version_aware"),
    *("skip_instance_cache", "use_listings_cache", "listings_expiry_time", "max_paths"),
}


class Google(ObjectStore):
    """Each read names a generation, so it cannot come from another."""

    def described(self, info: Mapping[str, Any]) -> Info:
        if info.get("contentEncoding") == "gzip":  # it is unpacked on the way, whatever the range
            return described(info)._replace(size=-1, obstacle=COMPRESSED)
        return described(info)

    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        generation = info.version.get("generation")
        work = self.fs._cat_file(path, start=offset, end=offset + out.size, generation=generation)
        return place(awaited(self.fs.loop, work), out), bool(generation)

    def _is_zonal(self, path: str) -> bool:
        """Such a bucket cannot copy, and its writer replaces an object as soon as it opens."""
        ask = getattr(self.fs, "_is_zonal_bucket", None)  # which gcsfs's plain class lacks
        is_zonal = ask and awaited(self.fs.loop, ask(self.fs.split_path(path)[0]))
        return bool(is_zonal or getattr(self.fs, "rcu_rapid_write", False))

    def support(self, path: str) -> Support:
        return Support(False, False, False) if self._is_zonal(path) else super().support(path)

    @contextmanager
    def writing(self, path: str, expected: Info | None) -> Iterator[Sink]:
        if is_zonal := self._is_zonal(path):
            self.forget(path)
            if self.fs.exists(path):
                raise cannot_overwrite(path)
        upload = _Upload(self, path, expected, stack := ExitStack())
        try:
            with stack, upload.running() as sink:
                yield sink
        except BaseException:
            if is_zonal and upload.in_turn:
                with suppress(Exception):
                    self.remove(path)
            raise


class _Upload(Upload):
    """The XML API's multipart upload. Where that is refused, gcsfs sends one part at a time."""

    def __init__(self, client: Google, path: str, expected: Info | None, stack: ExitStack) -> None:
        super().__init__(client, path, expected)
        self._bucket, self._key, _ = self.fs.split_path(path)
        self._url = f"{self.fs._location}/{self._bucket}/{quote(self._key)}"
        self._stack = stack
        self.in_turn: Sink | None = None
        self._id: str | None = None
        self._position = 0

    def can_rewind(self) -> bool:
        return False

    def put_whole(self, data: bytes) -> None:
        """Only this takes a condition: the multipart upload has none."""
        if not (self.expected and "generation" in self.expected.version):
            mode = "create" if self.expected else "overwrite"
            self.fs.pipe_file(self.path, data, chunksize=len(data) + 1, mode=mode)
            return
        # `pipe_file` takes a generation only in the releases that need Python 3.11.
        stored = self.fs.call(
            "POST",
            f"{self.fs._location}/upload/storage/v1/b/{self._bucket}/o",
            uploadType="media",
            name=self._key,
            ifGenerationMatch=self.expected.version["generation"],
            data=data,
            headers=_BINARY,
            json_out=True,
        )
        checker = get_consistency_checker(self.fs.consistency)
        checker.update(data)
        checker.validate_json_response(stored)

    def begin(self) -> None:
        try:
            if any(value and key not in _OPTIONS for key, value in self.fs.storage_options.items()):
                raise ValueError("Such options are for gcsfs")
            _, answer = self.fs.call("POST", f"{self._url}?uploads", headers=_BINARY)
            self._id = ElementTree.fromstring(answer).findall("{*}UploadId")[0].text
        except Exception:
            self.in_turn = self._stack.enter_context(self._client.writing_in_turn(self.path))

    def send(self, number: int, part: bytearray) -> None:
        if self.in_turn is None:
            super().send(number, part)
        else:
            self.in_turn.write(self._position, [bytes(part)])
            self._position += len(part)

    async def put_part(self, number: int, data: bytearray) -> str:
        digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        where = {"partNumber": number, "uploadId": self._id}
        headers, _ = await self.fs._call(
            "PUT", self._url, data=data, headers={"Content-MD5": digest}, **where
        )
        return str(headers["ETag"])

    def complete(self, parts: list[Any]) -> None:
        if self.in_turn is None:
            root = ElementTree.Element("CompleteMultipartUpload")
            for number, tag in enumerate(parts, 1):
                part = ElementTree.SubElement(root, "Part")
                ElementTree.SubElement(part, "PartNumber").text = str(number)
                ElementTree.SubElement(part, "ETag").text = tag
            body, kind = ElementTree.tostring(root), {"Content-Type": "application/xml"}
            _, answer = self.fs.call("POST", self._url, data=body, headers=kind, uploadId=self._id)
            if b"CompleteMultipartUploadResult" not in answer:
                raise OSError(answer.decode(errors="replace"))

    def discard(self) -> None:
        if self._id:
            self.fs.call("DELETE", self._url, uploadId=self._id)
