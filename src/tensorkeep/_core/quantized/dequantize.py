"""Finds a checkpoint's quantisation config, and replaces each weight that it explains."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import FormatError, UnsupportedError
from ..header import jsontext
from ..header.dtypes import BY_CODE, DType
from ..messages import advice, listed, quoted
from ..storage.configs import read_config
from ..storage.location import Location
from ..tensor.base import Tensor, readable
from ..tensor.contents import Contents, Origin
from ..tensor.rounding import cast
from ..tensor.table import Entry, Table
from . import signs
from .operations import LayoutError, divided
from .schemes import (
    SCHEMES,
    Config,
    QuantizedWeight,
    check_config,
    refusal,
)

CARRIED = "quantization_config"  # the metadata key in which `adapters.quantize` leaves its config

# The scales of activations and of the attention cache, which mean nothing beside plain weights.
# Some models have real parameters with such names.
_ACTIVATIONS = re.compile(
    r"(.*)(\.(input|output|[kvq]|kv)_(global_scale|scale|zero_point|scale_ub)"
    r"|[._]activation_scale|\.qscale_act)",
    re.DOTALL,
)
_WITH_ACTIVATIONS = ("fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
# AWQ divides an activation's output by this, so in a plain model the next layer must.
_AWQ_DIVISOR = re.compile(r"(.*)\.(act|gelu_impl|act_fn|activation_fn)\.scales", re.DOTALL)


def carried(contents: Contents) -> dict[str, Any] | None:
    if (text := contents.metadata.get(CARRIED)) is None:
        return None
    config = jsontext.decode(text.encode(), f"The metadata key {CARRIED}")
    is_ours = isinstance(config, dict) and config.get("quant_method") == "compressed-tensors"
    groups = is_ours and isinstance(config.get("format"), str) and config.get("config_groups")
    return config if isinstance(groups, dict) and list(groups) == ["group_0"] else None


def dequantized(source: Contents, config: Config | None, target: DType) -> Contents:
    origin = Origin(dequantized, (config, target), [source])
    result = source.derive(dequantize(source.table, config, target), origin)
    result.metadata = {key: value for key, value in source.metadata.items() if key != CARRIED}
    result.is_dequantized = True
    return result


def quantization_beside(file: Location | None) -> Config | None:
    """From the config.json beside a checkpoint, or else from ModelOpt's own file."""
    if found := quantization_of(read_config(file, "config.json")):
        return found
    section = (read_config(file, "hf_quant_config.json") or {}).get("quantization")
    return {"quant_method": "modelopt", **section} if isinstance(section, Mapping) else None


def quantization_of(config: Config | None) -> Config | None:
    """The part of a config.json that says how the weights are quantised, with its quant_method."""
    for holder in (config, *[(config or {}).get(key) for key in ("text_config", "llm_config")]):
        if isinstance(holder, Mapping):
            if isinstance(section := holder.get("quantization"), Mapping):
                return {"quant_method": "modelopt" if "quant_algo" in section else "mlx", **section}
            if isinstance(section := holder.get("quantization_config"), Mapping):
                guess = "bitsandbytes" if "load_in_4bit" in section else None
                return {"quant_method": "modelopt" if "quant_algo" in section else guess, **section}
            if isinstance(section := holder.get("compression_config"), Mapping):
                return {"quant_method": "compressed-tensors", **section}
    return config if config and "quant_method" in config else None


def dequantize(table: Table, config: Config | None, target: DType) -> Table:
    shown = signs.companions(table)
    if any(name.endswith((".comfy_quant", ".scale_weight")) for name in shown):
        raise refusal("one of ComfyUI's formats")
    if config is None:
        if shown:
            raise UnsupportedError(
                f"The tensors {listed(shown, 3)} show quantised weights, and no config.json beside "
                "them has a quantization_config to say how. Put one there"
                + advice(", or pass config=.", ".")
            )
        return table
    method = config.get("quant_method")
    if not isinstance(method, str) or method not in SCHEMES:
        raise refusal(f"the method {quoted(method)}")
    check_config(method, config)
    scheme, markers = SCHEMES[method]
    matches = map(_AWQ_DIVISOR.fullmatch, table if method == "awq" else ())
    divisors = {found[1]: found[0] for found in matches if found}  # by the module that holds each
    changes: dict[str, list[tuple[str, Entry]]] = {}
    made = set()
    for name in shown:
        if marker := next(filter(name.endswith, markers), None):
            prefix = name.removesuffix(marker)
            # A weight that may still be divided is rounded only after that.
            dtype = BY_CODE["F32"] if prefix.rpartition(".")[0] in divisors else target
            module = QuantizedWeight(table, prefix, prefix + markers[marker], config, dtype)
            weight = _applied(scheme, module, table)
            first = max(module.taken, key=lambda taken: table[taken].tensor.spec.nbytes)
            changes |= {taken: [] for taken in module.taken}
            changes[first] = [(module.name, table[first].holding(weight))]
            made.add(module.name)
    if method in _WITH_ACTIVATIONS:
        changes |= {name: [] for name in _activation_scales(table, made, config)}
    result = _folded(table.replace(changes), divisors, made, target)
    _refuse_what_is_left(result, method)
    return result


def _refuse_what_is_left(result: Table, method: str) -> None:
    left = signs.companions(result) or [
        name
        for name, spec in zip(result, result.specs, strict=True)
        if (spec.element.family == "float" and spec.element.bits <= 8)
        or (signs.is_narrow(spec) and name.endswith("weight"))
    ]
    if left:
        raise UnsupportedError(
            f"The tensors {listed(left, 5)} are quantised in a way that {quoted(method)} does not "
            "explain. Leave them out, or load the checkpoint with the library that made it."
        )


def _activation_scales(table: Table, weights: set[str], config: Config) -> list[str]:
    """Those of quantised weights, and of the attention cache if the config quantises that."""
    owners = {*weights, *[name.removesuffix(".weight") for name in weights]}
    has_cache = any(value and key.startswith("kv_cache") for key, value in config.items())
    found = []
    for match in filter(None, map(_ACTIVATIONS.fullmatch, table)):
        is_scalar = table[match[0]].tensor.shape[-1:] in ((), (1,))  # perhaps one for each head
        if match[1] in owners or (has_cache and is_scalar and match[3] in ("k", "v", "q", "kv")):
            found.append(match[0])
    return found


def _folded(table: Table, divisors: dict[str, str], made: set[str], target: DType) -> Table:
    """Divide the input columns of the layer after each of AWQ's scaled activations."""
    if not divisors:
        return table
    changes: dict[str, list[tuple[str, Entry]]] = {}
    siblings: dict[str, list[str]] = {}
    for name in table:
        if name.endswith(".weight"):
            siblings.setdefault(name.rsplit(".", 2)[0], []).append(name)
    for parent, scale_name in divisors.items():
        divisor, names = readable(table[scale_name].tensor), siblings.get(parent, [])
        after = [name for name in names if table[name].tensor.shape[1:] == divisor.shape != ()]
        if len(after) != 1 or len(divisor.shape) != 1:
            raise UnsupportedError(
                f"AWQ divides an activation by {quoted(scale_name)}, and the shapes do not say "
                f"which layer comes after it, among {listed(names, 5)}. Load it with transformers."
            )
        changes[scale_name] = []
        for name in names:
            old = table[name].tensor
            dtype = target if name in made else old.spec.element
            new = divided(old, divisor, dtype, name) if name in after else cast(old, dtype, name)
            changes[name] = [(name, table[name].holding(new))]
    return table.replace(changes)


def _applied(
    scheme: Callable[[QuantizedWeight], Tensor], module: QuantizedWeight, table: Table
) -> Tensor:
    try:
        return module.early.informing(scheme(module))
    except FormatError:
        raise
    except (LayoutError, LookupError, TypeError, ValueError, AttributeError, re.error) as error:
        found = listed(f"{name}: {table[name].tensor.spec}" for name in module.taken)
        detail = f" ({type(error).__name__}: {quoted(str(error))})" if str(error) else ""
        raise FormatError(
            f"The quantised weight {quoted(module.name)} does not fit its config{detail}. Its "
            f"tensors are {found}. Check that config.json belongs to these weights."
        ) from None
