"""Lazy tensors under random chains of operations, with numpy as the judge."""

import numpy as np
import pytest
from support import (
    W,
    assert_same,
    linux_only,
    peak_mib,
    random_array,
    random_view,
)

import tensorkeep as tk
from tensorkeep._core.tensor import blocks


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (2, IndexError),
        ((0, 0, 0), IndexError),
        ([0.5], TypeError),
        ([True, False], TypeError),
        ([2], IndexError),
        ((0, [0]), TypeError),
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
@pytest.mark.slow
def test_saving_makes_no_whole_tensor_copy(path):
    make = "a = np.ones((8192, 6144), 'f4')\n"
    work = (
        "tk.save({'t': a.T, 's': a[:, ::2], 'b': a.view('>f4'), 'p': "
        "a.view('u1').view('float4_e2m1fn')}, sys.argv[1])"
    )
    assert peak_mib(make + work, path) - peak_mib(make) < 64
    path.unlink()


@linux_only
@pytest.mark.slow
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
