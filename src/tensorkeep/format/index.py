"""The shard index, and the names that shards go by."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from tensorkeep.errors import FormatError, quoted
from tensorkeep.format import jsontext, limits

_SHARD = re.compile(r"-(\d{5,6})-of-(\d{5,6})(?=\.)")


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


def decode(data: bytes, label: str) -> dict[str, str]:
    """The weight map: tensor name -> a path inside the index's folder, with forward slashes."""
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
    if set(map(type, weight_map.values())) - {str}:
        name = next(name for name, file in weight_map.items() if type(file) is not str)
        raise _outside(name, weight_map[name], label)
    paths = {file: inside(file) for file in set(weight_map.values())}
    if any(file != path for file, path in paths.items()):
        for name, file in weight_map.items():
            weight_map[name] = paths[file]
            if paths[file] is None:
                raise _outside(name, file, label)
    return weight_map


def inside(file: str) -> str | None:
    """A path that a file names, with forward slashes. None if it leads out of the folder."""
    # By its text alone: shards in the Hugging Face cache are symlinks that lead out of the folder.
    if len(file) <= 1024 and file.isprintable() and ":" not in file:
        parts = [part for part in file.replace("\\", "/").split("/") if part != "."]
        if parts and "" not in parts and ".." not in parts:
            return "/".join(parts)
    return None


def _outside(name: str, file: object, label: str) -> FormatError:
    return FormatError(
        f"The index {label} puts tensor {quoted(name)} in {quoted(file)}, which is outside its "
        "folder or not a file name. Move the shard beside the index, and name it there."
    )
