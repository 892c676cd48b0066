"""How a torch optimizer takes its saved state, so that each parameter gets its own."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tensorkeep.errors import listed, quoted, warn
from tensorkeep.format import skeleton
from tensorkeep.tensor.base import Tensor
from tensorkeep.tree import identities
from tensorkeep.tree.identities import unwrapped
from tensorkeep.tree.matching import Matcher, MismatchError
from tensorkeep.tree.stateful import Stateful

# What torch's optimizers hold for each element of a parameter.
_MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum"}
_MOMENTS |= {"exp_inf"}
# The settings that tell torch's optimizers apart, in a file that does not name the class. Other
# libraries' and older versions of the same algorithms may lack the flags.
_FLAGS = {"amsgrad", "nesterov", "centered"}
_SETTINGS = {"betas", "momentum", "momentum_decay", "rho", "lr_decay", "lambd", "etas", "ns_steps"}
_SETTINGS |= {"beta2_decay", "max_iter"}


class Optimizer(Stateful):
    """A fresh one has no state, so its parameters say what that should be like."""

    def __init__(
        self, path: str | None, owner: Any, matcher: Matcher, names: Mapping[int, str]
    ) -> None:
        """`names` has the paths of the parameters of the template's modules."""
        super().__init__(path, owner, matcher)
        self._name = path or "the whole state"
        self._parameters = identities.parameters_of(owner)
        self._kind, self._paths = identities.of_optimizer(owner, names)
        self._saved_kind, self._saved_paths = matcher.notes.optimizers.get(path or "", ("", []))

    def check(self) -> None:
        super().check()
        try:
            self._check_kind()
            if self.fits:
                self._renumber()
        except (LookupError, TypeError, AttributeError):
            self.mismatch(self._name, "is not an optimizer's state")

    def _check_kind(self) -> None:
        kinds = self._saved_kind, self._kind
        if self._saved_kind not in ("", self._kind):
            if all(kind.startswith("torch.") for kind in kinds):
                self.mismatch(self._name, MismatchError(*map(quoted, kinds)))
                return
            warn(
                f"The optimizer {quoted(self._name)} was saved as {quoted(kinds[0])}, and is "
                f"{quoted(kinds[1])} now. Check that the two keep the same state."
            )
        theirs, ours = self.saved["param_groups"][0], self._owner.param_groups[0]
        # A scheduler or a caller may add a setting to a group, so ours are the defaults.
        lacking = (_SETTINGS & self._owner.defaults.keys()) - theirs.keys()
        foreign = ((_SETTINGS - {"momentum"} | _FLAGS) & theirs.keys()) - ours.keys()
        decay = "decoupled_weight_decay"
        if kinds[0] == kinds[1]:
            return
        if lacking or (foreign and self._kind.startswith("torch.")):
            odd = listed(sorted(lacking | foreign))
            self.mismatch(self._name, f"is from another kind of optimizer: they differ in {odd}")
        elif self._kind.endswith((".Adam", ".AdamW")) and (
            theirs.get(decay, ours.get(decay)) != ours.get(decay, theirs.get(decay))
        ):
            self.mismatch(self._name, "is from another kind of optimizer: Adam is not AdamW")

    def _names(self, count: int) -> tuple[list[str], list[str]] | None:
        """The names of the saved parameters and of ours, if both sides have them all."""
        named = [
            [name for group in groups for name in group.get("param_names", ())]
            for groups in (self.saved["param_groups"], self._owner.param_groups)
        ]
        candidates: list[Sequence[Sequence[Any]]] = [(self._saved_paths, self._paths), named]
        if all(self._paths):  # torch's names are from the module, and our paths from the root
            known = set(map(unwrapped, named[0]))
            candidates.append((named[0], [_tail(str(path), known) for path in self._paths]))
        for sides in candidates:
            if list(map(len, sides)) == [count, len(self._parameters)] and all(map(all, sides)):
                for change in (unwrapped, str):
                    theirs, ours = ([change(name) for name in side] for side in sides)
                    are_distinct = len({*theirs}) + len({*ours}) == len(theirs) + len(ours)
                    if are_distinct and not set(theirs).isdisjoint(ours):
                        return theirs, ours
        return None

    def _renumber(self) -> None:
        """Make `saved` a state dict that numbers the parameters and the groups as ours does."""
        groups, report = self.saved["param_groups"], self._matcher.report
        keys = [(key, group) for group in groups for key in group["params"]]
        names = self._names(len(keys))
        sources: list[int | None]  # for each of our parameters, which saved one it is
        if names is None:
            sizes = [[len(g["params"]) for g in own] for own in (groups, self._owner.param_groups)]
            if sizes[0] != sizes[1]:
                why = MismatchError(*[f"groups of {own} parameters" for own in sizes])
                self.mismatch(
                    skeleton.join(self.path, "param_groups"),
                    f"{why}, with no names to pair them by. Keep the model in the same tree",
                )
                return
            sources = list(range(len(keys)))
            self._warn_of_another_order()
        else:
            sources = self._paired(*names)
            where = skeleton.join(self.path, "state")
            report.missing.extend(
                [f"{where}.{n}" for n, own in zip(names[1], sources, strict=True) if own is None]
            )
            taken = set(sources)
            report.unused.extend([f"{where}.{n}" for i, n in enumerate(names[0]) if i not in taken])
        # By text, since a distributed checkpoint has made text of the keys and not of the lists.
        states = {str(key): own for key, own in self.saved.get("state", {}).items()}
        numbers = [key for group in self._now["param_groups"] for key in group["params"]]
        kept = {}
        for number, parameter, source in zip(numbers, self._parameters, sources, strict=True):
            state = None if source is None else states.pop(str(keys[source][0]), None)
            if state is not None and self._fits(state, parameter, names is not None):
                kept[number] = state
        for key, _ in keys:
            states.pop(str(key), None)
        others = {
            key: own for key, own in self.saved.get("state", {}).items() if str(key) in states
        }
        homes = [None if source is None else keys[source][1] for source in sources]
        self._state = kept | others
        self._groups = self._regrouped(homes, groups)

    def _paired(self, theirs: list[str], ours: list[str]) -> list[int | None]:
        places = {name: i for i, name in enumerate(theirs)}
        sources = [places.get(name) for name in ours]
        in_place = len(theirs) == len(ours) and all(s in (None, i) for i, s in enumerate(sources))
        is_sure = bool(self._saved_paths) and all(self._paths)  # a rename drops those paths
        if in_place and None in sources and not is_sure:
            renamed = [name for name in ours if name not in places]
            warn(
                f"The saved optimizer has other names in the places of {listed(renamed, 5)}. They "
                "are taken as renamed, and get the state that lies there."
            )
            return list(range(len(ours)))
        return sources

    def _warn_of_another_order(self) -> None:
        paths = [unwrapped(path) for path in self._paths if path]
        ours = {unwrapped(name): None for name in self._matcher.report.loaded}
        saved = dict.fromkeys(map(unwrapped, self._matcher.slots))
        common = set(paths) & saved.keys() & ours.keys()
        if [name for name in saved if name in common] != [name for name in ours if name in common]:
            warn(
                f"The model's parameters were saved in another order, and {quoted(self._name)} "
                "only numbers them, so its state may land on the wrong ones. Build the optimizer "
                "in the old order, or from named_parameters() on both sides."
            )

    def _fits(self, state: Any, parameter: Any, is_named: bool) -> bool:
        """With names, a state that does not fit is left out, and the others still load."""
        fits = True
        for field, slot in state.items() if type(state) is dict else ():
            if isinstance(slot, skeleton.Slot) and slot.name in self._matcher.table:
                spec = self._matcher.table[slot.name].tensor.spec
                self.models.pop(slot.name, None)
                if spec.shape == tuple(parameter.shape) and field != "step":
                    self.models[slot.name] = parameter
                elif field in _MOMENTS:
                    why = MismatchError(spec, f"for a parameter of {list(parameter.shape)}")
                    self._matcher.report.mismatched[slot.name] = str(why)
                    fits, self.fits = False, self.fits and is_named
        return fits

    def _regrouped(self, homes: list[Any], groups: list[Any]) -> list[Any]:
        """The saved group for each of ours, or None for one whose parameters are all new."""
        result, start = [], 0
        for number, group in enumerate(self._owner.param_groups):
            own = {id(home): home for home in homes[start : start + len(group["params"])] if home}
            start += len(group["params"])
            if len(own) > 1:
                self.mismatch(
                    skeleton.join(self.path, f"param_groups.{number}"),
                    "holds parameters that were saved in several groups, each with its settings",
                )
            is_empty = not group["params"] and len(groups) == len(self._owner.param_groups)
            result.append(next(iter(own.values()), groups[number] if is_empty else None))
        return result

    def check_tensor(self, name: str, tensor: Tensor, old: Any) -> None:
        """`_fits` has compared each with its own parameter."""

    def match(self) -> None:
        super().match()
        if self.fits:
            groups = [group or {} for group in self._groups]
            self.saved = {**self.saved, "state": self._state, "param_groups": groups}
            slots = {n.name for _, n in skeleton.walk(self.saved) if isinstance(n, skeleton.Slot)}
            left_out = self._tensors.keys() - slots
            self._tensors = {name: own for name, own in self._tensors.items() if name in slots}
            loaded = self._matcher.report.loaded
            loaded[:] = [name for name in loaded if name not in left_out]

    def load(self, made: Mapping[str, Any]) -> None:
        state = self.value(made)
        for group, ours in zip(state["param_groups"], self._now["param_groups"], strict=True):
            own = {key: ours[key] for key in ("params", "param_names") if key in ours}
            group.update(own if group else ours)
        numbers = [key for group in self._now["param_groups"] for key in group["params"]]
        given = [dict(state["state"].get(number) or {}) for number in numbers]
        self._owner.load_state_dict(state)
        narrowed = {
            f"{field}: {saved.dtype} to {now.dtype}": None
            for parameter, fields in zip(self._parameters, given, strict=True)
            for field, saved in fields.items()
            if has_lost_bits(saved, now := self._owner.state.get(parameter, {}).get(field))
        }
        if narrowed:
            warn(
                f"The optimizer {quoted(self._name)} cast its state to its parameters' dtype, as "
                f"torch does, and that changed values ({listed(narrowed, 5)}). Keep the parameters "
                "in the wider type, or override its load_state_dict."
            )


def _tail(path: str, known: set[str]) -> str:
    """The longest end of a path that is among `known`, or else the path."""
    parts = unwrapped(path).split(".")
    return next((end for i in range(len(parts)) if (end := ".".join(parts[i:])) in known), path)


def has_lost_bits(saved: Any, now: Any) -> bool:
    """Whether `now` is a cast of the torch tensor `saved` that changed some of its values."""
    kind = sys.modules["torch"].Tensor
    if not (isinstance(saved, kind) and isinstance(now, kind)) or saved.dtype == now.dtype:
        return False
    saved = getattr(saved, "_local_tensor", saved)
    back = saved.to(now.dtype).to(saved.dtype)
    return bool(((back != saved) & (saved == saved)).any())
