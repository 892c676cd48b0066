"""The copy of a frozen embedding or output layer that peft stores beside its factors.

peft loads that copy over the base's. Done to a weight that another LoRA has been merged into, that
would erase the other. So the copy is compared with the weight from before any merge, and then
counts only for the rows that a resize has added.
"""

from __future__ import annotations

from ..._core.messages import quoted
from ..._core.tensor.base import Reindex, Tensor
from ..._core.tensor.derived import Same, Tiled
from ..._core.tensor.equality import are_equal
from ..._core.tensor.rounding import cast
from ..conversion import part
from .parts import Replacement


class Adapted(Same):
    """A weight that a LoRA has changed, which remembers the `original`."""

    def __init__(self, inner: Tensor, before: Tensor) -> None:
        self._derive(inner.spec, [inner])
        self.inputs = (inner,)
        self.original: Tensor = _original_of(before)

    def narrowed(self, how: Reindex) -> Tensor:
        return self.inputs[0].reindex(how)


def _original_of(weight: Tensor) -> Tensor:
    return weight.original if isinstance(weight, Adapted) else weight


def with_frozen_rows(old: Tensor, name: str, frozen: Replacement, fitted: Tensor) -> Tensor:
    """`old`, with as many rows as the frozen copy. `fitted` is that copy in the dtype of `old`."""
    original, rows = _original_of(old), fitted.shape[0]
    common = min(rows, original.shape[0])
    ours, theirs = part(original, 0, 0, common), part(frozen.tensor, 0, 0, common)
    # The model may have been trained in another dtype than it is stored in.
    if not any(
        are_equal(a, cast(b, a.spec.element, name, True))
        for a, b in [(ours, theirs), (theirs, ours)]
    ):
        raise ValueError(
            f"The adapter holds a frozen copy of {quoted(name)} that differs from the "
            "checkpoint's, so it was trained on other weights. If another LoRA was merged into "
            "these, merge both in one go, into their own base. To keep the checkpoint's values, "
            f"leave {quoted(frozen.name)} out of the adapter with select(exclude=). To take the "
            "adapter's, first put that tensor into the checkpoint with tensorkeep.merge."
        )
    kept = min(rows, old.shape[0])
    if rows == old.shape[0]:
        return old
    resized = Tiled.joining([part(old, 0, 0, kept), part(fitted, 0, kept, rows)], 0)
    return Adapted(resized, frozen.tensor)
