"""Which of a model's weights can be quantised, and what its loader must be told of the others.

The loader takes every Linear layer that `ignore` does not name for a quantised one. A mistake there
loads with no error, and gives nonsense. So that list is made from the very model that will load it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ..._core.errors import UnsupportedError
from ..._core.header.dtypes import Shape
from ..._core.messages import advice, listed, quoted
from ..._core.tensor.base import Reindex, Tensor
from ..._core.tensor.table import Table
from ..conversion import part, unstacked
from ..live import Built

_IN_A_LAYER = re.compile(r"\.\d+\.")
_ROUTER = re.compile(r"(\.gate|router(\.\w+)?|shared_expert_gate)\.weight$")
_TOWER = re.compile(r"vision|visual|audio")
_EXPERT_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Layer(NamedTuple):
    """A stored weight of a Linear layer or an expert."""

    live: str
    is_expert: bool = False  # if so, `live` holds all the experts of its layer
    refusal: str = ""  # why it cannot be quantised
    reluctance: str = ""  # why it is not by default


def layers_of(model: Built, shapes: Mapping[str, Shape], is_packed: bool) -> dict[str, Layer]:
    described, linear = model.described(shapes), set(model.linear_weights())
    tied = {name for tie in described.ties for name in tie}
    layers: dict[str, Layer] = {}
    for stored, steps, (live, *others) in described.conversions:
        names = [name for group in stored for name in group]
        is_expert = steps[:1] == [("stack", 0)] and all(n.endswith(".weight") for n in names)
        refusal = reluctance = ""
        if not is_expert and live not in linear:
            if len(model.shapes[live]) < 3 or "expert" not in live:
                continue
            refusal = "transformers loads these experts only as they are"
        elif not is_expert and (steps or others):
            refusal = "transformers rearranges it as it loads it"
        elif live in tied:
            refusal = "it is tied to another weight"
        elif is_packed and live in model.touched_on_load:
            refusal = "transformers can load it in FP8, and not in 4 bits"
        if not _IN_A_LAYER.search(live):
            reluctance = "it is a head, or lies outside the layers"
        elif _ROUTER.search(live):
            reluctance = "it is a router"
        elif _TOWER.search(live) and "text_config." in model.sections:
            reluctance = "it is in a vision or audio tower"
        layers |= dict.fromkeys(names, Layer(live, is_expert, refusal, reluctance))
    return layers


def split_experts(table: Table, plain: Built, model: Built) -> dict[str, dict[str, Tensor]]:
    """For each tensor that holds all experts, one for each, if `model` can load it so.

    `plain` is the same model as it is built with no quantisation.
    """
    described, changes = plain.described(table.shapes()), dict[str, dict[str, Tensor]]()
    fused = {c.live[0]: c for c in described.conversions if len(c.stored) == len(c.stored[0]) == 1}
    for live, first in fused.items():
        second = fused.get(live.removesuffix("gate_up_proj") + "down_proj")
        if not (live.endswith(".gate_up_proj") and second):
            continue
        names, tensors = (first.stored[0][0], second.stored[0][0]), []
        for name, conversion in zip(names, (first, second), strict=True):
            tensor = table[name].tensor
            is_turned = table[name].tensor.shape != plain.shapes[conversion.live[0]]
            if is_turned != (conversion.live[0] not in model.shapes):  # so that outputs come first
                tensor = tensor.reindex(Reindex.of(tensor.shape, axes=(0, 2, 1)))
            tensors.append(tensor)
        for ends in _EXPERT_NAMES:
            parts = list(_each_expert(names[0].rpartition(".")[0], ends, *tensors))
            shapes = {name: tensor.shape for of_one in parts for name, tensor in of_one.items()}
            if len(layers_of(model, shapes, is_packed=False)) == len(shapes):
                changes.update(zip(names, parts, strict=True))
                break
    return changes


def _each_expert(
    parent: str, ends: tuple[str, ...], gate_up: Tensor, down: Tensor
) -> Iterator[dict[str, Tensor]]:
    half, (gate, up, last) = gate_up.shape[1] // 2, ends
    yield {
        f"{parent}.{number}.{end}.weight": part(matrix, 0, start, start + half)
        for number, matrix in enumerate(unstacked(gate_up))
        for end, start in ((gate, 0), (up, half))
    }
    yield {f"{parent}.{n}.{last}.weight": matrix for n, matrix in enumerate(unstacked(down))}


def for_loader(
    config: dict[str, Any], model: Built, shapes: Mapping[str, Shape], quantized: Collection[str]
) -> dict[str, Any]:
    """The config in the names of `model`. `shapes` are those of the weights while plain."""
    layers = layers_of(model, shapes, config["format"] != "float-quantized")
    [(key, group)] = config["config_groups"].items()
    for name in quantized:
        if name not in layers or layers[name].refusal:
            why = layers[name].refusal if name in layers else "it is no Linear layer's weight"
            raise ValueError(f"transformers cannot load {quoted(name)} quantised, since {why}.")
    experts = {name: shapes[name] for name, layer in layers.items() if layer.is_expert}
    _check_experts(config, experts, quantized)
    taken = {layers[name].live for name in quantized}
    plain = [name for name in model.linear_weights() if name not in taken]
    plain += [name for name in experts if name not in quantized]
    return config | {
        "config_groups": {key: group | {"targets": ["Linear"]}},
        "ignore": [name.removesuffix(".weight") for name in plain],
    }


def _check_experts(
    config: dict[str, Any], experts: dict[str, Shape], quantized: Collection[str]
) -> None:
    """transformers 5.27 joins a mixture's experts by code of its own, which knows less."""
    [group] = config["config_groups"].values()
    taken, block = experts.keys() & set(quantized), group["weights"].get("block_structure")
    if config["format"] != "float-quantized" and (plain := experts.keys() - taken):
        problem = f"drops experts that are left plain, such as {listed(sorted(plain), 2)}"
    elif taken and config["format"] == "nvfp4-pack-quantized":
        problem = "ignores the global scale of a mixture's experts"
    elif block and any(max(experts[name]) > min(block) for name in taken):
        problem = "cannot apply a grid of scales to a mixture's experts"
    else:
        return
    raise UnsupportedError(
        f"With this scheme, transformers {problem}. Use fp8, or int4 or mxfp4 on every expert. "
        + advice("For int4, group_size= may make them fit.", "For int4, a smaller group may fit.")
    )
