"""The fast parser, for headers as the reference writes them: no spaces, fields in order.

It never refuses a header. Whatever it does not fully recognise goes to `header.parse_json`.
"""

from __future__ import annotations

import re
from json import JSONDecoder
from typing import NamedTuple

from tensorkeep.format.dtypes import BY_CODE, Spec, shape_problem

METADATA = "__metadata__"

_NUMBER = "(?:0|[1-9][0-9]{0,17})"
_KIND = f'[A-Z0-9_]{{2,11}}","shape":\\[(?:{_NUMBER}(?:,{_NUMBER}){{0,63}})?'
# The second branch swallows all that is left, so a stray byte ends the scan at once.
_ENTRY = re.compile(
    f'[{{,]"([^"]*)":{{"dtype":"({_KIND})],"data_offsets":\\[({_NUMBER}),({_NUMBER})]}}|.+',
    re.DOTALL,
)
_STRING = JSONDecoder().raw_decode
_PLAIN = bytes(set(range(32, 256)) - set(b"\\"))
_MOST_METADATA_KEYS = 10_000


class Columns(NamedTuple):
    """A header's entries as written: each one well formed, and their ranges not yet checked."""

    metadata: dict[str, str] | None
    names: list[str]
    specs: list[Spec]
    begins: list[int]
    ends: list[int]


def parse_compact(data: bytes) -> Columns | None:
    data = data.rstrip(b" ")
    if not data.startswith(b'{"') or not data.endswith(b"]}}"):
        return None
    try:
        text = data.decode()
        metadata, position = _metadata(text)
        return _entries(text[position:-1], metadata)
    except (ValueError, LookupError):
        return None


def _metadata(text: str) -> tuple[dict[str, str] | None, int]:
    """The leading metadata, and the position of the mark before the first entry."""
    if not text.startswith('{"__metadata__":{'):
        return None, 0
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
    return metadata, position + 1


def _entries(text: str, metadata: dict[str, str] | None) -> Columns | None:
    parts = _ENTRY.split(text)
    names, kinds = parts[1::5], parts[2::5]
    # The pattern lets "{" stand before any entry, and escapes and control characters in a name.
    if names[-1] is None or ']}{"' in text or "".join(names).encode().translate(None, _PLAIN):
        return None
    unique = set(names)
    if len(unique) < len(names) or METADATA in unique:
        return None
    specs = {}
    for kind in set(kinds):
        code, _, dimensions = kind.partition('","shape":[')
        shape = tuple(map(int, dimensions.split(","))) if dimensions else ()
        spec = specs[kind] = Spec(BY_CODE[code], shape)
        if shape_problem(shape, spec.type) or not spec.fills_bytes():
            return None
    begins, ends = parts[3::5], parts[4::5]
    stops = list(map(int, ends))
    starts = [int(begins[0]), *stops[:-1]] if begins[1:] == ends[:-1] else list(map(int, begins))
    return Columns(metadata, names, list(map(specs.__getitem__, kinds)), starts, stops)
