"""Scales and codes, rounded at each step as compressed-tensors rounds them.

Each is worked out from a block of the weight alone, so nothing is kept between the two, and a save
reads the weight once for each. Two tricks make that quick:

- The largest magnitude is the largest of the bits without the sign, as integers.
- A quotient is cut down to 16 bits in a way that keeps its rounding, and those index a table of
  codes. `codes_of` is the plain twin of that.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Literal

import ml_dtypes
import numpy as np

from ..._core.header.dtypes import BY_CODE, U8, Array, DType, Shape, Spec
from ..._core.messages import quoted
from ..._core.storage.source import CHUNK_BYTES
from ..._core.tensor.base import Tensor
from ..._core.tensor.derived import Computed, Operation, aligned

Kind = Literal["fp8", "int4", "mxfp4", "nvfp4"]

F8 = BY_CODE["F8_E4M3"]
_HIGHEST = {"fp8": 448, "int4": 7.5, "nvfp4": 6}  # what a group's largest magnitude becomes
_finfo: Any = ml_dtypes.finfo
_TILE = 1 << 16
_SHORT_RUN = 256  # numpy is slow to reduce an axis that is no longer


def codes_of(kind: Kind, quotients: Array) -> Array:
    values = np.nan_to_num(quotients.astype(np.float32))
    if kind == "fp8":
        return np.clip(values, -448, 448).astype(F8.numpy).view(np.uint8)
    if kind == "int4":
        codes: Array = (np.rint(np.clip(values, -8, 7)) + 8).astype(np.uint8)
        return codes
    # Adding 0 drops the sign of -0, though a negative value that rounds to 0 keeps its own.
    return (np.clip(values, -6, 6) + 0).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)


@cache
def _table(kind: Kind, code: str) -> Array:
    with np.errstate(all="ignore"):
        return codes_of(kind, np.arange(1 << 16, dtype=np.uint16).view(BY_CODE[code].numpy))


def _widened(values: Array) -> Array:
    if values.dtype != ml_dtypes.bfloat16:
        return values.astype(np.float32)
    bits = values.view(np.uint16).astype(np.uint32)
    bits <<= 16
    return bits.view(np.float32)


def look_up(kind: Kind, quotients: Array, rounded_to: DType) -> Array:
    """The codes of float32 quotients, once those are rounded to a dtype. This spoils them."""
    if rounded_to.code == "F16":
        return _table(kind, "F16").take(quotients.astype(np.float16).view(np.uint16), mode="wrap")
    bits = quotients.view(np.uint32)
    if rounded_to.code == "BF16":
        # A quotient of two such values is never half way between two, except next to zero.
        bits += 0x7FFF
    else:  # to the odd neighbour, from which rounding again is right
        bits |= (bits & 0xFFFF) + 0xFFFF
    bits >>= 16
    return _table(kind, "BF16").take(bits, mode="wrap")


def largest(values: Array, block: Shape, name: str) -> Array:
    """The largest magnitude in each block of a matrix. Those at its edges may be smaller."""
    unsigned = np.dtype(f"u{values.itemsize}")
    (rows, columns), (height, width) = values.shape, block
    step, found = max(1, _TILE // columns), []
    for start in range(0, rows, step):
        bits = values[start : start + step].view(unsigned) & unsigned.type(
            np.iinfo(unsigned).max >> 1
        )
        found.append(_along_rows(bits, width))
    peaks = np.concatenate(found)
    if height > 1:
        peaks = np.maximum.reduceat(peaks, range(0, rows, height), 0)
    if peaks.max() >= np.array(np.inf, values.dtype).view(unsigned):
        raise ValueError(
            f"Tensor {quoted(name)} holds a NaN or an infinity, which no scale can stand for. "
            "`tensorkeep verify --finite` lists all such tensors."
        )
    return peaks.view(values.dtype)


def _along_rows(bits: Array, width: int) -> Array:
    rows, columns = bits.shape
    if columns % width or width > _SHORT_RUN:
        return np.maximum.reduceat(bits, range(0, columns, width), 1)
    flat, reach = bits.reshape(-1), 1
    while reach < width:  # each value becomes the largest of so many from there
        step = min(reach, width - reach)
        flat, reach = np.maximum(flat[:-step], flat[step:]), reach + step
    return flat[::width].reshape(rows, -1)


def global_scale(peak: Array) -> np.float32:
    """NVFP4's, which gives the largest of the scales the highest value of their type."""
    dtype = peak.dtype
    with np.errstate(all="ignore"):
        least = np.float32(_finfo(dtype).tiny)
        inverse = (1 / np.maximum(peak.astype(np.float32), least)).astype(dtype)
        scale = (inverse.astype(np.float32) * np.float32(448 * 6)).astype(dtype).astype(np.float32)
    return np.float32(scale if np.isfinite(scale) else 1)


class Quantizer:
    """One weight's `scales` and `codes`. `peak` is the largest magnitude behind a global scale."""

    def __init__(
        self, kind: Kind, weight: Tensor, block: Shape, name: str, peak: Any = None
    ) -> None:
        self.kind, self.block, self.name, self.spec = kind, block, name, weight.spec
        self._peak = peak

    def recipe(self) -> Any:
        return self.kind, self.block, None if self._peak is None else float(self._peak)

    def scales(self, weight: Tensor) -> Tensor:
        element = {"mxfp4": U8, "nvfp4": F8}.get(self.kind, self.spec.element)
        return Computed(_Scales(self), [weight], Spec(element, self._grid(self.spec.shape)))

    def peaks(self, weight: Tensor) -> Tensor:
        spec = Spec(self.spec.element, self._grid(self.spec.shape))
        return Computed(_Peaks(self), [weight], spec)

    def codes(self, weight: Tensor) -> Tensor:
        element = {"fp8": F8, "int4": BY_CODE["I32"]}.get(self.kind, U8)
        packed = 1 if self.kind == "fp8" else 2 * element.itemsize
        rows, columns = self.spec.shape
        return Computed(_Codes(self, packed), [weight], Spec(element, (rows, columns // packed)))

    def _grid(self, shape: Shape) -> Shape:
        return tuple([-(-length // size) for length, size in zip(shape, self.block, strict=True)])

    def scales_of(self, values: Array) -> tuple[Array, Array]:
        """As they are stored, and as the float32 that the values are divided by."""
        peaks = largest(values, self.block, self.name)
        if self.kind == "mxfp4":
            exponents = self._exponents(peaks)
            return exponents, np.exp2(np.arange(-127.0, 128)).astype(np.float32).take(exponents)
        scales = (_widened(peaks) / np.float32(_HIGHEST[self.kind])).astype(peaks.dtype)
        if self.kind != "nvfp4":
            scales[scales == 0] = _finfo(peaks.dtype).eps
            return scales, _widened(scales)
        if _widened(peaks).max() > np.float32(self._peak):
            raise ValueError(
                f"Tensor {quoted(self.name)} has changed since it was quantised, so its global "
                "scale no longer fits. Save the weights first, and quantise that file."
            )
        whole = global_scale(self._peak)
        codes = look_up("fp8", _widened(scales) * whole, BY_CODE["F32"])
        codes[codes == 0] = np.array(0.125, F8.numpy).view(np.uint8)
        levels = np.arange(127, dtype=np.uint8).view(F8.numpy).astype(np.float32)
        return codes.view(F8.numpy), (levels / whole).take(codes)

    def _exponents(self, peaks: Array) -> Array:
        """E8M0's. A magnitude counts as the next power of two from 1.75 times the last."""
        info = _finfo(peaks.dtype)
        fields = ((peaks.view(f"u{peaks.itemsize}") + (1 << info.nmant - 2)) >> info.nmant).astype(
            np.int16
        )
        if fields.max() == 2 * info.maxexp - 1:
            raise ValueError(
                f"Tensor {quoted(self.name)} holds {float(_widened(peaks).max())}, which MXFP4 "
                f"would round up past the range of {peaks.dtype.name}. Leave it plain."
            )
        exponents = np.maximum(fields + (126 - info.maxexp), 0)
        if peaks.dtype == np.float16:  # which cannot hold the least scale, so that is 1
            exponents[fields == 0] = 127
        result: Array = exponents.astype(np.uint8)
        return result


class _Scales(Operation):
    elementwise = False

    def __init__(self, quantizer: Quantizer) -> None:
        self._quantizer = quantizer

    def recipe(self) -> Any:
        return type(self).__name__, self._quantizer.recipe()

    def regions(self, box: tuple[range, ...]) -> Sequence[Iterable[range]]:
        axes = zip(box, self._quantizer.block, self._quantizer.spec.shape, strict=True)
        return [[range(part.start * size, min(end, part.stop * size)) for part, size, end in axes]]

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        with np.errstate(all="ignore"):
            out[...] = self._quantizer.scales_of(np.ascontiguousarray(blocks[0]))[0]


class _Peaks(_Scales):
    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        quantizer = self._quantizer
        out[...] = largest(np.ascontiguousarray(blocks[0]), quantizer.block, quantizer.name)


class _Codes(Operation):
    """Each element of the result holds `packed` codes."""

    elementwise = False

    def __init__(self, quantizer: Quantizer, packed: int) -> None:
        self._quantizer, self._packed = quantizer, packed
        self._unit = quantizer.block[0], quantizer.block[1] // packed
        self._shape = quantizer.spec.shape[0], quantizer.spec.shape[1] // packed
        if (height := quantizer.block[0]) > 1:  # whole bands, or two jobs would each work one out
            band = height * self._shape[1]
            self.least_box = band * -(-CHUNK_BYTES // (band * quantizer.spec.element.itemsize))

    def recipe(self) -> Any:
        return "codes", self._quantizer.recipe()

    def cover(self, box: tuple[range, ...]) -> tuple[range, ...]:
        return tuple(map(aligned, box, self._unit, self._shape))

    def regions(self, box: tuple[range, ...]) -> Sequence[Iterable[range]]:
        return [(box[0], range(box[1].start * self._packed, box[1].stop * self._packed))]

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        quantizer, values, data = (
            self._quantizer,
            np.ascontiguousarray(blocks[0]),
            out.view(np.uint8),
        )
        (height, width), (rows, columns) = quantizer.block, values.shape
        rounded_to = BY_CODE["F32"] if quantizer.kind == "nvfp4" else quantizer.spec.element
        step = max(1, _TILE // columns)
        with np.errstate(all="ignore"):
            divisors = quantizer.scales_of(values)[1]
            for start in range(0, rows, step):
                quotients = _widened(values[start : start + step])
                scales = divisors[np.arange(start, start + len(quotients)) // height]
                quotients /= scales if width >= columns else scales.repeat(width, 1)[:, :columns]
                codes = look_up(quantizer.kind, quotients, rounded_to)
                if self._packed > 1:  # the first of two is the low half of a byte
                    codes = codes.view(np.uint16)
                    codes |= codes >> 4
                np.copyto(data[start : start + step], codes, casting="unsafe")
