"""The client's processor time for a GiB from the throttled server, as S3 with no TLS."""

import tempfile
from pathlib import Path
from statistics import median

from cases import BIG, PRELUDE, TORCH
from timing import run_python
from workflows import S3, SERVED

ROUNDS = """
import time
sides = [lambda: tk.load("s3://remote/model.safetensors.index.json", framework="torch"), streamed]
for turn in range(4):
    for side in sides:
        start = time.process_time()
        side()
        print(time.process_time() - start)
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        start, path = f"import sys; path = sys.argv[1]\n{PRELUDE}", Path(scratch, "remote")
        run_python(start + BIG + "tk.save(tensors, path, max_shard_size='256MiB')", path)
        times = list(map(float, run_python(start + TORCH + SERVED + S3 + ROUNDS, path).split()))
    ours, theirs = median(times[2::2]), median(times[3::2])
    print(f"{ours:.2f} s, runai-model-streamer {theirs:.2f} s: {theirs / ours:.1f} times less")
