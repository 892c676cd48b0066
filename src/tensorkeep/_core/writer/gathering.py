"""One mapping from those of a group's ranks: the union of their names.

A plain tensor that every rank has stays as it is, and `agreement` later checks that the copies are
equal. Any other becomes a source that all ranks can read, through `rounds`.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch

from ..checkpoint import is_checkpoint
from ..concurrency import USER_CODE
from ..frameworks.torch import FRAMEWORK, is_distributed
from ..header import dtypes, skeleton
from ..header.dtypes import Shape, Spec
from ..messages import quoted
from ..produced import as_tensor
from ..tensor import loading
from ..tensor.base import Tensor
from ..tensor.stored import InMemory
from ..tensor.table import Table
from .emitting import digests
from .groups import Group
from .plan import WithTree
from .rounds import Distributed, Rounds

_SHARDED = "DTensor"


class _Described(NamedTuple):
    code: str
    shape: Shape
    is_from_torch: bool
    first_name: str  # of those that this rank has for the same tensor


def gathered(tensors: Any, group: Group, rounds: Rounds) -> Any:
    is_plain = isinstance(tensors, Mapping) and not is_checkpoint(tensors)
    values = dict(tensors) if is_plain else {}
    marks = group.share(lambda: _marks(values, getattr(tensors, "buffers", ())))
    holders = _holders(marks, values, group.rank)
    sharded = {name for of_rank in marks for name, mark in of_rank.items() if mark == _SHARDED}
    spread = [name for name, ranks in holders.items() if len(ranks) < group.size or name in sharded]
    pieces = {name: _piece(values[name], name) for name in spread if name in values}
    described = group.share(lambda: _described(pieces))
    if not is_plain:
        return tensors
    made: dict[Hashable, Tensor] = {}
    for name in spread:
        found = [described[rank][name] for rank in holders[name]]
        if len({(each.code, each.shape) for each in found}) > 1:
            raise ValueError(
                f"The ranks differ in the dtype or shape of tensor {quoted(name)}. Give what is "
                "each rank's own a name of its own."
            )
        key = *holders[name], *[each.first_name for each in found]
        if key not in made:
            source = _source(rounds, name, found[0], pieces.get(name), len(found))
            made[key] = rounds.tensor(source, found[0].is_from_torch)
        values[name] = made[key]
    result = WithTree({name: values[name] for name in holders})
    result.record = tensors.record if isinstance(tensors, WithTree) else None
    return result


def _is_dtensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_distributed(value)


def _marks(values: dict[str, Any], buffers: Any) -> dict[str, Any]:
    """For each name: that it is sharded, or a buffer's contents, or else None."""
    marks: dict[str, Any] = {n: _SHARDED if _is_dtensor(v) else None for n, v in values.items()}
    table = Table.of_tensors({n: as_tensor(values[n], n) for n in buffers if not marks[n]})
    return marks | {n: (digest, str(table[n].tensor.spec)) for n, digest in digests(table).items()}


def _holders(marks: list[dict[str, Any]], values: dict[str, Any], me: int) -> dict[str, list[int]]:
    """The ranks that have each name. A buffer that differs is renamed, in `values` too."""
    if all(of_rank == marks[0] for of_rank in marks):
        everyone = list(range(len(marks)))
        return dict.fromkeys(marks[0], everyone)
    holders: dict[str, list[int]] = {}
    for rank, of_rank in enumerate(marks):
        for name in of_rank:
            holders.setdefault(name, []).append(rank)
    for name, (first, *others) in list(holders.items()):
        contents = {marks[rank][name] for rank in holders[name]}
        if len(contents) > 1 and contents.isdisjoint([None, _SHARDED]):
            holders[name] = [first]
            holders |= {skeleton.rank_copy(name, rank, len(marks)): [rank] for rank in others}
            if me in others:
                values[skeleton.rank_copy(name, me, len(marks))] = values.pop(name)
    return holders


def _piece(value: Any, name: str) -> Any:
    if _is_dtensor(value):
        return value
    tensor = as_tensor(value, name, later=False)
    # Others ask for it a part at a time, and its function may run only once.
    return InMemory(loading.read(tensor), name) if tensor.needs & USER_CODE else tensor


def _described(pieces: dict[str, Any]) -> dict[str, _Described]:
    first_names: dict[Hashable, str] = {}
    described = {}
    for name, piece in pieces.items():
        if isinstance(piece, Tensor):
            spec, key, is_from_torch = piece.spec, piece.key(), piece.is_from_torch
        else:
            spec, key, is_from_torch = (
                FRAMEWORK.describe(piece, name),
                FRAMEWORK.identity(piece),
                True,
            )
        first_name = first_names.setdefault(key, name)
        described[name] = _Described(spec.element.code, spec.shape, is_from_torch, first_name)
    return described


def _source(rounds: Rounds, name: str, what: _Described, piece: Any, holders: int) -> Distributed:
    if _is_dtensor(piece):
        return Distributed.of_dtensor(rounds, piece, name, holders)
    spec, whole = Spec(dtypes.resolve(what.code), what.shape), ((0,) * len(what.shape), what.shape)
    return Distributed(rounds, name, spec, piece, whole, holders > 1)
