"""Load 8 GiB of bf16 onto a GPU, warm and cold, beside each peer that is installed.

Usage: python benchmarks/cuda.py [--gib N] [--device DEVICE] [--folder FOLDER]. Linux only.
"""

import argparse
import importlib.util
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import safetensors
from timing import measure

import tensorkeep as tk

SETUP = """
import torch, safetensors.torch, tensorkeep as tk, tensorkeep.compat.torch
device, gib = {device!r}, {gib}
host = torch.ones(1 << 30, dtype=torch.uint8, pin_memory=device != "cpu")

def done(result):
    torch.get_device_module(device).synchronize()
    return result

def streamed():
    from runai_model_streamer import SafetensorsStreamer
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        return {{name: t.to(device, copy=True) for name, t in streamer.get_tensors()}}

def prefetched():
    with safetensors.safe_open(path, "pt", device) as file:
        return {{name: tensor for name, tensor in file.prefetch()}}

def fast():
    from fastsafetensors import fastsafe_open
    with fastsafe_open([path], device=device, nogds=True) as file:
        return {{name: file.get_tensor(name).clone() for name in file.keys()}}
"""
# Title -> the package that it needs, and the work.
SIDES = {
    "A pinned copy (the floor)": ("torch", "[host.to(device, copy=True) for _ in range(gib)]"),
    "tensorkeep": ("torch", "tk.load(path, framework='torch', device=device, mode='copy')"),
    "The drop-in": ("torch", "tensorkeep.compat.torch.load_file(path, device)"),
    "safetensors": ("safetensors", "safetensors.torch.load_file(path, device)"),
    "runai-model-streamer": ("runai_model_streamer", "streamed()"),
    "fastsafetensors": ("fastsafetensors", "fast()"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=8)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--folder")
    args = parser.parse_args()
    sides = {
        title: f"done({work})"
        for title, (package, work) in SIDES.items()
        if importlib.util.find_spec(package)
    }
    if hasattr(safetensors.safe_open, "prefetch") and args.device != "cpu":  # from 0.9 on
        sides["safetensors, prefetch"] = "done(prefetched())"
    layer = tk.Lazy("bfloat16", (4096, 8192), lambda: np.ones((4096, 8192), "bfloat16"))
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        path = Path(folder) / "model.safetensors"
        layers = {f"layer.{i}": layer for i in range(16 * args.gib)}
        size = tk.save(layers, path, dedup="none", durable=True).nbytes
        setup = SETUP.format(device=args.device, gib=args.gib)
        runs = [measure(setup, list(sides.values()), path, 3, cold) for cold in (False, True)]
    print("| Loader | Warm, GB/s | Cold, GB/s | Peak host MiB |\n|---|--:|--:|--:|")
    for title, (warm, peaks), (cold, _) in zip(sides, *runs, strict=True):
        rates = [f"{size / median(times) / 1e9:.1f}" for times in (warm, cold)]
        print(f"| {title} | {' | '.join(rates)} | {median(peaks):.0f} |")


if __name__ == "__main__":
    main()
