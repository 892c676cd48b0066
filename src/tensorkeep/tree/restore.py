"""`restore`: a checkpoint's values in a template's structure, types and dtypes."""

from __future__ import annotations

import enum
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorkeep import frameworks
from tensorkeep.errors import RestoreError, quoted, suggestion
from tensorkeep.format import dtypes, skeleton
from tensorkeep.format.dtypes import Array, Spec
from tensorkeep.read.opener import open_contents
from tensorkeep.tensor import loading
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.contents import Contents
from tensorkeep.tensor.rounding import cast
from tensorkeep.tensor.stored import InMemory
from tensorkeep.tensor.table import Table
from tensorkeep.tree.flat import add_new
from tensorkeep.tree.nodes import children, is_tensor, map_tree, same_type_as

_SUGGESTIONS = 50  # each costs a search of the unused names


@dataclass(frozen=True)
class RestoreReport:
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # in the template only
    unused: list[str] = field(default_factory=list)  # in the checkpoint only
    mismatched: dict[str, str] = field(default_factory=dict)  # name -> how the two differ

    def __str__(self) -> str:
        lines = [
            f"{len(self.loaded)} loaded, {len(self.missing)} missing, {len(self.unused)} unused, "
            f"{len(self.mismatched)} mismatched"
        ]
        for i, name in enumerate(self.missing):
            lines.append(
                "  missing: "
                f"{quoted(name)}.{suggestion(name, self.unused) if i < _SUGGESTIONS else ''}"
            )
        lines += [f"  unused: {quoted(name)}" for name in self.unused]
        lines += [f"  mismatched: {quoted(name)} {why}" for name, why in self.mismatched.items()]
        return "\n".join(lines)


def restore(template: Any, source: Any, *, strict: bool = True) -> tuple[Any, RestoreReport]:
    """A new tree like `template`, holding the values of `source`, and a report.

    With `strict`, any missing, unused or mismatched name raises `RestoreError`, before any tensor
    is read. Without it, such leaves keep the template's values.
    """
    matcher = _Matcher(open_contents(source, mode="copy"))
    map_tree(template, matcher.match, lambda node, pairs: None, matcher.is_whole)
    report = matcher.finish()
    if strict and (report.missing or report.unused or report.mismatched):
        raise RestoreError(
            f"The checkpoint does not fit the template: {report}\n"
            "Adapt it with rename, select or transpose, or pass strict=False to restore the rest.",
            report,
        )
    made: dict[Any, Any] = {}  # so that ties stay tied

    def fill(name: str, old: Any) -> Any:
        new = matcher.matches.get(name, old)
        if not isinstance(new, Tensor):
            return new
        key = (
            new.key(),
            type(old),
            str(getattr(old, "sharding", getattr(old, "device", ""))),
            id(old),
        )
        if key not in made:
            made[key] = _like(old, new)
        return made[key]

    return map_tree(template, fill, same_type_as, matcher.is_whole), report


def _wants_tensor(node: Any) -> bool:
    """Arrays, and descriptions of one such as jax.ShapeDtypeStruct."""
    return is_tensor(node) or (
        hasattr(node, "shape") and hasattr(node, "dtype") and not isinstance(node, (str, type))
    )


class _Matcher:
    def __init__(self, contents: Contents) -> None:
        self.matches: dict[str, Any] = {}
        self._table = contents.table
        self._report = RestoreReport()
        self._seen: dict[str, None] = {}
        nodes = skeleton.walk(contents.nesting.skeleton()) if contents.nesting else ()
        self._values = {
            skeleton.name_at(path): node
            for path, node in nodes
            if not isinstance(node, skeleton.Slot)
        }
        # A flat file holds no plain values, and a PyTorch file holds many that nobody wants back.
        self._expects_values = bool(contents.nesting and contents.nesting.record)

    def is_whole(self, name: str, node: Any) -> bool:
        """A list of plain values, such as a history of losses, is one value of any length."""
        saved = self._values.get(name)
        return (
            type(node) is list
            and type(saved) is list
            and not any(
                _wants_tensor(v) or children(v) is not None or isinstance(v, enum.Enum)
                for v in node
            )
            and not any(isinstance(v, skeleton.Slot) for _, v in skeleton.walk(saved))
        )

    def match(self, name: str, old: Any) -> None:
        add_new(self._seen, name, None)
        try:
            if name in self._table:
                self.matches[name] = _fitted_tensor(old, self._table[name].tensor, name)
            elif name in self._values:
                saved = self._values[name]
                self.matches[name] = _fitted_value(old, saved, name)
                self._seen.update(
                    {skeleton.name_at(path): None for path, _ in skeleton.walk(saved, name)}
                )
            else:
                if _wants_tensor(old) or self._expects_values:
                    self._report.missing.append(name)
                return
        except _MismatchError as mismatch:
            self._report.mismatched[name] = str(mismatch)
        else:
            self._report.loaded.append(name)

    def finish(self) -> RestoreReport:
        values = [
            name
            for name, node in self._values.items()
            if self._expects_values and skeleton.children(node) is None
        ]
        self._report.unused.extend(
            name for name in [*self._table, *values] if name not in self._seen
        )
        return self._report


class _MismatchError(Exception):
    def __init__(self, saved: object, wanted: object) -> None:
        super().__init__(f"is {saved} in the checkpoint and {wanted} in the template")


def _fitted_tensor(old: Any, tensor: Tensor, name: str) -> Any:
    if not _wants_tensor(old):
        if tensor.shape or tensor.spec.element is dtypes.UNSUPPORTED:
            raise _MismatchError(tensor.spec, type(old).__name__)
        return _fitted_value(old, loading.read(tensor).item(), name)
    framework = frameworks.owner_of(old)
    spec = (
        framework.describe(old, name)
        if framework
        else Spec(dtypes.resolve(old.dtype), tuple(old.shape))
    )
    if spec.shape != tensor.shape or spec.element.family != tensor.spec.element.family:
        raise _MismatchError(tensor.spec, spec)
    return cast(tensor, spec.element, name)


def _fitted_value(old: Any, saved: Any, name: str) -> Any:
    if _wants_tensor(old):
        if type(saved) in (bool, int, float) and abs(saved) < 1 << 63:
            return _fitted_tensor(old, InMemory(np.array(saved), name), name)
    elif isinstance(old, enum.Enum):
        try:
            return type(old)(saved)
        except ValueError:
            raise _MismatchError(quoted(saved), f"a {type(old).__name__}") from None
    elif any(isinstance(node, skeleton.Slot) for _, node in skeleton.walk(saved)):
        raise _MismatchError("a container of tensors", type(old).__name__)
    elif old is None or saved is None or type(old) is type(saved):
        return saved
    elif (isinstance(old, float) and type(saved) is int and abs(saved) <= 1 << 53) or (
        isinstance(old, type(saved)) and not isinstance(old, bool)
    ):
        return type(old)(saved)
    raise _MismatchError(type(saved).__name__, type(old).__name__)


def _like(old: Any, tensor: Tensor) -> Any:
    """The tensor's values, as the kind of array that `old` is."""
    if getattr(frameworks.owner_of(old), "name", "") == "torch":
        return _torch_like(old, tensor)
    array: Array = loading.read(tensor)
    if isinstance(old, np.generic):
        return array[()]
    jax = sys.modules.get("jax")
    if jax and isinstance(old, (jax.Array, jax.ShapeDtypeStruct)):
        return jax.device_put(array, old.sharding)
    return array


def _torch_like(old: Any, tensor: Tensor) -> Any:
    torch = sys.modules["torch"]
    device = torch.device("cpu") if old.is_meta else old.device
    [new] = frameworks.named("torch").tensors(Table.of_tensors({"": tensor}), device)
    if isinstance(old, torch.nn.Parameter):
        return torch.nn.Parameter(new, requires_grad=old.requires_grad)
    return new.requires_grad_(old.requires_grad)
