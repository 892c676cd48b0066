"""Which checkpoint a folder stands for."""

import json

import forge
import numpy as np
import pytest
from support import W

import tensorkeep as tk

TRAINER = (
    "optimizer.pt scheduler.pt scaler.pt rng_state_0.pth training_args.bin random_states_0.pkl"
)


def fill(folder, names):
    """Each file holds one tensor, named after the file. An index names the shards before it."""
    shards = {}
    for name in names.split():
        if name.endswith("/"):
            (folder / name).mkdir()
        elif name.endswith(".json"):
            (folder / name).write_text(json.dumps({"weight_map": shards}))
            shards = {}
        elif name.endswith((".safetensors", ".sft")):
            tk.save({name: W}, folder / name)
        else:
            tensor = forge.tensor(forge.storage(6), (2, 3), (3, 1))
            (folder / name).write_bytes(forge.zip_file({name: tensor}, {"0": W.tobytes()}))
        shards |= {name: name} if "-of-" in name or "part" in name else {}


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("model.safetensors other.safetensors model.fp16.safetensors", {}, "model.safetensors"),
        ("model.safetensors model.fp16.safetensors", {"variant": "fp16"}, "model.fp16.safetensors"),
        ("model.fp16.safetensors", {}, "model.fp16.safetensors"),
        ("a.b.ckpt a.b.safetensors", {}, "a.b.safetensors"),
        ("a.safetensors b.safetensors", {"stem": "b"}, "b.safetensors"),
        ("pytorch_model.fp16.safetensors pytorch_model.bin", {}, "pytorch_model.bin"),
        (f"pytorch_model.bin {TRAINER}", {}, "pytorch_model.bin"),
        (f"adapter_model.safetensors {TRAINER}", {}, "adapter_model.safetensors"),
        (f"adapter_model.safetensors {TRAINER}", {"stem": "optimizer"}, "optimizer.pt"),
        ("model-00001-of-00001.safetensors", {}, "model-00001-of-00001.safetensors"),
        ("part.bin pytorch_model.bin.index.json", {}, "part.bin"),
        (
            "m.fp16-00001-of-00002.safetensors m.safetensors.index.fp16.json m.safetensors",
            {"variant": "fp16"},
            "m.fp16-00001-of-00002.safetensors",
        ),
        (
            "m-00001-of-00002.fp16.safetensors m.safetensors.index.fp16.json",
            {},
            "m-00001-of-00002.fp16.safetensors",
        ),
        *[(f"{name} logs/", {}, name) for name in ("best.pth.tar", "x.sft", "x.th", "weights")],
    ],
)
def test_the_one_checkpoint_opens(tmp_path, names, options, expected):
    fill(tmp_path, names)
    (tmp_path / "LICENSE").write_text("text")
    assert list(tk.open(tmp_path, **options)) == [expected]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("sd-v1.4.safetensors sd-v1.5.ckpt", {}, r"several.*v1\.4.*v1\.5.*stem="),
        ("sd-v1.safetensors sd-v1.5.safetensors", {}, "several"),
        ("model.fp16.safetensors model.ema.safetensors", {}, "several"),
        ("part.bin a.bin.index.json b.safetensors", {}, "several"),
        ("model.safetensors", {"variant": "fp16"}, r"variant 'fp16'.*model\.safetensors"),
        (TRAINER, {}, r"No checkpoint.*optimizer\.pt"),
        ("model_index.json unet/ vae/", {}, "diffusers pipeline.*'unet', 'vae'"),
        ("default/", {}, "No checkpoint.*'default'"),
    ],
)
def test_any_other_choice_is_an_error_that_says_what_is_there(tmp_path, names, options, message):
    fill(tmp_path, names)
    with pytest.raises((tk.FormatError, FileNotFoundError), match=message):
        tk.open(tmp_path, **options)


def test_a_file_with_no_tensors_does_not_stand_for_its_folder(tmp_path):
    (tmp_path / "args.pt").write_bytes(forge.zip_file({"lr": 0.1}))
    with pytest.raises(tk.FormatError, match="holds no weights"):
        tk.open(tmp_path)
    assert tk.load_tree(tmp_path / "args.pt") == {"lr": 0.1}
    with pytest.raises(ValueError, match="not a folder"):
        tk.open(tmp_path / "args.pt", stem="args")


def test_an_unpacked_pytorch_file_is_recognised_at_every_level(tmp_path):
    (folder := tmp_path / "archive" / "data").mkdir(parents=True)
    (folder.parent / "data.pkl").write_bytes(
        forge.pickled(forge.tensor(forge.storage(6), (6,), (1,)))
    )
    for path in (tmp_path, folder.parent, folder.parent / "data.pkl"):
        with pytest.raises(tk.FormatError, match=r"unpacked.*zip"):
            tk.open(path)


def test_an_orbax_folder_is_named(flax, tmp_path):
    import orbax.checkpoint

    with orbax.checkpoint.StandardCheckpointer() as saver:
        saver.save(tmp_path / "run", {"w": np.ones(2)})
    with pytest.raises(FileNotFoundError, match="orbax"):
        tk.open(tmp_path / "run")


def test_what_trainer_leaves_opens(torch, transformers, accelerate, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=9)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.arange(3)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
    data = [{"input_ids": tokens, "labels": tokens}]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    folder = tmp_path / "checkpoint-1"
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    assert tk.diff(folder, tk.open(model.state_dict()).select("^transformer")).equal
    assert tk.load_tree(folder, stem="optimizer")["state"][0]["step"] == 1
