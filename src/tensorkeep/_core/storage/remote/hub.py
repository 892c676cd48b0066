"""The Hugging Face Hub, which limits look-ups, and where every change is a commit."""

from __future__ import annotations

import inspect
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import huggingface_hub as hub
from huggingface_hub.utils import get_session, hf_raise_for_status, http_backoff

from ...concurrency import ProcessLock
from ...header.dtypes import Array
from . import ranged
from .client import Info, described, place
from .direct import Direct, knows
from .ranged import Answer, Link, Reader, Transport, has_range


class _Session(Transport):
    """huggingface_hub's own client, which is requests or httpx, and has its own retries."""

    def request(self, method: str, url: str, headers: dict[str, str], out: Array) -> Answer:
        is_httpx = "follow_redirects" in inspect.signature(get_session().request).parameters
        options: Any = {"follow_redirects" if is_httpx else "allow_redirects": False}
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = http_backoff("GET", url, headers=headers, timeout=timeout, **options)
        if response.status_code >= 400 and "X-Error-Code" in response.headers:
            hf_raise_for_status(response)  # which explains a gated model
        wanted = has_range(response.status_code, headers)
        size = place(response.content[: out.size], out) if wanted else 0
        return Answer(response.status_code, response.headers, size)


class Hub(Direct):
    has_bucket = True

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._client_reader = self.reader_on(_Session())
        self._lock = ProcessLock()
        # One listing describes all of a checkpoint's files, as of one commit.
        self._listings: dict[str, dict[str, Mapping[str, Any]]] = {}

    def _listing(self, folder: str, again: bool) -> dict[str, Mapping[str, Any]]:
        with self._lock():
            if again or folder not in self._listings:
                found = self.fs.ls(folder, detail=True, refresh=True)
                self._listings[folder] = {info["name"].rpartition("/")[2]: info for info in found}
            return self._listings[folder]

    def info(self, path: str, again: bool) -> Info:
        resolved = self.fs.resolve_path(path)
        if not getattr(resolved, "path_in_repo", None) and not getattr(resolved, "path", None):
            return Info(None, {})
        folder, _, name = path.rstrip("/").rpartition("/")
        found = self._listing(folder, again).get(name)
        if found is None:
            raise FileNotFoundError(path)
        info = described(found)
        for field, value in (
            ("lfs", (found.get("lfs") or {}).get("sha256")),
            ("xet", found.get("xet_hash")),
        ):
            info.version.update({field: value} if value else {})
        return info

    def names(self, path: str) -> list[str]:
        return list(self._listing(path.rstrip("/"), again=True))

    def is_understood(self) -> bool:
        """A program may have given huggingface_hub a client of its own, or taken it offline."""
        http = vars(hub.utils._http)
        factories = [
            (http.get("_GLOBAL_CLIENT_FACTORY"), http.get("default_client_factory")),
            (http.get("_GLOBAL_BACKEND_FACTORY"), http.get("_default_backend_factory")),
        ]
        return (
            any(used is default is not None for used, default in factories)
            and knows(self.fs.storage_options, "endpoint", "token", "expand_info")
            and not hub.constants.HF_HUB_OFFLINE
        )

    def authorities(self) -> str | None:
        is_requests = hasattr(hub.utils._http, "_GLOBAL_BACKEND_FACTORY")  # and not httpx
        return os.environ.get("REQUESTS_CA_BUNDLE" if is_requests else "SSL_CERT_FILE") or None

    def link(self, file: tuple[str, ...]) -> Link:
        with self._lock():
            return Link(self.fs.url(file[0]), self.fs._api._build_hf_headers())

    def key(self, path: str, info: Info) -> Hashable:
        return path, *info.version.values()

    def read_by(
        self, reader: Reader, path: str, info: Info, offset: int, out: Array
    ) -> tuple[int, bool]:
        answer = reader.get(self.key(path, info), offset, out)
        ranged.check(answer, path, info, offset, info.version)
        # The Hub's own answer, before it redirects to its storage, names the content by its hash.
        headers = answer.first or answer.headers
        tag = (
            (headers.get("X-Linked-ETag") or headers.get("ETag", "")).removeprefix("W/").strip('"')
        )
        if not (is_sure := tag in info.version.values()):
            reader.forget(self.key(path, info))  # it may lead to another version for good
        return answer.size, is_sure

    def own_read(self, path: str, info: Info, offset: int, out: Array) -> tuple[int, bool]:
        return self.read_by(self._client_reader, path, info, offset, out)

    def commits_at_once(self, folder: str) -> bool:
        return hasattr(self.fs.resolve_path(folder), "repo_id")  # and not a bucket

    def commit(self, folder: str, added: Mapping[str, str], removed: Sequence[str]) -> None:
        place = self.fs.resolve_path(folder)
        inside = place.path_in_repo.rstrip("/")
        operations = [
            *[
                hub.CommitOperationAdd(self.join(inside, name), file)
                for name, file in added.items()
            ],
            *[hub.CommitOperationDelete(self.join(inside, name)) for name in removed],
        ]
        try:
            self.fs._api.create_commit(
                place.repo_id,
                operations,
                commit_message=f"Save {list(added)[-1]}",
                repo_type=place.repo_type,
                revision=place.revision,
            )
        finally:
            self.forget(folder)

    def forget(self, path: str) -> None:
        self._listings.clear()
        self.fs.invalidate_cache(path)
