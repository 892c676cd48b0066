import io
import os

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
