"""A save's options, checked once, for `save`, `Writer`, `BackgroundSaver` and `update` alike."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypedDict, get_args

from tensorkeep.errors import advice, quoted, warn
from tensorkeep.format import index, records
from tensorkeep.read.opener import PathOrURL
from tensorkeep.storage.locating import locate
from tensorkeep.storage.location import Location
from tensorkeep.storage.sinks import FileSink
from tensorkeep.tensor.transfer import Progress
from tensorkeep.threads import checked_cap
from tensorkeep.write.aliasing import Dedup

if TYPE_CHECKING:
    from concurrent.futures import Executor

_DEDUPS = get_args(Dedup)
_UNITS = {"": 1, "K": 1000, "M": 1000**2, "G": 1000**3, "T": 1000**4}
_UNITS |= {"KI": 1 << 10, "MI": 1 << 20, "GI": 1 << 30, "TI": 1 << 40}


class Writable(Protocol):
    def write(self, data: bytes, /) -> Any: ...


Destination = PathOrURL | Writable


class SaveOptions(TypedDict, total=False):
    """The keyword arguments of `save`."""

    metadata: Mapping[str, str] | None
    dedup: Dedup
    max_shard_size: int | str | None
    checksums: bool | None
    durable: bool | None
    progress: Progress | None
    executor: Executor | None
    storage_options: Mapping[str, Any] | None
    stem: str | None
    variant: str | None
    group: Any
    threads: int | None


class Settings(NamedTuple):
    """What to write and how, wherever it goes."""

    metadata: dict[str, str] | None = None
    dedup: Dedup = "tied"
    shard_size: int | None = None  # None for one file; otherwise the destination is a folder
    checksums: bool | None = None  # None keeps them if a source has them
    durable: bool | None = None  # None syncs if the save replaces something
    progress: Progress | None = None
    executor: Executor | None = None
    stem: str | None = None
    variant: str | None = None
    threads: int | None = None


def settings_of(
    *,
    metadata: Mapping[str, str] | None = None,
    dedup: Dedup = "tied",
    max_shard_size: int | str | None = None,
    checksums: bool | None = None,
    durable: bool | None = None,
    progress: Progress | None = None,
    executor: Executor | None = None,
    stem: str | None = None,
    variant: str | None = None,
    threads: int | None = None,
) -> Settings:
    if dedup not in _DEDUPS:
        raise ValueError(f"dedup must be 'tied', 'views' or 'none', not {quoted(dedup)}.")
    size = None if max_shard_size is None else shard_bytes(max_shard_size)
    if stem is not None or variant is not None:
        index.Naming.checked(stem, variant)
        size = size or sys.maxsize
    fields = None if metadata is None else records.check_metadata(metadata)
    threads = checked_cap(threads)
    return Settings(
        fields, dedup, size, checksums, durable, progress, executor, stem, variant, threads
    )


def checked(dest: Any, options: Mapping[str, Any]) -> tuple[Location | FileSink, Settings]:
    """The destination and the settings for `SaveOptions`. A relative path is settled now."""
    own = dict(options)
    if not own.keys() <= SaveOptions.__optional_keys__:
        unknown = min(own.keys() - SaveOptions.__optional_keys__)
        raise TypeError(f"save() got an unexpected keyword argument {unknown!r}")
    group, storage_options = own.pop("group", None), own.pop("storage_options", None)
    settings = settings_of(**own)
    if settings.executor is not None and group is not None:
        raise ValueError("With group=, the ranks write the files. Pass no executor.")
    if isinstance(dest, (str, os.PathLike, Location)):
        target = locate(dest, storage_options)
        if settings.shard_size is not None and target.name.endswith(".safetensors"):
            warn(
                f"With {advice('max_shard_size, stem or variant', '--max-shard-size')}, the "
                f"destination is a folder, so {target.label} will be one, and other libraries will "
                "take it for a file. Leave .safetensors out of its name."
            )
        return target, settings
    if not hasattr(dest, "write"):
        raise TypeError(
            "The destination is a path, a URL or a binary file object, not a "
            f"{type(dest).__name__}. The tensors come first."
        )
    if settings.shard_size is not None:
        raise ValueError(
            "With max_shard_size, stem or variant, the destination is a folder, not a file object."
        )
    if settings.executor is not None or group is not None:
        raise ValueError(
            "Workers and ranks cannot write to a file object. Pass a path or a URL, or neither "
            "executor nor group."
        )
    return FileSink(dest), settings


def shard_bytes(size: int | str | None) -> int | None:
    if size is None:
        return None
    if isinstance(size, bool) or not (isinstance(size, str) or hasattr(size, "__index__")):
        raise TypeError(
            f"max_shard_size must be an int or a string such as '5GB', not {quoted(size)}."
        )
    found = re.fullmatch(r"(\d+)(?:\.(\d+))? *([KMGT]I?|)B?", str(size).strip().upper())
    if found:
        fraction = found[2] or ""
        nbytes = int(found[1] + fraction) * _UNITS[found[3]] // int(10 ** len(fraction))
        if nbytes:
            return nbytes
    raise ValueError(
        f"{advice('max_shard_size', '--max-shard-size')} must be a positive size such as 1000000, "
        f"'5GB' or '2GiB', not {quoted(size)}."
    )
