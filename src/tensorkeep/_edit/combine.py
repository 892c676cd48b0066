"""`combine`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np

from .._core.checkpoint import Checkpoint, options_of
from .._core.errors import public
from .._core.header.dtypes import Array
from .._core.messages import listed, quoted
from .._core.produced import MapFunction, Produced, naming
from .._core.quantized import signs
from .._core.reader.opener import Openable, open_plainly
from .._core.tensor.base import Tensor
from .._core.tensor.contents import Contents, Origin
from .._core.tensor.derived import Computed, Operation
from .._core.tensor.rounding import TILE, Cast
from .._core.tensor.stored import InMemory
from .._core.tensor.table import Where
from .._core.transform.choice import Choice, changed, choose, chosen


@public
def combine(
    fn: Callable[..., Any],
    *sources: Openable,
    where: Where = None,
    whole: bool = False,
    strict: bool = True,
) -> Checkpoint[Any]:
    """Compute each float tensor from the tensors of that name in several sources, lazily.

    Use it for model soups, moving averages and task vectors. Metadata, plain values, and the
    tensors that are not floats or not chosen come from the first source. What is tied in all
    sources stays tied.

    Parameters
    ----------
    fn : callable
        Gets one flat block from each source, as float32, or as float64 where a tensor is that. It
        must be elementwise and thread-safe. It runs again for each name or part that is written, so
        a random function may give tied names different values under `dedup="none"`. Its result is
        rounded once, to the first source's dtype.
    *sources : sources
        Anything that `open` takes.
    where : str or callable, optional
        Which tensors to change: a pattern, or a function `(name, info) -> bool`, which runs at
        once. By default, all.
    whole : bool
        Give `fn` whole tensors instead, in their own shapes, for methods such as SLERP and TIES. It
        then runs once for each tensor, one at a time, as for `Checkpoint.map`.
    strict : bool
        Whether a pattern that matches nothing is an error.

    Returns
    -------
    Checkpoint
        It reads nothing until it is loaded or saved.

    Raises
    ------
    ValueError
        If names or shapes differ, or a source is quantised. When a tensor is read, if a result does
        not fit its dtype.

    Examples
    --------
    >>> a, b = {"w": np.array([1.0, 2.0])}, {"w": np.array([3.0, 6.0])}
    >>> tk.combine(lambda x, y: (x + y) / 2, a, b)["w"].tolist()
    [2.0, 4.0]
    """
    if not callable(fn) or not sources:
        raise TypeError("combine takes a function, and then one source or more.")
    parts = [open_plainly(source, "combine") for source in sources]
    contents = _combined(*parts, fn, choose(parts[0].table, where, strict), whole)
    return Checkpoint(contents, options_of(sources[0]))


def _combined(*arguments: Any) -> Contents:
    *parts, function, where, whole = arguments
    first = parts[0].table
    for number, part in enumerate(parts, 1):
        signs.refuse(part.table, "Combining")
        if odd := set(first).symmetric_difference(part.table):
            raise ValueError(
                f"Sources 1 and {number} differ in the names {listed(sorted(odd))}. Rename or "
                "select so that they agree."
            )
    table = changed(first, _results(parts, function, where, whole))
    origin = Origin(_combined, (function, where, whole), parts)
    return Contents.derive(parts[0], table, origin).reading(*parts)


def _results(parts: list[Contents], function: Any, where: Choice, whole: bool) -> dict[str, Tensor]:
    picked = set(chosen(parts[0].table, where))
    results: dict[str, Tensor] = {}
    by_inputs: dict[Hashable, Tensor] = {}  # tied names share one result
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
            if whole:
                made = Produced(_Whole(function, spec, name, False), tuple(tensors))
                results[name] = by_inputs.setdefault(
                    tuple([input_tensor.key() for input_tensor in tensors]), made
                )
            else:
                results[name] = Computed(
                    _Apply(call, Cast(spec.element, None, name)), tensors, spec
                )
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
            _compute(self._function, [a[part] for a in flats], self._cast, flat[part])


class _Whole(MapFunction):
    def blocks(self, arrays: list[Array]) -> Iterator[Tensor]:
        out = np.empty(self.spec.shape, self.spec.dtype)
        _compute(self.maker, arrays, Cast(self.spec.element, None, self.name), out)
        yield InMemory(out, self.name)


def _compute(function: Callable[..., Any], arrays: list[Array], cast: Cast, out: Array) -> None:
    # Copies, which the function may change. Each original is let go as its copy is made.
    for i, array in enumerate(arrays):
        arrays[i] = array.astype(np.float64 if array.itemsize == 8 else np.float32)
    with naming(cast.name):
        result = np.asarray(function(*arrays))
    arrays.clear()
    if result.shape != out.shape or result.dtype.kind not in "biuf":
        raise ValueError(
            f"The function given to combine returned {result.dtype} {list(result.shape)} for "
            f"{out.size:,} values of tensor {quoted(cast.name)}, in the shape {list(out.shape)}. "
            "It must give a real number for each."
        )
    is_wide = result.dtype in (np.float32, np.float64)
    cast.compute(out, (), result if is_wide else result.astype(np.float64))
