"""The library's exceptions, and the helpers that keep a file's text harmless in a message."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal


class Error(Exception):
    """Base class of the library's exceptions. It is also raised if a file changes while in use."""


class FormatError(Error, ValueError):
    """The bytes are not a valid file, or are past a limit. This is also a `ValueError`."""


class ChecksumError(FormatError):
    """A tensor, a tie or a plain value differs from what was saved. This is a `FormatError`."""


class UnsupportedError(Error):
    """The file is sound, but holds something that this release cannot read."""


class TensorkeepWarning(UserWarning):
    """The class of every warning. Each is about a result that is right, and may surprise."""


class RestoreError(Error):
    """A checkpoint does not fit a template. Its `report` is the `RestoreReport` that says where."""

    def __init__(self, message: str, report: Any) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.report)


Audience = Literal["library", "command line", "drop-in"]
_audience: ContextVar[Audience] = ContextVar("tensorkeep audience", default="library")


class addressing:
    """Within the block, advice is for this audience."""

    def __init__(self, audience: Audience) -> None:
        self._audience = audience

    def __enter__(self) -> None:
        self._token = _audience.set(self._audience)

    def __exit__(self, *exception: object) -> None:
        _audience.reset(self._token)


def advice(library: str, command_line: str, drop_in: str | None = None) -> str:
    """A part of a message, in the terms of whoever is to act on it."""
    forms = {"command line": command_line, "drop-in": library if drop_in is None else drop_in}
    return forms.get(_audience.get(), library)


def not_strict(then: str) -> str:
    return (
        advice("Pass repair=True", "Pass --repair", "Use tensorkeep.load(path, repair=True)")
        + f" {then}."
    )


@contextmanager
def redirecting(options: str, way_out: str) -> Iterator[None]:
    """If an error says to pass an option that matches, which the caller cannot, add `way_out`."""
    try:
        yield
    except FormatError as error:
        if re.search(f"[Pp]ass ({options})", str(error)):
            error.args = (f"{error} {way_out}",)
        raise


def printable(text: str) -> str:
    """Escape what a terminal would act on: control characters, direction overrides, surrogates."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def redacted(text: str) -> str:
    """Hide the logins and query strings of URLs, which hold passwords, signatures and tokens."""
    if "://" not in text:
        return text
    text = re.sub(r"://[^/\s:@]*:[^/\s]*@", "://***@", text)
    # With no password it may be a token, but in other schemes it is a container or a revision.
    text = re.sub(r"((?:http|ftp)s?://)[^/\s]+@", r"\1***@", text)
    return re.sub(r"(://[^?\n]*)\?\S+?(?=['\")\],.:]*(\s|$))", r"\1?***", text)


def quoted(value: object, limit: int = 200) -> str:
    """A repr that is short, however long a name or a JSON value the file holds."""
    text = repr(value[:limit] if isinstance(value, (str, list)) else value)
    return text if len(text) <= limit else text[:limit] + "..."


def listed(values: Iterable[object], limit: int | None = None) -> str:
    """Up to `limit` of the values, for a message. By default, only as many as fill a few lines."""
    items = list(values)
    texts = list(map(quoted, items[: limit or 20]))
    while limit is None and len(texts) > 1 and sum(map(len, texts)) > 300:
        texts.pop()
    text = ", ".join(texts) or "none"
    return text if len(items) == len(texts) else f"{text} and {len(items) - len(texts):,} more"


def suggestion(name: str, candidates: Iterable[str]) -> str:
    """' Did you mean ...?' for the candidate nearest to `name`, or nothing."""
    from difflib import get_close_matches
    from itertools import islice

    # difflib is quadratic in the length of a name, and a file may hold a million of them.
    short = [other for other in islice(candidates, 2000) if len(other) < 200]
    near = get_close_matches(name[:200], short, n=1)
    return f" Did you mean {quoted(near[0])}?" if near else ""


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, which needs Python 3.11."""
    error.__notes__ = [*getattr(error, "__notes__", []), note]


def warn(message: str) -> None:
    """Warn, from the first line outside this package."""
    frame: Any = sys._getframe(1)
    level = 2
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tensorkeep."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TensorkeepWarning, stacklevel=level)
