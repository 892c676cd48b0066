"""What an adapter holds, as peft, diffusers and kohya write it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.errors import FormatError, UnsupportedError, listed, quoted
from tensorkeep.format import jsontext
from tensorkeep.tensor import loading
from tensorkeep.tensor.base import Tensor, readable
from tensorkeep.tensor.contents import Contents

CONFIG_FILE = "adapter_config.json"
_PEFT = "base_model.model."
_NAME = re.compile(
    r"(?P<prefix>base_model\.model\.|lora_(?:unet|te[123]?)_"
    r"|(?:unet|transformer|text_encoder(?:_[23])?|diffusion_model)\.|)"
    r"(?P<module>.+?)(?:"
    r"(?P<down>\.lora_A(?:\.default)?\.weight|[._]lora[._]down\.weight|\.lora_embedding_A)"
    r"|(?P<up>\.lora_B(?:\.default)?\.weight|[._]lora[._]up\.weight|\.lora_embedding_B)"
    r"|(?P<bias>\.lora_B\.bias)|(?P<magnitude>\.lora_magnitude_vector(?:\.weight)?)|(?P<alpha>\.alpha))"
)
_OTHER_KINDS = re.compile(r"\.(hada_|lokr_|oft_|lora_mid|dora_scale|diff$|diff_b$|lora_[abE]$)")
# Any other option that is on changes what the factors mean, or presumes an altered base.
_OPTIONS = re.compile(
    r"use_(?!rslora$|dora$).*|(?!eva_|megatron_).*_config"
    r"|target_parameters|layer_replication|alora_invocation_tokens|trainable_token_indices"
)
_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass
class Update:
    """The factors for one module: its weight gains `scale * up @ down`."""

    prefix: str
    module: str
    names: list[str] = field(default_factory=list)
    parts: dict[str, Tensor] = field(default_factory=dict)  # down, up, bias, magnitude, alpha
    is_embedding: bool = False
    scale: float = 1.0
    inputs_first: bool = False  # what the config says of its base, for want of better
    early: loading.EarlyReads = field(default_factory=loading.EarlyReads)  # reads its alpha


@dataclass
class Adapter:
    updates: list[Update]
    # The name in the base -> the name here, the tensor, and whether the base may lack it.
    replacements: dict[str, tuple[str, Tensor, bool]]
    strays: list[str]


def read(contents: Contents, config: Mapping[str, Any] | None) -> Adapter:
    """`config` is that of a peft folder."""
    table = contents.table
    if others := list(filter(_OTHER_KINDS.search, table)):
        raise UnsupportedError(
            f"The tensors {listed(others, 3)} are not plain LoRA, and only that can be merged. "
            "Merge this adapter with the tool that trained it."
        )
    is_peft = any(name.startswith(_PEFT) for name in table)
    if is_peft and config is None:
        raise FormatError(
            f"This is a peft adapter, and only its {CONFIG_FILE} says how strongly it counts. Open "
            "the folder that holds both."
        )
    updates: dict[tuple[str, str], Update] = {}
    adapter = Adapter([], {}, [])
    if config is not None:
        _check_options(config)
    for name, entry in table.items():
        found = _NAME.fullmatch(name)
        if found and not (is_peft and found.lastgroup == "alpha"):
            key = found["prefix"], found["module"]
            update = updates.setdefault(key, Update(*key))
            update.names.append(name)
            update.parts[str(found.lastgroup)] = readable(entry.tensor)
            update.is_embedding |= ".lora_embedding_" in name
        elif config is not None and name.startswith(_PEFT) and ".lora_" not in name:
            own = name.removeprefix(_PEFT).replace(".base_layer.", ".")
            is_saved = any(f".{m}." in f".{own}" for m in config.get("modules_to_save") or ())
            adapter.replacements[own] = name, readable(entry.tensor), is_saved
        else:
            adapter.strays.append(name)
    for update in updates.values():
        if {"down", "up"} <= update.parts.keys() and len(update.parts) == len(update.names):
            _set_scale(update, config or _config_in(contents.metadata, update.prefix))
            adapter.updates.append(update)
        else:
            adapter.strays += update.names
    if not adapter.updates:
        raise FormatError(f"No pair of LoRA factors is among the names {listed(table, 5)}.")
    return adapter


def _config_in(metadata: Mapping[str, str], prefix: str) -> Mapping[str, Any] | None:
    """diffusers keeps peft's config in the metadata, with each key under its component's name."""
    if "lora_adapter_metadata" not in metadata:
        return None
    found = jsontext.decode(metadata["lora_adapter_metadata"].encode(), "lora_adapter_metadata")
    items = found.items() if isinstance(found, dict) else ()
    config = {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}
    _check_options(config)
    return config or None


def _check_options(config: Mapping[str, Any]) -> None:
    refused = [key for key, value in config.items() if value and _OPTIONS.fullmatch(key)]
    for key, allowed in (("peft_type", ("LORA",)), ("init_lora_weights", _STARTS)):
        if key in config and config[key] not in allowed:
            refused.insert(0, f"{key}={config[key]}")
    if refused:
        raise UnsupportedError(
            f"This adapter has {listed(refused)}, so it is not plain LoRA on an unchanged base. "
            "Merge it with peft."
        )


def _set_scale(update: Update, config: Mapping[str, Any] | None) -> None:
    down = update.parts["down"]
    rank = down.shape[0] if down.shape else 0

    def setting(key: str, patterns: str) -> Any:
        assert config
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", update.module):
                return value
        return config.get(key, 8)  # peft's default

    alpha = update.parts.get("alpha")
    value = update.early.read(alpha).item() if alpha and alpha.spec.size == 1 else None
    try:
        if alpha:
            if value is None:
                raise ValueError("its alpha is not one number")
            update.scale = float(value) / rank
        elif config:
            if setting("r", "rank_pattern") != rank:
                raise ValueError(f"its rank is {rank}, and not {setting('r', 'rank_pattern')}")
            update.scale = setting("lora_alpha", "alpha_pattern") / (
                rank**0.5 if config.get("use_rslora") else rank
            )
            update.inputs_first = bool(config.get("fan_in_fan_out"))
    except (ValueError, TypeError, AttributeError, ZeroDivisionError, re.error) as error:
        raise FormatError(
            f"The adapter's settings do not fit its module {quoted(update.module)}: "
            f"{quoted(str(error))}. Check that its config belongs to it."
        ) from None
