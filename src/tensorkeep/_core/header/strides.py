"""Arithmetic on shapes and strides."""

from __future__ import annotations

from .dtypes import Shape


def c_strides(shape: Shape, itemsize: int = 1) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


def significant(shape: Shape, strides: Shape) -> Shape:
    """`strides`, with 0 for the axes of length 1, where any stride gives the same view."""
    return tuple([s if n > 1 else 0 for n, s in zip(shape, strides, strict=True)])


def is_contiguous(shape: Shape, strides: Shape, itemsize: int = 1) -> bool:
    return significant(shape, strides) == significant(shape, c_strides(shape, itemsize))


def span(offset: int, shape: Shape, strides: Shape) -> tuple[int, int]:
    """The lowest position that a non-empty view touches, and one past the highest."""
    low = high = offset
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high + 1


def fits(offset: object, shape: Shape, strides: object, size: int) -> bool:
    """Whether an offset and strides from a file keep a view within `size` elements."""
    if type(offset) is not int or not isinstance(strides, (list, tuple)):
        return False
    if len(strides) != len(shape) or any(type(s) is not int or abs(s) >> 63 for s in strides):
        return False
    if 0 in shape:
        return 0 <= offset < 1 << 63
    low, high = span(offset, shape, tuple(strides))
    return low >= 0 and high <= size
