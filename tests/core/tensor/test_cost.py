"""Cost grows no faster than the job. It is counted in calls and bytes, and never timed."""

import io
import pickle
import sys
import threading
import weakref
import zipfile

import forge
import numpy as np
import pytest
from support import CountingFile, W, assert_same

import tensorkeep as tk
from tensorkeep._core.checkpoint import contents_of
from tensorkeep._core.reader import distributed_layout
from tensorkeep._core.storage.local_sources import PlainFile


def calls_of(work):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def fused(count):
    checkpoint = tk.open(tk.dumps({f"{i}.{part}": W + i for i in range(count) for part in "abc"}))
    for i in range(count):
        checkpoint = checkpoint.concat([f"{i}.a", f"{i}.b"], f"{i}.ab").tie(f"{i}.d", f"{i}.c")
    return checkpoint, "0.ab", np.concatenate([W, W])


def chain(*steps):
    def build(count):
        checkpoint = tk.open({"w": W})
        for _ in range(count):
            for step in steps:
                checkpoint = step(checkpoint)
        return checkpoint, "w", W

    return build


def grown(count, turns=False):
    checkpoint, array = tk.open({"w": W[:1, :1]}), W[:1, :1]
    for i in range(count):
        part = np.full((1, array.shape[1]), i, "f4")
        checkpoint = tk.merge(checkpoint, {"p": part}).concat(["p", "w"], "w")
        array = np.concatenate([part, array])
        if turns:
            checkpoint = checkpoint.transpose("w").cast("float64").transpose("w").cast("float32")
    return checkpoint, "w", array


def merged(count):
    checkpoint = tk.open({"w": W})
    for i in range(count):
        checkpoint = tk.merge(*[checkpoint, {str(i): W + i}][:: i % 2 * 2 - 1])
    return checkpoint, "w", W


def wide(count, axis):
    arrays = {str(i): W + i for i in range(count)}
    checkpoint = tk.open(tk.dumps(arrays)).concat(list(arrays), "w", axis=axis)
    checkpoint = checkpoint.split("w", list(arrays), axis=axis).concat(list(arrays), "w", axis=axis)
    return checkpoint, "w", np.concatenate(list(arrays.values()), axis)


BUILDERS = {
    "fuse": fused,
    "cast": chain(
        lambda c: c.cast("float16").transpose("w"), lambda c: c.cast("float32").transpose("w")
    ),
    "map": chain(lambda c: c.map(np.abs)),
    "rounds": chain(lambda c: c.split("w", list("abc"), axis=1).concat(list("abc"), "w", axis=1)),
    "combine": chain(lambda c: tk.combine(np.maximum, c, c)),
    "append": grown,
    "append and turn": lambda count: grown(count, True),
    "merge": merged,
    "rows": lambda count: wide(count, 0),
    "columns": lambda count: wide(count, 1),
}


@pytest.mark.parametrize("kind", BUILDERS)
@pytest.mark.slow
def test_long_chains_and_wide_joins_read_save_and_pickle_in_linear_time(kind):
    def use(count):
        checkpoint, name, expected = BUILDERS[kind](count)
        pickle.loads(pickle.dumps(contents_of(checkpoint).table))
        checkpoint = pickle.loads(pickle.dumps(checkpoint))
        assert_same(tk.loads(tk.dumps(checkpoint, threads=1))[name], expected)
        assert_same(checkpoint.sliced(name)[1:, -1], expected[1:, -1])

    assert calls_of(lambda: use(160)) < 5 * calls_of(lambda: use(40))
    use(1100)  # past the limit of recursion


def test_a_slice_keeps_only_the_parts_that_it_covers():
    arrays = {"a": W + 1, "b": W + 2}
    gone = weakref.ref(arrays["b"])
    tensor = (
        contents_of(tk.open(arrays).concat(["a", "b"], "w").split("w", ["x", "y"]))
        .table["x"]
        .tensor
    )
    del arrays
    assert gone() is None and tensor.shape == (2, 3)


def test_a_few_rows_of_a_concat_read_only_those_rows():
    array = np.arange(200_000.0).reshape(2000, 100)
    file = CountingFile(tk.dumps({"a": array[:1000], "b": array[1000:]}))
    sliced = tk.open(file).concat(["a", "b"], "w").sliced("w")
    before = file.count
    assert_same(sliced[np.array([5, -1, 5])], array[[5, -1, 5]])
    assert file.count - before == 3 * 800


@pytest.mark.parametrize("strides", [(1,), (40,)])
def test_a_deflated_storage_is_inflated_a_few_times_however_many_views_it_has(strides):
    flat = np.random.default_rng(0).random((40, 15_000), "f4").reshape(-1)
    starts = [i * (15_000 if strides == (1,) else 1) for i in reversed(range(40))]
    views = {
        f"v{i:02}": forge.tensor(forge.storage(flat.size), (15_000,), strides, at)
        for i, at in enumerate(starts)
    }
    data = forge.zip_file(views, {"0": flat.tobytes()}, zipfile.ZIP_DEFLATED)
    arrays = tk.load(file := CountingFile(data), verify=True)
    assert file.count < 4 * len(data)
    assert_same(arrays["v07"], flat[starts[7] :: strides[0]][:15_000])


@pytest.mark.parametrize(("threads", "most"), [(None, 12), (3, 3), (1, 1)])
def test_threads_follow_the_cores_up_to_the_callers_cap(monkeypatch, threads, most):
    monkeypatch.setattr("tensorkeep._core.concurrency.cores", lambda: 12)
    together, seen = threading.Barrier(most), set()

    def note(block):
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            together.wait(30)
        return block

    source = {"w": np.broadcast_to(np.float32(1), [24 << 20])}
    tk.dumps(tk.combine(note, source), threads=threads)
    assert len(seen) == most


def test_threads_read_a_disk_in_long_runs(monkeypatch, tmp_path):
    tensors = {f"w{i:02}": np.full(2048, i, "f4") for i in range(67)}
    tk.save(tensors, tmp_path / "model")
    monkeypatch.setattr("tensorkeep._core.tensor.transfer.jobs.CHUNK_BYTES", 8192)
    together, starts, read = threading.Barrier(2), {}, PlainFile.read_into

    def note(self, offset, buffers):
        if threading.get_ident() not in starts:
            starts[threading.get_ident()] = offset
            together.wait(30)
        read(self, offset, buffers)

    checkpoint = tk.open(tmp_path / "model", mode="copy")
    monkeypatch.setattr(PlainFile, "read_into", note)
    loaded = tk.load(checkpoint, threads=2)
    assert max(starts.values()) - min(starts.values()) == 8 * 8192
    for name, array in tensors.items():
        assert_same(loaded[name], array)


def test_tensors_that_differ_only_in_a_function_or_an_axis_are_not_tied():
    square = np.arange(4.0).reshape(2, 2)
    checkpoint = tk.open(dict.fromkeys("abcdefgh", square))
    checkpoint = checkpoint.map(np.flip, where="a").map(np.negative, where="b")
    checkpoint = (
        checkpoint.concat(["c", "d"], "w")
        .split("w", ["top", "low"])
        .concat(["e", "f"], "x", axis=1)
    )
    checkpoint = checkpoint.concat(["g", "h"], "y")
    expected = {"a": np.flip(square), "b": -square, "top": square, "low": square}
    expected |= {"x": np.hstack([square] * 2), "y": np.vstack([square] * 2)}
    assert_same(tk.loads(tk.dumps(checkpoint)), expected)


def test_the_check_of_pieces_agrees_with_counting_each_value():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(3000):
        counts, boxes = np.zeros((2, 3), int), []
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(0, counts.shape)
            size = rng.integers(1, counts.shape - at + 1)
            counts[at[0] : at[0] + size[0], at[1] : at[1] + size[1]] += 1
            boxes.append((tuple(at.tolist()), tuple(size.tolist())))
        problem = distributed_layout.tiling_problem(counts.shape, boxes)
        assert (problem is None) == (counts == 1).all()
        outcomes.add(problem and problem[:8])
    assert outcomes == {None, "leave a ", "overlap", "overlap,"}


def test_threads_start_for_a_file_only_if_there_is_more_to_do_than_write(path, monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: started.append(self) or start(self))
    monkeypatch.setattr("tensorkeep._core.concurrency.cores", lambda: 4)
    tensors = {"a": np.arange(3 << 20, dtype="f4"), "b": np.ones(3, "f4")}
    tk.save(tensors, path)
    assert not started
    assert_same(tk.load(path), tensors)
    for work in (
        lambda: tk.save(tensors, path, checksums=True),
        lambda: tk.save(tk.open(tensors).cast("bfloat16"), path),
        lambda: tk.dumps(tensors),
    ):
        started.clear()
        work()
        assert started


def test_random_rows_take_no_call_of_python_for_each(path, mode):
    tk.save({"t": (table := np.arange(4e5).reshape(-1, 8))}, path)
    sliced, rows = tk.open(path, mode=mode).sliced("t"), np.random.default_rng(0).permutation(2000)
    assert_same(sliced[rows], table[rows])
    if mode != "copy" or sys.platform != "win32":
        assert calls_of(lambda: sliced[rows]) < 1.2 * calls_of(lambda: sliced[rows[:20]])


def test_adapting_by_a_chain_of_deltas_is_linear():
    states, steps = [{"w": np.zeros(500, "f4")}, {"w": np.eye(1, 500, dtype="f4")[0]}], []
    for old, new in (states, states[::-1]):
        tk.save_delta(new, file := io.BytesIO(), base=old)
        steps.append(tk.adapters.delta(file.getvalue()))
    short, long = (calls_of(lambda n=n: tk.open(states[0]).adapt(*steps * n)) for n in (30, 300))
    assert long < 11 * short
    assert_same(tk.load(tk.open(states[0]).adapt(*steps * 300, steps[0])), states[1])
