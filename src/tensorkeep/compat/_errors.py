"""The reference's exception types."""

from __future__ import annotations

from typing import Any

from .._core.errors import Error


class SafetensorError(Error):
    """A file is not valid, or cannot do what was asked."""


def translated(error: Exception) -> SafetensorError:
    return SafetensorError(str(error))


def require(value: Any, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not a {type(value).__name__}.")
