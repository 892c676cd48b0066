import io
import multiprocessing
import os
import pickle
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import W, assert_same, run_python

import tensorkeep as tk


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.fixture
def source(path):
    rng = np.random.default_rng(0)
    tensors = {f"t{i}": rng.random((500, 400), "f4") for i in range(6)}
    tensors["t5"][0, 0] = 1e30
    tk.save(tensors | {"tied": tensors["t0"]}, path, checksums=True)
    return path


@pytest.fixture(scope="module")
def cluster(distributed):
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with (
        distributed.LocalCluster(processes=True, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.mark.slow
def test_a_checkpoint_pickles_small_whatever_it_holds(path, mode, monkeypatch):
    tk.save({f"layers.{2 * i}.w": W + i for i in range(3000)}, path)
    monkeypatch.chdir(path.parent)
    checkpoint = (
        tk.open(path.name, mode=mode)
        .renumber()
        .rename(("layers", "l"))
        .cast("float16")
        .transpose("w")
    )
    data = pickle.dumps(checkpoint)
    monkeypatch.chdir("/")
    assert len(data) < 2000
    assert_same(pickle.loads(data)["l.7.w"], (W + 7).T.astype("f2"))


def test_every_file_backed_source_pickles(tmp_path):
    tk.save({"a": W, "b": -W}, tmp_path / "shards", max_shard_size=1, checksums=True)
    np.savez_compressed(tmp_path / "c.npz", c=W)
    checkpoint = tk.merge(
        tk.open(tmp_path / "shards", verify=True), tmp_path / "c.npz", tk.dumps({"d": W}), {"e": W}
    )
    checkpoint = checkpoint.select(where=lambda name, info: True).rename(lambda name: name.upper())
    checkpoint = checkpoint.map(np.ravel, where="A", shape=lambda shape: (6,))
    assert_same(
        pickle.loads(pickle.dumps(checkpoint)), {"A": W.ravel(), "B": -W, "C": W, "D": W, "E": W}
    )


def test_a_changed_file_refuses_to_unpickle(path):
    tk.save({"w": W}, path)
    data = pickle.dumps(tk.open(path))
    tk.save({"w": -W}, path)
    os.utime(path, (0, 0))
    with pytest.raises(tk.Error, match="has changed"):
        pickle.loads(data)


def test_what_a_pickle_would_lose_is_refused(path):
    tk.save({"w": W}, path)
    checkpoint = tk.open(path, mode="writable")
    array = checkpoint["w"]
    assert_same(pickle.loads(pickle.dumps(checkpoint)), {"w": W})
    array[0, 0] = 9
    with pytest.raises(ValueError, match="edited"):
        pickle.dumps(checkpoint)
    with pytest.raises(TypeError, match="file object"):
        pickle.dumps(tk.open(io.BytesIO(path.read_bytes())))


@pytest.mark.parametrize("context", multiprocessing.get_all_start_methods()[:2])
def test_a_data_loader_reads_in_its_workers(torch, path, context):
    tk.save({str(i): np.full(3, i) for i in range(8)}, path)
    code = """
        import sys, torch, tensorkeep as tk
        checkpoint = tk.open(sys.argv[1], mode="copy")
        loader = torch.utils.data.DataLoader(
            checkpoint, 2, sampler=list(checkpoint), num_workers=2,
            multiprocessing_context=sys.argv[2]
        )
        print(torch.cat(list(loader))[:, 0].tolist())
    """
    assert run_python(code, path, context).strip() == str(list(range(8)))


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_an_executor_writes_the_same_bytes(kind, source, tmp_path):
    checkpoint = tk.open(source).cast("bfloat16").transpose("t1")
    tk.save(checkpoint, tmp_path / "local", max_shard_size="1MB", checksums=True)
    spawn = multiprocessing.get_context("spawn")
    calls = []
    with ThreadPoolExecutor(3) if kind == "threads" else ProcessPoolExecutor(2, spawn) as executor:
        result = tk.save(
            checkpoint,
            tmp_path / "far",
            max_shard_size="1MB",
            checksums=True,
            executor=executor,
            progress=lambda *c: calls.append(c),
        )
        tk.save(checkpoint, tmp_path / "one", executor=executor)
    assert contents(tmp_path / "far") == contents(tmp_path / "local")
    assert calls[-1] == (result.nbytes, result.nbytes)
    assert (tmp_path / "one").read_bytes() == tk.dumps(checkpoint)


def test_user_functions_never_overlap_even_with_one_buffer(tmp_path):
    buffer = np.empty(50_000)

    def rows(value):
        for _ in range(3):
            buffer[:] = value
            time.sleep(0.001)
            yield buffer

    tensors = {str(i): tk.Lazy("float64", (150_000,), lambda i=i: rows(i)) for i in range(8)}
    with ThreadPoolExecutor(8) as executor:
        tk.save(tensors, tmp_path, max_shard_size=1, executor=executor)
    assert_same(tk.load(tmp_path), {str(i): np.full(150_000, float(i)) for i in range(8)})


def test_dask_workers_write_without_data_passing_through_the_caller(
    cluster, source, tmp_path, monkeypatch
):
    checkpoint = tk.open(source, mode="copy").cast("bfloat16")
    tk.save(checkpoint, tmp_path / "local", max_shard_size="1MB", checksums=True)
    executor, sent = cluster.get_executor(), []
    submit = executor.submit
    monkeypatch.setattr(
        executor, "submit", lambda *task: sent.append(len(pickle.dumps(task))) or submit(*task)
    )
    monkeypatch.setattr(os, "preadv", lambda *_: pytest.fail("the caller read data"), raising=False)
    tk.save(checkpoint, tmp_path / "far", max_shard_size="1MB", checksums=True, executor=executor)
    assert contents(tmp_path / "far") == contents(tmp_path / "local")
    assert len(sent) == 3 and max(sent) < 5000
    assert os.getpid() not in cluster.run(os.getpid).values()


def test_a_failed_dask_task_leaves_the_old_checkpoint_whole(cluster, source, tmp_path):
    tk.save(tk.open(source), tmp_path / "out", max_shard_size="1MB")
    before = contents(tmp_path / "out")
    with pytest.raises(ValueError, match="'t5' holds"):
        tk.save(
            tk.open(source).cast("float16"),
            tmp_path / "out",
            max_shard_size="500KB",
            executor=cluster.get_executor(),
        )
    assert contents(tmp_path / "out") == before
