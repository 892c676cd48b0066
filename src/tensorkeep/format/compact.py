"""The fast parser, for headers exactly as the reference writes them.

That means no spaces, fields in order, and each range starting where the last ends. Offsets are
not parsed: they are worked out from the shapes, and the text must spell just those. This never
refuses a header. Whatever it does not fully recognise goes to `header.parse_json`.
"""

from __future__ import annotations

import re
from itertools import accumulate
from json import JSONDecoder
from operator import attrgetter
from typing import NamedTuple

from tensorkeep.format.dtypes import BY_CODE, Spec, shape_problem

METADATA = "__metadata__"
NBYTES = attrgetter("nbytes")

# The second branch swallows all that is left, so a stray byte ends the scan at once.
_ENTRY = re.compile(r'"([^"]*)":{"dtype":"([^]]*)],"data_offsets":\[([^]]*)]},|.+', re.DOTALL)
_LENGTH = "(?:[1-9][0-9]{0,17}|0)"
_KIND = re.compile(rf'(\w+)","shape":\[({_LENGTH}(?:,{_LENGTH}){{0,31}})?')
_STRING = JSONDecoder().raw_decode
_PLAIN = bytes(set(range(32, 256)) - set(b"\\"))
_MOST_METADATA_KEYS = 10_000
# Parsing a piece at a time keeps its temporary strings in cache, and reuses their memory.
_PIECE = 1 << 16


class Columns(NamedTuple):
    """A header's entries as written. Each is well formed."""

    metadata: dict[str, str] | None
    names: list[str]
    specs: list[Spec]
    begins: list[int]
    ends: list[int]


class _SpecsByText(dict[str, Spec]):
    def __missing__(self, kind: str) -> Spec:
        found = _KIND.fullmatch(kind)
        if not found:
            raise ValueError
        code, lengths = found.groups()
        spec = Spec(BY_CODE[code], tuple(map(int, lengths.split(","))) if lengths else ())
        unusual = not 0 < spec.size < 1 << 28 or spec.element.bits < 8
        if unusual and (shape_problem(spec.shape, spec.element) or not spec.fills_bytes()):
            raise ValueError
        self[kind] = spec
        return spec


def parse_compact(data: bytes, piece: int = _PIECE) -> Columns | None:
    """The columns, with ranges that are right and cover the data from 0 with no gap."""
    if not data.startswith(b'{"'):
        return None
    try:
        text = data.decode()
        metadata, position = _metadata(text) if text.startswith('{"__metadata__":{') else (None, 1)
        return _entries(text, position, metadata, piece)
    except (ValueError, LookupError, TypeError):
        return None


def _metadata(text: str) -> tuple[dict[str, str], int]:
    """The leading metadata, and the position of the first entry."""
    metadata: dict[str, str] = {}
    position = 16
    while text.startswith(',"' if metadata else '{"', position):
        key, position = _STRING(text, position + 1)
        if (
            key in metadata
            or len(metadata) > _MOST_METADATA_KEYS
            or not text.startswith(':"', position)
        ):
            raise ValueError
        metadata[key], position = _STRING(text, position + 1)
        key.encode(), metadata[key].encode()  # these fail on a lone surrogate
    if not text.startswith("},", position):
        raise ValueError
    return metadata, position + 2


def _entries(
    text: str, position: int, metadata: dict[str, str] | None, piece: int
) -> Columns | None:
    last = text.rindex("]}}") + 2
    if text[last + 1 :].strip(" "):
        return None
    names: list[str] = []
    specs: list[Spec] = []
    edges = [0]
    spec_of = _SpecsByText().__getitem__
    while position < last:
        stop = text.find(']},"', position + piece, last)
        stop = last if stop < 0 else stop + 2
        parts = _ENTRY.split(text[position:stop] + ",")
        own = list(map(spec_of, parts[2::4]))  # fails on the None that the second branch gives
        steps = list(accumulate(map(NBYTES, own), initial=edges.pop()))
        offsets = steps[1:] * 2
        offsets[::2], offsets[1::2] = steps[:-1], steps[1:]
        if "]".join(parts[3::4]) + "]" != "%d,%d]" * len(own) % tuple(offsets):
            return None
        names += parts[1::4]
        specs += own
        edges += steps
        position = stop + 1
    if not names or not are_plain(names) or edges[-1] >> 63:
        return None
    return Columns(metadata, names, specs, edges[:-1], edges[1:])


def are_plain(names: list[str]) -> bool:
    """Whether texts from between quotes are tensors' names as they stand, and all differ."""
    unique = set(names)
    escapes = "".join(names).encode().translate(None, _PLAIN)
    return len(unique) == len(names) and METADATA not in unique and not escapes
