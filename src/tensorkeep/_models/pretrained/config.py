"""Edits a model's config.json so that it describes new weights.

The base's weights are what its config describes, so the new names and shapes are compared with the
base's. There is no table of architectures: only conventions that hold across transformers are used.
"""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ..._core.concurrency import USER_CODE
from ..._core.header.dtypes import DType
from ..._core.messages import advice, listed, quoted
from ..._core.quantized import signs
from ..._core.tensor.equality import are_equal
from ..._core.tensor.table import Table
from ..lora import live
from ..lora.applying import HEAD
from ..lora.parts import TASK_HEAD

Section = dict[str, Any]

_TIE = "tie_word_embeddings"
_QUANTIZATION = ("quantization_config", "quantization", "compression_config")
_OUTPUT_LAYER = re.compile(r"(lm_head|embed_out|decoder|output|proj_out)\.weight$")
_DEPTH = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth")
_LISTED = re.compile(r"(.*?)\.([0-9]{1,9})\.")  # the outermost numbered list of a name
_BY_NUMBER = re.compile(
    r"_layers$|layer_(ind|id|freq|period|offset)|_pattern$|first_k|_step$|_interval$"
)
_PARTS = ("vis", "audio", "encoder", "decoder")  # words that tell one stack of layers from another


class Edit:
    """The new `config`, what was `changed` in it, and what is unsure or known to be wrong.

    `base` is None where the base's weights are not at hand. `given` has the caller's own keys.
    `is_from_base` says that the new table's source names are the base's names.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        base: Table | None,
        new: Table,
        given: Mapping[str, Any],
        adapters: list[Mapping[str, Any]],
        is_from_base: bool,
    ) -> None:
        self.config: Section = copy.deepcopy(dict(config))
        self.changed: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.contradictions: list[str] = []
        self.is_dequantized = False
        self._base, self._new, self._given = base or new, new, given
        self._sections = dict(_sections(self.config, ""))
        old, now = (
            {n: s.shape for n, s in zip(t, t.specs, strict=True)} for t in (self._base, new)
        )
        self._old, self._now = old, now
        # The names that differ, until a change of the config explains them.
        self._odd = {name for name in old | now if old.get(name) != now.get(name)}
        self._vocabularies = {section.get("vocab_size") for section in self._sections.values()} - {
            None
        }
        self._number_format(base is None)
        self._vocabulary()
        self._layers(is_from_base)
        self._head(adapters)
        self._ties()
        for key, value in given.items():
            self._put(key, value)
        if self._odd and not given:
            self.warnings.append(
                f"The tensors {listed(sorted(self._odd), 5)} are new, gone or of another shape. "
                f"Check that config.json describes them, and set its keys with {_option()}."
            )

    def _put(self, key: str, value: Any) -> None:
        *parents, last = key.split(".")
        section = self.config
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise ValueError(f"{quoted(key)} cannot be set: {quoted(parent)} has no keys.")
        if last not in section or section[last] != value:
            section[last] = self.changed[key] = value

    def _require(self, key: str, value: int) -> None:
        """Set a key that the shapes decide."""
        if self._given.get(key, value) != value:
            self.contradictions.append(
                f"{key} is set to {quoted(self._given[key])}, and the weights have {value}."
            )
        self._put(key, value)

    def _number_format(self, has_no_base: bool) -> None:
        if not signs.companions(self._new) and (dtype := _main_dtype(self._new)) and dtype.bits > 8:
            for prefix, section in self._sections.items():
                for key in filter(section.__contains__, _QUANTIZATION):
                    del section[key]
                    self.changed[prefix + key] = None
            self.is_dequantized = bool(self.changed or signs.companions(self._base))
        if self.is_dequantized:  # packed tensors have other names and shapes
            self._odd = {n for n in self._odd if not signs.is_of_quantized(n, self._base)}
        dtype = _main_dtype(self._new)
        is_new = has_no_base or self.is_dequantized or dtype is not _main_dtype(self._base)
        if dtype and dtype.bits >= 16 and is_new:  # transformers builds no model in 8 bits
            for prefix, section in self._sections.items():
                keys = [key for key in ("dtype", "torch_dtype") if key in section]
                for key in keys if prefix else {"dtype", *keys}:
                    self._put(prefix + key, dtype.name)

    def _vocabulary(self) -> None:
        for size in self._vocabularies:
            # Other layers may have that many rows by chance, but those are numbered.
            names = [n for n, shape in self._old.items() if shape[:1] == (size,) and n in self._now]
            names = [name for name in names if not _LISTED.match(name) and self._now[name]]
            resized = {self._now[name][0] for name in names} - {size}
            if not resized:
                continue
            alike = {self._old[name] for name in names if name in self._odd}
            stale = [n for n in names if self._old[n] in alike and _OUTPUT_LAYER.search(n)]
            stale += [
                n for n in names if self._old[n] in alike and re.search("embed_tokens|wte", n)
            ]
            if len(resized) > 1 or not self._odd.issuperset(stale):
                sizes = [f"{name}: {self._now[name][0]}" for name in names]
                self.contradictions.append(
                    f"No vocab_size fits all of {listed(sizes, 5)}. Resize them alike."
                )
            self._odd -= {*names, *[n for n, s in self._now.items() if s == (1, *resized)]}
            for prefix, section in self._sections.items():
                for key in ("vocab_size", "decoder_vocab_size"):
                    if section.get(key) == size:
                        self._require(prefix + key, max(resized))
            self._vocabularies = self._vocabularies | resized

    def _layers(self, is_from_base: bool) -> None:
        before, after = _lists(self._base), _lists(self._new)
        for path, old in before.items():
            numbers = after.get(path, {})
            moved = [_LISTED.match(source) for source in numbers.values()]
            sources = [int(found[2]) if found and found[1] == path else None for found in moved]
            if not numbers or (numbers.keys() == old.keys() and sources == list(numbers)):
                continue
            if sources == list(numbers) and not is_from_base:  # they may have moved before
                sources = [None] * len(sources)
            keys = self._depth_keys(
                path, len(old), [p for p in before if len(before[p]) == len(old)]
            )
            if not keys or list(old) != list(range(len(old))):
                continue
            self._odd = {name for name in self._odd if not name.startswith(f"{path}.")}
            if list(numbers) != list(range(len(numbers))):
                self.contradictions.append(
                    f"The layers of {quoted(path)} are {listed(numbers, 8)}, and a config can only "
                    f"count them. Close the gaps with {advice('renumber()', '--renumber-only')}."
                )
            for prefix, key in keys:
                self._require(prefix + key, len(numbers))
                self._per_layer(prefix, key, len(old), sources)

    def _depth_keys(self, path: str, count: int, rivals: list[str]) -> list[tuple[str, str]]:
        """The keys that count this list. `rivals` are all the lists of that length."""
        keys = [
            (prefix, key)
            for prefix, section in self._sections.items()
            for key, value in section.items()
            if _DEPTH.fullmatch(key) and type(value) is int and value == count
        ]
        if not keys or (rivals == [path] and len(keys) == 1):
            return keys

        def part_of(text: str) -> str | None:
            return next((word for word in _PARTS if word in text), None)

        near = [(prefix, key) for prefix, key in keys if part_of(prefix + key) == part_of(path)]
        # As in T5, a key with no such word is for the stack that has no key of its own.
        near = near or [(prefix, key) for prefix, key in keys if not part_of(prefix + key)]
        if len([p for p in rivals if part_of(p) == part_of(path)]) == 1 and near:
            return [pair for pair in near if "hidden" in pair[1] and not part_of(path)] or near
        if self._given.keys().isdisjoint(prefix + key for prefix, key in keys):
            self.contradictions.append(
                f"{quoted(path)} has other layers now, and any of "
                f"{listed(prefix + key for prefix, key in keys)} may count them. Set the right "
                f"one with {_option()}."
            )
        return []

    def _per_layer(self, prefix: str, counter: str, count: int, sources: list[int | None]) -> None:
        unsure = []
        for key, value in list(self._sections[prefix].items()):
            if prefix + key in self._given or key == counter or value in (None, [], 0):
                continue
            is_list = isinstance(value, list) and len(value) == count and "layer" in key
            if is_list and all(item == value[0] for item in value):
                self._put(prefix + key, value[:1] * len(sources))
            elif is_list and None not in sources:
                self._put(prefix + key, [value[source] for source in sources])
            elif is_list:
                self.contradictions.append(
                    f"{prefix + key} has an entry for each of {count} layers, and the new tensors "
                    f"do not say which layers they were. Set it with {_option()}."
                )
            elif (
                _BY_NUMBER.search(key)
                and value not in (1, count)
                and sources != [*range(len(sources))]
            ):
                unsure.append(prefix + key)
        if unsure:
            self.warnings.append(
                f"Layers have new numbers, and {listed(unsure)} in config.json may go by the old "
                f"ones. Check them, and set them with {_option()}."
            )

    def _head(self, adapters: list[Mapping[str, Any]]) -> None:
        heads = [name for name in self._now if name in self._odd and TASK_HEAD.search(name)]
        outputs = [n for n in heads if n.endswith(".weight") and len(self._now[n]) == 2]
        # Of a head with several layers, the last is the one that is not square.
        outputs = [n for n in outputs if len(set(self._now[n])) == 2] or outputs
        if len({self._now[name][0] for name in outputs}) != 1:
            return
        count, labels = self._now[outputs[0]][0], self._given.get("id2label")
        if labels is not None and len(labels) != count:
            self.contradictions.append(
                f"id2label has {len(labels)} labels, and {quoted(outputs[0])} has {count}."
            )
        elif labels is not None or len(self.config.get("id2label") or "01") != count:
            labels = labels or {str(i): f"LABEL_{i}" for i in range(count)}
            self._put("id2label", labels)
            self._put("label2id", {label: int(i) for i, label in labels.items()})
        for key in self.config.keys() & {"num_labels", "_num_labels"}:
            self._require(key, count)
        if "architectures" not in self._given and not self._old.keys() >= set(heads):
            try:
                found = [
                    live.class_names(self.config | {"architectures": []}, adapter)
                    for adapter in adapters
                ]
            except live.UnknownModelError:
                found = []
            if not found or not found[-1]:
                return  # so the head stays among the differences
            self._put("architectures", found[-1][:1])
        self._odd.difference_update(heads)

    def _ties(self) -> None:
        old_aliases = self._base.aliases(views=False)
        tables = [n for n, s in self._now.items() if len(s) == 2 and s[0] in self._vocabularies]
        fresh = [name for name in tables if name not in self._old or name in old_aliases]
        is_set = any(section.get(_TIE) for section in self._sections.values())
        heads = [n for n in tables if n in fresh or (is_set and _OUTPUT_LAYER.search(n))]
        embeddings = [name for name in tables if name not in heads and not _LISTED.match(name)]
        pairs = [[e for e in embeddings if self._now[e] == self._now[head]] for head in heads]
        self._odd -= {head for head, pair in zip(heads, pairs, strict=True) if pair}
        untied = [
            h for h, pair in zip(heads, pairs, strict=True) if pair and not self._is_any(h, pair)
        ]
        if not untied or self.config.get(_TIE) is False:
            return
        biases = [n for n, s in self._now.items() if len(s) == 1 and s[0] in self._vocabularies]
        biases = [name for name in biases if not _LISTED.match(name)]
        self._odd.difference_update(biases)
        # There the key also scales T5's output, and ties BART's other embeddings and BERT's bias.
        if self.config.get("is_encoder_decoder") or len(biases) == 1:
            self.warnings.append(
                f"{listed(untied, 3)} no longer equal the embedding, but {_TIE} stays as it is, "
                "since it means more in this model. transformers 5 keeps them apart, and other "
                "loaders may tie them again."
            )
            return
        if self._given.get(_TIE):
            self.contradictions.append(f"{_TIE} is set, and {listed(untied, 3)} have other values.")
        for prefix, section in self._sections.items():
            if prefix in ("", "text_config.") or section.get(_TIE):
                self._put(prefix + _TIE, False)

    def _is_any(self, head: str, embeddings: list[str]) -> bool:
        head_tensor, others = (
            self._new[head].tensor,
            [self._new[name].tensor for name in embeddings],
        )
        if any(tensor.needs & USER_CODE for tensor in (head_tensor, *others)):  # never run twice
            return head_tensor.key() in [tensor.key() for tensor in others]
        return any(are_equal(head_tensor, tensor) for tensor in others)

    def is_tied(self, name: str, target: str) -> bool:
        """Whether a loader that follows the config will fill in this alias from its target."""
        text = self.config.get("text_config")
        flag = self.config.get(_TIE, text.get(_TIE) if isinstance(text, dict) else None)
        is_stored = target in self._old and target not in self._base.aliases()
        # A base that omits its head shows that the key is true by default.
        is_omitted = not any(map(_OUTPUT_LAYER.search, self._old))
        return name.endswith(HEAD) and is_stored and (is_omitted if flag is None else bool(flag))


def _option() -> str:
    return advice("config=", "--config")


def _sections(config: Section, prefix: str) -> Iterator[tuple[str, Section]]:
    """A config and those of its parts, such as text_config, each with the start of its keys."""
    yield prefix, config
    for key, value in config.items():
        is_part = isinstance(value, dict) and (key.endswith("_config") or "model_type" in value)
        if is_part and key not in _QUANTIZATION:
            yield from _sections(value, f"{prefix}{key}.")


def _main_dtype(table: Table) -> DType | None:
    sizes: Counter[DType] = Counter()
    for spec in table.specs:
        if spec.element.family == "float":
            sizes[spec.element] += spec.size
    return max(sizes, key=sizes.__getitem__, default=None)


def _lists(table: Table) -> dict[str, dict[int, str]]:
    """For each outermost list: its numbers in order, each with the source name of a tensor."""
    found: dict[str, dict[int, str]] = {}
    for name, source_name in zip(table, table.source_names, strict=True):
        if match := _LISTED.match(name):
            found.setdefault(match[1], {}).setdefault(int(match[2]), source_name)
    return {path: dict(sorted(numbers.items())) for path, numbers in found.items()}
