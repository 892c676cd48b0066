"""PyTorch files, without torch. Nothing that a file names is imported or called.

`containers` finds the pickle and the storages, `objects` makes plain containers of what the pickle
describes, `tensors` makes a lazy tensor of each leaf, and `state` names them.
"""

from .state import read

__all__ = ["read"]
