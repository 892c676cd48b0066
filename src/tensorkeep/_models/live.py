"""Asks transformers how it loads a model. This is the only module that imports it.

Its rules of conversion are not public, and importing them takes seconds, so this runs only where
names and shapes cannot decide. The model is built on the meta device, from transformers' own
classes: never from remote code, a hub kernel, or a library that the config names.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any

from .._core.header.dtypes import Shape
from .._core.messages import quoted
from .conversion import Conversion, LiveModel

# peft's task_type -> transformers' table of class names.
_TASKS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
    "FEATURE_EXTRACTION": "MODEL_MAPPING_NAMES",
}
_NOT_FINITE = ("Infinity", "-Infinity", "NaN")
_SETTINGS = (bool, int, float, str, type(None))
# A layer's own number, and what counts only in training.
_OF_PLACE = re.compile(r"(_idx|_id|_num|_number|index|\._\w+)$|drop|\.experts\.")
_NEVER_PASSED = ("auto_map", "quantization_config", "_implementation")


class UnknownModelError(Exception):
    """transformers cannot say. The message completes a sentence on what to do about it."""

    failure = "it has no such class"


def class_names(config: Mapping[str, Any], adapter: Mapping[str, Any]) -> list[str]:
    """The classes that the adapter may have been trained on, the likeliest first."""
    recorded = adapter.get("auto_mapping")
    names = [recorded.get("base_model_class")] if isinstance(recorded, Mapping) else []
    if table := _TASKS.get(str(adapter.get("task_type"))):
        try:
            from transformers.models.auto import modeling_auto
        except ImportError:
            raise _not_installed() from None
        names.append(getattr(modeling_auto, table).get(str(config.get("model_type"))))
    names += config["architectures"] if isinstance(config.get("architectures"), list) else []
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def _not_installed() -> UnknownModelError:
    return UnknownModelError("install tensorkeep's extra `transformers`, which can look them up")


def all_classes(config: Mapping[str, Any]) -> list[str]:
    """Those that transformers has for this kind of model, each with another head."""
    from transformers.models.auto import modeling_auto

    tables = [
        table for name, table in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")
    ]
    names = [table.get(str(config.get("model_type"))) for table in tables]
    return sorted({name for name in names if isinstance(name, str) and not name.endswith("Config")})


class Built:
    """A model on the meta device."""

    def __init__(self, name: str, model: Any, rules: list[Any]) -> None:
        self.name, self.module, self._rules = name, model, rules
        self.shapes: dict[str, Shape] = {n: tuple(v.shape) for n, v in model.state_dict().items()}

    def described(self, shapes: Mapping[str, Shape]) -> LiveModel:
        """How it takes a checkpoint with these stored names and shapes."""
        from transformers import core_model_loading

        return _described(self.module, self._rules, shapes, core_model_loading)

    def linear_weights(self) -> list[str]:
        import torch

        modules = self.module.named_modules(remove_duplicate=False)
        return [f"{path}.weight" for path, module in modules if isinstance(module, torch.nn.Linear)]

    @cached_property
    def touched_on_load(self) -> set[str]:
        """The weights of Linear layers that it initialises by name, even after it has loaded them.

        That raises for a layer whose weight is stored under another name.
        """
        import torch

        layers = {
            name: self.module.get_submodule(name.removesuffix(".weight"))
            for name in self.linear_weights()
        }
        held = {layer: layer.weight for layer in layers.values()}
        owners, touched = {"": self.module}, set()
        for layer in held:
            del layer.weight
        try:
            for path, module in self.module.named_modules():
                is_model = hasattr(module, "initialize_weights")
                owners[path] = module if is_model else owners[path.rpartition(".")[0]]
                while True:
                    try:
                        with torch.no_grad(), torch.device("meta"):
                            owners[path]._init_weights(module)
                        break
                    except AttributeError as error:
                        missing: Any = error.obj
                        if missing not in held or missing in touched:
                            raise
                        missing.weight = held[missing]
                        touched.add(missing)
        finally:
            for layer, weight in held.items():
                layer.weight = weight
        return {name for name, layer in layers.items() if layer in touched}

    @cached_property
    def sections(self) -> dict[str, dict[str, Any]]:
        """Its config with every default, and those of its parts, by the start of their keys."""
        fields = json.loads(json.dumps(self.module.config.to_dict(), default=str))
        parts = {f"{key}.": value for key, value in fields.items() if isinstance(value, dict)}
        return {"": fields, **parts}

    def may_be_missing(self, name: str) -> bool:
        patterns = self.module._keys_to_ignore_on_load_missing or ()
        return any(re.search(pattern, name) for pattern in [*patterns, "num_batches_tracked$"])

    def may_be_extra(self, name: str) -> bool:
        """Buffers that older releases stored."""
        return name.endswith(("rotary_emb.inv_freq", "position_ids"))

    def layer_kinds(self, path: str) -> list[dict[str, Any]]:
        """For each layer of a list: the class and the settings of every module in it."""
        kinds = []
        for layer in self.module.get_submodule(path).children():
            kind: dict[str, Any] = {}
            for inner, module in layer.named_modules():
                fields = {"class": type(module).__name__, **vars(module)}
                kind |= {
                    f"{inner}.{key}".lstrip("."): value
                    for key, value in fields.items()
                    if type(value) in _SETTINGS and not _OF_PLACE.search(f"{inner}.{key}")
                }
            kinds.append(kind)
        return kinds


def models(config: Mapping[str, Any], adapter: Mapping[str, Any]) -> Iterator[Built]:
    """The model of each class that `class_names` gives. There is one at least, or this raises."""
    if not isinstance(config.get("model_type"), str):
        raise UnknownModelError("put the config.json of a transformers model beside its weights")
    try:
        import torch
        import transformers
        from transformers import conversion_mapping
    except ImportError:
        raise _not_installed() from None
    fields, failure = _cleaned(config), "it has no class for it"
    for name in class_names(config, adapter):
        try:
            kind: Any = getattr(transformers, name, None) if name[:1].isupper() else None
            if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
                continue
            model_class: Any = kind
            settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(deepcopy(fields))
            if not isinstance(settings, model_class.config_class):
                settings = settings.get_text_config()
            with torch.random.fork_rng(devices=[]), torch.device("meta"):
                model = model_class._from_config(settings, attn_implementation="eager")
                _as_quantized(model, config.get("quantization_config"))
            built = Built(name, model, conversion_mapping.get_model_conversion_mapping(model))
        except Exception as error:  # its own code, on a config from anywhere
            failure = failure and f"building {name} raised {quoted(repr(error), 300)}"
            continue
        failure = ""
        yield built
    if failure:
        unknown = UnknownModelError(
            f"use a release of transformers that knows this model ({failure})"
        )
        unknown.failure = failure
        raise unknown


def _as_quantized(model: Any, quantization: Any) -> None:
    """For quantised weights, transformers builds some mixtures with a module for each expert."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    method = quantization.get("quant_method") if isinstance(quantization, Mapping) else None
    for path, module in list(model.named_modules()):
        patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
        if patch and method in patch["quantization_methods"]:
            model.set_submodule(path, patch["module_name"](model.config.get_text_config()))


def _cleaned(config: Mapping[str, Any]) -> dict[str, Any]:
    def clean(fields: dict[str, Any]) -> Any:
        if fields.keys() == {"__float__"}:  # how transformers 5 spells infinity
            return json.loads(fields["__float__"]) if fields["__float__"] in _NOT_FINITE else fields
        is_foreign = fields.get("use_timm_backbone") or "timm" in str(fields.get("model_type"))
        if is_foreign or (fields.get("backbone") and not fields.get("backbone_config")):
            raise UnknownModelError("use the other library that builds this model")
        kept = {key: value for key, value in fields.items() if not key.endswith(_NEVER_PASSED)}
        return kept | ({"use_pretrained_backbone": False} if "backbone" in kept else {})

    cleaned: dict[str, Any] = json.loads(json.dumps(config), object_hook=clean)
    return cleaned


def _conversions(
    model: Any, rules: list[Any], shapes: Mapping[str, Shape], core: Any
) -> list[Conversion]:
    state = model.state_dict(keep_vars=True)
    renamings = [rule for rule in rules if isinstance(rule, core.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    prefix = model.base_model_prefix
    found: dict[str, dict[str | None, list[str]]] = {}
    for name in sorted(shapes, key=core.dot_natural_key):
        live, pattern = core.rename_source_key(name, renamings, converters, prefix, state)
        if live not in state and name in state:
            live, pattern = core.rename_source_key(name, [], [], prefix, state)
        if live in state:
            found.setdefault(live, {}).setdefault(pattern, []).append(name)
    conversions = []
    for live, groups in found.items():
        if None in groups:
            conversions.append(Conversion([groups[None][:1]], [], [live]))
        else:
            rule = by_pattern[next(iter(groups))]
            stored = [groups[pattern] for pattern in rule.source_patterns if pattern in groups]
            conversions.append(_conversion(rule, stored, live, state, shapes))
    return conversions


def _described(model: Any, rules: list[Any], shapes: Mapping[str, Shape], core: Any) -> LiveModel:
    state, conversions = model.state_dict(keep_vars=True), _conversions(model, rules, shapes, core)
    inputs_first = {
        f"{path}.{name}"
        for path, module in model.named_modules(remove_duplicate=False)
        if type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False)
        for name, _ in module.named_parameters(recurse=False)
    }
    ties: dict[int, list[str]] = {}
    for name, value in state.items():
        ties.setdefault(id(state.get(model.all_tied_weights_keys.get(name), value)), []).append(
            name
        )
    table = None
    with suppress(NotImplementedError):
        if model.config.to_dict().get("tie_word_embeddings"):  # which is what peft goes by
            table = model.get_input_embeddings()
    embeddings = [f"{path}.weight" for path, module in model.named_modules() if module is table]
    shared = [names for names in ties.values() if names[1:]]
    return LiveModel(
        conversions, list(state), frozenset(inputs_first), shared, min(embeddings, default=None)
    )


def _conversion(
    rule: Any, stored: list[list[str]], first: str, state: Any, shapes: Mapping[str, Shape]
) -> Conversion:
    live = [first.replace(rule.target_patterns[0], target) for target in rule.target_patterns]
    steps: list[tuple[Any, ...]] = []
    for operation in rule.operations:
        kind = type(operation).__name__
        if kind in ("MergeModulelist", "Concatenate"):
            steps.append(("stack" if kind == "MergeModulelist" else "join", operation.dim))
        elif kind in ("Chunk", "Split") and len(set(live)) > 1 and set(live) <= state.keys():
            steps.append(("cut", operation.dim, [state[n].shape[operation.dim] for n in live]))
        elif kind != "Transpose":
            steps.append((kind,))
        elif not operation.check_dims or shapes[stored[0][0]] != tuple(state[first].shape):
            steps.append(("swap", operation.dim0, operation.dim1))
    return Conversion(stored, steps, live)
