"""What each layout of quantised weights means. Only what an outside package judges is here.

A weight is [outputs, inputs]. Each scheme is a function that takes the tensors of a
`QuantizedWeight` and returns the plain weight. `SCHEMES` lists them, with the name that marks one.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from ..errors import FormatError, UnsupportedError
from ..header import jsontext
from ..header.dtypes import BY_CODE, U8, Array, DType, Shape
from ..messages import listed, quoted
from ..tensor import loading
from ..tensor.base import Reindex, Tensor, readable
from ..tensor.reshaping import reshape
from ..tensor.stored import InMemory
from ..tensor.table import Table
from .operations import LayoutError, scaled, unpacked

Config = Mapping[str, Any]

_F32 = BY_CODE["F32"]
_COUNTING = np.arange(256, dtype=np.float32)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_E8M0 = np.append(np.exp2(np.arange(-127.0, 128.0)), np.nan).astype(np.float32)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_MOST_READ_AT_ONCE = 1 << 24  # of the small tensors that describe a weight


class QuantizedWeight:
    """The tensors whose names begin with `prefix`, which are to become the one weight `name`."""

    def __init__(self, table: Table, prefix: str, name: str, config: Config, target: DType) -> None:
        self.prefix, self.name, self.config, self.target = prefix, name, config, target
        self.taken: dict[str, None] = {}
        self.early = loading.EarlyReads()
        self._table = table

    def get(self, suffix: str) -> Tensor | None:
        return self[suffix] if self.prefix + suffix in self._table else None

    def __getitem__(self, suffix: str) -> Tensor:
        if self.prefix + suffix not in self._table:
            raise FormatError(
                f"The quantised weight {quoted(self.name)} lacks {quoted(self.prefix + suffix)}. "
                "Open the whole checkpoint, and dequantise before you select or rename."
            )
        self.taken[self.prefix + suffix] = None
        return readable(self._table[self.prefix + suffix].tensor)

    def read(self, suffix: str) -> Array:
        if self[suffix].spec.size > _MOST_READ_AT_ONCE:
            raise LayoutError
        return self.early.read(self[suffix])

    def scaled(self, codes: Tensor, levels: Array, block: Shape, **rest: Any) -> Tensor:
        """`block` is for the last axes. Along any before, such as that of experts, it is 1."""
        block = (*[1] * (len(codes.shape) - len(block)), *block)
        return scaled(codes, levels, self.target, self.name, block, **rest)

    def by_grid(
        self,
        codes: Tensor,
        levels: Array,
        block: Shape | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        """With a scale for each `block`, or else one for the tensor or one for each output."""
        shape = codes.shape
        if len(shape) < 2 or not codes.spec.size:
            raise LayoutError
        if scale.spec.size == 1:
            block, counts = shape, (1,) * len(shape)
        elif scale.shape in (shape[:-1], (*shape[:-1], 1)):
            block, counts = (1, shape[-1]), (*shape[:-1], 1)
        elif block is None:  # one for each expert, and perhaps for each of its columns
            if len(scale.shape) != len(shape) or len(shape) < 3:
                raise LayoutError
            counts = scale.shape
            block = tuple([1 if n > 1 else whole for n, whole in zip(counts, shape, strict=True)])
        else:
            counts = scale.shape
        return self.scaled(
            codes, levels, block, scale=_as(scale, counts), zero=zero and _as(zero, counts)
        )


def _as(tensor: Tensor, shape: Shape) -> Tensor:
    if tensor.spec.size != prod(shape):
        raise LayoutError
    return reshape(tensor, shape)


def _levels(codes: Tensor) -> Array:
    """What each byte means in the tensor's own dtype."""
    if codes.spec.element.bits != 8:
        raise LayoutError
    with np.errstate(all="ignore"):
        return np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)


def _powers(scale: Tensor) -> Tensor:
    """Scales that are stored as bytes are exponents."""
    return scaled(scale, _E8M0, _F32, "") if scale.spec.element is U8 else scale


def _transposed(tensor: Tensor) -> Tensor:
    *lead, rows, columns = range(len(tensor.shape))
    return tensor.reindex(Reindex.of(tensor.shape, axes=(*lead, columns, rows)))


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"These weights are quantised with {what}, which dequantize does not know. Load them with "
        "the library that made them, and save the plain weights from there."
    )


def _whole_numbers(*values: Any) -> Shape:
    if not all(type(value) is int and 0 < value < 1 << 62 for value in values):
        raise LayoutError
    return values


def fp8(m: QuantizedWeight) -> Tensor:
    codes = m[m.name.removeprefix(m.prefix)]
    scale = _powers(
        m.get("_scale_inv") or m.get(".scale") or m.get(".qscale_weight") or m["_scale"]
    )
    if codes.spec.element.code == "I8":
        return m.scaled(unpacked(codes, 4), _E2M1, (1, 32), scale=scale)
    block = m.config.get("weight_block_size") or (m.config["quant_method"] == "mxfp8" and (1, 32))
    return m.by_grid(codes, _levels(codes), _whole_numbers(*block) if block else None, scale)


def _nvfp4(m: QuantizedWeight, words: Tensor, role: str, whole: Tensor) -> Tensor:
    scales, grid = m["_scale"], {role: _as(whole, (1,) * len(words.shape))}
    scale = scaled(scales, _levels(scales), _F32, m.name, scales.shape, **grid)  # type: ignore[arg-type]
    return m.scaled(unpacked(words, 4), _E2M1, (1, 16), scale=scale)


def modelopt(m: QuantizedWeight) -> Tensor:
    return _nvfp4(m, m[""], "scale", m["_scale_2"])


def _compressed_group(m: QuantizedWeight, group: Config) -> tuple[Any, Tensor]:
    weights, form = group["weights"], group.get("format") or m.config.get("format")
    [bits], size = _whole_numbers(weights["num_bits"]), weights.get("group_size")
    block = weights.get("block_structure") or ((1, size) if size and size > 0 else None)
    block = _whole_numbers(*block) if block else None
    zero = m.get("_zero_point")
    if form in ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized"):
        weight = m.by_grid(m[""], _levels(m[""]), block, _powers(m["_scale"]), zero)
    elif form == "pack-quantized":
        shape, scale = _whole_numbers(*m.read("_shape").reshape(-1).tolist()), m["_scale"]
        codes, middle = unpacked(m["_packed"], bits, shape[-1]), 1 << bits - 1
        if zero and zero.spec.element.code == "I32":  # packed too, and from the same middle
            zero, middle = unpacked(zero, bits, shape[-2], axis=-2), 0
        if codes.shape != shape or not (zero or weights.get("symmetric", True)):
            raise LayoutError
        weight = m.by_grid(codes, _COUNTING - middle, block, scale, zero)
    elif form == "nvfp4-pack-quantized" and zero is None:
        weight = _nvfp4(m, m["_packed"], "divisor", m["_global_scale"])
    elif form == "mxfp4-pack-quantized" and zero is None:
        weight = m.scaled(unpacked(m["_packed"], 4), _E2M1, (1, 32), scale=_powers(m["_scale"]))
    else:
        raise refusal(f"compressed-tensors' format {quoted(form)}")
    return (form, bits, block), weight


def compressed_tensors(m: QuantizedWeight) -> Tensor:
    if m.get("_g_idx"):
        raise refusal("compressed-tensors' weight_g_idx, which reorders the columns")
    path = m.prefix.removesuffix(".weight")
    groups = [group for group in m.config["config_groups"].values() if group.get("weights")]
    # A module's own name counts first, then a pattern, then a class, which no file records.
    tests: list[Callable[[str], Any]] = [
        lambda target: target == path,
        lambda target: target.startswith("re:") and re.match(target[3:], path),
        lambda target: target.isidentifier() and target[0].isupper(),
    ]
    tiers = [[group for group in groups if any(map(test, group["targets"]))] for test in tests]
    readings: dict[Any, Tensor] = {}
    for group in next(filter(None, tiers), groups):
        with suppress(LayoutError):
            readings.update([_compressed_group(m, group)])
    if len(readings) > 1:
        raise UnsupportedError(
            f"Several of the config's groups could be that of {quoted(path)}: {listed(readings)}. "
            "In the config, add the module's name to the targets of its own."
        )
    if not readings:
        raise LayoutError
    return next(iter(readings.values()))


def gpt_oss(m: QuantizedWeight) -> Tensor:
    words = m["_blocks"]
    if len(words.shape) != 4:
        raise LayoutError
    codes = unpacked(reshape(words, (*words.shape[:2], prod(words.shape[2:]))), 4)
    return _transposed(m.scaled(codes, _E2M1, (1, 32), scale=_powers(m["_scales"])))


def _grouped(
    m: QuantizedWeight, codes: Tensor, levels: Array, zero: Tensor | None, groups: Array | None
) -> Tensor:
    """For codes that are [inputs, outputs], with a scale for each group of inputs."""
    size = m.config["group_size"]
    block = _whole_numbers(codes.shape[0] if size == -1 else size, 1)
    return _transposed(m.scaled(codes, levels, block, groups=groups, scale=m[".scales"], zero=zero))


def gptq(m: QuantizedWeight) -> Tensor:
    [bits] = _whole_numbers(m.config["bits"])
    codes = unpacked(m[".qweight"], bits, axis=0)
    zero = unpacked(m[".qzeros"], bits, codes.shape[-1])
    groups = (
        m.read(".g_idx").astype(np.intp) if m.config.get("desc_act") or m.get(".g_idx") else None
    )
    if _gptq_format(m.config) == "gptq":  # it stores each zero point less one, so 0 as the highest
        zero = scaled(zero, (_COUNTING + 1) % (1 << bits), _F32, m.name)
    return _grouped(m, codes, _COUNTING, zero, groups)


def _gptq_format(config: Config) -> Any:
    form = config.get("checkpoint_format") or config.get("format") or "gptq"
    return "marlin" if config.get("is_marlin_format") else form


def awq(m: QuantizedWeight) -> Tensor:
    codes = unpacked(m[".qweight"], 4, order=_AWQ_ORDER)
    return _grouped(m, codes, _COUNTING, unpacked(m[".qzeros"], 4, order=_AWQ_ORDER), None)


def bitsandbytes(m: QuantizedWeight) -> Tensor:
    if m.get(".absmax") is None:
        raise refusal("the 8 bits of bitsandbytes")
    kind = "nf4" if m.get(".quant_state.bitsandbytes__nf4") else "fp4"
    state = jsontext.decode(
        m.read(f".quant_state.bitsandbytes__{kind}").tobytes(), f"The state of {quoted(m.name)}"
    )
    shape, scale = _whole_numbers(*state["shape"]), m[".absmax"]
    if "nested_blocksize" in state:
        outer = m[".nested_absmax"]
        offset = InMemory(np.broadcast_to(np.float32(state["nested_offset"]), outer.shape), "")
        block = _whole_numbers(state["nested_blocksize"])
        scale = scaled(
            scale, m.read(".nested_quant_map"), _F32, m.name, block, scale=outer, bias=offset
        )
    # The weight is flattened, so blocks cross its rows.
    codes = unpacked(_as(m[""], (m[""].spec.size,)), 4, prod(shape), order=(1, 0))
    block = _whole_numbers(state["blocksize"])
    return _as(m.scaled(codes, m.read(".quant_map"), block, scale=scale), shape)


def mlx(m: QuantizedWeight) -> Tensor:
    override = m.config.get(m.prefix)
    config = override if isinstance(override, Mapping) else m.config
    bits, size = _whole_numbers(config["bits"], config["group_size"])
    codes, mode = unpacked(m[".weight"], bits), config.get("mode", "affine")
    if mode == "affine":
        return m.scaled(codes, _COUNTING, (size,), scale=m[".scales"], bias=m[".biases"])
    if mode == "mxfp4":
        return m.scaled(codes, _E2M1, (size,), scale=_powers(m[".scales"]))
    raise refusal(f"MLX's mode {quoted(mode)}")


def check_config(method: str, config: Config) -> None:
    """Refuse what no scheme here reads, even if no tensor's name shows it."""
    if method == "compressed-tensors":
        sparsity = config.get("sparsity_config")
        form = sparsity.get("format", "dense") if isinstance(sparsity, Mapping) else "dense"
        if config.get("transform_config"):
            raise refusal("compressed-tensors' transforms, which rotate the weights")
        if form != "dense":
            raise refusal(f"compressed-tensors' format {quoted(form)}")
    elif method == "gptq":
        if _gptq_format(config) not in ("gptq", "gptq_v2"):
            raise refusal(f"GPTQ's format {quoted(_gptq_format(config))}")
        if config.get("dynamic"):
            raise refusal("GPTQ's dynamic settings for single modules")
    elif method == "awq":
        form = str(config.get("format") or config.get("version", "gemm")).lower()
        if form != "gemm" or config.get("bits") != 4:
            raise refusal(f"AWQ's version {quoted(form)} of {quoted(config.get('bits'))} bits")
        if not config.get("zero_point", True):
            raise refusal("AWQ without zero points")
    elif method == "modelopt" and config.get("quant_algo") != "NVFP4":
        raise refusal(f"ModelOpt's {quoted(config.get('quant_algo'))}")


# quant_method -> its scheme, and the endings of the names that mark a weight. Each ending is
# replaced to give the weight's own name.
_FP8 = {"_scale_inv": "", "_scale": "", ".scale": ".weight", ".qscale_weight": ".weight"}
SCHEMES: dict[str, tuple[Callable[[QuantizedWeight], Tensor], dict[str, str]]] = {
    "fp8": (fp8, _FP8),
    "mxfp8": (fp8, _FP8),
    "fbgemm_fp8": (fp8, {"_scale": ""}),
    "compressed-tensors": (compressed_tensors, {"_scale": ""}),
    "modelopt": (modelopt, {"_scale": ""}),
    "mxfp4": (gpt_oss, {"_scales": ""}),
    "gptq": (gptq, {".qweight": ".weight"}),
    "awq": (awq, {".qweight": ".weight"}),
    "bitsandbytes": (bitsandbytes, {".absmax": "", ".SCB": ""}),
    "mlx": (mlx, {".scales": ".weight"}),
}
