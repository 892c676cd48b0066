"""Index arrays, against numpy. A concat takes the plain path, and the others the fast one."""

import numpy as np
import pytest
from support import assert_same, random_array, random_slice

import tensorkeep as tk


@pytest.mark.parametrize("code", ["F32", "BF16", "F4"])
def test_rows_of_any_shape_are_numpys(code, path, mode, tiny_chunks):
    rng = np.random.default_rng(0)
    table = random_array(rng, code, (40, 6, 4))
    tk.save({"t": table, "a": table[:9], "b": table[9:]}, path, checksums=True)
    opened = tk.open(path, mode=mode)
    ways = [opened, tk.open({"t": table}), opened.select("a|b").concat(["a", "b"], "t")]
    for _ in range(60):
        rows = rng.integers(-40, 40, rng.integers(0, 5, rng.integers(1, 4)))
        index = (rows, *[random_slice(rng, 6)][: rng.integers(2)])
        for checkpoint in ways:
            assert_same(checkpoint.sliced("t")[index], table[index])
    assert (len(opened.sliced("t")), opened.sliced("t").ndim) == (40, 3)


def test_rows_of_a_cast_and_rows_that_are_not_there():
    table = np.arange(80.0).reshape(20, 4) / 7
    sliced = tk.open(tk.dumps({"t": table})).cast("float16").sliced("t")
    assert_same(sliced[[[3, -1], [3, 0]]], table.astype("f2")[[[3, -1], [3, 0]]])
    for rows in ([20], [-21], np.array([2**63], "u8")):
        with pytest.raises(IndexError, match="out of bounds"):
            sliced[rows]
