"""`ModelFolder`: all that a model's folder will hold. Every fault raises before the first write."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._core.checkpoint import Checkpoint, contents_of
from ..._core.errors import warn
from ..._core.header import index
from ..._core.header.dtypes import BY_CODE, DType
from ..._core.messages import advice, listed, quoted
from ..._core.quantized import signs
from ..._core.quantized.dequantize import CARRIED, carried, dequantize
from ..._core.reader import arrays
from ..._core.reader.shards import listing_of
from ..._core.storage.configs import parse_config, read_config
from ..._core.storage.locating import resolved
from ..._core.storage.location import Location
from ..._core.storage.source import Buffer, Source
from ..._core.tensor.contents import Contents
from ..._core.tensor.derived import Untied
from ..._core.tensor.table import Table
from ..._core.transform.choice import changed
from ..._core.writer.aliasing import find_aliases
from ..._core.writer.options import SaveOptions
from ..._core.writer.plan import TORCH_METADATA, SavePlan, plan
from ..._core.writer.writing import SaveResult, write
from ..lora.parts import CONFIG_FILE as ADAPTER_CONFIG
from ..lora.parts import FACTOR
from ..quantizing.choosing import for_loader
from . import committing, layers, naming, side_files
from .checking import Judge
from .config import Edit, main_dtype, option
from .side_files import CONFIG

_GENERATION = "generation_config.json"


class ModelFolder:
    """`base` is the weights of `folders[0]`, if any. `given` is the caller's `config`, if any."""

    def __init__(
        self,
        checkpoint: Checkpoint[Any],
        folders: Sequence[Location],
        base: Contents | None,
        given: Mapping[str, Any] | None,
        also: Sequence[str],
    ) -> None:
        if given is not None and not (
            isinstance(given, Mapping) and set(map(type, given)) <= {str}
        ):
            raise TypeError(
                f"config maps keys of config.json to their values, not {quoted(given)}."
            )
        committing.check_finished(folders[0], CONFIG)
        self._contents, self._base, self._given = contents_of(checkpoint), base, given
        self._folder, self._adapters = folders[0], _adapter_configs(folders[1:])
        self.table = naming.without_wrappers(self._contents.table, base.table if base else None)
        is_peft_model = naming.is_peft_model(self.table)
        has_factors = any(".lora_" in name and FACTOR.fullmatch(name) for name in self.table)
        self.files, self.left = side_files.chosen(folders, has_factors and not is_peft_model, also)
        self._marker = ADAPTER_CONFIG if ADAPTER_CONFIG in self.files else CONFIG
        config = parse_config(self.files[CONFIG]) if CONFIG in self.files else {}
        if is_peft_model:
            self.table = naming.merged(self.table, config, self._adapters)
        self.stem = self._stem(config)
        self.edit: Edit | None = None
        if self._marker == ADAPTER_CONFIG:  # a config beside it is that of the adapter's base
            self.edit = Edit(config, Table.of({}), Table.of({}), given or {})
            for key, value in (given or {}).items():
                self.edit.put(key, value)
        elif CONFIG in self.files or given:
            self.edit = self._fitted(config)
        elif given is None and not also:
            raise ValueError(
                f"{folders[0].label} holds no config.json, so no loader could read the result. "
                + advice("Give the base model's folder as files_from.", "Leave out --copy-files.")
            )
        if self.edit and self.edit.changed:
            self.files[CONFIG] = _as_file(self.edit.config)

    def _stem(self, config: Mapping[str, Any]) -> str | None:
        """The base's, where its loader reads another than `model`."""
        if self._marker == ADAPTER_CONFIG:
            return "adapter_model"
        if "_class_name" in config and "model_type" not in config:
            return "diffusion_pytorch_model"
        file = self._base and self._base.file
        stem = file and index.without_number(file.name).partition(".")[0]
        is_usual = stem == "pytorch_model" or {"model_type", "architecture"} & config.keys()
        return stem if stem and not is_usual and stem.replace("_", "").isalnum() else None

    def _fitted(self, config: Mapping[str, Any]) -> Edit:
        base, contents = self._base.table if self._base else None, self._contents
        judge = Judge(config, base)
        # What we have quantised is judged as if it were plain, and its config is added afterwards.
        quantization, table = carried(contents), self.table
        if quantization:
            table = dequantize(table, quantization, _plain_dtype(table))
        elif base is not None and not signs.companions(table):
            table = self.table = naming.as_stored(table, base, judge)
        edit = Edit(config, table if base is None else base, table, self._given or {})
        file = contents.file
        is_from_base = file is not None and resolved(file.parent()) == resolved(self._folder)
        moves = layers.moves_of(edit, is_from_base, [n for each in contents.dropped for n in each])
        needs_check = bool(edit.odd or moves or edit.given or base is None or quantization)
        self._fit_numbers(edit)
        edit.fit_vocabulary()
        for move in moves:
            layers.follow(edit, move, judge.model.sections if judge.model else {})
            self._renumber_files(move)
        edit.fit_labels()
        edit.fit_tie()
        if quantization:
            edit.put(CARRIED, quantization)
            if "fp4" in quantization["format"]:  # transformers unpacks those to bfloat16 alone
                edit.fit_dtype(True, BY_CODE["BF16"])
        for key, value in edit.given.items():
            edit.put(key, value)
        problems = edit.contradictions
        if needs_check and not problems:
            # Only its base could say which of a quantised model's tensors belong.
            if judge.model and not (base is None and edit.quantization_keys() and not quantization):
                problems = judge.problems(edit, moves, self._adapters)
            elif self._given is None:
                problems = self._unchecked(edit, judge.why_not)
        if problems:
            raise ValueError(f"The config would not fit the weights. {' '.join(problems)}")
        if quantization and judge.fitted and CARRIED not in edit.given:
            names = [name for name in table if f"{name}_scale" in self.table]
            edit.put(CARRIED, for_loader(quantization, judge.fitted, table.shapes(), names))
        for message in edit.warnings:
            warn(message)
        return edit

    def _fit_numbers(self, edit: Edit) -> None:
        keys = edit.quantization_keys()
        is_asked = self._contents.is_dequantized or any(edit.given.get(k, 1) is None for k in keys)
        has_scales, had_scales = bool(signs.companions(edit.new)), bool(signs.companions(edit.base))
        is_plain = is_asked and not has_scales and bool(keys or had_scales)
        if is_plain:
            edit.drop_quantization()
            self.files = {
                n: f for n, f in self.files.items() if n not in side_files.OF_QUANTIZATION
            }
        elif keys and had_scales and not has_scales:
            way_out = advice(f"config={{{keys[0]!r}: None}}", f"--config {keys[0]}=null")
            edit.contradictions.append(
                f"It says that they are quantised, and their scales are gone. If they were "
                f"dequantised earlier, pass {way_out}."
            )
        edit.fit_dtype(is_plain or self._base is None)

    def _renumber_files(self, move: layers.Move) -> None:
        for name in self.files.keys() & {_GENERATION, *side_files.OF_QUANTIZATION}:
            old = parse_config(self.files[name])
            if name == _GENERATION:
                new = layers.with_alignment_heads(old, move)
            else:
                new = layers.renumbered(old, move, name)
            if new != old:
                self.files[name] = _as_file(new)

    def _unchecked(self, edit: Edit, why_not: str) -> list[str]:
        """Where transformers cannot judge, our own edits must explain every difference."""
        problems = list(edit.doubts)
        if self._base is None:
            problems.append(f"{self._folder.label} holds no weights to compare with.")
        elif edit.odd:
            problems.append(
                f"The tensors {listed(sorted(edit.odd), 5)} are new, gone or of another shape."
            )
        if problems:
            checked = f" To have it checked, {why_not}." if why_not else ""
            nothing = advice(", or pass config={} if it fits as it is", "")
            problems.append(f"Set its keys with {option()}{nothing}.{checked}")
        return problems

    def replaced_in(self, folder: Location) -> tuple[set[str], set[str]]:
        """The files of `folder` that a save will overwrite, and those that it will delete."""
        present = committing.present_in(folder, self.files)
        if ADAPTER_CONFIG in present and ADAPTER_CONFIG not in self.files:
            raise ValueError(
                f"{folder.label or '.'} holds {ADAPTER_CONFIG}, so transformers would load an "
                "adapter from it, and not this model. Save to another folder."
            )
        tokenizer = set(filter(side_files.is_of_tokenizer, present))
        has_tokenizer = any(map(side_files.is_of_tokenizer, self.files))
        has_model = self._marker in present or committing.aside(self._marker) in present
        if tokenizer and has_model and not has_tokenizer:
            raise ValueError(
                f"{folder.label or '.'} holds another model's {listed(sorted(tokenizer), 3)}, and "
                "this one has no tokenizer to replace that. Delete it"
                + advice(", or add that folder to files_from to keep it.", ".")
            )
        # An old model's file would override, or outlive, the new one's.
        stale = present.intersection(side_files.OF_MODEL) if has_model else set()
        stale |= tokenizer if has_tokenizer else set()
        return present & self.files.keys(), stale - self.files.keys()

    def obsolete_in(self, folder: Location, options: SaveOptions) -> set[str]:
        """Those that it will delete, with the old weights."""
        names = index.Naming.checked(options.stem, options.variant)
        weights = set(folder.names()) & {names.single, names.index}
        if names.index in weights:
            shards = listing_of(folder.child(names.index).open("copy"))
            weights |= {name for name in folder.names() if name in shards and names.owns(name)}
        return self.replaced_in(folder)[1] | (weights if options.max_shard_size else set())

    def plan(self, options: SaveOptions) -> SavePlan:
        """An alias that the config does not tie is written in full: a loader would make it up."""
        table, edit = self.table, self.edit
        aliases = find_aliases(table, options.dedup).items()
        apart = [n for n, (to, view) in aliases if view or not (edit and edit.is_tied(n, to))]
        table = changed(table, {name: Untied(table[name].tensor) for name in apart})
        metadata = self._contents.metadata if options.metadata is None else options.metadata
        if edit and CARRIED in edit.changed:
            metadata = {key: value for key, value in metadata.items() if key != CARRIED}
        options = options._replace(metadata={**TORCH_METADATA, **metadata})
        # Without its tree, whose plain values may be a run's arguments.
        return plan(Checkpoint(arrays.of_table(table).reading(self._contents)), options)

    def save(self, folder: Location, options: SaveOptions, file: str | None = None) -> SaveResult:
        """The weights go to the folder's `file`, or else to the names that `options` give."""
        planned = self.plan(options)
        if folder.commits_at_once():
            obsolete = self.obsolete_in(folder, options)
            return committing.at_once(folder, lambda at: self.save(at, options, file), obsolete)
        self.replaced_in(folder)  # which raises before the folder is made
        names = index.Naming.checked(options.stem, options.variant)

        def write_weights(before_commit: Callable[[], object]) -> SaveResult:
            return write(planned, folder.child(file) if file else folder, options, before_commit)

        heads = [file] if file else [names.single, names.index]
        unit = committing.Unit(folder, self.files, self._marker, heads, options.durable)
        return unit.commit(write_weights, lambda: self.replaced_in(folder)[1])


def _plain_dtype(table: Table) -> DType:
    """That of the tensors which are not quantised."""
    narrow = {name for name, spec in zip(table, table.specs, strict=True) if signs.is_narrow(spec)}
    return main_dtype(table.without(narrow | signs.scales_and_codes(table))) or BY_CODE["BF16"]


def _adapter_configs(folders: Sequence[Location]) -> list[dict[str, Any]]:
    configs = [read_config(folder.child(ADAPTER_CONFIG), ADAPTER_CONFIG) for folder in folders]
    return [config for config in configs if config]


def _as_file(config: Mapping[str, Any]) -> Source:
    return Buffer((json.dumps(config, indent=2) + "\n").encode(), "view")
