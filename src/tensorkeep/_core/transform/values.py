"""Transforms that change a tensor's values."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from ..errors import warn
from ..header import dtypes
from ..header.dtypes import Array, DType, Shape, Spec, checked_shape
from ..messages import advice, quoted
from ..produced import MapFunction, Produced
from ..quantized import signs
from ..tensor import rounding
from ..tensor.base import Tensor, Unreadable
from ..tensor.table import Table
from .choice import Choice, changed, chosen


def cast_target(dtype: Any, family: str) -> DType | None:
    if dtype is None:
        return None
    target = dtypes.resolve(dtype)
    if target.family != family:
        raise ValueError(
            f"{family.capitalize()}s can only be cast to another {family} type, which "
            f"{target.name} is not."
            + advice(" To quantize or to change the kind of number, use map().", "")
        )
    return target


def cast(
    table: Table, floats: DType | None, ints: DType | None, where: Choice, saturate: bool
) -> Table:
    result = {}
    of_quantized = signs.scales_and_codes(table)
    for name in chosen(table, where):
        tensor = table[name].tensor
        element = tensor.spec.element
        target = {"float": floats, "int": ints}.get(element.family)
        if target is None or target is element:
            continue
        # Such small floats are quantized, and mean little without their scales.
        is_small = element.family == "float" and element.bits <= 8
        if where is None and (is_small or name in of_quantized):
            continue
        if name in of_quantized and (element.family == "int" or target.bits <= element.bits):
            raise ValueError(
                f"Tensor {quoted(name)} belongs to a quantised weight, all of whose values a cast "
                f"to {target.name} would change. Leave it out of where=. Or else: {signs.way_out()}"
            )
        result[name] = rounding.cast(tensor, target, name, saturate)
    return changed(table, result)


def warn_of_quantization(before: Table, after: Table, floats: DType | None) -> None:
    if floats and floats.bits <= 8 and after is not before:
        warn(
            f"A cast to {floats.name} only rounds each value, and does not quantise: it makes no "
            "scales, so small weights become 0, and loaders get no quantization_config. "
            f"To quantise, use {advice('adapters.quantize', '--quantize')}."
        )


def map_shapes(table: Table, where: Choice, shape: Any) -> Any:
    """`shape` as data: a callable has been run on each shape that it will meet."""
    if not callable(shape):
        return shape
    olds = {table[name].tensor.shape for name in chosen(table, where)}
    return {old: tuple(shape(old)) for old in olds}


def map_values(
    table: Table,
    function: Callable[[Array], Any],
    where: Choice,
    dtype: DType | None,
    shape: Shape | dict[Shape, Shape] | None,
    concurrent: bool,
) -> Table:
    result: dict[str, Tensor] = {}
    by_input: dict[Hashable, Tensor] = {}  # tied names share one result
    for name in chosen(table, where):
        tensor = table[name].tensor
        if not isinstance(tensor, Unreadable):
            new = shape[tensor.shape] if isinstance(shape, dict) else shape
            result_dtype = dtype or tensor.spec.element
            spec = Spec(
                result_dtype, tensor.shape if new is None else checked_shape(new, result_dtype)
            )
            made = Produced(MapFunction(function, spec, name, concurrent), (tensor,))
            result[name] = by_input.setdefault(tensor.key(), made)
    return changed(table, result)
