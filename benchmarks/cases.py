"""The races on one local file or folder. Each side is a statement, run after the case's setup."""

from typing import NamedTuple


class Case(NamedTuple):
    title: str
    against: str
    data: str  # a key of DATA; its file is `path`
    ours: str
    theirs: str
    floor: str = ""  # what the machine itself needs for the work
    setup: str = ""
    cold: bool = False
    most_rounds: int = 100
    repeat: int = 1  # calls in each timing, for work too short to time once


# Imported on both sides before the clock starts.
PRELUDE = """
import glob, hashlib, os, numpy as np, ml_dtypes, tensorkeep as tk
import safetensors, safetensors.numpy as reference
import tensorkeep.compat.numpy as compat

def touch(arrays):
    return sum(int(np.asarray(a).reshape(-1).view("u1").max()) for a in arrays.values())

def bare_write(arrays):
    with open(out, "wb", buffering=0) as file:
        os.posix_fallocate(file.fileno(), 0, sum(a.nbytes for a in arrays))
        for array in arrays:
            file.write(array)

def files():
    return sorted(glob.glob(f"{path}/*.safetensors")) if os.path.isdir(path) else [path]

def bare_read():
    for file in files():
        np.fromfile(file, "u1")

def by_shard(load):
    return {name: value for file in files() for name, value in load(file).items()}
"""
TORCH = """
import torch, safetensors.torch as reference_torch, tensorkeep.compat.torch as compat_torch
"""
BIG = "tensors = {f'layer.{i}.weight': np.full((1024, 1024), i + 0.5, 'f4') for i in range(256)}\n"
MANY = "tensors = {f'model.layers.{i}.weight': np.full((4, 4), i, 'f4') for i in range(%d)}\n"
TEN = "tensors = {f'layer.{i}.weight': np.ones((64, 16 * (1 + i % 5)), 'f4') for i in range(10)}\n"
TWO = "tensors = {name: np.ones(1024, 'f4') for name in 'ab'}\n"
SAVE = "reference.save_file(tensors, path)"
MODEL = """
import huggingface_hub, shutil
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
shutil.copy(huggingface_hub.hf_hub_download(name, "model.safetensors"), path)
"""
DATA = {
    "big": BIG + SAVE,
    "pt": TORCH + BIG + "torch.save({k: torch.from_numpy(v) for k, v in tensors.items()}, path)",
    "many": MANY % 100_000 + SAVE,
    "ten": TEN + SAVE,
    "two": TWO + SAVE,
    "table": "tensors = {'t': np.ones((250_000, 256), 'f4')}\n" + SAVE,
    "model": MODEL,
    "many-shards": MANY % 100_000 + "tk.save(tensors, path, max_shard_size=800_000)",
    "shards": BIG + "tk.save(tensors, path, max_shard_size='256MiB')",
    "checksums": BIG + "tk.save(tensors, path, checksums=True)",
    "none": "open(path, 'w').close()",
}

LOAD, COPY, SAVE_OURS = "tk.load(path)", "tk.load(path, mode='copy')", "tk.save(tensors, out)"
NUMPY_LOAD, TORCH_LOAD = "reference.load_file(path)", "reference_torch.load_file(path)"
SAVE_THEIRS = "reference.save_file(tensors, out)"
WRITE = "bare_write(list(tensors.values()))"
JOINED = "bare_write([np.concatenate(list(tensors.values()), axis=None)])"
SCAN = "np.memmap(path, 'u1', 'r').max()"
MAP = "np.memmap(path, 'u1', 'r')"
COPY_FILE = "bare_write([np.memmap(path, 'u1', 'r')])"
IN_MEMORY = "np.concatenate(list(tensors.values()))"
AS_TORCH = TORCH + BIG + "state = {k: torch.from_numpy(v) for k, v in tensors.items()}"
ROWS = """
rows = np.random.default_rng(0).integers(250_000, size=2048)
mapped, read = tk.open(path).sliced("t"), tk.open(path, mode="copy").sliced("t")
table, start, fd = tk.load(path)["t"], tk.Header.read(path).data_start, os.open(path, os.O_RDONLY)

def loop():
    out = np.empty((len(rows), 256), "f4")
    for place, row in zip(out, rows.tolist()):
        os.preadv(fd, [place], start + row * 1024)
    return out
"""
STREAMS = """
import subprocess

def piped(read):
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as sender:
        read(sender.stdout)

def each_tensor(stream):
    for _ in tk.iter_load(stream):
        pass

def drain(file):
    while file.read(4 << 20):
        pass
"""

CASES = {
    "load": Case("Load 1 GiB (both lazy)", "torch loader", "big", LOAD, TORCH_LOAD, MAP, TORCH),
    "read": Case(
        "Load 1 GiB, read every byte",
        "numpy loader",
        "big",
        f"touch({LOAD})",
        f"touch({NUMPY_LOAD})",
        SCAN,
    ),
    "read-torch": Case(
        "Load 1 GiB, read every byte",
        "torch loader",
        "big",
        f"touch({LOAD})",
        f"touch({TORCH_LOAD})",
        SCAN,
        TORCH,
    ),
    "copy": Case("Load 1 GiB as copies", "numpy loader", "big", COPY, NUMPY_LOAD, "bare_read()"),
    "cold": Case(
        "Load 1 GiB as copies, cold cache",
        "numpy loader",
        "big",
        COPY,
        NUMPY_LOAD,
        "bare_read()",
        cold=True,
    ),
    "save": Case("Save 1 GiB", "numpy writer", "none", SAVE_OURS, SAVE_THEIRS, WRITE, BIG),
    "overwrite": Case(
        "Overwrite 1 GiB (synced, against not)",
        "numpy writer",
        "big",
        "tk.save(tensors, path)",
        "reference.save_file(tensors, path)",
        WRITE,
        BIG,
    ),
    "checked-load": Case(
        "Load 1 GiB with checksums, read every byte (checked, against not)",
        "numpy loader",
        "checksums",
        f"touch({LOAD})",
        f"touch({NUMPY_LOAD})",
        SCAN,
    ),
    "checked-copy": Case(
        "Copy 1 GiB with checksums (checked and kept, against not)",
        "numpy loader, writer",
        "checksums",
        "tk.save(tk.open(path), out)",
        f"reference.save_file({NUMPY_LOAD}, out)",
        COPY_FILE,
    ),
    "pt-load": Case(
        "Load a 1 GiB .pt (checked, against not)",
        "torch.load",
        "pt",
        "tk.load(path, framework='torch')",
        "torch.load(path)",
        "bare_read()",
        TORCH,
    ),
    "dumps": Case(
        "Save 1 GiB to bytes",
        "numpy writer",
        "none",
        "tk.dumps(tensors)",
        "reference.save(tensors)",
        IN_MEMORY,
        BIG,
    ),
    "many-open": Case(
        "Open and list 100,000 tensors",
        "safe_open",
        "many",
        "sorted(tk.open(path))",
        "safetensors.safe_open(path, 'np').keys()",
        "bare_read()",
    ),
    "many-load": Case(
        "Load 100,000 tensors (views, against copies)",
        "numpy loader",
        "many",
        LOAD,
        NUMPY_LOAD,
        "bare_read()",
    ),
    "many-shards": Case(
        "Load 100,000 tensors from 8 shards (views, against copies)",
        "numpy loader",
        "many-shards",
        LOAD,
        "by_shard(reference.load_file)",
        "bare_read()",
    ),
    "many-select": Case(
        "Load 100,000 tensors after `select` (views, against copies)",
        "numpy loader",
        "many",
        "tk.load(tk.open(path).select('weight'))",
        NUMPY_LOAD,
        "bare_read()",
    ),
    "many-rename": Case(
        "Load 100,000 tensors after `rename` (views, against copies)",
        "numpy loader",
        "many",
        "tk.load(tk.open(path).rename(('^model', 'net')))",
        NUMPY_LOAD,
        "bare_read()",
    ),
    "shards-rename": Case(
        "Load 1 GiB from 4 shards as copies, renamed",
        "numpy loader",
        "shards",
        "tk.load(tk.open(path).rename(('^layer', 'block')), mode='copy')",
        "by_shard(reference.load_file)",
        "bare_read()",
    ),
    "verify": Case(
        "Verify 1 GiB of checksums",
        "SHA-256 on one thread",
        "checksums",
        "tk.verify(path)",
        f"hashlib.sha256({MAP}).digest()",
        SCAN,
    ),
    "many-save": Case(
        "Save 100,000 tensors",
        "numpy writer",
        "none",
        SAVE_OURS,
        SAVE_THEIRS,
        JOINED,
        MANY % 100_000,
    ),
    "many-resave": Case(
        "Copy 100,000 tensors, file to file",
        "numpy loader, writer",
        "many",
        "tk.save(tk.open(path), out)",
        f"reference.save_file({NUMPY_LOAD}, out)",
        COPY_FILE,
    ),
    "convert": Case(
        "Convert a 1 GiB .pt (checked, against not)",
        "torch.load, torch writer",
        "pt",
        "tk.save(tk.open(path), out)",
        "reference_torch.save_file(torch.load(path), out, {'format': 'pt'})",
        COPY_FILE,
        TORCH,
    ),
    "cast": Case(
        "Cast 1 GiB to bf16, file to file",
        "torch",
        "big",
        "tk.save(tk.open(path).cast('bfloat16'), out)",
        f"reference_torch.save_file({{k: v.bfloat16() for k, v in {TORCH_LOAD}.items()}}, out)",
        "bare_write([np.memmap(path, 'u1', 'r')[: 1 << 29]])",
        TORCH,
    ),
    "transposed": Case(
        "Save a transposed 256 MiB array",
        "ascontiguousarray, numpy writer",
        "none",
        "tk.save({'w': a.T}, out)",
        "reference.save_file({'w': np.ascontiguousarray(a.T)}, out)",
        "bare_write([a])",
        "a = np.random.default_rng(0).random((8192, 8192), 'f4')",
    ),
    "model": Case(
        "Load SmolLM2-135M (both lazy)", "torch loader", "model", LOAD, TORCH_LOAD, MAP, TORCH
    ),
    "model-copy": Case(
        "Load SmolLM2-135M as copies", "numpy loader", "model", COPY, NUMPY_LOAD, "bare_read()"
    ),
    "model-save": Case(
        "Save SmolLM2-135M",
        "numpy writer",
        "model",
        SAVE_OURS,
        SAVE_THEIRS,
        WRITE,
        f"tensors = {COPY}",
    ),
    "ten-load": Case(
        "Load 10 small tensors (views, against copies)",
        "numpy loader",
        "ten",
        LOAD,
        NUMPY_LOAD,
        "bare_read()",
        repeat=2000,
    ),
    "ten-copy": Case(
        "Load 10 small tensors as copies",
        "numpy loader",
        "ten",
        COPY,
        NUMPY_LOAD,
        "bare_read()",
        repeat=2000,
    ),
    "ten-save": Case(
        "Save 10 small tensors, and delete the file",
        "numpy writer",
        "none",
        f"{SAVE_OURS}; os.unlink(out)",
        f"{SAVE_THEIRS}; os.unlink(out)",
        f"{JOINED}; os.unlink(out)",
        TEN,
        repeat=500,
    ),
    "ten-overwrite": Case(
        "Overwrite 10 small tensors (synced, against not)",
        "numpy writer",
        "none",
        SAVE_OURS,
        SAVE_THEIRS,
        JOINED,
        TEN,
        repeat=100,
    ),
    "ten-dumps": Case(
        "Save 10 small tensors to bytes",
        "numpy writer",
        "none",
        "tk.dumps(tensors)",
        "reference.save(tensors)",
        "b''.join(tensors.values())",
        TEN,
        repeat=2000,
    ),
    "two-load": Case(
        "Load two tensors of 4 KiB", "numpy loader", "two", LOAD, NUMPY_LOAD, repeat=3000
    ),
    "two-loads": Case(
        "Load them from bytes",
        "numpy loader",
        "two",
        "tk.loads(data)",
        "reference.load(data)",
        setup="data = open(path, 'rb').read()",
        repeat=3000,
    ),
    "two-dumps": Case(
        "Save them to bytes",
        "numpy writer",
        "none",
        "tk.dumps(tensors)",
        "reference.save(tensors)",
        setup=TWO,
        repeat=3000,
    ),
    "rows-map": Case(
        "2,048 random rows, from a map",
        "numpy's indexing",
        "table",
        "mapped[rows]",
        "table[rows]",
        setup=ROWS,
        repeat=200,
    ),
    "rows-read": Case(
        "2,048 random rows, by reads",
        "a loop of `preadv`",
        "table",
        "read[rows]",
        "loop()",
        setup=ROWS,
        repeat=20,
    ),
    "iter-load": Case(
        "`iter_load` of 1 GiB from a pipe",
        "reading the pipe",
        "big",
        "piped(each_tensor)",
        "piped(drain)",
        setup=STREAMS,
    ),
    "as-file": Case(
        "Read all of `as_file`, 1 GiB",
        "reading the file",
        "big",
        "drain(tk.as_file(tk.open(path)))",
        "drain(open(path, 'rb'))",
        setup=STREAMS,
    ),
    "compat-torch": Case(
        "Drop-in: load 1 GiB (both lazy)",
        "torch loader",
        "big",
        "compat_torch.load_file(path)",
        TORCH_LOAD,
        MAP,
        TORCH,
    ),
    "compat-model": Case(
        "Drop-in: SmolLM2-135M by get_slice",
        "safe_open",
        "model",
        *[
            f"f = {p}.safe_open(path, 'pt'); [f.get_slice(k)[...] for k in f.keys()]"
            for p in ("compat", "safetensors")
        ],
        MAP,
        TORCH,
    ),
    "compat-numpy": Case(
        "Drop-in: load 1 GiB as copies",
        "numpy loader",
        "big",
        "compat.load_file(path)",
        NUMPY_LOAD,
        "bare_read()",
    ),
    "compat-many": Case(
        "Drop-in: load 100,000 tensors",
        "numpy loader",
        "many",
        "compat.load_file(path)",
        NUMPY_LOAD,
        "bare_read()",
    ),
    "compat-ten": Case(
        "Drop-in: load 10 small tensors",
        "numpy loader",
        "ten",
        "compat.load_file(path)",
        NUMPY_LOAD,
        "bare_read()",
        repeat=2000,
    ),
    "compat-ten-torch": Case(
        "Drop-in: load 10 small tensors",
        "torch loader",
        "ten",
        "compat_torch.load_file(path)",
        TORCH_LOAD,
        MAP,
        TORCH,
        repeat=1000,
    ),
    "compat-save": Case(
        "Drop-in: save 1 GiB",
        "torch writer",
        "none",
        "compat_torch.save_file(state, out)",
        "reference_torch.save_file(state, out)",
        WRITE,
        AS_TORCH,
    ),
}
