"""Where each part of an adapter goes in its base."""

from __future__ import annotations

import re
from collections.abc import Iterator
from math import prod

import numpy as np

from tensorkeep.errors import listed, quoted
from tensorkeep.lora.files import Adapter, Update
from tensorkeep.lora.merging import merged
from tensorkeep.quantized import signs
from tensorkeep.tensor.base import Reindex, Tensor, readable
from tensorkeep.tensor.reshaping import reshape
from tensorkeep.tensor.rounding import cast
from tensorkeep.tensor.stored import InMemory
from tensorkeep.tensor.table import Entry, Table
from tensorkeep.transform.choice import changed

HEAD = "lm_head.weight"
_VOCABULARY = re.compile(r"(^|\.)(wte|embed_tokens|word_embeddings|shared)\.weight$")
_ONE = InMemory(np.ones((1, 1), np.float32), "")
_WRAPPER = re.compile(r"^(model\.diffusion_model|[^.]+)\.")


class _Names:
    """The base's name for one of the adapter's. Either may have a wrapper's name before it."""

    def __init__(self, table: Table) -> None:
        self._table = table
        # By the name with underscores for dots, as kohya has it: in full, and less its wrapper.
        self._flat: list[dict[str, list[str]]] = [{}, {}]
        for name in table:
            for flat, own in zip(self._flat, (name, _WRAPPER.sub("", name)), strict=True):
                flat.setdefault(own.replace(".", "_"), []).append(name)

    def find(self, name: str) -> str | None:
        for own in (name, _WRAPPER.sub("", name)):
            if own in self._table and "." in own:
                return own
        for flat in self._flat:
            if found := flat.get(name.replace(".", "_")):
                return found[0] if len(found) == 1 else None
        return None


def apply(base: Table, adapter: Adapter, scale: float, may_be_tied: bool) -> Table:
    """`may_be_tied` says that the output layer may be the embedding, and so not be stored."""
    signs.refuse(base, "LoRA")
    wanted = {*adapter.replacements, *[f"{update.module}.weight" for update in adapter.updates]}
    if HEAD in wanted and (implied := _implied_head(base, may_be_tied)):
        base = base.replace({}, [(HEAD, base[implied])])
    names, lost = _Names(base), list(adapter.strays)
    new: dict[str, Tensor] = {}
    added = []
    for own, (name, tensor, may_be_new) in adapter.replacements.items():
        place = names.find(own)
        if place is None:
            added += [(own, Entry(tensor, name))] if may_be_new else []
            lost += [] if may_be_new else [name]
        else:
            old = base[place].tensor.spec.element
            new[place] = (
                cast(tensor, old, place) if old.family == tensor.spec.element.family else tensor
            )
    table = changed(base, new)
    layouts = _inputs_first(table)
    updated: dict[str, Tensor] = {}
    for update in adapter.updates:
        place = names.find(f"{update.module}.weight")
        own_bias = place and place.removesuffix("weight") + "bias"
        if place is None or place in updated or ("bias" in update.parts and own_bias not in table):
            lost += update.names
            continue
        parent = place.rsplit(".", 2)[0] if place.count(".") > 1 else ""
        inputs_first = layouts.get(parent, update.inputs_first)
        weight = _weight(table, place, update, scale * update.scale, inputs_first)
        updated[place] = update.early.informing(weight)
        if own_bias and "bias" in update.parts:
            bias = _bias(table, own_bias, update, scale * update.scale)
            updated[own_bias] = update.early.informing(bias)
    if lost:
        raise ValueError(
            f"{len(lost):,} of the adapter's tensors have no place of their own in the checkpoint: "
            f"{listed(lost)}. Its names are {listed(base, 3)}. Rename either side so that they "
            "agree, or select the part of the adapter that is for this checkpoint."
        )
    return changed(table, updated).replace({}, added)


def _implied_head(base: Table, may_be_tied: bool) -> str | None:
    """The embedding that stands for an output layer which is not stored."""
    embeddings = list(filter(_VOCABULARY.search, base))
    is_stored = any(name.endswith(HEAD) for name in base)
    return embeddings[0] if may_be_tied and len(embeddings) == 1 and not is_stored else None


def untied(base: Table, result: Table, may_be_tied: bool = True) -> list[list[str]]:
    """The groups of names that were one tensor, and are no longer."""
    ties: dict[str, list[str]] = {}
    for name, target in base.aliases(views=False).items():
        ties.setdefault(target, [target]).append(name)
    if HEAD in result and (implied := _implied_head(base, may_be_tied)):
        ties.setdefault(implied, [implied]).append(HEAD)
    return [names for names in ties.values() if len({result[n].tensor.key() for n in names}) > 1]


def tie_warnings(base: Table, result: Table, may_be_tied: bool) -> Iterator[str]:
    for names in untied(base, result, may_be_tied):
        yield (
            f"The adapter unties {listed(names)}: each now has values of its own. Set "
            "tie_word_embeddings to false in the model's config, or a loader may tie them again."
        )
    name = _implied_head(result, may_be_tied)
    if name in base and name and base[name].tensor.key() != result[name].tensor.key():
        yield (
            f"The adapter changes {quoted(name)}. If the model ties its output layer to that, the "
            "output layer changes too, as it does not under the adapter alone. To keep it as it "
            f"was, first add it with Checkpoint.tie({HEAD!r}, {quoted(name)})."
        )


def _weight(table: Table, name: str, update: Update, scale: float, inputs_first: bool) -> Tensor:
    weight, down, up = readable(table[name].tensor), update.parts["down"], update.parts["up"]
    magnitude = update.parts.get("magnitude")
    if weight.spec.element.family != "float" or weight.spec.element.bits <= 8:
        raise ValueError(
            f"Tensor {quoted(name)} is {weight.spec}, which is quantised. {signs.way_out()}"
        )
    if min(len(part.shape) for part in (weight, down, up)) < 2 or not weight.spec.size:
        raise _misfit(name, weight, update)
    rank, outputs, inputs = down.shape[0], up.shape[0], prod(down.shape[1:])
    fits = weight.shape[0] == outputs and (
        weight.shape[1:] == down.shape[1:]
        or (weight.shape[1] == down.shape[1] == inputs == prod(weight.shape[1:]))
    )
    turned = weight.shape == (inputs, outputs)
    if fits and turned:
        turned = update.is_embedding or inputs_first
    fits = turned or (fits and not update.is_embedding)
    if (
        not fits
        or not up.shape[1] == rank == prod(up.shape[1:])
        or (magnitude and magnitude.spec.size != outputs)
    ):
        raise _misfit(name, weight, update)
    up, magnitude = reshape(up, (outputs, rank)), magnitude and reshape(magnitude, (outputs,))
    if not turned:
        return merged(weight, up, reshape(down, (rank, *weight.shape[1:])), scale, name, magnitude)
    left, right = (
        t.reindex(Reindex.of(t.shape, axes=(1, 0))) for t in (reshape(down, (rank, inputs)), up)
    )
    return merged(weight, left, right, scale, name, magnitude, axis=1)


def _inputs_first(table: Table) -> dict[str, bool]:
    """For each module, what its first layer that is not square shows by its bias.

    peft has one flag for all layers, so that decides for the square ones beside it.
    """
    found: dict[str, bool] = {}
    for name, spec in zip(table, table.specs, strict=True):
        bias = name.removesuffix("weight") + "bias"
        if name.count(".") > 1 and len(set(spec.shape)) == len(spec.shape) == 2 and bias in table:
            found.setdefault(name.rsplit(".", 2)[0], table[bias].tensor.shape == spec.shape[1:])
    return found


def _bias(table: Table, name: str, update: Update, scale: float) -> Tensor:
    """As a weight of one column, whose other factor is 1."""
    bias, gain = table[name].tensor, update.parts["bias"]
    if bias.shape != gain.shape or len(bias.shape) != 1:
        raise _misfit(name, bias, update)
    columns = [reshape(tensor, (*bias.shape, 1)) for tensor in (bias, gain)]
    return reshape(merged(columns[0], columns[1], _ONE, scale, name), bias.shape)


def _misfit(name: str, weight: Tensor, update: Update) -> ValueError:
    parts = listed(f"{role}: {tensor.spec}" for role, tensor in update.parts.items())
    return ValueError(
        f"Tensor {quoted(name)} is {weight.spec}, which the adapter's factors do not fit: {parts}. "
        "Check that the adapter was trained on this model."
    )
