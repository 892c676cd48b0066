"""Turns a caller's path or URL into a `Location`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from ..messages import quoted
from .local import LocalPath
from .location import Location


def locate(
    path: str | os.PathLike[Any] | Location, storage_options: Mapping[str, Any] | None = None
) -> Location:
    """fsspec is imported only for a URL."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        if isinstance(path, Location):
            return path
        raise TypeError(f"The first argument is a path or a URL, not a {type(path).__name__}.")
    text = path if type(path) is str else os.fsdecode(path)
    if "://" not in text or not re.match(r"[A-Za-z][\w+.-]+(://|::)", text):
        return LocalPath(_in_home(text) if text.startswith("~") else text)
    from .remote import locate_url

    return locate_url(text, dict(storage_options or {}))


def _in_home(path: str) -> str:
    expanded = os.path.expanduser(path)
    if expanded != path and os.path.lexists(path):
        raise ValueError(
            f"{quoted(path)} may mean {quoted(expanded)}, or what has that name in the working "
            f"folder. Write the first in full, or the second as {quoted('./' + path)}."
        )
    return expanded


def resolved(location: Location) -> str:
    """One text for all spellings of a place: a local path without its links, or else the label."""
    is_local = isinstance(location, LocalPath)
    return (os.path.realpath(location.path) if is_local else location.label).rstrip("/")
