"""Finds where each part of an adapter goes in a table, and applies it there."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from itertools import product

from ..._core.messages import listed, quoted
from ..._core.tensor.base import Tensor
from ..._core.tensor.table import Entry, Table
from ..._core.transform.choice import changed
from ..conversion import LiveModel
from . import weights
from .frozen import Adapted, with_frozen_rows
from .parts import TASK_HEAD, Adapter, Replacement, Update

# What a single file of Stable Diffusion has before a part's names, or else any one module.
_WRAPPER = re.compile(
    r"^(model\.diffusion_model|(cond_stage_model|conditioner\.embedders\.0)\.transformer|[^.]+)\."
)
_ANY_HEAD = re.compile(rf"{TASK_HEAD.pattern}|head\.")


class UnplacedError(ValueError):
    """Names and shapes do not say where, or which way round, a part of the adapter goes."""


class _Names:
    """The base's name for one of the adapter's. Either may have a wrapper's name before it."""

    def __init__(self, table: Table) -> None:
        self._table = table
        # By the name with underscores for dots, as kohya has it: in full, and less its wrapper.
        self._flat: list[dict[str, list[str]]] = [{}, {}]
        for name in table:
            for flat, spelling in zip(self._flat, (name, _WRAPPER.sub("", name)), strict=True):
                flat.setdefault(spelling.replace(".", "_"), []).append(name)

    def find(self, name: str) -> str | None:
        for spelling in (name, _WRAPPER.sub("", name)):
            if spelling in self._table and "." in spelling:
                return spelling
        # transformers 5 saves a CLIP text encoder without that module's name.
        for flat, spelling in product(self._flat, (name, name.removeprefix("text_model_"))):
            if found := flat.get(spelling.replace(".", "_")):
                return found[0] if len(found) == 1 else None
        return None


class Placing:
    """One adapter on one table. With `model`, the table has that model's live names."""

    def __init__(
        self, table: Table, adapter: Adapter, vocabularies: Collection[int], model: LiveModel | None
    ) -> None:
        self._table, self._adapter, self._model = table, adapter, model
        self._vocabularies = vocabularies  # the numbers of rows that may be resized
        self.find: Callable[[str], str | None]
        if model:
            self.find = lambda name: name if name in table else None
        else:
            self.find = _Names(table).find
        self._lost = list(adapter.strays)
        self._ties = {name: names for names in (model.ties if model else ()) for name in names}
        self._by_module: dict[str, list[str]] = {}
        for name in model.names if model else table:
            self._by_module.setdefault(name.rpartition(".")[0], []).append(name)

    def apply(self, scale: float) -> Table:
        table = self._replaced()
        layouts, updated = _inputs_first(table), {}
        for update in self._adapter.updates:
            place, parameter = self._place_of(update)
            bias = place and place.removesuffix("weight") + "bias"
            if place is None or place in updated or ("bias" in update.parts and bias not in table):
                self._lost += update.names
                continue
            weight = table[place].tensor
            is_fused = parameter is not None and len(weight.shape) == 3
            strength = scale * update.strength(parameter, weight.shape[0] if is_fused else 1)
            inputs_first = (
                (is_fused or parameter is None)
                and weights.is_square(weight, update)
                and self._is_inputs_first(place, update, None if is_fused else layouts)
            )
            merge = weights.with_experts if is_fused else weights.with_factors
            updated[place] = update.early.informing(
                merge(weight, place, update, strength, inputs_first)
            )
            if len(weight.shape) == 2:
                updated[place] = Adapted(updated[place], weight)
            if bias and "bias" in update.parts:
                new = weights.with_bias(table[bias].tensor, bias, update, strength)
                updated[bias] = update.early.informing(new)
        if self._lost:
            raise UnplacedError(
                f"{len(self._lost):,} of the adapter's tensors have no place of their own in the "
                f"checkpoint: {listed(self._lost, 5)}. Its names are {listed(table, 3)}."
            )
        return changed(table, updated)

    def _replaced(self) -> Table:
        """The table with the tensors that the adapter holds whole, and its trained tokens."""
        table, new, added = self._table, dict[str, Tensor](), dict[str, Entry]()
        with_rows = {
            replacement.target
            for replacement in self._adapter.replacements
            if replacement.rows is not None
        }
        trained = {
            replacement.target for replacement in self._adapter.replacements if replacement.is_copy
        }
        for replacement in self._adapter.replacements:
            place = self.find(replacement.target)
            if place is None and self._may_add(replacement):
                added[replacement.target] = Entry(
                    weights.replaced(None, replacement.target, replacement, False), replacement.name
                )
            elif place is None:
                self._lost.append(replacement.name)
            else:
                old = (
                    new.get(place, table[place].tensor) if replacement.rows else table[place].tensor
                )
                tensor = self._in_place_of(old, place, replacement, replacement.target in trained)
                # peft puts the input embedding's tokens into all that is tied to it too.
                is_shared = not replacement.is_copy and (
                    replacement.rows is None or place == (self._model and self._model.embedding)
                )
                others = set(self._ties.get(place, ())) - (with_rows if replacement.rows else set())
                new |= dict.fromkeys([place, *(others if is_shared else ())], tensor)
        sizes = {table[n].tensor.shape[:1]: tensor.shape[:1] for n, tensor in new.items()}
        # peft does not save this buffer, which transformers resizes with the embedding.
        for name in filter(lambda name: name.endswith("final_logits_bias"), table):
            bias = table[name].tensor
            if len(bias.shape) == 2 and sizes.get(bias.shape[1:], bias.shape[1:]) != bias.shape[1:]:
                new.setdefault(name, weights.with_columns(bias, *sizes[bias.shape[1:]]))
        return changed(table, new).replace({}, list(added.items()))

    def _in_place_of(self, old: Tensor, place: str, new: Replacement, is_trained: bool) -> Tensor:
        is_head = is_trained or _ANY_HEAD.search(place) is not None
        may_resize = is_head or bool(old.shape and old.shape[0] in self._vocabularies)
        tensor = weights.replaced(old, place, new, may_resize)
        if new.is_frozen and not is_trained:
            return with_frozen_rows(old, place, new, tensor)
        return tensor if new.rows is None else Adapted(tensor, old)

    def _may_add(self, replacement: Replacement) -> bool:
        is_known = self._model is None or replacement.target in self._by_module.get(
            replacement.target.rpartition(".")[0], ()
        )
        has_copy = any(
            o.is_copy and o.target == replacement.target for o in self._adapter.replacements
        )
        return has_copy and is_known

    def _place_of(self, update: Update) -> tuple[str | None, str | None]:
        """The tensor that an update is for, and its own name if `target_parameters` chose it."""
        module = update.target.rpartition(".")[0]
        names = self._by_module.get(module, [])
        names = [name for name in names if update.targets_parameter(name.rpartition(".")[2])]
        if not names:
            # A MultiheadAttention has no weight of that name.
            place = self.find(update.target) or self.find(f"{module}.in_proj_weight")
            return place, "weight" if update.targets_parameter("weight") else None
        if self._model:  # the last parameter has the outermost wrapper
            names = names[::-1][update.depth :][:1]
        else:
            names = [n for n in names if weights.fits_experts(self._table[n].tensor, update)]
        if len(names) != 1 or names[0] not in self._table:
            return None, None
        return names[0], names[0].rpartition(".")[2]

    def _is_inputs_first(self, name: str, update: Update, layouts: dict[str, bool] | None) -> bool:
        """Which way a square weight lies. peft's one flag is only that of the last layer."""
        if self._model:
            return name in self._model.inputs_first
        if layouts is not None:
            flag = bool((update.config or {}).get("fan_in_fan_out"))
            parent = name.rsplit(".", 2)[0] if name.count(".") > 1 else ""
            if parent in layouts:
                return layouts[parent]
            is_alone = sum(not other.is_embedding for other in self._adapter.updates) == 1
            if (is_alone and update.config) or not (flag or any(layouts.values())):
                return flag
        raise UnplacedError(
            f"Tensor {quoted(name)} is square, and nothing says whether its inputs or its outputs "
            "come first."
        )


def _inputs_first(table: Table) -> dict[str, bool]:
    """For each module, whether its first layer that is not square lies [inputs, outputs]."""
    found: dict[str, bool] = {}
    for name, spec in zip(table, table.specs, strict=True):
        bias = name.removesuffix("weight") + "bias"
        if name.count(".") > 1 and len(set(spec.shape)) == len(spec.shape) == 2 and bias in table:
            found.setdefault(name.rsplit(".", 2)[0], table[bias].tensor.shape == spec.shape[1:])
    return found
