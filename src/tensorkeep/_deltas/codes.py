"""One block of a delta as bytes. docs/format.md has the layout.

A block is a flat array of unsigned integers: the bits of its values. A change stores only as many
of the new low bits as single the new value out from the old. Applying it takes the nearest integer
that ends in those bits, so a second application moves nothing.
"""

from __future__ import annotations

import zlib

import numpy as np

from .._core.header import dtypes
from .._core.header.dtypes import Array, DType

_SKIP = 255  # a gap's byte that passes over that many values, and marks no change
_MODULI = (4, 16, 128)  # the codes 0-3, 4-19 and 20-147 are the residues of each
_WHOLE_VALUE = sum(_MODULI)  # the code of a value that is stored in full
_MODULUS_OF = np.array([m for m in _MODULI for _ in range(m)] + [1], np.int16)
_RESIDUE_OF = np.array([r for m in _MODULI for r in range(m)] + [0], np.int16)


def bits_of(values: Array, element: DType) -> Array:
    """A block's values in C order, as a flat array of integers. It is a view where it can be."""
    bits = values.view(f"u{element.itemsize}").reshape(-1)
    return dtypes.codes_of(bits, element) if element.bits < 8 else np.ascontiguousarray(bits)


def whole_size(count: int, element: DType) -> int:
    """The bytes of a block that is stored whole. One that holds changes has fewer."""
    group = dtypes.values_per_group(element)
    return -(-count // group) * group * element.bits // 8


def encode(new: Array, old: Array | None, element: DType) -> bytes:
    """Nothing if the two are equal; else the changes, or the whole block if that is no larger."""
    if old is not None:
        differs = new != old
        count = np.count_nonzero(differs)
        if not count:
            return b""
        if count <= new.size // 2:
            places = np.flatnonzero(differs)
            data = _gaps(places) + _values(new[places], old[places])
            if len(data) < whole_size(new.size, element):
                return data
    if element.bits < 8:
        new = dtypes.pack(np.pad(new, (0, -new.size % dtypes.values_per_group(element))), element)
    return new.tobytes()


def _gaps(places: Array) -> bytes:
    gaps = np.diff(places, prepend=-1) - 1
    skips = gaps // _SKIP
    ends = np.cumsum(skips + 1)
    stream = np.full(ends[-1], _SKIP, np.uint8)
    stream[ends - 1] = gaps - skips * _SKIP
    return _deflated(stream)


def _values(new: Array, old: Array) -> bytes:
    distance = np.minimum(new - old, old - new)  # unsigned, so both wrap
    low = new.astype(np.uint8)
    codes = np.full(new.size, _WHOLE_VALUE, np.uint8)
    first = _WHOLE_VALUE
    for modulus in reversed(_MODULI):
        first -= modulus
        codes = np.where(distance < modulus // 2, (low & modulus - 1) + np.uint8(first), codes)
    in_full: Array = new[codes == _WHOLE_VALUE]
    return _deflated(codes) + in_full.tobytes()


def _deflated(stream: Array) -> bytes:
    deflater = zlib.compressobj(1, zlib.DEFLATED, -15, 9, zlib.Z_HUFFMAN_ONLY)
    return deflater.compress(stream.data) + deflater.flush()


def apply(bits: Array, data: Array, element: DType) -> None:
    """Change a block in place. If `data` is malformed, raise ValueError before any change."""
    if data.size == whole_size(bits.size, element):
        whole = dtypes.unpack(data, element)[: bits.size] if element.bits < 8 else data
        bits[:] = whole.view(bits.dtype)
    elif data.size:
        gaps, rest = _inflated(data.tobytes(), bits.size)
        codes, rest = _inflated(rest, bits.size)
        marks = gaps != _SKIP
        places = np.cumsum(gaps + marks, dtype=np.intp).take(np.flatnonzero(marks)) - 1
        in_full = np.flatnonzero(codes >= _WHOLE_VALUE)
        if not 0 < places.size == codes.size or places[-1] >= bits.size:
            raise ValueError("its places do not fit the block")
        if codes.max() > _WHOLE_VALUE or len(rest) != in_full.size * bits.itemsize:
            raise ValueError("its values do not fit its places")
        values, modulus = bits.take(places), _MODULUS_OF.take(codes)
        half = modulus >> 1
        step = ((_RESIDUE_OF.take(codes) - values.astype(np.uint8) + half) & modulus - 1) - half
        values += step.astype(bits.dtype)
        values[in_full] = np.frombuffer(rest, bits.dtype)
        bits[places] = values


def _inflated(data: bytes, most: int) -> tuple[Array, bytes]:
    """The deflate stream at the start of `data`, and what follows it."""
    inflater = zlib.decompressobj(-15)
    try:
        stream = inflater.decompress(data, most + 1)
    except zlib.error:
        raise ValueError("its changes cannot be inflated") from None
    if not inflater.eof or len(stream) > most:
        raise ValueError("its changes are cut short, or longer than the block")
    return np.frombuffer(stream, np.uint8), inflater.unused_data
