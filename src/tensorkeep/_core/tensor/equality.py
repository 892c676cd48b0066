"""Whether two tensors hold the same values."""

from __future__ import annotations

import numpy as np

from ..header.dtypes import U8, Array, Spec
from .base import Tensor, readable
from .derived import Computed, Operation
from .table import Table
from .transfer import Target, transfer


class _DifferError(Exception):
    """Ends the transfer at the first block that differs."""


class _Compare(Operation):
    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        a, b = blocks
        bits = f"u{a.itemsize}"
        if np.array_equal(a.view(bits), b.view(bits)):
            return
        with np.errstate(invalid="ignore"):  # the bits differ, but so do those of 0 and -0
            if not ((a == b) | ((a != a) & (b != b))).all():
                raise _DifferError


def are_equal(a: Tensor, b: Tensor) -> bool:
    """NaN equals NaN, and another dtype is a difference. It costs a read, unless they are tied."""
    if a.key() == b.key():
        return True
    if readable(a).spec != readable(b).spec:
        return False
    try:
        transfer(Table.of_tensors({"": Computed(_Compare(), [a, b], Spec(U8, a.shape))}), Target())
    except _DifferError:
        return False
    return True
