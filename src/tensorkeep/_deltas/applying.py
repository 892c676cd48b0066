"""`apply_delta`."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Hashable, Mapping, MutableMapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core import frameworks
from .._core.checkpoint import is_checkpoint
from .._core.concurrency import DISTANT, IN_ORDER, capped
from .._core.errors import public
from .._core.header import skeleton
from .._core.header.dtypes import U8, Spec
from .._core.messages import listed, quoted
from .._core.options import SourceKeywords
from .._core.produced import as_tensor
from .._core.reader.opener import Openable
from .._core.storage.local_sources import FileObject
from .._core.tensor import loading
from .._core.tensor.base import Tensor
from .._core.tensor.derived import Guarded
from .._core.tensor.nesting import values_agree
from .._core.tensor.overlap import overlapping
from .._core.tensor.stored import InMemory, Stored
from .._core.tensor.table import Table
from .._core.tensor.transfer import Target, check, required_checksums, transfer
from .._state.identities import unwrapped
from .._state.nodes import is_module, is_tensor
from .._state.restore.filling import can_be_filled, check_has_room
from .._state.restore.fitting import identity
from .._state.trees import with_tensors
from .opening import Delta, open_delta

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MOST_HELD = 64 << 20  # bytes of changes
_REBUILD = (
    "Open the full checkpoint, adapt it with tensorkeep.adapters.delta, and load that into a "
    "model that fits it."
)


@public
def apply_delta(target: Any, source: Openable, **open_options: Unpack[SourceKeywords]) -> None:
    """Change a live model's tensors, where they lie, by a delta that `save_delta` wrote.

    Every block is checked first, so a failure changes nothing. Applying a delta twice is harmless.
    If the second pass is interrupted, some values are old and some new: apply the same delta again.
    Nothing else may use the tensors meanwhile.

    Parameters
    ----------
    target : torch module or mapping
        A mapping's values are writable numpy arrays, or torch or cupy tensors on any device. Names
        match with or without the `module.` and `_orig_mod.` of DDP and `torch.compile`.
    source : path, URL, bytes or file object
        The delta. One from a store is fetched only once.
    **open_options
        These options of `open`: `storage_options`, `stem`, `variant` and `threads`.

    Raises
    ------
    ChecksumError
        If the target is not the delta's base, as after a skipped step, or the delta is damaged.
    FormatError
        If the source is not a delta, or is cut short.
    ValueError
        If the delta has other names, dtypes or shapes than the target, or unties its tensors.
    TypeError
        If a tensor cannot be changed in place.

    Notes
    -----
    A plain value of the target, such as a step, is replaced if the delta's tree has that key.

    Examples
    --------
    >>> state = {"w": np.zeros(3)}
    >>> _ = tk.save_delta({"w": np.arange(3.0)}, "step.safetensors", base=state)
    >>> tk.apply_delta(state, "step.safetensors")
    >>> state["w"].tolist()
    [0.0, 1.0, 2.0]
    """
    values = _tensors_of(target)
    with capped(open_options.get("threads")), ExitStack() as stack:
        delta = open_delta(source, {"mode": "copy", **open_options})
        pairs = _matched(values, delta)
        olds = {name: as_tensor(value, name) for name, (_, value) in pairs.items()}
        _check_fit(olds, {name: stored_name for name, (stored_name, _) in pairs.items()}, delta)
        delta.changes = _at_hand(delta.changes, stack)
        checked = {
            name: delta.tensor(stored_name, olds[name]) for name, (stored_name, _) in pairs.items()
        }
        transfer(Table.of_tensors(checked), _Scratch())
        plain = _plain_changes(target, delta)
        work = [
            (delta.tensor(stored_name, olds[name], checks=False), value)
            for name, (stored_name, value) in pairs.items()
            if delta.size_of(stored_name)
        ]
        _fill(work)
        for key, value in plain.items():
            target[key] = value


def _plain_changes(target: Any, delta: Delta) -> dict[Any, Any]:
    """The target's entries that are not tensors, and that the delta gives another value."""
    nesting = delta.contents.nesting
    root = nesting.skeleton() if nesting else None
    if type(root) is not dict:
        return {}
    state = target.state_dict() if is_module(target) else target
    changes = {}
    for key, saved in root.items():
        if key not in state or skeleton.holds_tensors(saved):
            continue
        new, old = with_tensors(saved, lambda slot: slot, "torch" in sys.modules), state[key]
        if values_agree(old, new):
            continue
        # A module's extra state is a copy, and another type may be an object that others hold.
        is_replaceable = (
            old is None
            or new is None
            or type(old) is type(new)
            or {type(old), type(new)} <= skeleton.SCALARS
        )
        if not (is_replaceable and isinstance(target, MutableMapping)) or str(key).endswith(
            "_extra_state"
        ):
            raise TypeError(
                f"The delta {delta.label} changes the plain value {quoted(key)}, which cannot be "
                f"replaced in this target. {_REBUILD}"
            )
        changes[key] = new
    return changes


class _Scratch(Target):
    packs = False  # an odd number of F4 values fills no whole bytes


def _tensors_of(target: Any) -> dict[str, Any]:
    state = target.state_dict() if is_module(target) else target
    if not isinstance(state, Mapping) or is_checkpoint(state):
        raise TypeError(
            "The target comes first, and is a torch module or a mapping of tensors, not a "
            f"{type(target).__name__}. For a Checkpoint, use tensorkeep.adapters.delta."
        )
    values = {name: value for name, value in state.items() if is_tensor(value)}
    for name, value in values.items():
        if not can_be_filled(value):
            raise TypeError(
                f"Tensor {quoted(name)} is read-only, or of a kind that cannot change. Load it "
                "with mode='copy', or adapt the full checkpoint with tensorkeep.adapters.delta."
            )
        if hasattr(value, "device_mesh"):
            raise TypeError(
                f"Tensor {quoted(name)} is a DTensor, and a delta is checked against whole "
                f"tensors. {_REBUILD}"
            )
        if getattr(frameworks.owner_of(value), "name", "") == "torch":
            as_tensor(value, name)  # refuses those with no plain values of their own
            check_has_room(value, name)
    if is_module(target):
        owned = {
            tensor.untyped_storage()._cdata for tensor in [*target.parameters(), *target.buffers()]
        }
        for name, value in values.items():
            if not hasattr(value, "untyped_storage") or value.untyped_storage()._cdata not in owned:
                raise TypeError(
                    f"The module's state_dict gives {quoted(name)} as a copy, so a change to it "
                    "would be lost. Apply the delta to the state dict, and load_state_dict that."
                )
    return values


def _matched(values: dict[str, Any], delta: Delta) -> dict[str, tuple[str, Any]]:
    """For one name of each of the target's tensors: the delta's stored name, and the tensor."""
    stored = {name: name for name in delta.record.tensors} | delta.record.aliases
    keys = {name: name for name in [*values, *stored]}
    if stored.keys() - values.keys() and all(
        len(set(map(unwrapped, side))) == len(side) for side in (values, stored)
    ):
        keys = {name: unwrapped(name) for name in keys}
    by_key = {keys[name]: stored_name for name, stored_name in stored.items()}
    ties: dict[Hashable, list[str]] = {}
    for name, value in values.items():
        ties.setdefault(identity(value) if 0 not in value.shape else name, []).append(name)
    pairs, extra = {}, []
    for names in ties.values():
        given = [by_key[keys[name]] for name in names if keys[name] in by_key]
        if not given:
            extra += names
        elif len({delta.steps[stored_name][1].crcs.tobytes() for stored_name in given}) > 1:
            raise ValueError(
                f"The target ties {listed(names, 5)}, and the delta {delta.label} gives them "
                f"different values. {_REBUILD}"
            )
        else:
            pairs[names[0]] = given[0], values[names[0]]
    present = {keys[name] for name in values}
    missing = [name for name in stored if keys[name] not in present]
    if missing or extra:
        raise ValueError(
            f"The delta {delta.label} has other names than the target. Only in the delta: "
            f"{listed(missing, 5)}. Only in the target: {listed(extra, 5)}. {_REBUILD}"
        )
    return pairs


def _check_fit(olds: dict[str, Tensor], stored: dict[str, str], delta: Delta) -> None:
    for name, old in olds.items():
        if old.spec != (spec := delta.record.tensors[stored[name]]):
            raise ValueError(
                f"Tensor {quoted(name)} is {old.spec}, and {spec} in the delta {delta.label}. "
                + _REBUILD
            )
    if pair := overlapping(olds):
        raise ValueError(
            f"The tensors {listed(pair)} overlap in memory, so a change to one could undo the "
            f"other's. {_REBUILD}"
        )


def _at_hand(changes: Tensor, stack: ExitStack) -> Tensor:
    """The changes, verified, where a second read costs little and needs no network."""
    changes = Guarded(changes, True, True)
    if changes.spec.size <= _MOST_HELD:
        return InMemory(loading.read(changes), "")
    if not changes.needs & (DISTANT | IN_ORDER):
        check(required_checksums(changes))
        return changes
    spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    loading.stream(changes, lambda data: spool.write(data.data))
    return Stored(FileObject(spool, "copy"), 0, Spec(U8, changes.shape))


def _fill(work: list[tuple[Tensor, Any]]) -> None:
    """Each block is read from a tensor and written back, and in main memory it never moves."""
    groups: dict[Any, list[tuple[Tensor, Any]]] = {}
    for tensor, value in work:
        groups.setdefault(frameworks.owner_of(value), []).append((tensor, value))
    for framework, group in groups.items():
        table = Table.of_tensors({str(i): tensor for i, (tensor, _) in enumerate(group)})
        values = [value for _, value in group]
        if framework:
            framework.fill(table, values)
        else:
            transfer(table, loading.IntoAnyArrays(list(map(np.asarray, values))))
