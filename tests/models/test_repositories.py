"""Whole repositories, judged by the libraries that load them."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from servers import Hub, serving

import tensorkeep as tk
from tensorkeep._cli import main

pytestmark = pytest.mark.filterwarnings("ignore:::diffusers", "ignore:::peft", "ignore:::torch")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_sentence_transformers_gives_the_same_embeddings(sentence_transformers, hub, published):
    from sentence_transformers import SentenceTransformer, models

    published(name := "sentence-transformers/all-MiniLM-L6-v2")
    base = hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    model = SentenceTransformer(base, device="cpu")
    model.append(models.Dense(384, 5))
    model.save("dense")
    texts = ["Weights cost weeks of compute.", "A short one."]
    for source in (base, "dense"):
        expected = SentenceTransformer(source, device="cpu").encode(texts)
        for flags, tolerance in [(["--max-shard-size", "30MB"], 0), (["--cast", "float16"], 5e-3)]:
            assert main(["convert", source, "out", "--copy-files", "--force", *flags]) == 0
            found = SentenceTransformer("out", device="cpu").encode(texts)
            assert np.abs(found - expected).max() <= tolerance


@pytest.fixture(scope="module")
def pipeline(diffusers, transformers, peft, torch, tmp_path_factory):
    """The folder of a tiny Stable Diffusion, and that of a LoRA on its UNet and text encoder."""
    torch.manual_seed(0)
    sizes = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        **sizes,
    )
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    words = ["<|startoftext|>", "<|endoftext|>", "a</w>", "b</w>"]
    text = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2, "vocab_size": 4}
    config = transformers.CLIPTextConfig(
        num_hidden_layers=2, bos_token_id=0, eos_token_id=1, **text
    )
    pipe = diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**blocks, **sizes),
        transformers.CLIPTextModel(config),
        transformers.CLIPTokenizer(
            {word: i for i, word in enumerate(words)}, [], model_max_length=8
        ),
        unet,
        diffusers.DDIMScheduler(clip_sample=False, steps_offset=1),
        None,
        None,
        requires_safety_checker=False,
    )
    pipe.save_pretrained(base := tmp_path_factory.mktemp("pipeline"))
    (base / "unet" / "notes.txt").write_text("private")
    layers = {}
    for part, targets in [("unet", ["to_q", "to_v"]), ("text_encoder", ["q_proj", "fc1"])]:
        options = peft.LoraConfig(
            r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False
        )
        getattr(pipe, part).add_adapter(options)
        layers[f"{part}_lora_layers"] = peft.get_peft_model_state_dict(getattr(pipe, part))
    pipe.save_lora_weights(lora := tmp_path_factory.mktemp("lora"), **layers)
    return str(base), str(lora)


def test_a_pipeline_with_a_lora_is_what_diffusers_fuses(pipeline, diffusers, torch):
    def image(pipe):
        generator = torch.Generator().manual_seed(0)
        return pipe("a b", num_inference_steps=2, generator=generator, output_type="np").images

    base, lora = pipeline
    theirs = diffusers.DiffusionPipeline.from_pretrained(base)
    before = image(theirs)
    theirs.load_lora_weights(lora, weight_name="pytorch_lora_weights.safetensors")
    theirs.fuse_lora(lora_scale=0.5)
    theirs.unload_lora_weights()
    flat = {}  # as kohya names them
    for name, value in tk.load(lora).items():
        part, module, end = name.partition(".")[0], *name.partition(".")[2].split(".lora_")
        start = "lora_unet_" if part == "unet" else "lora_te_text_model_"
        module = module.removeprefix("text_model.").replace(".", "_")
        flat[f"{start}{module}.lora_{'down' if end[0] == 'A' else 'up'}.weight"] = value
    tk.save(flat, "kohya.safetensors")
    for adapter in (lora, "kohya.safetensors"):
        assert (
            main(["convert", base, "out", "--lora", f"{adapter}:0.5", "--copy-files", "--force"])
            == 0
        )
        ours = diffusers.DiffusionPipeline.from_pretrained("out")
        for part in ("unet", "text_encoder", "vae"):
            assert tk.diff(
                *[getattr(p, part).state_dict() for p in (ours, theirs)], atol=1e-6
            ).equal
        assert np.abs(image(ours) - image(theirs)).max() < np.abs(image(ours) - before).max() / 50


def test_a_pipeline_is_inspected_verified_and_cast_whole(pipeline, diffusers, torch, capsys):
    base = pipeline[0]
    assert main(["convert", base, "half", "--copy-files", "--cast", "bfloat16"]) == 0
    assert "Left behind: 'unet/notes.txt'" in capsys.readouterr().out
    assert main(["inspect", "half", "--json"]) == 0
    tensors = json.loads(capsys.readouterr().out)["tensors"]
    assert {name.partition(".")[0] for name in tensors} == {"unet", "vae", "text_encoder"}
    assert {entry["dtype"] for entry in tensors.values()} == {"BF16"}
    ours, theirs = (
        diffusers.DiffusionPipeline.from_pretrained(f, dtype=torch.bfloat16) for f in ("half", base)
    )
    assert tk.diff(ours.unet.state_dict(), theirs.unet.state_dict()).equal
    assert main(["verify", "half"]) == 0
    os.truncate("half/vae/diffusion_pytorch_model.safetensors", 99_999)
    assert main(["verify", "half"]) == 1 and "vae: 1 problem" in capsys.readouterr().out
    for flags in [
        "half --copy-files",
        "new",
        "new --copy-files --exclude x",
        f"{base} --copy-files --force",
    ]:
        assert main(["convert", base, *flags.split()]) == 2
    assert not os.path.exists("new")


def test_a_pipeline_that_is_cut_off_has_no_index_until_it_is_saved_again(pipeline, monkeypatch):
    command = ["convert", pipeline[0], "out", "--copy-files", "--force"]
    assert main(command) == 0

    def interrupted(file, *rest, real=os.replace):
        if "vae" in file:
            raise KeyboardInterrupt
        real(file, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", interrupted)
        assert main([*command, "--cast", "float16"]) == 2
    assert not os.path.exists("out/model_index.json")
    assert main([*command, "--cast", "float16"]) == 0
    assert sorted(os.listdir("out")) == sorted(os.listdir(pipeline[0]))


def test_a_folder_is_one_commit_on_the_hub(hub, fsspec):
    layers = {f"layers.{i}.w": np.full(2, i) for i in range(3)}
    tk.save(layers, "base", stem="model")
    Path("base/config.json").write_text('{"num_hidden_layers": 3}')
    Path("base/generation_config.json").write_text("{}")
    with serving(Hub) as server:
        options = {
            "files_from": "base",
            "storage_options": {"endpoint": server.url, "token": False},
        }
        tk.save_pretrained(tk.open("base"), "hf://o/r", max_shard_size=16, **options)
        os.remove("base/generation_config.json")
        tk.save_pretrained(tk.open("base").select(exclude="2"), "hf://o/r", **options)
    assert sum("/commit/" in path for _, path in server.log) == 2
    assert sorted(server.files) == ["config.json", "model.safetensors"]
    assert json.loads(server.files["config.json"]) == {"num_hidden_layers": 2}
