"""Peak resident memory and time of each streaming job, at two sizes. Every tensor is 1 GiB.

Usage: python benchmarks/memory.py [FOLDER], which needs about 15 GiB free. Linux only.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from timing import run_python

SCRIPT = """
import os, shutil, sys, time, numpy as np, tensorkeep as tk
from collections import deque
os.chdir(sys.argv[1])
rows = lambda: (np.full((256, 16384), i, "f4") for i in range(64))
lazy = {{f"t{{i}}": tk.Lazy("float32", (16384, 16384), rows) for i in range(int(sys.argv[2]))}}
LORA = {{"t0.lora_down.weight": np.ones((8, 16384), "f4"), "t0.alpha": np.array(8.0, "f4")}}
LORA["t0.lora_up.weight"] = np.ones((16384, 8), "f4")
weights = lambda: tk.open("a").rename(("$", ".weight"))
FP8 = {{"quantization_config": {{"quant_method": "fp8", "weight_block_size": [128, 128]}}}}
def fp8():
    codes = weights().cast("float8_e4m3fn")
    return tk.merge(codes, {{f"{{n}}_scale_inv": np.ones((128, 128), "f4") for n in codes}})
start, cpu = time.perf_counter(), os.times().user
{job}
print(time.perf_counter() - start, os.times().user - cpu)
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024)
"""
JOBS = {
    "Write from `Lazy`, with checksums": "tk.save(lazy, 'a', checksums=True)",
    "Write with `Writer`": "with tk.Writer('out') as w: [w.add(*item) for item in lazy.items()]",
    "Reshard": "tk.save(tk.open('a'), 'b', max_shard_size='512MiB')",
    "Merge": "tk.save(tk.merge('b', {'x': np.ones(1)}), 'out')",
    "Verify": "assert tk.verify('a').checked == len(lazy)",
    "Read all of `as_file`": "shutil.copyfileobj(tk.as_file(tk.open('a')), open(os.devnull, 'wb'))",
    "`iter_load` from a pipe": "pipe = os.popen('cat a'); deque(tk.iter_load(pipe.buffer), 0)",
    "Compare": "assert tk.diff('a', 'b').equal",
    "Average two": "tk.save(tk.combine(lambda a, b: (a + b) / 2, 'a', 'b'), 'out')",
    "Merge a LoRA": "tk.save(weights().adapt(tk.adapters.lora(LORA)), 'out')",
    "Dequantise block FP8": "tk.save(fp8().dequantize('float32', config=FP8), 'out')",
    "Quantise to int4": "tk.save(weights().adapt(tk.adapters.quantize('int4', where='')), 'out')",
}
MAKE_PT = """
import sys, torch
torch.save({"a": torch.ones(16384, 16384), "b": torch.ones(16384, 16384)}, sys.argv[1])
"""
PT_JOBS = {
    "Convert a 2 GiB .pt to bf16": "tk.save(tk.open('m.pt').cast('bfloat16'), 'out')",
    "The same, transposed": "tk.save(tk.open('m.pt').cast('bfloat16').transpose(''), 'out')",
}


def measured(job, folder, gib):
    seconds, cpu, peak = map(float, run_python(SCRIPT.format(job=job), folder, gib).split())
    (folder / "out").unlink(missing_ok=True)
    return f"{peak:.0f} | {seconds / gib:.2f} ({cpu / gib:.2f})"


def main(folder):
    columns = []
    for gib in (1, 4):
        columns.append([measured(job, folder, gib) for job in JOBS.values()])
        (folder / "a").unlink()
        shutil.rmtree(folder / "b")
    print("| Job | 1 GiB: peak MiB | s per GiB | 4 GiB: peak MiB | s per GiB |")
    print("|---|--:|--:|--:|--:|")
    for row in zip(JOBS, *columns, strict=True):
        print(f"| {' | '.join(row)} |")
    run_python(MAKE_PT, folder / "m.pt")
    print("\n| Job | Peak MiB | s per GiB |\n|---|--:|--:|")
    for title, job in PT_JOBS.items():
        print(f"| {title} | {measured(job, folder, 2)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as name:
        main(Path(name))
