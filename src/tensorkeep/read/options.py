"""What the caller asked of a reader."""

from __future__ import annotations

from typing import Any, NamedTuple


class Options(NamedTuple):
    mode: str = "view"
    format: str | None = None
    root: tuple[Any, ...] = ()
    strict: bool = True
    verify: bool = False
