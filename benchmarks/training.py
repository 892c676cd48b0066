"""What does not fit race.py's form: a manager's stall with FSDP2, reuse, and large listings."""

import argparse
import io
import os
import pickle
import shutil
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timing import run_python
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import tensorkeep as tk

OPEN = """
import pickle, sys, time
import %s
start = time.perf_counter()
result = %s
seconds = time.perf_counter() - start
print(seconds, int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10)
"""


def layers(count):
    return torch.nn.Sequential(*[torch.nn.Linear(1024, 1024, bias=False) for _ in range(count)])


def stall_on(rank, ranks, folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting{ranks}", rank=rank, world_size=ranks)
    model, options = layers(64), {"group": dist.group.WORLD} if ranks > 1 else {}
    for module in [*model, model] if ranks > 1 else ():
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 1024)).sum().backward()
    optimizer.step()

    def theirs(step):
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        return dcp.async_save(state, checkpoint_id=folder / "theirs")

    times = [[], []]
    with tk.CheckpointManager(folder / f"ours{ranks}", keep=1, **options) as manager:
        sides = [lambda step: manager.save(step, {"m": model, "o": optimizer}), theirs]
        for step in range(12):
            for side in (step % 2, 1 - step % 2):
                dist.barrier()
                start = time.perf_counter()
                future = sides[side](step)
                times[side].append(time.perf_counter() - start)
                future.result()
    dist.all_reduce(slowest := torch.tensor(times), dist.ReduceOp.MAX)  # which holds up the step
    times = slowest.tolist()
    ours, other = (median(own[1:]) for own in times)
    if not rank:
        print(f"Stall on {ranks}: {ours:.3f} s, async_save {other:.3f} s: {other / ours:.2f} times")
        print(f"  the first save: {times[0][0]:.3f} s, async_save {times[1][0]:.3f} s")
    dist.destroy_process_group()


def stall(folder, _):
    for ranks in (1, 2):
        torch.multiprocessing.spawn(stall_on, (ranks, folder), ranks)
        shutil.rmtree(folder / "theirs")


def reuse(folder, _):
    model, seen, shares = layers(100).requires_grad_(False), set(), []
    optimizer = torch.optim.AdamW(model[-1].requires_grad_().parameters())
    with tk.CheckpointManager(folder / "reuse", reuse=True) as manager:
        for step in range(5):
            model[-1](torch.randn(1, 1024)).sum().backward()
            optimizer.step()
            result = manager.save(step, {"model": model, "optimizer": optimizer}).result()
            new = {s.st_ino: s.st_size for s in map(os.stat, result.files) if s.st_ino not in seen}
            seen |= new.keys()
            shares.append(f"{sum(new.values()) / result.nbytes:.1%}")
    print("Bytes written by each save, with 1% of the weights trained:", *shares)


def write_listing(folder, ranks):
    """The pieces of Llama-70B with AdamW, each of four values."""
    size, places = torch.Size, {}
    names = [f"{part}.{i}" for part in ("model", "exp_avg", "exp_avg_sq") for i in range(723)]
    torch.save(torch.ones(1, 4), piece := io.BytesIO())
    properties, piece = meta.TensorProperties(torch.float32), piece.getvalue()
    tensors = {
        name: meta.TensorStorageMetadata(
            properties,
            size([ranks, 4]),
            [meta.ChunkStorageMetadata(size([rank, 0]), size([1, 4])) for rank in range(ranks)],
        )
        for name in names
    }
    for rank in range(ranks):
        (folder / (file := f"__{rank}_0.distcp")).write_bytes(piece * len(names))
        for i, name in enumerate(names):
            place = _StorageInfo(file, i * len(piece), len(piece))
            places[meta.MetadataIndex(name, size([rank, 0]), rank)] = place
    (folder / ".metadata").write_bytes(pickle.dumps(meta.Metadata(tensors, None, places)))


def listing(folder, ranks):
    (folder := folder / "pieces").mkdir()
    writer = torch.multiprocessing.get_context("spawn").Process(
        None, write_listing, args=(folder, ranks)
    )
    writer.start()
    writer.join()
    sides = {
        "tk.open": ("tensorkeep as tk", "tk.open(sys.argv[1])"),
        "pickle.load": (
            "torch.distributed.checkpoint",
            "pickle.load(open(sys.argv[1] + '/.metadata', 'rb'))",
        ),
    }
    for name, side in sides.items():
        seconds, peak = run_python(OPEN % side, folder).split()
        print(f"{723 * 3 * ranks:,} pieces, {name}: {float(seconds):.1f} s, {peak} MiB")


def long_list(folder, _):
    tree = {"order": torch.randperm(10**6).tolist()}
    for name, save, load in [
        ("ours", tk.save_tree, tk.load_tree),
        ("torch", torch.save, torch.load),
    ]:
        times = []
        for _ in range(5):
            start = time.perf_counter()
            save(tree, folder / name)
            middle = time.perf_counter()
            load(folder / name)
            times.append((middle - start, time.perf_counter() - middle))
        print(
            "A million ints, {}: save {:.3f} s, load {:.3f} s".format(
                name, *map(median, zip(*times, strict=True))
            )
        )


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (stall, reuse, listing, long_list)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(jobs)}")
    parser.add_argument("--ranks", type=int, default=64, help="of the listing")
    args = parser.parse_args()
    for name in args.names or jobs:
        with tempfile.TemporaryDirectory() as scratch:
            jobs[name](Path(scratch), args.ranks)
