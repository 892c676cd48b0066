"""compressed-tensors is the judge of the bytes, and transformers of the folder."""

import json
import logging
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from servers import Web, serving
from support import W, assert_same, linux_only, peak_mib

import tensorkeep as tk
from tensorkeep._cli import main
from tensorkeep._core.header.dtypes import BY_CODE
from tensorkeep._models.quantizing import arithmetic
from tensorkeep.adapters import quantize

SCHEMES = ["fp8", "fp8-block", "int4", "mxfp4", "nvfp4"]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)
RANDOM = np.random.default_rng(0).normal(0, 0.1, (150, 256)).astype("bfloat16")


def awkward(torch, dtype, columns, is_huge):
    """Rows of each magnitude, with zeros of both signs, subnormals, ties and the largest value."""
    torch.manual_seed(0)
    info = torch.finfo(dtype)
    least, most = np.log2(info.tiny * info.eps) - 1, np.log2(info.max) - 4 if is_huge else 3
    weight = torch.randn(300, columns).double() * 2 ** torch.linspace(least, most, 300)[:, None]
    weight[100:150] = torch.randn(50, columns) * 2 ** torch.empty(50, columns).uniform_(least, most)
    weight[150:160] = torch.randint(-30, 31, (10, columns)) / 4
    weight[160], weight[161], weight[162, ::2] = 0.0, -0.0, -0.0
    if is_huge:
        weight[163, 0], weight[164, -1] = is_huge * info.max, -is_huge * info.max
    return weight.to(dtype)


@each_scheme
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_bytes_are_those_of_compressed_tensors(compressed_tensors, torch, scheme, dtype):
    from sweep_quantized import by_compressed_tensors

    largest = 0.87 if scheme == "mxfp4" else 1  # past that, it turns the whole group into zeros
    for columns, is_huge in [(256, 0), (256, largest), (200 if "fp8" in scheme else 128, 0)]:
        whole = awkward(torch, getattr(torch, dtype), columns, is_huge)
        for weight in (whole, whole[:40], whole[160:162]):
            result = tk.open({"m.weight": weight}).adapt(quantize(scheme, where="m"))
            config = json.loads(result.metadata["quantization_config"])
            expected = by_compressed_tensors(weight, config)
            assert_same(tk.load(result), {f"m.{name}": value for name, value in expected.items()})


@pytest.mark.parametrize("kind", ["fp8", "int4", "mxfp4"])
@pytest.mark.parametrize("code", ["BF16", "F16", "F32"])
def test_the_table_of_codes_agrees_with_plain_rounding(kind, code):
    rng, dtype = np.random.default_rng(0), BY_CODE[code].numpy
    values, scales = (rng.normal(0, size, 200_000).astype(dtype).astype("f4") for size in (9, 1))
    quotients = np.concatenate([values / scales, values / 4])
    with np.errstate(all="ignore"):
        expected = arithmetic.codes_of(kind, quotients.astype(dtype))
        assert_same(arithmetic.look_up(kind, quotients, BY_CODE[code]), expected)


@each_scheme
def test_it_slices_streams_pickles_and_comes_back(scheme, tiny_chunks, dest):
    small = RANDOM[:130, :128]
    result = tk.open(tk.dumps({"m.weight": small, "m.bias": W})).adapt(quantize(scheme, where="m"))
    whole = {name: np.array(result[name]) for name in result}
    for name in [name for name in whole if whole[name].ndim == 2]:
        assert_same(result.sliced(name)[::-3, 1:], whole[name][::-3, 1:])
    tk.save(pickle.loads(pickle.dumps(result)), dest, max_shard_size=5000, checksums=True)
    assert_same(tk.load(dest), whole)
    back = tk.open(tk.as_file(result, checksums=True)).dequantize()
    assert back.metadata == {} and tk.diff(back, tk.open(dest).dequantize()).equal
    error = tk.diff(back, {"m.weight": small}).changed["m.weight"].relative_error
    assert 0.01 < error < (0.04 if "fp8" in scheme else 0.14)


def test_fused_layers_share_a_global_scale():
    weights = {f"a.{n}_proj.weight": RANDOM * 2**i for i, n in enumerate(["q", "k", "v", "o"])}
    result = tk.load(tk.open(weights).adapt(quantize("nvfp4", where="proj")))
    q, k, v, o = (result[f"{name}_global_scale"].item() for name in weights)
    assert q == k == v == 2 * o


def test_a_weight_that_grows_after_its_global_scale_was_taken_raises():
    result = tk.open({"m.weight": (weight := RANDOM.copy())}).adapt(quantize("nvfp4", where="m"))
    weight *= 2
    with pytest.raises(ValueError, match="has changed since"):
        tk.dumps(result)


@pytest.mark.parametrize(
    ("scheme", "weight", "options", "message"),
    [
        ("int3", RANDOM, {}, "must be one of"),
        ("fp8", RANDOM, {"where": None}, "name them with where="),
        ("fp8", RANDOM, {"where": "x"}, "matches no name"),
        ("fp8", RANDOM, {"exclude": "x"}, "matches no name"),
        ("fp8", RANDOM, {"exclude": "m"}, "nothing to quantise"),
        ("fp8", RANDOM, {"group_size": 64}, "Only int4"),
        ("int4", RANDOM[:, :96], {}, "group_size=32"),
        ("mxfp4", np.full((1, 32), 60000, "f2"), {}, "past the range of float16"),
        *[
            (scheme, np.full((1, 128), bad, "f4"), {}, "NaN or an infinity")
            for scheme in SCHEMES
            for bad in (np.nan, -np.inf)
        ],
    ],
)
def test_what_would_be_wrong_raises(scheme, weight, options, message):
    with pytest.raises(ValueError, match=message):
        tk.dumps(tk.open({"m.weight": weight}).adapt(quantize(scheme, **{"where": "m"} | options)))


def test_a_layer_that_the_group_does_not_divide_is_listed(caplog):
    weights = {"a.weight": RANDOM, "b.weight": RANDOM[:, :40]}
    with caplog.at_level(logging.INFO, "tensorkeep"):
        result = tk.open(weights).adapt(quantize("int4", where="weight"))
    assert "b.weight" in result and "does not divide its inputs: ['b.weight']" in caplog.text
    with pytest.raises(ValueError, match="quantised already"):
        result.adapt(quantize("fp8", where="b"))


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8-block", "nvfp4"])
def test_memory_is_constant(scheme, path, tmp_path):
    tk.save({"m.weight": np.broadcast_to(RANDOM[:1, :1], (8192, 24576))}, path)
    code = """
        source, dest, scheme = sys.argv[1:]
        tk.save(tk.open(source).adapt(tk.adapters.quantize(scheme, where="m")), dest)
    """
    assert peak_mib(code, path, tmp_path / "out", scheme) < 160


@pytest.fixture(scope="module")
def sweep(torch, transformers, peft, compressed_tensors):
    import sweep_quantized

    return sweep_quantized


@pytest.mark.parametrize(
    "name",
    ["llama", "phi3", "mixtral", "qwen3_vl_moe", "llama4_text", "llava", "gpt2", "mamba", "t5"],
)
def test_the_folder_computes_what_its_dequantised_weights_do(sweep, name, tmp_path):
    results = sweep.trials(name, tmp_path)
    refused = {"gpt2": SCHEMES, "mixtral": ["fp8-block", "nvfp4"], "t5": SCHEMES[2:]}.get(name, [])
    expected = {scheme: "refused" if scheme in refused else "right" for scheme in SCHEMES}
    assert {scheme: outcome for scheme, (outcome, _) in results.items()} == expected, results


@pytest.fixture
def base(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep.save_base("deepseek_v3", "base")
    return "base"


@pytest.mark.filterwarnings("ignore:::peft")
def test_the_command_composes_and_says_what_it_did(sweep, base, capsys, peft, torch, fsspec):
    model = sweep.sweep.auto("CausalLM").from_pretrained(base)
    options = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
    peft.get_peft_model(model, options).save_pretrained("lora")
    changes = "--average --lora lora --exclude layers[.]0 --renumber --cast bfloat16 --copy-files"
    assert main(f"convert base base plain {changes}".split()) == 0
    assert main(f"convert base base out {changes} --quantize int4:32 --keep-plain q_a".split()) == 0
    said = capsys.readouterr().out
    assert "goes from" in said and "since it was excluded: 'model.layers.0.self_attn.q_a" in said
    assert sweep.judged("deepseek_v3", Path("out"))[0] == "right"
    again = tk.open("plain").adapt(quantize("int4", group_size=32, exclude="q_a"))
    assert tk.diff("out", again).equal and tk.open("out").metadata == {"format": "pt"}
    tk.save_pretrained(again, "memory://quantized/m", files_from="plain", max_shard_size="99KB")
    assert tk.diff("out", "memory://quantized/m").equal
    assert main(["diff", "out", "plain", "--json"]) == 1
    errors = [c["relative_error"] for c in json.loads(capsys.readouterr().out)["changed"].values()]
    assert errors and all(0.03 < error < 0.15 for error in errors)
    assert main(["convert", "out", "back", "--dequantize", "--copy-files"]) == 0
    assert json.loads(Path("back/config.json").read_text()) == json.loads(
        Path("plain/config.json").read_text()
    )


def test_a_url_and_a_pytorch_file_give_the_same(sweep, base, torch, fsspec, aiohttp):
    assert main(["convert", base, "out", "--quantize", "fp8", "--copy-files"]) == 0
    with serving(Web) as server:
        server.files.update({file.name: file.read_bytes() for file in Path(base).iterdir()})
        remote = tk.open(f"{server.url}/model.safetensors")
        assert tk.diff("out", remote.adapt(quantize("fp8"))).equal
    torch.save(tk.load(base, framework="torch", mode="copy"), "base/pytorch_model.bin")
    assert tk.diff("out", tk.open("base/pytorch_model.bin").adapt(quantize("fp8"))).equal


def test_a_refusal_leaves_no_folder(sweep, base, capsys):
    assert main(["convert", base, "done", "--quantize", "fp8", "--copy-files"]) == 0
    name = "model.layers.1.self_attn.o_proj.weight"
    tk.update(base, {name: tk.load(base)[name] * np.float32("inf")})
    for line, message in [
        ("done out --quantize fp8", "quantised already"),
        ("base out --quantize fp8 --keep-plain nothing", "matches no name"),
        ("base out --quantize fp8", "NaN or an infinity"),
        ("base out --quantize int4:32 --keep-plain experts", "drops experts"),
    ]:
        assert main(["convert", *line.split(), "--copy-files"]) == 2
        assert message in " ".join(capsys.readouterr().err.split()) and not os.path.exists("out")
    with pytest.raises(ValueError, match=r"cannot load 'model\.embed_tokens\.weight' quantised"):
        tk.open(base).adapt(quantize("fp8", where="embed"))
