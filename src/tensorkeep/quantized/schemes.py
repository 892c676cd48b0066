"""What each layout of quantised weights means. Only what an outside package judges is here.

A weight is [outputs, inputs]. Each scheme is a function that takes the tensors of a
`QuantizedWeight` and returns the plain weight. `_SCHEMES` lists them, with the name that marks one.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from tensorkeep.errors import FormatError, UnsupportedError, advice, listed, quoted
from tensorkeep.format import jsontext
from tensorkeep.format.dtypes import BY_CODE, U8, Array, DType, Shape
from tensorkeep.quantized import signs
from tensorkeep.quantized.operations import LayoutError, scaled, unpacked
from tensorkeep.tensor import loading
from tensorkeep.tensor.base import Reindex, Tensor, readable
from tensorkeep.tensor.reshaping import reshape
from tensorkeep.tensor.stored import InMemory
from tensorkeep.tensor.table import Entry, Table

Config = Mapping[str, Any]

_F32 = BY_CODE["F32"]
_COUNTING = np.arange(256, dtype=np.float32)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_E8M0 = np.append(np.exp2(np.arange(-127.0, 128.0)), np.nan).astype(np.float32)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_MOST_READ_AT_ONCE = 1 << 24  # of the small tensors that describe a weight
# For activations and the attention cache. They mean nothing beside plain weights.
_ACTIVATIONS = re.compile(
    r"(\.(input|output|[kvq]|kv)_(global_scale|scale|zero_point|scale_ub)|[._]activation_scale)$"
)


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
        elif block is None:
            raise LayoutError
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


def _refuse(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"These weights are quantised with {what}, which dequantize does not know. Load them with "
        "the library that made them, and save the plain weights from there."
    )


def _whole_numbers(*values: Any) -> Shape:
    if not all(type(value) is int and 0 < value < 1 << 62 for value in values):
        raise LayoutError
    return values


def fp8(m: QuantizedWeight) -> Tensor:
    codes, scale = m[""], _powers(m.get("_scale_inv") or m["_scale"])
    if codes.spec.element.code == "I8":
        return m.scaled(unpacked(codes, 4), _E2M1, (1, 32), scale=scale)
    block = m.config.get("weight_block_size")
    return m.by_grid(codes, _levels(codes), _whole_numbers(*block) if block else None, scale)


def _nvfp4(m: QuantizedWeight, words: Tensor, role: str, whole: Tensor) -> Tensor:
    own, grid = m["_scale"], {role: _as(whole, (1,) * len(words.shape))}
    scale = scaled(own, _levels(own), _F32, m.name, own.shape, **grid)  # type: ignore[arg-type]
    return m.scaled(unpacked(words, 4), _E2M1, (1, 16), scale=scale)


def modelopt(m: QuantizedWeight) -> Tensor:
    algorithm = m.config.get("quant_algo")
    if algorithm != "NVFP4":
        raise _refuse(f"ModelOpt's {quoted(algorithm)}")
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
        raise _refuse(f"compressed-tensors' format {quoted(form)}")
    return (form, bits, block), weight


def compressed_tensors(m: QuantizedWeight) -> Tensor:
    if m.config.get("transform_config"):
        raise _refuse("compressed-tensors' transforms, which rotate the weights")
    if (sparsity := (m.config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _refuse(f"compressed-tensors' format {quoted(sparsity)}")
    if m.get("_g_idx"):
        raise _refuse("compressed-tensors' weight_g_idx, which reorders the columns")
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
    form = m.config.get("checkpoint_format") or m.config.get("format") or "gptq"
    if form not in ("gptq", "gptq_v2") or m.config.get("is_marlin_format"):
        raise _refuse(f"GPTQ's format {quoted(form if form != 'gptq' else 'marlin')}")
    if m.config.get("dynamic"):
        raise _refuse("GPTQ's dynamic settings for single modules")
    [bits] = _whole_numbers(m.config["bits"])
    codes = unpacked(m[".qweight"], bits, axis=0)
    zero = unpacked(m[".qzeros"], bits, codes.shape[-1])
    groups = (
        m.read(".g_idx").astype(np.intp) if m.config.get("desc_act") or m.get(".g_idx") else None
    )
    # The first format stores each zero point less one.
    return _grouped(m, codes, _COUNTING - (form == "gptq"), zero, groups)


def awq(m: QuantizedWeight) -> Tensor:
    form = str(m.config.get("format") or m.config.get("version", "gemm")).lower()
    if form != "gemm" or m.config["bits"] != 4:
        raise _refuse(f"AWQ's version {quoted(form)} of {quoted(m.config['bits'])} bits")
    codes = unpacked(m[".qweight"], 4, order=_AWQ_ORDER)
    if not m.config.get("zero_point", True):
        raise _refuse("AWQ without zero points")
    return _grouped(m, codes, _COUNTING, unpacked(m[".qzeros"], 4, order=_AWQ_ORDER), None)


def bitsandbytes(m: QuantizedWeight) -> Tensor:
    if m.get(".absmax") is None:
        raise _refuse("the 8 bits of bitsandbytes")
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
    own = m.config.get(m.prefix)
    config = own if isinstance(own, Mapping) else m.config
    bits, size = _whole_numbers(config["bits"], config["group_size"])
    codes, mode = unpacked(m[".weight"], bits), config.get("mode", "affine")
    if mode == "affine":
        return m.scaled(codes, _COUNTING, (size,), scale=m[".scales"], bias=m[".biases"])
    if mode == "mxfp4":
        return m.scaled(codes, _E2M1, (size,), scale=_powers(m[".scales"]))
    raise _refuse(f"MLX's mode {quoted(mode)}")


# quant_method -> how a name that marks a module ends, what is added to the rest to name the weight,
# and the scheme.
_SCHEMES: dict[str, tuple[str, str, Callable[[QuantizedWeight], Tensor]]] = {
    "fp8": ("_scale_inv|_scale", "", fp8),
    "fbgemm_fp8": ("_scale", "", fp8),
    "compressed-tensors": ("_scale", "", compressed_tensors),
    "modelopt": ("_scale", "", modelopt),
    "mxfp4": ("_scales", "", gpt_oss),
    "gptq": (r"\.qweight", ".weight", gptq),
    "awq": (r"\.qweight", ".weight", awq),
    "bitsandbytes": (r"\.absmax|\.SCB", "", bitsandbytes),
    "mlx": (r"\.scales", ".weight", mlx),
}


def quantization_of(config: Config | None) -> Config | None:
    """The part of a config.json that says how the weights are quantised, with its quant_method."""
    for holder in (config, (config or {}).get("text_config")):
        if isinstance(holder, Mapping):
            if isinstance(holder.get("quantization"), Mapping):
                return {"quant_method": "mlx", **holder["quantization"]}
            if isinstance(own := holder.get("quantization_config"), Mapping):
                guess = (
                    "modelopt"
                    if "quant_algo" in own
                    else "bitsandbytes"
                    if "load_in_4bit" in own
                    else None
                )
                return {"quant_method": guess, **own}
    return config if config and "quant_method" in config else None


def dequantize(table: Table, config: Config | None, target: DType) -> Table:
    shown = signs.companions(table)
    if any(name.endswith((".comfy_quant", ".scale_weight")) for name in shown):
        raise _refuse("one of ComfyUI's formats")
    if config is None:
        if shown:
            raise UnsupportedError(
                f"The tensors {listed(shown, 3)} show quantised weights, and no config.json beside "
                "them has a quantization_config to say how. Put one there"
                + advice(", or pass config=.", ".")
            )
        return table
    method = config.get("quant_method")
    if not isinstance(method, str) or method not in _SCHEMES:
        raise _refuse(f"the method {quoted(method)}")
    marker, ending, scheme = _SCHEMES[method]
    changes: dict[str, list[tuple[str, Entry]]] = {}
    for name in shown:
        if found := re.fullmatch(f"(.*?)(?:{marker})", name, re.DOTALL):
            module = QuantizedWeight(table, found[1], found[1] + ending, config, target)
            weight = _applied(scheme, module, table)
            first = max(module.taken, key=lambda own: table[own].tensor.spec.nbytes)
            changes |= {own: [] for own in module.taken}
            changes[first] = [(module.name, table[first].holding(weight))]
    changes |= {name: [] for name in filter(_ACTIVATIONS.search, table)}
    result = table.replace(changes)
    specs = zip(result, result.specs, strict=True)
    left = signs.companions(result) or [
        name
        for name, spec in specs
        if spec.element.family == "float" and spec.element.bits <= 8 < target.bits
    ]
    if left:
        raise UnsupportedError(
            f"The tensors {listed(left, 5)} are quantised in a way that {quoted(method)} does not "
            "explain. Leave them out, or load the checkpoint with the library that made it."
        )
    return result


def _applied(
    scheme: Callable[[QuantizedWeight], Tensor], module: QuantizedWeight, table: Table
) -> Tensor:
    try:
        return module.early.informing(scheme(module))
    except FormatError:
        raise
    except (LayoutError, LookupError, TypeError, ValueError, AttributeError, re.error) as error:
        found = listed(f"{name}: {table[name].tensor.spec}" for name in module.taken)
        detail = f" ({type(error).__name__}: {quoted(str(error))})" if str(error) else ""
        raise FormatError(
            f"The quantised weight {quoted(module.name)} does not fit its config{detail}. Its "
            f"tensors are {found}. Check that config.json belongs to these weights."
        ) from None
