"""`Patched`: a tensor with the changes of one or more deltas, applied a block at a time."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

from .._core.errors import ChecksumError
from .._core.header.dtypes import Array, Spec
from .._core.messages import quoted
from .._core.storage.kernel import address_of
from .._core.storage.source import CHUNK_BYTES
from .._core.tensor.base import Reindex, Tensor
from .._core.tensor.blocks import copy_into
from .._core.tensor.derived import FEW_NODES, Computed, Derived, Operation, Steps
from . import codes
from .record import BLOCK_VALUES, Box, Grid

ANOTHER_BASE = (
    "It may be another base than the delta was made from, or a delta in between was skipped. "
    "Start again from a full checkpoint."
)


class Step(NamedTuple):
    """What one delta says of one tensor."""

    label: str
    crcs: Array  # of each new block
    edges: Array  # where each block starts among the changes, and where the last one ends
    needs_base: bool  # False if every block is stored whole


class _Patch(Operation):
    """Its arguments are the changes of each step, and then the base, if the first step needs it."""

    elementwise = False

    def __init__(self, name: str, spec: Spec, steps: Sequence[Step], checks: bool) -> None:
        self.name, self.spec, self.steps, self.checks = name, spec, steps, checks
        self.grid = Grid(spec.shape)

    def recipe(self) -> Any:
        return id(self)  # only the delta says what is tied

    def cover(self, box: Box) -> Box:
        return self.grid.values_of(self.grid.touching(box))

    def regions(self, box: Box) -> Sequence[Iterable[range]]:
        blocks = self.grid.touching(box)
        first, last = (self.grid.number(tuple([r[end] for r in blocks])) for end in (0, -1))
        parts = [(range(step.edges[first], step.edges[last + 1]),) for step in self.steps]
        return [*parts, box] if self.steps[0].needs_base else parts

    def compute(self, out: Array, box: Box, *arguments: Array) -> None:
        base = arguments[-1] if self.steps[0].needs_base else None
        blocks = list(self.grid.each(self.grid.touching(box)))
        for number, index in blocks:
            datas = []
            for step, data in zip(self.steps, arguments, strict=False):
                start, stop = step.edges[number : number + 2] - step.edges[blocks[0][0]]
                datas.append(data[start:stop])
            old = None if base is None else base[index]
            # The last CRC proves the result. The others only say which step is to blame.
            if self._patch(out[index], old, number, datas, len(datas) - 1):
                raise self._patch(out[index], old, number, datas, 0) or AssertionError()

    def _patch(
        self, out: Array, old: Array | None, number: int, datas: list[Array], check_from: int
    ) -> ChecksumError | None:
        """Fill `out`, which may be `old` itself, or return what is wrong."""
        element = self.spec.element
        if old is not None and (address_of(old), old.strides) != (address_of(out), out.strides):
            copy_into(out, old)
        bits = out.reshape(-1).view(f"u{element.itemsize}")
        if element.bits < 8:
            bits[:] = codes.bits_of(bits, element)
        for i, (step, data) in enumerate(zip(self.steps, datas, strict=True)):
            try:
                codes.apply(bits, data, element)
            except ValueError as error:
                return ChecksumError(
                    f"The delta {step.label} is damaged in tensor {quoted(self.name)}: {error}. "
                    "Get another copy."
                )
            if self.checks and i >= check_from and zlib.crc32(bits.data) != step.crcs[number]:
                return ChecksumError(
                    f"The delta {step.label} does not give the values that it records for tensor "
                    f"{quoted(self.name)}. {ANOTHER_BASE} If that fails too, the delta is damaged."
                )
        return None


class Patched(Computed):
    operation: _Patch

    def __init__(self, operation: Operation, arguments: Sequence[Tensor], spec: Spec) -> None:
        super().__init__(operation, arguments, spec)
        # A long chain is wide and not deep, so it can be followed by recursion.
        self.nodes = min(FEW_NODES + 1, 1 + max([tensor.nodes for tensor in arguments]))

    @property
    def width(self) -> int:
        # Each job gets one block, however few of its values a slice takes.
        covered = prod(map(len, self._box)) / (self.spec.size or 1)
        return int(covered * max(self._width, CHUNK_BYTES // BLOCK_VALUES))

    def least_box(self) -> int:
        ranges, axes = self._region
        if list(axes) != sorted(axes):  # each box of a transpose would need every block
            return self.spec.size
        lengths = zip(ranges, self.operation.grid.block, strict=True)
        return prod([min(len(part), -(-length // abs(part.step))) for part, length in lengths])

    def is_scattered(self) -> bool:
        return False

    def is_whole(self) -> bool:
        return self._region == Reindex.of(self.operation.spec.shape)


class _Chain(Derived):
    """A whole `Patched`, or another chain, after one more step.

    It becomes one `Patched` when it is first read, since doing so at each step would be quadratic.
    """

    def __init__(self, before: Patched | _Chain, patch: _Patch, data: Tensor) -> None:
        self.spec, self.needs = patch.spec, before.needs | data.needs
        self.nodes = min(FEW_NODES + 1, max(before.nodes, 2 + data.nodes))
        self._before, self._patch, self._data = before, patch, data

    @cached_property
    def joined(self) -> Patched:
        links = [self]
        while isinstance(first := links[-1]._before, _Chain):
            links.append(first)
        links.reverse()
        count = len(first.operation.steps)
        steps = [*first.operation.steps, *[link._patch.steps[0] for link in links]]
        arguments = [*first.inputs[:count], *[link._data for link in links], *first.inputs[count:]]
        patch = _Patch(self._patch.name, self.spec, steps, self._patch.checks)
        return Patched(patch, arguments, self.spec)

    @property
    def inputs(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        return (self.joined,)

    @property
    def width(self) -> int:
        return self.joined.width

    def recipe(self) -> Any:
        return None

    def reindex(self, how: Reindex) -> Tensor:
        return self.joined.reindex(how)

    def steps(self, out: Array) -> Steps:
        return self.joined.steps(out)

    def __reduce__(self) -> tuple[Any, ...]:
        return itemgetter(0), (self.inputs,)


def patched(
    name: str, spec: Spec, base: Tensor | None, step: Step, data: Tensor, checks: bool = True
) -> Tensor:
    """`base` after a step, whose edges count from the start of `data`.

    The steps of a chain join one tensor, so that each block is read and checked once.
    """
    patch = _Patch(name, spec, [step], checks)
    if not step.needs_base:
        return Patched(patch, [data], spec)
    assert base
    if isinstance(base, _Chain) or (isinstance(base, Patched) and base.is_whole()):
        return _Chain(base, patch, data)
    return Patched(patch, [data, base], spec)
