"""Whether a checkpoint is quantised, from its names and dtypes alone."""

from __future__ import annotations

import re

from ..header.dtypes import Spec
from ..messages import advice, listed
from ..tensor.table import Table

# What lies beside a quantised weight. The rest of the name is that of its module, or of the weight.
_COMPANION = re.compile(
    r"(_scale_inv|_scales|_scale|\.(scales|scale|scale_weight|qscale_weight|comfy_quant|SCB|absmax"
    r"|qweight|weight_packed|bitmask))$"
)


_OF_A_SCHEME = re.compile(r"(scale|absmax|quant_map|zero_point|biases|SCB)\w*$")


def companions(table: Table) -> list[str]:
    """The scales and their like, each of which shows a quantised weight."""
    found = []
    for name in filter(_COMPANION.search, table):
        stem = _COMPANION.sub("", name)
        weights = (stem, f"{stem}.weight", f"{stem}.qweight", f"{stem}_packed", f"{stem}_blocks")
        if name.endswith((".absmax", ".qweight", "_packed", ".bitmask")) or any(
            _is_narrow(table, weight) for weight in (*weights, f"{stem}.blocks")
        ):
            found.append(name)
    return found


def scales_and_codes(table: Table) -> set[str]:
    """All that quantised weights are worked out from: scales, zero points and packed integers."""
    found = companions(table)
    modules = {_module_of(name) for name in found}
    return {
        name
        for name, spec in (zip(table, table.specs, strict=True) if found else ())
        if _module_of(name) in modules
        and (spec.element.family == "int" or _OF_A_SCHEME.search(name))
    }.union(found)


def _module_of(name: str) -> str:
    return re.sub(r"\.weight\b.*|\.\w+$|^\w+$", "", name)


def _is_narrow(table: Table, name: str) -> bool:
    return name in table and is_narrow(table[name].tensor.spec)


def is_of_quantized(name: str, table: Table) -> bool:
    """Whether a name belongs to a module that is quantised in `table`, or is one of its scales."""
    module = _module_of(name)
    weights = [f"{module}.weight", f"{module}.qweight", f"{module}.weight_packed"]
    weights += [name, f"{name}_blocks"]
    return bool(re.search(r"scales?(_inv)?$", name)) or any(
        _is_narrow(table, weight) for weight in weights
    )


def is_narrow(spec: Spec) -> bool:
    """Whether a tensor could be a quantised weight."""
    return len(spec.shape) > 1 and (spec.element.family == "int" or 0 < spec.element.bits <= 8)


def way_out() -> str:
    return advice("Call dequantize() first.", "Pass --dequantize.")


def refuse(table: Table, work: str) -> None:
    if found := companions(table):
        raise ValueError(
            f"{work} needs plain weights, and these are quantised, as {listed(found, 3)} show. "
            + way_out()
        )
