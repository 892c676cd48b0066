"""Converting values to another dtype: to nearest even, and never silently out of range.

`astype` alone wraps integers, turns 1000 into NaN in e4m3fn and NaN into -0 in F4, and rounds
float64 twice on its way to ml_dtypes' types.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ..header.dtypes import Array, DType, Spec
from ..messages import advice, quoted
from .base import Tensor
from .derived import Computed, Operation

_WITH_INFINITY = {"F64", "F32", "F16", "BF16", "F8_E5M2"}
# Small enough to stay in cache between passes, and large enough that threads seldom want the GIL.
TILE = 1 << 18


def cast(tensor: Tensor, target: DType, name: str, saturate: bool | None = None) -> Tensor:
    if tensor.spec.element is target:
        return tensor
    return Computed(Cast(target, saturate, name), [tensor], Spec(target, tensor.shape))


class Cast(Operation):
    """Converts blocks of one tensor, between two float types or two integer types.

    `saturate` is None for a conversion that the caller did not ask for by `cast`, and so has no
    option for.
    """

    def __init__(self, target: DType, saturate: bool | None, name: str) -> None:
        self.target = target
        self.saturate = saturate
        self.name = name
        self._is_float = target.family == "float"
        self._powers_of_two = target.code == "F8_E8M0"
        limits_of: Any = ml_dtypes.finfo if self._is_float else np.iinfo
        info = limits_of(target.numpy)
        number = float if self._is_float else int
        self.lowest: Any = 2.0**-127 if self._powers_of_two else number(info.min)
        self.highest: Any = number(info.max)
        # Half a step above the highest value, where rounding leaves the type.
        self._edge = np.inf
        if self._is_float and target.bits < 64:
            self._edge = self.highest + 2.0 ** (int(np.log2(self.highest)) - int(info.nmant) - 1)

    def recipe(self) -> Any:
        return "cast", bool(self.saturate)

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        values, flat = blocks[0].reshape(-1), out.reshape(-1)
        for start in range(0, flat.size, TILE):
            self.convert(values[start : start + TILE], flat[start : start + TILE])

    def convert(self, values: Array, out: Array) -> None:
        """The fast path: two reductions show that a block needs no care. NaN fails them."""
        with np.errstate(all="ignore"):
            values = self._widened(values)
            if self.target.code == "BF16" and values.dtype == np.float32:
                if not _round_to_bfloat16(np.ascontiguousarray(values), out):
                    self.convert_carefully(values, out)
            elif self.lowest <= values.min().item() and values.max().item() <= self.highest:
                self._round(values, out)
            else:
                self.convert_carefully(values, out)

    def convert_carefully(self, values: Array, out: Array) -> None:
        values = self._widened(values)
        if self._is_float:
            unfit = self._unfit(values.astype(np.float64))
            lowest, highest = np.float64(self.lowest), np.float64(self.highest)
            clamped = np.clip(values.astype(np.float64), lowest, highest)
            if self.target.code in _WITH_INFINITY:
                clamped = np.where(np.isinf(values), values, clamped)
            refused = unfit & np.isnan(values) if self.saturate else unfit
        else:
            source_limits = np.iinfo(values.dtype)
            scalar = values.dtype.type
            clamped = np.clip(
                values,
                scalar(max(source_limits.min, self.lowest)),
                scalar(min(source_limits.max, self.highest)),
            )
            refused = (clamped != values) & (not self.saturate)
        if refused.any():
            raise self._overflow(values[refused.argmax()].item())
        self._round(clamped, out)

    def _unfit(self, values: Array) -> Array:
        size = np.abs(values)
        # At the edge itself, ties go to even: down only in e4m3fn, whose highest value is even.
        unfit = size > self._edge if self.target.code == "F8_E4M3" else size >= self._edge
        if self.target.code in _WITH_INFINITY:
            unfit &= np.isfinite(values)
        if self.target.bits < 8:
            unfit |= np.isnan(values)
        if self._powers_of_two:
            unfit |= values <= 0
        return np.asarray(unfit)

    def _widened(self, values: Array) -> Array:
        """Narrow floats as float32, which holds them all exactly and has fast reductions."""
        return values.astype(np.float32) if self._is_float and values.itemsize < 4 else values

    def _round(self, values: Array, out: Array) -> None:
        if self._powers_of_two:
            # ml_dtypes misrounds the smallest of these, which are subnormal in float32.
            fraction, exponent = np.frexp(values)
            out.view(np.uint8)[...] = np.where(
                np.isnan(values), 255, exponent + 126 + (fraction >= 0.75)
            )
            return
        if values.dtype == np.float64 and self.target.bits < 32:
            values = _round_to_odd(values)
        np.copyto(out, values, casting="unsafe")

    def _overflow(self, value: float) -> ValueError:
        way_out = "Choose a wider dtype, or pass {} to clamp.".format(
            advice('overflow="saturate"', "--saturate")
        )
        if self.saturate is None:
            dtype = ("" if self._is_float else "ints=") + repr(self.target.name)
            way_out = advice(
                "Work in a wider dtype. To clamp, then cast the checkpoint with "
                f'cast({dtype}, overflow="saturate").',
                "Convert to a wider dtype first. To clamp, then pass --cast and --saturate.",
            )
        return ValueError(
            f"Tensor {quoted(self.name)} holds {value}, which does not fit in {self.target.name} "
            f"({self.lowest} to {self.highest}). "
            + (way_out if value == value else "Choose a dtype that has NaN, or replace it first.")
        )


def _round_to_bfloat16(values: Array, out: Array) -> bool:
    """Round float32 as two halves of 16 bits, which halves the memory that most steps cover.

    False, with `out` unfinished, if a value is NaN or within a step of the range's edge.
    """
    halves, high = values.view(np.uint16), out.view(np.uint16)
    # Read two bytes further on, each word has its high half where narrowing keeps it.
    np.copyto(high[:-1], halves[1:-1].view(np.uint32), casting="unsafe")
    high[-1] = halves[-1]
    if high.view(np.int16).max() >= 0x7F7F or high.max() >= 0xFF7F:
        return False
    # Up if the low half is past the middle. An odd high half tips a tie past it.
    low = values.view(np.uint32).astype(np.uint16)
    low |= high & 1
    low //= 0x8001
    high += low
    return True


def _round_to_odd(values: Array) -> Array:
    """float32 that remembers being inexact in its last bit, so that rounding it again is right."""
    rounded = values.astype(np.float32)
    inexact = (rounded != values) & ~np.isnan(values)
    bits = rounded.view(np.uint32)
    bits -= np.abs(rounded) > np.abs(values)
    bits |= inexact
    return rounded
