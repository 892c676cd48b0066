"""Read and write safetensors files, in pure Python."""

import importlib as _importlib
import typing as _typing

from tensorkeep.checkpoint import Checkpoint, Sliced
from tensorkeep.errors import (
    ChecksumError,
    Error,
    FormatError,
    RestoreError,
    TensorkeepWarning,
    UnsupportedError,
)
from tensorkeep.produced import Lazy
from tensorkeep.read.opener import load, loads, open
from tensorkeep.tensor.table import TensorInfo

# Imported on first use, so that a program that only loads starts sooner.
_LATER = {
    "deltas.applying": ("apply_delta",),
    "deltas.making": ("save_delta",),
    "pretrained.saving": ("save_pretrained",),
    "runs.manager": ("CheckpointManager",),
    "tools.combine": ("combine",),
    "tools.update": ("update",),
    "tools.diff": ("Change", "Diff", "diff"),
    "tools.merge": ("merge",),
    "tools.metadata": ("set_metadata",),
    "tools.verify": ("Verification", "verify"),
    "tree.files": ("load_tree", "save_tree"),
    "tree.flat": ("flatten", "unflatten"),
    "tree.background": ("BackgroundSaver",),
    "tree.matching": ("RestoreReport",),
    "tree.per_rank": ("PerRank", "RandomState"),
    "tree.restore": ("load_into", "restore"),
    "write.result": ("SaveResult",),
    "write.save": ("dumps", "save"),
    "write.writer": ("Writer",),
}

if _typing.TYPE_CHECKING:
    from tensorkeep import adapters
    from tensorkeep.deltas.applying import apply_delta
    from tensorkeep.deltas.making import save_delta
    from tensorkeep.pretrained.saving import save_pretrained
    from tensorkeep.runs.manager import CheckpointManager
    from tensorkeep.tools.combine import combine
    from tensorkeep.tools.diff import Change, Diff, diff
    from tensorkeep.tools.merge import merge
    from tensorkeep.tools.metadata import set_metadata
    from tensorkeep.tools.update import update
    from tensorkeep.tools.verify import Verification, verify
    from tensorkeep.tree.background import BackgroundSaver
    from tensorkeep.tree.files import load_tree, save_tree
    from tensorkeep.tree.flat import flatten, unflatten
    from tensorkeep.tree.matching import RestoreReport
    from tensorkeep.tree.per_rank import PerRank, RandomState
    from tensorkeep.tree.restore import load_into, restore
    from tensorkeep.write.result import SaveResult
    from tensorkeep.write.save import dumps, save
    from tensorkeep.write.writer import Writer
else:

    def __getattr__(name: str) -> object:
        if name == "adapters":
            return _importlib.import_module("tensorkeep.adapters")
        for module, names in _LATER.items():
            if name in names:
                found = getattr(_importlib.import_module(f"tensorkeep.{module}"), name)
                return globals().setdefault(name, found)
        raise AttributeError(f"module 'tensorkeep' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]


__version__ = "0.2.0"

__all__ = [
    "BackgroundSaver",
    "Change",
    "Checkpoint",
    "CheckpointManager",
    "ChecksumError",
    "Diff",
    "Error",
    "FormatError",
    "Lazy",
    "PerRank",
    "RandomState",
    "RestoreError",
    "RestoreReport",
    "SaveResult",
    "Sliced",
    "TensorInfo",
    "TensorkeepWarning",
    "UnsupportedError",
    "Verification",
    "Writer",
    "adapters",
    "apply_delta",
    "combine",
    "diff",
    "dumps",
    "flatten",
    "load",
    "load_into",
    "load_tree",
    "loads",
    "merge",
    "open",
    "restore",
    "save",
    "save_delta",
    "save_pretrained",
    "save_tree",
    "set_metadata",
    "unflatten",
    "update",
    "verify",
]
