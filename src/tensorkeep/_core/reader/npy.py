"""numpy's .npy and .npz files."""

from __future__ import annotations

import ast
import re
from typing import Any, NamedTuple

import numpy as np

from ..errors import FormatError
from ..header import dtypes
from ..header.dtypes import Shape, Spec
from ..header.skeleton import Slot
from ..messages import listed, quoted, repair_advice
from ..options import OpenOptions
from ..storage.source import Source, Window, prefetch, reading_from
from ..tensor.base import Tensor, Unreadable
from ..tensor.contents import Contents, Origin
from ..tensor.nesting import Nesting
from ..tensor.table import Entry, Table
from . import sniff
from .ndarrays import member_checksum, stored
from .sniff import Probe

_HEADER_BYTES = 10_000  # numpy's own limit
_USUAL_HEADER = 256


def read(probe: Probe, options: OpenOptions, origin: Origin) -> Contents:
    source, members = probe.source, probe.members
    files: dict[str, Source] = {"tensor": source}
    if members is not None:
        _check_is_npz(list(members), source.label)
        files = {name.removesuffix(".npy"): member for name, member in members.items()}
    heads = [r for file in files.values() for r in file.requests(0, min(file.size, _USUAL_HEADER))]
    with reading_from(prefetch(heads)):
        headers = {name: _header(file, name) for name, file in files.items()}
    entries: dict[str, Entry] = {}
    tree: dict[str, Any] = {}
    is_nested = False
    for name, file in files.items():
        arrays: dict[str, Entry] = {}
        if headers[name].descr.lstrip("|") == "O":
            tree[name], arrays = _objects(
                file, headers[name].start, name if members else None, options
            )
        is_nested = is_nested or bool(arrays)
        if not arrays:
            tree[name], arrays = (
                Slot(name),
                {name: Entry(_tensor(file, name, headers[name], options), name)},
            )
        if clash := arrays.keys() & entries.keys():
            raise FormatError(f"{source.label} holds two arrays with the name {listed(clash)}.")
        entries |= arrays
    root = tree if members else tree["tensor"]
    nesting = Nesting(lambda: root, None) if is_nested else None
    return Contents(Table.of(entries), {}, origin, nesting)


def _check_is_npz(names: list[str], label: str) -> None:
    other = [name for name in names if not name.endswith(".npy")]
    if "model.weights.h5" in names:
        raise FormatError(
            f"{label} is a Keras model, whose weights are HDF5. Load it with keras, and save "
            "{variable.path: variable.numpy() for variable in model.weights}."
        )
    if other:
        weights = [n for n in names if n.lower().endswith(sniff.EXTENSIONS)]
        raise FormatError(
            f"{label} is a zip archive, but neither a PyTorch file nor an .npz: it holds "
            f"{listed(other, 3)}. "
            + ("Unpack it and open the checkpoint inside." if weights else "None is a checkpoint.")
        )


def _objects(
    file: Source, start: int, path: str | None, options: OpenOptions
) -> tuple[Any, dict[str, Entry]]:
    """The arrays within an array of objects, which is a pickle."""
    from .pytorch import containers, state

    pickle = Window(file, start, file.size - start)
    try:
        return state.describe(pickle, containers.read_bare(pickle, options.strict), (), path)[:2]
    except FormatError:
        if path is None:
            raise
        return None, {}  # it is listed as unreadable, and the archive's other arrays can be read


class _Header(NamedTuple):
    descr: str
    is_fortran: bool
    shape: Shape
    start: int  # of the data


def _damaged(file: Source, name: str, problem: str) -> FormatError:
    return FormatError(f"{file.label}: array {quoted(name)} {problem}. Download or save it again.")


def _header(file: Source, name: str) -> _Header:
    prefix = file.read(0, min(12, file.size))
    if prefix[:7] not in (b"\x93NUMPY\1", b"\x93NUMPY\2", b"\x93NUMPY\3"):
        raise _damaged(file, name, "does not begin as an .npy file does")
    at = 10 if prefix[6] == 1 else 12
    size = int.from_bytes(prefix[8:at], "little")
    if at + size > file.size or size > _HEADER_BYTES:
        problem = f"is cut short, or has a header past the limit of {_HEADER_BYTES:,} bytes"
        raise _damaged(file, name, problem)
    text = file.read(at, size).decode("latin1")
    try:
        # A Python literal, which is parsed and not run. Python 2 put an L after long integers.
        # The rest is left out, or the parser would warn of escapes and of the likes of "1if".
        text = re.sub(r"(?<=\d)L\b", "", text.replace("\\", "").strip())
        if re.search(r"\b\d+\.?[a-z]", re.sub(r"'[^']*'|\"[^\"]*\"|0[xob]\w+", "", text)):
            raise ValueError
        fields = ast.literal_eval(text)
        descr, is_fortran, shape = fields["descr"], fields["fortran_order"], fields["shape"]
        if type(is_fortran) is not bool or type(shape) is not tuple:
            raise ValueError
    except (SyntaxError, ValueError, TypeError, LookupError, MemoryError, RecursionError):
        raise _damaged(file, name, "has a header that cannot be read") from None
    return _Header(descr if isinstance(descr, str) else "structured", is_fortran, shape, at + size)


def _element(descr: str) -> dtypes.DType | None:
    code = descr.lstrip("<>|=")
    if code == "V2":  # numpy records only the width of ml_dtypes' types, and one is this wide
        return dtypes.BY_CODE["BF16"]
    try:
        found = (
            dtypes.find(np.dtype(code))
            if re.fullmatch(r"\?|[b-zB-Z][a-z_]*\d{0,3}", code)
            else None
        )
    except TypeError:
        return None
    return found if found and found.bits >= 8 else None


def _tensor(file: Source, name: str, header: _Header, options: OpenOptions) -> Tensor:
    descr, start = header.descr, header.start
    element = _element(descr)
    if problem := dtypes.shape_problem(header.shape, element or dtypes.UNSUPPORTED):
        raise _damaged(file, name, problem)
    if element is None:
        why = {
            "V1": "which numpy writes for every float8 alike. Read it with numpy, and view it as "
            "the one that it is",
            "O": "a pickle with no arrays in its dicts and lists. If you trust it, read it with "
            "np.load(allow_pickle=True)",
        }.get(descr.lstrip("<>|="), "which safetensors cannot hold")
        return Unreadable(
            f"{file.label}: array {quoted(name)} has the dtype {quoted(descr)}, {why}."
        )
    spec = Spec(element, header.shape)
    extra = file.size - start - spec.nbytes
    if extra < 0:
        takes = f"{spec} takes {spec.nbytes:,} bytes, and there are {file.size - start:,}"
        raise _damaged(file, name, f"is cut short: {takes}")
    if extra and options.strict:
        rest = file.read(file.size - extra, min(extra, sniff.PREFIX_BYTES))
        raise FormatError(
            f"{file.label}: array {quoted(name)} has bytes after its end, {extra:,} that look like "
            f"{sniff.resemblance(rest)}. " + repair_advice("to read the first array alone")
        )
    return stored(file, start, spec, descr, header.is_fortran, member_checksum(file, name))
