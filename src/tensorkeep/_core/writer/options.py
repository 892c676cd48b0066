"""A save's options, checked once, for `save`, `Writer`, `BackgroundSaver` and `update` alike."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypedDict, get_args

import numpy as np

from ..checkpoint import options_of
from ..concurrency import Ranks, checked_cap
from ..errors import warn
from ..header import codec, records
from ..header.dtypes import Array
from ..messages import advice, quoted, suggestion
from ..reader.opener import BytesLike, PathOrURL
from ..storage.locating import locate
from ..storage.location import Location
from ..storage.sinks import BufferSink, FileSink
from ..tensor.transfer import Progress

if TYPE_CHECKING:
    from concurrent.futures import Executor

Dedup = Literal["tied", "views", "none"]
_DEDUPS = get_args(Dedup)
_UNITS = {"": 1, "K": 1000, "M": 1000**2, "G": 1000**3, "T": 1000**4}
_UNITS |= {"KI": 1 << 10, "MI": 1 << 20, "GI": 1 << 30, "TI": 1 << 40}


class Writable(Protocol):
    def write(self, data: bytes, /) -> Any: ...


Make = Callable[[Ranks], Any]  # gives the tensors of a save; all the ranks call it together
Destination = PathOrURL | Writable | BytesLike | Array


class SaveKeywords(TypedDict, total=False):
    """The keyword arguments of `save`, for type checkers."""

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
    align: int


_KEYWORDS = sorted(SaveKeywords.__optional_keys__)


class SaveOptions(NamedTuple):
    """What a caller asked of a save. `save` says what each means."""

    metadata: Any = None
    dedup: Dedup = "tied"
    max_shard_size: Any = None  # once checked: None for one file, or else bytes, for a folder
    checksums: bool | None = None
    durable: bool | None = None
    progress: Progress | None = None
    executor: Executor | None = None
    storage_options: Mapping[str, Any] | None = None
    stem: str | None = None
    variant: str | None = None
    group: Any = None
    threads: int | None = None
    align: int = 8
    unknown: str | None = None  # a wrong keyword, which must raise where every rank hears of it

    @staticmethod
    def of(keywords: Mapping[str, Any]) -> SaveOptions:
        known = {key: value for key, value in keywords.items() if key in _KEYWORDS}
        return SaveOptions(**known, unknown=min(keywords.keys() - known.keys(), default=None))

    def checked(self, tensors: object = None) -> SaveOptions:
        """These options in their plain form. A Checkpoint as `tensors` lends them its threads."""
        if self.unknown is not None:
            near = suggestion(self.unknown, _KEYWORDS)
            raise TypeError(f"There is no keyword argument {quoted(self.unknown)}.{near}")
        if self.dedup not in _DEDUPS:
            raise ValueError(f"dedup must be 'tied', 'views' or 'none', not {quoted(self.dedup)}.")
        if self.executor is not None and self.group is not None:
            raise ValueError("With group=, the ranks write the files. Pass no executor.")
        codec.checked_align(self.align)
        size, metadata = shard_bytes(self.max_shard_size), self.metadata
        if self.stem is not None or self.variant is not None:
            from ..header.index import Naming

            Naming.checked(self.stem, self.variant)
            size = size or sys.maxsize
        if metadata is not None:
            metadata = records.check_metadata(metadata)
        threads = checked_cap(self.threads) or options_of(tensors).threads
        if size is None and metadata is None and threads is None:
            return self
        return self._replace(max_shard_size=size, metadata=metadata, threads=threads)


def destination(dest: Any, options: SaveOptions) -> Location | FileSink:
    """Where a save with these checked options goes. A relative path is settled now."""
    if isinstance(dest, (str, os.PathLike, Location)):
        target = locate(dest, options.storage_options)
        if options.max_shard_size is not None and target.name.endswith(".safetensors"):
            warn(
                f"With {advice('max_shard_size, stem or variant', '--max-shard-size')}, the "
                f"destination is a folder, so {target.label} will be one, and other libraries will "
                "take it for a file. Leave .safetensors out of its name."
            )
        return target
    sink = FileSink(dest) if hasattr(dest, "write") else BufferSink(_memory_of(dest))
    if options.max_shard_size is not None:
        raise ValueError(
            "With max_shard_size, stem or variant, the destination is a folder, not a file object."
        )
    if options.executor is not None or options.group is not None:
        raise ValueError(
            "Workers and ranks cannot write to a file object. Pass a path or a URL, or neither "
            "executor nor group."
        )
    return sink


def _memory_of(dest: Any) -> Array:
    try:
        view = memoryview(dest)
    except (TypeError, ValueError):
        raise TypeError(
            "The destination is a path, a URL, a binary file object or a writable buffer, not a "
            f"{type(dest).__name__}. The tensors come first."
        ) from None
    if view.readonly or not view.c_contiguous:
        raise TypeError("A buffer to save into must be writable and contiguous, as a bytearray is.")
    return np.frombuffer(view, np.uint8)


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
