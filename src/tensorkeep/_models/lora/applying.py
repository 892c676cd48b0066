"""Applies an adapter by its base's stored names, or else by the live ones of transformers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..._core.messages import advice, listed, quoted
from ..._core.quantized import signs
from ..._core.tensor.base import Tensor
from ..._core.tensor.table import Table
from .. import live
from ..conversion import LiveModel, LiveTable
from .parts import TASK_HEAD, Adapter
from .placing import Placing, UnplacedError

HEAD = "lm_head.weight"
_VOCABULARY = re.compile(r"(^|\.)(wte|embed_tokens|word_embeddings|shared)\.weight$")

Config = Mapping[str, Any]


class Applied(NamedTuple):
    table: Table
    warnings: list[str]
    model: LiveModel | None  # what transformers said, if it was asked


def apply(
    base: Table,
    adapter: Adapter,
    scale: float,
    config: Config,
    peft_config: Config,
    are_equal: Callable[[Tensor, Tensor], bool],
) -> Applied:
    """`config` is the base's config.json, and `peft_config` the adapter's. Either may be empty."""
    signs.refuse(base, "LoRA")
    named, failure, way_out = None, None, ""
    try:
        named = by_name(base, adapter, scale, config)
        if not _is_doubtful(base, named.table, config):
            return named
    except ValueError as error:
        failure = error
    try:
        for number, built in enumerate(live.models(config, peft_config)):
            try:
                model = built.described(base.shapes())
                return by_model(base, adapter, scale, config, _true_ties(base, model, are_equal))
            except ValueError as error:
                failure = failure if number else error
    except live.UnknownModelError as error:
        way_out = f" If transformers gives them other names, {error}."
        if named:
            _refuse_guess(base, named.table, config, str(error))
            return named
    assert failure
    if not isinstance(failure, UnplacedError):
        raise failure
    raise ValueError(
        f"{failure}{way_out} Give the adapter the checkpoint's names with "
        f"{advice('rename=', '--lora-rename')}, or select the part of it that is for this one."
    )


def _refuse_guess(base: Table, result: Table, config: Config, to_ask: str) -> None:
    """Raise unless names alone give what transformers would."""
    if new := [n for n in result if n not in base and n != HEAD and not TASK_HEAD.search(n)]:
        raise ValueError(
            f"The adapter's {listed(new, 5)} match no name of the checkpoint, which may have them "
            f"under others. To find out, {to_ask}. Or give them the checkpoint's names with "
            f"{advice('rename=', '--lora-rename')}."
        )
    sizes = _vocabularies(base, config)
    tables = [n for n, shape in base.shapes().items() if len(shape) == 2 and shape[0] in sizes]
    tables += [HEAD] * (HEAD in result and HEAD not in base)
    changed = [n for n in tables if n in base and base[n].tensor.key() != result[n].tensor.key()]
    if changed and len(tables) < (4 if config.get("is_encoder_decoder") else 2):
        raise ValueError(
            f"The adapter changes {quoted(changed[0])}, and the model may tie that to a layer that "
            f"is not stored, which must not change. To find out, {to_ask}. Or first add that "
            "layer, as with "
            + advice(f"Checkpoint.tie({HEAD!r}, {changed[0]!r}).", f"--tie {HEAD} {changed[0]}.")
        )


def _vocabularies(base: Table, config: Config) -> set[Any]:
    sections = [config, *[section for section in config.values() if isinstance(section, Mapping)]]
    sizes = {size for section in sections if type(size := section.get("vocab_size")) is int}
    names = [name for name in base if _VOCABULARY.search(name) or name.endswith(HEAD)]
    return sizes | {rows for name in names for rows in base[name].tensor.shape[:1]}


def _may_be_tied(config: Config) -> bool:
    return config.get("tie_word_embeddings") is not False


def _is_doubtful(base: Table, result: Table, config: Config) -> bool:
    """Whether it adds a tensor that is no task head, or may have changed one that is tied."""
    if any(not TASK_HEAD.search(name) for name in result if name not in base):
        return True
    sizes = _vocabularies(base, config)
    return (_may_be_tied(config) or bool(config.get("is_encoder_decoder"))) and any(
        base[name].tensor.key() != result[name].tensor.key()
        for name, spec in zip(base, base.specs, strict=True)
        if spec.shape and spec.shape[0] in sizes
    )


def by_name(base: Table, adapter: Adapter, scale: float, config: Config) -> Applied:
    """Of ties, this knows only those that the checkpoint has, and an omitted `lm_head`."""
    implied, table = _implied_head(base, config), base
    if implied and any(change.target == HEAD for change in adapter.targets()):
        table = base.replace({}, [(HEAD, base[implied])])
    placing = Placing(table, adapter, _vocabularies(base, config), None)
    tokens = [change for change in adapter.replacements if change.rows is not None]
    if tokens and _may_be_tied(config) and (not implied or config.get("is_encoder_decoder")):
        raise UnplacedError(f"The tokens in {quoted(tokens[0].name)} may belong to several names.")
    result = placing.apply(scale)
    ties: dict[str, list[str]] = {}
    for name, target in table.aliases(views=False).items():
        ties.setdefault(target, [target]).append(name)
    return Applied(result, list(_untied(result, list(ties.values()))), None)


def _implied_head(base: Table, config: Config) -> str | None:
    """The embedding that stands for an output layer which is not stored."""
    embeddings = list(filter(_VOCABULARY.search, base))
    is_stored = any(name.endswith(HEAD) for name in base)
    return (
        embeddings[0] if _may_be_tied(config) and len(embeddings) == 1 and not is_stored else None
    )


def by_model(
    base: Table, adapter: Adapter, scale: float, config: Config, model: LiveModel
) -> Applied:
    view = LiveTable(base, model)
    for change in adapter.targets():
        view.check_invertible(change.target.rpartition(".")[0])
    sizes = _vocabularies(view.table, config)
    result = Placing(view.table, adapter, sizes, model).apply(scale)
    warnings = list(_untied(result, [names for names in model.ties if names[0] in result]))
    # Once one tie is undone, the config may tie nothing, so every name must be there.
    return Applied(view.stored(result, with_ties=bool(warnings)), warnings, model)


def _true_ties(
    base: Table, model: LiveModel, are_equal: Callable[[Tensor, Tensor], bool]
) -> LiveModel:
    """transformers leaves a name untied if the checkpoint stores other values for it."""
    stored = {
        conversion.live[0]: base[conversion.stored[0][0]].tensor for conversion in model.conversions
    }
    ties = []
    for names in model.ties:
        with suppress(StopIteration):
            first = next(stored[name] for name in names if name in stored)
            ties.append([n for n in names if n not in stored or are_equal(first, stored[n])])
    return model._replace(ties=ties)


def _untied(result: Table, ties: list[list[str]]) -> Iterator[str]:
    for names in ties:
        if len({result[name].tensor.key() for name in names}) > 1:
            yield (
                f"The adapter unties {listed(names)}: they no longer have the same values. "
                + advice("save_pretrained writes", "--copy-files writes")
                + " a config that keeps them apart."
            )
