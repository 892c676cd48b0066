"""A delta's size, the cost of a chain, and the memory for 2 GiB. race.py has the speeds."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import zstandard
from cases import PRELUDE
from timing import run_python
from workflows import STEP

import tensorkeep as tk

PEAK = """
import os, sys, tensorkeep as tk
os.chdir(sys.argv[1])
{job}
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024)
"""
JOBS = {
    "make": "tk.save_delta('big-new', 'big-delta', base='big-old')",
    "apply": "tk.save(tk.open('big-old').adapt(tk.adapters.delta('big-delta')), 'out')",
}


def sizes(old, new, delta):
    pairs = [(old[name].view("u2"), new[name].view("u2")) for name in old]
    changes = sum(np.count_nonzero(a != b) for a, b in pairs)
    xor = sum(len(zstandard.compress((a ^ b).tobytes(), 1)) for a, b in pairs)
    size, whole = os.path.getsize(delta), sum(a.nbytes for a, _ in pairs)
    print(f"{size:,} bytes: {size / changes:.2f} for each change, {whole / size:.0f} times smaller")
    print(f"{xor / size:.2f} times smaller than XOR with zstd at level 1")


def chain(folder, old, new):
    tk.save_delta(old, folder / "back.safetensors", base=new)
    steps = [tk.adapters.delta(folder / f"{name}.safetensors") for name in ("delta", "back")]
    for length in (1, 100):
        start = time.perf_counter()
        tk.load(old.adapt(*(steps * length)[:length]))
        print(f"Load after a chain of {length}: {time.perf_counter() - start:.2f} s")


def memory(folder, old, new):
    for name, side in (("old", old), ("new", new)):
        copies = tk.merge(*[side.rename(("^", f"{i}.")) for i in range(8)])
        tk.save(copies.concat(copies, "table"), folder / f"big-{name}")
    for name, job in JOBS.items():
        peak = float(run_python(PEAK.format(job=job), folder))
        print(f"Peak to {name} a delta of one 2 GiB tensor, file to file: {peak:.0f} MiB")
    assert tk.diff(folder / "out", folder / "big-new").equal


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "step")
        run_python(f"import sys; path = sys.argv[1]\n{PRELUDE}\n{STEP}", folder)
        old, new = (tk.open(folder / f"{name}.safetensors") for name in ("old", "new"))
        sizes(old, new, folder / "delta.safetensors")
        chain(folder, old, new)
        memory(folder, old, new)
