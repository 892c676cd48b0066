"""Turns a caller's path or URL into a `Location`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from tensorkeep.storage.local import LocalPath
from tensorkeep.storage.location import Location


def locate(
    path: str | os.PathLike[Any], storage_options: Mapping[str, Any] | None = None
) -> Location:
    """fsspec is imported only for a URL."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"The first argument is a path or a URL, not a {type(path).__name__}.")
    text = path if type(path) is str else os.fsdecode(path)
    if "://" not in text or not re.match(r"[A-Za-z][\w+.-]+(://|::)", text):
        return LocalPath(text)
    from tensorkeep.storage.remote import locate_url

    return locate_url(text, dict(storage_options or {}))


def resolved(location: Location) -> str:
    """One text for all spellings of a place: a local path without its links, or else the label."""
    is_local = isinstance(location, LocalPath)
    return (os.path.realpath(location.path) if is_local else location.label).rstrip("/")
