"""Matches a torch optimizer to its saved state, so that each parameter gets its own.

A fresh optimizer has no state, and a saved one only numbers its parameters. So the two are paired
by the parameters' names, where both sides have them, and otherwise by position, unless there is a
sign that the order has changed. The state is then renumbered as the live optimizer numbers it.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..._core.header import skeleton
from ..._core.messages import listed, quoted
from ..._core.tensor.base import Tensor
from .. import identities, type_notes
from ..identities import unwrapped
from .fitting import MismatchError, spec_of
from .parts import Made, NewTensor, Part, all_fit, walk
from .report import WHOLE, Finding
from .saved import names_under
from .saved_parts import AsSaved, lacking_keys

# What torch's optimizers hold for each element of a parameter.
_MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum"}
_MOMENTS |= {"exp_inf"}
# The settings that tell torch's optimizers apart, in a file that does not name the class. Older
# versions of the same algorithms may lack the flags.
_FLAGS = {"amsgrad", "nesterov", "centered"}
_SETTINGS = {"betas", "momentum", "momentum_decay", "rho", "lr_decay", "lambd", "etas", "ns_steps"}
_SETTINGS |= {"beta2_decay", "max_iter"}
_AS_TORCH = "To load it as torch would, give its load_state_dict what tensorkeep.load_tree gives"


@dataclass(eq=False)
class OptimizerPart(Part):
    local: Any = None  # the optimizer that has this rank's state
    now: Any = None  # its state dict
    states: dict[Any, Part] = field(default_factory=dict)  # by our number of each parameter
    groups: list[Part | None] = field(default_factory=list)  # None where all parameters are new
    others: dict[Any, Part] = field(default_factory=dict)  # any other keys of the state dict
    recast: frozenset[int] = frozenset()  # the numbers of parameters that have another dtype now

    def load(self, made: Made) -> None:
        """This comes before any scheduler's, which then has the last word on the learning rate."""
        groups = []
        for part, ours in zip(self.groups, self.now["param_groups"], strict=True):
            members = {key: ours[key] for key in ("params", "param_names") if key in ours}
            groups.append(ours if part is None else {**part.result(made), **members})
        states = {number: part.result(made) for number, part in self.states.items()}
        given = copy.copy(states), {key: part.result(made) for key, part in self.others.items()}
        local = self.local
        local.load_state_dict({**given[1], "state": states, "param_groups": groups})
        for number, parameter in zip(
            _numbers(self.now), identities.parameters_of(local), strict=True
        ):
            if number in given[0] and number not in self.recast and parameter in local.state:
                live = local.state[parameter]
                local.state[parameter] = _uncast(given[0][number], live, parameter.dtype)
        if local is not self.old:
            identities.copy_settings(local.param_groups, self.old.param_groups)


def _uncast(saved: Any, live: Any, dtype: Any) -> Any:
    """`live`, less what torch did in casting every tensor of `saved` to its parameter's `dtype`."""
    kind = sys.modules["torch"].Tensor
    if isinstance(saved, kind) and isinstance(live, kind):
        was_cast = saved.dtype != live.dtype == dtype and saved.shape == live.shape
        return saved.to(live.device) if was_cast else live
    if isinstance(saved, dict) and isinstance(live, dict):
        live.update({k: _uncast(saved[k], live[k], dtype) for k in saved if k in live})
    elif type(saved) is type(live) in (list, tuple) and len(saved) == len(live):
        return type(live)(_uncast(*pair, dtype) for pair in zip(saved, live, strict=True))
    return saved if isinstance(saved, str) else live  # torch garbles text, as an iterable


def _numbers(state_dict: Any) -> list[Any]:
    return [number for group in state_dict["param_groups"] for number in group["params"]]


def match_optimizer(
    owner: Any, path: str | None, as_saved: AsSaved, modules: Mapping[str | None, Any]
) -> Part:
    """`modules` are the template's, by path."""
    node, name = as_saved.saved.value(path), path or WHOLE
    if skeleton.children(node) is None:
        return Part(owner, [Finding("missing", name)])
    matcher = _OptimizerMatcher(owner, path, replace(as_saved, is_torch=True), modules)
    problems = lacking_keys(matcher.now, node, path)
    try:
        if not problems:
            return matcher.match(node)
    except MismatchError as error:
        problems = [Finding("mismatched", name, str(error))]
    except (LookupError, TypeError, AttributeError):
        problems = [Finding("mismatched", name, "is not an optimizer's state")]
    return Part(owner, problems, names_under(path, node))


class _OptimizerMatcher:
    def __init__(
        self, owner: Any, path: str | None, as_saved: AsSaved, modules: Mapping[str | None, Any]
    ) -> None:
        self._outer, owner = owner, identities.local_optimizer(owner)
        self._owner, self._path, self._as_saved, self._saved = owner, path, as_saved, as_saved.saved
        self.now = owner.state_dict()
        self._parameters = identities.parameters_of(owner)
        self._model_paths = identities.parameter_names(modules)
        self._kind, self._paths = identities.of_optimizer(owner, self._model_paths)
        self._saved_kind, self._saved_paths = self._saved.notes.optimizers.get(path or "", ("", []))

    def match(self, node: Any) -> Part:
        groups, at = node["param_groups"], partial(skeleton.join, self._path)
        self._check_kind(groups[0])
        keys = [(key, number) for number, group in enumerate(groups) for key in group["params"]]
        names = self._names(node)
        sources, findings = self._by_name(*names) if names else (self._by_position(groups), [])
        # By text, since a distributed checkpoint has made text of the keys and not of the lists.
        states = {str(key): state for key, state in node.get("state", {}).items()}
        used = names_under(self._path, node)
        plan = OptimizerPart(self._outer, findings, used, local=self._owner, now=self.now)
        numbers = _numbers(self.now)
        for number, parameter, source in zip(numbers, self._parameters, sources, strict=True):
            if source is not None and (key := str(keys[source][0])) in states:
                plan.states[number] = self._state(states[key], parameter, at(f"state.{key}"))
        paired = {str(key) for key, _ in keys}
        for key, state in node.get("state", {}).items():
            if str(key) not in paired:  # some optimizers keep state that is no parameter's
                plan.states[key] = self._as_saved.match(None, state, at(f"state.{key}"))
        for ours, home in zip(
            self.now["param_groups"], self._homes(sources, keys, groups), strict=True
        ):
            where = at(f"param_groups.{home}")
            plan.groups.append(
                None if home is None else self._as_saved.match(ours, groups[home], where)
            )
        for key in node.keys() - {"state", "param_groups"}:
            plan.others[key] = self._as_saved.match(self.now.get(key), node[key], at(key))
        rest = [*filter(None, plan.groups), *plan.others.values()]
        plan.children = [*plan.states.values(), *rest]
        # With names, a state that does not fit is left out, and the others still load.
        plan.fits = all_fit(rest if names else plan.children)
        plan.states = {number: part for number, part in plan.states.items() if part.fits}
        plan.recast = frozenset(
            number
            for number, parameter in zip(numbers, self._parameters, strict=True)
            if self._has_another_dtype(parameter, plan.states.get(number))
        )
        return plan

    def _check_kind(self, theirs: dict[str, Any]) -> None:
        if self._saved_kind == self._kind:
            return
        if self._saved_kind:
            raise MismatchError(
                f"{quoted(self._saved_kind)} in the checkpoint and {quoted(self._kind)} in the "
                f"template. {_AS_TORCH}"
            )
        ours, decay = self._owner.param_groups[0], "decoupled_weight_decay"
        # A scheduler or a caller may add a setting to a group, so ours are the defaults.
        lacking = (_SETTINGS & self._owner.defaults.keys()) - theirs.keys()
        foreign = ((_SETTINGS - {"momentum"} | _FLAGS) & theirs.keys()) - ours.keys()
        if lacking or foreign:
            odd = listed(sorted(lacking | foreign))
            raise MismatchError(
                f"from another kind of optimizer: they differ in {odd}. {_AS_TORCH}"
            )
        is_adam = self._kind.endswith((".Adam", ".AdamW"))
        if is_adam and decay in theirs and decay in ours and theirs[decay] != ours[decay]:
            raise MismatchError("from another kind of optimizer: Adam is not AdamW")

    def _names(self, node: Any) -> tuple[list[str], list[str]] | None:
        """The names of the saved parameters and of ours, if both sides have them all."""
        keys = _numbers(node)
        saved_names, our_names = (
            [name for group in groups for name in group.get("param_names", ())]
            for groups in (node["param_groups"], self._owner.param_groups)
        )
        if all(isinstance(key, str) for key in keys):  # as a distributed checkpoint has them
            saved_names = saved_names or keys
        candidates: list[Sequence[Sequence[Any]]] = [(self._saved_paths, self._paths)]
        if all(self._paths):
            # torch's names are from the module, and our paths from the root. They may have been
            # renamed in the checkpoint, too.
            known, table = set(map(unwrapped, saved_names)), self._saved.table
            olds = [table[p].source_name if p in table else p for p in map(str, self._paths)]
            tails = [_tail(path, known) for path in olds]
            candidates += [(saved_names, tails)] if known >= set(tails) else []
            candidates += [(saved_names, our_names), (saved_names, tails)]
        else:
            candidates.append((saved_names, our_names))
        for sides in candidates:
            if list(map(len, sides)) == [len(keys), len(self._parameters)] and all(map(all, sides)):
                for change in (unwrapped, str):
                    theirs, ours = ([change(name) for name in side] for side in sides)
                    are_distinct = len({*theirs}) + len({*ours}) == len(theirs) + len(ours)
                    if are_distinct and not (ours and set(theirs).isdisjoint(ours)):
                        return theirs, ours
        return None

    def _by_name(
        self, theirs: list[str], ours: list[str]
    ) -> tuple[list[int | None], list[Finding]]:
        """For each of our parameters, which saved one it is; and the names of only one side."""
        places, where = (
            {name: i for i, name in enumerate(theirs)},
            skeleton.join(self._path, "state"),
        )
        wanted = set(ours)
        if self._outer is not self._owner:  # other ranks take the rest
            paths = identities.of_optimizer(self._outer, self._model_paths)[1]
            wanted |= {unwrapped(path) for path in paths if path}
        findings = [Finding("missing", f"{where}.{name}") for name in ours if name not in places]
        findings += [Finding("unused", f"{where}.{name}") for name in theirs if name not in wanted]
        return [places.get(name) for name in ours], findings

    def _by_position(self, groups: list[Any]) -> list[int | None]:
        sizes = [[len(g["params"]) for g in side] for side in (groups, self._owner.param_groups)]
        if sizes[0] != sizes[1]:
            raise MismatchError(
                f"in groups of {sizes[0]} parameters in the checkpoint and of {sizes[1]} in the "
                "template, with no names to pair them by. Keep the model in the same tree"
            )
        trained = {unwrapped(path) for path in self._paths if path}
        theirs = [name for name in map(unwrapped, self._saved.slots) if name in trained]
        common = set(theirs)
        if theirs != [
            name for name in map(unwrapped, self._model_paths.values()) if name in common
        ]:
            raise MismatchError(
                "only numbered by parameter, and the model's parameters were saved in another "
                "order, so which state is whose is not known. Declare the layers in the old "
                f"order. {_AS_TORCH}"
            )
        return list(range(len(self._parameters)))

    def _state(self, state: Any, parameter: Any, path: str) -> Part:
        def model_of(slot: skeleton.Slot, tensor: Tensor, old: Any) -> Any:
            field = slot.name.rpartition(".")[2]
            if tensor.shape == tuple(parameter.shape) and field != "step":
                return parameter
            if field in _MOMENTS:
                raise MismatchError(tensor.spec, f"for a parameter of {list(parameter.shape)}")
            return type_notes.on_mesh_of(parameter, tensor.shape, self._saved.type_at(slot.name))

        rules = replace(self._as_saved, model_of=model_of)
        part = rules.match(None, state, path)
        return replace(part, fits=all_fit([part]))

    def _homes(
        self, sources: list[int | None], keys: list[tuple[Any, int]], groups: list[Any]
    ) -> Iterator[int | None]:
        """The number of the saved group for each of ours, or None if its parameters are all new."""
        start = 0
        for number, group in enumerate(self._owner.param_groups):
            members = sources[start : start + len(group["params"])]
            start += len(members)
            homes = sorted({keys[source][1] for source in members if source is not None})
            settings = [{**groups[home], "params": 0, "param_names": 0} for home in homes]
            if any(other != settings[0] for other in settings):
                raise MismatchError(
                    "in several groups, each with its settings, for the parameters of group "
                    f"{number}"
                )
            if not members and len(groups) == len(self._owner.param_groups):
                homes = [number]
            yield homes[0] if homes else None

    def _has_another_dtype(self, parameter: Any, state: Part | None) -> bool:
        """Whether the caller has changed a parameter's dtype, so that its state must follow."""
        path, element = self._model_paths.get(id(parameter)), spec_of(parameter, "").element
        if path in self._saved.table:
            return self._saved.table[str(path)].tensor.spec.element is not element
        # In torch's own optimizers, whatever has a parameter's shape has its dtype too.
        parts = [part for part, _ in walk(state)] if state else []
        specs = [part.tensor.spec for part in parts if isinstance(part, NewTensor)]
        is_torchs = type(self._owner).__module__.startswith("torch.optim.")
        return is_torchs and any(spec.shape and spec.element is not element for spec in specs)


def _tail(path: str, known: set[str]) -> str:
    """The longest end of a path that is among `known`, or else the path."""
    parts = unwrapped(path).split(".")
    return next((end for i in range(len(parts)) if (end := ".".join(parts[i:])) in known), path)
