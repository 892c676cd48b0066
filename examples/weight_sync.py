"""Send a trainer's weights to an inference server after every step, through a folder or a store.

    python examples/weight_sync.py train FOLDER_OR_URL
    python examples/weight_sync.py serve FOLDER_OR_URL    # in another process, at any time

It needs torch, transformers and fsspec.
"""

import re
import sys
import time

import fsspec
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tensorkeep as tk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def publish(model, place, step, previous, full_every):
    """Write this step's files, and return the weights that the next delta is made from."""
    weights = tk.load(tk.open(model.state_dict(), framework="torch").cast("bfloat16"), mode="copy")
    if previous is not None:
        size = tk.save_delta(weights, f"{place}/delta-{step}.safetensors", base=previous).nbytes
        print(f"Step {step}: a delta of {size:,} bytes", flush=True)
    if previous is None or step % full_every == 0:  # for servers that join late
        tk.save(weights, f"{place}/full-{step}.safetensors", checksums=True)
    return weights


def train(place, steps=10, full_every=4):
    store, folder = fsspec.core.url_to_fs(place)
    store.makedirs(folder, exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    previous = publish(model, place, 0, None, full_every)
    for step in range(1, steps + 1):
        tokens = torch.randint(model.config.vocab_size, (1, 16))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        previous = publish(model, place, step, previous, full_every)
    return previous


def published(place, kind):
    """The steps that have such a file. A file shows under its name only once it is complete."""
    store, folder = fsspec.core.url_to_fs(place)
    store.invalidate_cache()
    names = store.ls(folder, detail=False) if store.exists(folder) else []
    return {int(m[1]) for name in names if (m := re.search(rf"{kind}-(\d+)\.safetensors$", name))}


def catch_up(model, place, step):
    """Bring the model from `step`, which is None at first, to the newest one, and return that."""
    deltas, newest = published(place, "delta"), max(published(place, "full"), default=None)
    if newest is not None and (step is None or (step < newest and step + 1 not in deltas)):
        tk.load_into(model, f"{place}/full-{newest}.safetensors", verify=True)
        step = newest
    while step is not None and step + 1 in deltas:
        tk.apply_delta(model, f"{place}/delta-{step + 1}.safetensors")
        step += 1
    return step


def serve(place, last_step=10):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL), dtype="bfloat16")
    step = None
    while step is None or step < last_step:
        before, step = step, catch_up(model, place, step)
        if step != before:
            print(f"Serving step {step}", flush=True)
        time.sleep(0.2)  # a real server answers requests here, and never during an update
    return model


if __name__ == "__main__":
    {"train": train, "serve": serve}[sys.argv[1]](sys.argv[2])
