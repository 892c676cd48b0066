import io

import numpy as np
import pytest
from support import DTYPES, CountingFile, W, assert_same, header_of

import tensorkeep as tk


def test_merge_joins_names_metadata_and_ties():
    a = tk.dumps({"a": W, "tied": W}, metadata={"format": "pt", "x": "1"})
    merged = tk.merge(a, tk.dumps({"b": -W}, metadata={"format": "pt"}), {"c": W + 1})
    assert_same(merged, {"a": W, "tied": W, "b": -W, "c": W + 1})
    assert (merged.metadata, merged.aliases) == ({"format": "pt", "x": "1"}, {"tied": "a"})


def test_a_conflict_is_named_or_settled():
    a, b = (
        tk.dumps({"w": W, "tied": W}, metadata={"k": "1"}),
        tk.dumps({"w": -W}, metadata={"k": "2"}),
    )
    with pytest.raises(ValueError, match="tensors 'w' and the metadata keys 'k'"):
        tk.merge(a, b)
    for rule, sign, value in [("first", 1, "1"), ("last", -1, "2")]:
        merged = tk.open(tk.dumps(tk.merge(a, b, on_conflict=rule)))
        assert_same(merged, {"w": sign * W, "tied": W})
        assert merged.metadata == {"k": value}


def test_diff_reports_names_shapes_dtypes_and_values():
    result = tk.diff(
        {"a": W, "s": W, "d": W, "v": W, "same": W},
        {"b": W, "s": W.T, "d": W.astype("f2"), "v": W * 2, "same": W.copy()},
    )
    assert (result.equal, result.only_a, result.only_b) == (False, ["a"], ["b"])
    changes = {name: (c.reason, c.max_error, c.count) for name, c in result.changed.items()}
    assert changes == {"s": ("shape", None, None), "d": ("dtype", 0, 0), "v": ("values", 5, 5)}


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        (np.int64(2**62 + 1), np.int64(2**62), 1),
        (np.uint64(2**64 - 1), np.uint64(2**64 - 4), 3),
        (np.int64(-(2**63)), np.int64(2**63 - 1), 2.0**64),
        (np.int64(2**53 + 1), np.float64(2**53), 1),
        (np.uint8(0), np.uint8(255), 255),
        (np.float64(1), np.nextafter(1, 2), 2**-52),
        (np.float64(0), np.float64(5e-324), 5e-324),
        (np.float32("nan"), np.float32(1), np.inf),
        (np.float32("inf"), np.float32("-inf"), np.inf),
        (np.complex64(1 + 3j), np.complex64(5), 5),
        (np.complex64(complex("nan+1j")), np.complex64(complex("nan+2j")), 1),
        (np.True_, np.False_, 1),
    ],
)
def test_diff_loses_no_precision(a, b, error):
    assert tk.diff({"x": a}, {"x": b}).changed["x"].max_error == error


def test_nan_equals_nan_and_tolerances_apply():
    a = np.array([np.nan, np.inf, 0.0, 100], DTYPES["BF16"])
    b = np.array([-np.nan, np.inf, -0.0, 101], DTYPES["BF16"])
    outcomes = [
        tk.diff({"x": a}, {"x": b}, **t).equal
        for t in ({}, {"atol": 1}, {"rtol": 0.01}, {"rtol": 0.009})
    ]
    assert outcomes == [False, True, True, False]
    assert not tk.diff({"x": np.float32(1)}, {"x": np.float32("inf")}, rtol=1).equal


def test_diff_sees_one_value_at_the_end_of_a_long_stream():
    a = np.zeros((3001, 1000), "f4")
    b = a.copy(order="F")
    b[-1, -1] = 2
    change = tk.diff(tk.dumps({"x": a}), {"x": b}).changed["x"]
    assert (change.count, change.max_error) == (1, 2)


@pytest.fixture
def damaged():
    data = tk.dumps({"good": W, "hurt": W + 1, "tied": W}, checksums=True)
    return data[:-1] + b"\0"


def test_verify_names_the_damaged_tensor(damaged):
    assert tk.verify(tk.dumps({"w": W}, checksums=True)) == tk.Verification([], 1)
    assert tk.verify(tk.dumps({"w": W})) == tk.Verification([], 0)
    result = tk.verify(damaged)
    assert not result.ok and len(result.problems) == 1 and "'hurt' is damaged" in result.problems[0]
    assert "cut short" in tk.verify(damaged[:-1]).problems[0]
    assert (
        "disagree on the names" in tk.verify(damaged.replace(b'"hurt":{', b'"hurd":{')).problems[0]
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda c: c["hurt"],
        lambda c: c.raw("hurt"),
        lambda c: c.sliced("hurt")[0],
        lambda c: c.cast("f2").transpose("")["hurt"],
        tk.load,
        tk.dumps,
    ],
)
def test_every_verified_read_checks_first(damaged, read, path, mode):
    path.write_bytes(damaged)
    checkpoint = tk.open(path, mode=mode, verify=True)
    assert_same(checkpoint["tied"], W)
    with pytest.raises(tk.ChecksumError, match="'hurt'"):
        read(checkpoint)


def test_a_verified_read_of_a_stream_fetches_the_bytes_once():
    file = CountingFile(tk.dumps({"w": np.zeros(10**5, "u1")}, checksums=True))
    tk.load(file, verify=True)
    assert file.count == 512 + 10**5


def test_a_save_with_checksums_does_not_bless_damage(damaged):
    for checkpoint in (
        tk.open(damaged),
        tk.open(damaged).cast("float16"),
        tk.open(io.BytesIO(damaged)).transpose(""),
    ):
        with pytest.raises(tk.ChecksumError, match="'hurt'"):
            tk.dumps(checkpoint, checksums=True)


def test_set_metadata_keeps_the_records_and_refuses_damage(damaged, path):
    tk.save_tree({"w": W, "tied": W, "step": 1}, path, checksums=True)
    before = path.read_bytes()
    tk.set_metadata(path, {"note": "é"})
    assert header_of(path.read_bytes())["__metadata__"] == header_of(before)["__metadata__"] | {
        "note": "é"
    }
    tk.set_metadata(path, {})
    assert path.read_bytes() == before
    path.write_bytes(damaged)
    with pytest.raises(tk.ChecksumError):
        tk.set_metadata(path, {"note": "é"})
    assert path.read_bytes() == damaged


def test_set_metadata_covers_every_shard_and_only_safetensors(tmp_path):
    files = tk.save({"a": W, "b": -W}, tmp_path, max_shard_size=1, metadata={"old": "1"}).files
    tk.set_metadata(tmp_path, {"new": "2"})
    assert [tk.open(file).metadata for file in files] == [{"new": "2"}] * 3
    np.save(tmp_path / "a.npy", W)
    with pytest.raises(tk.FormatError, match="numpy file"):
        tk.set_metadata(tmp_path / "a.npy", {})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "complex64"])
def test_diff_gives_the_relative_error_and_the_cosine_of_whole_tensors(dtype):
    b = (np.random.default_rng(0).standard_normal(3 << 20) * 50).astype(dtype)
    a = b.copy()
    a[:300_000] = b[300_000:600_000]  # and the later blocks are equal
    x, y = (own.astype("complex128").real for own in (a, b))
    change = tk.diff({"w": a}, {"w": b}).changed["w"]
    assert change.relative_error == pytest.approx(np.linalg.norm(x - y) / np.linalg.norm(y), 1e-4)
    assert change.cosine == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y), 1e-4)


def test_diff_counts_nans_and_leaves_them_out_of_those():
    result = tk.diff({"w": np.array([np.nan, np.nan, 3, 0])}, {"w": np.array([np.nan, 1, 0, 4])})
    assert result.nans == {"w": (2, 1)} and result.changed["w"] == tk.Change(
        "values", np.inf, 3, 1.25, 0
    )


def test_unpartition_undoes_partition_with_its_ties():
    whole = tk.open({"a": W, "b": W, "c": W + 1, "norm": W + 2})
    axes = {"a|b": 1, "c": 0}
    joined = tk.unpartition(*[tk.dumps(whole.partition(r, 4, axes)) for r in range(4)], axes=axes)
    assert tk.dumps(joined) == tk.dumps(whole)


@pytest.mark.parametrize(
    ("other", "axes", "message"),
    [
        ({"w": W, "n": -W, "step": 1}, {"w": 0}, "'n' differs between parts 0 and 1"),
        ({"w": W, "step": 1}, {"w": 0}, "names 'n'"),
        ({"w": W, "n": W, "step": 2}, {"w": 0}, "plain values 'step'"),
        ({"w": W.T, "n": W, "step": 1}, {"w": 0}, "must agree"),
        ({"w": W, "n": W, "step": 1}, {"x": 0}, "'x'"),
    ],
)
def test_unpartition_refuses_parts_that_do_not_belong_together(tmp_path, other, axes, message):
    tk.save_tree({"w": W, "n": W, "step": 1}, tmp_path / "0")
    tk.save_tree(other, tmp_path / "1")
    with pytest.raises(ValueError, match=message):
        tk.unpartition(tmp_path / "0", tmp_path / "1", axes=axes)
