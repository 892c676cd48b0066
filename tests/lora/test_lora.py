"""peft and diffusers are the judges."""

import copy
import json
import pickle

import numpy as np
import pytest
from support import W, assert_same

import tensorkeep as tk
from tensorkeep.adapters import lora
from tensorkeep.cli import main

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
    with pytest.warns(UserWarning, match="unties"):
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
    with pytest.warns(UserWarning, match=r"unties 'm\.weight', 'head\.weight'"):
        merged = tk.open({"m.weight": W, "head.weight": W}).adapt(lora(PAIR))
    assert_same(merged["head.weight"], W)
    pair = {name.replace("m.", "wte."): value for name, value in PAIR.items()}
    with pytest.warns(UserWarning, match="output layer changes too"):
        tk.open({"wte.weight": W}).adapt(lora(pair))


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
    [{"peft_type": "LOHA"}, {"init_lora_weights": "pissa"}, {"target_parameters": ["x"]}, {"r": 2}],
)
def test_a_config_that_changes_the_meaning_is_refused(tmp_path, setting):
    tk.save({f"base_model.model.{k}": v for k, v in PAIR.items()}, tmp_path, stem="adapter_model")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 1} | setting))
    with pytest.raises(tk.Error, match=next(iter(setting)).replace("r", "r(ank)?", "r" in setting)):
        lora(tmp_path)


def test_a_bias_is_scaled_as_its_weight_is():
    adapter = PAIR | {"m.lora_B.bias": np.array([1, 2], "f4"), "m.alpha": np.array(3.0)}
    merged = tk.open({"m.weight": W, "m.bias": np.ones(2, "f4")}).adapt(lora(adapter, scale=0.5))
    assert merged["m.bias"].tolist() == [2.5, 4]
    assert merged["m.weight"].tolist() == [[0, 2.5, 5], [3, 7, 11]]
