"""The library's exceptions and its one class of warning."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

# "tensorkeep", or a longer name in a copy that another package has vendored.
PACKAGE = __name__.removesuffix("._core.errors")

_Public = TypeVar("_Public", bound=Callable[..., Any])


def public(function_or_class: _Public) -> _Public:
    """Make it say that it belongs to the package, in tracebacks, reprs and pickles."""
    function_or_class.__module__ = PACKAGE
    return function_or_class


@public
class Error(Exception):
    """Base class of the library's exceptions. It is also raised if a file changes while in use."""


@public
class FormatError(Error, ValueError):
    """The bytes are not a valid file, or are past a limit. This is also a `ValueError`."""


@public
class ChecksumError(FormatError):
    """A tensor, a tie or a plain value differs from what was saved. This is a `FormatError`."""


@public
class UnsupportedError(Error):
    """The file is sound, but holds something that this release cannot read."""


@public
class TensorkeepWarning(UserWarning):
    """The class of every warning. Each is about a result that is right, and may surprise."""


@public
class RestoreError(Error):
    """A checkpoint does not fit a template. Its `report` is the `RestoreReport` that says where."""

    def __init__(self, message: str, report: Any) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.report)


@contextmanager
def redirecting(options: str, way_out: str) -> Iterator[None]:
    """If an error says to pass an option that matches, which the caller cannot, add `way_out`."""
    try:
        yield
    except FormatError as error:
        if re.search(f"[Pp]ass ({options})", str(error)):
            error.args = (f"{error} {way_out}",)
        raise


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, which needs Python 3.11."""
    error.__notes__ = [*getattr(error, "__notes__", []), note]


def warn(message: str) -> None:
    """Warn, from the first line outside this package."""
    frame: Any = sys._getframe(1)
    level = 2
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(f"{PACKAGE}."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TensorkeepWarning, stacklevel=level)
