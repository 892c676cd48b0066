import gc
import io
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from support import DTYPES, Unseekable, W, assert_same, random_array

import tensorkeep as tk


def test_lazy_takes_an_array_or_row_blocks_in_a_reused_buffer():
    def rows():
        buffer = np.empty((1, 3), "f4")
        for row in W:
            buffer[0] = row
            yield buffer

    packed = random_array(np.random.default_rng(0), "F6_E2M3", (4, 3))
    tensors = {
        "whole": tk.Lazy("float32", (2, 3), lambda: W),
        "rows": tk.Lazy(np.float32, [2, 3], rows),
        "scalar": tk.Lazy("I64", (), lambda: np.int64(3)),
        "packed": tk.Lazy(DTYPES["F6_E2M3"], (4, 3), lambda: (packed[i : i + 1] for i in range(4))),
    }
    assert tk.dumps(tensors) == tk.dumps(
        {"whole": W, "rows": W.copy(), "scalar": np.int64(3), "packed": packed}
    )


@pytest.mark.parametrize(
    "result", [W.T, W.astype("f8"), [W[:1]], [W, W], W.reshape(6), [W[0], W[1]], []]
)
def test_a_wrong_product_is_refused_and_nothing_is_published(result, path):
    with pytest.raises(ValueError, match=r"'w' is declared as F32 \[2, 3\]"):
        tk.save({"w": tk.Lazy("float32", (2, 3), lambda: result)}, path)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(("stream", "passes"), [(io.BytesIO, 1), (Unseekable, 2)])
def test_produce_runs_in_file_order_and_twice_only_if_it_must(stream, passes):
    calls = []
    tensors = {
        name: tk.Lazy("float32", (2, 3), lambda name=name: calls.append(name) or W) for name in "ba"
    }
    tensors["tied"] = tensors["a"]
    tk.save(tensors, file := stream(), checksums=True)
    assert calls == ["a", "b"] * passes
    assert tk.verify(file.getvalue()).checked == 3


def test_a_product_that_changes_between_passes_is_an_error():
    values = iter([W, -W])
    with pytest.raises(ValueError, match="'w' gave other values"):
        tk.save(
            {"w": tk.Lazy("float32", (2, 3), lambda: next(values))}, Unseekable(), checksums=True
        )


@pytest.mark.parametrize(
    "options", [{}, {"checksums": True, "metadata": {"a": "1"}, "max_shard_size": 30}]
)
def test_a_writer_ends_with_the_bytes_of_save(options, tmp_path):
    buffer, tensors = np.empty((2, 3), "f4"), {}
    with tk.Writer(tmp_path / "a", **options) as writer:
        for i, name in enumerate("cab"):
            buffer[:] = tensors[name] = W + i
            writer.add(name, buffer)
        writer.add("wide", W.astype("f8").T)
        writer.alias("tied", "a")
        writer.alias("again", "tied")
    tensors |= {"wide": W.astype("f8").T, "tied": tensors["a"], "again": tensors["a"]}
    expected = tk.save(tensors, tmp_path / "b", **options)
    assert writer.result.aliases == {"tied": "a", "again": "a"}
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]
    for ours, theirs in zip(writer.result.files, expected.files, strict=True):
        with open(ours, "rb") as left, open(theirs, "rb") as right:
            assert left.read() == right.read()


def test_an_exception_in_a_writer_publishes_nothing(path):
    with pytest.raises(KeyboardInterrupt), tk.Writer(path) as writer:
        writer.add("w", W)
        raise KeyboardInterrupt
    assert not os.listdir(path.parent)
    with pytest.raises(ValueError, match="closed"):
        writer.add("v", W)


def test_a_writer_goes_on_after_a_refused_tensor(path):
    with tk.Writer(path) as writer:
        with pytest.raises(ValueError, match="declared"):
            writer.add("half", tk.Lazy("float32", (4, 3), lambda: [-W]))
        writer.add("w", W)
        with pytest.raises(ValueError, match="already"):
            writer.add("w", W)
        with pytest.raises(KeyError, match="'absent'"):
            writer.alias("a", "absent")
    assert_same(tk.load(path), {"w": W})


@pytest.mark.parametrize("width", [3, 1 << 18, 1 << 21])
def test_functions_that_interleave_do_not_see_each_others_buffer(width):
    buffer = np.empty((2, width), "f4")

    def lazy(value, blocks=3):
        def rows():
            for _ in range(blocks):
                buffer[:] = value
                yield buffer

        return tk.Lazy("float32", (6, width), rows)

    assert tk.diff({"w": lazy(1)}, {"w": lazy(2)}).changed["w"].count == 6 * width
    joined = tk.open({"a": lazy(1), "b": lazy(2)}).concat(["a", "b"], "w", axis=1)
    assert (tk.loads(tk.dumps(joined))["w"].reshape(6, 2, width) == [[1], [2]]).all()
    # A surplus shows only if each function is run to its end.
    with pytest.raises(ValueError, match="'a' is declared"):
        tk.dumps(tk.open({"a": lazy(1, 4), "b": lazy(2)}).concat(["a", "b"], "w", axis=1))


def test_functions_run_once_in_file_order_across_shards_in_the_calling_thread(tmp_path):
    calls, big = [], np.zeros((3, 1 << 20), "f4")

    def lazy(name):
        return tk.Lazy(
            "float32", big.shape, lambda: calls.append((name, threading.get_ident())) or big
        )

    checkpoint = tk.open({name: lazy(name) for name in "badc"}).cast("float16").transpose("d")
    tk.save(checkpoint, tmp_path, max_shard_size=big.nbytes, threads=4)
    assert calls == [(name, threading.get_ident()) for name in "abcd"]


def test_concurrent_functions_run_side_by_side(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkeep._core.concurrency.cores", lambda: 2)
    both, big = threading.Barrier(2), np.zeros(5 << 20, "u1")
    checkpoint = tk.open({"a": big, "b": big + 1})
    tk.save(checkpoint.map(lambda x: x + both.wait(20) * 0, concurrent=True), tmp_path / "m")
    assert_same(tk.load(tmp_path / "m"), checkpoint)


def test_a_long_wait_for_the_lock_warns_and_names_the_way_out(monkeypatch):
    monkeypatch.setattr("tensorkeep._core.tensor.user_code.PATIENCE", 0.01)
    mapped, futures = tk.open({"w": W}).map(abs), []
    with (
        ThreadPoolExecutor() as executor,
        pytest.warns(tk.TensorkeepWarning, match="concurrent=True") as seen,
    ):

        def impatient():
            futures.append(executor.submit(mapped.get, "w"))
            while not seen:
                pass
            return W

        tk.dumps({"x": tk.Lazy("float32", (2, 3), impatient)})
        assert_same(futures[0].result(), W)
        soup = tk.Lazy(
            "float32", (2, 3), lambda: executor.submit(mapped.get, "w").result(20), concurrent=True
        )
        assert tk.dumps({"w": soup}) == tk.dumps({"w": W}) and len(seen) == 1


def test_an_error_from_user_code_keeps_its_type_and_names_the_tensor():
    for source in ({"w": tk.Lazy("u1", 1, lambda: {}[0])}, tk.open({"w": W}).map(lambda _: {}[0])):
        with pytest.raises(KeyError) as caught:
            tk.dumps(source)
        assert "'w'" in caught.value.__notes__[0]


def test_values_on_disk_are_fetched_as_they_are_written(h5py, tmp_path, monkeypatch):
    events, fetch = [], h5py.Dataset.__array__
    monkeypatch.setattr(
        h5py.Dataset, "__array__", lambda *a, **k: events.append("fetch") or fetch(*a, **k)
    )
    tensors = {name: np.full(3 << 20, ord(name), ">i2") for name in "ab"}
    with h5py.File(tmp_path / "h5", "w") as file:
        file.update(tensors)
        tk.save(file, tmp_path / "m", progress=lambda *_: events.append("write"))
    assert [kind for kind, _ in itertools.groupby(events)] == ["write", "fetch"] * 2 + ["write"]
    assert (tmp_path / "m").read_bytes() == tk.dumps(tensors)


def test_extend_appends_rows_and_close_needs_no_with_block(path):
    writer = tk.Writer(path, checksums=True)
    for i in range(3):
        writer.extend("x", W + i)
        writer.extend("y", np.arange(i))
    writer.alias("tied", "x")
    writer.extend("tied", W[:1])
    for name, rows in [("x", W.T), ("x", W.astype("f8")), ("z", np.float32(1))]:
        with pytest.raises(ValueError, match="rows"):
            writer.extend(name, rows)
    assert writer.close() is writer.close() is writer.result
    x = np.concatenate([W, W + 1, W + 2, W[:1]])
    assert path.read_bytes() == tk.dumps(
        {"x": x, "y": np.array([0, 0, 1]), "tied": x}, checksums=True
    )


def test_a_writer_that_is_dropped_unclosed_warns(path):
    with pytest.warns(tk.TensorkeepWarning, match="nothing was saved"):
        tk.Writer(path).add("w", W)
        gc.collect()
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("kind", ["file", "shards", "stream"])
def test_a_failed_close_can_be_tried_again(tmp_path, monkeypatch, kind, error):
    dest = io.BytesIO(b"before") if kind == "stream" else tmp_path / "m"
    if kind == "stream":
        dest.seek(0, 2)
    with monkeypatch.context() as patch, pytest.raises(error) as caught:  # noqa: SIM117
        with tk.Writer(dest, max_shard_size=24 if kind == "shards" else None) as writer:
            writer.add("a", W)
            patch.setattr("tensorkeep._core.writer.emitting.IntoSink.put", Mock(side_effect=error))
    assert "close() to try again" in caught.value.__notes__[0]
    writer.add("b", -W)
    writer.close()
    assert_same(tk.load(dest.getvalue()[6:] if kind == "stream" else dest), {"a": W, "b": -W})


def test_a_stream_that_cannot_seek_is_not_written_twice(monkeypatch):
    writer = tk.Writer(Unseekable())
    writer.add("a", W)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(
            "tensorkeep._core.writer.emitting.IntoSink.put", Mock(side_effect=OSError("full"))
        )
        writer.close()
    with pytest.raises(OSError, match="cannot seek"):
        writer.close()
    writer.__exit__(OSError)


def test_a_writer_refuses_early_what_close_would(fsspec, monkeypatch, path):
    tk.save({"w": W}, "memory://early/folder/file")
    with pytest.raises(IsADirectoryError):
        tk.Writer("memory://early/folder")
    with pytest.raises(NotADirectoryError):
        tk.Writer("memory://early/folder/file", max_shard_size=99)
    monkeypatch.setattr("tensorkeep._core.header.limits.HEADER_BYTES", 1000)
    with tk.Writer(path) as writer:
        writer.add("a" * 500, W)
        with pytest.raises(ValueError, match="add the rest to another"):
            writer.add("b" * 500, W)
    assert len(tk.open(path)) == 1
