"""The 22 element types, and `Spec`: a type with a shape.

F4 and F6 take a byte for each value in memory, and in a file are packed, lowest bit first.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable
from math import prod
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from ..messages import quoted
from . import limits

if sys.byteorder != "little":
    # Views of a file would silently hold swapped values.
    raise ImportError("tensorkeep needs a little-endian processor.")

Array = np.ndarray[Any, Any]
Shape = tuple[int, ...]


class _TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


DTypeLike = str | np.dtype[Any] | type | _TorchDType


class DType:
    """One element type. There is one instance of each, so compare with `is`."""

    __slots__ = ("bits", "code", "family", "itemsize", "name", "numpy", "rank")

    def __init__(self, rank: int, code: str, scalar: Any, bits: int, family: str) -> None:
        self.rank = rank  # a file orders its tensors by this, then by name
        self.code = code
        self.numpy: np.dtype[Any] = np.dtype(scalar)
        self.name = self.numpy.name
        self.bits = bits  # in a file
        self.itemsize: int = self.numpy.itemsize  # in memory
        self.family = family

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve, (self.code,)


# In the reference's order: widest first, which aligns every tensor without padding.
_ROWS: list[tuple[str, Any, int, str]] = [
    ("U64", np.uint64, 64, "int"),
    ("I64", np.int64, 64, "int"),
    ("F64", np.float64, 64, "float"),
    ("C64", np.complex64, 64, "complex"),
    ("F32", np.float32, 32, "float"),
    ("U32", np.uint32, 32, "int"),
    ("I32", np.int32, 32, "int"),
    ("BF16", ml_dtypes.bfloat16, 16, "float"),
    ("F16", np.float16, 16, "float"),
    ("U16", np.uint16, 16, "int"),
    ("I16", np.int16, 16, "int"),
    ("F8_E5M2FNUZ", ml_dtypes.float8_e5m2fnuz, 8, "float"),
    ("F8_E4M3FNUZ", ml_dtypes.float8_e4m3fnuz, 8, "float"),
    ("F8_E8M0", ml_dtypes.float8_e8m0fnu, 8, "float"),
    ("F8_E4M3", ml_dtypes.float8_e4m3fn, 8, "float"),
    ("F8_E5M2", ml_dtypes.float8_e5m2, 8, "float"),
    ("I8", np.int8, 8, "int"),
    ("U8", np.uint8, 8, "int"),
    ("F6_E3M2", ml_dtypes.float6_e3m2fn, 6, "float"),
    ("F6_E2M3", ml_dtypes.float6_e2m3fn, 6, "float"),
    ("F4", ml_dtypes.float4_e2m1fn, 4, "float"),
    ("BOOL", np.bool_, 8, "bool"),
]
BY_CODE = {row[0]: DType(rank, *row) for rank, row in enumerate(_ROWS)}
BY_NUMPY = {dtype.numpy: dtype for dtype in BY_CODE.values()}
BY_NAME = {dtype.name: dtype for dtype in BY_CODE.values()}
_NICKNAMES = {"bf16": "BF16", "fp16": "F16", "fp32": "F32", "fp64": "F64"}
F4, U8 = BY_CODE["F4"], BY_CODE["U8"]
# torch shares numpy's names, but holds F4 in pairs and has no F6.
BY_TORCH_NAME = {n: d for n, d in BY_NAME.items() if d.bits >= 8} | {"float4_e2m1fn_x2": F4}
# Stands in for the type of a tensor that can be listed but not read.
UNSUPPORTED = DType(len(_ROWS), "UNSUPPORTED", "V1", 0, "unsupported")


def find(dtype: np.dtype[Any]) -> DType | None:
    """The type that holds `dtype`'s values, whichever its byte order."""
    found = BY_NUMPY.get(dtype)
    if found is None and not dtype.isnative:
        return BY_NUMPY.get(dtype.newbyteorder("="))
    return found


def resolve(dtype: Any) -> DType:
    """The type that a caller means by a numpy or torch dtype, a name or a code."""
    name = str(dtype).removeprefix("torch.")
    found = BY_CODE.get(_NICKNAMES.get(name, name)) or BY_NAME.get(name)
    if found is None and dtype is not None:
        try:
            found = find(np.dtype(dtype))
        except TypeError:
            found = None
    if found is None:
        raise TypeError(
            f"{quoted(dtype)} is not a dtype that safetensors holds. Use one of: "
            f"{', '.join(BY_NAME)}."
        )
    return found


class Spec:
    """An element type and a logical shape. Tensors that are alike share one, to save time."""

    __slots__ = ("dtype", "element", "nbytes", "shape", "size")

    def __init__(self, element: DType, shape: Shape) -> None:
        self.element = element
        self.dtype = element.numpy
        self.shape = shape
        self.size = size = prod(shape)
        self.nbytes = (size * element.bits + 7) >> 3

    def fills_bytes(self) -> bool:
        return self.size * self.element.bits % 8 == 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and (self.element, self.shape) == (
            other.element,
            other.shape,
        )

    # By identity, which C does. Sets of specs only save repeated work, so twins in one are
    # harmless.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return f"{self.element.code} {list(self.shape)}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.element, self.shape)


def unpaired(element: DType, shape: Shape) -> Shape:
    """The logical shape of a torch tensor. Its F4 holds two values in each element."""
    return (*shape[:-1], shape[-1] * 2) if element is F4 and shape else shape


def unsupported_dtype(name: str, dtype: Any) -> TypeError:
    return TypeError(
        f"Tensor {quoted(name)} has the dtype {dtype}, which safetensors cannot hold. "
        f"Convert it to one of: {', '.join(BY_NAME)}."
    )


def shape_problem(shape: Any, dtype: DType) -> str | None:
    """Why no array can have `shape`, which comes from a file; None if one can."""
    if not isinstance(shape, (list, tuple)):
        return "has a shape that is not a list"
    if len(shape) > limits.DIMENSIONS:
        return f"has {len(shape):,} dimensions, and the limit is {limits.DIMENSIONS}"
    extent = dtype.itemsize
    for length in shape:
        if type(length) is not int or length < 0:
            return "has a dimension that is not a whole number from 0 to 2**63"
        # numpy refuses an overflowing product even when another dimension is 0.
        extent *= length or 1
        if extent > sys.maxsize:
            return "has a shape that overflows the size of an array"
    return None


def byteswapped(array: Array) -> Array:
    """A native-order copy of an array whose bytes are in the other order."""
    native = array.dtype.newbyteorder("=")
    if native.kind == "c":
        return np.asarray(array.view(native).byteswap())
    # Through an integer view, because byteswap() does nothing to bfloat16 before ml_dtypes 0.5.4.
    return np.asarray(array.view(f"u{array.itemsize}").byteswap().view(native))


def values_per_group(dtype: DType) -> int:
    """The fewest values that fill whole bytes."""
    return {4: 2, 6: 4}.get(dtype.bits, 1)


def unpack(data: Array, dtype: DType) -> Array:
    """The values in `data`, a flat uint8 array of whole groups."""
    if dtype.bits == 4:
        columns = [data & 15, data >> 4]
    else:
        a, b, c = data[0::3], data[1::3], data[2::3]
        columns = [a & 63, (a >> 6) | (b & 15) << 2, (b >> 4) | (c & 3) << 4, c >> 2]
    return np.stack(columns, axis=1).reshape(-1).view(dtype.numpy)


def codes_of(values: Array, dtype: DType) -> Array:
    """Each value's bits. ml_dtypes reads any stray high bit as the sign, and so does this."""
    codes: Array = values.view(np.uint8)
    sign = 1 << dtype.bits - 1
    return np.asarray((codes & sign - 1) | (codes >= sign) * np.uint8(sign))


def pack(values: Array, dtype: DType) -> Array:
    """The bytes of `values`, a flat array of whole groups."""
    codes = codes_of(values, dtype)
    if dtype.bits == 4:
        return np.asarray(codes[0::2] | codes[1::2] << 4)
    a, b, c, d = (codes[i::4] for i in range(4))
    return np.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], axis=1).reshape(-1)


def checked_shape(shape: Any, dtype: DType) -> Shape:
    lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    problem = shape_problem(lengths, dtype)
    if problem:
        raise ValueError(f"A tensor of shape {quoted(lengths)} {problem}.")
    return lengths
