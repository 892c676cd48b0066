"""Strict, bounded JSON. `json.loads` alone accepts too much, and takes gigabytes to say no."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from typing import Any

import numpy as np

from ..errors import FormatError
from ..messages import quoted
from . import limits

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_SCAN_BYTES = 1 << 20


def encode(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def decode(
    data: bytes, subject: str, depth: int = limits.JSON_DEPTH, values: int = limits.JSON_VALUES
) -> Any:
    """Parse UTF-8 `data`. Errors begin with `subject`, as in "The header of a.safetensors"."""
    check_size(data, subject, depth, values)
    # The hook doubles the time, so it is used only where it could make a difference.
    odd_integers = b"-0" in data or b"0" * 21 in data.translate(_DIGITS_TO_ZERO)
    try:
        text = data.decode()
        value = json.loads(
            text,
            object_pairs_hook=_object,
            parse_int=_integer if odd_integers else None,
            parse_float=_real,
            parse_constant=_real,
        )
        if "\\" in text and re.search(r"\\u[dD][89a-fA-F]", text):
            encode(value).encode()
    except UnicodeEncodeError:
        problem = "it holds a lone surrogate escape, which is not a character"
    except UnicodeDecodeError as error:
        problem = f"byte {error.start:,} is not UTF-8"
    except ValueError as error:
        problem = str(error)
    else:
        return value
    raise FormatError(f"{subject} is not valid JSON: {problem}. Get a sound copy of the file.")


def check_size(data: bytes, subject: str, most_depth: int, most_values: int) -> None:
    """Measure nesting and count values, outside strings, without building any."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    inside = False
    depth = containers = commas = 0
    for start in range(0, len(data), _SCAN_BYTES):
        marks = np.frombuffer(
            data[start : start + _SCAN_BYTES].translate(None, _NOT_STRUCTURE), "u1"
        )
        if not marks.size:
            continue
        # Not logical_xor.accumulate, which numpy 1.24.0 gets wrong.
        in_string = (np.cumsum(marks == ord('"'), dtype="u1") & 1).view(bool) ^ inside
        inside = bool(in_string[-1])
        marks = marks[~in_string] | 0x20  # the bit that makes [] into {}
        opens = marks == ord("{")
        levels = np.cumsum(opens.view("i1") - (marks == ord("}")).view("i1"), dtype="i4")
        containers += int(np.count_nonzero(opens))
        commas += int(np.count_nonzero(marks == ord(",")))
        for count, limit, what in (
            (depth + int(levels.max(initial=0)), most_depth, "levels of nesting"),
            (containers, limits.JSON_CONTAINERS, "lists and objects"),
            (commas, most_values, "values"),
        ):
            if count > limit:
                raise FormatError(
                    f"{subject} is past the limit of {limit:,} {what}. "
                    "No real checkpoint needs that: check where the file came from."
                )
        depth += int(levels[-1]) if levels.size else 0


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(
            f"the key {quoted(key)} is repeated, so readers would disagree on its value"
        )
    return result


def _integer(text: str) -> int | float:
    # As in the reference, these two are floats: fine in an unknown field, and never a size.
    return _real(text) if len(text) > 20 or text == "-0" else int(text)


def _real(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise ValueError(f"{quoted(text, 30)} is not a number that JSON allows")
    return value
