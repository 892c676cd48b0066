"""What an adapter holds, as peft, diffusers and kohya write it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..._core.errors import FormatError, UnsupportedError
from ..._core.header import jsontext
from ..._core.messages import listed, quoted
from ..._core.storage.configs import read_config
from ..._core.tensor import loading
from ..._core.tensor.base import Reindex, Tensor, readable
from ..._core.tensor.contents import Contents
from ..._core.tensor.table import Table

CONFIG_FILE = "adapter_config.json"
_OF_KOHYA = re.compile(r"\.(lora_(down|up)\.weight|alpha)$")  # which no config belongs to
PEFT = "base_model.model."
FACTOR = re.compile(
    r"(?P<prefix>base_model\.model\.|lora_(?:unet|te[123]?)_"
    r"|(?:unet|transformer|text_encoder(?:_[23])?|diffusion_model)\.|)"
    r"(?P<module>.+?)(?:"
    r"(?P<down>\.lora_A(?:\.default)?\.weight|[._]lora[._]down\.weight|\.lora_embedding_A)"
    r"|(?P<up>\.lora_B(?:\.default)?\.weight|[._]lora[._]up\.weight|\.lora_embedding_B)"
    r"|(?P<bias>\.lora_B\.bias)|(?P<magnitude>\.lora_magnitude_vector(?:\.weight)?)|(?P<alpha>\.alpha))"
)
_OTHER_KINDS = re.compile(r"\.(hada_|lokr_|oft_|lora_mid|dora_scale|diff$|diff_b$|lora_E$)")
# Any other option that is on changes what the factors mean, or presumes an altered base.
_OPTIONS = re.compile(
    r"use_(?!rslora$|dora$).*|(?!eva_|megatron_).*_config"
    r"|layer_replication|alora_invocation_tokens"
)
_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_TOKENS = ".token_adapter.trainable_tokens_delta"
# The modules that peft saves whole for each task_type, even if modules_to_save is null.
_TASK_HEADS = {
    "SEQ_CLS": ("classifier", "score"),
    "TOKEN_CLS": ("classifier", "score"),
    "QUESTION_ANS": ("qa_outputs",),
}
TASK_HEAD = re.compile(r"(classifier|classification_head|score|qa_outputs)\.")


@dataclass
class Update:
    """The factors for one module: its weight gains `strength * up @ down`."""

    module: str  # as the adapter has it, which is what its config's patterns match
    target: str  # the weight's name
    depth: int  # peft wraps a module once for each parameter: how many wrappers lie outside this
    config: Mapping[str, Any] | None = None
    names: list[str] = field(default_factory=list)
    parts: dict[str, Tensor] = field(default_factory=dict)  # down, up, bias, magnitude, alpha
    is_embedding: bool = False
    alpha: float | None = None  # from its own tensor
    early: loading.EarlyReads = field(default_factory=loading.EarlyReads)  # has read that

    def targets_parameter(self, leaf: str) -> bool:
        """Whether peft's `target_parameters` names this parameter of the module."""
        targets = (self.config or {}).get("target_parameters") or ()
        return any(f".{self.module}.{leaf}".endswith(f".{target}") for target in targets)

    def strength(self, parameter: str | None = None, experts: int = 1) -> float:
        """alpha over the rank. `parameter` is the one that `target_parameters` meant, if any."""
        config, down = self.config, self.parts["down"]
        if not down.spec.size:  # merging says what is wrong with that
            return 1.0
        rank = down.shape[0] // experts if down.shape else 0
        key = self.module if parameter is None else f"{self.module}.{parameter}"

        def setting(name: str, patterns: str) -> Any:
            assert config
            for pattern, value in (config.get(patterns) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", key):
                    return value
            return config.get(name, 8)  # peft's default

        try:
            if "alpha" in self.parts:
                if self.alpha is None:
                    raise ValueError("its alpha is not one number")
                return float(self.alpha) / rank
            if not config:
                return 1.0
            if setting("r", "rank_pattern") != rank:
                raise ValueError(f"its rank is {rank}, and not {setting('r', 'rank_pattern')}")
            divisor = rank**0.5 if config.get("use_rslora") else rank
            return float(setting("lora_alpha", "alpha_pattern") / divisor)
        except (ValueError, TypeError, AttributeError, ZeroDivisionError, re.error) as error:
            raise FormatError(
                f"The adapter's settings do not fit its module {quoted(key)}: "
                f"{quoted(str(error))}. Check that its config belongs to it."
            ) from None


@dataclass
class Replacement:
    """A tensor that the adapter holds whole."""

    name: str  # in the adapter
    target: str
    tensor: Tensor
    # Whether it is a trained copy that only this module uses. If not, it is the base's own
    # parameter, and so the value of every name that is tied to it.
    is_copy: bool = False
    rows: list[int] | None = None  # for trainable tokens: the only rows that it replaces

    @property
    def is_frozen(self) -> bool:
        """Whether it is peft's copy of an embedding or an output layer that was not trained."""
        return not self.is_copy and self.rows is None and len(self.tensor.shape) == 2


@dataclass
class Adapter:
    updates: list[Update]
    replacements: list[Replacement]  # in the order in which they apply
    strays: list[str]

    def targets(self) -> list[Update | Replacement]:
        return [*self.updates, *self.replacements]


def config_beside(contents: Contents) -> dict[str, Any] | None:
    try:
        return read_config(contents.file, CONFIG_FILE)
    except PermissionError:  # which may only mean that it is absent
        if all(_OF_KOHYA.search(name) for name in contents.table):
            return None
        raise


def read(
    contents: Contents, config: Mapping[str, Any] | None, renamed: Mapping[str, str]
) -> Adapter:
    """`config` is that of a peft folder. `renamed` has the caller's names for some targets."""
    table = contents.table
    if any(name.endswith(".lora_a") for name in table):
        table, config = _of_mlx(table, config)
    if others := list(filter(_OTHER_KINDS.search, table)):
        raise UnsupportedError(
            f"The tensors {listed(others, 3)} are not plain LoRA, and only that can be merged. "
            "Merge this adapter with the tool that trained it."
        )
    is_peft = any(name.startswith(PEFT) for name in table)
    if is_peft and config is None:
        raise FormatError(
            f"This is a peft adapter, and only its {CONFIG_FILE} says how strongly it counts. Open "
            "the folder that holds both."
        )
    updates: dict[tuple[str, str], Update] = {}
    adapter = Adapter([], [], [])
    if config is not None:
        _check_options(config)
    for name, entry in table.items():
        found = FACTOR.fullmatch(name)
        if found and not (is_peft and found.lastgroup == "alpha"):
            key = found["prefix"], found["module"]
            if key not in updates:
                module = key[1].replace(".base_layer", "")
                depth = key[1].count(".base_layer")
                item = config or _config_in(contents.metadata, key[0])
                updates[key] = Update(module, f"{module}.weight", depth, item)
            updates[key].names.append(name)
            updates[key].parts[str(found.lastgroup)] = readable(entry.tensor)
            updates[key].is_embedding |= ".lora_embedding_" in name
        elif config is not None and name.startswith(PEFT) and ".lora_" not in name:
            adapter.replacements.append(_replacement(name, readable(entry.tensor), config))
        else:
            adapter.strays.append(name)
    for update in updates.values():
        if {"down", "up"} <= update.parts.keys() and len(update.parts) == len(update.names):
            _read_strength(update)
            adapter.updates.append(update)
        else:
            adapter.strays += update.names
    if not adapter.updates:
        raise FormatError(f"No pair of LoRA factors is among the names {listed(table, 5)}.")
    adapter.replacements.sort(key=lambda item: (item.rows is not None, item.is_copy))
    for part in adapter.targets():
        part.target = renamed.get(part.target, part.target)
    return adapter


def _of_mlx(table: Table, config: Mapping[str, Any] | None) -> tuple[Table, Mapping[str, Any]]:
    """mlx-lm's factors are ours transposed, and its config gives the strength itself."""
    fields = (config or {}).get("lora_parameters")
    if not isinstance(fields, Mapping) or {type(fields.get(k)) for k in ("rank", "scale")} - {
        int,
        float,
    }:
        raise FormatError(
            f"This is an adapter of mlx-lm, and only lora_parameters in its {CONFIG_FILE} says how "
            "strongly it counts. Put that file beside it."
        )
    ends = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
    tensors = {}
    for name, (tensor, _) in table.items():
        module, _, end = name.rpartition(".")
        if len(tensor.shape) > 2:
            raise UnsupportedError(
                f"{quoted(name)} is for experts that mlx-lm has stacked under names of its own. "
                "Merge this adapter with mlx_lm.fuse."
            )
        turned = Reindex.of(tensor.shape, axes=tuple(range(len(tensor.shape)))[::-1])
        tensors[f"{module}.{ends.get(end, end)}"] = readable(tensor).reindex(turned)
    config = {"r": fields["rank"], "lora_alpha": fields["scale"] * fields["rank"]}
    return Table.of_tensors(tensors), config


def _read_strength(update: Update) -> None:
    if (alpha := update.parts.get("alpha")) and alpha.spec.size == 1:
        update.alpha = update.early.read(alpha).item()
    if not (update.config or {}).get("target_parameters"):
        update.strength()  # so that what is wrong with it shows at once


def _replacement(name: str, tensor: Tensor, config: Mapping[str, Any]) -> Replacement:
    bare = name.removeprefix(PEFT)
    if bare.endswith(_TOKENS):
        module, rows = bare.removesuffix(_TOKENS), config.get("trainable_token_indices")
        if isinstance(rows, Mapping):
            rows = next((rows[key] for key in rows if f".{module}".endswith(f".{key}")), None)
        if not isinstance(rows, list) or not all(type(row) is int for row in rows):
            raise FormatError(
                f"The adapter's config has no trainable_token_indices for {quoted(name)}. Check "
                "that it belongs to this adapter."
            )
        return Replacement(name, f"{module}.weight", tensor, rows=rows)
    # peft's wrappers leave these in some names. No model has them.
    target = re.sub(
        r"\.(token_adapter|base_layer|original_module|modules_to_save(\.default)?)(?=\.)", "", bare
    )
    saved = [*(config.get("modules_to_save") or ()), *(config.get("modules_to_tie") or ())]
    saved += _TASK_HEADS.get(str(config.get("task_type")), ())
    # As in peft, by suffix: "classifier" covers "pre_classifier".
    is_copy = ".original_module." not in bare and any(f"{module}." in target for module in saved)
    return Replacement(name, target, tensor, is_copy)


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
