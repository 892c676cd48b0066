"""Which file a folder stands for. Where the names leave a choice, that is an error."""

from __future__ import annotations

import errno
import re
from contextlib import suppress
from typing import NamedTuple

from ..errors import Error, FormatError
from ..header import index
from ..messages import advice, listed, quoted
from ..options import OpenOptions
from ..storage import locks
from ..storage.location import Location
from . import sniff
from .formats import FORMATS
from .shards import listing_of
from .sniff import Probe

MARKER = ".tensorkeep-incomplete"  # in a step that a manager is saving or deleting
BESIDE_PIECES = ("meta.pt", "common.pt")  # Lightning's and Megatron's plain values
METADATA_FILE = re.compile(r"(__\d+)?\.metadata")
RANK_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")

# What transformers' Trainer and accelerate write beside the weights.
_SIDE_FILE = re.compile(
    r"(rank\d+-of-\d+-)?(optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args"
    r"|custom_checkpoint|dl_state_dict)([-_]\d+)*(\.\w+)?"
)
# After these stems a dot begins a variant. After any other, it may be part of a version.
_STEMS_WITH_VARIANTS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_INDEX = re.compile(r"(.+)(\.\w+)\.index(\.[^.]+)?\.json", re.IGNORECASE)
_NEVER_WEIGHTS = (".json", ".txt", ".md", ".py", ".yaml", ".yml", ".distcp", ".zip", ".keras")
_MOST_SNIFFED = 64
_PART = re.compile(r"consolidated\.\d+\.\w+|.*(rank_?|-mp)\d+\D*")
_ZERO_FILE = re.compile(r".*zero_pp_rank_\d+_mp_rank_\d+_(model|optim)_states\.pt")
RANK_SAVE = re.compile(
    r"(?P<stem>.*?)(world_size_(?P<world>[1-9]\d{0,8})_)?rank_?(?P<rank>\d{1,9})\.(pt|pth|bin)"
)
PARTS_ADVICE = "Join them with tensorkeep.unpartition(*paths, axes=...), since none is the model."
_INTERRUPTED = "A save to it was killed before it finished, or is still running"


class _File(NamedTuple):
    name: str
    base: str  # the whole stem, with the variant if there is one
    extension: str
    kind: str  # "index", "shard" or "single"


def _parsed(name: str) -> _File:
    if found := _INDEX.fullmatch(name):
        return _File(name, found[1] + (found[3] or ""), found[2].lower(), "index")
    base, dot, extension = index.without_number(name).rpartition(".")
    kind = "single" if index.shard_count(name) in (None, 1) else "shard"
    return _File(name, base if dot else name, (dot + extension).lower() if dot else "", kind)


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None


def is_deepspeed_run(names: list[str]) -> bool:
    """Whether it has `latest`, which names a step's subfolder, and no model of its own."""
    known = tuple(extension for format in FORMATS for extension in format.extensions)
    files = [name for name in names if name.endswith(known) and not _SIDE_FILE.fullmatch(name)]
    return "latest" in names and not files


def is_deepspeed_step(names: list[str]) -> bool:
    return any(map(_ZERO_FILE.fullmatch, names)) and not _usual(list(map(_parsed, names)), None)


def rank_saves(names: list[str]) -> list[str]:
    """The model's `torch.save` of each rank, if the folder has no other weights."""
    known = tuple(extension for format in FORMATS for extension in format.extensions)
    others = ("optim", "extra_state")
    files = [n for n in names if n.endswith(known) and not n.startswith(others)]
    found = [RANK_SAVE.fullmatch(name) for name in files if not _SIDE_FILE.fullmatch(name)]
    matches = [match for match in found if match]
    kinds = {match.group("stem", "world") for match in matches}
    if len(matches) < len(found) or len(kinds) != 1:
        return []
    return [match.string for match in matches] if matches[1:] or matches[0]["world"] else []


def pick(folder: Location, everything: list[str], options: OpenOptions) -> str | None:
    """The checkpoint's file or index among the folder's sorted names. None if it is distributed."""
    names = [name for name in everything if name[0] != "." and not RANK_FILE.fullmatch(name)]
    files = [_parsed(name) for name in names if options.stem or not _SIDE_FILE.fullmatch(name)]
    known = [e for f in FORMATS if options.format in (None, f.name) for e in f.extensions]
    checkpoints = [file for file in files if file.extension in known]
    found = _asked_for(checkpoints, options)
    if _are_all_beside_pieces(found, everything):
        if _is_distributed(everything, options):
            return None
        if not options.stem:
            found = []
    found = found or _by_content(folder, _asked_for(files, options), options)
    if not found:
        raise _nothing(folder, everything, [file.name for file in checkpoints], options)
    name = _usual(found, options.variant) or _only_one(folder, found, everything, options)
    return _unrivalled(folder, name, found, everything)


def _are_all_beside_pieces(files: list[_File], everything: list[str]) -> bool:
    has_pieces = any(name.endswith(".distcp") for name in everything)
    return all(has_pieces and file.name in BESIDE_PIECES for file in files)


def _usual(files: list[_File], variant: str | None) -> str | None:
    """model.safetensors or its index, in whatever case of letters."""
    usual = index.Naming("model", variant)
    for name in (usual.single, usual.index):
        if names := [file.name for file in files if file.name.lower() == name.lower()]:
            return name if name in names else names[0]
    return None


def _only_one(
    folder: Location, files: list[_File], everything: list[str], options: OpenOptions
) -> str:
    found = _best_form(_without_variants(_without_shards(folder, files), options))
    if orphans := [file.name for file in found if file.kind == "shard"]:
        if _is_interrupted(everything):
            raise FormatError(f"{folder.label} holds shards but no index. {_INTERRUPTED}.")
        raise FormatError(
            f"{folder.label} holds the shards {listed(orphans, 3)} but no index, which alone says "
            "what belongs together. Download the .index.json file too, or open one shard by name."
        )
    if len(found) > 1 and all(_PART.fullmatch(file.name) for file in found):
        names = listed(file.name for file in found)
        raise FormatError(f"{folder.label} holds the ranks' parts {names}. {PARTS_ADVICE}")
    if len(found) > 1:
        raise FormatError(
            f"{folder.label} holds several checkpoints: {listed(file.name for file in found)}. "
            "Open one by name, or pass " + advice("stem= or variant=.", "--stem or --variant.")
        )
    return found[0].name


def _without_variants(files: list[_File], options: OpenOptions) -> list[_File]:
    """Leave out the likes of model.fp16, if the plain one is there too."""
    bases = {file.base for file in files}
    plain = options.stem or min(bases, key=len)
    if plain in bases and (options.stem or plain in _STEMS_WITH_VARIANTS):
        return [file for file in files if not file.base.startswith(f"{plain}.")]
    return files


def _best_form(files: list[_File]) -> list[_File]:
    """Of one checkpoint in several forms, prefer safetensors, and then an index."""
    if len({file.base for file in files}) > 1:
        return files
    files = [f for f in files if f.extension == ".safetensors" and f.kind != "shard"] or files
    return [file for file in files if file.kind == "index"] or files


def _unrivalled(folder: Location, name: str, files: list[_File], everything: list[str]) -> str:
    """`name`, unless it is one of a single file and an index that does not name that file.

    Downloading a later revision leaves such a pair, and either may be the stale one. So does a save
    of ours for a moment, but then its journal is there, and both are whole.
    """
    chosen = _parsed(name)
    pair = {f.kind: f.name for f in files if f[1:3] == chosen[1:3] and f.kind != "shard"}
    if len(pair) < 2 or index.shard_count(pair["single"]):
        return name
    journal = index.journal_of(pair["index"])
    if any(index.unstaged(other) == journal for other in everything):
        return name
    if pair["single"] in listing_of(folder.child(pair["index"]).open("copy")):
        return pair["index"]
    raise FormatError(
        f"{folder.label} holds both {quoted(pair['single'])} and {quoted(pair['index'])}, which "
        "does not name it. One is left from another save. Delete that one, or open the other by "
        "name."
    )


def _is_interrupted(names: list[str]) -> bool:
    return any(name.startswith(".tensorkeep-") and name != locks.CLAIM for name in names)


def _is_distributed(names: list[str], options: OpenOptions) -> bool:
    kinds = {"safetensors": RANK_FILE, "pytorch": METADATA_FILE}
    patterns = [pattern for name, pattern in kinds.items() if options.format in (None, name)]
    found = any(pattern.fullmatch(name) for pattern in patterns for name in names)
    return found and options.stem is None and options.variant is None


def _asked_for(files: list[_File], options: OpenOptions) -> list[_File]:
    stem, variant = options.stem, options.variant
    if stem and variant:
        return [file for file in files if file.base == f"{stem}.{variant}"]
    if variant:
        return [file for file in files if file.base.endswith(f".{variant}")]
    if stem in _STEMS_WITH_VARIANTS:
        return [file for file in files if file.base.partition(".")[0] == stem]
    return [file for file in files if stem in (None, file.base)]


def _without_shards(folder: Location, files: list[_File]) -> list[_File]:
    """Leave out the files that an index stands for."""
    indexes = [file for file in files if file.kind == "index"]
    indexed = {(file.base, file.extension) for file in indexes}
    files = [f for f in files if f.kind == "index" or (f.base, f.extension) not in indexed]
    named: set[str] = set()
    if len(files) == len(indexes):
        return files
    for file in indexes:
        with suppress(FormatError):
            named.update(listing_of(folder.child(file.name).open("copy")))
    return [file for file in files if file.name not in named or file.kind == "index"]


def _by_content(folder: Location, files: list[_File], options: OpenOptions) -> list[_File]:
    """Where no name says so, the files that begin as checkpoints do: .pth.tar, .sft, .pkl, ..."""
    containers = {
        "safetensors": ["safetensors"],
        "pytorch": ["zip", "legacy", "pickle"],
        "numpy": ["zip", "npy"],
    }
    wanted = [
        c for name, group in containers.items() if options.format in (None, name) for c in group
    ]
    known = [extension for format in FORMATS for extension in format.extensions]
    files = [file for file in files if file.extension not in (*known, *_NEVER_WEIGHTS)]
    if len(files) > _MOST_SNIFFED:
        return []
    found = []
    for file in files:
        try:
            probe = None if file.kind == "index" else Probe(folder.child(file.name).open("copy"))
        except OSError as error:
            if error.errno in (errno.EISDIR, errno.ESPIPE, errno.ENOENT):
                continue
            raise
        if probe is None or (probe.container in wanted and probe.source.size > 8):
            found.append(file)
    return found


def check_not_unpacked(folder: Location, names: list[str]) -> None:
    if "data.pkl" in names and ("data" in names or "version" in names):
        raise FormatError(f"{folder.label} {sniff.UNPACKED}")


def _nothing(
    folder: Location, everything: list[str], others: list[str], options: OpenOptions
) -> Exception:
    holds = listed(everything, 8)
    message = f"No checkpoint is in this folder, which holds {holds}"
    parts = [name for name in everything if "." not in name]
    if others:
        asked = [
            f"{k} {quoted(v)}"
            for k, v in (("stem", options.stem), ("variant", options.variant))
            if v
        ]
        message = f"No checkpoint here has the {' and '.join(asked)}. There are {listed(others)}"
    elif _is_interrupted(everything):
        message = f"No checkpoint is in this folder. {_INTERRUPTED}"
    elif steps := [name for name in everything if re.fullmatch(r"step-\d{8,}", name)]:
        message = (
            f"This is a training run, with the steps {listed(steps[::-1], 3)}. Open one of those, "
            "or use tensorkeep.CheckpointManager"
        )
    elif "zero_to_fp32.py" in everything:
        message = f"This is a DeepSpeed run with no file `latest`. Open a step, of {listed(parts)}"
    elif "model_index.json" in everything:
        message = (
            "This is a diffusers pipeline, with a checkpoint for each component. Open the folder "
            f"of one, among {listed(parts)}"
        )
    elif {"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"} & set(everything):
        message = (
            "This is an orbax checkpoint, which only orbax reads. Restore it with that, and save "
            "the result with tensorkeep.save_tree"
        )
    elif any(name.endswith(".distcp") for name in everything):
        message = (
            "These .distcp files have no .metadata beside them, which alone says where their "
            "pieces belong. It is hidden, and written last: copy it too, or save again"
        )
    elif len(everything) == 1:
        with suppress(OSError, Error):
            inner = folder.child(everything[0])
            if "data.pkl" in inner.names():
                return FormatError(f"{inner.label} {sniff.UNPACKED}")
    return FileNotFoundError(errno.ENOENT, message, folder.label)
