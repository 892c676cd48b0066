"""The safetensors header.

A file is a little-endian u64 N, N bytes of JSON, then the tensors' data. A header is held as
columns, because an object per tensor would cost more than the whole load. `parse_json` and
`arrange` are the plain path, and give every error; `parse_compact` is their fast twin.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from json.encoder import encode_basestring
from typing import Any

from ..errors import FormatError
from ..messages import advice, not_a_name, quoted, repair_advice
from . import jsontext, limits, records
from .compact import METADATA, NBYTES, parse_compact
from .dtypes import BY_CODE, Spec, shape_problem

_BROKEN = "The file is damaged or was written wrongly: get a sound copy."
_ANYWAY = "to read it anyway"


def length(prefix: bytes, file_size: int | None, label: str) -> int:
    """The length of the header, from the file's first bytes. A stream's size is not known."""
    size = int.from_bytes(prefix[:8], "little")
    if file_size is not None and file_size < 8:
        raise FormatError(
            f"{label} is cut short: it has {file_size} bytes, and the smallest safetensors file "
            "has 10. Download it again."
        )
    if size > limits.HEADER_BYTES:
        raise FormatError(
            f"{label} is not a safetensors file, or its start is damaged: it begins "
            f"{prefix[:8]!r}, which claims a header of {size:,} bytes, and the limit is "
            f"{limits.HEADER_BYTES:,}. Check that this is the weights file."
        )
    if file_size is not None and 8 + size > file_size:
        raise FormatError(
            f"{label} is cut short: its header alone takes {8 + size:,} bytes and the file has "
            f"{file_size:,}. Download it again."
        )
    return size


def decode(data: bytes, file_size: int | None, label: str, strict: bool = True) -> HeaderColumns:
    """Parse and check `data`, the N bytes that follow the length. The entries are in file order."""
    columns = parse_compact(data)
    found = HeaderColumns(*columns, 8 + len(data), {}) if columns else None
    if found and file_size in (None, found.data_start + found.ends[-1]):
        return found
    if data.rstrip().endswith(b"\0"):
        text = data.rstrip(b"\0 \t\r\n")
        if strict and text.endswith(b"}"):
            raise FormatError(
                f"{label} pads its header with NUL bytes instead of spaces. "
                f"{repair_advice(_ANYWAY)}"
            )
        data = text.ljust(len(data))
    found = found or parse_json(data, label, strict)
    return arrange(found, found.file_size if file_size is None else file_size, label, strict)


def parse_json(data: bytes, label: str, strict: bool = True) -> HeaderColumns:
    """The plain parser. It judges every header that `parse_compact` passes over."""
    subject = f"The header of {label}"
    # A short header can afford the parse, and then gets an error that names the tensor.
    if len(data) > 1 << 20 and re.search(rb'"shape"\s*:\s*\[(?:[^\],"]*,){64}', data):
        raise FormatError(
            f"{subject} has a shape past the limit of {limits.DIMENSIONS} dimensions. {_BROKEN}"
        )
    entries = jsontext.decode(data, subject)
    if not isinstance(entries, dict):
        raise FormatError(f"{subject} is not a JSON object. {_BROKEN}")
    metadata = entries.pop(METADATA, None)
    if metadata is not None and not isinstance(metadata, dict):
        raise FormatError(f"{subject} has metadata that is not a JSON object. {_BROKEN}")
    for key, value in (metadata or {}).items():
        if not isinstance(value, str):
            if strict:
                raise FormatError(
                    f"{subject} gives the metadata key {quoted(key)} a value that is not a string. "
                    f"{repair_advice(_ANYWAY)}"
                )
            metadata[key] = jsontext.encode(value)  # type: ignore[index]
    columns = HeaderColumns(metadata, [], [], [], [], 8 + len(data), {})
    for name, entry in entries.items():
        problem = _add_entry(columns, name, entry)
        if problem:
            raise FormatError(f"{label}: tensor {quoted(name)} {problem}. {_BROKEN}")
        if strict and columns.unknown:
            raise FormatError(
                f"{label}: tensor {quoted(name)} has the unknown dtype {quoted(entry['dtype'])}. "
                "If the format has gained that, upgrade tensorkeep. "
                + repair_advice("to read the other tensors")
            )
    return columns


def _add_entry(columns: HeaderColumns, name: str, entry: Any) -> str | None:
    if not isinstance(entry, dict):
        return "is not described by a JSON object"
    try:
        code, shape, offsets = entry["dtype"], entry["shape"], entry["data_offsets"]
    except KeyError as missing:
        return f"lacks the field {missing}"
    if not isinstance(offsets, list) or list(map(type, offsets)) != [int, int] or min(offsets) < 0:
        return f"has the data_offsets {quoted(offsets)}, which are not two whole numbers"
    if not isinstance(code, str):
        return f"has the unknown dtype {quoted(code)}"
    if code not in BY_CODE:
        columns.unknown = columns.unknown or {}
        columns.unknown[name] = offsets[1]
        return None
    problem = shape_problem(shape, BY_CODE[code])
    if problem:
        return problem
    spec = Spec(BY_CODE[code], tuple(shape))
    if not spec.fills_bytes():
        return unfilled(spec)
    columns.names.append(name)
    columns.specs.append(spec)
    columns.begins.append(offsets[0])
    columns.ends.append(offsets[1])
    return None


def unfilled(spec: Spec) -> str:
    return f"is {spec}, whose {spec.size * spec.element.bits:,} bits do not fill whole bytes"


def arrange(columns: HeaderColumns, file_size: int, label: str, strict: bool) -> HeaderColumns:
    """Put the entries in file order, and check each range against its tensor and its neighbour."""
    names, specs, begins, ends = columns.names, columns.specs, columns.begins, columns.ends
    start = columns.data_start
    order = sorted(range(len(names)), key=lambda i: (begins[i], ends[i]))
    header = HeaderColumns(columns.metadata, [], [], [], [], start, {}, columns.unknown)
    sloppy = None
    cursor = 0
    last = -1  # the latest entry that holds bytes
    for i in order:
        name, spec, begin, end = names[i], specs[i], begins[i], ends[i]
        if end - begin != spec.nbytes:
            raise FormatError(
                f"{label}: tensor {quoted(name)} is {spec}, which takes {spec.nbytes:,} bytes, but "
                f"its range {begin:,} to {end:,} has {end - begin:,}. {_BROKEN}"
            )
        if begin < cursor:
            pair = f"{label}: tensors {quoted(names[last])} and {quoted(name)}"
            if (begin, end) != (begins[last], cursor):
                raise FormatError(
                    f"{pair} overlap, at bytes {begins[last]:,} to {cursor:,} and {begin:,} to "
                    f"{end:,}. {_BROKEN}"
                )
            sloppy = sloppy or f"{pair} share one range of bytes, {begin:,} to {end:,}."
            if spec == specs[last]:
                header.shared[name] = names[last]
                continue
        elif begin > cursor and not sloppy:
            sloppy = f"{label} has a gap of {begin - cursor:,} unused bytes before {quoted(name)}."
        header.names.append(name)
        header.specs.append(spec)
        header.begins.append(begin)
        header.ends.append(end)
        cursor = end
        last = i if spec.nbytes else last
    if start + cursor > file_size:
        first = next(names[i] for i in order if start + ends[i] > file_size)
        raise FormatError(
            f"{label} is cut short: its header describes {start + cursor:,} bytes and the file has "
            f"{file_size:,}, so the data ends inside tensor {quoted(first)}. Download it again."
        )
    if start + cursor < file_size and not sloppy:
        sloppy = (
            f"{label} has {file_size - start - cursor:,} trailing bytes after its last tensor: "
            f"its header describes {start + cursor:,} bytes and the file has {file_size:,}."
        )
    if strict and sloppy:
        raise FormatError(f"{sloppy} {repair_advice(_ANYWAY)}")
    limits.check_expansion(sum(map(NBYTES, header.specs)), file_size, label)
    return header


def checked_align(align: int) -> int:
    if type(align) is not int:
        raise TypeError(f"align must be a whole number, not {quoted(align)}.")
    if align % 8 or not 8 <= align <= limits.ALIGNMENT:
        raise ValueError(
            f"{advice('align', '--align')} must be a multiple of 8, from 8 to "
            f"{limits.ALIGNMENT:,}, not {align:,}."
        )
    return align


def file_order(names: Sequence[str], specs: Sequence[Spec], align: int = 8) -> list[int]:
    """The rows as a file has them: the widest elements first, which aligns each to its size."""
    order = sorted(range(len(names)), key=names.__getitem__)
    if len({spec.element for spec in set(specs)}) > 1:
        order.sort(key=[spec.element.rank for spec in specs].__getitem__)
    if align > 8:
        order.sort(key=lambda row: specs[row].nbytes % align != 0)
    return order


def encode(
    names: Sequence[str], specs: Sequence[Spec], metadata: Mapping[str, str] | None, align: int = 8
) -> bytes:
    """The length, header and padding for tensors that lie in the given order."""
    middles: dict[Spec, str] = {}
    entries = []
    cursor, begin = 0, "0"
    for row, spec in enumerate(specs):
        if spec not in middles:
            shape = ",".join(map(str, spec.shape))
            middles[spec] = f':{{"dtype":"{spec.element.code}","shape":[{shape}],"data_offsets":['
        cursor += spec.nbytes
        end = f"{cursor}"
        entries.append(f"{encode_basestring(names[row])}{middles[spec]}{begin},{end}]}}")
        begin = end
    if metadata is not None:
        entries.insert(0, f'"{METADATA}":{jsontext.encode(dict(sorted(metadata.items())))}')
    text = f"{{{','.join(entries)}}}".encode()
    size = len(text) + -(8 + len(text)) % align
    if size > limits.HEADER_BYTES:
        raise ValueError(
            f"The header would take {size:,} bytes, and the format allows {limits.HEADER_BYTES:,}. "
            "Shorten the metadata, or spread the tensors over more files"
            + advice(" with max_shard_size.", " with --max-shard-size.", ".")
        )
    return size.to_bytes(8, "little") + text.ljust(size)


@dataclass(slots=True)
class HeaderColumns:
    """A header's entries, as columns. Each is well formed."""

    metadata: dict[str, str] | None  # None if the file has no such field
    names: list[str]
    specs: list[Spec]
    begins: list[int]  # from `data_start`
    ends: list[int]
    data_start: int
    shared: dict[str, str]  # name -> the earlier name on the same range; only if not strict
    unknown: Any = ()  # name -> its end, if its dtype is none of ours; only if not strict

    @property
    def file_size(self) -> int:
        ends = [*self.ends, *self.unknown.values()] if self.unknown else self.ends
        return self.data_start + max(ends, default=0)


def check_names(names: list[Any]) -> None:
    try:
        "".join(names).encode()
    except (TypeError, UnicodeEncodeError):
        for name in names:
            if not isinstance(name, str):
                raise not_a_name(name) from None
            records.check_text(name, f"The name {quoted(name)}")
    if METADATA in names:
        raise ValueError(f"The format reserves the name {METADATA!r}. Rename that tensor.")
