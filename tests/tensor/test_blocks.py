"""Lazy tensors under random chains of operations, with numpy as the judge."""

import io

import numpy as np
import pytest
from support import (
    DTYPES,
    W,
    assert_same,
    linux_only,
    peak_mib,
    random_array,
    random_slice,
    random_view,
)

import tensorkeep as tk
from tensorkeep.checkpoint import contents_of
from tensorkeep.tensor import blocks, stored


def random_index(rng, shape):
    index = [
        int(rng.integers(-n, n)) if n and rng.random() < 0.3 else random_slice(rng, n)
        for n in shape
    ]
    if index and rng.random() < 0.3:
        at = int(rng.integers(len(index)))
        index[at : at + int(rng.integers(3))] = [...]
    if rng.random() < 0.2:
        index.insert(int(rng.integers(len(index) + 1)), None)
    return tuple(index)


def random_step(rng, checkpoint, array):
    axis, choice = int(rng.integers(array.ndim)), rng.integers(5)
    if choice == 0:
        axes = rng.permutation(array.ndim).tolist()
        return checkpoint.transpose("w", axes), array.transpose(axes)
    if choice == 1:
        cut = int(rng.integers(array.shape[axis] + 1))
        parts = checkpoint.split("w", {"a": cut, "b": array.shape[axis] - cut}, axis=axis)
        a, b = np.split(array, [cut], axis)
        return parts.concat(["b", "a", "b"], "w", axis=axis), np.concatenate([b, a, b], axis)
    if choice == 2:
        return checkpoint.cast("float64", where="w"), array.astype("f8")
    if choice == 3:
        return checkpoint.map(np.flip), np.flip(array)
    cut = int(rng.integers(array.shape[axis] + 1))
    parts = checkpoint.split("w", {"a": cut, "w": array.shape[axis] - cut}, axis=axis - array.ndim)
    return parts.select("w"), np.split(array, [cut], axis)[1]


@pytest.mark.parametrize("seed", range(4))
def test_any_chain_reads_whole_sliced_and_in_blocks_as_numpy_computes_it(seed, monkeypatch):
    monkeypatch.setattr(stored, "CHUNK_BYTES", 64)
    monkeypatch.setattr(tk.storage.source.Source, "gap", 8)
    rng = np.random.default_rng(seed)
    for _ in range(250):
        dtype = DTYPES[rng.choice(["F32", "BF16", "F4", "F6_E3M2"])]
        array = (
            rng.integers(-4, 5, (4, *rng.integers(1, 6, rng.integers(3))))
            .astype("f4")
            .astype(dtype)
        )
        data = tk.dumps({"w": array}, checksums=True)
        lazy = tk.Lazy(dtype, array.shape, lambda array=array: (row[None] for row in array))
        source = [data, io.BytesIO(data), {"w": array}, {"w": lazy}][rng.integers(4)]
        checkpoint = tk.open(
            source, mode=str(rng.choice(["view", "copy"])), verify=bool(rng.integers(2))
        )
        for _ in range(rng.integers(5)):
            checkpoint, array = random_step(rng, checkpoint, array)
        assert_same(checkpoint["w"], array)
        index = random_index(rng, array.shape)
        try:
            expected = np.asarray(array[index])
        except IndexError:
            with pytest.raises(IndexError):
                checkpoint.sliced("w")[index]
        else:
            assert_same(checkpoint.sliced("w")[index], expected)
        limit = int(rng.integers(1, 30))
        pieces = [
            block.tobytes() for block in contents_of(checkpoint).table["w"].tensor.blocks(limit)
        ]
        assert b"".join(pieces) == array.tobytes()
        assert max(map(len, pieces), default=0) <= limit * array.itemsize


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (2, IndexError),
        ((0, 0, 0), IndexError),
        ([0], TypeError),
        (True, TypeError),
        (1.0, TypeError),
    ],
)
def test_a_bad_index_names_the_tensor(index, error):
    with pytest.raises(error, match="'w'"):
        tk.open({"w": W}).sliced("w")[index]


def test_the_tiled_copy_agrees_with_numpys():
    rng = np.random.default_rng(0)
    for _ in range(300):
        source = random_view(
            rng,
            random_array(
                rng, rng.choice(["U8", "F32", "I64"]), rng.integers(4, 30, rng.integers(2, 4))
            ),
        )
        out = np.zeros(source.shape, source.dtype, order=rng.choice(["C", "F"]))
        if source.size > 1:
            blocks.copy_tiled(out, source, tile=int(rng.choice([4, 7])))
            assert_same(out, source)


def test_a_large_transpose_is_saved_right():
    array = np.arange(2100 * 1300, dtype="f4").reshape(2100, 1300)
    assert tk.dumps({"w": array.T}).endswith(array.T.tobytes())


@linux_only
def test_saving_makes_no_whole_tensor_copy(path):
    make = "a = np.ones((8192, 6144), 'f4')\n"
    work = (
        "tk.save({'t': a.T, 's': a[:, ::2], 'b': a.view('>f4'), 'p': "
        "a.view('u1').view('float4_e2m1fn')}, sys.argv[1])"
    )
    assert peak_mib(make + work, path) - peak_mib(make) < 64
    path.unlink()


@linux_only
def test_streaming_holds_far_less_than_one_tensor(tmp_path):
    code = """
        import os; os.chdir(sys.argv[1])
        rows = lambda: (np.full((256, 8192), i, "f4") for i in range(32))
        with tk.Writer("a", checksums=True) as writer:
            writer.add("w", tk.Lazy("float32", (8192, 8192), rows))
        halves = tk.open("a", verify=True).split("w", ["l", "r"], axis=1)
        tk.save(halves.cast("bfloat16"), "b", max_shard_size="1MB", checksums=True)
        assert tk.verify("b").ok
        assert tk.diff("a", tk.open("b").concat(["l", "r"], "w", axis=1).cast("float32")).equal
    """
    assert peak_mib(code, tmp_path) < 160
