"""`diff`."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from .._core.concurrency import capped
from .._core.errors import public
from .._core.header.dtypes import U8, Array, Spec
from .._core.messages import advice
from .._core.reader.opener import Openable, open_plainly
from .._core.tensor.base import Tensor, readable
from .._core.tensor.derived import Computed, Operation
from .._core.tensor.nesting import values_agree
from .._core.tensor.table import Table
from .._core.tensor.transfer import Meter, Progress, Target, transfer

_BLOCK = 1 << 16  # comparing makes about ten float64 arrays of this length


@public
@dataclass(frozen=True)
class Change:
    """How one tensor differs between two checkpoints.

    Attributes
    ----------
    reason : {"shape", "dtype", "values"}
        The first of these that differs.
    max_error : float or None
        The largest `abs(a - b)`. It is infinite for a NaN against a number, and None if the shapes
        differ.
    count : int or None
        The number of values outside the tolerance, or None if the shapes differ.
    relative_error : float or None
        The Euclidean length of `a - b` over that of `b`, where both are finite.
    cosine : float or None
        The cosine of the angle between `a` and `b`, where both are finite. None if either is 0.
    """

    reason: Literal["shape", "dtype", "values"]
    max_error: float | None
    count: int | None
    relative_error: float | None = None
    cosine: float | None = None


@public
@dataclass(frozen=True)
class Diff:
    """The result of `diff`. Test its `equal`: the truth of the object itself raises `TypeError`.

    Attributes
    ----------
    only_a, only_b : list of str
        The tensors that only one side has.
    changed : dict
        A `Change` for each tensor that differs.
    plain_a, plain_b : dict
        Where both sides are trees, the plain values of each that the other lacks, or has another
        value for.
    nans : dict
        For each compared tensor that holds a NaN, how many it has in `a` and in `b`.
    """

    only_a: list[str]
    only_b: list[str]
    changed: dict[str, Change]
    plain_a: dict[str, Any] = field(default_factory=dict)
    plain_b: dict[str, Any] = field(default_factory=dict)
    nans: dict[str, tuple[int, int]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        raise TypeError("A Diff is neither true nor false. Test its `equal`.")

    @property
    def equal(self) -> bool:
        """Whether the tensors agree, and the plain values of two trees. Metadata does not count."""
        return not (self.only_a or self.only_b or self.changed or self.plain_a or self.plain_b)


@public
def diff(
    a: Openable,
    b: Openable,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    progress: Progress | None = None,
    threads: int | None = None,
) -> Diff:
    """Compare two checkpoints, in constant memory.

    Two values agree if `abs(a - b) <= atol + rtol * abs(b)`, or both are NaN. 64-bit integers are
    compared exactly. Another dtype is a difference, whatever the tolerance. Metadata is not
    compared.

    Parameters
    ----------
    a, b : sources
        Anything that `open` takes.
    rtol, atol : float
        The relative and the absolute tolerance.
    progress : callable, optional
        Called with `(done_bytes, total_bytes)`, in the calling thread.
    threads : int, optional
        The most threads to use.

    Returns
    -------
    Diff
        What differs.

    Raises
    ------
    ValueError
        If a tolerance is negative.
    FormatError, OSError
        If a source cannot be opened.

    Examples
    --------
    >>> result = tk.diff({"w": np.array([1.0, 2.0])}, {"w": np.array([1.0, 2.5])})
    >>> result.equal, result.changed["w"].max_error, result.changed["w"].count
    (False, 0.5, 1)
    """
    if not (0 <= rtol < np.inf and atol >= 0):
        raise ValueError(
            advice("rtol and atol", "--rtol and --atol")
            + f" must be numbers of at least 0, not {rtol} and {atol}."
        )
    sides = [open_plainly(source, "diff") for source in (a, b)]
    left, right = (side.table for side in sides)
    trees = [side.nesting for side in sides if side.nesting]
    plain = [tree.plain_values() for tree in trees] if len(trees) == 2 else [{}, {}]
    common = [name for name in left if name in right]
    pairs = {n: (readable(left[n].tensor), readable(right[n].tensor)) for n in common}
    with capped(threads):
        comparisons = _compared(pairs, rtol, atol, progress)
    changed = {}
    for name, (x, y) in pairs.items():
        found = comparisons.get(name)
        if found is None:
            changed[name] = Change("shape", None, None)
        elif x.dtype != y.dtype or found.count:
            reason: Any = "values" if x.dtype == y.dtype else "dtype"
            changed[name] = Change(reason, found.worst, found.count, *found.angles())
    return Diff(
        [name for name in left if name not in right],
        [name for name in right if name not in left],
        changed,
        _not_in(*plain),
        _not_in(*plain[::-1]),
        {
            name: (comparison.nans[0], comparison.nans[1])
            for name, comparison in comparisons.items()
            if any(comparison.nans)
        },
    )


def _compared(
    pairs: dict[str, tuple[Tensor, Tensor]], rtol: float, atol: float, progress: Progress | None
) -> dict[str, _Comparison]:
    """Each pair of one shape. Pairs that are tied on both sides are read once."""
    known: dict[Hashable, _Comparison] = {}
    comparisons = {}
    work: dict[str, Tensor] = {}
    for name, (x, y) in pairs.items():
        if x.shape == y.shape:
            key = x.key(), y.key()
            if key not in known:
                known[key] = _Comparison(rtol, atol)
                spec = x.spec if x.spec.element.bits >= 8 else Spec(U8, x.shape)
                work[name] = Computed(known[key], [x, y], spec)
            comparisons[name] = known[key]
    table = Table.of_tensors(work)
    transfer(table, Target(), Meter(progress, table.nbytes))
    return comparisons


def _not_in(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in ours.items()
        if name not in theirs or not values_agree(value, theirs[name])
    }


class _Comparison(Operation):
    """Tallies the differences. As an operation, it gets matching blocks on every thread."""

    def __init__(self, rtol: float, atol: float) -> None:
        self.worst, self.count = 0.0, 0
        self.nans = [0, 0]
        self._squares = np.zeros(3)  # the sums of those of a, of b and of a - b
        self._rtol, self._atol = rtol, atol
        self._lock = threading.Lock()

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        a, b = [block.reshape(-1) for block in blocks]
        bits = f"u{a.itemsize}"
        is_same = a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))
        for start in range(0, a.size, _BLOCK):
            x, y = a[start : start + _BLOCK], b[start : start + _BLOCK]
            with np.errstate(all="ignore"):
                if is_same and np.isfinite(square := _square(x, np.float32)):
                    self._add([square, square, 0], 0, 0.0, (0, 0))
                    continue
                errors, magnitude = _errors(x, y)
                outside = (errors > self._atol + self._rtol * magnitude) | np.isinf(errors)
                finite = np.isfinite(x) & np.isfinite(y)
                is_finite = bool(finite.all())
                squares = [
                    _square(v if is_finite else v[finite], np.float64) for v in (x, y, errors)
                ]
                nans = [0 if is_finite else int(np.count_nonzero(np.isnan(v))) for v in (x, y)]
                self._add(squares, int(np.count_nonzero(outside)), float(errors.max()), nans)

    def _add(self, squares: list[float], count: int, worst: float, nans: Sequence[int]) -> None:
        with self._lock:
            self._squares += squares
            self.count += count
            self.worst = max(self.worst, worst)
            self.nans = [self.nans[0] + nans[0], self.nans[1] + nans[1]]

    def angles(self) -> tuple[float | None, float | None]:
        """The relative error and the cosine."""
        a, b, apart = self._squares.tolist()
        if not np.isfinite(self._squares).all():
            return None, None
        relative = np.inf if apart else 0.0
        if b:
            relative = (apart / b) ** 0.5
        cosine = (a + b - apart) / (2 * a**0.5 * b**0.5) if a and b else None
        return relative, cosine and max(-1.0, min(1.0, cosine))


def _square(values: Array, dtype: type) -> float:
    """The sum of the squared magnitudes. Not by BLAS, which would start threads of its own."""
    if values.dtype.kind == "c":
        values = np.abs(values)
    wide: Array = values.astype(np.float64 if values.itemsize == 8 else dtype, copy=False)
    return float(np.einsum("i,i->", wide, wide))


def _errors(a: Array, b: Array) -> tuple[Array, Array]:
    """|a - b|, which is 0 only where they are equal; and |b|, or 0 where that is not finite."""
    (x, x_rest), (y, y_rest) = _exactly(a), _exactly(b)
    errors = _gap(x.real, y.real, x_rest - y_rest)
    if np.iscomplexobj(x) or np.iscomplexobj(y):
        errors = np.hypot(errors, _gap(x.imag, y.imag, 0.0))
    return errors, np.where(np.isfinite(y), np.abs(y), 0.0)


def _gap(x: Array, y: Array, rest: Any) -> Array:
    agree = ((x == y) | (np.isnan(x) & np.isnan(y))) & (rest == 0)
    gap = np.abs(x - y + rest)
    return np.where(agree, 0.0, np.where(np.isnan(gap), np.inf, gap))


def _exactly(values: Array) -> tuple[Array, Any]:
    """The values as float64 or complex128, and what that rounded off a 64-bit integer."""
    wide = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return wide, 0.0
    low = values & values.dtype.type(0xFFFFFFFF)
    return wide, (values - low).astype(np.float64) - wide + low.astype(np.float64)
