"""Twenty architectures that differ, on the whole path. `python tests/sweep.py` runs them all."""

import pickle

import pytest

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
