"""Which layers were dropped, moved or repeated, and the keys of a config that follow them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..._core.messages import advice, listed, quoted
from ..._core.tensor.table import Table
from .config import LISTED, Edit, Section, option

BY_NUMBER = re.compile(
    r"_layers$|layers?_(block_)?types?$|layer_(ind|id|freq|period|offset)|_pattern$|first_k|_step$"
    r"|_interval$|every_n|layer_\w+_index$|_indexes$|feature_layer$"
)
_DEPTH = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth")
_FOR_EACH = re.compile(r"layer|_pattern$|attention_window")
_THE_FIRST = re.compile(r"first_k|dense_layers$")  # how many of the first layers are special
_PARTS = ("vis", "audio", "encoder", "decoder")  # words that tell one stack of layers from another


class Move(NamedTuple):
    """A numbered list of the base, which had `count` layers."""

    path: str
    count: int  # type: ignore[assignment]
    length: int
    sources: list[int] | None  # which layer each new one was, if that is known

    def old_name(self, name: str, path: str) -> str:
        found = LISTED.match(name)
        if not found or found[1] != path or (number := int(found[2])) >= self.length:
            return name
        old = self.sources[number] if self.sources else min(number, self.count - 1)
        return f"{path}.{old}.{name[found.end() :]}"

    def places_of(self, old: int) -> list[int]:
        return [new for new, source in enumerate(self.sources or ()) if source == old]


def moves_of(edit: Edit, is_from_base: bool, dropped: Iterable[str]) -> list[Move]:
    """`dropped` has the source names that were left out, which show how many layers it had."""
    before, after = _lists(edit.base), _lists(edit.new)
    gone = {found.group(1, 2) for found in map(LISTED.match, dropped) if found}
    moves = []
    for path, old in before.items():
        numbers = after.get(path, {})
        origins = [found for found in map(LISTED.match, numbers.values()) if found]
        sources, paths = [int(found[2]) for found in origins], {found[1] for found in origins}
        is_traced = len(sources) == len(numbers) and len(paths) == 1 and old.keys() >= set(sources)
        if numbers.keys() == old.keys() and (sources == list(numbers) or not is_traced):
            continue
        if not numbers or list(old) != list(range(len(old))):
            continue
        if list(numbers) != list(range(len(numbers))):
            edit.contradictions.append(
                f"The layers of {quoted(path)} are {listed(numbers, 8)}, and a config can only "
                f"count them. Close the gaps with {advice('renumber()', '--renumber-only')}."
            )
        # Another source with fewer layers than the base may have been pruned before.
        had = {*sources, *[int(number) for at, number in gone if at in paths]}
        is_known = is_traced and ((is_from_base and paths == {path}) or had == old.keys())
        moves.append(Move(path, len(old), len(numbers), sources if is_known else None))
    return moves


def _lists(table: Table) -> dict[str, dict[int, str]]:
    """For each outermost list: its numbers in order, each with the source name of a tensor."""
    found: dict[str, dict[int, str]] = {}
    for name, source_name in zip(table, table.source_names, strict=True):
        if match := LISTED.match(name):
            found.setdefault(match[1], {}).setdefault(int(match[2]), source_name)
    return {path: dict(sorted(numbers.items())) for path, numbers in found.items()}


def follow(edit: Edit, move: Move, defaults: Mapping[str, Section]) -> None:
    """`defaults` has the base's sections as transformers completes them, if it could be asked."""
    sections = {p: defaults.get(p, {}) | section for p, section in edit.sections.items()}
    keys = _depth_keys(edit, move, sections)
    before = len(edit.changed)
    for prefix, counter in keys:
        edit.require(prefix + counter, move.length)
        before += prefix + counter in edit.changed
        for key, value in sections[prefix].items():
            is_other_count = _DEPTH.fullmatch(key) and not _THE_FIRST.search(key)
            if (
                prefix + key not in edit.given
                and value
                and not (is_other_count and type(value) is int)
            ):
                _follow_key(edit, move, prefix + key, value, key in edit.sections[prefix])
    for key in edit.quantization_keys():
        if not any(given.startswith(key) for given in edit.given):
            prefix, _, last = key.rpartition(".")
            old = edit.sections[prefix and f"{prefix}."][last]
            edit.put(key, renumbered(old, move, f"{key} in config.json"))
    if keys:
        _explain(edit, move, has_followed=len(edit.changed) > before)


def _explain(edit: Edit, move: Move, has_followed: bool) -> None:
    """A moved layer is as it was. Unless some key followed it, so was the one in its new place."""
    old, now = _layers(edit.base, move.path), _layers(edit.new, move.path)
    edit.odd = {name for name in edit.odd if not name.startswith(f"{move.path}.")}
    for place, shapes in now.items():
        is_traced = has_followed and move.sources and place < move.length
        was = old[move.sources[place] if is_traced and move.sources else min(place, move.count - 1)]
        edit.odd |= {
            f"{move.path}.{place}.{n}" for n in was | shapes if was.get(n) != shapes.get(n)
        }


def _layers(table: Table, path: str) -> dict[int, dict[str, Any]]:
    """For each layer of a list, the shape of each of its tensors."""
    found: dict[int, dict[str, Any]] = {}
    for name, shape in table.shapes().items():
        if (match := LISTED.match(name)) and match[1] == path:
            found.setdefault(int(match[2]), {})[name[match.end() :]] = shape
    return found


def _depth_keys(edit: Edit, move: Move, sections: dict[str, Section]) -> list[tuple[str, str]]:
    """The keys that count this list."""
    keys = [
        (prefix, key)
        for prefix, section in sections.items()
        for key, value in section.items()
        if _DEPTH.fullmatch(key) and type(value) is int and value == move.count
    ]
    part = _part_of(move.path)
    rivals = [path for path, numbers in _lists(edit.base).items() if len(numbers) == move.count]
    if not keys or (rivals == [move.path] and len(keys) == 1):
        return keys
    if chosen := [
        (prefix, key) for prefix, key in keys if edit.given.get(prefix + key) == move.length
    ]:
        return chosen
    near = [(prefix, key) for prefix, key in keys if _part_of(prefix + key) == part]
    # As in T5, a key with no such word is for the stack that has no key of its own.
    near = near or [(prefix, key) for prefix, key in keys if not _part_of(prefix + key)]
    if [_part_of(path) for path in rivals].count(part) == 1 and near:
        return [pair for pair in near if "hidden" in pair[1] and not part] or near
    edit.contradictions.append(
        f"{quoted(move.path)} has {move.length} layers now, and any of "
        f"{listed(prefix + key for prefix, key in keys)} may count them. Set the right one with "
        f"{option()}."
    )
    return []


def _part_of(text: str) -> str | None:
    return next((word for word in _PARTS if word in text), None)


def _follow_key(edit: Edit, move: Move, key: str, value: Any, is_written: bool) -> None:
    name, sources = key.rpartition(".")[2], move.sources
    is_numbers = _are_numbers(value, move.count) and bool(BY_NUMBER.search(name))
    is_sequence = type(value) is list or (type(value) is str and "pattern" in name)
    is_for_each = is_sequence and len(value) == move.count and bool(_FOR_EACH.search(name))
    is_for_each = is_for_each and not is_numbers
    if is_for_each and all(item == value[0] for item in value):
        if is_written or move.length > move.count:
            edit.put(key, value[:1] * move.length)
    elif sources is None and (is_for_each or is_numbers):
        edit.contradictions.append(
            f"{quoted(key)} goes by the base's {move.count} layers, and the new tensors do not say "
            f"which layers they were. Set it with {option()}."
        )
    elif sources and is_for_each:
        items = [value[source] for source in sources]
        edit.put(key, "".join(items) if type(value) is str else items)
    elif sources and is_numbers:
        edit.put(key, [new for new, source in enumerate(sources) if source in value])
    elif sources and type(value) is int and _THE_FIRST.search(name) and sources == sorted(sources):
        edit.put(key, sum([source < value for source in sources]))
    elif BY_NUMBER.search(name) and value != 1 and sources != list(range(move.length)):
        # Such a flag shows in no layer that is built, but only when it runs.
        problems = edit.contradictions if value is True and "idx" in name else edit.doubts
        problems.append(
            f"Layers have new numbers, and {quoted(key)} may go by the old ones. Set it with "
            f"{option()}."
        )


def _are_numbers(value: Any, count: int) -> bool:
    """Whether it could be a list of some layers' numbers."""
    are_inside = type(value) is list and all(type(n) is int and 0 <= n < count for n in value)
    return are_inside and bool(value == sorted(set(value)))


def renumbered(node: Any, move: Move, where: str) -> Any:
    """A quantisation config, with the modules that it names under their new numbers."""
    if isinstance(node, dict):
        pairs = [(new, value) for key, value in node.items() for new in _names(key, move, where)]
        return {key: renumbered(value, move, where) for key, value in pairs}
    if not isinstance(node, list):
        return node
    groups = [
        _names(n, move, where) if type(n) is str else [renumbered(n, move, where)] for n in node
    ]
    return [item for group in groups for item in group]


def _names(text: str, move: Move, where: str) -> list[str]:
    """Those are live names, which may have other parents than the stored ones."""
    last = re.escape(move.path.rpartition(".")[2])
    if not re.search(rf"\b{last}\W+\d", text) or _part_of(text) not in (None, _part_of(move.path)):
        return [text]
    found = re.fullmatch(rf"((?:[\w.]*\.)?{last}\.)(\d+)((?:\.[\w.*]*|\*)?)", text)
    if _part_of(text) != _part_of(move.path) and found:
        return [text]
    if not found or move.sources is None:
        raise ValueError(
            f"Layers have new numbers, and {quoted(text)} in {where} goes by the old ones. Set "
            f"that list with {option()}, or dequantise first."
        )
    return [f"{found[1]}{place}{found[3]}" for place in move.places_of(int(found[2]))]


def with_alignment_heads(generation: Section, move: Move) -> Section:
    """Whisper times its words by these pairs of a decoder's layer and a head."""
    heads = generation.get("alignment_heads")
    if not heads or _part_of(move.path) != "decoder":
        return generation
    kept = [[place, head] for layer, head in heads for place in move.places_of(layer)]
    others = {key: value for key, value in generation.items() if key != "alignment_heads"}
    return others | {"alignment_heads": kept} if kept else others
