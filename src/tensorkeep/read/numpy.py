"""numpy's .npy and .npz files."""

from __future__ import annotations

import re

from tensorkeep.errors import FormatError, quoted
from tensorkeep.format import dtypes
from tensorkeep.format.dtypes import Spec
from tensorkeep.format.strides import c_strides
from tensorkeep.read.formats import Options, Probe, read_source
from tensorkeep.storage import archive
from tensorkeep.storage.source import Source, read_ahead, staging
from tensorkeep.tensor.base import Tensor, Unreadable
from tensorkeep.tensor.checksum import Checksum
from tensorkeep.tensor.contents import Contents, Origin
from tensorkeep.tensor.stored import SWAP, Stored
from tensorkeep.tensor.table import Table

_HEADER_BYTES = 10_000  # numpy's own limit
_USUAL_HEADER = 256
_BY_TYPESTR = {
    d.numpy.str[1:]: d for d in dtypes.BY_CODE.values() if d.numpy.type.__module__ == "numpy"
}


def read(probe: Probe, options: Options) -> Contents:
    source, members = probe.source, probe.members
    files: dict[str, Source] = {"tensor": source}
    if members is not None:
        other = [name for name in members if not name.endswith(".npy")]
        if other:
            raise FormatError(
                f"{source.label} is a zip archive, but neither a PyTorch file nor an .npz: it "
                f"holds {quoted(other[0])}. Unpack it and open the checkpoint inside."
            )
        files = {name.removesuffix(".npy"): member for name, member in members.items()}
    heads = [r for file in files.values() for r in file.requests(0, min(file.size, _USUAL_HEADER))]
    with staging(read_ahead(heads)):
        table = Table.of_tensors({name: _tensor(file, name) for name, file in files.items()})
    return Contents(table, {}, Origin(read_source, (source, options)))


def dtype_of(typestr: str) -> dtypes.DType | None:
    """The type of a string such as "<f4", or "<.bfloat16" for one that goes by its name."""
    code = typestr.lstrip("<>|=")
    return dtypes.BY_NAME.get(code[1:]) if code.startswith(".") else _BY_TYPESTR.get(code)


def stored(
    file: Source,
    start: int,
    spec: Spec,
    typestr: str,
    fortran: bool,
    checksum: Checksum | None = None,
) -> Stored:
    """An array as numpy lays it out."""
    strides = c_strides(spec.shape[::-1])[::-1] if fortran else None
    adjustments = SWAP if typestr.startswith(">") and spec.element.itemsize > 1 else 0
    return Stored(file, start, spec, 0, strides, adjustments, checksum)


def _tensor(file: Source, name: str) -> Tensor:
    def damaged(problem: str) -> FormatError:
        return FormatError(
            f"{file.label}: array {quoted(name)} {problem}. Download or save it again."
        )

    prefix = file.read(0, min(12, file.size))
    if prefix[:7] not in (b"\x93NUMPY\1", b"\x93NUMPY\2", b"\x93NUMPY\3"):
        raise damaged("does not begin as an .npy file does")
    at = 10 if prefix[6] == 1 else 12
    start = at + int.from_bytes(prefix[8:at], "little")
    if start > min(file.size, _HEADER_BYTES):
        raise damaged(f"is cut short, or has a header past the limit of {_HEADER_BYTES:,} bytes")
    # The header is a Python literal. Three patterns read it, so that nothing is evaluated.
    text = file.read(at, start - at).decode("latin1")
    descr = re.search(r"""['"]descr['"]: *(?:['"]([^'"]*)['"]|\[)""", text)
    fortran = re.search(r"""['"]fortran_order['"]: *(True|False)""", text)
    lengths = re.search(r"""['"]shape['"]: *\(((?:[0-9]{1,19}L?, *)*(?:[0-9]{1,19}L?)?)\)""", text)
    if not (descr and fortran and lengths):
        raise damaged("has a header that cannot be read")
    shape = tuple(map(int, re.findall("[0-9]+", lengths[1])))
    typestr = descr[1] or "structured"
    dtype = _BY_TYPESTR.get(typestr.lstrip("<>|="))
    problem = dtypes.shape_problem(shape, dtype or dtypes.UNSUPPORTED)
    if problem:
        raise damaged(problem)
    if dtype is None:
        why = (
            "which numpy writes for bfloat16 and float8 alike"
            if "V" in typestr
            else "which safetensors cannot hold"
        )
        return Unreadable(
            f"{file.label}: array {quoted(name)} has the dtype {quoted(typestr)}, {why}."
        )
    spec = Spec(dtype, shape)
    if start + spec.nbytes != file.size:
        state = "is cut short" if start + spec.nbytes > file.size else "has bytes after its end"
        raise damaged(
            f"{state}: {spec} takes {spec.nbytes:,} bytes, and there are {file.size - start:,}"
        )
    return stored(file, start, spec, typestr, fortran[1] == "True", member_checksum(file, name))


def member_checksum(file: Source, name: str) -> Checksum | None:
    if isinstance(file, archive.Member) and file.crc:
        return Checksum(name, file, 0, file.size, f"{file.crc:08x}")
    return None
