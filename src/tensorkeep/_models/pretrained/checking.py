"""Builds a config's model on the meta device, and compares it with the weights that it is for.

Whatever the base itself lacks or has extra is excused: published models have both, and a quantised
one has little else.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..._core.messages import listed, quoted
from ..._core.tensor.table import Table
from .. import live
from ..conversion import LiveTable
from .config import LISTED, Edit, option
from .layers import BY_NUMBER, Move

_MISSING, _EXTRA = "missing", "extra"


def _misfits(model: live.Built, table: Table) -> dict[str, str]:
    """Each live name that is missing or has another shape, and each stored one that is extra."""
    described = model.described(table.shapes())
    taken = {n for step in described.conversions for group in step.stored for n in group}
    found = {name: _EXTRA for name in table if name not in taken and not model.may_be_extra(name)}
    made = {name for step in described.conversions for name in step.live}
    made |= {name for tie in described.ties if not made.isdisjoint(tie) for name in tie}
    found |= {n: _MISSING for n in model.shapes if n not in made and not model.may_be_missing(n)}
    for step in described.conversions:
        try:
            shapes = LiveTable(
                table, described._replace(conversions=[step], ties=[])
            ).table.shapes()
        except ValueError:
            found[step.live[0]] = "is made of tensors that do not fit together"
            continue
        for name, shape in shapes.items():
            if shape != model.shapes.get(name, shape):
                found[name] = f"is {list(shape)} and should be {list(model.shapes[name])}"
    return found


class Judge:
    """Imports nothing until it is asked. `base` is None if its weights are not at hand."""

    def __init__(self, config: Mapping[str, Any], base: Table | None) -> None:
        self._config, self._base = config, base
        self.fitted: live.Built | None = None  # the last model that the weights were found to fit
        self.why_not = ""  # if there is no `model`: the end of a sentence on how to get one

    @cached_property
    def model(self) -> live.Built | None:
        """The base's."""
        try:
            return next(live.models(self._config, {}))
        except live.UnknownModelError as error:
            self.why_not = str(error)
            return None

    def problems(
        self, edit: Edit, moves: Sequence[Move], adapters: Sequence[Mapping[str, Any]]
    ) -> list[str]:
        """Why the edited config does not fit. This sets `architectures`, if the head is new."""
        assert self.model
        if "architectures" in edit.given:
            return self._with_class(live.class_names(edit.config, {})[:1], edit, moves)
        own = self.model.name
        if not (problems := self._with_class([own], edit, moves)):
            return []
        if all(name in edit.base for name in edit.new if not LISTED.match(name)):
            return problems
        trained = [n for adapter in adapters[-1:] for n in live.class_names(edit.config, adapter)]
        names = trained[:1] if trained[:1] != [own] else []
        fitting = [
            n
            for n in names or live.all_classes(edit.config)
            if not self._with_class([n], edit, moves)
        ]
        if len(fitting) == 1:
            edit.put("architectures", fitting)
            return []
        if fitting:
            return [
                f"The new head fits each of {listed(fitting)}. Set architectures with {option()}."
            ]
        return self._with_class(names, edit, moves) if names else problems

    def _with_class(self, names: list[str], edit: Edit, moves: Sequence[Move]) -> list[str]:
        assert self.model
        try:
            model = next(live.models(edit.config | {"architectures": names}, {}))
        except live.UnknownModelError as error:
            return [f"transformers cannot build it: {error.failure}. Set its keys with {option()}."]
        paths = [(move, self._live_path(move)) for move in moves]
        if not any(BY_NUMBER.search(key) and type(v) is not int for key, v in edit.given.items()):
            for move, path in paths:
                if problem := path and self._other_kind(model, move, path, edit):
                    return [problem]
        excused, found = self._of_base(model.name), {}
        for name, misfit in _misfits(model, edit.new).items():
            old = name
            for move, path in paths:
                old = move.old_name(old, move.path if misfit == _EXTRA else path or move.path)
            if excused.get(old) != misfit:
                found[name] = misfit
        if found:
            return [_described(found, model.name)]
        self.fitted = model
        return []

    def _of_base(self, name: str) -> dict[str, str]:
        if self._base is None:
            return {}
        assert self.model
        found = dict(self._own_misfits)
        if name != self.model.name:  # the old head may stay, unused
            with suppress(live.UnknownModelError):
                other = next(live.models({**self._config, "architectures": [name]}, {}))
                found |= {n: m for n, m in _misfits(other, self._base).items() if m == _EXTRA}
        return found

    @cached_property
    def _own_misfits(self) -> dict[str, str]:
        assert self.model and self._base is not None
        return _misfits(self.model, self._base)

    def _live_path(self, move: Move) -> str | None:
        assert self.model and self._base is not None
        shapes = {n: s for n, s in self._base.shapes().items() if n.startswith(f"{move.path}.0.")}
        steps = self.model.described(shapes).conversions
        found = LISTED.match(steps[0].live[0]) if steps else None
        return found[1] if found else None

    def _other_kind(self, model: live.Built, move: Move, path: str, edit: Edit) -> str | None:
        assert self.model
        before, after = self.model.layer_kinds(path), model.layer_kinds(path)
        if move.sources is None:
            if all(kind == before[0] for kind in before) or any(map(BY_NUMBER.search, edit.given)):
                return None
            return (
                f"The layers of {quoted(move.path)} are not all of one kind, and the new tensors "
                f"do not say which they were. Prune the base's own Checkpoint, or set "
                f"{self._keys()}."
            )
        for number, (source, kind) in enumerate(zip(move.sources, after, strict=False)):
            if source < len(before) and kind != (old := before[source]):
                key = next(key for key in old | kind if old.get(key) != kind.get(key))
                return (
                    f"Layer {number} of {quoted(move.path)} was layer {source}, and would be built "
                    f"as another kind: its {quoted(key)} was {quoted(old.get(key))}, and would be "
                    f"{quoted(kind.get(key))}. Set {self._keys()}. If no key can say it, keep that "
                    "kind of layer in that place."
                )
        return None

    def _keys(self) -> str:
        assert self.model
        keys = [
            prefix + key
            for prefix, section in self.model.sections.items()
            for key in section
            if BY_NUMBER.search(key)
            and not key.endswith(("hidden_layers", "coder_layers", "num_layers"))
        ]
        return f"the keys that go by layers ({listed(keys)}) with {option()}" if keys else option()


def _described(misfits: dict[str, str], model: str) -> str:
    missing, extra = ([n for n, m in misfits.items() if m == kind] for kind in (_MISSING, _EXTRA))
    others = [f"{quoted(n)} {m}" for n, m in misfits.items() if m not in (_MISSING, _EXTRA)]
    parts = [f"{listed(missing, 4)} would be left random"] * bool(missing)
    parts += [f"{listed(extra, 4)} would be ignored"] * bool(extra) + others[:3]
    return (
        f"In the {model} that it builds, {'; '.join(parts)}. Set the keys that describe these with "
        f"{option()}, or rename, add or leave out the tensors."
    )
