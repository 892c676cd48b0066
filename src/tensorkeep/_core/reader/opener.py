"""`open`, `load` and `loads`."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

from ..checkpoint import Checkpoint, contents_of, load_all, options_of
from ..concurrency import capped
from ..errors import Error, FormatError, public, redirecting
from ..header.dtypes import Array
from ..messages import advice, quoted, suggestion
from ..options import (
    FormatName,
    FrameworkName,
    OpenKeywords,
    OpenOptions,
    Root,
    SourceKeywords,
)
from ..storage.local_sources import FileObject, can_seek, label_of
from ..storage.locating import locate
from ..storage.location import Location
from ..storage.source import Buffer, Mode, Source, one_version
from ..tensor.contents import Contents
from ..tensor.transfer import Progress
from .formats import open_file, read_probed, read_source
from .sniff import Probe

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Readable(Protocol):
    def read(self, size: int = ..., /) -> bytes: ...


class BytesLike(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


PathOrURL = str | os.PathLike[str]
Openable = PathOrURL | bytes | bytearray | BytesLike | Array | Readable | Mapping[str, Any]
_ATTEMPTS = 200


@overload
def open(source: Checkpoint[Any], **options: Unpack[OpenKeywords]) -> Checkpoint[Any]: ...
@overload
def open(
    source: Openable,
    *,
    framework: Literal["numpy"] | None = None,
    **options: Unpack[SourceKeywords],
) -> Checkpoint[Array]: ...
@overload
def open(source: Openable, **options: Unpack[OpenKeywords]) -> Checkpoint[Any]: ...
@public
def open(
    source: Openable,
    *,
    mode: Mode | None = None,
    format: FormatName | None = None,
    root: Root = None,
    verify: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    framework: FrameworkName | None = None,
    device: Any = None,
    stem: str | None = None,
    variant: str | None = None,
    threads: int | None = None,
    repair: bool = False,
) -> Checkpoint[Any]:
    """Open a checkpoint lazily. Only its headers are read.

    Parameters
    ----------
    source : path, URL, bytes, file object or mapping
        The path or fsspec URL of a file, a shard index or a folder; a bytes-like object; a binary
        file object, which is read from its first byte; a Checkpoint; or a mapping of arrays. A
        relative path keeps the meaning that it had at this call.
    mode : {"view", "writable", "copy"}, optional
        "view" gives read-only views of the memory-mapped file, "writable" copy-on-write views, and
        "copy" arrays that own their memory. Where a file cannot be mapped, the first two give
        copies, which are read-only for "view". torch has no read-only tensors, so there "view"
        means "writable". The default is "view", except that `load` and `load_tree` then copy from
        PyTorch and numpy files, whose own writers overwrite a file in place.
    format : {"safetensors", "pytorch", "numpy"}, optional
        Refuse files of the other formats. By default the content decides.
    root : str, int or tuple, optional
        A key, a tuple of keys or a dotted path that picks one part of a PyTorch file or a saved
        tree.
    verify : bool, optional
        Whether to check each tensor against its recorded checksum, or its zip CRC, when it is first
        read. True by default. A file with none is read unchecked, and a Checkpoint that was opened
        with False stays unchecked unless you pass True.
    storage_options : dict, optional
        Passed to fsspec for a URL.
    framework : {"numpy", "torch", "jax", "cupy"}, optional
        The kind of tensor that reads give. The default is numpy, or a Checkpoint's own. Transforms
        keep it.
    device : optional
        Where that framework puts the tensors, such as "cuda:0".
    stem, variant : str, optional
        Which of a folder's checkpoints to open, as in `stem.variant.safetensors`.
    threads : int, optional
        The most threads that a read may use. The default is one for each core, at least 4 for a
        disk, and 32 for an object store.
    repair : bool
        Accept what sloppy writers leave: bytes between or after tensors, NUL padding, two names on
        one range of bytes, and metadata that is not text. Leave out a tensor that an index lists
        and no shard holds, or whose dtype is unknown. Read ties and plain values that fail their
        checksum, with a warning. Tensors that overlap or lie outside the file are never accepted.

    Returns
    -------
    Checkpoint
        A mapping from names to tensors, each of which is read when it is asked for.

    Raises
    ------
    FormatError
        If the file is not valid or is past a limit, or a folder holds several checkpoints.
    UnsupportedError
        If the file holds a record from a later release.
    KeyError
        If `root` is not in the file. The message lists the keys that are.
    OSError
        If the file cannot be read, or a folder holds no checkpoint.

    Examples
    --------
    >>> _ = tk.save({"w": np.ones((2, 3), "float32")}, "model.safetensors")
    >>> with tk.open("model.safetensors") as ckpt:
    ...     print(list(ckpt), ckpt.infos["w"].shape, ckpt["w"].sum())
    ['w'] (2, 3) 6.0
    """
    options = OpenOptions(
        mode, format, root, repair, verify, stem, variant, framework, device, threads
    )
    return _open(source, options, storage_options)


def _open(source: Any, options: OpenOptions, storage_options: Any) -> Checkpoint[Any]:
    options.check(options_of(source))
    copy, verify = False, options.verify
    if isinstance(source, (str, os.PathLike, Location)):
        location = locate(source, storage_options)
        if options.threads is None and not location.needs:
            contents = read_location(location, options)
        else:
            with capped(options.threads), one_version():
                contents = read_location(location, options)
    elif options.stem is not None or options.variant is not None:
        raise ValueError(_NOT_A_FOLDER.format("This source"))
    elif isinstance(source, Mapping):
        contents = contents_of(source) if isinstance(source, Checkpoint) else _of_arrays(source)
        copy, verify = options.wants_own_memory, bool(verify)
    else:
        options.views_foreign = True  # no other program will write over a caller's bytes
        data = _as_source(source, options)
        if isinstance(data, (Buffer, FileObject)):
            contents = read_source(data, options)
        else:
            from . import streams

            contents = streams.read(data, options)
        contents = _checked_for_delta(contents, data.label, options)
    if (
        options.root
        and contents.delta is None
        and (isinstance(source, Mapping) or not contents.is_rooted)
    ):
        from .subtree import subtree

        contents = subtree(contents, options.root, contents.label)
    if verify is None:
        # A delta has a CRC of each block of its result, which stands in for its own checksums.
        verify = (contents.has_checksums or contents.is_foreign) and contents.delta is None
    return Checkpoint(contents.guarded(copy, verify) if copy or verify else contents, options)


def _of_arrays(values: Mapping[str, Any]) -> Contents:
    from . import arrays

    return arrays.read(values)


_NOT_A_FOLDER = "{} is not a folder, and a stem or a variant picks among a folder's checkpoints."


def _checked_for_delta(contents: Contents, label: str, options: OpenOptions) -> Contents:
    contents.label = label
    if contents.delta is None or options.allows_delta:
        return contents
    raise FormatError(
        f"{label} is a delta, which holds only the changes to another checkpoint. Apply it with "
        + advice(
            "tensorkeep.open(base).adapt(tensorkeep.adapters.delta(path)), or to a live model "
            "with tensorkeep.apply_delta(model, path).",
            "`tensorkeep convert BASE OUT --delta DELTA`.",
        )
    )


def open_with(source: Any, keywords: Mapping[str, Any], **ours: Any) -> Checkpoint[Any]:
    """As `open`, with a caller's `keywords` and some private fields of `OpenOptions`."""
    if not keywords:
        return _open(source, OpenOptions(**ours), None)
    if unknown := keywords.keys() - OpenKeywords.__optional_keys__:
        name = min(unknown)
        known = sorted(OpenKeywords.__optional_keys__)
        raise TypeError(f"There is no keyword argument {quoted(name)}.{suggestion(name, known)}")
    fields = {key: value for key, value in keywords.items() if key != "storage_options"}
    return _open(source, OpenOptions(**fields, **ours), keywords.get("storage_options"))


def open_contents(source: Openable, **open_options: Unpack[OpenKeywords]) -> Contents:
    return contents_of(open(source, **open_options))


def open_plainly(source: Openable, caller: str) -> Contents:
    """For a function that takes none of `open`'s options, which an error may recommend."""
    way_out = f"{caller} has no such option: pass it to tensorkeep.open, and give it the result."
    with redirecting("(repair|stem)=", way_out):
        return open_contents(source)


@overload
def load(
    source: Checkpoint[Any],
    *,
    progress: Progress | None = None,
    **open_options: Unpack[OpenKeywords],
) -> dict[str, Any]: ...
@overload
def load(
    source: Openable,
    *,
    progress: Progress | None = None,
    framework: Literal["numpy"] | None = None,
    **open_options: Unpack[SourceKeywords],
) -> dict[str, Array]: ...
@overload
def load(
    source: Openable, *, progress: Progress | None = None, **open_options: Unpack[OpenKeywords]
) -> dict[str, Any]: ...
@public
def load(
    source: Openable, *, progress: Progress | None = None, **open_options: Any
) -> dict[str, Any]:
    """Load every tensor of a checkpoint into a dict.

    Parameters
    ----------
    source : path, URL, bytes, file object or mapping
        Anything that `open` takes. Also a stream that cannot seek, if it holds safetensors, which
        is read from where it stands to the end of that file. Also the URL of a server with no
        ranges, whose file waits in the temporary folder.
    progress : callable, optional
        Called with `(done_bytes, total_bytes)`, in the calling thread. Raise in it to cancel.
    **open_options
        The options of `open`: `mode`, `format`, `root`, `verify`, `repair`, `storage_options`,
        `framework`, `device`, `stem`, `variant` and `threads`.

    Returns
    -------
    dict
        The tensors by name. By default they are read-only numpy arrays: views of a safetensors
        file, and copies from any other. Tied names share memory in every mode.

    Raises
    ------
    FormatError, OSError
        As `open` does.
    ChecksumError
        If a tensor fails its recorded checksum.
    UnsupportedError
        If a tensor cannot be read, or the framework lacks its dtype or would narrow it.

    Examples
    --------
    >>> _ = tk.save({"w": np.arange(3)}, "model.safetensors")
    >>> tk.load("model.safetensors")["w"].tolist()
    [0, 1, 2]
    """
    return load_all(open_with(source, open_options, streams="hold"), progress)


@overload
def loads(
    data: BytesLike | Array,
    *,
    framework: Literal["numpy"] | None = None,
    **open_options: Unpack[SourceKeywords],
) -> dict[str, Array]: ...
@overload
def loads(data: BytesLike | Array, **open_options: Unpack[OpenKeywords]) -> dict[str, Any]: ...
@public
def loads(data: BytesLike | Array, **open_options: Any) -> dict[str, Any]:
    """Load every tensor from the bytes of a file.

    Parameters
    ----------
    data : bytes-like
        A whole file. In the default mode, the arrays are views of it.
    **open_options
        The options of `open`: `mode`, `format`, `root`, `verify`, `repair`, `storage_options`,
        `framework`, `device`, `stem`, `variant` and `threads`.

    Returns
    -------
    dict
        The tensors by name.

    Raises
    ------
    FormatError
        If the bytes are not a valid file.
    TypeError
        If `data` is a path. Use `load` for that.

    Examples
    --------
    >>> tk.loads(tk.dumps({"w": np.arange(3)}))["w"].tolist()
    [0, 1, 2]
    """
    if isinstance(data, (str, os.PathLike)):
        raise TypeError("loads takes the bytes of a file. For a path, use load.")
    return load(data, **open_options)


@public
def iter_load(stream: Readable, **open_options: Unpack[OpenKeywords]) -> Iterator[tuple[str, Any]]:
    """Load a safetensors file from a stream, and give each tensor as soon as it has come.

    It holds one tensor at a time, and allocates only as bytes arrive. It reads no byte past the
    file's end, so files can follow each other on one pipe or socket.

    Parameters
    ----------
    stream : binary file object
        Anything with a blocking `read`. It is read from where it stands.
    **open_options
        These options of `open`: `mode`, `root`, `verify`, `repair`, `framework`, `device` and
        `threads`.

    Yields
    ------
    tuple
        A name and its tensor, in file order. A tensor's aliases follow it, and share its memory.

    Raises
    ------
    FormatError
        If the stream is not a valid safetensors file, or ends early.
    ChecksumError
        In place of a tensor that fails its recorded checksum.

    Examples
    --------
    >>> import io
    >>> stream = io.BytesIO(tk.dumps({"a": np.ones(2)}) + tk.dumps({"b": np.zeros(3)}))
    >>> [name for name, _ in tk.iter_load(stream)], [name for name, _ in tk.iter_load(stream)]
    (['a'], ['b'])
    """
    from ..storage.incoming import Incoming
    from . import streams

    if not hasattr(stream, "read"):
        raise TypeError(
            f"iter_load takes a binary stream, not a {type(stream).__name__}. For other sources, "
            "use tensorkeep.open(source).items()."
        )
    source = Incoming(stream)
    return streams.each_tensor(source, lambda: open_with(source, open_options, streams="once"))


def _as_source(source: Any, options: OpenOptions) -> Any:
    if isinstance(source, Source):
        return source
    try:
        view = memoryview(source)
    except TypeError:
        if hasattr(source, "read"):
            return _of_file_object(source, options)
        raise TypeError(
            "A source is a path, a URL, bytes, a binary file object or a mapping of arrays, "
            f"not a {type(source).__name__}."
        ) from None
    return Buffer(view if view.c_contiguous else view.tobytes(), options.mode)


def _of_file_object(file: Any, options: OpenOptions) -> Source:
    if can_seek(file):
        return FileObject(file, options.mode)
    if not options.streams:
        raise ValueError(
            f"{label_of(file)} cannot seek, so it can be read only once, in order. Give it to "
            "tensorkeep.load or iter_load."
        )
    from ..storage.incoming import Incoming

    return Incoming(file)


def read_location(location: Location, options: OpenOptions) -> Contents:
    """Read a file, index or folder, and start again if a save changes the folder meanwhile."""
    failed_on = None
    for _ in range(_ATTEMPTS):
        try:
            source = open_file(location, options)
        except IsADirectoryError:
            names = sorted(location.names())
            try:
                contents = _read_folder(location, names, options)
            except (FormatError, FileNotFoundError):
                # A listing is not atomic, and a folder may even change back between two.
                if failed_on == (names, location.changed_at()):
                    raise
                failed_on = names, location.changed_at()
                continue
        else:
            if options.stem is not None or options.variant is not None:
                raise ValueError(_NOT_A_FOLDER.format(location.label))
            contents = _read_file(source, location, options)
        if contents is not None:
            return _checked_for_delta(contents, location.label, options)
    raise Error(
        f"{location.label} was replaced {_ATTEMPTS} times while it was being opened. Try again "
        "later."
    )


def _read_folder(location: Location, names: list[str], options: OpenOptions) -> Contents | None:
    from ..header import index
    from . import folder

    index.Naming.checked(options.stem, options.variant)
    folder.check_not_unpacked(location, names)
    if trainers := _read_trainers_folder(location, names, options):
        return trainers
    name = folder.pick(location, names, options)
    if name is None:
        from . import distributed

        return distributed.read(location, names, options)
    file = location.child(name)
    try:
        source = open_file(file, options)
    except IsADirectoryError:
        raise IsADirectoryError(
            errno.EISDIR, "This is a folder with the name of a file. Open it by name", file.label
        ) from None
    contents = _read_file(source, file, options)
    if (
        contents
        and contents.nesting
        and not (contents.table or contents.nesting.record or options.root)
    ):
        raise FormatError(
            f"{location.label} holds no weights: {file.label} has no tensors. To read its plain "
            "values, open it by name."
        )
    return contents


def _read_trainers_folder(
    location: Location, names: list[str], options: OpenOptions
) -> Contents | None:
    """None unless the weights are in a PyTorch file for each rank."""
    from . import folder

    if options.stem or options.variant or options.format not in (None, "pytorch"):
        return None
    if files := folder.rank_saves(names):
        from . import rank_files

        return rank_files.read(location, files, names, options)
    if not (folder.is_deepspeed_run(names) or folder.is_deepspeed_step(names)):
        return None
    from . import deepspeed

    if not folder.is_deepspeed_step(names):
        step = deepspeed.latest_step(location)
        if step is None or not folder.is_deepspeed_step(names := sorted(step.names())):
            return None
        location = step
    return deepspeed.read(location, names, options)


def _read_file(source: Source, file: Location, options: OpenOptions) -> Contents | None:
    """None if it is an index that was replaced before its shards were open."""
    probe = Probe(source)
    # By its name too, or an upload that is JSON could give the tensors of its neighbours.
    if probe.container != "index" or not file.name.lower().endswith(".json"):
        contents = read_probed(probe, options)
        contents.file = file
        return contents
    from . import shards

    # `source` holds the index open, so no new file can take its inode and pass for it.
    try:
        contents = shards.read(source, file.parent(), options)
    except (Error, FileNotFoundError):
        if source.is_current():
            raise
        return None
    contents.file = file
    return contents if source.is_current() else None
