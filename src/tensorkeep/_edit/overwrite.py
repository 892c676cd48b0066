"""`update(in_place=True)`: overwrites tensors where they lie in their files."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from itertools import accumulate

from .._core.header import codec, records
from .._core.header.compact import NBYTES
from .._core.header.dtypes import Spec
from .._core.messages import quoted
from .._core.storage import kernel
from .._core.storage.local_sources import BINARY, FileObject, LocalFile
from .._core.storage.sinks import Descriptor, FileSink
from .._core.storage.source import CHUNK_BYTES
from .._core.tensor.stored import Stored
from .._core.tensor.table import Table
from .._core.tensor.transfer import Meter, transfer
from .._core.writer.emitting import IntoSink
from .._core.writer.intake import Watch
from .._core.writer.options import SaveOptions
from .._core.writer.writing import SaveResult
from .changing import SavedFile, check_current, replaced


def overwrite(
    new: Table, homes: Mapping[str, SavedFile], aliases: dict[str, str], options: SaveOptions
) -> SaveResult:
    """`homes` has the file that counts for each name of the checkpoint."""
    shared = {*aliases, *aliases.values()}
    names: dict[str, set[str]] = {}  # by file
    for name, spec in zip(new, new.specs, strict=True):
        _check(name, spec, homes.get(name), name in shared)
        names.setdefault(homes[name].name, set()).add(name)
    files = [homes[min(group)] for _, group in sorted(names.items())]
    hashed = any(records.CHECKSUMS in file.metadata for file in files)
    *starts, total = accumulate(map(NBYTES, new.specs), initial=0)
    folder = files[0].location.parent().path if files else None
    # The values may be views of the very bytes that they replace, so all are read first. Progress
    # is for that part: a callback that raised later would leave the file half written.
    with tempfile.SpooledTemporaryFile(4 * CHUNK_BYTES, dir=folder, prefix=".tensorkeep-") as spool:
        watch = Watch([new])
        found = transfer(new, IntoSink(FileSink(spool), 0), Meter(options.progress, total), hashed)
        digests, start_of = dict(zip(new, found, strict=False)), dict(zip(new, starts, strict=True))
        heads = [_header_with(file, names[file.name], digests) for file in files]
        watch.check()
        check_current([file.source for file in files])
        source = FileObject(spool, "copy")
        for file, head in zip(files, heads, strict=True):
            places = zip(file.header.names, file.header.specs, file.header.begins, strict=True)
            parts = {
                file.header.data_start + begin: Stored(source, start_of[name], spec)
                for name, spec, begin in places
                if name in names[file.name] and spec.size
            }
            _write(file, parts, head, bool(options.durable))
    sizes = [file.source.size for file in files]
    return SaveResult([str(file.location) for file in files], sum(sizes), aliases)


def _write(file: SavedFile, parts: Mapping[int, Stored], head: bytes, durable: bool) -> None:
    assert isinstance(file.source, LocalFile)
    fd = os.open(file.location.path, os.O_WRONLY | BINARY)
    try:
        if not file.source.is_same(os.fstat(fd)):
            raise replaced(file.source)
        sink = Descriptor(fd)
        for position, tensor in parts.items():
            transfer(Table.of_tensors({"": tensor}), IntoSink(sink, position))
        sink.write(0, [head])
        if durable:
            kernel.sync(fd)
    finally:
        os.close(fd)


def _check(name: str, spec: Spec, file: SavedFile | None, is_shared: bool) -> None:
    old = file and file.table[name].tensor.spec
    if file is None:
        problem = "is not in the checkpoint"
    elif old != spec:
        problem = f"is {old} there, and {spec} here"
    elif is_shared:
        problem = "shares its bytes with another name, which would change too"
    elif not isinstance(file.source, LocalFile):
        problem = "is not in a local file"
    elif os.path.islink(file.location.path) or file.source.status.st_nlink > 1:
        problem = f"is in {file.location.label}, which is a link to a file that others may share"
    else:
        return
    raise ValueError(
        f"Tensor {quoted(name)} {problem}, so it cannot be overwritten where it lies. Leave out "
        "in_place=True."
    )


def _header_with(file: SavedFile, names: set[str], digests: Mapping[str, str]) -> bytes:
    """The file's first bytes with new checksums for `names`, or nothing if it records none."""
    if records.CHECKSUMS not in file.metadata:
        return b""
    label = file.location.label
    old, fields = records.decode(records.CHECKSUMS, file.metadata[records.CHECKSUMS], label)
    covered = {key: fields[key] for key in fields.keys() & {records.COVERED}}
    record = records.encode(records.CHECKSUMS, old | {n: digests[n] for n in names}, 1, covered)
    metadata = file.metadata | {records.CHECKSUMS: record}
    text = codec.encode(file.header.names, file.header.specs, metadata)[8:].rstrip()
    size = file.header.data_start - 8
    if len(text) > size:
        raise ValueError(
            f"The header of {label} has no room for the checksums. Leave out in_place=True."
        )
    return size.to_bytes(8, "little") + text.ljust(size)
