"""The fast parser, for headers exactly as the reference writes them.

That means no spaces, fields in order, and each range starting where the last ends. Offsets are
not parsed: they are worked out from the shapes, and the text must spell just those. This never
refuses a header. Whatever it does not fully recognise goes to `codec.parse_json`.
"""

from __future__ import annotations

import re
import sys
from json import JSONDecoder
from operator import attrgetter

from .dtypes import BY_CODE, Spec, shape_problem

METADATA = "__metadata__"
NBYTES = attrgetter("nbytes")

# A name, its kind (`F32","shape":[2,3]`, with room for 32 dimensions) and its offsets. The second
# branch swallows all that is left, so a stray byte ends the scan at once.
_ENTRY = re.compile(
    r'"([^"]*)":{"dtype":"([0-9A-Z_]*","shape":\[[0-9,]{0,63}]),"data_offsets":\[([^]]*)]}'
    r"(?:,|}\Z)|.+",
    re.DOTALL,
)
# The JSON value at a position, and its end. It raises StopIteration if none begins there.
_VALUE = JSONDecoder().scan_once  # type: ignore[attr-defined]
_PLAIN = bytes(set(range(32, 256)) - set(b"\\"))
_MOST_METADATA_KEYS = 10_000
# Parsing a piece at a time keeps its temporary strings in cache, and reuses their memory.
_PIECE = 1 << 16


def parse_compact(
    data: bytes, piece: int = _PIECE
) -> tuple[dict[str, str] | None, list[str], list[Spec], list[int], list[int]] | None:
    """The metadata, names, specs, begins and ends. The ranges cover the data from 0 with no gap."""
    names, specs, edges = [], [], [0]
    known: dict[str, Spec] = {}
    cursor, begin = 0, "0"
    try:
        text = data.decode().rstrip(" ")
        metadata, position = _metadata(text) if text.startswith('{"__metadata__":{') else (None, 1)
        if text[0] != "{" or text[-1] != "}":
            return None
        while position < len(text):
            stop = text.find(']},"', position + piece)
            stop = len(text) if stop < 0 else stop + 3
            for name, kind, offsets in _ENTRY.findall(text, position, stop):
                if kind not in known:
                    known[kind] = _spec(kind)
                spec = known[kind]
                cursor += spec.nbytes
                end = f"{cursor}"
                if offsets != f"{begin},{end}":
                    return None
                begin = end
                names.append(name)
                specs.append(spec)
                edges.append(cursor)
            position = stop
    except (ValueError, LookupError, StopIteration):
        return None
    if not are_plain(names) or cursor > sys.maxsize:
        return None
    return metadata, names, specs, edges[:-1], edges[1:]


def _spec(kind: str) -> Spec:
    code, _, shape = kind.partition('","shape":')
    spec = Spec(BY_CODE[code], tuple(_VALUE(shape, 0)[0]))
    # Any other shape that overflows an array overflows the offsets too.
    unusual = not spec.size or spec.element.bits < 8
    if unusual and (shape_problem(spec.shape, spec.element) or not spec.fills_bytes()):
        raise ValueError
    return spec


def _metadata(text: str) -> tuple[dict[str, str], int]:
    """The leading metadata, and the position of the first entry."""
    metadata: dict[str, str] = {}
    position = 16
    while text.startswith(',"' if metadata else '{"', position):
        key, position = _VALUE(text, position + 1)
        if (
            key in metadata
            or len(metadata) > _MOST_METADATA_KEYS
            or not text.startswith(':"', position)
        ):
            raise ValueError
        metadata[key], position = _VALUE(text, position + 1)
        key.encode(), metadata[key].encode()  # these fail on a lone surrogate
    if not text.startswith("},", position):
        raise ValueError
    return metadata, position + 2


def are_plain(names: list[str]) -> bool:
    """Whether texts from between quotes are tensors' names as they stand, and all differ."""
    unique = set(names)
    escapes = "".join(names).encode().translate(None, _PLAIN)
    return len(unique) == len(names) and METADATA not in unique and not escapes
