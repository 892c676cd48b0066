"""The 22 element types, and `Spec`: a type with a shape."""

from __future__ import annotations

import sys
from math import prod
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from tensorkeep.errors import quoted
from tensorkeep.format import limits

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
