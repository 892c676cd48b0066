"""jax. A sharded or device array never meets `np.asarray` whole: jax would keep that copy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ..concurrency import CALLERS_MEMORY, USER_CODE
from ..header import dtypes
from ..header.dtypes import Array, Spec, unsupported_dtype
from ..messages import quoted
from ..storage import kernel
from ..tensor import loading
from ..tensor.base import Reindex, Tensor
from ..tensor.blocks import copy_into
from ..tensor.derived import Tiled
from ..tensor.stored import InMemory
from ..tensor.table import Table
from ..tensor.transfer import transfer
from .base import Framework

_ALIGNMENT = 64  # what jax needs to use memory as it is
_BATCH_BYTES = 256 << 20  # on the host at once, unless one tensor is larger


def is_on_host(device: Any) -> bool:
    return bool(device.platform == "cpu")


class _Download(Tensor):
    """A region of an array that lies on one device."""

    def __init__(self, value: Any, element: dtypes.DType, region: Reindex) -> None:
        self.spec = Spec(element, region.shape)
        self._value = value
        self._region = region

    def reindex(self, how: Reindex) -> Tensor:
        return _Download(self._value, self.spec.element, self._region.then(how))

    def key(self) -> Any:
        return id(self._value), self._region

    def read_into(self, out: Array) -> None:
        if out.size:
            # Under a caller's mesh, jax refuses an array that lies on just one of its devices.
            with jax.set_mesh(None):
                part = self._value[self._region.slices()]
                # The host's copy lives as long as the array that it was taken from.
                host = np.asarray(part.copy() if part is self._value else part)
            copy_into(out, host.transpose(self._region.axes))


class Jax(Framework):
    name = "jax"

    def describe(self, value: Any, name: str) -> Spec:
        element = dtypes.find(value.dtype) if isinstance(value.dtype, np.dtype) else None
        if is_key(value):
            raise TypeError(
                f"Tensor {quoted(name)} is a typed random key. Use tk.save_tree, or pass "
                "jax.random.key_data(key)."
            )
        if element is None:
            raise unsupported_dtype(name, value.dtype)
        return Spec(element, tuple(value.shape))

    def download(self, value: Any, name: str) -> Tensor:
        spec = self.describe(value, name)
        if isinstance(value, jax.core.Tracer) or value.is_deleted():
            raise TypeError(
                f"Tensor {quoted(name)} has no values: it is a tracer, or was deleted or donated."
            )
        shards = {
            tuple([part.start or 0 for part in shard.index]): shard
            for shard in value.addressable_shards
        }
        if sum([shard.data.size for shard in shards.values()]) != spec.size:
            raise ValueError(
                f"Parts of tensor {quoted(name)} are on other hosts. Gather it first, with "
                "jax.experimental.multihost_utils.process_allgather."
            )
        tiles = [
            (
                corner,
                InMemory(np.asarray(shard.data), name)
                if is_on_host(shard.device)
                else _Download(shard.data, spec.element, Reindex.of(shard.data.shape)),
            )
            for corner, shard in shards.items()
        ]
        return tiles[0][1] if len(tiles) == 1 else Tiled(spec, tiles)

    def device(self, given: Any) -> Any:
        """A device, a sharding, or None for the default device."""
        if not isinstance(given, (str, int)):
            return given
        platform, _, number = given.partition(":") if isinstance(given, str) else (None, "", given)
        try:
            return jax.local_devices(backend=platform)[int(number or 0)]
        except (RuntimeError, IndexError, ValueError) as error:
            raise ValueError(f"jax has no device {quoted(given)}: {error}") from None

    def lacks(self, spec: Spec) -> str | None:
        if not hasattr(jax.numpy, spec.element.name) or spec.element.bits == 6:
            return "which jax has no type for. Cast it with where=, or read it with numpy."
        if jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype:
            return (
                "which jax would narrow to 32 bits. Cast it, as with cast('float32', "
                "ints='int32'), or turn on jax_enable_x64."
            )
        return None

    def tensors(self, table: Table, device: Any) -> list[Any]:
        if isinstance(device, jax.sharding.Sharding) and len(device.device_set) > 1:
            return [self._sharded(table.tensor_at(row), device) for row in range(len(table))]
        values = []
        for rows in _batches(table.specs):
            arrays = _host_arrays(table.take(rows))
            values += jax.block_until_ready(jax.device_put(arrays, device))
        return values

    def _sharded(self, tensor: Tensor, sharding: Any) -> Any:
        """Reads only the parts that this process's devices hold, and each once."""
        if tensor.needs & USER_CODE:  # its function must not run for each part
            tensor = InMemory(loading.read(tensor), "")
        devices: dict[Reindex, list[Any]] = {}
        for device, index in sharding.addressable_devices_indices_map(tensor.shape).items():
            devices.setdefault(Reindex.of(tensor.shape, dict(enumerate(index))), []).append(device)
        parts = []
        for how, holders in devices.items():
            [array] = _host_arrays(Table.of_tensors({"": tensor.reindex(how)}))
            parts += jax.block_until_ready([jax.device_put(array, device) for device in holders])
        return jax.make_array_from_single_device_arrays(tensor.shape, sharding, parts)


def is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def _batches(specs: list[Spec]) -> Iterator[range]:
    start = size = 0
    for row, spec in enumerate(specs):
        if row > start and size + spec.nbytes > _BATCH_BYTES:
            yield range(start, row)
            start, size = row, 0
        size += spec.nbytes
    yield range(start, len(specs))


def _host_arrays(table: Table) -> list[Array]:
    """Aligned arrays that nothing else can change, since jax may go on using their memory."""
    arrays, _ = loading.views_of(table)
    rows = []
    columns = zip(arrays, table.specs, table.needs_by_row(), strict=True)
    for row, (array, spec, needs) in enumerate(columns):
        changes = needs & CALLERS_MEMORY
        if (
            array is None
            or changes
            or not array.flags.c_contiguous
            or kernel.address_of(array) % _ALIGNMENT
        ):
            spare = np.empty(spec.size * spec.element.itemsize + _ALIGNMENT, np.uint8)
            arrays[row] = np.ndarray(
                spec.shape, spec.dtype, spare, -kernel.address_of(spare) % _ALIGNMENT
            )
            rows.append(row)
    transfer(table.take(rows), loading.IntoArrays([arrays[row] for row in rows]))
    return arrays


FRAMEWORK = Jax()
