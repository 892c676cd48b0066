"""Transforms that change a tensor's values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkeep.format import dtypes
from tensorkeep.format.dtypes import Array, DType, Shape, Spec
from tensorkeep.tensor.base import Unreadable
from tensorkeep.tensor.derived import Cast
from tensorkeep.tensor.mapped import Mapped
from tensorkeep.tensor.rounding import Converter
from tensorkeep.tensor.table import Entries, Entry
from tensorkeep.tensor.values import checked_shape
from tensorkeep.transform.choice import Choice, chosen


def cast_target(dtype: Any, family: str) -> DType | None:
    if dtype is None:
        return None
    target = dtypes.resolve(dtype)
    if target.family != family:
        raise ValueError(
            f"{family.capitalize()}s can only be cast to another {family} type, which "
            f"{target.name} "
            "is not. To quantize or to change the kind of number, use map()."
        )
    return target


def cast(
    entries: Entries, floats: DType | None, ints: DType | None, where: Choice, saturate: bool
) -> dict[str, Entry]:
    result = {}
    for name, entry in entries.items():
        own = entry.tensor.spec.type
        target = {"float": floats, "int": ints}.get(own.family)
        # Such small floats are quantized, and mean little without their scales.
        quantized = own.family == "float" and own.bits <= 8 and where is None
        if target and target is not own and not quantized and chosen(where, name):
            entry = entry.holding(Cast(entry.tensor, Converter(target, saturate, name)))
        result[name] = entry
    return result


def map_shapes(entries: Entries, where: Choice, shape: Any) -> Any:
    """`shape` as data: a callable has been run on each shape that it will meet."""
    if not callable(shape):
        return shape
    olds = {entry.tensor.shape for name, entry in entries.items() if chosen(where, name)}
    return {old: tuple(shape(old)) for old in olds}


def map_values(
    entries: Entries,
    function: Callable[[Array], Any],
    where: Choice,
    dtype: DType | None,
    shape: Shape | dict[Shape, Shape] | None,
) -> dict[str, Entry]:
    result = {}
    for name, entry in entries.items():
        tensor = entry.tensor
        if chosen(where, name) and not isinstance(tensor, Unreadable):
            new = shape[tensor.shape] if isinstance(shape, dict) else shape
            own = dtype or tensor.spec.type
            spec = Spec(own, tensor.shape if new is None else checked_shape(new, own))
            entry = entry.holding(Mapped(tensor, function, spec, name))
        result[name] = entry
    return result
