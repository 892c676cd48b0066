"""The whole path for a LoRA: peft trains it, we merge and publish it, and transformers loads that.

`python tests/sweep.py` runs every adapter on every architecture, and prints the counts. Each model
is tiny and random. The judge is the output of the live peft model, and for the tensors that the
input does not reach, such as a vision tower's, peft's own merge.
"""

import contextlib
import copy
import io
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import peft
import torch
import transformers

from tensorkeep._cli import main

ARCHITECTURES = {
    "CausalLM": """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj
        gpt_bigcode opt bloom falcon mpt olmo olmo2 stablelm starcoder2 cohere granite smollm3 glm4
        mamba xglm biogpt openai-gpt
        mixtral qwen2_moe qwen3_moe olmoe gpt_oss deepseek_v3 phimoe granitemoe glm4_moe
        llama4_text""",
    "MaskedLM": """bert roberta distilbert albert electra deberta-v2 mpnet modernbert xlm-roberta
        nomic_bert""",
    "Seq2SeqLM": "t5 mt5 bart mbart marian pegasus m2m_100 longt5",
    "ImageClassification": "vit beit dinov2 swin convnext resnet",
    "ImageTextToText": "llava gemma3 paligemma qwen2_vl qwen2_5_vl qwen3_vl_moe idefics3 mistral3",
    "SpeechSeq2Seq": "whisper",
    "CTC": "wav2vec2 hubert",
    "AudioClassification": "audio-spectrogram-transformer",
}
KINDS = {name: kind for kind, names in ARCHITECTURES.items() for name in names.split()}
TASKS = {"CausalLM": "CAUSAL_LM", "Seq2SeqLM": "SEQ_2_SEQ_LM"}
ADAPTERS = [
    "all-linear",
    "dora",
    "experts",
    "saved head",
    "head",
    "embedding",
    "tied embedding",
    "added tokens",
    "trainable tokens",
    "classifier",
]
SIZES = {
    32: """hidden_size d_model n_embd dim embedding_size pooler_hidden_size out_hidden_size
        embed_dim""",
    48: """intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim ffn_hidden_size
        intermediate_size_mlp word_embed_proj_dim""",
    16: "moe_intermediate_size shared_expert_intermediate_size head_dim d_kv image_size v_head_dim",
    8: """patch_size rotary_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim
        num_mel_bins""",
    4: "num_experts num_local_experts n_routed_experts",
    2: """num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers depth
        decoder_layers num_attention_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_key_value_heads attention_heads num_experts_per_tok""",
    1: "first_k_dense_replace n_group topk_group",
    64: "vocab_size decoder_vocab_size",
}
SIZES = {key: size for size, keys in SIZES.items() for key in keys.split()}
WAVES = {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [4, 2]}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
SPECIAL = {
    "opt": {"word_embed_proj_dim": 32},
    "falcon": {"head_dim": None},
    "deepseek_v3": {"head_dim": 8},
    "swin": {"depths": [1, 1], "num_heads": [2, 2], "patch_size": 2, "window_size": 2},
    "convnext": {"depths": [1, 1], "hidden_sizes": [8, 16], "num_stages": 2, "patch_size": 2},
    "resnet": {"depths": [1, 1], "hidden_sizes": [8, 16]},
    "whisper": {"max_source_positions": 8, "suppress_tokens": None, "begin_suppress_tokens": None},
    "wav2vec2": WAVES,
    "hubert": WAVES,
    "audio-spectrogram-transformer": {"max_length": 16},
    **{
        n: {"rope_parameters": ROPE}
        for n in ("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_moe_text")
    },
}
DERIVED = ("layer_types", "no_rope_layers", "moe_layers", "mlp_layer_types", "stage_names")
DERIVED += (
    "out_features",
    "out_indices",
    "_out_features",
    "_out_indices",
    "num_feat_extract_layers",
)


def shrunk(fields, sizes=SIZES):
    small = {}
    for key, value in fields.items():
        if isinstance(value, dict) and key.endswith("_config"):
            small[key] = shrunk(value, sizes)
        elif key.endswith("_token_id") and value is not None:
            small[key] = {"pad": 0, "bos": 1, "eos": 2}.get(key[:3], 1 if "start" in key else 63)
        elif key not in DERIVED:
            small[key] = sizes.get(key, value) if type(value) is int else value
    small |= SPECIAL.get(fields.get("model_type"), {})
    return {k: v for k, v in small.items() if v is not None or k not in SIZES}


def auto(kind):
    return getattr(transformers, f"AutoModelFor{kind}")


def save_base(name, folder, sizes=SIZES, task=None, **more):
    torch.manual_seed(0)
    kind = transformers.CONFIG_MAPPING[name]
    config = kind.from_dict(shrunk(kind().to_dict(), sizes) | more)
    config.architectures = []
    model = auto(task or KINDS[name]).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def outputs(model, kind):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.tensor([[5, 6, 60, 3, 7, 2]])
    shapes = {
        "ImageClassification": {"pixel_values": (1, 3, 16, 16)},
        "SpeechSeq2Seq": {"input_features": (1, 8, 16)},
        "CTC": {"input_values": (1, 200)},
        "AudioClassification": {"input_values": (1, 16, 8)},
    }
    inputs = {k: torch.randn(s, generator=generator) for k, s in shapes.get(kind, {}).items()}
    inputs = {key: value.to(model.dtype) for key, value in inputs.items()} or {"input_ids": tokens}
    with torch.no_grad():
        more = {"decoder_input_ids": tokens} if "Seq2Seq" in kind else {}
        return model.eval()(**inputs, **more).logits


def with_adapter(name, adapter, base):
    """The live peft model and its kind of auto class, or None if this adapter does not apply."""
    kind, task, options = KINDS[name], TASKS.get(KINDS[name]), {}
    has_text = kind in ("CausalLM", "MaskedLM", "Seq2SeqLM", "ImageTextToText", "SpeechSeq2Seq")
    if adapter == "classifier" and has_text:
        kind, task, options = "SequenceClassification", "SEQ_CLS", {"num_labels": 3}
        if type(transformers.AutoConfig.from_pretrained(base)) not in auto(kind)._model_mapping:
            return None
    elif adapter == "classifier":
        options = {"num_labels": 5, "ignore_mismatched_sizes": True}
    torch.manual_seed(1)
    model = auto(kind).from_pretrained(base, **options)
    names = {module: path for path, module in model.named_modules()}
    layers = [
        path
        for module, path in names.items()
        if type(module).__name__ in ("Linear", "Conv1D", "FalconLinear") and path.count(".") > 3
    ]
    layers = [p for p in layers if "mamba" not in name or "in_proj" in p] or [
        path for module, path in names.items() if type(module) is torch.nn.Conv2d
    ]
    config = {"target_modules": layers[:3]}
    head = model.get_output_embeddings() if has_text else getattr(model, "classifier", None)
    if adapter == "all-linear":
        config = {"target_modules": "all-linear"}
    elif adapter == "dora":
        config = {"target_modules": layers, "use_dora": True}
    elif adapter == "experts":
        fused = [
            path for path, own in model.named_parameters() if "expert" in path and own.ndim == 3
        ]
        config["target_parameters"] = sorted({".".join(path.split(".")[-2:]) for path in fused})
        config |= {"rank_pattern": {"down_proj": 3}, "alpha_pattern": {"gate_up_proj": 9}}
        if not fused:
            return None
    elif (head is None and adapter != "classifier") or (head is None and not task and not has_text):
        return None
    elif adapter == "saved head" or (adapter == "classifier" and not has_text):
        config["modules_to_save"] = [names[head]]
    elif adapter == "classifier":
        has_pooler = any(path.endswith("pooler") for path in names.values())
        config["modules_to_save"] = ["pooler"] * has_pooler or None
        if hasattr(model, "classification_head"):
            config["modules_to_save"] = ["classification_head"]
    elif not has_text:
        return None
    elif adapter == "head":
        config["target_modules"].append(names[head])
    elif adapter.endswith("embedding"):
        config["target_modules"].append(names[model.get_input_embeddings()].rpartition(".")[2])
        config["ensure_weight_tying"] = adapter == "tied embedding"
    elif adapter == "added tokens":
        model.resize_token_embeddings(67, mean_resizing=False)
        config["modules_to_save"] = [names[model.get_input_embeddings()].rpartition(".")[2]]
    else:
        config["trainable_token_indices"] = [60, 5, 6]
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, task_type=task, **config))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model, kind


def agrees(folder, kind, input_kind, expected):
    model, report = auto(kind).from_pretrained(folder, output_loading_info=True)
    found = outputs(model, input_kind)
    is_close = found.shape == expected.shape and torch.allclose(found, expected, 1e-3, 1e-4)
    return model, is_close and not report["missing_keys"]


def trial(name, adapter, base, folder):
    """Our outcome, whether peft's own merge reloads right, and what we said; or None."""
    try:
        model, kind = with_adapter(name, adapter, base)
        expected = outputs(model, KINDS[name])
        model.save_pretrained(folder / "lora", save_embedding_layers="added" in adapter or "auto")
    except Exception:  # peft or transformers cannot make this adapter
        return None
    try:
        merged = copy.deepcopy(model).merge_and_unload()
        merged.save_pretrained(folder / "peft")
        peft_works = agrees(folder / "peft", kind, KINDS[name], expected)[1]
    except Exception:
        merged, peft_works = None, False
    command = ["convert", base, folder / "out", "--lora", folder / "lora", "--copy-files"]
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        if main(list(map(str, command))):
            return "refused", peft_works, said.getvalue()
    try:
        ours, is_right = agrees(folder / "out", kind, KINDS[name], expected)
    except Exception as error:
        return "unloadable", peft_works, f"{error!r} {said.getvalue()}"
    state = ours.state_dict()
    for key, value in merged.state_dict().items() if peft_works else ():
        is_untied = (
            key in merged.all_tied_weights_keys or key in merged.all_tied_weights_keys.values()
        )
        is_right &= is_untied or torch.allclose(state[key], value, 1e-4, 1e-5)
    return "right" if is_right else "wrong", peft_works, said.getvalue()


def trials(name, folder, adapters=ADAPTERS):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        save_base(name, folder / "base")
        found = {own: trial(name, own, folder / "base", folder / own) for own in adapters}
    return {adapter: result for adapter, result in found.items() if result}


if __name__ == "__main__":
    counts = Counter()
    for name in sys.argv[1:] or KINDS:
        with tempfile.TemporaryDirectory() as folder:
            results = trials(name, Path(folder))
        print(f"{name}: {len(results)} adapters", flush=True)
        for adapter, (outcome, peft_works, detail) in results.items():
            counts[outcome, "peft's merge reloads right" if peft_works else "it does not"] += 1
            if outcome != "right":
                print(f"  {adapter}: {outcome}. {detail.strip()[:600]}", flush=True)
    print(*[f"{count} {', where '.join(key)}" for key, count in sorted(counts.items())], sep="\n")
    sys.exit(any(outcome in ("wrong", "unloadable") for outcome, _ in counts))
