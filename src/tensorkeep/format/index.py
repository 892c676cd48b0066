"""The shard index, and the names that shards go by."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from tensorkeep.errors import FormatError, quoted
from tensorkeep.format import jsontext, limits

SINGLE = "model.safetensors"
INDEX = SINGLE + ".index.json"


def shard_names(count: int) -> list[str]:
    if count == 1:
        return [SINGLE]
    return [f"model-{i:05d}-of-{count:05d}.safetensors" for i in range(1, count + 1)]


def looks_like_shard(name: str) -> bool:
    return re.search(r"-\d{5,6}-of-\d{5,6}\.", name) is not None


def encode(weight_map: Mapping[str, str], total_size: int) -> bytes:
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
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
    paths: dict[str, str] = {}
    for name, file in weight_map.items():
        if not isinstance(file, str) or file not in paths:
            paths[file] = _inside(file, name, label)
        weight_map[name] = paths[file]
    return weight_map


def _inside(file: object, name: str, label: str) -> str:
    # By its text alone: shards in the Hugging Face cache are symlinks that lead out of the folder.
    if isinstance(file, str) and len(file) <= 1024 and file.isprintable() and ":" not in file:
        parts = [part for part in file.replace("\\", "/").split("/") if part != "."]
        if parts and "" not in parts and ".." not in parts:
            return "/".join(parts)
    raise FormatError(
        f"The index {label} puts tensor {quoted(name)} in {quoted(file)}, which is outside its "
        "folder or not a file name. Move the shard beside the index, and name it there."
    )
