"""What each scheme stores for a weight, and how compressed-tensors' config describes it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._core.header.dtypes import Shape
from ..._core.tensor import loading
from ..._core.tensor.base import Tensor
from ..._core.tensor.stored import InMemory
from ..._core.tensor.table import Table
from .arithmetic import Kind, Quantizer, global_scale

# The layers that vLLM fuses into one, which must share NVFP4's global scale.
_FUSED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "w3": "w1"}
_FUSED["kv_a_proj_with_mqa"] = "q_a_proj"
_SIDE = 128  # of a block of FP8


class Scheme(NamedTuple):
    name: str
    kind: Kind
    format: str
    strategy: str
    group: int | None = None  # how many inputs share a scale, which must divide a layer's

    def block(self, shape: Shape) -> Shape:
        return (_SIDE, _SIDE) if self.strategy == "block" else (1, self.group or shape[1])


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8", "fp8", "float-quantized", "channel"),
        Scheme("fp8-block", "fp8", "float-quantized", "block"),
        Scheme("int4", "int4", "pack-quantized", "group", 128),
        Scheme("mxfp4", "mxfp4", "mxfp4-pack-quantized", "group", 32),
        Scheme("nvfp4", "nvfp4", "nvfp4-pack-quantized", "tensor_group", 16),
    )
}


def peaks_of(weights: Mapping[str, Tensor]) -> dict[str, float]:
    """For each weight, the largest magnitude among those that it is fused with. This reads them."""
    groups: dict[str, dict[str, Tensor]] = {}
    for name, weight in weights.items():
        key = re.sub(r"\w+(?=\.weight$)", lambda found: _FUSED.get(found[0], found[0]), name)
        rows = Quantizer("nvfp4", weight, (1, weight.shape[1]), name).peaks(weight)
        groups.setdefault(key, {})[name] = rows
    peaks: dict[str, float] = {}
    for group in groups.values():
        found = loading.load(Table.of_tensors(group))
        peak = max(float(rows.astype(np.float32).max()) for rows in found.values())
        peaks |= dict.fromkeys(group, peak)
    return peaks


def stored(scheme: Scheme, name: str, weight: Tensor, peak: float | None) -> dict[str, Tensor]:
    typed = None if peak is None else np.array(peak, np.float32).astype(weight.dtype)
    quantizer = Quantizer(scheme.kind, weight, scheme.block(weight.shape), name, typed)
    tensors = {
        name if scheme.kind == "fp8" else f"{name}_packed": quantizer.codes(weight),
        f"{name}_scale": quantizer.scales(weight),
    }
    if scheme.kind == "int4":
        tensors[f"{name}_shape"] = InMemory(np.array(weight.shape, np.int64), name)
    if typed is not None:
        tensors[f"{name}_global_scale"] = InMemory(np.array([global_scale(typed)]), name)
    return tensors


def config_of(scheme: Scheme, shapes: Collection[Shape], modules: list[str]) -> dict[str, Any]:
    """It names each quantised module. `choosing.for_loader` puts that in a model's own terms."""
    weights = {
        "type": "int" if scheme.kind == "int4" else "float",
        "num_bits": 8 if scheme.kind == "fp8" else 4,
        "symmetric": True,
        "strategy": scheme.strategy,
        "group_size": scheme.group,
        "block_structure": [_SIDE, _SIDE] if scheme.strategy == "block" else None,
        "scale_dtype": {"mxfp4": "torch.uint8", "nvfp4": "torch.float8_e4m3fn"}.get(scheme.kind),
    }
    dynamic, activations = (
        {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": True},
        None,
    )
    if scheme.name == "fp8":
        activations = dynamic | {"strategy": "token"}
    elif scheme.name == "fp8-block" and all(shape[1] % _SIDE == 0 for shape in shapes):
        activations = dynamic | {"strategy": "group", "group_size": _SIDE}
    group = {
        "targets": modules,
        "weights": {key: value for key, value in weights.items() if value is not None},
        "input_activations": activations,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": scheme.format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [],
    }
