"""Each framework's tensors, from a file's table and back to arrays."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorkeep.compat._errors import SafetensorError
from tensorkeep.errors import quoted
from tensorkeep.format.dtypes import BY_NAME, Array, Spec
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.columns import ColumnTable
from tensorkeep.tensor.frameworks import to_torch, torch_layout

_BF16 = BY_NAME["bfloat16"].numpy


class Framework(NamedTuple):
    module: str
    from_numpy: Callable[[Any, Array, Any], Any]  # (module, array, device)
    to_numpy: Callable[[Any, Any], Array] = lambda module, value: np.asarray(value)

    def imported(self) -> Any:
        return np if self.module == "numpy" else importlib.import_module(self.module)


def _torch_dtype(torch: Any, spec: Spec) -> tuple[Any, tuple[int, ...]]:
    layout = torch_layout(spec)
    if layout is None or not hasattr(torch, layout[0]):
        raise SafetensorError(
            f"torch has no type for a tensor of {spec}. Read it with the numpy framework."
        )
    return getattr(torch, layout[0]), layout[1]


def torch_tensors(
    torch: Any, table: ColumnTable, names: list[str] | None, device: Any
) -> list[Any]:
    """The named tensors, or all: views of the map if there is one, else copies of the bytes."""
    header, source = table.header, table.source
    rows = range(len(header.names)) if names is None else [table.rows[name] for name in names]
    layouts = {spec: _torch_dtype(torch, spec) for spec in {header.specs[row] for row in rows}}
    mapped = source.view(0, source.size)
    data = table.raw_copies(rows) if mapped is None else []
    tensors = []
    for i, row in enumerate(rows):
        spec = header.specs[row]
        buffer, offset = (
            (data[i], 0) if mapped is None else (mapped, header.data_start + header.begins[row])
        )
        tensors.append(to_torch(torch, buffer, offset, spec.nbytes, *layouts[spec]))
    return tensors if device == "cpu" else [tensor.to(device) for tensor in tensors]


def torch_copy(torch: Any, tensor: Tensor, shape: tuple[int, ...]) -> Any:
    layout = _torch_dtype(torch, Spec(tensor.spec.type, shape))
    return to_torch(torch, tensor.raw(), 0, tensor.spec.nbytes, *layout)


def _to_mlx(mlx: Any, array: Array, device: Any) -> Any:
    if array.dtype == _BF16:
        return mlx.array(array.view(np.uint16)).view(mlx.bfloat16)
    return mlx.array(array)


def _from_mlx(mlx: Any, value: Any) -> Array:
    if value.dtype == mlx.bfloat16:
        return np.asarray(value.view(mlx.uint16)).view(_BF16)
    return np.asarray(value)


# paddle hands numpy its bfloat16 as uint16 and its float8 as int8.
_PADDLE_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}


def _to_paddle(paddle: Any, array: Array, device: Any) -> Any:
    name = array.dtype.name
    if name == "uint16":
        raise SafetensorError("paddle has no uint16, and would take these values for bfloat16.")
    place = f"gpu:{device}" if isinstance(device, int) else device.replace("cuda", "gpu")
    if name not in _PADDLE_CARRIERS:
        return paddle.to_tensor(array, place=place)
    return paddle.to_tensor(array.view(_PADDLE_CARRIERS[name]), place=place).view(
        getattr(paddle, name)
    )


def _from_paddle(paddle: Any, value: Any) -> Array:
    return np.asarray(value.numpy()).view(BY_NAME[str(value.dtype).removeprefix("paddle.")].numpy)


NUMPY = Framework("numpy", lambda _, array, device: array)
TORCH = Framework("torch", lambda _, array, device: array)  # its tensors come from the bytes
FLAX = Framework("jax", lambda jax, array, device: jax.numpy.asarray(array))
TENSORFLOW = Framework("tensorflow", lambda tf, array, device: tf.convert_to_tensor(array))
MLX = Framework("mlx.core", _to_mlx, _from_mlx)
PADDLE = Framework("paddle", _to_paddle, _from_paddle)

_BY_NAME = {
    **dict.fromkeys(("np", "numpy"), NUMPY),
    **dict.fromkeys(("pt", "torch", "pytorch"), TORCH),
    **dict.fromkeys(("flax", "jax"), FLAX),
    **dict.fromkeys(("tf", "tensorflow"), TENSORFLOW),
    "mlx": MLX,
    "paddle": PADDLE,
}


def named(name: str) -> Framework:
    if name not in _BY_NAME:
        raise SafetensorError(
            f"The framework {quoted(name)} is unknown. Use one of: {', '.join(_BY_NAME)}."
        )
    return _BY_NAME[name]
