"""Edits a model's config.json so that it describes new weights.

The base's weights are what its config describes, so the new names and shapes are compared with the
base's. Only the edits that the publishing guide lists are made, by conventions that hold across
transformers. They are not trusted: `checking` judges the result.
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
from ..lora.applying import HEAD
from ..lora.parts import TASK_HEAD

Section = dict[str, Any]

QUANTIZATION = ("quantization_config", "quantization", "compression_config")
LISTED = re.compile(r"(.*?)\.([0-9]{1,9})\.")  # the outermost numbered list of a name
_TIE = "tie_word_embeddings"
_OUTPUT_LAYER = re.compile(r"(lm_head|embed_out|decoder|output|proj_out)\.weight$")


class Edit:
    """The new `config`, and what was `changed` in it. `given` has the caller's own keys."""

    def __init__(
        self, config: Mapping[str, Any], base: Table, new: Table, given: Mapping[str, Any]
    ) -> None:
        self.config: Section = copy.deepcopy(dict(config))
        self.base, self.new, self.given = base, new, given
        self.sections = dict(sections_of(self.config))
        self.changed: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.contradictions: list[str] = []  # what is known to be wrong
        self.doubts: list[str] = []  # what may be, unless transformers finds that it is not
        self._old, self._now = base.shapes(), new.shapes()
        # The names that differ, until a change of the config explains them.
        self.odd = {n for n in self._old | self._now if self._old.get(n) != self._now.get(n)}
        sizes = [section.get("vocab_size") for section in self.sections.values()]
        self._vocabularies = {size for size in sizes if type(size) is int}

    def put(self, key: str, value: Any) -> None:
        *parents, last = key.split(".")
        section = self.config
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise ValueError(f"{quoted(key)} cannot be set: {quoted(parent)} has no keys.")
        if value is None and last in QUANTIZATION:  # transformers cannot read null there
            if section.pop(last, None) is not None:
                self.changed[key] = None
        elif last not in section or section[last] != value:
            section[last] = self.changed[key] = value

    def require(self, key: str, value: int) -> None:
        """Set a key that the shapes decide."""
        if self.given.get(key, value) != value:
            self.contradictions.append(
                f"{quoted(key)} is set to {quoted(self.given[key])}, and the weights have {value}."
            )
        self.put(key, value)

    def quantization_keys(self) -> list[str]:
        pairs = self.sections.items()
        return [prefix + key for prefix, part in pairs for key in QUANTIZATION if part.get(key)]

    def drop_quantization(self) -> None:
        for key in self.quantization_keys():
            self.put(key, None)
        self.odd = {name for name in self.odd if not signs.is_of_quantized(name, self.base)}

    def fit_dtype(self, is_forced: bool, dtype: DType | None = None) -> None:
        dtype = dtype or main_dtype(self.new)
        # transformers builds no model in 8 bits.
        if dtype and dtype.bits >= 16 and (is_forced or dtype is not main_dtype(self.base)):
            for prefix, section in self.sections.items():
                keys = [key for key in ("dtype", "torch_dtype") if key in section]
                is_of_transformers = not prefix and "_class_name" not in section
                for key in dict.fromkeys(["dtype"] * is_of_transformers + keys):
                    self.put(prefix + key, dtype.name)

    def fit_vocabulary(self) -> None:
        for size in self._vocabularies:
            # Other layers may have that many rows by chance, but those are numbered.
            names = [n for n, shape in self._old.items() if shape[:1] == (size,) and n in self._now]
            names = [name for name in names if not LISTED.match(name) and self._now[name]]
            resized = {self._now[name][0] for name in names} - {size}
            if not resized:
                continue
            alike = {self._old[name] for name in names if name in self.odd}
            if len(resized) > 1 or any(self._now[name] in alike for name in names):
                sizes = [f"{name}: {self._now[name][0]}" for name in names]
                self.doubts.append(
                    f"No vocab_size fits all of {listed(sizes, 5)}. Resize them alike."
                )
            self.odd -= {*names, *[n for n, s in self._now.items() if s == (1, *resized)]}
            for prefix, section in self.sections.items():
                for key in ("vocab_size", "decoder_vocab_size"):
                    if section.get(key) == size:
                        self.require(prefix + key, max(resized))
            self._vocabularies = self._vocabularies | resized

    def fit_labels(self) -> None:
        """For a head that the base has with another number of rows, or does not have."""
        key = "num_classes" if "num_classes" in self.config else "id2label"  # timm's, or else not
        before = self.config[key] if key == "num_classes" else len(self.config.get(key) or "01")
        heads, counts = set(), dict[str, int]()
        for name in self.odd & self._now.keys():
            old, now = self._old.get(name), self._now[name]
            if old and old[1:] == now[1:] and before in (old[0], old[0] - 1) and now:
                heads.add(name)
                counts[name] = now[0] - (old[0] - before)  # a detector has a row for "no object"
            elif old is None and TASK_HEAD.search(name) and len(now) > 1:
                counts[name] = now[0]
        # Of a head with several layers, the last is the one that is not square.
        last = {n for name, n in counts.items() if len(set(self._now[name][:2])) > 1}
        if len(last := last or set(counts.values())) != 1:
            return
        self.odd -= heads
        count = last.pop()
        for other in self.config.keys() & {"num_classes", "num_labels", "_num_labels"}:
            self.require(other, count)
        if key == "num_classes":
            for other in self.config.keys() & {"label_names", "label_descriptions"}:
                self.put(other, None)
            return
        labels = self.given.get(key)
        if labels is not None and len(labels) != count:
            self.contradictions.append(
                f"id2label has {len(labels)} labels, and {quoted(min(counts))} is for {count}."
            )
        elif labels is not None or before != count:
            labels = labels or {str(i): f"LABEL_{i}" for i in range(count)}
            self.put(key, labels)
            self.put("label2id", {label: int(i) for i, label in labels.items()})

    def fit_tie(self) -> None:
        old_aliases = self.base.aliases(views=False)
        tables = [n for n, s in self._now.items() if len(s) == 2 and s[0] in self._vocabularies]
        tables = [name for name in tables if not LISTED.match(name)]
        fresh = [name for name in tables if name not in self._old or name in old_aliases]
        is_set = any(section.get(_TIE) for section in self.sections.values())
        heads = [n for n in tables if n in fresh or (is_set and _OUTPUT_LAYER.search(n))]
        embeddings = [name for name in tables if name not in heads]
        pairs = [[e for e in embeddings if self._now[e] == self._now[head]] for head in heads]
        self.odd -= {head for head, pair in zip(heads, pairs, strict=True) if pair}
        untied = [
            h for h, pair in zip(heads, pairs, strict=True) if pair and not self._is_any(h, pair)
        ]
        if not untied or self.config.get(_TIE) is False:
            return
        biases = [n for n, s in self._now.items() if len(s) == 1 and s[0] in self._vocabularies]
        biases = [name for name in biases if not LISTED.match(name)]
        self.odd.difference_update(biases)
        # There the key also scales T5's output, and ties BART's other embeddings and BERT's bias.
        if self.config.get("is_encoder_decoder") or len(biases) == 1:
            self.warnings.append(
                f"{listed(untied, 3)} no longer equal the embedding, but {_TIE} stays as it is, "
                "since it means more in this model. transformers 5 keeps them apart, and other "
                "loaders may tie them again."
            )
            return
        if self.given.get(_TIE):
            self.contradictions.append(f"{_TIE} is set, and {listed(untied, 3)} have other values.")
        for prefix, section in self.sections.items():
            if prefix in ("", "text_config.") or section.get(_TIE):
                self.put(prefix + _TIE, False)

    def _is_any(self, head: str, embeddings: list[str]) -> bool:
        tensor, others = self.new[head].tensor, [self.new[name].tensor for name in embeddings]
        if any(each.needs & USER_CODE for each in (tensor, *others)):  # never run twice
            return tensor.key() in [other.key() for other in others]
        return any(are_equal(tensor, other) for other in others)

    def is_tied(self, name: str, target: str) -> bool:
        """Whether a loader that follows the config will fill in this alias from its target."""
        text = self.config.get("text_config")
        flag = self.config.get(_TIE, text.get(_TIE) if isinstance(text, dict) else None)
        is_stored = target in self._old and target not in self.base.aliases()
        # A base that omits its head shows that the key is true by default.
        is_omitted = not any(map(_OUTPUT_LAYER.search, self._old))
        return name.endswith(HEAD) and is_stored and (is_omitted if flag is None else bool(flag))


def option() -> str:
    return advice("config=", "--config")


def sections_of(config: Section, prefix: str = "") -> Iterator[tuple[str, Section]]:
    """A config and those of its parts, such as text_config, each with the start of its keys."""
    yield prefix, config
    for key, value in config.items():
        is_part = isinstance(value, dict) and (key.endswith("_config") or "model_type" in value)
        if is_part and key not in QUANTIZATION:
            yield from sections_of(value, f"{prefix}{key}.")


def main_dtype(table: Table) -> DType | None:
    sizes: Counter[DType] = Counter()
    for spec in table.specs:
        if spec.element.family == "float":
            sizes[spec.element] += spec.size
    return max(sizes, key=sizes.__getitem__, default=None)
