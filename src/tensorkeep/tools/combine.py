"""`combine`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorkeep.checkpoint import Checkpoint, delivery_of
from tensorkeep.errors import listed, quoted
from tensorkeep.format.dtypes import Array
from tensorkeep.produced import naming
from tensorkeep.quantized import signs
from tensorkeep.read.opener import Openable, open_plainly
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.contents import Contents, Origin
from tensorkeep.tensor.derived import Computed, Operation
from tensorkeep.tensor.rounding import TILE, Cast
from tensorkeep.transform.choice import Choice, Where, changed, choose_some, chosen


def combine(fn: Callable[..., Any], *sources: Openable, where: Where = None) -> Checkpoint[Any]:
    """A Checkpoint whose float tensors are `fn(*blocks)` of the sources'. Reads no data.

    `fn` must be elementwise. It gets matching flat blocks as float32, or float64 where a tensor is,
    on any thread. Its result is rounded to the first source's dtype. That source also gives the
    metadata, and the tensors that are not floats or that `where` does not choose.
    """
    if not callable(fn) or not sources:
        raise TypeError("combine takes a function, and then one source or more.")
    parts = [open_plainly(source, "combine") for source in sources]
    contents = _combined(*parts, fn, choose_some(parts[0].table, where))
    return Checkpoint(contents, delivery_of(sources[0]))


def _combined(*arguments: Any) -> Contents:
    *parts, function, where = arguments
    first = parts[0].table
    for number, part in enumerate(parts, 1):
        signs.refuse(part.table, "Combining")
        if odd := set(first).symmetric_difference(part.table):
            raise ValueError(
                f"Sources 1 and {number} differ in the names {listed(sorted(odd))}. Rename or "
                "select so that they agree."
            )
    table = changed(first, _results(parts, function, where))
    origin = Origin(_combined, (function, where), parts)
    return Contents.derive(parts[0], table, origin)


def _results(parts: list[Contents], function: Any, where: Choice) -> dict[str, Tensor]:
    picked = set(chosen(parts[0].table, where))
    results: dict[str, Tensor] = {}
    call = partial(function)  # an object for this call alone, so that two never make a tie
    for name in parts[0].table:
        tensors = [part.table[name].tensor for part in parts]
        spec = tensors[0].spec
        if len({(tensor.shape, tensor.spec.element.family) for tensor in tensors}) > 1:
            raise ValueError(
                f"Tensor {quoted(name)} is {listed(str(tensor.spec) for tensor in tensors)} in the "
                "sources. They must agree in shape, and in the kind of number."
            )
        if name in picked and spec.element.family == "float":
            results[name] = Computed(_Apply(call, Cast(spec.element, None, name)), tensors, spec)
    return results


class _Apply(Operation):
    def __init__(self, function: Callable[..., Any], cast: Cast) -> None:
        self._function = function
        self._cast = cast

    def recipe(self) -> Any:
        return "combine", id(self._function)

    def compute(self, out: Array, box: tuple[range, ...], *blocks: Array) -> None:
        flats, flat = [block.reshape(-1) for block in blocks], out.reshape(-1)
        for start in range(0, flat.size, TILE):
            part = slice(start, start + TILE)
            # Copies, which the function may change.
            own = [a[part].astype(np.float64 if a.itemsize == 8 else np.float32) for a in flats]
            with naming(self._cast.name):
                result = np.asarray(self._function(*own))
            if result.shape != own[0].shape or result.dtype.kind not in "biuf":
                raise ValueError(
                    f"The function given to combine returned {result.dtype} {list(result.shape)} "
                    f"for {own[0].size:,} values of tensor {quoted(self._cast.name)}. It must give "
                    "a real number for each."
                )
            is_wide = result.dtype in (np.float32, np.float64)
            self._cast.convert(result if is_wide else result.astype(np.float64), flat[part])
