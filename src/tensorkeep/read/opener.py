"""`open`, `load` and `loads`. Every reader but the commonest is imported when a file needs it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from tensorkeep.checkpoint import Checkpoint, contents_of
from tensorkeep.errors import Error, FormatError, quoted
from tensorkeep.format import sniff
from tensorkeep.format.dtypes import Array
from tensorkeep.read import arrays, safetensors
from tensorkeep.read.options import Options
from tensorkeep.storage.locate import locate
from tensorkeep.storage.location import Location
from tensorkeep.storage.source import MODES, Buffer, FileObject, Source
from tensorkeep.tensor.contents import Contents
from tensorkeep.tensor.derived import Copied, Verified

_FORMATS = {
    "safetensors": "a safetensors file",
    "pytorch": "a PyTorch file",
    "numpy": "a numpy file",
}
_ATTEMPTS = 50


class FlatSourceError(ValueError):
    """`root` was given for a source that has no nesting to pick from."""


def open(
    source: Any,
    *,
    mode: str = "view",
    format: str | None = None,
    root: Any = None,
    strict: bool = True,
    verify: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Open a checkpoint, reading only its header.

    source: a file, shard index or folder, by path or fsspec URL; bytes; a binary file object;
        a Checkpoint; or a mapping of arrays.
    mode: "view" gives read-only views of the mapped file, "writable" copy-on-write views, and
        "copy" arrays that own their memory.
    format: "safetensors", "pytorch" or "numpy" refuses the others. None picks by content.
    root: a key, or a tuple of keys, that picks a part of a nested PyTorch file.
    strict: False also opens files with unused bytes, NUL padding or names that share a range.
    verify: check each tensor against its recorded checksum when it is first read.
    storage_options: passed to fsspec for a URL.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be 'view', 'writable' or 'copy', not {quoted(mode)}.")
    if format is not None and format not in _FORMATS:
        raise ValueError(
            f"format must be 'safetensors', 'pytorch', 'numpy' or None, not {quoted(format)}."
        )
    keys = () if root is None else tuple(root) if isinstance(root, (tuple, list)) else (root,)
    options = Options(mode, format, keys, strict, verify)
    if isinstance(source, (str, os.PathLike)):
        contents = _read_location(locate(source, storage_options), options)
    elif isinstance(source, Mapping):
        _refuse_root(options, "A mapping")
        contents = contents_of(source) if isinstance(source, Checkpoint) else arrays.read(source)
        if mode != "view":
            contents = arrays.wrapped(contents, Copied)
    else:
        contents = _read_file(_as_source(source, mode), options)
    return Checkpoint(arrays.wrapped(contents, Verified) if verify else contents)


def open_contents(source: Any, **open_options: Any) -> Contents:
    return contents_of(open(source, **open_options))


def load(source: Any, **open_options: Any) -> dict[str, Array]:
    """Every tensor of `open(source, **open_options)`, as a dict. Tied names share memory."""
    return open_contents(source, **open_options).table.arrays()


def loads(data: Any, **open_options: Any) -> dict[str, Array]:
    """`load` for bytes. In the default mode the arrays are views of `data`."""
    if isinstance(data, (str, os.PathLike)):
        raise TypeError("loads takes the bytes of a file. For a path, use load.")
    return load(data, **open_options)


def _as_source(source: Any, mode: str) -> Source:
    try:
        view = memoryview(source)
    except TypeError:
        if hasattr(source, "read"):
            return FileObject(source, mode)
        raise TypeError(
            "A source is a path, a URL, bytes, a binary file object or a mapping of arrays, "
            f"not a {type(source).__name__}."
        ) from None
    return Buffer(view if view.c_contiguous else view.tobytes(), mode)


def _read_location(location: Location, options: Options) -> Contents:
    """Read a file, index or folder, and start again if a save replaces the index meanwhile."""
    for _ in range(_ATTEMPTS):
        file = location
        try:
            source = file.open(options.mode)
        except IsADirectoryError:
            from tensorkeep.read import folder

            file = folder.pick(location, options.format)
            try:
                source = file.open(options.mode)
            except FileNotFoundError:
                if folder.pick(location, options.format).path == file.path:
                    raise
                continue
        prefix = safetensors.prefix_of(source)
        container = sniff.container(prefix)
        if container != "index":
            return _read_container(source, options, prefix, container)
        from tensorkeep.read import shards

        # `source` holds the index open, so no new file can take its inode and pass for it.
        try:
            contents = shards.read(source, file.parent(), options, _read_file)
        except (Error, OSError):
            if source.is_current():
                raise
        else:
            if source.is_current():
                return contents
    raise Error(
        f"{location.label} was replaced {_ATTEMPTS} times while it was being opened. Try "
        "again later."
    )


def _read_file(source: Source, options: Options) -> Contents:
    prefix = safetensors.prefix_of(source)
    return _read_container(source, options, prefix, sniff.container(prefix))


def _read_container(
    source: Source, options: Options, prefix: bytes, container: str | None
) -> Contents:
    if container == "index":
        raise FormatError(
            f"{source.label} is JSON, not weights. If it is a shard index, open it by its "
            "own path, "
            "so that its shards can be found."
        )
    if container is None:
        mistake = sniff.mistake(prefix)
        if mistake:
            raise FormatError(f"{source.label} {mistake}")
        if options.format not in (None, "safetensors"):
            raise FormatError(
                f"{source.label} is not {_FORMATS[str(options.format)]}: it begins {prefix[:8]!r}."
            )
    if container in (None, "safetensors"):
        _accept("safetensors", source, options)
        return safetensors.read(source, options, prefix)
    from tensorkeep.read import numpy, pytorch
    from tensorkeep.storage import archive

    members = archive.members(source) if container == "zip" else None
    if container == "legacy" or (members and pytorch.find_folder(members) is not None):
        _accept("pytorch", source, options)
        return pytorch.read(source, options, members)
    _accept("numpy", source, options)
    return numpy.read(source, members)


def _accept(found: str, source: Source, options: Options) -> None:
    if options.format not in (None, found):
        raise FormatError(
            f"{source.label} is {_FORMATS[found]}, not {_FORMATS[str(options.format)]}. "
            "tensorkeep.open(path) reads it as what it is."
        )
    if found != "pytorch":
        _refuse_root(options, source.label)


def _refuse_root(options: Options, subject: str) -> None:
    if options.root:
        raise FlatSourceError(
            f"{subject} has flat names, and root= is for nested PyTorch files. Use select() "
            "instead."
        )
