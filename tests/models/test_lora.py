"""peft and diffusers are the judges."""

import copy
import json
import pickle
import sys

import numpy as np
import pytest
from support import W, assert_same, linux_only, peak_mib

import tensorkeep as tk
from tensorkeep._cli import main
from tensorkeep._models.lora.adapter import lora

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def trained(torch, peft, model, folder, **config):
    """Saves an adapter with random values, and gives the model with it."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **config}))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder)
    return model.eval()


def assert_agrees(ours, model, **tolerance):
    expected = tk.open(model.state_dict()).select(where=lambda name, _: name in ours)
    result = tk.diff(tk.dumps(pickle.loads(pickle.dumps(ours))), expected, **tolerance)
    assert result.equal, result


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["c_attn", "c_proj"], "use_rslora": True},
        {
            "target_modules": ["c_attn", "c_proj", "wpe"],
            "rank_pattern": {r"h\.1\..*c_attn": 2, "mlp.c_proj": 7},
            "alpha_pattern": {"attn.c_proj": 20},
            "modules_to_save": ["ln_f"],
            "bias": "lora_only",
        },
        {"target_modules": ["c_attn", "c_proj", "wpe"], "use_dora": True},
        {"target_modules": ["c_fc"], "lora_bias": True},
    ],
    ids=["rslora", "patterns", "dora", "bias"],
)
def test_a_published_model_agrees_with_merge_and_unload(
    torch, transformers, peft, published, tmp_path, config
):
    folder = published("distilbert/distilgpt2")
    model = trained(
        torch, peft, transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path, **config
    )
    base = tk.open(folder).select(exclude=r"\.attn\.bias$")  # a mask that old releases saved
    assert_agrees(base.adapt(lora(tmp_path)), model.merge_and_unload(), atol=2e-6, rtol=1e-5)


def test_convert_gives_a_folder_that_loads_as_it_is(
    torch, transformers, peft, published, tmp_path, capsys
):
    load = transformers.AutoModelForCausalLM.from_pretrained
    folder = published("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}
    model = trained(torch, peft, load(folder), tmp_path / "adapter", **config).merge_and_unload()
    arguments = [str(folder), str(tmp_path / "out"), "--lora", f"{tmp_path / 'adapter'}:1.0"]
    assert main(["convert", *arguments, "--copy-files"]) == 0
    assert "warning: The adapter unties" in capsys.readouterr().err
    ours = load(tmp_path / "out")
    assert ours.config.tie_word_embeddings is False
    result = tk.diff(ours.state_dict(), model.state_dict(), rtol=2**-7, atol=1e-7)
    assert result.equal
    # One step of bfloat16 apart, where the order of a float32 sum decides the rounding.
    assert (
        sum(c.count for c in tk.diff(ours.state_dict(), model.state_dict()).changed.values()) < 3000
    )


@pytest.mark.parametrize("dora", [False, True])
def test_convolutions_embeddings_and_slices(torch, peft, tmp_path, dora):
    nn = torch.nn
    layers = {
        "one": nn.Conv1d(3, 5, 2),
        "two": nn.Conv2d(4, 6, (3, 2)),
        "point": nn.Conv2d(4, 4, 1),
    }
    layers |= {
        "three": nn.Conv3d(2, 3, 2),
        "table": nn.Embedding(3000, 700),
        "wide": nn.Linear(1500, 1500),
    }
    base = nn.Sequential(nn.ModuleDict(layers))
    model = trained(
        torch, peft, copy.deepcopy(base), tmp_path, target_modules=list(layers), use_dora=dora
    )
    ours = tk.open(tk.dumps(base.state_dict())).adapt(lora(tmp_path))
    assert_agrees(ours, model.merge_and_unload(), atol=2e-6, rtol=1e-5)
    for name in ours.select("weight"):
        assert np.allclose(ours.sliced(name)[::-2, 1:], ours[name][::-2, 1:], atol=1e-6)


def test_a_head_among_the_targets_does_not_mislead_about_square_layers(
    torch, transformers, peft, tmp_path
):
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=50)
    base = transformers.GPT2LMHeadModel(config)
    model = trained(
        torch, peft, copy.deepcopy(base), tmp_path, target_modules=["c_proj", "lm_head"]
    )
    assert json.loads((tmp_path / "adapter_config.json").read_text())["fan_in_fan_out"] is False
    with pytest.warns(tk.TensorkeepWarning, match="unties"):
        ours = tk.open(base.state_dict()).adapt(lora(tmp_path))
    config.tie_word_embeddings = False
    tk.load_into(merged := transformers.GPT2LMHeadModel(config).eval(), ours)
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.allclose(merged(tokens).logits, model(tokens).logits, atol=1e-5)


@pytest.mark.parametrize("kind", ["diffusers", "kohya"])
def test_diffusers_and_kohya_files_agree_with_fuse_lora(torch, diffusers, peft, tmp_path, kind):
    from diffusers.loaders import StableDiffusionLoraLoaderMixin as Loader

    torch.manual_seed(0)
    sizes = {"block_out_channels": (32, 32), "layers_per_block": 1, "cross_attention_dim": 8}
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
    blocks["up_block_types"] = ("UpBlock2D", "CrossAttnUpBlock2D")
    unet = diffusers.UNet2DConditionModel(**sizes, **blocks)
    base, tensors = tk.dumps(unet.state_dict()), {}
    for name, module in unet.named_modules():
        if name.endswith(("attn2.to_k", "attn1.to_out.0", "proj_in", "conv1")):
            outputs, *inputs = module.weight.shape
            down, up = torch.randn(2, *inputs), torch.randn(outputs, 2, *[1] * (len(inputs) - 1))
            flat = f"lora_unet_{name.replace('.', '_')}"
            if kind == "kohya":
                tensors |= {f"{flat}.lora_down.weight": down, f"{flat}.lora_up.weight": up}
                tensors[f"{flat}.alpha"] = torch.tensor(3.0)
            else:
                tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    path = tmp_path / "pytorch_lora_weights.safetensors"
    if kind == "kohya":
        tk.save(tensors, path, metadata={"format": "pt"})
    else:
        targets = sorted({name.split(".lora_")[0] for name in tensors})
        settings = peft.LoraConfig(r=2, lora_alpha=5, target_modules=targets).to_dict()
        Loader.save_lora_weights(tmp_path, tensors, unet_lora_adapter_metadata=settings)
    state, alphas, metadata = Loader.lora_state_dict(str(path), return_lora_metadata=True)
    Loader.load_lora_into_unet(state, alphas, unet, metadata=metadata)
    unet.fuse_lora(lora_scale=0.7)
    unet.unload_lora()
    ours = tk.open(base).adapt(lora(path, scale=0.7))
    assert not tk.diff(ours, base).equal
    assert_agrees(ours, unet, atol=1e-5)


PAIR = {"m.lora_A.weight": W[:1], "m.lora_B.weight": np.array([[1], [2]], "f4")}


def test_the_sum_by_hand():
    merged = tk.open({"model.m.weight": W, "b": W.copy()}).adapt(lora(PAIR, scale=2))
    assert_same(merged, {"model.m.weight": np.array([[0, 3, 6], [3, 8, 13]], "f4"), "b": W})


def test_a_tie_is_neither_changed_nor_missed_in_silence():
    with pytest.warns(tk.TensorkeepWarning, match=r"unties 'm\.weight', 'head\.weight'"):
        merged = tk.open({"m.weight": W, "head.weight": W}).adapt(lora(PAIR))
    assert_same(merged["head.weight"], W)
    pair = {name.replace("m.", "wte."): value for name, value in PAIR.items()}
    with pytest.raises(ValueError, match=r"may tie.*tie\('lm_head.weight', 'wte.weight'\)"):
        tk.open({"wte.weight": W}).adapt(lora(pair))
    with pytest.warns(tk.TensorkeepWarning, match="unties"):
        merged = tk.open({"wte.weight": W}).tie("lm_head.weight", "wte.weight").adapt(lora(pair))
    assert_same(merged, {"wte.weight": W + DELTA, "lm_head.weight": W})


@pytest.mark.parametrize(
    ("adapter", "error", "message"),
    [
        (PAIR | {"x.lora_A.weight": W, "x.lora_B.weight": W, "y": W}, ValueError, "3 of.*'y', 'x"),
        (PAIR | {"n.lora_A.weight": W}, ValueError, r"no place.*'n\.lora_A"),
        (PAIR | {"m.lora_A.weight": W[:1, :2]}, ValueError, "do not fit"),
        (PAIR | {f"unet.{k}": v for k, v in PAIR.items()}, ValueError, "of their own"),
        (PAIR | {"m.dora_scale": W}, tk.UnsupportedError, "dora_scale"),
        ({"m.hada_w1_a": W}, tk.UnsupportedError, "hada_w1_a"),
        ({"m.weight": W}, tk.FormatError, "No pair"),
        ({f"base_model.model.{k}": v for k, v in PAIR.items()}, tk.FormatError, "adapter_config"),
    ],
)
def test_what_cannot_be_merged_is_named(adapter, error, message):
    with pytest.raises(error, match=message):
        tk.open({"m.weight": W}).adapt(lora(adapter))


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "LOHA"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 1]]},
        {"r": 2},
    ],
)
def test_a_config_that_changes_the_meaning_is_refused(tmp_path, setting):
    tk.save({f"base_model.model.{k}": v for k, v in PAIR.items()}, tmp_path, stem="adapter_model")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 1} | setting))
    with pytest.raises(tk.Error, match="rank" if "r" in setting else next(iter(setting))):
        lora(tmp_path)


def test_a_bias_is_scaled_as_its_weight_is():
    adapter = PAIR | {"m.lora_B.bias": np.array([1, 2], "f4"), "m.alpha": np.array(3.0)}
    merged = tk.open({"m.weight": W, "m.bias": np.ones(2, "f4")}).adapt(lora(adapter, scale=0.5))
    assert merged["m.bias"].tolist() == [2.5, 4]
    assert merged["m.weight"].tolist() == [[0, 2.5, 5], [3, 7, 11]]


def peft_folder(folder, tensors, **config):
    tensors = {f"base_model.model.{name}": value for name, value in tensors.items()}
    tk.save(tensors, folder, stem="adapter_model", dedup="none")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 1, "lora_alpha": 1} | config))
    return folder


DELTA = np.array([[0, 1, 2], [0, 2, 4]], "f4")


def test_patterns_match_the_adapters_names_before_it_is_renamed(tmp_path):
    tensors = PAIR | {name.replace("m.", "a.n."): value for name, value in PAIR.items()}
    folder = peft_folder(tmp_path, tensors, alpha_pattern={"n": 3}, rank_pattern={"x": 9})
    base = tk.open({"m.weight": W, "x.weight": W.copy()})
    with pytest.raises(
        ValueError, match=r"'base_model\.model\.a\.n\.lora_A.*config\.json.*rename="
    ):
        base.adapt(lora(folder))
    for rule in [
        (r"^a\.n", "x"),
        (r"^base_model\.model\.a\.n", "x"),
        lambda n: n.replace("a.n", "x"),
    ]:
        merged = pickle.loads(pickle.dumps(base.adapt(lora(folder, rename=[rule]))))
        assert_same(merged, {"m.weight": W + DELTA, "x.weight": W + 3 * DELTA})
    with pytest.raises(ValueError, match="matches none"):
        lora(folder, rename=[("absent", "x")])


@pytest.mark.parametrize("flag", [False, True])
def test_a_shape_that_is_not_square_decides_whatever_the_flag_says(tmp_path, flag):
    adapter = lora(peft_folder(tmp_path, PAIR, fan_in_fan_out=flag))
    assert_same(tk.open({"m.weight": W}).adapt(adapter)["m.weight"], W + DELTA)
    assert_same(tk.open({"m.weight": W.T}).adapt(adapter)["m.weight"], (W + DELTA).T)
    point = W.reshape(2, 3, 1, 1)
    assert_same(tk.open({"m.weight": point}).adapt(adapter)["m.weight"].reshape(2, 3), W + DELTA)


def test_a_square_layer_is_never_transposed_on_a_guess(tmp_path):
    names = ["encoder.attention.q", "decoder.attn.c_proj"]
    factors = {"lora_A.weight": W[:1, :2], "lora_B.weight": W[:, :1]}
    tensors = {f"{name}.{part}": value for name in names for part, value in factors.items()}
    base = {f"{name}.weight": np.zeros((2, 2), "f4") for name in names}
    base |= {"decoder.attn.c_attn.weight": W, "decoder.attn.c_attn.bias": W[0]}
    with pytest.raises(ValueError, match=r"'encoder\.attention\.q\.weight' is square"):
        tk.open(base).adapt(lora(peft_folder(tmp_path, tensors, fan_in_fan_out=True)))


@pytest.mark.parametrize("depth", [0, 30])
def test_float64_is_merged_in_float64_and_dora_streams_a_long_chain(depth):
    weight = W.astype("f8") + 2**-40
    source = tk.open({"m.weight": weight})
    for _ in range(depth):
        source = tk.combine(np.maximum, source, source)
    assert_same(source.adapt(lora(PAIR))["m.weight"], weight + DELTA)
    result = source.adapt(lora(PAIR | {"m.lora_magnitude_vector": np.ones(2)}))["m.weight"]
    assert np.abs(np.linalg.norm(result, axis=1) - 1).max() < 1e-15


def test_a_saved_module_takes_the_bases_dtype_and_no_wrapper_is_left(tmp_path):
    saved = {f"n.{part}weight": W.astype("f8") for part in ("", "modules_to_save.")}
    saved |= {"n.original_module.weight": -W, "pre_classifier.weight": W, "steps": np.arange(2)}
    folder = peft_folder(tmp_path, PAIR | saved, modules_to_save=["n"], task_type="SEQ_CLS")
    base = {"m.weight": W, "n.weight": np.zeros((2, 3), "f2"), "steps": np.zeros(2)}
    expected = {"m.weight": W + DELTA, "n.weight": W.astype("f2"), "pre_classifier.weight": W}
    assert_same(tk.open(base).adapt(lora(folder)), expected | {"steps": np.arange(2)})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("n", W[:0], "ZeRO-3"),
        ("score", W[:0], "ZeRO-3"),
        ("n", W.T, "trained on"),
    ],
)
def test_an_empty_or_misshapen_saved_module_is_an_error(tmp_path, name, value, message):
    folder = peft_folder(tmp_path, PAIR | {f"{name}.weight": value}, modules_to_save=[name])
    with pytest.raises(ValueError, match=message):
        tk.open({"m.weight": W, "n.weight": -W}).adapt(lora(folder))


def test_without_transformers_names_and_shapes_decide_or_the_error_names_the_extra(
    tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "transformers", None)
    experts = np.zeros((2, 2, 3), "f4")
    tensors = {
        "e.proj": experts,
        "e.square": experts[..., :2],
        "embed_tokens.weight": W,
        "m.weight": -W,
    }
    tk.save(tensors, base := tmp_path / "base", stem="model")
    (base / "config.json").write_text('{"model_type": "llama"}')
    factors = {"e.lora_A.weight": W, "e.lora_B.weight": np.array([[1, 0], [2, 1]], "f4")}
    tokens = {"embed_tokens.token_adapter.trainable_tokens_delta": -W[:1]}
    options = {"target_parameters": ["proj", "square"], "trainable_token_indices": [1]}
    merged = tk.open(base).adapt(lora(peft_folder(tmp_path / "a", factors | tokens, **options)))
    assert merged["e.proj"].tolist() == [DELTA.tolist(), [[0, 0, 0], [3, 4, 5]]]
    assert merged["embed_tokens.weight"].tolist() == [[0, 1, 2], [0, -1, -2]]
    square = factors | {"e.lora_A.weight": W[:, :2]}
    with pytest.raises(ValueError, match=r"is square.*extra `transformers`.*rename="):
        tk.open(base).adapt(lora(peft_folder(tmp_path / "b", square, **options)))
    folder = peft_folder(tmp_path / "c", PAIR | {"out.weight": W}, modules_to_save=["out"])
    with pytest.raises(ValueError, match=r"'out\.weight' match no name.*extra `transformers`"):
        tk.open(base).adapt(lora(folder))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "timm_wrapper"}, "other library"),
        ({"model_type": "detr", "backbone": "someone/resnet"}, "other library"),
        (
            {"model_type": "own", "architectures": ["Own"], "auto_map": {"AutoModel": "x.Own"}},
            "knows",
        ),
        ({"model_type": "llama", "architectures": ["pipeline", "AutoTokenizer"]}, "no class"),
    ],
)
def test_only_transformers_own_models_are_built(transformers, tmp_path, config, message):
    tk.save({"other.weight": W}, tmp_path, stem="model")
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "x.py").write_text("raise SystemExit")
    with pytest.raises(ValueError, match=message):
        tk.open(tmp_path).adapt(lora(PAIR))


@linux_only
@pytest.mark.slow
def test_merging_into_fused_experts_takes_constant_memory(tmp_path):
    shape = (4, 4096, 4000)  # 250 MiB
    blocks = lambda: (np.ones((1, *shape[1:]), "f4") for _ in range(4))  # noqa: E731
    tk.save({"e.proj": tk.Lazy("float32", shape, blocks)}, tmp_path / "base")
    factors = {
        "e.lora_A.weight": np.ones((4, 4000), "f4"),
        "e.lora_B.weight": np.ones((4096, 4), "f4"),
    }
    peft_folder(tmp_path / "a", factors, target_parameters=["proj"])
    code = """
        merged = tk.open(sys.argv[1] + "/base").adapt(tk.adapters.lora(sys.argv[1] + "/a"))
        tk.save(merged, sys.argv[1] + "/base", threads=2)
    """
    assert peak_mib(code, tmp_path) < 100
    assert tk.open(tmp_path / "base").sliced("e.proj")[3, -1, -1] == 2
    (tmp_path / "base").unlink()


@pytest.mark.parametrize(("rslora", "scale"), [(False, 2), (True, 4)])
def test_the_scale_is_alpha_over_the_rank_or_its_root(tmp_path, rslora, scale):
    factors = {"m.lora_A.weight": np.ones((4, 3), "f4"), "m.lora_B.weight": np.ones((2, 4), "f4")}
    peft_folder(tmp_path, factors, r=4, lora_alpha=8, use_rslora=rslora)
    assert_same(tk.open({"m.weight": W}).adapt(lora(tmp_path))["m.weight"], W + 4 * scale)


@pytest.mark.parametrize("layer", ["embed_tokens", "lm_head"])
@pytest.mark.parametrize("rows", [32, 35])
def test_two_adapters_on_one_embedding_both_count(torch, peft, transformers, tmp_path, layer, rows):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    Model, base = transformers.LlamaForCausalLM, tmp_path / "base"
    Model(transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)).save_pretrained(
        base
    )
    name, merged = f"{'model.' * (layer != 'lm_head')}{layer}.weight", []
    for number, count in enumerate([32, rows]):
        model = Model.from_pretrained(base)
        model.resize_token_embeddings(count, mean_resizing=False)
        live = trained(
            torch, peft, model, tmp_path / str(number), r=2 + number, target_modules=[layer]
        )
        merged.append(live.merge_and_unload().state_dict()[name].numpy())
    expected = merged[1].copy()
    expected[:32] += merged[0] - tk.open(base)[name]
    first, second = lora(tmp_path / "0"), lora(tmp_path / "1")
    both = pickle.loads(pickle.dumps(tk.open(base).adapt(first, second)))
    assert np.allclose(both[name], expected, atol=1e-6)
    saved = tk.open(tk.dumps(tk.open(base).adapt(first)))
    with pytest.raises(ValueError, match=r"frozen copy.*in one go"):
        saved.adapt(second)
    if rows == 32:
        factors = tk.open(tmp_path / "1").select(exclude="base_layer|embed_tokens.weight")
        assert np.allclose(saved.adapt(lora(factors))[name], expected, atol=1e-6)


def test_multihead_attention_merges_and_a_grouped_convolution_says_why_not(torch, peft, tmp_path):
    def make():
        torch.manual_seed(1)
        parts = {
            "attn": torch.nn.MultiheadAttention(8, 2),
            "conv": torch.nn.Conv2d(4, 4, 3, groups=2),
        }
        return torch.nn.ModuleDict(parts)

    base = tk.open(make().state_dict())
    model = trained(torch, peft, make(), tmp_path / "a", target_modules=["attn"])
    assert_agrees(base.adapt(lora(tmp_path / "a")), model.merge_and_unload(), atol=1e-6)
    trained(torch, peft, make(), tmp_path / "b", target_modules=["conv"])
    with pytest.raises(ValueError, match="grouped convolution"):
        base.adapt(lora(tmp_path / "b"))


def test_empty_factors_are_not_blamed_on_the_base():
    for name in PAIR:
        with pytest.raises(ValueError, match="ZeRO-3"):
            tk.open({"m.weight": W}).adapt(lora(PAIR | {name: np.ones(0, "f4")}))


def test_an_adapter_of_mlx_lm_merges(tmp_path):
    factors = {"m.lora_a": PAIR["m.lora_A.weight"].T, "m.lora_b": PAIR["m.lora_B.weight"].T}
    tk.save(factors, tmp_path / "adapters.safetensors")
    with pytest.raises(tk.FormatError, match="mlx-lm"):
        lora(tmp_path)
    config = {"lora_parameters": {"rank": 1, "scale": 20.0}, "optimizer_config": {"adam": {}}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert_same(tk.open({"m.weight": W}).adapt(lora(tmp_path))["m.weight"], W + 20 * DELTA)


@pytest.mark.parametrize("start", ["", "text_model.", "cond_stage_model.transformer.text_model."])
def test_kohyas_text_encoder_finds_its_weights(start):
    module, name = "lora_te_text_model_encoder_fc1", f"{start}encoder.fc1.weight"
    factors = {key.replace("m.", f"{module}."): value for key, value in PAIR.items()}
    assert_same(tk.open({name: W}).adapt(lora(factors))[name], W + DELTA)
