"""Which parameter is which, and which kind an optimizer is: the same on saving and on loading."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from .._core.header import skeleton

# What DistributedDataParallel, torch.compile, activation checkpointing and FSDP add to names.
WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def unwrapped(name: str, wrappers: tuple[str, ...] = WRAPPERS) -> str:
    *parents, last = name.split(".")
    return ".".join([*[part for part in parents if part not in wrappers], last])


def parameter_names(modules: Mapping[str | None, Any]) -> dict[int, str]:
    """The path of each parameter of a tree's modules, by its id."""
    names: dict[int, str] = {}
    for path, module in modules.items():
        for key, parameter in module.named_parameters():
            names.setdefault(id(parameter), skeleton.join(path, key))
    return names


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def local_optimizer(optimizer: Any) -> Any:
    """The one that has this rank's state: itself, or that inside a ZeroRedundancyOptimizer."""
    kind = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    return optimizer.optim if isinstance(optimizer, kind) else optimizer


def copy_settings(groups: list[Any], into: list[Any]) -> None:
    for group, other in zip(groups, into, strict=True):
        other.update({k: v for k, v in group.items() if k not in ("params", "param_names")})


def of_optimizer(optimizer: Any, names: Mapping[int, str]) -> tuple[str, list[str | None]]:
    """Its kind, and its parameters' paths. A subclass of one of torch's counts as that."""
    inner = getattr(optimizer, "optimizer", optimizer)  # as accelerate and Lightning wrap it
    bases = [base for base in type(inner).__mro__ if base.__module__.startswith("torch.optim.")]
    kind = f"torch.optim.{bases[0].__name__}" if bases[1:] else type(inner).__name__
    return kind, [names.get(id(parameter)) for parameter in parameters_of(optimizer)]


def unlike_their_parameters(optimizer: Any) -> set[int]:
    """The ids of the tensors in its state that have another shape than their parameter."""
    return {
        id(value)
        for parameter, state in optimizer.state.items()
        if isinstance(state, dict) and hasattr(parameter, "device_mesh")
        for value in state.values()
        if getattr(value, "shape", parameter.shape) != parameter.shape
    }
