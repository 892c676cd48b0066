"""The parts of a message: a file's text made harmless, and advice that fits the caller."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, Literal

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


def repair_advice(then: str) -> str:
    return (
        advice("Pass repair=True", "Pass --repair", "Use tensorkeep.load(path, repair=True)")
        + f" {then}."
    )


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


def not_a_name(key: Any) -> TypeError:
    return TypeError(f"The key {quoted(key)} is not a string. Use tk.save_tree for other keys.")
