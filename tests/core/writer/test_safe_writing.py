"""With no option, a save writes the right values or raises, and loses nothing that was there."""

import io
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import W, assert_same, posix_only, run_python

import tensorkeep as tk
from tensorkeep._core.storage import kernel
from tensorkeep._core.storage.sinks import FileSink

TWO = {"a": W, "b": -W}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_writer(**options):
    with tk.Writer("m", **options) as writer:
        writer.add("w", W)


def in_the_background(**options):
    with tk.BackgroundSaver() as saver:
        saver.save(TWO, "m", **options)


def by_workers(**options):
    with ThreadPoolExecutor() as executor:
        tk.save(TWO, "m", executor=executor, **options)


@pytest.mark.parametrize("size", [None, 24])
@pytest.mark.parametrize(
    "save", [partial(tk.save, TWO, "m"), with_writer, in_the_background, by_workers]
)
def test_a_save_syncs_if_it_replaces_something(save, size, monkeypatch):
    synced = []
    monkeypatch.setattr(kernel, "sync", lambda fd: synced.append(os.fstat(fd).st_ino))
    save(max_shard_size=size)
    save(max_shard_size=size, durable=False)
    assert not synced
    for change in (lambda: save(max_shard_size=size), lambda: tk.set_metadata("m", {"k": "v"})):
        change()
        files = Path("m").glob("*.safetensors") if size else [Path("m")]
        assert {file.stat().st_ino for file in files} <= set(synced)


def test_a_stream_that_keeps_what_it_is_given_gets_the_right_bytes(tiny_chunks):
    class Queue(list):
        write = list.append

    values = np.arange(1000, dtype="f4")
    tk.save(tk.open({"w": values, "v": values[::2]}).cast("float64", where="w"), chunks := Queue())
    expected = {"w": values.astype("f8"), "v": values[::2].copy()}
    values[:] = 0
    assert_same(tk.loads(b"".join(chunks)), expected)


@pytest.mark.parametrize(
    "save",
    [
        tk.dumps,
        lambda state: tk.save(state, "m"),
        lambda state: tk.save(state, "shards", max_shard_size=8),
        lambda state: tk.update("m", state),
        lambda state: tk.save_delta(state, "delta", base="m"),
        lambda state: tk.BackgroundSaver().save(state, "m"),
    ],
)
def test_a_step_during_a_save_raises_and_keeps_the_old_file(torch, save):
    state = {name: torch.zeros(2) for name in "ac"}
    tk.save(state, "m")

    def step():
        state["a"].add_(1), state["c"].add_(1)
        return W

    with pytest.raises(tk.Error, match="changed while they were being saved"):
        save(state | {"b": tk.Lazy("f4", W.shape, step)})
    assert not any(array.any() for array in tk.load("m").values())
    checkpoint = tk.open(state)
    step()
    assert tk.loads(tk.dumps(checkpoint))["a"][0] == 2


def test_tensors_whose_pointers_are_handles_share_memory_only_by_their_storage(torch):
    handles = {}

    class Mps(torch.Tensor):
        is_cpu, device = False, torch.device("mps:0")

        def data_ptr(self):
            number = handles.setdefault(self.untyped_storage()._cdata, len(handles))
            return 0x6000_0000 + 0x40 * number + self.storage_offset() * self.element_size()

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **(kwargs or {}))
                stays = type(result) is torch.Tensor and isinstance(args[0], cls)
                return result.as_subclass(cls) if stays else result

    weight, bias = (own.as_subclass(Mps) for own in (torch.zeros(64, 64), torch.ones(64)))
    data = tk.dumps({"weight": weight, "bias": bias, "row": weight[3]}, dedup="views")
    assert tk.open(data).aliases == {"row": "weight"} and tk.loads(data)["bias"].all()


def test_a_table_whose_integers_numpy_would_round_is_refused():
    class Frame:
        dtypes = (np.dtype("i8"), np.dtype("f8"))

        def __init__(self, first):
            self.row = [first, 0.5]

        def __array__(self, dtype=None, copy=None):
            return np.array([self.row])

    assert tk.loads(tk.dumps({"x": Frame(7)}))["x"].tolist() == [[7, 0.5]]
    with pytest.raises(TypeError, match="too large to stay exact"):
        tk.dumps({"x": Frame(2**53 + 1)})


@posix_only
def test_a_forked_child_cannot_use_its_parents_writer():
    code = """
        import os, numpy as np, tensorkeep as tk
        with tk.Writer("m") as writer:
            if not os.fork():
                try:
                    writer.add("child", np.ones(9))
                except tk.Error as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()
            writer.add("parent", np.ones(9))
    """
    assert "before a fork" in run_python(code) and list(tk.open("m")) == ["parent"]


def test_an_option_of_zero_is_refused_everywhere():
    for call in (
        lambda: tk.CheckpointManager("run", max_shard_size=0),
        lambda: tk.CheckpointManager("run", threads=0),
        lambda: tk.BackgroundSaver().save(TWO, "m", threads=0),
    ):
        with pytest.raises(ValueError, match="must be"):
            call()


@pytest.mark.parametrize("sizes", [(24, 24), (24, 48), (24, 99), (99, 24), (99, 99)])
@pytest.mark.parametrize("has_old", [False, True])
@pytest.mark.parametrize("is_object_store", [False, True])
def test_a_save_that_comes_at_any_request_of_another_leaves_one_whole_checkpoint(
    fsspec, monkeypatch, tmp_path, sizes, has_old, is_object_store
):
    from tensorkeep._core.storage.remote import client, paths

    if is_object_store:  # a file appears when it is complete

        @contextmanager
        def writing(self, path, expected):
            yield FileSink(file := io.BytesIO())
            if expected == client.ABSENT and self.fs.exists(path):
                raise tk.Error("Another writer has the name")
            self.fs.pipe_file(path, file.getvalue())

        monkeypatch.setattr(client.Memory, "publishes_whole", True)
        monkeypatch.setattr(client.Memory, "writing", writing)

    def save(value, size):
        tensors = dict.fromkeys("abc", W * 0 + value)
        tk.save(tensors, url, max_shard_size=size, threads=1)

    def asking(self, real=paths.RemotePath.asking):
        nonlocal left
        left -= 1
        if left == 0:
            save(2, sizes[1])
        return real(self)

    monkeypatch.setattr(paths.RemotePath, "asking", asking)
    outcomes = []
    for at in itertools.count(1):
        url, left = f"memory://{tmp_path.name}/{at}", -1
        if has_old:
            save(0, 24)
        left, has_failed = at, False
        try:
            save(1, sizes[0])
        except (tk.Error, FileNotFoundError):
            has_failed = True
        if left > 0:
            break
        left = -1
        values = {float(array[0, 0]) for array in tk.load(url).values()}
        outcomes.append((has_failed, *values))
    assert {(False, 1), (True, 2)} <= set(outcomes) <= {(False, 1), (False, 2), (True, 2)}
    fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)
