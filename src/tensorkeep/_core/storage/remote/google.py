"""Google Cloud Storage, on gcsfs."""

from __future__ import annotations

import base64
import hashlib
import inspect
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from ...header.dtypes import Array
from ..sinks import Sink
from . import ranged
from .client import Info, place
from .direct import Direct, knows
from .failures import awaited
from .ranged import Link, Reader
from .uploads import Upload

_OPTIONS = ("token", "project", "access", "endpoint_url", "default_location", "cache_timeout")


class Google(Direct):
    """Each read names a generation, so it cannot come from another."""

    uses_proxies = False

    def _pins(self) -> bool:
        # Older releases of gcsfs would take the argument and ignore it.
        return "generation" in inspect.signature(self.fs.url).parameters

    def is_understood(self) -> bool:
        return knows(self.fs.storage_options, *_OPTIONS) and self._pins()

    def key(self, path: str, info: Info) -> Hashable:
        return path, info.version.get("generation")

    def link(self, file: tuple[str, str | None]) -> Link:
        # A token works with every kind of login, and a signature only with a service account.
        self.fs.credentials.apply(headers := dict[str, str]())
        return Link(self.fs.url(*file), headers)

    def info(self, path: str, again: bool) -> Info:
        return self.own_info(path, again)

    def read_by(
        self, reader: Reader, path: str, info: Info, offset: int, out: Array
    ) -> tuple[int, bool]:
        answer = reader.get(self.key(path, info), offset, out)
        ranged.check(answer, path, info, offset, info.version)
        return answer.size, "generation" in info.version

    def own_read(self, path: str, info: Info, offset: int, out: Array) -> tuple[int, bool]:
        generation = info.version.get("generation")
        if not generation or not self._pins():
            return super().own_read(path, info, offset, out)
        work = self.fs._cat_file(path, start=offset, end=offset + out.size, generation=generation)
        return place(awaited(self.fs.loop, work), out), True

    @contextmanager
    def writing(self, path: str, expected: Info | None) -> Iterator[Sink]:
        with ExitStack() as stack, _Upload(self, path, expected, stack).running() as sink:
            yield sink


class _Upload(Upload):
    """The XML API's multipart upload. Where that is refused, gcsfs sends one part at a time."""

    def __init__(self, client: Google, path: str, expected: Info | None, stack: ExitStack) -> None:
        super().__init__(client, path, expected)
        bucket, key, _ = self.fs.split_path(path)
        self._url = f"{self.fs._location}/{bucket}/{quote(key)}"
        self._stack = stack
        self._in_turn: Sink | None = None
        self._position = 0

    def can_rewind(self) -> bool:
        return False

    def put_whole(self, data: bytes) -> None:
        """Only this takes a condition: the multipart upload has none."""
        generation = self.expected and self.expected.version.get("generation", "0")
        self.fs.pipe_file(
            self.path,
            data,
            chunksize=len(data) + 1,
            if_generation_match=generation and int(generation),
        )

    def begin(self) -> None:
        kind = {"Content-Type": "application/octet-stream"}
        try:
            if not knows(self.fs.storage_options, *_OPTIONS, "session_kwargs", "requests_timeout"):
                raise ValueError("Such options are for gcsfs")
            _, answer = self.fs.call("POST", f"{self._url}?uploads", headers=kind)
            self._id = ElementTree.fromstring(answer).findall("{*}UploadId")[0].text
        except Exception:
            self._in_turn = self._stack.enter_context(self._client.writing_in_turn(self.path))

    def send(self, number: int, part: bytearray) -> None:
        if self._in_turn is None:
            super().send(number, part)
        else:
            self._in_turn.write(self._position, [bytes(part)])
            self._position += len(part)

    async def put_part(self, number: int, data: bytearray) -> str:
        digest = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        where = {"partNumber": number, "uploadId": self._id}
        headers, _ = await self.fs._call(
            "PUT", self._url, data=data, headers={"Content-MD5": digest}, **where
        )
        return str(headers["ETag"])

    def complete(self, parts: list[Any]) -> None:
        if self._in_turn is None:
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
        if self._in_turn is None:
            self.fs.call("DELETE", self._url, uploadId=self._id)
