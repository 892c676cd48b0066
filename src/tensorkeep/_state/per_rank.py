"""`PerRank` and `RandomState`: the parts of a tree that differ between ranks.

Such a part is saved as `{"ranks": how many there were, "per_rank": {rank: its part}}`.
"""

from __future__ import annotations

import importlib.util
import random
import sys
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from .._core.errors import public, warn
from .._core.header.skeleton import GeneratorState
from .._core.messages import quoted
from . import generators

T = TypeVar("T")
COUNT, PARTS = "ranks", "per_rank"


@public
class PerRank(Generic[T]):
    """Mark a part of a tree that differs between ranks, such as a data loader's position.

    A save with `group` stores every rank's value in the one checkpoint, and each rank gets its own
    back.

    Parameters
    ----------
    value : object
        Any tree without DTensors.
    on_resize : {"error", "keep"}
        What a load does with another number of ranks: count this part as a mismatch, or keep the
        template's value.

    Attributes
    ----------
    value : object
        This rank's part. `load_into` changes it.

    Examples
    --------
    >>> _ = tk.save_tree({"seen": tk.PerRank(120)}, "run.safetensors")
    >>> state = {"seen": tk.PerRank(0)}
    >>> _ = tk.load_into(state, "run.safetensors")
    >>> state["seen"].value
    120
    """

    def __init__(self, value: T, *, on_resize: Literal["error", "keep"] = "error") -> None:
        if on_resize not in ("error", "keep"):
            raise ValueError(f"on_resize must be 'error' or 'keep', not {quoted(on_resize)}.")
        self.value = value
        self.on_resize = on_resize

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


@public
class RandomState:
    """The global generators of `random`, numpy and torch, as a part of a tree.

    A save reads them, and `load_into` or `restore` sets them. Each rank has its own, as with
    `PerRank`, and with another number of ranks they stay as they are. The generators of the CUDA
    devices that are in use are among them.

    Examples
    --------
    >>> _ = tk.save_tree({"rng": tk.RandomState()}, "run.safetensors")
    >>> first = np.random.rand()
    >>> _ = tk.load_into({"rng": tk.RandomState()}, "run.safetensors")
    >>> np.random.rand() == first
    True
    """

    def state_dict(self) -> dict[str, Any]:
        """The generators' present state."""
        states = {
            "python": generators.state_of(random, generators.PYTHON),
            "numpy": generators.state_of(np.random, generators.LEGACY),
        }
        if torch := sys.modules.get("torch"):
            states["torch"] = generators.state_of(torch.default_generator, generators.TORCH)
            for index, generator in enumerate(torch.cuda.default_generators):
                if torch._C._cuda_hasPrimaryContext(index):
                    states[f"cuda:{index}"] = generators.state_of(generator, generators.TORCH)
        return {
            "generators": {
                name: (generator.kind, generator.state) for name, generator in states.items()
            }
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators.

        Parameters
        ----------
        state : dict
            What `state_dict` returned.

        Raises
        ------
        ValueError
            If it is not a state of these generators.
        """
        for name, fields in state["generators"].items():
            saved = GeneratorState(*fields)
            if name in ("python", "numpy"):
                generators.put(random if name == "python" else np.random, saved)
                continue
            torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
            if torch and name == "torch":
                generators.put(torch.default_generator, saved)
            elif torch and (index := int(name.partition(":")[2])) < torch.cuda.device_count():
                torch.cuda.set_rng_state(generators.as_tensor(saved), index)
            else:
                warn(f"The saved generator {name!r} is not restored, since this process has none.")

    def __repr__(self) -> str:
        return "RandomState()"


class _Globals:
    """A `RandomState` as the stateful object inside its own `PerRank`."""

    state_dict = RandomState.state_dict
    load_state_dict = RandomState.load_state_dict


def is_per_rank(node: Any) -> bool:
    return isinstance(node, (PerRank, RandomState))


GLOBALS = _Globals()


def value_of(node: Any) -> Any:
    return node.value if isinstance(node, PerRank) else GLOBALS


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def is_saved_part(saved: Any) -> bool:
    is_pair = type(saved) is dict and saved.keys() == {COUNT, PARTS}
    return is_pair and type(saved[COUNT]) is int and type(saved[PARTS]) is dict
