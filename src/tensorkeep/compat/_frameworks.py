"""Each framework's tensors, from a file's table and back to arrays."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._core.header.dtypes import BY_NAME, Array
from .._core.messages import quoted
from ._errors import SafetensorError

_BF16 = BY_NAME["bfloat16"].numpy


class Converter(NamedTuple):
    module: str
    from_numpy: Callable[[Any, Array, Any], Any]  # (module, array, device)
    to_numpy: Callable[[Any, Any], Array] = lambda module, value: np.asarray(value)

    def imported(self) -> Any:
        return np if self.module == "numpy" else importlib.import_module(self.module)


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


NUMPY = Converter("numpy", lambda _, array, device: array)
TORCH = Converter("torch", lambda _, array, device: array)  # its tensors come from the bytes
FLAX = Converter("jax", lambda jax, array, device: jax.numpy.asarray(array))
TENSORFLOW = Converter("tensorflow", lambda tf, array, device: tf.convert_to_tensor(array))
MLX = Converter("mlx.core", _to_mlx, _from_mlx)
PADDLE = Converter("paddle", _to_paddle, _from_paddle)

_BY_NAME = {
    **dict.fromkeys(("np", "numpy"), NUMPY),
    **dict.fromkeys(("pt", "torch", "pytorch"), TORCH),
    **dict.fromkeys(("flax", "jax"), FLAX),
    **dict.fromkeys(("tf", "tensorflow"), TENSORFLOW),
    "mlx": MLX,
    "paddle": PADDLE,
}


def named(name: str) -> Converter:
    if name not in _BY_NAME:
        raise SafetensorError(
            f"The framework {quoted(name)} is unknown. Use one of: {', '.join(_BY_NAME)}."
        )
    return _BY_NAME[name]
