"""Read and write safetensors files, in pure Python."""

from tensorkeep import adapters
from tensorkeep.checkpoint import Checkpoint
from tensorkeep.errors import ChecksumError, Error, FormatError, RestoreError, UnsupportedError
from tensorkeep.read.opener import load, loads, open
from tensorkeep.tensor.table import TensorInfo
from tensorkeep.tensor.values import Lazy
from tensorkeep.tools.diff import Diff, diff
from tensorkeep.tools.merge import merge
from tensorkeep.tools.metadata import set_metadata
from tensorkeep.tools.verify import Verification, verify
from tensorkeep.tree.files import load_tree, save_tree
from tensorkeep.tree.flat import flatten, unflatten
from tensorkeep.tree.restore import RestoreReport, restore
from tensorkeep.write.save import SaveResult, dumps, save
from tensorkeep.write.writer import Writer

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "ChecksumError",
    "Diff",
    "Error",
    "FormatError",
    "Lazy",
    "RestoreError",
    "RestoreReport",
    "SaveResult",
    "TensorInfo",
    "UnsupportedError",
    "Verification",
    "Writer",
    "adapters",
    "diff",
    "dumps",
    "flatten",
    "load",
    "load_tree",
    "loads",
    "merge",
    "open",
    "restore",
    "save",
    "save_tree",
    "set_metadata",
    "unflatten",
    "verify",
]
