"""F4 and F6: one value per byte in memory, packed lowest bit first in a file."""

from __future__ import annotations

import numpy as np

from tensorkeep.format.dtypes import Array, DType


def group(dtype: DType) -> int:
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
