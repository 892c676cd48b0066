"""What a store's client raises, as an `OSError` with the real status and no secret."""

from __future__ import annotations

import asyncio
import concurrent.futures
import errno
import random
import re
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

from ... import crew
from ...crew import AbandonedError
from ...errors import Error
from ...messages import printable, redacted

T = TypeVar("T")

PAUSES = (0.1, 0.4, 1.0, 2.5)  # seconds before each further attempt
_LONGEST_PAUSE = 330.0  # that a server may ask for. The Hub counts requests for five minutes
STALL_SECONDS = 30.0  # without a byte
# For a client that does not say when bytes come: the time for one request, of 4 MiB at most.
REQUEST_SECONDS = 600.0
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_ADVICE = {
    401: "Check the credentials",
    403: "Check that the credentials may do this, and that a signed URL has not expired",
    429: "Try again later, with fewer requests at once",
}


class StatusError(Exception):
    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(headers.get("X-Error-Message", ""))  # how the Hub explains a gated model
        self.status, self.headers = status, headers


class MissingBucketError(FileNotFoundError):
    """Unlike a missing folder, this never stands for an empty one."""


def missing_bucket(label: str) -> MissingBucketError:
    return MissingBucketError(
        errno.ENOENT, "There is no such bucket or container. Check its name, or create it", label
    )


def awaited(loop: Any, work: Coroutine[Any, Any, T], is_brief: bool = True) -> T:
    """Run a read on fsspec's loop. Unlike its `sync`, this ends when the work is given up."""
    limit = REQUEST_SECONDS if is_brief else None
    future = asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, limit), loop)
    try:
        with crew.waking(future.cancel):
            crew.wait_until(partial(_is_done, future))
            return future.result()
    except CancelledError:
        raise AbandonedError from None
    finally:
        future.cancel()
        del future  # or its error's traceback would hold it


def _is_done(future: Future[Any], seconds: float | None) -> bool:
    with suppress(concurrent.futures.TimeoutError):
        future.exception(seconds)
    return future.done()


def status_of(error: BaseException | None) -> int | None:
    """Each client keeps it somewhere else, and often on the cause of a FileNotFoundError."""
    for _ in range(8):
        # aiohttp's parser gives its own errors a 400, which no server has sent.
        if error is None or type(error).__module__ == "aiohttp.http_exceptions":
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


def is_passing(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def _pause_after(error: Exception, least: float) -> float:
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    later, asked = headers.get("Retry-After", ""), 0.0
    if reset := re.search(r"\br=0\s*;\s*t=(\d{1,9})", headers.get("RateLimit", "")):
        asked = int(reset[1]) + 1  # it is rounded down
    elif later.isdecimal():
        asked = float(later)
    elif date := parsedate_tz(later):
        now = parsedate_tz(headers.get("Date", ""))  # by the server's own clock
        asked = mktime_tz(date) - (mktime_tz(now) if now else time.time())
    # Spread out, or all threads would come back at once. `random` itself is the caller's.
    return max(least, min(asked, _LONGEST_PAUSE)) + least * random.SystemRandom().uniform(0, 0.5)


def retrying(call: Callable[[], T], dropped: tuple[type[BaseException], ...] = ()) -> T:
    """Try again after throttling, a server's error or a connection that `dropped`."""
    for least in PAUSES:
        try:
            return call()
        except Exception as error:
            if not (isinstance(error, dropped) or is_passing(status_of(error) or 0)):
                raise
            pause = _pause_after(error, least)
        crew.pause(pause)
    return call()


async def retrying_on_the_loop(call: Callable[[], Awaitable[T]]) -> T:
    """As `retrying`, for a request that no thread waits for."""
    for least in PAUSES:
        try:
            return await call()
        except Exception as error:
            if not is_passing(status_of(error) or 0):
                raise
            pause = _pause_after(error, least)
        await asyncio.sleep(pause)
    return await call()


@contextmanager
def translating(label: str) -> Iterator[None]:
    try:
        yield
        return
    except (Error, ImportError, MemoryError, MissingBucketError):
        raise
    except Exception as error:
        failure = _translated(error, label)
    raise failure from None  # the client's own error would show its URL in a traceback


def without_private_names(text: str) -> str:
    """A staged file is gone by the time that a message is read, and its name says nothing."""
    return re.sub(r"\.tensorkeep-[0-9a-f]{8}[\w.-]*", "<a temporary file>", text)


def _plain(text: str) -> str:
    """A client's message without the XML or HTML of the server's answer."""
    before, *markup = re.split(r"(?:Content: )?(?:b['\"])?<(?:\?xml|!DOCTYPE|html|Error>)", text)
    said = re.search(r"<Message>([^<\n]*)", "".join(markup))
    first = before.strip().partition("\nRequestId")[0]
    return without_private_names(first or (said[1] if said else ""))


def _translated(error: Exception, label: str) -> Exception:
    status = status_of(error)
    text = str(getattr(error, "strerror", None) or error)
    if re.search("NoSuchBucket|ContainerNotFound|specified bucket does not exist", text):
        return missing_bucket(label)
    detail = printable(redacted(_plain(text)))[:500]
    if status in (404, 410) or (status is None and isinstance(error, FileNotFoundError)):
        return FileNotFoundError(errno.ENOENT, "No such file or folder", label)
    if status is not None:
        said = f"The server answered {status} {_PHRASES.get(status, '')}".strip()
        said += f" ({detail})" if detail else ""
        advice = _ADVICE.get(status, "Try again later" if status >= 500 else "")
        code = errno.EACCES if status in (401, 403) else errno.EIO
        return OSError(code, f"{said}. {advice}" if advice else said, label)
    if isinstance(error, (TimeoutError, asyncio.TimeoutError)):
        return OSError(errno.ETIMEDOUT, "The server has stopped answering. Try again later", label)
    if not threading.main_thread().is_alive() and re.search("shutdown|closed", detail):
        detail += ". The program is ending. Use a store before that, and not in an atexit hook"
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
