"""The random number generators of Python, numpy and torch, as plain values and back."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np

from .._core.errors import FormatError
from .._core.header.skeleton import GeneratorState
from .._core.messages import quoted

PYTHON, NUMPY, LEGACY, TORCH = (
    "random.Random",
    "numpy.Generator",
    "numpy.RandomState",
    "torch.Generator",
)
# Only these are ever made from a name in a file.
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def kind_of(value: Any) -> str | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return PYTHON
    for kind, module in ((NUMPY, "numpy.random"), (LEGACY, "numpy.random"), (TORCH, "torch")):
        if isinstance(value, getattr(sys.modules.get(module), kind.partition(".")[2], ())):
            return kind
    return None


def state_of(generator: Any, kind: str) -> GeneratorState:
    """`generator` may also be the module whose functions use a global one."""
    if kind == PYTHON:
        return GeneratorState(kind, generator.getstate())
    if kind == TORCH:
        data = bytes(generator.get_state().tolist())
        return GeneratorState(kind, {"device": generator.device.type, "state": data})
    state = generator.bit_generator.state if kind == NUMPY else generator.get_state(legacy=False)
    return GeneratorState(kind, _as_lists(state))


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, (np.ndarray, np.generic)) else state


def algorithm(saved: GeneratorState) -> str:
    """Two generators can take each other's state only if this agrees."""
    fields = saved.state if isinstance(saved.state, dict) else {}
    return f"{saved.kind} {fields.get('bit_generator') or fields.get('device') or ''}".strip()


def put(generator: Any, saved: GeneratorState) -> None:
    state = saved.state
    if saved.kind == PYTHON:
        generator.setstate(state)
    elif saved.kind == TORCH:
        generator.set_state(as_tensor(saved))
    else:
        # numpy does not check these, and would read outside its arrays.
        position = state["state"].get("pos", 0) if isinstance(state["state"], dict) else 0
        if not (0 <= position <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
            raise ValueError("its position is out of range")
        if saved.kind == NUMPY:
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


def as_tensor(saved: GeneratorState) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(saved.state["state"]), dtype=torch.uint8)


def made(saved: GeneratorState) -> Any:
    """A new generator in that state. One of torch's needs torch to have been imported."""
    try:
        generator: Any
        if saved.kind == PYTHON:
            generator = random.Random(0)
        elif saved.kind == TORCH:
            generator = sys.modules["torch"].Generator(saved.state["device"])
        elif saved.kind in (NUMPY, LEGACY) and saved.state["bit_generator"] in _BIT_GENERATORS:
            bits = getattr(np.random, saved.state["bit_generator"])(0)
            generator = (np.random.Generator if saved.kind == NUMPY else np.random.RandomState)(
                bits
            )
        else:
            raise ValueError("it is of an unknown kind")
        put(generator, saved)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FormatError(
            f"The saved generator {quoted(algorithm(saved))} cannot be made here: "
            f"{quoted(str(error))}. Pick the rest of the tree with root=."
        ) from None
    return generator
