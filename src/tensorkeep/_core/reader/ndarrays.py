"""Describes numpy's arrays and zip members as tensors. numpy's and PyTorch's files share them."""

from __future__ import annotations

from ..header import dtypes
from ..header.dtypes import Spec
from ..header.strides import c_strides
from ..storage.source import Source
from ..tensor.checksum import Checksum
from ..tensor.stored import SWAP, Stored
from . import archive

_BY_TYPESTR = {
    d.numpy.str[1:]: d for d in dtypes.BY_CODE.values() if d.numpy.type.__module__ == "numpy"
}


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


def member_checksum(file: Source, name: str) -> Checksum | None:
    if isinstance(file, archive.Member) and file.crc:
        return Checksum(name, file, 0, file.size, f"{file.crc:08x}")
    return None
