"""All output. Text from a file is escaped here, so that none of it can act on the terminal."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorkeep.errors import Error, printable

# The library's messages name Python arguments. These are their flags.
_FLAGS = {
    r"Correct it, or pass rename\(strict=False\)": "Correct that --rename",
    r"strict=False": "--repair",
    r'overflow="saturate"': "--saturate",
    r"select\(exclude=\.\.\.\)": "convert's --exclude",
    r"select\(\)": "convert's --select",
    r"root=": "--root",
    r"kinds=": "--kind",
    r"max_shard_size": "--max-shard-size",
    r"dedup='(\w+)'": r"--dedup \1",
    r"on_conflict='first' or 'last'": "--on-conflict first or last",
    r"\brtol and atol": "--rtol and --atol",
    r", or pass `gzip\.open\(path\)`": " first",
    r" To quantize or to change the kind of number, use map\(\)\.": "",
    r"tensorkeep\.open\(path\) reads it as what it is": "Convert it first",
    r", or pass a file object, open\(path, 'wb'\), to overwrite in place": "",
}


def with_flags(message: str) -> str:
    for pattern, flag in _FLAGS.items():
        message = re.sub(pattern, flag, message)
    return message


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        owner = re.fullmatch(r"([\w-]+)/[\w-]+(\.\d[\w-]*)*", str(error.filename))
        if isinstance(error, FileNotFoundError) and owner and not os.path.exists(owner[1]):
            message += f". For a model on the Hugging Face Hub, write hf://{error.filename}"
    elif isinstance(error, KeyError) and error.args:
        message = str(error.args[0])
    elif isinstance(error, (Error, ValueError, TypeError, ImportError)):
        message = str(error)
    else:
        message = f"{type(error).__name__}: {error}"
    return with_flags(message)


def say(line: str = "", error: bool = False) -> None:
    print(printable(line), file=sys.stderr if error else sys.stdout)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def json_number(value: float | None) -> float | str | None:
    """JSON has no infinity, so that goes as a string."""
    return value if value is None or math.isfinite(value) else str(value)


def say_table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Aligned columns. One very long name does not push every other row aside."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [
        max((len(c) for c in column if len(c) <= 100), default=0)
        for column in zip(*cells, strict=True)
    ]
    for row in cells:
        padded = [
            c.rjust(w) if i in right else c.ljust(w)
            for i, (c, w) in enumerate(zip(row, widths, strict=True))
        ]
        print("  ".join(padded).rstrip())


def glyphs(fancy: str, plain: str) -> str:
    """`fancy` if the output's encoding has those characters."""
    return fancy if (sys.stdout.encoding or "").lower().startswith("utf") else plain


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """A `progress(done, total)` callback. It draws only on a terminal, and only with tqdm."""
    bar = None
    if sys.stderr.isatty():
        try:
            from tqdm import tqdm
        except ImportError:
            pass
        else:
            bar = tqdm(
                desc=label,
                unit="B",
                unit_scale=True,
                unit_divisor=1024,
                delay=0.3,
                leave=False,
                miniters=1,
            )

    def report(done: int, total: int) -> None:
        if bar is not None:
            bar.total = total
            bar.update(done - bar.n)

    try:
        yield report
    finally:
        if bar is not None:
            bar.close()
