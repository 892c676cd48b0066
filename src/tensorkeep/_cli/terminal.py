"""All output. Text from a file is escaped here, so that none of it can act on the terminal."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from .._core.errors import Error
from .._core.messages import printable, quoted, redacted

SEE_JSON = " (--json lists them all)"
_MOST_LINES = 20
_LEAST_NAME = 16
_WHOLE_NAME = 56  # a name of this length is worth more than the spare columns
_LONGEST_LINE = 400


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
    return redacted(" ".join([message, *getattr(error, "__notes__", ())]))


def say(line: str = "", error: bool = False) -> None:
    text = printable(line)
    if error and len(text) > _LONGEST_LINE:
        text = textwrap.fill(text, 100, subsequent_indent="  ", break_on_hyphens=False)
    print(text, file=sys.stderr if error else sys.stdout)


def say_some(lines: Sequence[str], rest: str) -> None:
    """The first lines of a long list. `rest` says where to find them all."""
    for line in lines[:_MOST_LINES]:
        say(line)
    if len(lines) > _MOST_LINES:
        say(f"... and {len(lines) - _MOST_LINES:,} more{rest}")


def say_extras(
    aliases: Mapping[str, str], metadata: Mapping[str, str], plain: Mapping[str, Any]
) -> None:
    """What a file holds beside its tensors."""
    say_some([f"alias: {name} -> {target}" for name, target in aliases.items()], SEE_JSON)
    cut = {k: v if len(v) <= 200 else v[:200] + "... (see --json)" for k, v in metadata.items()}
    say_some([f"metadata: {key} = {value}" for key, value in cut.items()], SEE_JSON)
    say_some([f"value: {name} = {quoted(value, 100)}" for name, value in plain.items()], SEE_JSON)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def json_number(value: float | None) -> float | str | None:
    """JSON has no infinity, so that goes as a string."""
    return value if value is None or math.isfinite(value) else str(value)


def json_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """A tree's plain values for `say_json`. What JSON has no form for goes as its repr."""

    def plain(value: Any) -> Any:
        if type(value) in (list, tuple):
            return list(map(plain, value))
        if type(value) is float:
            return json_number(value)
        return value if value is None or isinstance(value, (int, str)) else repr(value)

    return {name: plain(value) for name, value in values.items()}


def say_table(
    rows: Sequence[Sequence[str]],
    right: Sequence[int] = (),
    names: Sequence[int] = (0,),
    spare: Sequence[int] = (),
) -> None:
    """Print aligned columns.

    To fit a terminal, the columns `spare` are left out in turn. Then `names` lose their middles.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    most = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    # Elsewhere nothing is cut, and one very long name does not push every other row aside.
    widths = [
        max((len(c) for c in column if most or len(c) <= 100), default=0)
        for column in zip(*cells, strict=True)
    ]
    if most and rows:
        _narrow(widths, most, names, spare)
    for row in cells:
        padded = []
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            if width < 0:
                continue
            if column in right:
                padded.append(cell.rjust(width))
            else:
                padded.append((_shortened(cell, width) if most else cell).ljust(width))
        line = "  ".join(padded).rstrip()
        print(line if not most or len(line) <= most else line[: most - 1] + glyphs("…", "~"))


def _narrow(widths: list[int], most: int, names: Sequence[int], spare: Sequence[int]) -> None:
    for column in spare:
        wanted = [min(w, _WHOLE_NAME) if i in names else w for i, w in enumerate(widths) if w >= 0]
        if sum(wanted) + 2 * (len(wanted) - 1) > most:
            widths[column] = -2  # with the gap after it, nothing
    for left in range(len(names), 0, -1):
        column = sorted(names, key=widths.__getitem__)[left - 1]
        over = sum(widths) + 2 * (len(widths) - 1) - most
        widths[column] = min(widths[column], max(_LEAST_NAME, widths[column] - -(-over // left)))


def _shortened(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    head = (width - 1) // 3
    return text[:head] + glyphs("…", "~") + text[head + 1 - width :]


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
