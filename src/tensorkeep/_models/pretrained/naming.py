"""Gives the tensors of a training step the names that its base has in its files.

A step has the names of the live model: inside DDP's and torch.compile's wrappers, with peft's
factors beside the weights, and after transformers has renamed and fused them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..._core.errors import warn
from ..._core.header import skeleton
from ..._core.messages import listed
from ..._core.reader import arrays
from ..._core.tensor.equality import are_equal
from ..._core.tensor.table import Table
from ..._state.identities import WRAPPERS, unwrapped
from ..conversion import LiveTable
from ..lora import applying, parts
from .checking import Judge

_OUTER = re.compile(rf"^(({'|'.join(WRAPPERS)})\.)+")
_OF_ADAPTER = re.compile(r"(\.(?:lora_\w+|modules_to_save|trainable_tokens_delta))\.([^.]+)")
_OF_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


def without_wrappers(table: Table, base: Table | None) -> Table:
    known, names = base or Table.of({}), {}
    for row, name in enumerate(table):
        inner = _OUTER.sub("", name)
        if not skeleton.is_rank_copy(name):
            names[next((n for n in (name, inner) if n in known), None) or unwrapped(name)] = row
    if list(names) == table.names or len(names) < sum(not skeleton.is_rank_copy(n) for n in table):
        return table
    return table.take(list(names.values()), list(names))


def is_peft_model(table: Table) -> bool:
    """Whether it is the state of a whole live peft model, whose factors bear an adapter's name."""
    factor = re.compile(r"\.lora_(A\.[^.]+\.weight|embedding_A\.[^.]+)$")
    has_factors = any(name.startswith(parts.PEFT) and factor.search(name) for name in table)
    return has_factors and any(".base_layer." in name and ".lora_" not in name for name in table)


def merged(table: Table, config: Mapping[str, Any], adapters: Sequence[Mapping[str, Any]]) -> Table:
    if not adapters:
        raise ValueError(
            f"This is a peft model, and only its {parts.CONFIG_FILE} says how strongly its factors "
            "count. Write that with model.active_peft_config.save_pretrained(folder), and add the "
            "folder to files_from."
        )
    weights, factors, names = {}, {}, set()
    for name, entry in table.items():
        if found := _OF_ADAPTER.search(name):
            names.add(found[2])
            factors[_OF_ADAPTER.sub(r"\1", name)] = entry
        elif ".trainable_tokens_original." not in name:
            weights[_OF_WRAPPER.sub("", name.removeprefix(parts.PEFT))] = entry
    if len(names) > 1:
        raise ValueError(
            f"This peft model has the adapters {listed(sorted(names))}, and nothing says which are "
            "active. Leave out all but one with select(exclude=)."
        )
    adapter = parts.read(arrays.of_table(Table.of(factors)), adapters[-1], {})
    applied = applying.apply(Table.of(weights), adapter, 1.0, config, adapters[-1], are_equal)
    for message in applied.warnings:
        warn(message)
    return applied.table


def as_stored(table: Table, base: Table, judge: Judge) -> Table:
    """With the base's names, if it has all the live ones in their places. Else it is unchanged."""
    if table.keys() <= base.keys() or _have_moved(table) or judge.model is None:
        return table
    model = judge.model.described(base.shapes())
    view = LiveTable(base, model)
    fused = [name for step in model.conversions if step.steps for name in step.live]
    if not view.has_all(table) or any(
        table[n].tensor.shape != view.table[n].tensor.shape for n in fused
    ):
        return table
    keys = [{table[name].tensor.key() for name in tie if name in table} for tie in model.ties]
    stored = view.stored(table, with_ties=any(len(distinct) > 1 for distinct in keys))
    taken = {name for step in model.conversions for group in step.stored for name in group}
    return stored.without(base.keys() - taken - table.keys())


def _have_moved(table: Table) -> bool:
    number = re.compile(r"\.(\d+)\.").findall
    pairs = zip(table, table.source_names, strict=True)
    return any(number(f".{name}") != number(f".{source}") for name, source in pairs)
