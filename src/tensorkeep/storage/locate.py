"""From a caller's path or URL to a `Location`."""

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
    text = os.fsdecode(path)
    if "://" not in text or not re.match(r"[A-Za-z][\w+.-]+(://|::)", text):
        return LocalPath(text)
    from tensorkeep.storage.remote import locate_url

    return locate_url(text, dict(storage_options or {}))
