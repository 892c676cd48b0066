"""Making `import safetensors` give this layer."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ._safetensors_rust import __version__

_OURS = __name__.rpartition(".")[0]
_MODULES = {
    f"safetensors.{name}"
    for name in ("numpy", "torch", "flax", "tensorflow", "mlx", "paddle", "_safetensors_rust")
}


def install() -> None:
    """Make `import safetensors` give this layer for the rest of the process. Call it first."""
    ours = sys.modules[_OURS]
    present = sys.modules.get("safetensors")
    if present is ours:
        return
    if present is not None:
        raise RuntimeError(
            "The real safetensors package is already imported, and other modules may hold parts of "
            "it. Call tensorkeep.compat.install() before importing transformers or its like."
        )
    finder: Any = _Finder()
    sys.meta_path.insert(0, finder)
    sys.modules["safetensors"] = ours


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name in _MODULES else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever it then finds in sys.modules, so both names have one module.
        from . import _safetensors_rust, flax, mlx, numpy, paddle, tensorflow

        name = module.__name__
        if name.endswith(".torch"):  # the only one that imports its framework
            from . import torch

            sys.modules[name] = torch
        else:
            others = (_safetensors_rust, flax, mlx, numpy, paddle, tensorflow)
            sys.modules[name] = next(
                m for m in others if m.__name__.endswith(name[name.index(".") :])
            )

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """transformers asks for the installed version, and refuses to start without one."""
        if (getattr(context, "name", None) or "").lower() == "safetensors":
            from importlib.metadata import Distribution

            class StandIn(Distribution):
                def read_text(self, filename: str) -> str | None:
                    return (
                        f"Metadata-Version: 2.1\nName: safetensors\nVersion: {__version__}\n"
                        if filename == "METADATA"
                        else None
                    )

                def locate_file(self, path: Any) -> Any:
                    raise FileNotFoundError(path)

            yield StandIn()
