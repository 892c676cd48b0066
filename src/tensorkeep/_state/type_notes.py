"""The classes that a tree record's own nodes do not give back. Its notes name them, by path.

Only those in `_MAKERS` are ever made from such a name. For any other, a template must have one.
"""

from __future__ import annotations

import enum
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from .._core.header import skeleton
from .._core.header.dtypes import Shape
from . import per_rank
from .nodes import is_stateful, state_children

WEAK = "jax.weak"  # an array whose dtype gives way to that of whatever it meets
_DTENSOR = "torch.DTensor:"  # followed by the axis of each placement, or R for a replica
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_MAKERS: dict[str, Callable[[Any], Any]] = {
    "collections.Counter": Counter,
    "collections.OrderedDict": OrderedDict,
    "torch.Size": lambda items: (
        sys.modules["torch"].Size(items) if "torch" in sys.modules else items
    ),
    **{f"collections.defaultdict:{n}": partial(defaultdict, f) for n, f in _FACTORIES.items()},
}
_EXACT = (*skeleton.SCALARS, *skeleton.CONTAINERS, bytes, set, frozenset)


def note_of(node: Any) -> str | None:
    """What to note of a node of a caller's tree that is not a tensor."""
    kind = type(node)
    if kind in _EXACT or per_rank.is_per_rank(node):
        return None
    if kind is defaultdict and node.default_factory in _FACTORIES.values():
        return f"collections.defaultdict:{node.default_factory.__name__}"
    is_changed = isinstance(node, (enum.Enum, *_EXACT)) or is_stateful(node)
    if is_changed or state_children(node) is not None:
        return f"{kind.__module__}.{kind.__qualname__}"
    return None


def note_of_tensor(value: Any) -> str | None:
    if getattr(value, "weak_type", False) is True:
        return WEAK
    if hasattr(value, "device_mesh") and hasattr(value, "placements"):
        return _DTENSOR + ",".join([str(getattr(place, "dim", "R")) for place in value.placements])
    return None


def maker(note: str | None) -> Callable[[Any], Any] | None:
    """What turns a plain container into the class that was noted, if it is one that we make."""
    return _MAKERS.get(note or "")


def is_lost(note: str) -> bool:
    """Whether only a template could give this class back."""
    return note not in _MAKERS and note != WEAK and not note.startswith(_DTENSOR)


def on_mesh_of(parameter: Any, shape: Shape, note: str | None) -> Any:
    """An empty DTensor on a parameter's mesh, for state that was noted as one. Else None."""
    if not (note and note.startswith(_DTENSOR) and hasattr(parameter, "device_mesh")):
        return None
    dtensor, mesh = sys.modules["torch.distributed.tensor"], parameter.device_mesh
    axes = note.removeprefix(_DTENSOR).split(",")
    if len(axes) != mesh.ndim:  # the run has another layout now
        axes = ["R"] * mesh.ndim
    known = list(map(str, range(len(shape))))
    places = [dtensor.Shard(int(axis)) if axis in known else dtensor.Replicate() for axis in axes]
    return dtensor.empty(shape, device_mesh=mesh, placements=places)
