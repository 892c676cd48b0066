"""The Hugging Face Hub, which limits look-ups, and where every change is a commit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import huggingface_hub as hub
from huggingface_hub.utils import hf_raise_for_status, http_backoff

from tensorkeep.format.dtypes import Array
from tensorkeep.storage.remote.client import Info, ObjectStore, described, place
from tensorkeep.threads import ProcessLock


class Hub(ObjectStore):
    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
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

    def read(
        self, path: str, info: Info, offset: int, out: Array, kept: dict[str, Any]
    ) -> tuple[int, bool]:
        with self._lock():
            if "url" not in kept:
                kept["url"] = self.fs.url(path)
        headers = {
            **self.fs._api._build_hf_headers(),
            "Range": f"bytes={offset}-{offset + out.size - 1}",
            "Accept-Encoding": "identity",
        }
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = http_backoff("GET", kept["url"], headers=headers, timeout=timeout)
        hf_raise_for_status(response)
        # The Hub's own answer, before it redirects to its storage, names the content by its hash.
        own = [*response.history, response][0].headers
        tag = (own.get("X-Linked-ETag") or own.get("ETag", "")).removeprefix("W/").strip('"')
        return place(response.content, out), tag in info.version.values()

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
