"""Matches a saved part whose structure the template cannot say, such as an object's state.

The saved structure counts. What the template has at each place lends its type, to any depth: a
`Counter`, an enum, a dataclass, or an object that loads its own state. Where it has nothing, the
record's notes name the type. If that is not one of a few that we can make, it is a mismatch, since
a file never chooses what is imported.
"""

from __future__ import annotations

import copy
import enum
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..._core.header import skeleton
from ..._core.messages import listed, quoted
from ..._core.reader.pytorch.objects import Placeholder
from ..._core.tensor.base import Tensor, readable
from .. import per_rank, type_notes
from ..nodes import (
    children,
    is_record,
    is_stateful,
    is_tensor,
    plain_key,
    same_type_as,
    state_children,
)
from ..trees import with_tensors
from .filling import model_for
from .fitting import (
    MismatchError,
    check_key,
    fitted_value,
    spec_of,
    wants_tensor,
)
from .parts import NewContainer, NewTensor, Part, Stateful, Value, all_fit
from .report import WHOLE, Finding, loaded
from .saved import Saved, names_under

# The template's tensor at a place, if any -> the one whose device or mesh a saved tensor takes.
ModelOf = Callable[[skeleton.Slot, Tensor, Any], Any]


@dataclass
class AsSaved:
    saved: Saved
    match_object: Callable[[Any, str | None], Part]  # for a stateful object, or a `PerRank`
    is_torch: bool = False  # whether a tensor that nothing else speaks for is torch's
    checks_shapes: bool = False
    model_of: ModelOf = lambda slot, tensor, old: old

    def match(self, old: Any, node: Any, path: str | None) -> Part:
        """`node` is what was saved at `path`, and `old` what the template has there, or None."""
        name = skeleton.name_at(path)
        if is_stateful(old) or per_rank.is_per_rank(old):
            return self.match_object(old, path)
        try:
            if isinstance(node, skeleton.Slot):
                return self._tensor(old, node)
            if isinstance(node, Placeholder):
                raise MismatchError(f"a {quoted(node.name)}, which only its own code can rebuild")
            if skeleton.branches(node) is None or isinstance(old, enum.Enum):
                names = names_under(path, node)
                return Value(old, loaded(names), names, new=self._value(old, node, path))
            return self._container(old, node, path)
        except MismatchError as error:
            return Part(old, [Finding("mismatched", name, str(error))], names_under(path, node))

    def _tensor(self, old: Any, slot: skeleton.Slot) -> Part:
        saved, name = self.saved, slot.name
        if name not in saved.table:
            raise skeleton.disagreement(f"names the tensor {quoted(name)}, which is not there")
        tensor = readable(saved.tensor(name))
        if self.checks_shapes and wants_tensor(old):
            check_key(old, slot)
            spec = spec_of(old, name)
            if spec.size and spec.shape != tensor.shape:  # one that is empty may have grown
                raise MismatchError(tensor.spec, spec)
        is_torch = self.is_torch or saved.is_torch
        model = model_for(slot, tensor, self.model_of(slot, tensor, old), is_torch)
        is_weak = saved.type_at(name) == type_notes.WEAK
        return NewTensor(model, loaded([name]), [name], slot=slot, tensor=tensor, is_weak=is_weak)

    def _value(self, old: Any, node: Any, path: str | None) -> Any:
        if skeleton.is_long_list(node):
            return self._builder(old, node, [], path)(list(node))
        noted = self.saved.type_at(path)
        if isinstance(old, enum.Enum) or (noted and old is not None):
            return fitted_value(old, node, "")
        if noted:
            raise _unknown_type(noted)
        if type(old) not in skeleton.SCALARS and not wants_tensor(old):
            with suppress(MismatchError):  # a PyTorch file gives a dtype or a device as text
                return fitted_value(old, node, "")
        return with_tensors(node, lambda slot: slot, "torch" in sys.modules)

    def _container(self, old: Any, node: Any, path: str | None) -> Part:
        pairs = list(skeleton.children(node) or ())
        # By text, since a distributed checkpoint has made text of the keys.
        olds = (
            {} if is_tensor(old) else {str(plain_key(k)): v for k, v in state_children(old) or ()}
        )
        build = self._builder(old, node, [key for key, _ in pairs], path)
        parts = [self.match(olds.get(str(k)), child, skeleton.join(path, k)) for k, child in pairs]
        return NewContainer(old, children=parts, build=build)

    def _builder(
        self, old: Any, node: Any, keys: list[Any], path: str | None
    ) -> Callable[[list[Any]], Any]:
        """What makes the container from its values, in the type that it had."""
        noted = self.saved.type_at(path)
        make = type_notes.maker(noted)
        olds = None if is_tensor(old) else state_children(old)
        if make and (olds is None or type(old) in (dict, tuple)):
            return lambda values: make(skeleton.rebuilt(node, values))
        if olds is None and noted:
            raise _unknown_type(noted)
        if olds is None:
            return partial(skeleton.rebuilt, node)
        return _builder_like(old, [key for key, _ in olds], node, keys)


def _builder_like(
    old: Any, fields: list[Any], node: Any, keys: list[Any]
) -> Callable[[list[Any]], Any]:
    is_sequence = type(node) in skeleton.SEQUENCES
    if isinstance(old, deque) and type(node) in (list, tuple):  # as a transform leaves it
        return partial(deque, maxlen=old.maxlen if len(node) <= (old.maxlen or 0) else None)
    if isinstance(old, dict) and not is_sequence:
        return partial(_dict_like, old, keys)
    if isinstance(old, Namespace) and not is_sequence and not is_record(old):
        return lambda values: skeleton.namespace(zip(map(str, keys), values, strict=True))
    if type(old) in skeleton.CONTAINERS or isinstance(old, dict):
        return partial(skeleton.rebuilt, node)
    if isinstance(old, (list, tuple)) and is_sequence and not hasattr(old, "_fields"):
        return type(old)
    return _with_fixed_fields(old, fields, keys, is_sequence)


def _unknown_type(noted: str) -> MismatchError:
    return MismatchError(
        f"a {quoted(noted)}, and the template has nothing there to take that class from"
    )


def _dict_like(old: dict[Any, Any], keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    old_keys = {str(plain_key(key)): key for key in old}
    result = copy.copy(old)  # which keeps a defaultdict's factory
    result.clear()
    for key, value in zip(keys, values, strict=True):
        result[old_keys.get(str(key), key)] = value
    for key, value in old.items():  # a distributed checkpoint leaves out what is empty
        if key not in result and children(value) == []:
            result[key] = value
    return result


def _with_fixed_fields(
    old: Any, fields: list[Any], keys: list[Any], is_sequence: bool
) -> Callable[[list[Any]], Any]:
    """For a dataclass, a named tuple or a pytree. A PyTorch file gives a named tuple as a tuple."""
    names = [str(plain_key(field)) for field in fields]
    saved_names = names if is_sequence and len(keys) == len(names) else list(map(str, keys))
    if sorted(names) != sorted(saved_names):
        raise MismatchError(f"of the fields {listed(saved_names)}", f"a {type(old).__name__}")
    order = [saved_names.index(name) for name in names]
    return lambda values: same_type_as(
        old, [(f, values[i]) for f, i in zip(fields, order, strict=True)]
    )


def match_stateful(owner: Any, path: str | None, rules: AsSaved) -> Part:
    """A scheduler or its like. All that it has now must have been saved."""
    node, now = rules.saved.value(path), owner.state_dict()
    if skeleton.children(node) is None:
        return Part(owner, [Finding("missing", path or WHOLE)])
    is_torch = any(base.__module__.startswith("torch.") for base in type(owner).__mro__)
    state = replace(rules, is_torch=is_torch, checks_shapes=True).match(now, node, path)
    missing = lacking_keys(now, node, path)
    return Stateful(owner, missing, children=[state], fits=not missing and all_fit([state]))


def lacking_keys(now: Any, node: Any, path: str | None) -> list[Finding]:
    keys = {str(key) for key, _ in skeleton.children(node) or ()}
    return [
        Finding("missing", skeleton.join(path, key))
        for key, value in children(now) or ()
        if str(key) not in keys and children(value) != []  # see `_dict_like`
    ]
