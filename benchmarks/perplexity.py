"""The size and perplexity of SmolLM2-135M-Instruct in each scheme, for docs/publishing.md.

Usage: python benchmarks/perplexity.py. It needs transformers and compressed-tensors, and takes
several minutes on a processor that has no bfloat16 arithmetic.
"""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorkeep as tk

# Most of this model's layers have 576 inputs, which int4's default group does not divide.
SCHEMES = {"fp8": None, "fp8-block": None, "int4": 64, "mxfp4": None, "nvfp4": None}


def row(title, folder, tokens):
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        losses = [model(window[None], labels=window[None]).loss for window in tokens]
    size = Path(folder, "model.safetensors").stat().st_size / 2**20
    print(f"| {title} | {size:.0f} | {torch.stack(losses).mean().exp():.1f} |", flush=True)


if __name__ == "__main__":
    files = ["*config.json", "model.safetensors", "tokenizer.json"]
    base = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    text = " ".join(topics["specialnames"].split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(base).encode(text)[:4096]).reshape(4, -1)
    print("| Scheme | MiB | Perplexity |\n|---|--:|--:|")
    row("bfloat16", base, tokens)
    for scheme, group in SCHEMES.items():
        with tempfile.TemporaryDirectory() as folder:
            small = tk.open(base).adapt(tk.adapters.quantize(scheme, group_size=group))
            tk.save_pretrained(small, folder, files_from=base)
            row(scheme, folder, tokens)
