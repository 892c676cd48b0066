"""Twenty architectures that differ, on the whole path. `python tests/sweep.py` runs them all."""

import pickle

import pytest
from support import run_python

import tensorkeep as tk

# Each with the adapters that it has something of its own to say about.
CASES = {
    "llama": "all-linear, saved head, added tokens, trainable tokens, classifier",
    "gemma2": "embedding, tied embedding, head, added tokens, trainable tokens",
    "gpt2": "all-linear, dora, embedding, classifier",
    "gpt_neox": "saved head, head",
    "falcon": "all-linear, saved head",
    "mamba": "dora, embedding",
    "mixtral": "all-linear, experts",
    "qwen3_moe": "all-linear, experts",
    "gpt_oss": "experts",
    "llama4_text": "experts",
    "bert": "saved head, added tokens, trainable tokens, classifier",
    "distilbert": "head, classifier",
    "nomic_bert": "dora, trainable tokens",
    "t5": "saved head, embedding, classifier",
    "bart": "head, added tokens, trainable tokens",
    "vit": "all-linear, classifier",
    "resnet": "dora, classifier",
    "llava": "all-linear, added tokens",
    "qwen2_vl": "all-linear, saved head",
    "whisper": "all-linear, saved head",
}


@pytest.fixture(scope="module")
def sweep(torch, transformers, peft):
    import sweep

    return sweep


@pytest.mark.parametrize("name", CASES)
def test_the_published_folder_computes_what_the_live_peft_model_does(sweep, name, tmp_path):
    adapters = CASES[name].split(", ")
    results = sweep.trials(name, tmp_path, adapters)
    assert {own: result[0] for own, result in results.items()} == dict.fromkeys(
        adapters, "right"
    ), results


def test_a_merge_by_live_names_pickles_and_leaves_torchs_generator_alone(sweep, torch, tmp_path):
    sweep.trials("mixtral", tmp_path, ["experts"])
    state = torch.get_rng_state()
    merged = tk.open(tmp_path / "base").adapt(tk.adapters.lora(tmp_path / "experts" / "lora"))
    assert torch.equal(state, torch.get_rng_state())
    assert tk.diff(pickle.loads(pickle.dumps(merged)), tmp_path / "experts" / "out").equal


CHANGES = {
    "llama": "first, repeated, padded tokens, head, two adapters, compiled, peft",
    "gemma3_text": "first, middle, repeated, ddp",
    "qwen2_moe": "first, last, compiled",
    "deepseek_v3": "first, repeated, peft",
    "llama4_text": "first, middle",
    "gpt2": "last, tokens, ddp",
    "bert": "middle, tokens, head, compiled",
    "t5": "middle, repeated, two adapters",
    "dinov2": "last, head",
    "llava": "first, padded tokens, ddp",
    "whisper": "middle, peft",
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_computes_what_the_live_one_does(sweep, name, tmp_path):
    import sweep_changes

    results = sweep_changes.trials(name, tmp_path, changes := CHANGES[name].split(", "))
    outcomes = {change: result[0].removesuffix(" as advised") for change, result in results.items()}
    assert outcomes == dict.fromkeys(changes, "right"), results


def test_a_config_that_builds_another_model_is_refused(sweep, tmp_path):
    import sweep_changes

    assert sweep_changes.trials("t5", tmp_path, ["first"])["first"][0] == "no config can say it"
    base = tk.open(tmp_path / "base")
    for tensors, config, message in [
        (
            base.select(exclude="encoder.final"),
            None,
            "final_layer_norm.weight' would be left random",
        ),
        (tk.merge(base, {"value.weight": base["shared.weight"][0]}), None, "would be ignored"),
        (base, {"d_ff": 7}, r"is \[48, 32\] and should be \[7, 32\]"),
        (base, {"feed_forward_proj": "a-b-c"}, "cannot build"),
    ]:
        with pytest.raises(ValueError, match=message):
            tk.save_pretrained(
                tensors, tmp_path / "out", files_from=tmp_path / "base", config=config
            )
    assert not (tmp_path / "out").exists()


def test_the_same_names_and_shapes_import_nothing(sweep, tmp_path):
    sweep.trials("llama", tmp_path, ["dora"])
    code = """
        import sys, tensorkeep as tk
        base, lora, out = sys.argv[1:]
        merged = tk.open(base).adapt(tk.adapters.lora(lora)).cast("bfloat16")
        tk.save_pretrained(merged, out, files_from=[base, lora])
        print("torch" in sys.modules)
    """
    assert run_python(code, tmp_path / "base", tmp_path / "dora/lora", tmp_path / "x") == "False\n"
