"""Where the pickle and the storages lie: in a zip archive, a legacy file or a bare pickle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...concurrency import DISTANT
from ...errors import FormatError, UnsupportedError
from ...header import limits
from ...messages import quoted, repair_advice
from ...storage.source import Source, prefetch, reading_from
from ...tensor.transfer import check
from .. import sniff
from ..archive import Member
from ..ndarrays import member_checksum
from . import script
from .pickles import Global, Persistent, Unpickler

# Class name without "Storage" -> torch's name for the dtype, and the bytes in one element.
_STORAGE_TYPES = {
    "Double": ("float64", 8),
    "Float": ("float32", 4),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "Untyped": ("uint8", 1),
    "Bool": ("bool", 1),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
    "QInt8": ("qint8", 1),
    "QUInt8": ("quint8", 1),
    "QInt32": ("qint32", 4),
    "QUInt4x2": ("quint4x2", 1),
    "QUInt2x4": ("quint2x4", 1),
}


class Storage(NamedTuple):
    """What a persistent id says."""

    key: str
    dtype: str
    itemsize: int
    numel: int
    first: int  # a legacy id may stand for a part of the storage
    length: int


class Container(NamedTuple):
    value: Any  # as the unpickler gave it
    big_endian: bool
    # The source that holds a storage, its start there, and how many bytes are really present.
    find: Callable[[Storage], tuple[Source, int, int] | None]
    pickle: Source  # in which its `Span`s lie
    steps: int  # that are left for the pickles within it
    script: script.Classes | None = None


def storage_of(reference: Any) -> Storage | None:
    match reference:
        case Persistent(
            id=("storage", Global(name=name), str() | int() as key, _, int(numel), *rest)
        ):
            kind = _STORAGE_TYPES.get(name.rpartition(".")[2].lstrip("_").removesuffix("Storage"))
            if kind is None or not 0 <= numel < 1 << 63 or not _is_short(key):
                return None
            match rest:
                case [] | [None]:
                    return Storage(str(key), *kind, numel, 0, numel)
                case [(_, int(first), int(length))] if 0 <= first <= first + length <= numel:
                    return Storage(str(key), *kind, numel, first, length)
    return None


def _is_short(key: str | int) -> bool:
    return (len(key) if isinstance(key, str) else key.bit_length()) <= limits.KEY_LENGTH // 4


def find_folder(members: dict[str, Member]) -> str:
    """The prefix of the archive's members, which torch takes from the file's first name."""
    pickles = [name for name in members if name.rpartition("/")[2] == "data.pkl"]
    return min(pickles, key=len).removesuffix("data.pkl")


def _unpickler(source: Source, steps: int = limits.PICKLE_STEPS) -> Unpickler:
    return Unpickler(source.pristine().read, source.size, source.label, steps)


def _check_end(source: Source, end: int, what: str, strict: bool) -> None:
    if strict and end < source.size:
        rest = source.read(end, min(source.size - end, sniff.PREFIX_BYTES))
        raise FormatError(
            f"{source.label} has {source.size - end:,} bytes after the end of its {what}, which "
            f"look like {sniff.resemblance(rest)}. "
            + repair_advice(f"to read the first {what} alone")
        )


def read_bare(source: Source, strict: bool) -> Container:
    unpickler = _unpickler(source)
    try:
        value = unpickler.load()
    except FormatError:
        if b"joblib" not in source.read(0, min(source.size, 1 << 16)):
            raise
        raise UnsupportedError(
            f"{source.label} is a joblib file. If you trust it, load it with joblib, and save the "
            "arrays from there."
        ) from None
    if any(map(storage_of, unpickler.persistents)):
        raise FormatError(f"{source.label} has no tensor data: its folder {sniff.UNPACKED}")
    _check_end(source, unpickler.position, "pickle", strict)
    return Container(value, False, lambda storage: None, source, unpickler.steps)


def read_zip(source: Source, members: dict[str, Member], verify: bool) -> Container:
    folder = find_folder(members)
    if sum(name.endswith("/data.pkl") for name in members) > 1:
        raise FormatError(f"{source.label} holds several PyTorch checkpoints. Zip each one alone.")
    order = members.get(f"{folder}byteorder")
    word = order.read(0, min(order.size, 16)) if order else b"little"
    if word not in (b"little", b"big"):
        raise FormatError(f"{source.label} gives its byte order as {word!r}. Download it again.")

    pickle = members[f"{folder}data.pkl"]
    if verify and (checksum := member_checksum(pickle, "data.pkl")):
        check([checksum])

    def find(storage: Storage) -> tuple[Source, int, int] | None:
        member = members.get(f"{folder}data/{storage.key}")
        return (member, 0, member.size) if member else None

    is_script = f"{folder}constants.pkl" in members
    classes = script.classes(members, folder, source.label) if is_script else None
    unpickler = _unpickler(pickle)
    return Container(unpickler.load(), word == b"big", find, pickle, unpickler.steps, classes)


def read_legacy(source: Source, strict: bool, steps: int = limits.PICKLE_STEPS) -> Container:
    unpickler = _unpickler(source, steps)
    magic, version, _, value, keys = (unpickler.load() for _ in range(5))
    if magic != sniff.LEGACY_MAGIC or version != 1001 or type(keys) is not list:
        raise FormatError(
            f"{source.label} begins like a PyTorch file but is not one. Download it again."
        )
    storages = {s.key: s for s in map(storage_of, reversed(unpickler.persistents)) if s}
    starts = {}
    position = unpickler.position
    # Each storage is its element count, then its data, which is little-endian on every machine.
    for key in keys:
        if not isinstance(key, (str, int)) or not _is_short(key) or str(key) not in storages:
            shown = quoted(key) if isinstance(key, str) else "with no name"
            raise FormatError(
                f"{source.label} lists a storage {shown} that no tensor describes. "
                "Download it again."
            )
        starts[str(key)] = position + 8
        position += 8 + storages[str(key)].numel * storages[str(key)].itemsize
    _check_end(source, position, "checkpoint", strict)
    counts = [
        (source.pristine(), start - 8, 8) for start in starts.values() if start <= source.size
    ]
    with reading_from(prefetch(counts if source.needs & DISTANT else [])):
        lengths = {at + 8: int.from_bytes(file.read(at, 8), "little") for file, at, _ in counts}

    def find(storage: Storage) -> tuple[Source, int, int] | None:
        start = starts.get(storage.key)
        if start is None or start > source.size:
            return None
        first = storages[storage.key]
        if lengths[start] != first.numel:
            return None
        return source, start, min(source.size - start, first.numel * first.itemsize)

    return Container(value, False, find, source, unpickler.steps)
