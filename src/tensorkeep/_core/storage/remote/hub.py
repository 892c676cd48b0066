"""The Hugging Face Hub, which limits look-ups, and where every change is a commit."""

from __future__ import annotations

import errno
import os
import re
import urllib.request
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

import fsspec
import huggingface_hub as hub
from huggingface_hub.file_download import repo_folder_name

from ...concurrency import ProcessLock
from ...header.dtypes import Array
from .client import Info, ObjectStore, described, place
from .failures import retrying
from .http import Session, check_range
from .ranged import Answer, Link, Reader, Transport, has_range

_settings = vars(hub.utils._http)
_httpx = _settings.get("httpx2") or _settings["httpx"]  # in its releases 2 and 1
# The file system asks the Hub how to split a path, which it cannot do offline.
_PATH = re.compile(
    r"(?:(dataset|space)s/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/\w+|[^/]+))?/?(.*)", re.DOTALL
)


class _OwnSession(Transport):
    """huggingface_hub's httpx client. Its own retries would sleep through Ctrl-C."""

    dropped = (_httpx.TransportError,)

    def request(self, method: str, link: Link, headers: dict[str, str], out: Array) -> Answer:
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = hub.get_session().get(
            link.url, headers=headers, timeout=timeout, follow_redirects=False
        )
        wanted = has_range(response.status_code, headers)
        size = place(response.content[: out.size], out) if wanted else 0
        return Answer(response.status_code, response.headers, size)


def _transport() -> Transport:
    """aiohttp, which takes a fraction of the time, unless the way to the Hub is a special one."""
    has_proxy = {"http", "https", "all"} & urllib.request.getproxies().keys()
    if has_proxy or _settings["_GLOBAL_CLIENT_FACTORY"] is not _settings["default_client_factory"]:
        return _OwnSession()
    trust = _httpx.create_ssl_context()
    return Session(fsspec.filesystem("http", ssl=trust, encoded=True, skip_instance_cache=True))


def _link(fs: Any, lock: ProcessLock, file: tuple[str, ...]) -> Link:
    with lock():
        return Link(fs.url(file[0]), fs._api._build_hf_headers())


def _in_cache(path: str) -> tuple[str, str, str]:
    """The repository's folder in huggingface_hub's cache, the revision, and the path within it."""
    found = _PATH.fullmatch(path)
    kind, name, revision, inner = found.groups() if found else (None, path, None, "")
    folder = repo_folder_name(repo_id=name, repo_type=kind or "model")
    return os.path.join(hub.constants.HF_HUB_CACHE, folder), unquote(revision or "main"), inner


def _offline(path: str) -> str:
    """The cached file or folder. One that was never asked for may exist, so it is not missing."""
    folder, revision, inner = _in_cache(path)
    if os.path.isfile(ref := os.path.join(folder, "refs", revision)):
        with open(ref, encoding="utf-8") as file:
            revision = file.read().strip()
    if os.path.exists(found := os.path.join(folder, "snapshots", revision, inner)):
        return found
    if os.path.isfile(os.path.join(folder, ".no_exist", revision, inner)):
        raise FileNotFoundError(path)
    raise PermissionError(
        errno.EACCES, "HF_HUB_OFFLINE is set, and huggingface_hub's cache does not have this"
    )


class Hub(ObjectStore):
    has_bucket = True

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._lock = ProcessLock()
        self._reader = Reader(_transport(), partial(_link, fs, self._lock))
        # One listing describes all of a checkpoint's files, as of one commit.
        self._listings: dict[str, dict[str, Mapping[str, Any]]] = {}

    def _listing(self, folder: str, again: bool) -> dict[str, Mapping[str, Any]]:
        with self._lock():
            if again or folder not in self._listings:
                found = retrying(lambda: self.fs.ls(folder, detail=True, refresh=True))
                self._listings[folder] = {info["name"].rpartition("/")[2]: info for info in found}
            return self._listings[folder]

    def info(self, path: str, again: bool) -> Info:
        if hub.constants.HF_HUB_OFFLINE:
            local = os.path.realpath(_offline(path))
            return Info(None if os.path.isdir(local) else os.path.getsize(local), {"file": local})
        try:
            resolved = retrying(lambda: self.fs.resolve_path(path))
        except _httpx.TransportError as error:  # a cached copy may be an old version
            raise ConnectionError(
                f"{error}. To use huggingface_hub's cache unchecked, set HF_HUB_OFFLINE=1"
            ) from None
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
        if hub.constants.HF_HUB_OFFLINE:
            return os.listdir(_offline(path))
        return list(self._listing(path.rstrip("/"), again=True))

    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        if "copy" not in kept:
            kept["copy"] = _cached_copy(path, info)
        if kept["copy"]:
            with open(kept["copy"], "rb") as file:
                file.seek(offset)
                return file.readinto(out.data), True
        answer = self._reader.get(key := (path, *info.version.values()), offset, out)
        check_range(answer, path, info, offset)
        tag = (answer.tag or answer.headers.get("ETag", "")).removeprefix("W/").strip('"')
        if not (is_sure := tag in info.version.values()):
            self._reader.forget(key)  # it may lead to another version for good
        return answer.size, is_sure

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


def _cached_copy(path: str, info: Info) -> str | None:
    """The cache names each file by the hash of its content."""
    digest = info.version.get("lfs") or info.version.get("blob_id", "")
    blob = os.path.join(_in_cache(path)[0], "blobs", digest)
    is_whole = digest.isalnum() and os.path.isfile(blob) and os.path.getsize(blob) == info.size
    return blob if is_whole else info.version.get("file")
