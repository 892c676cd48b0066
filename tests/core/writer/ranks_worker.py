"""Run on each rank by test_ranks.py: python ranks_worker.py JOB RANK RANKS FOLDER"""

import os
import random
import signal
import sys
import time
from collections import OrderedDict
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import init_device_mesh as make_mesh
from torch.distributed.tensor.placement_types import _StridedShard

import tensorkeep as tk


def whole_tensors():
    torch.manual_seed(0)
    tensors = {
        "rows": torch.randn(7, 5),
        "columns": torch.randn(3, 10, 2).bfloat16(),
        "few": torch.randn(2, 3),  # one of three ranks gets nothing
        "large": torch.randn(1100, 2501),
        "same": torch.arange(4),
        "scalar": torch.tensor(1.5),
    }
    return tensors | {"plain": torch.ones(3), "tied": tensors["few"]}


def distributed(tensors, mesh):
    placements = {
        "columns": Shard(1),
        "large": Shard(1),
        "same": Replicate(),
        "scalar": Replicate(),
    }
    result = {
        name: distribute_tensor(value, mesh, [placements.get(name, Shard(0))])
        for name, value in tensors.items()
    }
    return result | {"plain": tensors["plain"], "tied": result["few"].detach()}


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def save_and_load(folder, rank, mesh):
    whole, group = whole_tensors(), dist.group.WORLD
    ours = distributed(whole, mesh)
    for name, options in [("one", {}), ("many", {"max_shard_size": 100, "checksums": True})]:
        result = tk.save(ours, folder / name, group=group, **options)
        alone = tk.save(whole, folder / f"{name}-{rank}", **options)
        assert [Path(f).read_bytes() for f in result.files] == [
            Path(f).read_bytes() for f in alone.files
        ]
        assert result.aliases == {"tied": "few"}
    target = distributed({name: value * 0 for name, value in whole.items()}, mesh)
    restored, _ = tk.restore(target, folder / "one")
    tk.load_into(target, folder / "many")
    for name, value in ours.items():
        for own in (target[name], restored[name]):
            assert type(own) is type(value)
            assert torch.equal(*(getattr(t, "_local_tensor", t) for t in (own, value)))

    before = contents(folder / "many")

    def fail_on(which):
        def progress(done, total):
            if rank == which:
                raise OSError("the disk is full")

        return {"progress": progress}

    bad = ours | {"bad": 1} if rank == 2 else ours
    summed = DTensor.from_local(torch.ones(2), mesh, [Partial()])
    for tensors, options, message in [
        *[(ours, fail_on(which), "disk is full") for which in range(3)],
        (bad, {}, "'bad' is a int"),
        (ours | {"rng": torch.tensor(rank)}, {}, "differ in 'rng'"),
        (ours | {f"own{rank % 2}": torch.tensor(rank)}, {}, "different values.*'own0'"),
        (ours | {f"own{rank % 2}": torch.ones(rank)}, {}, "shape of tensor 'own0'"),
        (ours, {"metadata": {"rank": str(rank)}}, "metadata"),
        ({"p": summed}, {}, "Partial|P\\(sum\\)"),
    ]:
        with pytest.raises(Exception, match=message):
            tk.save(tensors, folder / "many", max_shard_size=100, group=group, **options)
        dist.barrier()
        assert contents(folder / "many") == before
    with pytest.raises(Exception, match="shards need a folder"):
        tk.save(ours, folder / "one", max_shard_size=100, group=group)
    for odd in (rank, {rank: 1}, [0] * rank, Holder({rank: torch.ones(1)})):
        with pytest.raises(ValueError, match="plain values at 'odd"):
            tk.save_tree({"w": ours["rows"], "odd": odd}, folder / "tree", group=group)
    with pytest.raises(TypeError, match="group="):
        tk.save(ours, folder / "no group")

    del ours["tied"]
    state = {"model": ours, "step": 7, "config": {"betas": (0.9, 0.99), "sizes": [1, 2]}}
    state["layers"] = [{"w": ours["rows"] * 2}, {"w": ours["few"] * 2}]
    dcp.save(state, checkpoint_id=folder / "distcp")
    writer = dcp.HuggingFaceStorageWriter(str(folder / "ranks"), save_distributed=True)
    dcp.save(ours, storage_writer=writer)
    if not rank:
        torch.save({"w": ours["rows"]}, folder / "piece.pt")
    rows = whole["rows"].chunk(3)[rank].clone()
    shard = sharded_tensor.Shard.from_tensor_and_offsets(rows, [3 * rank, 0], rank)
    old_kind = sharded_tensor.init_from_local_shards([shard], 7, 5)
    save_as_verl(ours | {"rows": old_kind}, folder / "verl")


def save_as_verl(state, folder):
    folder.mkdir(exist_ok=True)
    end = f"world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    torch.save(state, folder / f"model_{end}")
    torch.save({"state": {}}, folder / f"optim_{end}")
    torch.save({"lr_scheduler": {"last_epoch": 5}}, folder / f"extra_state_{end}")


def option_pairs(folder, rank, mesh):
    import option_pairs as pairs
    import safetensors.numpy
    from support import shrink_chunks

    shrink_chunks(pytest.MonkeyPatch())
    for number, case in enumerate(pairs.cases(2, store=[False])):
        os.makedirs(own := folder / f"{number}-{rank}")
        model = pairs.Model(case)
        source = pairs.source_of(case, model, own)
        if case.transform is None:
            a = distribute_tensor(torch.from_numpy(model.arrays[pairs.A]), mesh, [Shard(1)])
            (source["net"] if case.tree else source)["a.weight" if case.tree else pairs.A] = a
        save = tk.save_tree if case.tree and not case.transform else tk.save
        options = pairs.options_of(case, model)
        if case.transform is None and not case.metadata:
            case.metadata, options["metadata"] = True, pairs.METADATA  # or torch's would be added
        save(source, folder / str(number), group=dist.group.WORLD, **options)
        pairs.judge(folder / str(number), case, model, safetensors.numpy)


def disagreements(folder, rank, mesh):
    group, ones = dist.group.WORLD, {"a": torch.ones(4), "b": torch.ones(4)}
    replicas = DTensor.from_local(
        torch.full([2], float(rank)), mesh, [Replicate()], run_check=False
    )
    drawn = tk.Lazy("int64", (), lambda: np.int64(rank))
    out = folder / "out"
    for tensors, dest, options, message in [
        (ones, folder / f"out{rank}", {}, "destinations.*out0.*out1"),
        (ones, out, {"stem": f"s{rank}"}, "destinations"),
        (ones, out, {"max_shard_size": [16, "a lot"][rank]}, "positive size"),
        (ones, [out, None][rank], {}, "destination is a path"),
        (ones, out, {"threads": 1 - rank}, "at least 1"),
        ({"r": replicas}, out, {}, "replicas of tensor 'r'"),
        (ones | {"drawn": drawn}, out, {}, "differ in 'drawn'"),
        (ones, "memory://own", {"max_shard_size": 16}, "1 of the 2 files.*share"),
    ]:
        for save in (tk.save, tk.save_tree):
            with pytest.raises(Exception, match=message):
                save(tensors, dest, group=group, **options)
    with pytest.raises(Exception, match="'checksum'"):
        tk.save_tree(ones, out, group=group, **({"checksum": True} if rank else {}))
    assert not list(folder.glob("out*")) and not list(folder.glob(".tensorkeep*"))
    dist.barrier()
    impatient = dist.new_group(timeout=timedelta(seconds=2))
    slow = tk.Lazy("f4", (), lambda: time.sleep(4 * rank) or np.float32(1))
    tk.save({"w": slow}, folder / "slow", group=impatient)
    with mock.patch("os.lstat", side_effect=AssertionError) if rank else nullcontext():
        tk.save(ones, folder / "new", group=group, max_shard_size=16)  # NFS would remember a look
    os.chdir(folder)
    tk.save(ones, [out, "./out"][rank], group=group)


def pairs_and_disagreements(*arguments):
    option_pairs(*arguments)
    disagreements(*arguments)


def two_axes(folder, rank, _):
    mesh, whole = make_mesh("cpu", (2, 2)), torch.arange(120.0).reshape(8, 15)
    placements = [
        [Shard(0), Shard(1)],
        [Replicate(), Shard(1)],
        [Shard(1), Shard(1)],
        [_StridedShard(0, split_factor=2), Shard(0)],  # FSDP2 over tensor parallelism
    ]
    tensors = {str(i): distribute_tensor(whole, mesh, own) for i, own in enumerate(placements)}
    tk.save(tensors, folder / "m", group=dist.group.WORLD)
    assert all(np.array_equal(array, whole) for array in tk.load(folder / "m").values())
    save_as_verl(tensors, folder / "strided")
    save_as_verl({name: tensors[name] for name in "012"}, folder / "verl")
    target = {name: value * 0 for name, value in tensors.items()}
    tk.load_into(target, folder / "m")
    assert all(torch.equal(target[n].to_local(), tensors[n].to_local()) for n in tensors)
    stages = make_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
    own = distribute_tensor(whole + rank // 2, stages["data"], [Shard(0)])
    with pytest.raises(ValueError, match=r"different values.*pipeline stages"):
        tk.save({"w": own}, folder / "m", group=dist.group.WORLD)


def llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 22, "vocab_size": 50, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


TOKENS = torch.arange(12).reshape(2, 6)


def train(model, optimizer):
    """Every rank has the same batch, so the number of ranks does not matter."""
    for _ in range(2):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()


def fsdp(folder, rank, mesh):
    model = llama()
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    options = {"group": dist.group.WORLD, "max_shard_size": "10KB"}
    if (folder / "run").exists():
        tk.load_into(state, folder / "run")
        tk.save_tree(state, folder / "again", **options)
    train(model, optimizer)
    state["step"] += 2
    tk.save_tree(state, folder / ("run" if state["step"] == 2 else "end"), **options)
    tk.save(model.state_dict(), folder / "model", **options)
    save_as_verl(model.state_dict(), folder / f"verl{dist.get_world_size()}")


def layers(names="0123"):
    made = {}
    for name in names:
        torch.manual_seed(int(name))
        made[name] = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    return torch.nn.Sequential(OrderedDict(made))


def in_groups(model):
    named = list(model.named_parameters())
    ends = {"weight": 0.1, "bias": 0.0}
    return [
        {"params": [p for n, p in named if n.endswith(end)], "weight_decay": decay}
        for end, decay in ends.items()
    ]


def laid_out(kind, mesh=None):
    """A fresh state. Pipeline stages split the layers, and with four ranks each has two."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, make = layers(), torch.optim.AdamW
    if kind in ("ddp", "zero"):
        model = torch.nn.parallel.DistributedDataParallel(model)
    if kind == "zero":
        make = partial(ZeroRedundancyOptimizer, optimizer_class=make)
    if kind == "stages":
        grid = make_mesh("cpu", (2, mesh.size() // 2), mesh_dim_names=("stage", "data"))
        model, mesh = layers(["01", "23"][grid.get_coordinate()[0]]), grid["data"]
    if kind == "fsdp" or (kind == "stages" and mesh.size() > 1):
        fully_shard(model, mesh=mesh)
    optimizer = make(in_groups(model), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def layouts(folder, rank, mesh):
    """Each resumes bit for bit, with batches that differ between ranks."""

    def advance(state, steps):
        for step in steps:
            torch.manual_seed(10 * step + rank)
            state["model"].zero_grad()
            state["model"](torch.randn(5, 4)).pow(3).sum().backward()
            state["optimizer"].step()
            state["scheduler"].step()

    def local(state):
        return [
            getattr(t, "_local_tensor", t).clone() for t in state["model"].state_dict().values()
        ]

    def manager(name):
        return tk.CheckpointManager(folder / name, group=dist.group.WORLD, max_shard_size=200)

    for kind in ("ddp", "zero", "fsdp", "stages") if mesh.size() == 2 else ["stages"]:
        whole, resumed = laid_out(kind, mesh), laid_out(kind, mesh)
        advance(whole, [1, 2])
        with manager(kind) as run:
            run.save(2, whole)
            run.load_into(resumed)
        assert all(map(torch.equal, local(whole), local(resumed)))
        advance(whole, [3, 4])
        advance(resumed, [3, 4])
        assert all(map(torch.equal, local(whole), local(resumed)))
        for other in ("zero", "fsdp", "stages"):
            with manager(kind) as run, manager(f"{kind}-as-{other}") as again:
                run.load_into(state := laid_out(other, mesh))
                again.save(2, state)
    with pytest.raises(ValueError, match="cannot be put together"):
        tk.save_tree(
            {"m": (own := layers(str(rank))), "o": torch.optim.SGD(in_groups(own)[: 1 + rank % 2])},
            folder / "x",
            group=dist.group.WORLD,
        )


def managed(folder, rank, mesh):
    """Trains to step 6 with dropout, once whole and once with a SIGTERM to one rank."""
    torch.manual_seed(0)
    nn, ranks = torch.nn, dist.get_world_size()
    model = nn.Sequential(nn.Linear(4, 40), nn.Dropout(), nn.Linear(40, 7), nn.Linear(7, 1))
    model[0].requires_grad_(False)
    for module in [model[0], model[2], model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(rank)
    own = tk.PerRank({"seen": 0, "last": torch.zeros(rank + 1)})
    state = {"model": model, "optimizer": optimizer, "rng": tk.RandomState(), "own": own}
    options = {"keep": 2, "reuse": True, "max_shard_size": 600, "stop_on": [signal.SIGTERM]}

    def run(name, stop_at=None):
        with tk.CheckpointManager(folder / name, group=dist.group.WORLD, **options) as manager:
            for step in range((manager.load_into(state) or 0) + 1, 7):
                optimizer.zero_grad()
                model(inputs := torch.randn(5, 4)).square().mean().backward()
                optimizer.step()
                own.value["seen"] += rank + 1
                own.value["last"] += inputs[0, 0]
                if step == stop_at and rank == ranks - 1:
                    signal.raise_signal(signal.SIGTERM)
                manager.save(step, state, metrics={"rank": rank})
                if manager.should_stop():
                    break
        return manager

    if (folder / "whole").exists():
        manager = tk.CheckpointManager(folder / "whole", group=dist.group.WORLD)
        with pytest.raises(tk.RestoreError, match=r"each of 2 ranks.*on_resize='keep'"):
            manager.load_into(state)
        manager.load_into(state | {"own": tk.PerRank(own.value, on_resize="keep")})
        assert own.value["seen"] == 0
        tk.save_tree({"model": model, "optimizer": optimizer}, folder / "3", group=dist.group.WORLD)
        return
    tk.save_tree(state, folder / "start", group=dist.group.WORLD)
    assert run("whole").steps == [5, 6]
    assert any(file.stat().st_nlink == 2 for file in (folder / "whole").rglob("*.safetensors"))
    tk.load_into(state, folder / "start")
    assert run("broken", stop_at=3).latest == 3
    tk.load_into(state, folder / "start")
    run("broken")
    assert own.value["seen"] == 6 * (rank + 1)

    with tk.BackgroundSaver() as saver:  # a failure on one rank is every rank's, and passes
        with pytest.raises(Exception, match="is a range"):
            saver.save_tree({"x": range(1) if rank else 1}, folder / "x", group=dist.group.WORLD)
        saver.save_tree({"x": tk.PerRank(rank)}, folder / "x", group=dist.group.WORLD)
        for _ in range(50):  # training's collectives, meanwhile
            dist.all_reduce(torch.ones(3))
    assert tk.load_tree(folder / "x") == {"x": {"ranks": 2, "per_rank": {0: 0, 1: 1}}}


def memory(folder, rank, mesh):
    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10

    value = DTensor.from_local(torch.full((16384, 4096), float(rank)), mesh, [Shard(1)])
    before = peak()
    tk.save({"w": value}, folder / "m", group=dist.group.WORLD)
    tk.load_into({"w": value}, folder / "m")
    assert peak() - before < 100 and (value.to_local() == rank).all()


if __name__ == "__main__":
    job, rank, ranks, folder = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(folder / f"store-{job}-{ranks}"), ranks)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60)
    )
    globals()[job](folder, rank, make_mesh("cpu", (ranks,)))
    dist.barrier()
    dist.destroy_process_group()
