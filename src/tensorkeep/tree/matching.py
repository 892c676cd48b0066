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
from tensorkeep.format import dtypes, skeleton
from tensorkeep.format.dtypes import Spec
from tensorkeep.read.pytorch.objects import Placeholder
from tensorkeep.tensor import loading
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.contents import Contents
from tensorkeep.tensor.nesting import warn_of_lost
from tensorkeep.tensor.rounding import cast
from tensorkeep.tensor.stored import InMemory
from tensorkeep.tree.files import as_dtype, torch_dtype
from tensorkeep.tree.flat import add_new
from tensorkeep.tree.nodes import is_key, is_tensor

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
        self._kinds = {node.name: node.kind for _, node in nodes if isinstance(node, skeleton.Slot)}
        # A flat file holds no plain values, and a PyTorch file holds many that nobody wants back.
        self._is_transformed = bool(nesting and nesting.is_transformed)
        self._offers_values = bool(
            nesting and (nesting.record or nesting.is_whole) and not nesting.is_transformed
        )
        self._nesting = nesting
        self._unlisted = contents.unlisted
        self._unfilled: list[str] = []  # plain leaves that keep the template's value unreported
        self._needs_values = self._offers_values or needs_every_value

    def is_whole(self, name: str, node: Any) -> bool:
        """A list of plain values, such as a history of losses, is one value of any length."""
        saved = self.values.get(name)
        return (
            type(node) is list
            and type(saved) is list
            and not any(
                wants_tensor(v) or not isinstance(v, _PLAIN) or isinstance(v, enum.Enum)
                for v in node
            )
            and not any(isinstance(v, skeleton.Slot) for _, v in skeleton.walk(saved))
        )

    def match(self, name: str, old: Any) -> None:
        add_new(self._seen, name, None)
        try:
            if name in self.table:
                self._check_key(name, old)
                self.matches[name] = fitted_tensor(old, self.table[name].tensor, name)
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
            is_optional = self._is_transformed and not self._needs_values
            if not is_optional or name in self.table or wants_tensor(old):
                self.report.mismatched[name] = str(mismatch)
            else:
                warn(
                    f"The plain value {quoted(name)} {mismatch}, so it keeps the template's value."
                )
        else:
            self.report.loaded.append(name)

    def _check_key(self, name: str, old: Any) -> None:
        """Two generators can have keys of one shape, and would give other numbers."""
        saved = self._kinds.get(name, "").partition(":")[2]
        if saved and is_key(old):
            wanted = str(old.dtype._impl.name)
            if saved != wanted:
                raise MismatchError(f"a key of {quoted(saved)}", f"one of {quoted(wanted)}")

    def use(self, path: str | None, saved: Any) -> list[str]:
        """Count all of a saved part as wanted, and give the names of its leaves."""
        nodes = [(skeleton.name_at(own), node) for own, node in skeleton.walk(saved, path)]
        self._seen.update({name: None for name, _ in nodes})
        return [name for name, node in nodes if skeleton.children(node) is None]

    def finish(self) -> RestoreReport:
        values = [
            name
            for name, node in self.values.items()
            if self._offers_values and skeleton.children(node) is None
        ]
        unused = [name for name in [*self.table, *values] if name not in self._seen]
        if self._unlisted:
            unused = [
                n for n in unused if n in values or self.table[n].source_name not in self._unlisted
            ]
        self.report.unused.extend(unused)
        if self._nesting and self._is_transformed:
            warn_of_lost(self._nesting.lost)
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
    elif any(isinstance(node, skeleton.Slot) for _, node in skeleton.walk(saved)):
        raise MismatchError("a container of tensors", type(old).__name__)
    elif isinstance(saved, Placeholder):
        raise MismatchError(
            f"a {quoted(saved.name)} that only its own code can rebuild", type(old).__name__
        )
    elif old is None or saved is None or type(old) is type(saved):
        return saved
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
