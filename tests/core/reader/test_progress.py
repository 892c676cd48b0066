"""`progress=` on the loading functions, and `partition`."""

import pickle
import threading

import numpy as np
import pytest
from support import W, assert_same

import tensorkeep as tk

A = np.arange(400, dtype="f4").reshape(20, 20)
TREE = {"a": A, "tied": A, "b": -A, "step": 3}


def template():
    return {name: np.zeros_like(value) for name, value in TREE.items() if name != "step"} | {
        "step": 0
    }


LOADS = {
    "load": tk.load,
    "load_tree": tk.load_tree,
    "restore": lambda source, **options: tk.restore(template(), source, **options),
    "load_into": lambda source, **options: tk.load_into(template(), source, **options),
    "cast": lambda source, mode, **options: tk.load(tk.open(source).cast("f8"), **options),
    "map": lambda source, mode, **options: tk.load(tk.open(source).map(abs), **options),
}


def check(steps, least):
    dones, totals, threads = zip(*steps, strict=True)
    assert list(dones) == sorted(dones) and dones[0] == 0 and set(totals) == {dones[-1]}
    assert set(threads) == {threading.get_ident()} and len(set(dones)) >= least


@pytest.mark.parametrize("name", LOADS)
def test_progress_rises_to_the_total_and_can_cancel(path, name, mode, tiny_chunks):
    tk.save_tree(TREE, path, checksums=True)
    for verify in (False, True):
        steps = []
        options = {"mode": mode, "verify": verify, "threads": 1 + 2 * verify}
        LOADS[name](
            path,
            progress=lambda *step, to=steps: to.append((*step, threading.get_ident())),
            **options,
        )
        check(steps, 20 if mode == "copy" and not verify else 2)
        assert steps[-1][0] == A.nbytes * {"load": 2, "load_tree": 2, "cast": 4, "map": 2}.get(
            name, 3
        )

    def cancel(done, total):
        if done:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        LOADS[name](path, mode=mode, progress=cancel)
    assert "tensorkeep" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_progress_in_each_framework(torch, jax, path, framework, tiny_chunks):
    tk.save_tree(TREE, path)
    steps = []
    options = {"progress": lambda *step: steps.append((*step, threading.get_ident())), "threads": 1}
    loaded = tk.load(path, mode="copy", framework=framework, **options)
    check(steps, 20)
    steps.clear()
    tk.restore(loaded | {"step": 0}, path, **options)
    check(steps, 20)


def test_a_load_within_a_function_or_the_callback_is_not_counted(tiny_chunks):
    data, dones = tk.dumps({"a": A}), []

    def report(done, total):
        tk.loads(data, mode="copy")
        dones.append(done)

    lazy = tk.Lazy("float32", A.shape, lambda: tk.loads(data, mode="copy")["a"])
    tk.load({"a": lazy}, progress=report)
    assert dones[1] < 100


@pytest.mark.parametrize("world", [1, 2, 3, 4, 7])
def test_a_partition_is_torchs_chunk_and_contiguous(torch, path, world, mode):
    tensors = {"row": A[:5], "column": A[:, :9].copy(), "last": A.reshape(4, 10, 10), "whole": W}
    tk.save(tensors | {"column.tied": tensors["column"], "row.bias": W[0]}, path, checksums=True)
    axes = {"bias": None, "row": 0, "column": 1, "last": -1, "row|last": 1}
    for rank in range(world):
        source = tk.open(path, mode=mode, verify=True, framework="torch")
        parts = tk.load(pickle.loads(pickle.dumps(source.partition(rank, world, axes))))
        assert parts["column.tied"].data_ptr() == parts["column"].data_ptr()
        assert all(part.is_contiguous() for part in parts.values())
        assert parts["whole"].shape == W.shape and parts["row.bias"].shape == (3,)
        for name in ("row", "column", "last"):
            whole = torch.tensor(tensors[name])
            chunks = [*whole.chunk(world, axes[name]), *[whole.narrow(axes[name], 0, 0)] * world]
            assert torch.equal(parts[name], chunks[rank])


def test_a_partition_keeps_the_tree_and_refuses_what_cannot_be(path):
    tk.save_tree(TREE, path)
    source = tk.open(path)
    tree = tk.load_tree(source.partition(1, 2, {"a|tied": 1, "b": 0}))
    assert tree.pop("step") == 3 and tree["a"].flags.c_contiguous
    assert_same(tree, {"a": A[:, 10:], "tied": A[:, 10:], "b": -A[10:]})
    for arguments, error in [
        ((2, 2, {}), ValueError),
        ((-1, 2, {}), ValueError),
        ((0, 2, {"a": 2}), ValueError),
        ((0.5, 2, {}), TypeError),
        ((0, 2, ["a"]), TypeError),
    ]:
        with pytest.raises(error):
            source.partition(*arguments)
