"""Whether a checkpoint is quantised, from its names and dtypes alone."""

from __future__ import annotations

import re

from tensorkeep.errors import advice, listed
from tensorkeep.tensor.table import Table

# What lies beside a quantised weight. The rest of the name is that of its module, or of the weight.
_COMPANION = re.compile(
    r"(_scale_inv|_scales|_scale|\.(scales|scale|scale_weight|comfy_quant|SCB|absmax|qweight"
    r"|weight_packed))$"
)


def companions(table: Table) -> list[str]:
    """The scales and their like, each of which shows a quantised weight."""
    found = []
    for name in filter(_COMPANION.search, table):
        stem = _COMPANION.sub("", name)
        weights = (stem, f"{stem}.weight", f"{stem}.qweight", f"{stem}_packed", f"{stem}_blocks")
        if name.endswith((".absmax", ".qweight", "_packed")) or any(
            _is_narrow(table, weight) for weight in weights
        ):
            found.append(name)
    return found


def _is_narrow(table: Table, name: str) -> bool:
    if name not in table:
        return False
    spec = table[name].tensor.spec
    return len(spec.shape) > 1 and (spec.element.family == "int" or 0 < spec.element.bits <= 8)


def way_out() -> str:
    return advice("Call dequantize() first.", "Pass --dequantize.")


def refuse(table: Table, work: str) -> None:
    if found := companions(table):
        raise ValueError(
            f"{work} needs plain weights, and these are quantised, as {listed(found, 3)} show. "
            + way_out()
        )
