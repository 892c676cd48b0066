"""The shard index, and the names that shards go by."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

from ..errors import FormatError
from ..messages import quoted
from . import compact, jsontext, limits

# Each shard's path inside the index's folder, with forward slashes, and the names that it holds.
Listing = dict[str, list[str]]

_SHARD = re.compile(r"-(\d{5,6})-of-(\d{5,6})(?=\.)")
_STAGED = re.compile(r"\.tensorkeep-[0-9a-f]{16}-(.+)")
JOURNAL = "journal.json"
_START = re.compile(r'\n +"weight_map": \{[ \r\n]*')
_END = re.compile(r"([ \r\n]*\}){2}[ \r\n]*")
# Entries that name one shard. The first group is all that stands between two names.
_RUN = re.compile(r'"[^"]*(": "[^"]*"(?:,[ \r\n]*|\Z))(?:"[^"]*\1){0,256}')


class Naming(NamedTuple):
    """The names of one checkpoint's files in a folder, as transformers and diffusers have them."""

    stem: str = "model"
    variant: str | None = None

    @staticmethod
    def checked(stem: str | None, variant: str | None) -> Naming:
        for argument, text in (("stem", stem), ("variant", variant)):
            if text is not None and not (
                isinstance(text, str) and re.fullmatch(r"[^./\\:][^/\\:]*", text)
            ):
                raise ValueError(f"{argument} must be a part of a file's name, not {quoted(text)}.")
        return Naming(stem or "model", variant)

    @property
    def base(self) -> str:
        return f"{self.stem}.{self.variant}" if self.variant else self.stem

    @property
    def single(self) -> str:
        return f"{self.base}.safetensors"

    @property
    def index(self) -> str:  # type: ignore[override]
        return f"{self.stem}.safetensors.index{f'.{self.variant}' if self.variant else ''}.json"

    def shards(self, count: int) -> list[str]:
        if count == 1:
            return [self.single]
        return [f"{self.base}-{i:05d}-of-{count:05d}.safetensors" for i in range(1, count + 1)]

    def owns(self, name: str) -> bool:
        return name == self.index or without_number(name) == self.single


def unstaged(name: str) -> str:
    """What follows a save's own prefix in the name of a file that it staged. Else nothing."""
    found = _STAGED.fullmatch(name)
    return found[1] if found else ""


def journal_of(index_name: str) -> str:
    """The unstaged name of the journal of a save that replaces this index."""
    return JOURNAL if index_name == Naming().index else f"{index_name}.{JOURNAL}"


def shard_count(name: str) -> int | None:
    """How many shards there are, by the name of one. None for any other name."""
    found = _SHARD.search(name)
    return int(found[2]) if found else None


def without_number(name: str) -> str:
    return _SHARD.sub("", name)


def encode(weight_map: Mapping[str, str], fields: Mapping[str, object]) -> bytes:
    index = {**fields, "weight_map": weight_map}
    data = json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
    if len(data) > limits.INDEX_BYTES:
        raise ValueError(
            f"The index would take {len(data):,} bytes, and the limit is {limits.INDEX_BYTES:,}. "
            "Shorten the names, or save the tensors as several checkpoints."
        )
    return data


def check_size(size: int, label: str) -> None:
    if size > limits.INDEX_BYTES:
        raise FormatError(
            f"{label} is JSON of {size:,} bytes, and the limit for a shard index is "
            f"{limits.INDEX_BYTES:,}. Check that this is the index."
        )


def decode(data: bytes, label: str) -> Listing:
    """The weight map by shard, with the shards in order."""
    listing = parse_runs(data) or parse_json(data, label)
    return {file: listing[file] for file in sorted(listing)}


def parse_runs(data: bytes) -> Listing | None:
    """The fast parser, for an indented index that ends with its weight map.

    Sorted names come in runs for each shard, and one split cuts up all of its runs. This never
    refuses an index: whatever it does not fully recognise goes to `parse_json`.
    """
    text = data.decode() if data.isascii() else ""
    start, last = _START.search(text), text.rfind('"') + 1
    if not start or not _END.fullmatch(text, last):
        return None
    try:
        jsontext.decode(data[: start.end()] + data[last:], "")
    except FormatError:
        return None
    runs = defaultdict(list)
    for run in _RUN.finditer(text, start.end(), last):
        runs[run[1]].append(run[0])
    listing: Listing = {}
    left = last - start.end()
    del text
    for between in list(runs):
        of_shard = runs.pop(between)
        left -= sum(map(len, of_shard))
        names = "".join([between, *of_shard, '"']).split(f'{between}"')[1:-1]
        listing.setdefault(between.split('"')[2], []).extend(names)
    if left or not compact.are_plain(list(chain(*listing.values()))):
        return None
    return listing if all(file == inside(file) for file in listing) else None


def parse_json(data: bytes, label: str) -> Listing:
    try:
        data = data.decode(json.detect_encoding(data)).encode()
    except UnicodeError as error:
        raise FormatError(
            f"The index {label} is not Unicode ({error}). Save it as UTF-8."
        ) from None
    index = jsontext.decode(data, f"The index {label}")
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise FormatError(
            f'{label} is JSON with no "weight_map", so it is neither weights nor a shard index. '
            "Open the .safetensors file, the .index.json file or their folder."
        )
    paths = {file: inside(file) for file in {f for f in weight_map.values() if type(f) is str}}
    listing: Listing = {}
    for name, file in weight_map.items():
        path = paths[file] if type(file) is str else None
        if path is None:
            raise FormatError(
                f"The index {label} puts tensor {quoted(name)} in {quoted(file)}, which is outside "
                "its folder or not a file name. Move the shard beside the index, and name it there."
            )
        listing.setdefault(path, []).append(name)
    return listing


def inside(file: str) -> str | None:
    """A path that a file names, with forward slashes. None if it leads out of the folder."""
    # By its text alone: shards in the Hugging Face cache are symlinks that lead out of the folder.
    if len(file) <= 1024 and file.isprintable() and ":" not in file:
        parts = [part for part in file.replace("\\", "/").split("/") if part != "."]
        if parts and "" not in parts and ".." not in parts:
            return "/".join(parts)
    return None
