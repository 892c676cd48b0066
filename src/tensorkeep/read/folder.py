"""Which file a folder stands for."""

from __future__ import annotations

import errno

from tensorkeep.errors import FormatError, listed
from tensorkeep.format import index
from tensorkeep.storage.location import Location

_EXTENSIONS = {
    "safetensors": (".safetensors",),
    "pytorch": (".pt", ".pth", ".bin", ".ckpt"),
    "numpy": (".npz", ".npy"),
}


def pick(folder: Location, format: str | None) -> Location:
    everything = sorted(folder.names())
    names = [
        name for name in everything if not name.startswith(".") and name != "training_args.bin"
    ]
    extensions = _EXTENSIONS[format] if format else sum(_EXTENSIONS.values(), ())
    files = [name for name in names if name.lower().endswith(extensions)]
    indexes = [
        name
        for name in names
        if name.lower().endswith(tuple(e + ".index.json" for e in extensions))
    ]
    shards = [name for name in files if index.looks_like_shard(name)]
    for usual in (index.SINGLE, index.INDEX):
        found = [name for name in files + indexes if name.lower() == usual]
        if found:
            return folder.child(usual if usual in found else found[0])
    indexed = tuple("." + name.lower().split(".")[-3] for name in indexes)
    orphans = [name for name in shards if not name.lower().endswith(indexed)]
    if orphans:
        raise FormatError(
            f"{folder.label} holds the shards {listed(orphans, 3)} but no index, which alone says "
            "what belongs together. Download the .index.json file too, or open one shard by name."
        )
    candidates = indexes or files
    if len({name.split(".")[0] for name in candidates}) == 1:
        # One checkpoint in several formats.
        candidates = [name for name in candidates if ".safetensors" in name.lower()] or candidates
    if not candidates and len(names) == 1 and "." not in names[0]:
        candidates = names
    if len(candidates) > 1:
        raise FormatError(
            f"{folder.label} holds several checkpoints: {listed(candidates)}. Open one by name."
        )
    if not candidates:
        message = f"No checkpoint is in this folder, which holds {listed(everything, 8)}"
        raise FileNotFoundError(errno.ENOENT, message, str(folder))
    return folder.child(candidates[0])
