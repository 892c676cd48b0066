"""Read and write safetensors files, in pure Python."""

import sys as _sys
import typing as _typing

# Programs count on this to teach numpy names such as "bfloat16".
import ml_dtypes as _ml_dtypes  # noqa: F401

from ._core.errors import (
    ChecksumError,
    Error,
    FormatError,
    RestoreError,
    TensorkeepWarning,
    UnsupportedError,
)

__version__ = "0.2.0"

if _typing.TYPE_CHECKING:
    from . import adapters
    from ._core.checkpoint import Checkpoint, Sliced
    from ._core.produced import Lazy
    from ._core.reader.header import Header
    from ._core.reader.opener import iter_load, load, loads, open
    from ._core.tensor.table import TensorInfo
    from ._core.writer.as_file import as_file
    from ._core.writer.save import dumps, save
    from ._core.writer.spooling import Writer
    from ._core.writer.writing import SaveResult
    from ._deltas.applying import apply_delta
    from ._deltas.making import save_delta
    from ._edit.combine import combine
    from ._edit.diff import Change, Diff, diff
    from ._edit.fingerprint import fingerprint
    from ._edit.merge import merge
    from ._edit.unpartition import unpartition
    from ._edit.update import set_metadata, update
    from ._edit.verify import Verification, verify
    from ._models.pretrained.saving import save_pretrained
    from ._runs.background import BackgroundSaver
    from ._runs.manager import CheckpointManager
    from ._state.flat import flatten, unflatten
    from ._state.per_rank import PerRank, RandomState
    from ._state.restore.api import load_into, restore
    from ._state.restore.report import RestoreReport
    from ._state.trees import load_tree, save_tree
else:

    def __getattr__(name: str) -> object:  # noqa: C901 (it is a table)
        """Import on first use, so that a program pays only for what it calls.

        These are import statements, and not names in strings, so that freezing tools follow them.
        """
        match name:
            case "adapters":  # `from . import adapters` would call this function again
                from .adapters import __name__ as full_name

                return _sys.modules[full_name]
            case "Header":
                from ._core.reader import header as module
            case "as_file":
                from ._core.writer import as_file as module
            case "fingerprint":
                from ._edit import fingerprint as module
            case "open" | "load" | "loads" | "iter_load":
                from ._core.reader import opener as module
            case "Checkpoint" | "Sliced" | "TensorInfo":
                from ._core import checkpoint as module
            case "Lazy":
                from ._core import produced as module
            case "save" | "dumps" | "SaveResult":
                from ._core.writer import save as module
            case "Writer":
                from ._core.writer import spooling as module
            case "BackgroundSaver" | "CheckpointManager":
                from ._runs import manager as module
            case "save_delta":
                from ._deltas import making as module
            case "apply_delta":
                from ._deltas import applying as module
            case "save_pretrained":
                from ._models.pretrained import saving as module
            case "flatten" | "unflatten":
                from ._state import flat as module
            case "PerRank" | "RandomState":
                from ._state import per_rank as module
            case "load_into" | "restore" | "RestoreReport":
                from ._state.restore import api as module
            case "load_tree" | "save_tree":
                from ._state import trees as module
            case "combine":
                from ._edit import combine as module
            case "diff" | "Diff" | "Change":
                from ._edit import diff as module
            case "merge":
                from ._edit import merge as module
            case "unpartition":
                from ._edit import unpartition as module
            case "update" | "set_metadata":
                from ._edit import update as module
            case "verify" | "Verification":
                from ._edit import verify as module
            case _:
                raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]


__all__ = [
    "BackgroundSaver",
    "Change",
    "Checkpoint",
    "CheckpointManager",
    "ChecksumError",
    "Diff",
    "Error",
    "FormatError",
    "Header",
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
    "as_file",
    "combine",
    "diff",
    "dumps",
    "fingerprint",
    "flatten",
    "iter_load",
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
    "unpartition",
    "update",
    "verify",
]
