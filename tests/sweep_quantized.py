"""The whole path for quantising: we write the folder, and transformers loads it.

`python tests/sweep_quantized.py` runs every scheme on every architecture, and prints the counts.
The judge is the plain model with the folder's dequantised weights.
"""

import contextlib
import io
import json
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import sweep
import torch
import transformers

import tensorkeep as tk
from tensorkeep._cli import main

SCHEMES = ["fp8", "fp8-block", "int4", "mxfp4", "nvfp4"]
ARCHITECTURES = """llama mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj opt
    bloom falcon olmo2 starcoder2 cohere granite glm4 mamba mixtral qwen3_moe deepseek_v3 gpt_oss
    granitemoe llama4_text bert modernbert nomic_bert t5 bart vit llava gemma3 qwen2_vl qwen3_vl_moe
    mistral3 whisper"""
# So that the default groups fit, and FP8 has several blocks.
WIDE = {32: 128, 48: 256, 16: 128, 8: 8}
SIZES = {key: WIDE.get(size, size) for key, size in sweep.SIZES.items()}
SIZES |= {"head_dim": 64, "d_kv": 64, "image_size": 16, "v_head_dim": 64}
SIZES |= {"kv_lora_rank": 128, "q_lora_rank": 128}


def save_base(name, folder):
    rope = {"rope_parameters": sweep.ROPE | {"mrope_section": [8, 12, 12]}}
    special = {n: rope if "rope_parameters" in s else s for n, s in sweep.SPECIAL.items()}
    special["opt"] = {"word_embed_proj_dim": 128}
    with mock.patch.dict(sweep.SPECIAL, special):
        sweep.save_base(name, folder, SIZES)


def by_compressed_tensors(weight, config):
    """What its own functions store for a weight."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, utils

    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    how, state = scheme.weights, {"weight": weight}
    if how.block_structure:
        padded = utils.maybe_pad_tensor_for_block_quant(weight, tuple(how.block_structure))
        groups = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        low, high = groups.amin((1, 3)), groups.amax((1, 3))
    else:
        groups = weight.unflatten(1, (-1, how.group_size or weight.shape[1]))
        low, high = groups.amin(2), groups.amax(2)
    if how.strategy == "tensor_group":
        state["weight_global_scale"] = utils.generate_gparam(low.min(), high.max())
    whole = state.get("weight_global_scale")
    state["weight_scale"] = utils.calculate_qparams(low, high, how, whole)[0]
    return BaseCompressor.get_value_from_registry(config["format"]).compress(state, scheme)


def judged(name, folder):
    kind = sweep.KINDS[name]
    config = json.loads((folder / "config.json").read_text())
    plain = sweep.auto(kind).from_config(
        transformers.AutoConfig.for_model(
            **{k: v for k, v in config.items() if k != "quantization_config"}
        ),
        dtype="float32",
    )
    weights = tk.load(
        tk.open(folder).dequantize("float32").cast("float32"), framework="torch", mode="copy"
    )
    if name == "llama4_text":
        weights = fused_again(weights)
    plain = type(plain).from_pretrained(
        None, config=plain.config, state_dict=weights, dtype="float32"
    )
    expected = sweep.outputs(plain, kind)
    errors = []
    for _ in range(2):  # as it is, and with plain activations
        try:
            model, report = sweep.auto(kind).from_pretrained(folder, output_loading_info=True)
            found = sweep.outputs(model, kind).float()
        except Exception as error:
            return "unloadable", repr(error)
        errors.append(float((found - expected).norm() / expected.norm()))
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None
        (folder / "config.json").write_text(json.dumps(config))
    is_right = errors[0] < 0.25 and errors[1] < (
        0.03 if "fp4" in str(config) or model.dtype != torch.float32 else 1e-4
    )
    is_right &= not report["missing_keys"] and not report["unexpected_keys"]
    return "right" if is_right else "wrong", f"{errors} {report}"


def fused_again(weights):
    """Llama 4 has its experts apart only while it is quantised."""
    for parent in {name.partition(".experts.")[0] for name in weights if ".experts." in name}:
        gate, up, down = (
            torch.stack(
                [weights.pop(f"{parent}.experts.{i}.{end}_proj.weight").T for i in range(4)]
            )
            for end in ("gate", "up", "down")
        )
        weights[f"{parent}.experts.gate_up_proj"] = torch.cat([gate, up], 2)
        weights[f"{parent}.experts.down_proj"] = down
    return weights


def trial(name, scheme, base, folder):
    command = ["convert", str(base), str(folder), "--quantize", scheme, "--copy-files"]
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        if main(command):
            return "refused", said.getvalue()
        changes = tk.diff(tk.open(folder).dequantize("float32"), base)
        outcome, detail = judged(name, folder)
    is_near = all((change.relative_error or 0) < 0.15 for change in changes.changed.values())
    return outcome if is_near else "wrong", detail


def trials(name, folder):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        save_base(name, folder / "base")
        return {scheme: trial(name, scheme, folder / "base", folder / scheme) for scheme in SCHEMES}


if __name__ == "__main__":
    counts = Counter()
    for name in sys.argv[1:] or ARCHITECTURES.split():
        with tempfile.TemporaryDirectory() as folder:
            results = trials(name, Path(folder))
        for scheme, (outcome, detail) in results.items():
            counts[outcome] += 1
            if outcome != "right":
                print(f"{name}, {scheme}: {outcome}. {' '.join(detail.split())[:330]}", flush=True)
    print(*[f"{count} {outcome}" for outcome, count in counts.most_common()], sep="\n")
    sys.exit(not counts.keys() <= {"right", "refused"})
