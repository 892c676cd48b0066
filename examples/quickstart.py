"""Save a small model with tied weights, load it back, and convert it into bfloat16 shards."""

import tempfile
from pathlib import Path

import numpy as np

import tensorkeep as tk


def main(folder):
    rng = np.random.default_rng(0)
    embedding = rng.standard_normal((1000, 64), dtype="float32")
    weights = {
        "embed.weight": embedding,
        "block.weight": rng.standard_normal((64, 64), dtype="float32"),
        "head.weight": embedding,
    }
    result = tk.save(weights, folder / "model.safetensors", checksums=True)
    print(f"Saved {result.nbytes:,} bytes. Stored once: {result.aliases}")

    loaded = tk.load(folder / "model.safetensors")
    print("Still tied:", np.shares_memory(loaded["embed.weight"], loaded["head.weight"]))

    with tk.open(folder / "model.safetensors", verify=True) as checkpoint:
        shards = tk.save(checkpoint.cast("bfloat16"), folder / "bf16", max_shard_size="100KB")
    print("Converted:", *[Path(file).name for file in shards.files])

    for name, change in tk.diff(loaded, folder / "bf16").changed.items():
        print(f"{name}: largest rounding error {change.max_error:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
