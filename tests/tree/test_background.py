import gc
import io
import threading

import numpy as np
import pytest
from support import W, assert_same

import tensorkeep as tk


class Gated(io.BytesIO):
    def __init__(self):
        super().__init__()
        self.gate = threading.Event()

    def write(self, data):
        assert self.gate.wait(30)
        return super().write(data)


@pytest.mark.parametrize("options", [{}, {"dedup": "views", "checksums": True}])
def test_the_snapshot_is_of_the_moment_of_the_call_and_keeps_ties(options):
    big = np.arange(3 << 20, dtype="f4")
    tensors = {"big": big, "tied": big, "part": big[5:9], "w": W.copy()}
    expected = tk.dumps(tensors, **options)
    with tk.BackgroundSaver() as saver:
        future = saver.save(tensors, file := Gated(), **options)
        big[:] = tensors["w"][:] = -1
        assert not future.done()
        file.gate.set()
    assert file.getvalue() == expected and future.result().aliases["tied"] == "big"


def test_the_next_save_waits_and_reuses_the_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(threading.enumerate())
    state, memories = {"w": np.zeros(1 << 20), "step": 0}, set()
    with tk.BackgroundSaver() as saver:
        for step in range(4):
            state["w"][:] = state["step"] = step
            saver.save_tree(state, str(step), max_shard_size="1MB")
            memories.add(saver._memory.ctypes.data)
        monkeypatch.chdir("/")
    assert len(memories) == 1 and set(threading.enumerate()) <= before
    for step in range(4):
        tree = tk.load_tree(tmp_path / str(step))
        assert tree["step"] == step and (tree["w"] == step).all()


@pytest.mark.parametrize("how", ["next call", "wait", "end of block", "dropped"])
def test_a_failure_is_never_lost(path, how):
    saver = tk.BackgroundSaver()
    failure = saver.save({"w": W}, path.parent / "absent" / "m").exception()
    assert isinstance(failure, FileNotFoundError)
    if how == "dropped":
        saver._thread.join()
        with pytest.warns(RuntimeWarning, match="failed"):
            del saver, failure
            gc.collect()
        return
    with pytest.raises(FileNotFoundError):
        if how == "end of block":
            with saver:
                pass
        saver.wait() if how == "wait" else saver.save({"w": -W}, path)
    saver.save({"w": W}, path).result()
    saver.wait()
    assert_same(tk.load(path), {"w": W})


def test_a_wrong_argument_raises_at_once(path):
    with tk.BackgroundSaver() as saver:
        for options, error in [({"group": object()}, ValueError), ({"checksum": True}, TypeError)]:
            with pytest.raises(error, match=next(iter(options))):
                saver.save({"w": W}, path, **options)
        with pytest.raises(tk.ChecksumError):
            saver.save(
                tk.open(tk.dumps({"w": W}, checksums=True)[:-1] + b"\0"), path, checksums=True
            )
    assert not path.exists()
