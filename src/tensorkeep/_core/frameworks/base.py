"""What each framework provides, and what is built on that."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from ..header.dtypes import Array, Shape, Spec
from ..messages import quoted
from ..storage.sinks import Chunk
from ..tensor import loading
from ..tensor.base import Reindex, Tensor, readable
from ..tensor.table import Table
from ..tensor.transfer import Job, Target, transfer


class Framework:
    """Base class of the array libraries that tensors come from and go to, other than numpy."""

    name: str

    def describe(self, value: Any, name: str) -> Spec:
        raise NotImplementedError

    def download(self, value: Any, name: str) -> Tensor:
        raise NotImplementedError

    def device(self, given: Any) -> Any:
        """The framework's own object for what a caller calls a device."""
        raise NotImplementedError

    def lacks(self, spec: Spec) -> str | None:
        """Why it cannot hold such a tensor exactly, and the way out."""
        raise NotImplementedError

    def allocate(self, spec: Spec, device: Any) -> Any:
        raise NotImplementedError

    def memory(self, value: Any) -> Array | None:
        """The tensor's bytes, if they are in main memory and in C order."""
        return None

    def upload_buffer(self, size: int, values: Sequence[Any]) -> Array:
        """A buffer that is quick to copy to the devices of `values`."""
        return np.empty(size, np.uint8)

    def uploader(self, value: Any) -> Upload:
        """An `Upload` into `value`. Call this in the caller's thread, whose stream it keeps."""
        raise NotImplementedError

    def part(self, base: Any, offset: int, shape: Shape, strides: Shape) -> Any:
        """A view of a C-order tensor, or None if the framework has no such view."""
        return None

    def identity(self, value: Any) -> Hashable:
        """Equal for two of a caller's tensors if they are tied, whether or not they have values."""
        return id(value)

    def blank(self, old: Any, spec: Spec, device: Any) -> Any:
        """A new tensor for the place of `old`. `device` is for one that is on none."""
        return self.allocate(spec, old.device)

    def local(self, value: Any, name: str) -> tuple[Any, Reindex | None]:
        """The part of a tensor that this process holds, and which part that is, if not all."""
        return value, None

    def view(self, tensor: Tensor) -> Any:
        """A tensor in main memory, on the memory where `tensor` lies, or None."""
        return None

    def tensors(self, table: Table, device: Any) -> list[Any]:
        """A tensor for each row."""
        values = [self.allocate(spec, device) for spec in table.specs]
        self.fill(table, values)
        return values

    def check(self, table: Table) -> None:
        names, specs = table.names, table.specs
        for spec in set(specs):
            if not spec.element.bits:
                readable(table.tensor_at(specs.index(spec)))
            if problem := self.lacks(spec):
                raise UnsupportedError(
                    f"Tensor {quoted(names[specs.index(spec)])} is {spec}, {problem}"
                )

    def load(self, table: Table, device: Any) -> dict[str, Any]:
        self.check(table)
        place = self.device(device)
        return loading.load(table, lambda part: self.tensors(part, place), self.part)

    def fill(self, table: Table, values: Sequence[Any]) -> None:
        """Read each row into the tensor of the same spec, where that lies."""
        memories: list[Any] = list(map(self.memory, values))
        near = [row for row, memory in enumerate(memories) if memory is not None]
        far = [row for row, memory in enumerate(memories) if memory is None]
        if near:
            arrays = loading.IntoArrays([memories[row] for row in near], packs=True)
            transfer(table.take(near if far else None), arrays)
        if far:
            part = table.take(far)
            transfer(part, _IntoDevices(self, part.specs, [values[row] for row in far]))


class Upload:
    """Base class of blocking copies from host memory into one tensor."""

    is_thread_safe = True

    def write(self, skip: int, data: Array) -> None:
        raise NotImplementedError


class _IntoDevices(Target):
    """Each thread reads into a buffer of its own, and copies from it to the device."""

    borrows = False

    def __init__(self, framework: Framework, specs: list[Spec], values: list[Any]) -> None:
        self._framework = framework
        self._specs = specs
        self._values = values
        self._uploads = list(map(framework.uploader, values))

    def buffer(self, size: int) -> Array:
        return self._framework.upload_buffer(size, self._values)

    def is_ordered(self) -> bool:
        return not all(upload.is_thread_safe for upload in self._uploads)

    def put(self, job: Job, chunks: Sequence[Chunk]) -> None:
        data: Any = chunks[0]
        for piece in job.pieces:
            for row in range(piece.row, piece.stop):
                size = min(piece.size, self._specs[row].nbytes)
                if size:
                    self._uploads[row].write(piece.skip, data[:size])
                data = data[size:]
