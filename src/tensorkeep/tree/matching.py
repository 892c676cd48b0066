"""Which saved value each leaf of a caller's tree gets, and what does not fit. It only looks."""

from __future__ import annotations

import enum
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np

from tensorkeep import frameworks
from tensorkeep.errors import listed, quoted, suggestion, warn
from tensorkeep.format import dtypes, notes, skeleton
from tensorkeep.format.dtypes import Spec
from tensorkeep.read.pytorch.objects import Placeholder
from tensorkeep.tensor import loading
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.contents import Contents
from tensorkeep.tensor.rounding import cast
from tensorkeep.tensor.stored import InMemory
from tensorkeep.tree import generators
from tensorkeep.tree.files import torch_device, torch_dtype, with_tensors
from tensorkeep.tree.flat import add_new
from tensorkeep.tree.nodes import children, is_key, is_tensor
from tensorkeep.tree.taking import as_dtype, is_device

_SHOWN = 50  # of each list; each missing name costs a search of the unused ones


@dataclass(frozen=True)
class RestoreReport:
    """What `restore` or `load_into` did with each name. Printed, it suggests near matches.

    Attributes
    ----------
    loaded : list of str
        The names that got a value.
    missing : list of str
        The names that only the template has.
    unused : list of str
        The names that only the checkpoint has.
    mismatched : dict
        The names whose shape or kind differs, each with a description.
    """

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [
            f"{len(self.loaded)} loaded, {len(self.missing)} missing, {len(self.unused)} unused, "
            f"{len(self.mismatched)} mismatched"
        ]
        kinds = {
            "missing": [f"{quoted(n)}.{suggestion(n, self.unused)}" for n in self.missing[:_SHOWN]],
            "unused": list(map(quoted, self.unused)),
            "mismatched": [f"{quoted(name)} {why}" for name, why in self.mismatched.items()],
        }
        for kind, details in kinds.items():
            lines += [f"  {kind}: {detail}" for detail in details[:_SHOWN]]
            if (more := len(getattr(self, kind)) - _SHOWN) > 0:
                lines.append(f"  {kind}: {more:,} more")
        return "\n".join(lines)


class MismatchError(Exception):
    def __init__(self, saved: object, wanted: object) -> None:
        super().__init__(f"is {saved} in the checkpoint and {wanted} in the template")


def wants_tensor(node: Any) -> bool:
    """Arrays, and descriptions of one such as jax.ShapeDtypeStruct."""
    return is_tensor(node) or (
        hasattr(node, "shape") and hasattr(node, "dtype") and not isinstance(node, (str, type))
    )


def spec_of(old: Any, name: str) -> Spec:
    if is_key(old):
        jax = sys.modules["jax"]
        old = jax.eval_shape(jax.random.key_data, old)
    framework = frameworks.owner_of(old)
    if framework:
        return framework.describe(old, name)
    return Spec(dtypes.resolve(old.dtype), tuple(old.shape))


def identity(old: Any) -> Hashable:
    """Equal for leaves that the caller has tied."""
    if framework := frameworks.owner_of(old):
        return framework.identity(old)
    if isinstance(old, np.ndarray) and old.size and dtypes.find(old.dtype):
        return InMemory(old, "").key()
    return id(old)


class Matcher:
    def __init__(self, contents: Contents, needs_every_value: bool) -> None:
        self.matches: dict[str, Any] = {}  # name -> a Tensor, or a plain value
        self.report = RestoreReport()
        self.table = contents.table
        self.is_torch = contents.metadata.get("format") == "pt" and "torch" in sys.modules
        self._seen: dict[str, None] = {}
        nesting = contents.nesting
        self.root = nesting.skeleton() if nesting else None
        nodes = [(path, node) for path, node in skeleton.walk(self.root) if nesting]
        self.values = {
            skeleton.name_at(path): node
            for path, node in nodes
            if not isinstance(node, skeleton.Slot)
        }
        self.slots = {node.name: node for _, node in nodes if isinstance(node, skeleton.Slot)}
        self.notes = nesting.notes() if nesting and nesting.notes else notes.empty()
        self._expanded: set[str] = set()  # the long lists whose items are among the values
        # A flat file holds no plain values, and a PyTorch file holds many that nobody wants back.
        self.is_transformed = bool(nesting and nesting.is_transformed)
        self._offers_values = bool(
            nesting and (nesting.record or nesting.is_whole) and not nesting.is_transformed
        )
        self._nesting = nesting
        self._unfilled: list[str] = []  # plain leaves that keep the template's value unreported
        self._needs_values = self._offers_values or needs_every_value

    def is_whole(self, name: str, node: Any) -> bool:
        """A list of plain values, such as a history of losses, is one value of any length."""
        saved: Any = self.values.get(name)
        if type(node) is list and type(saved) is list:
            is_plain = skeleton.is_long_list(node) or not any(
                wants_tensor(v) or not isinstance(v, _PLAIN) or isinstance(v, enum.Enum)
                for v in node
            )
            if is_plain and not skeleton.holds_tensors(saved):
                return True
        if skeleton.is_long_list(saved) and children(node) is not None:
            if (
                type(node) is type(saved)
                and len(node) == len(saved)
                and skeleton.is_long_list(node)
            ):
                return True
            # The template wants its items one by one.
            path = None if saved is self.root else name
            self.values.update({skeleton.join(path, i): item for i, item in enumerate(saved)})
            self._expanded.add(name)
        return False

    def match(self, name: str, old: Any, saved_as: str | None = None) -> None:
        """`saved_as` is a tensor's name in the checkpoint, if that is another."""
        add_new(self._seen, name, None)
        saved_as = saved_as or name
        try:
            if saved_as in self.table:
                self._seen[saved_as] = None
                self.check_key(saved_as, old)
                self.matches[name] = fitted_tensor(old, self.table[saved_as].tensor, name)
            elif name in self.values:
                self.matches[name] = _fitted_value(old, self.values[name], name)
                self.use(None if self.values[name] is self.root else name, self.values[name])
            else:
                if wants_tensor(old) or self._needs_values:
                    self.report.missing.append(name)
                else:
                    self._unfilled.append(name)
                return
        except MismatchError as mismatch:
            is_optional = self.is_transformed and not self._needs_values
            if not is_optional or name in self.table or wants_tensor(old):
                self.report.mismatched[name] = str(mismatch)
            else:
                warn(
                    f"The plain value {quoted(name)} {mismatch}, so it keeps the template's value."
                )
        else:
            self.report.loaded.append(name)

    def check_key(self, name: str, old: Any) -> None:
        """Two generators can have keys of one shape, and would give other numbers."""
        saved = self.slots[name].kind.partition(":")[2] if name in self.slots else ""
        if saved and is_key(old):
            wanted = str(old.dtype._impl.name)
            if saved != wanted:
                raise MismatchError(f"a key of {quoted(saved)}", f"one of {quoted(wanted)}")

    def use(self, path: str | None, saved: Any) -> list[str]:
        """Count all of a saved part as wanted, and give the names of its leaves."""
        nodes = [(skeleton.name_at(own), node) for own, node in skeleton.walk(saved, path)]
        self._seen.update({name: None for name, _ in nodes})
        return [name for name, node in nodes if skeleton.branches(node) is None]

    def unused(self) -> list[str]:
        """The names that nothing has wanted so far."""
        tensors = [name for name in self.table if name not in self._seen]
        return tensors + [
            name
            for name, node in (self.values.items() if self._offers_values else ())
            if name not in self._seen
            and name not in self._expanded
            and skeleton.branches(node) is None
        ]

    def finish(self) -> RestoreReport:
        self.report.unused.extend(self.unused())
        if self._nesting and self.is_transformed:
            spare = self._unfilled and [
                name for name in self._nesting.plain_values() if name not in self._seen
            ]
            if spare:
                warn(
                    f"The plain values {listed(self._unfilled, 8)} keep the template's values, "
                    f"while the checkpoint's {listed(spare, 8)} have no place in it. If they are "
                    "the same, rename them by a pattern: a function renames only tensors."
                )
        return self.report


_PLAIN = (bool, int, float, str, bytes, PurePath, np.dtype, type(None))


def fitted_tensor(old: Any, tensor: Tensor, name: str) -> Any:
    if not wants_tensor(old):
        if tensor.shape or tensor.spec.element is dtypes.UNSUPPORTED:
            raise MismatchError(tensor.spec, type(old).__name__)
        return _fitted_value(old, loading.read(tensor).item(), name)
    spec = spec_of(old, name)
    if spec.shape != tensor.shape or spec.element.family != tensor.spec.element.family:
        raise MismatchError(tensor.spec, spec)
    return cast(tensor, spec.element, name)


def _fitted_value(old: Any, saved: Any, name: str) -> Any:
    if wants_tensor(old):
        if type(saved) in (bool, int, float) and abs(saved) < 1 << 63:
            return fitted_tensor(old, InMemory(np.array(saved), name), name)
    elif isinstance(old, enum.Enum):
        try:
            return type(old)(saved)
        except ValueError:
            raise MismatchError(quoted(saved), f"a {type(old).__name__}") from None
    elif skeleton.holds_tensors(saved):
        raise MismatchError("a container of tensors", type(old).__name__)
    elif isinstance(saved, Placeholder):
        raise MismatchError(
            f"a {quoted(saved.name)} that only its own code can rebuild", type(old).__name__
        )
    elif kind_of := generators.kind_of(old):
        return _fitted_generator(generators.state_of(old, kind_of), saved)
    elif old is None or saved is None or type(old) is type(saved):
        return with_tensors(saved, lambda slot: slot, "torch" in sys.modules)
    elif type(old) is int and type(saved) is float:  # a sum that began as 0
        return saved
    elif isinstance(old, (set, frozenset)) and isinstance(saved, (set, frozenset)):
        return type(old)(saved)
    elif is_device(old):
        if isinstance(saved, str) and torch_device(saved):
            return torch_device(saved)
    elif (kind := as_dtype(old)) is not None:
        if isinstance(kind, str) and isinstance(saved, str) and torch_dtype(saved):
            return torch_dtype(saved)
        if isinstance(kind, np.dtype) and isinstance(saved, np.dtype):
            return old if kind == saved else saved
    elif (
        (isinstance(old, float) and type(saved) is int and abs(saved) <= 1 << 53)
        or (isinstance(old, type(saved)) and not isinstance(old, bool))
        or (isinstance(old, PurePath) and isinstance(saved, PurePath))
    ):
        return type(old)(saved)
    raise MismatchError(type(saved).__name__, type(old).__name__)


def _fitted_generator(now: skeleton.GeneratorState, saved: Any) -> Any:
    is_state = isinstance(saved, skeleton.GeneratorState)
    kind = generators.algorithm(saved) if is_state else type(saved).__name__
    if kind != generators.algorithm(now):
        raise MismatchError(quoted(kind), quoted(generators.algorithm(now)))
    return generators.made(saved)
