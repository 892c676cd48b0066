import pickle

import numpy as np
import pytest
from support import DTYPES, W, assert_same

import tensorkeep as tk


def mean(*blocks):
    return sum(blocks) / len(blocks)


@pytest.mark.parametrize("code", ["F64", "F32", "BF16", "F16"])
def test_blocks_are_wide_and_the_result_is_rounded_once(code):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((1100, 1000)).astype(DTYPES[code]) for _ in range(3)]
    sources = [
        tk.dumps({"w": a, "n": np.array(i)}, metadata={"k": str(i)}) for i, a in enumerate(arrays)
    ]
    soup = pickle.loads(pickle.dumps(tk.combine(np.hypot, *sources[:2])))
    wide = [array.astype("f8" if code == "F64" else "f4") for array in arrays]
    assert_same(soup.sliced("w")[::-3, 5], np.hypot(*wide[:2]).astype(DTYPES[code])[::-3, 5])
    saved = tk.open(tk.dumps(tk.combine(mean, *sources)))
    assert_same(saved, {"w": mean(*wide).astype(DTYPES[code]), "n": np.array(0)})
    assert saved.metadata == {"k": "0"}


def test_where_ties_and_functions_that_work_in_place():
    def add(a, b):
        a += b
        return a

    first, other = W.copy(), W + 1
    result = tk.combine(
        add,
        dict.fromkeys(["a", "tied", "loose", "kept"], first),
        {"a": other, "tied": other, "loose": W, "kept": W},
        where="^[atl]",
    )
    assert_same(result, {"a": W + other, "tied": W + other, "loose": 2 * W, "kept": W})
    assert result.aliases == {"tied": "a"} and (first == W).all()


@pytest.mark.parametrize(
    ("function", "other", "message"),
    [
        (np.add, {"v": W}, "differ in the names 'v', 'w'"),
        (np.add, {"w": W.T}, r"'w' is 'F16 \[2, 3\]', 'F32 \[3, 2\]'"),
        (np.add, {"w": W.astype(int)}, "kind of number"),
        (np.dot, {"w": W}, "a real number for each"),
        (np.add, {"w": W * 1e5}, "'w' holds .* float16"),
    ],
)
def test_what_does_not_fit_is_named(function, other, message):
    with pytest.raises(ValueError, match=message):
        tk.load(tk.combine(function, {"w": W.astype("f2")}, other))


def test_whole_tensors_come_one_name_at_a_time_and_once_for_a_tie(tiny_chunks):
    seen, big = [], np.arange(600, dtype="f2").reshape(20, 30)

    def normalised(a, b):
        seen.append((a.shape, a.dtype, b.dtype))
        return (a + b) / np.linalg.norm(a)

    first = {"a": big, "tied": big, "n": np.arange(3), "one": np.array(4.0)}
    result = tk.combine(normalised, first, tk.dumps(first), whole=True)
    wide = big.astype("f4")
    expected = (2 * wide / np.linalg.norm(wide)).astype("f2")
    loaded = tk.loads(tk.dumps(result, dedup="none"))
    assert_same(loaded, {"a": expected, "tied": expected, "n": np.arange(3), "one": np.array(2.0)})
    assert seen == [((), "f8", "f8"), ((20, 30), "f4", "f4")]
    with pytest.raises(ValueError, match=r"returned float32 \[30, 20\]"):
        tk.combine(np.transpose, first, whole=True)["a"]
