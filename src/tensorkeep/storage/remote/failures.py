"""What a store's client raises, as an `OSError` with the real status and no secret."""

from __future__ import annotations

import errno
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, TypeVar

from tensorkeep.errors import Error, printable, redacted

T = TypeVar("T")

PAUSES = (0.1, 0.4, 1.0, 2.5)  # seconds before each further attempt
_LONGEST_PAUSE = 30.0
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_ADVICE = {
    401: "Check the credentials",
    403: "Check that the credentials may do this, and that a signed URL has not expired",
    429: "Try again later, with fewer requests at once",
}


class StatusError(Exception):
    def __init__(self, status: int, retry_after: str | None = None) -> None:
        super().__init__("")
        self.status = status
        self.pause = float(retry_after) if retry_after and retry_after.isdigit() else 0.0


def status_of(error: BaseException | None) -> int | None:
    """Each client keeps it somewhere else, and often on the cause of a FileNotFoundError."""
    for _ in range(8):
        if error is None:
            break
        response: Any = getattr(error, "response", None)
        if isinstance(response, dict):  # botocore
            found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
        else:
            fields = ("status", "status_code", "code")
            found = [getattr(holder, f, None) for holder in (error, response) for f in fields]
        if type(error) is OSError and str(error).startswith("Forbidden: "):  # gcsfs
            found.append(403)
        for status in found:
            if isinstance(status, int) and 400 <= status < 600:
                return status
        error = error.__cause__
    return None


def retrying(call: Callable[[], T], dropped: tuple[type[BaseException], ...]) -> T:
    """Try again after throttling, a server's error or a connection that `dropped`."""
    for pause in PAUSES:
        try:
            return call()
        except StatusError as error:
            if error.status not in (408, 429) and error.status < 500:
                raise
            pause = max(pause, min(error.pause, _LONGEST_PAUSE))
        except dropped:
            pass
        # Spread out, or all threads would come back at once. `random` itself is the caller's.
        time.sleep(pause * random.SystemRandom().uniform(1, 1.5))
    return call()


@contextmanager
def translating(label: str) -> Iterator[None]:
    try:
        yield
        return
    except (Error, ImportError, MemoryError):
        raise
    except Exception as error:
        failure = _translated(error, label)
    # Outside the handler, since the client's own error would show its URL in a traceback.
    raise failure


def _translated(error: Exception, label: str) -> Exception:
    status = status_of(error)
    detail = printable(redacted(str(getattr(error, "strerror", None) or error)))[:500]
    if status in (404, 410) or (status is None and isinstance(error, FileNotFoundError)):
        return FileNotFoundError(errno.ENOENT, "No such file or folder", label)
    if status is not None:
        said = f"The server answered {status} {_PHRASES.get(status, '')}".strip()
        said += f" ({detail})" if detail else ""
        advice = _ADVICE.get(status, "Try again later" if status >= 500 else "")
        code = errno.EACCES if status in (401, 403) else errno.EIO
        return OSError(code, f"{said}. {advice}" if advice else said, label)
    if isinstance(error, (TypeError, ValueError)) and type(error).__module__ == "builtins":
        return (TypeError if isinstance(error, TypeError) else ValueError)(f"{label}: {detail}")
    codes = {
        PermissionError: errno.EACCES,
        IsADirectoryError: errno.EISDIR,
        NotADirectoryError: errno.ENOTDIR,
        NotImplementedError: errno.EOPNOTSUPP,
    }
    code = codes.get(type(error)) or getattr(error, "errno", None) or errno.EIO
    return OSError(code, f"{type(error).__name__}: {detail}".removesuffix(": "), label)
