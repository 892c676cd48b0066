"""Each scheme against the package that judges it, on random weights."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from support import DTYPES, W, assert_same, linux_only, peak_mib, random_array, torch_to_numpy

import tensorkeep as tk
from tensorkeep._cli import main

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def check(tensors, config, expected, name="m.weight", **tolerance):
    """Whole, saved, sliced, transposed and in another process, it is `expected`."""
    if not isinstance(expected, np.ndarray):
        expected = torch_to_numpy(expected)
    source = tk.open(tk.dumps(tensors | {"other": W}), mode="copy")
    checkpoint = pickle.loads(pickle.dumps(source.dequantize(expected.dtype, config=config)))
    assert sorted(checkpoint) == [name, "other"]
    assert tk.diff({name: expected, "other": W}, tk.dumps(checkpoint), **tolerance).equal
    whole = checkpoint[name]
    for index in (np.s_[3:], np.s_[..., 5::7, :2:-3], np.s_[1, ..., 33:35], np.s_[:0]):
        assert_same(checkpoint.sliced(name)[index], whole[index])
    assert_same(checkpoint.transpose(name)[name], whole.T)


def quantized(torch, shape, form, dtype="bfloat16", **weights):
    """A module as compressed-tensors stores it, its config, and what that package makes of it."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.lifecycle.initialize import (
        initialize_module_for_quantization,
    )

    torch.manual_seed(0)
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    module = torch.nn.Linear(*shape[::-1], bias=False, dtype=getattr(torch, dtype))
    initialize_module_for_quantization(module, scheme)
    state = {name: value.detach() for name, value in module.state_dict().items()}
    state["weight"] = state["weight"] * 100
    scale = torch.rand(state["weight_scale"].shape) + 0.25
    state["weight_scale"] = (scale.log2().round().exp2() if "mx" in form else scale).to(
        state["weight"].dtype
    )
    if "weight_global_scale" in state:
        state["weight_global_scale"] = torch.tensor([1.7])
    if "weight_zero_point" in state:
        zero = state["weight_zero_point"]
        state["weight_zero_point"] = (
            torch.randint(-2, 2, zero.shape) * (not weights.get("symmetric", True))
        ).to(zero.dtype)
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    group = json.loads(scheme.model_dump_json())
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"g": group}}
    tensors = {f"m.{name}": value for name, value in stored.items()}
    return tensors, {"quantization_config": config}, compressor.decompress(stored, scheme)["weight"]


FP8, GROUPS = {"num_bits": 8, "type": "float"}, {"strategy": "group", "group_size": 32}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


@pytest.mark.parametrize(
    ("form", "weights"),
    [
        ("float-quantized", FP8 | {"strategy": "tensor"}),
        ("float-quantized", FP8 | {"strategy": "channel"}),
        ("float-quantized", FP8 | {"strategy": "block", "block_structure": [32, 64]}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("int-quantized", {"num_bits": 8} | GROUPS),
        *[("pack-quantized", {"num_bits": bits} | GROUPS) for bits in (2, 3, 4, 8)],
        *[("pack-quantized", {"num_bits": bits, "symmetric": False} | GROUPS) for bits in (3, 4)],
        ("pack-quantized", {"num_bits": 4, "strategy": "channel", "symmetric": False}),
        ("pack-quantized", {"num_bits": 4, "strategy": "tensor", "symmetric": False}),
        ("nvfp4-pack-quantized", NVFP4),
        ("mxfp4-pack-quantized", {"num_bits": 4, "type": "float"} | GROUPS),
        ("mxfp8-quantized", FP8 | GROUPS),
    ],
    ids=str,
)
def test_compressed_tensors(torch, compressed_tensors, form, weights):
    if "mx" in form:
        weights = weights | {"scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
    check(*quantized(torch, (70, 96), form, **weights))


def test_modelopts_nvfp4(torch, compressed_tensors):
    from compressed_tensors.entrypoints.convert import ModelOptNvfp4Converter

    tensors, config, _ = quantized(torch, (70, 96), "nvfp4-pack-quantized", **NVFP4)
    theirs = {"m.weight": tensors["m.weight_packed"], "m.weight_scale": tensors["m.weight_scale"]}
    theirs |= {"m.weight_scale_2": torch.tensor(0.25), "m.input_scale": torch.tensor(2.0)}
    converted = ModelOptNvfp4Converter(targets=["m"]).process(dict(theirs))
    expected = tk.open(converted).dequantize(config=config)["m.weight"]
    check(theirs, {"quantization_config": {"quant_algo": "NVFP4"}}, expected)


@pytest.mark.parametrize("shape", [(300, 200), (100, 300), (2000, 1500)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_block_fp8_with_partial_blocks(torch, compressed_tensors, shape, dtype):
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer

    scale = torch.rand([-(-n // 128) for n in shape])
    tensors = {"m.weight": torch.randn(shape).to(torch.float8_e4m3fn), "m.weight_scale_inv": scale}
    expected = FP8BlockDequantizer(dtype=getattr(torch, dtype)).process(dict(tensors))["m.weight"]
    check(tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]}, expected)


@pytest.mark.parametrize("kind", ["experts", "exponents", "fp4", "whole", "channel"])
def test_the_other_forms_of_fp8(torch, transformers, kind):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = torch.randn(4, 64, 128).to(torch.float8_e4m3fn)
    exponents = torch.randint(120, 130, (64, 8), dtype=torch.uint8)
    codes, scale = {
        "experts": (codes, torch.rand(4, 2, 4)),
        "exponents": (codes[0], exponents[:2, :4]),
        "fp4": (codes[0].view(torch.int8), exponents.view(torch.float8_e8m0fnu)),
        "whole": (codes[0], torch.tensor(0.3)),
        "channel": (codes[0], torch.rand(64, 1)),
    }[kind]
    expected = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.bfloat16)
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    check({"m.weight": codes, "m.weight_scale_inv": scale}, config, expected)


def test_gpt_oss(torch, transformers):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (4, 40, 3, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (4, 40, 3), dtype=torch.uint8)
    tensors = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    check(
        tensors, {"quant_method": "mxfp4"}, convert_moe_packed_tensors(blocks, scales), "down_proj"
    )


def words(torch, shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("kind", ["plain", "reordered", "one group", "gptq_v2"])
def test_gptq(torch, auto_round, bits, kind):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    size = -1 if kind == "one group" else 32
    judge = qlinear_torch if kind == "gptq_v2" else qlinear_torch_zp
    layer = judge.QuantLinear(bits, size, 96, 64, False, g_idx=kind == "reordered")
    layer.qweight, layer.qzeros = (
        words(torch, layer.qweight.shape),
        words(torch, layer.qzeros.shape),
    )
    if kind != "gptq_v2":  # the judge reads the highest code as a zero point that no writer has
        codes = np.unpackbits(layer.qzeros.numpy().view("u1"), 1, bitorder="little")
        codes = codes.reshape(len(codes), -1, bits)
        codes[codes.all(-1), 0] = 0
        packed = np.packbits(codes.reshape(len(codes), -1), 1, bitorder="little")
        layer.qzeros = torch.from_numpy(packed.view("i4"))
    layer.scales = torch.rand(layer.scales.shape).half()
    if kind == "reordered":
        layer.g_idx = layer.g_idx[torch.randperm(96)]
    config = {"quant_method": "gptq", "bits": bits, "group_size": size}
    config["checkpoint_format"] = "gptq_v2" if kind == "gptq_v2" else "gptq"
    check(
        {f"m.{k}": v for k, v in layer.state_dict().items()}, config, layer(torch.eye(96)).T.half()
    )


def test_awq(torch, compressed_tensors):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    tensors = {"m.qweight": words(torch, (96, 5)), "m.qzeros": words(torch, (3, 5))}
    tensors["m.scales"] = torch.rand(3, 40).half()
    converter = AutoAWQConverter(group_size=32)
    converted = {name[2:]: value for name, value in converter.process(dict(tensors)).items()}
    [scheme] = converter.update_config(None).config_groups.values()
    judge = BaseCompressor.get_value_from_registry("pack-quantized")
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    check(tensors, config, judge.decompress(converted, scheme)["weight"])


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("nested", "storage"), [(False, "uint8"), (True, "uint8"), (True, "bfloat16")]
)
def test_bitsandbytes(torch, bitsandbytes, kind, nested, storage):
    functions = bitsandbytes.functional
    shape = (301, 77) if storage == "uint8" else (300, 76)
    options = {
        "quant_type": kind,
        "compress_statistics": nested,
        "quant_storage": getattr(torch, storage),
    }
    packed, state = functions.quantize_4bit(torch.randn(shape), **options)
    tensors = {f"m.weight.{name}": value for name, value in state.as_dict(packed=True).items()}
    expected = functions.dequantize_4bit(packed, state).reshape(shape)
    check(tensors | {"m.weight": packed}, {"quant_method": "bitsandbytes"}, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("mode", "bits"), [*[("affine", n) for n in (2, 3, 4, 5, 6, 8)], ("mxfp4", 4)]
)
def test_mlx(mlx, mode, bits):
    settings = {"group_size": 32, "bits": bits, "mode": mode}
    parts = mlx.quantize(mlx.random.normal((2, 40, 96)), **settings)
    expected = np.array(mlx.dequantize(*parts, **settings, dtype=mlx.float32))
    tensors = dict(zip(["m.weight", "m.scales", "m.biases"], map(np.array, parts), strict=False))
    config = {"quantization": {"group_size": 64, "bits": 4, "m": settings}}
    check(tensors, config, expected, atol=1e-6)


def test_a_real_model_is_quantised_dequantised_and_loaded(
    torch, transformers, bitsandbytes, published, tmp_path
):
    load = transformers.AutoModelForCausalLM.from_pretrained
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    folder = published("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = load(folder, quantization_config=config, device_map="cpu", dtype=torch.float32)
    model.save_pretrained(tmp_path / "nf4")
    arguments = [str(tmp_path / "nf4"), str(tmp_path / "plain"), "--dequantize", "float32"]
    assert main(["convert", *arguments, "--copy-files"]) == 0
    ours, theirs = load(tmp_path / "plain"), model.dequantize(torch.float32)
    assert not hasattr(ours.config, "quantization_config")
    assert tk.diff(ours.state_dict(), theirs.state_dict(), rtol=1e-6).equal
    tokens = torch.tensor([[504, 3575, 282, 4649, 314]])
    assert torch.allclose(ours(tokens).logits, theirs(tokens).logits, atol=1e-3)


BLOCKS = {"quant_method": "fp8", "weight_block_size": [64, 64]}


def block_fp8(scale=1.0):
    codes = random_array(np.random.default_rng(0), "F8_E4M3", (100, 130))
    return {"m.weight": codes, "m.weight_scale_inv": np.full((2, 3), scale, "f4")}


def test_the_tables_agree_with_plain_arithmetic(monkeypatch):
    rng = np.random.default_rng(1)
    for dtype in ("bfloat16", "float32", "float64"):
        tensors = block_fp8() | {"m.weight_scale_inv": rng.random((2, 3), "f4")}
        scales = np.kron(tensors["m.weight_scale_inv"], np.ones((64, 64), "f4"))[:100, :130]
        expected = (tensors["m.weight"].astype("f4") * scales).astype(dtype)
        for least in (1, 1 << 40):
            monkeypatch.setattr("tensorkeep._core.quantized.operations._WORTH_A_TABLE", least)
            check(tensors, BLOCKS, expected)


def test_only_a_value_that_is_there_can_overflow():
    with pytest.raises(ValueError, match=r"'m\.weight' holds .* float16"):
        tk.load(tk.open(block_fp8(1000)).dequantize("float16", config=BLOCKS))
    small = block_fp8(1000) | {"m.weight": np.ones((100, 130), DTYPES["F8_E4M3"])}
    assert (tk.open(small).dequantize("float16", config=BLOCKS)["m.weight"] == 1000).all()


@pytest.mark.parametrize(
    ("extra", "config", "error", "message"),
    [
        ({}, None, tk.UnsupportedError, r"no config\.json"),
        ({}, {"quant_method": "hqq"}, tk.UnsupportedError, "'hqq'"),
        ({}, {"quant_method": "gptq"}, tk.UnsupportedError, "'gptq' does not explain"),
        ({}, BLOCKS | {"weight_block_size": [128, 128]}, tk.FormatError, r"F32 \[2, 3\]"),
        ({}, {"quant_method": "fp8"}, tk.FormatError, "does not fit its config"),
        ({"n.weight": W.astype(DTYPES["F8_E4M3"])}, BLOCKS, tk.UnsupportedError, r"'n\.weight'"),
        ({"m.comfy_quant": np.zeros(2, "u1")}, BLOCKS, tk.UnsupportedError, "ComfyUI"),
    ],
)
def test_what_is_not_known_is_refused_by_name(extra, config, error, message):
    with pytest.raises(error, match=message):
        tk.open(block_fp8() | extra).dequantize(config=config)


def test_the_config_is_read_from_beside_the_source(tmp_path):
    tk.save(block_fp8(), tmp_path, max_shard_size=100)
    config = {"text_config": {"quantization_config": BLOCKS}, "limit": float("inf")}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    checkpoint = pickle.loads(pickle.dumps(tk.open(tmp_path).select("m")))
    assert checkpoint.dequantize().infos["m.weight"].code == "BF16"
    assert list(tk.open({"w": W}).dequantize()) == ["w"]


def test_other_arithmetic_points_here():
    checkpoint = tk.open(block_fp8())
    assert tk.diff(checkpoint.cast("bfloat16").select("weight"), checkpoint.select("weight")).equal
    with pytest.raises(ValueError, match=r"weight_scale_inv.*dequantize\(\)"):
        checkpoint.cast("bfloat16", where="")
    packed = {"m.qweight": np.ones((2, 2), "i4"), "m.scales": W, "m.bias": W, "n": np.arange(2)}
    infos = tk.open(packed).cast("float16", ints="int16").infos
    assert [info.code for info in infos.values()] == ["I32", "F32", "F16", "I16"]
    with pytest.raises(ValueError, match=r"dequantize\(\)"):
        tk.combine(np.add, checkpoint, checkpoint)
    adapter = tk.adapters.lora({"m.lora_A.weight": W, "m.lora_B.weight": W.T})
    with pytest.raises(ValueError, match=r"dequantize\(\)"):
        checkpoint.adapt(adapter)


@linux_only
@pytest.mark.slow
def test_a_weight_that_is_stored_transposed_streams(tmp_path):
    code = """
        import os; os.chdir(sys.argv[1])
        def lazy(dtype, rows, columns):
            parts = lambda: (np.ones((8, columns), dtype) for _ in range(rows // 8))
            return tk.Lazy(dtype, (rows, columns), parts)
        tk.save({"m.qweight": lazy("i4", 2048, 10240), "m.qzeros": lazy("i4", 128, 1280),
                 "m.scales": lazy("f2", 128, 10240)}, "q")
        config = {"quant_method": "gptq", "bits": 4, "group_size": 128}
        tk.save(tk.open("q").dequantize(config=config), os.devnull)
    """
    assert peak_mib(code, tmp_path) < 110


@pytest.mark.parametrize("block", [(128, 128), (48, 100), (1, 2100), (300, 2100)])
def test_tables_give_what_arithmetic_does(block):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 256, (300, 2100), "u1").view(ml_dtypes.float8_e4m3fn)
    scale = rng.random((-(-300 // block[0]), -(-2100 // block[1])), "f4")
    spread = scale.repeat(block[0], 0).repeat(block[1], 1)[:300, :2100]
    with np.errstate(invalid="ignore"):
        expected = (codes.astype("f4") * spread).astype(ml_dtypes.bfloat16).astype("f4")
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": list(block)}}
    plain = tk.open({"a.weight": codes, "a.weight_scale_inv": scale}).dequantize(config=config)
    for index in (np.s_[:], np.s_[37:291, 90:1500], np.s_[::-3, 5::2], np.s_[:, 7], np.s_[299]):
        np.testing.assert_array_equal(plain.sliced("a.weight")[index].astype("f4"), expected[index])


def plain(tensors, **config):
    return tk.load(tk.open(tensors).dequantize("float32", config=config))


@pytest.mark.parametrize(("form", "expected"), [("gptq", [3, -5]), ("gptq_v2", [-12, -4])])
def test_gptqs_first_format_stores_a_zero_point_of_0_as_the_highest_code(form, expected):
    tensors = {
        "m.qweight": np.full((1, 8), 0x33333333, "i4"),
        "m.qzeros": np.array([[0x7777777F]], "i4"),
        "m.scales": np.ones((1, 8), "f2"),
    }
    result = plain(tensors, quant_method="gptq", bits=4, group_size=8, checkpoint_format=form)
    assert result["m.weight"][:2, 0].tolist() == expected


CODES = (np.arange(2 * 4 * 64).reshape(2, 4, 64) % 7).astype(DTYPES["F8_E4M3"])


@pytest.mark.parametrize(
    ("weight", "scale", "shape", "spread", "config"),
    [
        ("m.weight", "m.scale", (2, 2), (2, 32), {"weight_block_size": [2, 32]}),
        ("m.weight", "m.qscale_weight", (), (1, 1), {}),
        ("m.weight", "m.weight_scale", (4,), (1, 64), {}),
        ("m.weight", "m.weight_scale_inv", (4, 2), (1, 32), {"quant_method": "mxfp8"}),
        ("x", "x_scale_inv", (2, 1, 1), (1, 1, 1), {}),
        ("x", "x_scale", (2, 1, 64), (1, 1, 1), {"quant_method": "fbgemm_fp8"}),
        ("x", "x_scale", (2, 4), (1, 1, 64), {}),
    ],
)
def test_each_spelling_and_shape_of_an_fp8_scale(weight, scale, shape, spread, config):
    codes = CODES if weight == "x" else CODES[0]
    scales = np.exp2(np.arange(int(np.prod(shape))) % 5 - 2).reshape(shape).astype("f4")
    grid = scales.reshape(*shape, *[1] * (codes.ndim - len(shape)))
    expected = codes.astype("f4") * np.kron(grid, np.ones(spread, "f4"))
    stored = scales.astype(DTYPES["F8_E8M0"]) if scale == "m.scale" else scales
    config = {"llm_config": {"quantization_config": {"quant_method": "fp8"} | config}}
    assert_same(plain({weight: codes, scale: stored}, **config), {weight: expected})


def test_only_the_scales_of_activations_are_dropped():
    one, gains = np.ones((), "f4"), np.linspace(1, 2, 8, dtype="f4")
    tensors = {"m.weight": CODES[0], "m.weight_scale": one, "m.input_scale": one}
    real = {"attn.q_scale": gains, "attn.k_scale": one, "norm.output_scale": one}
    assert list(plain(tensors | real, quant_method="fp8")) == ["m.weight", *real]
    kept = plain(tensors | real, quant_method="fp8", kv_cache_scheme={"num_bits": 8})
    assert list(kept) == ["m.weight", "attn.q_scale", "norm.output_scale"]
    assert_same(plain(real, quant_method="gptq"), real)


def test_awqs_activation_scales_are_folded_into_the_next_layer():
    def module(name, inputs):
        return {
            f"{name}.qweight": np.full((inputs, 1), 0x33333333, "i4"),
            f"{name}.qzeros": np.zeros((inputs // 8, 1), "i4"),
            f"{name}.scales": np.ones((inputs // 8, 8), "f2"),
        }

    config = {"quant_method": "awq", "bits": 4, "group_size": 8}
    divisor = {"mlp.act.scales": np.arange(1, 17, dtype="f2")}
    tensors = module("mlp.up", 8) | module("mlp.down", 16) | divisor
    expected = {
        "mlp.up.weight": np.full((8, 8), 3, "f2"),
        "mlp.down.weight": np.tile(3 / np.arange(1, 17, dtype="f4"), (8, 1)).astype("f2"),
    }
    assert_same(tk.open(tensors).dequantize("float16", config=config), expected)
    with pytest.raises(tk.UnsupportedError, match="which layer comes after"):
        plain(tensors | module("mlp.up", 16), **config)


def compressed(form, **more):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 16}}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"g": group},
    } | more


PACKED = {"m.weight_packed": np.zeros((2, 16), "u1"), "m.weight_scale": CODES[0, :2, :2]}


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"w": W}, compressed("dense", sparsity_config={"format": "sparse-24"}), "sparse-24"),
        ({"w": W}, compressed("dense", transform_config={"a": 1}), "rotate"),
        ({"w": W}, {"compression_config": {"sparsity_config": {"format": "bitmask"}}}, "bitmask"),
        ({"w": W}, {"quant_method": "gptq", "is_marlin_format": True}, "marlin"),
        ({"w": W}, {"quant_method": "gptq", "format": "bitblas"}, "bitblas"),
        ({"w": W}, {"quant_method": "awq", "bits": 4, "version": "gemv"}, "gemv"),
        (
            {"m.weight": np.ones((2, 2), "i1")},
            {"quant_method": "fp8"},
            r"'m\.weight' are quantised",
        ),
        ({"m.compressed": W, "m.bitmask": np.ones((2, 1), "u1")}, None, "bitmask"),
        (
            {"x.blocks": np.ones((1, 2, 1, 16), "u1"), "x.scales": np.ones((1, 2, 1), "u1")},
            None,
            "x",
        ),
        (PACKED, compressed("marlin-24"), "marlin-24"),
    ],
)
def test_a_compressed_model_never_passes_as_plain(tensors, config, message):
    with pytest.raises(tk.UnsupportedError, match=message):
        tk.open(tensors).dequantize(config=config)


def test_a_global_scale_must_be_one_number():
    with pytest.raises(tk.FormatError, match="does not fit its config"):
        plain(
            PACKED | {"m.weight_global_scale": np.ones(2, "f4")},
            **compressed("nvfp4-pack-quantized"),
        )


def test_packed_zero_points_of_experts_run_down_each_column(torch, compressed_tensors):
    weights = {
        "num_bits": 4,
        "type": "int",
        "strategy": "group",
        "group_size": 32,
        "symmetric": False,
    }
    tensors, config, expected = quantized(torch, (16, 64), "pack-quantized", "float32", **weights)
    experts = {name: torch.stack([value] * 2) for name, value in tensors.items()}
    experts["m.weight_shape"] = torch.tensor([2, 16, 64])
    assert_same(plain(experts, **config)["m.weight"], torch.stack([expected] * 2))


def test_modelopts_own_config_file_is_read(tmp_path):
    tk.save({"w": W}, tmp_path, stem="model")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(tk.UnsupportedError, match="ModelOpt's 'W4A8_AWQ'"):
        tk.open(tmp_path).dequantize()


def test_a_cast_to_8_bits_says_that_it_does_not_quantise():
    with pytest.warns(tk.TensorkeepWarning, match="does not quantise"):
        tk.open({"w": W}).cast("float8_e4m3fn")


@pytest.mark.parametrize(
    ("tensors", "config"),
    [
        (
            {"x_blocks": np.ones((1, 2, 1, 2, 8), "u1"), "x_scales": np.ones((1, 2, 1), "u1")},
            "mxfp4",
        ),
        ({"m.weight": np.ones(4, "float8_e4m3fn"), "m.weight_scale": np.ones((), "f4")}, "fp8"),
    ],
)
def test_a_weight_with_too_many_or_too_few_axes_is_refused(tensors, config):
    with pytest.raises(tk.Error, match=r"does not (fit|explain)"):
        plain(tensors, quant_method=config)


def test_an_empty_weight_with_a_scale_is_refused():
    form = "int-quantized"
    tensors = {"m.weight": np.ones((0, 4), "i1"), "m.weight_scale": np.ones((), "f4")}
    groups = {"g": {"targets": ["Linear"], "weights": {"num_bits": 8}}}
    with pytest.raises(tk.FormatError, match="does not fit its config"):
        plain(tensors, quant_method="compressed-tensors", format=form, config_groups=groups)


def test_an_unknown_mode_of_mlx_is_refused():
    tensors = {"m.weight": np.ones((2, 4), "u4"), "m.scales": np.ones((2, 1), "u1")}
    with pytest.raises(tk.UnsupportedError, match="mode 'binary'"):
        plain(tensors, quant_method="mlx", bits=4, group_size=32, mode="binary")


def test_an_old_bitsandbytes_config_is_known_by_its_keys():
    from tensorkeep._core.quantized.dequantize import quantization_of

    for keys, method in [({"load_in_4bit": True}, "bitsandbytes"), ({"bits": 4}, None)]:
        assert quantization_of({"quantization_config": keys})["quant_method"] == method
