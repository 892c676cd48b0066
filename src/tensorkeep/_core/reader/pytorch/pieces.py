"""A DTensor or a ShardedTensor in one rank's file: its part of the whole, and where that lies.

All of this is private to torch. So what is not recognised has no place, and is never guessed at.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from ...header.dtypes import U8, Shape, shape_problem
from ...tensor.base import Tensor, Unreadable
from ...tensor.derived import Tile
from .pickles import Call, Global

_KINDS = {"DTensor": "torch.distributed.", "ShardedTensor": "torch.distributed._shard."}
_MOST_ITEMS = 256  # of any list here, which a file could share among many tensors


class Piece(Unreadable):
    """By itself it cannot be read. `tiles` is None if its layout is not one that we know."""

    def __init__(self, message: str, whole: Shape, tiles: list[Tile] | None) -> None:
        super().__init__(message)
        self.whole, self.tiles = whole, tiles


def piece_of(node: Any, build: Callable[[Any], Tensor], described: str) -> Piece | None:
    match node:
        case Call(
            name="torch._tensor._rebuild_from_type_v2",
            args=(_, Global(name=cls), (_, _, tuple(whole), *_), state),
        ) if cls.startswith(_KINDS.get(kind := cls.rpartition(".")[2], "\0")):
            pass
        case _:
            return None
    message = (
        f"{described} is a {kind}, of which this file holds one rank's piece. Open the folder that "
        "has every rank's file, or save full_tensor()."
    )
    try:
        whole = _numbers(whole)
        placed = _of_dtensor(state, whole) if kind == "DTensor" else _of_sharded_tensor(state)
    except (LookupError, TypeError, ValueError):
        return Piece(message, (), None)
    tiles = [(corner, build(inner)) for corner, _, inner in placed]
    for (corner, shape, _), (_, tensor) in zip(placed, tiles, strict=True):
        fits = tensor.shape == shape or (0 in shape and not tensor.spec.size)
        if not fits or len(corner) != len(whole) or len(shape) != len(whole):
            return Piece(message, whole, None)
    return Piece(message, whole, tiles)


def _of_dtensor(state: Any, whole: Shape) -> list[tuple[Shape, Shape, Any]]:
    fields = _fields(state)
    spec = _fields(fields["_spec"].state if type(fields["_spec"]) is Call else None)
    mesh = _fields(getattr(spec["mesh"], "state", None))
    if "_layout" in mesh:
        axes = _items(_attributes(mesh["_layout"])["axes"])
        counts = [prod(_numbers(_attributes(axis)["shape"])) for axis in axes]
    else:  # in older releases, such as 2.6, the mesh is a tensor of ranks
        counts = list(_numbers(_items(getattr(mesh["mesh"], "args", None))[2]))
    if mesh["_coordinate_on_dim"] is None:  # this rank is not in the mesh
        return []
    box = list(map(range, whole))
    places = _numbers(mesh["_coordinate_on_dim"])
    for placement, place, count in zip(_items(spec["placements"]), places, counts, strict=True):
        kind = getattr(placement, "name", "").rpartition(".")[2]
        if kind == "Shard" and place < count:
            [axis] = _numbers([_attributes(placement)["dim"]])
            size = -(-len(box[axis]) // count)  # as torch.chunk cuts
            box[axis] = box[axis][place * size : (place + 1) * size]
        elif kind != "Replicate":
            raise ValueError(kind)
    return [(tuple([part.start for part in box]), tuple(map(len, box)), fields["_local_tensor"])]


def _of_sharded_tensor(state: Any) -> list[tuple[Shape, Shape, Any]]:
    placed = []
    for shard in map(_attributes, _items(_items(state)[0])):
        where = _attributes(shard["metadata"])
        corner, shape = _numbers(where["shard_offsets"]), _numbers(where["shard_sizes"])
        placed.append((corner, shape, shard["tensor"]))
    return placed


def _items(node: Any) -> Any:
    if type(node) not in (list, tuple) or len(node) > _MOST_ITEMS:
        raise TypeError("not a short list")
    return node


def _numbers(node: Any) -> Shape:
    if shape_problem(_items(node), U8):
        raise ValueError("not sizes")
    return tuple(node)


def _attributes(node: Any) -> dict[str, Any]:
    return _fields(getattr(node, "state", None))


def _fields(state: Any) -> dict[str, Any]:
    """An object's state is a dict, or a pair of that and its slots."""
    parts = _items(state) if type(state) is tuple else [state]
    flat = [item for part in parts if type(part) is Call for item in _items(part.items)]
    return {
        key: value for key, value in zip(flat[::2], flat[1::2], strict=True) if type(key) is str
    }
