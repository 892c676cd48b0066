"""Making deltas, and applying them lazily."""

import io
import json
import os
import pickle
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from support import (
    DTYPES,
    CountingFile,
    Unseekable,
    W,
    assert_same,
    file_of,
    header_of,
    linux_only,
    peak_mib,
    posix_only,
    random_array,
    random_slice,
)

import tensorkeep as tk
from tensorkeep._cli import main
from tensorkeep._core.header import dtypes
from tensorkeep._deltas import codes

DATA = Path(__file__).parents[1] / "data"


def delta_of(new, base, **options):
    file = io.BytesIO()
    tk.save_delta(new, file, base=base, **options)
    return file.getvalue()


def applied(base, *deltas):
    return tk.open(base).adapt(*map(tk.adapters.delta, deltas))


def stepped(rng, array, share=0.05):
    """A copy in which some values have moved by each size of step, up and down, with wrapping."""
    new = array.copy()
    bits = new.reshape(-1).view(f"u{array.itemsize}")
    places = np.flatnonzero(rng.random(bits.size) < share)
    steps = rng.choice([1, 1, 2, 7, 8, 63, 64, 128, 2**40], places.size)
    bits[places] += (steps * rng.choice([-1, 1], places.size)).astype(bits.dtype)
    most = {"bool": 1, "float4": 15, "float6": 63}.get(array.dtype.name[:6])
    bits &= bits.dtype.type(most) if most else bits
    return new


def steps_of(count, shape=(40, 30)):
    rng = np.random.default_rng(count)
    states = [{"w": random_array(rng, "BF16", shape), "frozen": np.arange(100.0)}]
    for _ in range(count):
        states.append(states[-1] | {"w": stepped(rng, states[-1]["w"])})
    return states, [delta_of(new, old) for old, new in pairwise(states)]


@pytest.mark.parametrize("code", DTYPES)
def test_every_dtype_comes_back_bit_for_bit_whole_and_in_slices(code, tiny_chunks):
    rng = np.random.default_rng(0)
    shapes = [(), (0, 4), (4,), (700,), (28, 9), (4, 150), (3, 4, 5, 7), (2, 2, 70)]
    old = {str(s): random_array(rng, code, s) for s in shapes if s or code[:2] not in ("F4", "F6")}
    for share in (0, 0.02, 0.3, 1):
        new = {name: stepped(rng, array, share) for name, array in old.items()}
        delta = delta_of(new, old)
        result = applied(old, delta)
        assert tk.dumps(result) == tk.dumps(new)
        assert_same(applied(new, delta, delta), new)
        for name, array in new.items():
            index = (*[random_slice(rng, n) for n in array.shape], ...)
            assert_same(result.sliced(name)[index], array[index])
        assert_same(result.transpose(None), {name: array.T for name, array in new.items()})
        live = {name: array.copy() for name, array in old.items()}
        tk.apply_delta(live, delta)
        assert_same(live, new)


def test_every_pair_of_bytes_and_every_gap():
    old, new = np.indices((256, 256), "u1").reshape(2, -1).repeat(8, 1)
    new[np.arange(new.size) % 8 > 0] = old[np.arange(new.size) % 8 > 0]
    places = np.cumsum(np.arange(1, 800))
    old, new = {"b": old, "g": np.zeros(places[-1] + 1, "i2")}, {"b": new}
    new["g"] = old["g"].copy()
    new["g"][places] = -1
    delta = delta_of(new, old)
    assert len(delta) < old["b"].size / 3
    assert_same(applied(old, delta), new)


def test_a_nan_payload_and_a_negative_zero_are_changes():
    old = {"w": np.array([0x7FC00000, 0] * 100, "u4").view("f4")}
    new = {"w": old["w"].copy()}
    new["w"].view("u4")[:2] = 0x7FC00001, 0x80000000
    assert_same(applied(old, delta_of(new, old)), new)


def test_names_shapes_ties_metadata_and_the_tree_are_the_new_ones(path):
    a, b = np.arange(50.0), np.ones((5, 4), "f4")
    old = {"a": a, "untied": a, "b": b, "tied": b.copy(), "shape": W, "dtype": W.copy(), "gone": a}
    new = {"a": a, "untied": a.copy(), "b": b, "tied": b, "shape": W.T, "dtype": W.view("i4")}
    tk.save_tree(new | {"added": [W + 1], "step": 7}, path, metadata={"k": "v"})
    for side, options in ((path, {}), (tk.load_tree(path), {"metadata": {"k": "v"}})):
        result = applied(tk.dumps(old, metadata={"old": "1"}), delta_of(side, old, **options))
        assert tk.dumps(result) == path.read_bytes()
        assert result.aliases == {"tied": "b"} and tk.load_tree(result)["step"] == 7


@pytest.mark.parametrize("code", ["F32", "F4", "U8"])
def test_a_dense_delta_is_hardly_larger_than_the_checkpoint(code):
    rng = np.random.default_rng(0)
    old = {"w": random_array(rng, code, 3 << 20)}
    for new in ({"w": random_array(rng, code, 3 << 20)}, {"w": stepped(rng, old["w"], 0.45)}):
        assert len(delta_of(new, old)) < len(tk.dumps(new)) + 600


def test_many_small_tensors_and_none_at_all():
    new = {f"layers.{i}.weight": np.full(4, i, "f4") for i in range(500)}
    delta = delta_of(new, {})
    assert len(delta) < len(tk.dumps(new))
    assert_same(applied({}, delta), new)
    assert not applied(new, delta_of({}, new))


def test_a_step_of_one_percent_takes_under_one_and_a_half_bytes_for_each_change():
    rng = np.random.default_rng(0)
    old = rng.standard_normal((2048, 1024), "f4").astype(DTYPES["BF16"])
    step = (rng.random(old.shape) < 0.01) * rng.choice([-1, 1], old.shape).astype("i2")
    new = (old.view("i2") + step).view(old.dtype)
    assert len(delta_of({"w": new}, {"w": old})) < 1.5 * np.count_nonzero(step)


def test_the_bytes_do_not_depend_on_the_threads_or_the_kind_of_source(tiny_chunks, tmp_path):
    (old, new), [delta] = steps_of(1)
    tk.save(old, tmp_path / "old", max_shard_size=900)
    assert delta_of(tk.dumps(new), tmp_path / "old", threads=1) == delta
    assert delta_of({k: np.asfortranarray(v) for k, v in new.items()}, old, threads=3) == delta
    tk.save_delta(new, stream := Unseekable(), base=io.BytesIO(tk.dumps(old)))
    assert stream.getvalue() == delta


def test_a_function_on_either_side_runs_once(tiny_chunks):
    (old, new), [delta] = steps_of(1)
    calls = []

    def lazy(side):
        def rows():
            calls.append(side)
            yield from np.split(side["w"], 8)

        return side | {"w": tk.Lazy("bf16", side["w"].shape, rows)}

    assert delta_of(lazy(new), lazy(old)) == delta and len(calls) == 2
    assert_same(tk.load(applied(lazy(old), delta)), new)
    assert len(calls) == 3


def test_a_chain_reads_its_base_once_and_checks_once(monkeypatch):
    states, deltas = steps_of(100)
    base, checks, crc32 = CountingFile(data := tk.dumps(states[0])), [], zlib.crc32
    result = applied(base, *deltas)
    base.count = 0
    monkeypatch.setattr(zlib, "crc32", lambda data: checks.append(1) or crc32(data))
    assert_same(tk.load(result), states[-1])
    assert base.count <= len(data) and len(checks) == 2
    assert_same(pickle.loads(pickle.dumps(applied(data, *deltas))), states[-1])
    assert delta_of(states[-1], applied(data, *deltas[:-1])) == deltas[-1]


def test_a_long_chain_with_transforms_in_between_does_not_recurse():
    states, deltas = steps_of(400, (4, 30))
    result = tk.open(states[0])
    for delta in deltas:
        result = tk.open(result.adapt(tk.adapters.delta(delta)), verify=True)
    assert_same(result.sliced("w")[1:], states[-1]["w"][1:])


def test_a_slice_reads_only_its_own_blocks():
    (old, new), [delta] = steps_of(1, (4096, 1024))
    base, file = CountingFile(tk.dumps(old)), CountingFile(delta)
    result = applied(base, file)
    base.count = file.count = 0
    assert_same(result.sliced("w")[1030:1040], new["w"][1030:1040])
    assert base.count == 2 << 20 and 0 < file.count < len(delta) / 3


def test_a_wrong_base_raises_and_a_chain_names_the_step_to_blame(tmp_path):
    states, deltas = steps_of(4)
    for i, delta in enumerate(deltas):
        (tmp_path / f"step{i}").write_bytes(delta)
    with pytest.raises(tk.ChecksumError, match=r"step2 does not give.*another base.*skipped"):
        applied(states[0], *[tmp_path / f"step{i}" for i in (0, 2, 3)]).sliced("w")[0]
    calls = []
    assert (
        tk.verify(applied(states[0], deltas[0]), progress=lambda *c: calls.append(c)).checked == 2
    )
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1] > states[0]["w"].nbytes
    assert "another base" in tk.verify(applied(states[0], deltas[1])).problems[0]
    old = states[0]
    for base in (old | {"frozen": -old["frozen"]}, {"w": old["w"]}, old | {"w": W}, old | {"x": W}):
        with pytest.raises(tk.ChecksumError, match="another base"):
            tk.save(applied(base, deltas[0]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_no_damaged_byte_and_no_cut_gives_a_wrong_result():
    (old, new), _ = steps_of(1, (10, 30))
    delta = delta_of(new | {"tied": new["w"], "step": 5}, old, metadata={"k": "v"})
    expected, refused = tk.dumps(applied(old, delta)), 0
    for at in range(len(delta)):
        for damaged in (delta[:at] + bytes([delta[at] ^ 1]) + delta[at + 1 :], delta[:at]):
            try:
                assert tk.dumps(applied(old, damaged)) == expected, damaged
            except tk.Error:
                refused += 1
    assert refused > 1.8 * len(delta)


@pytest.mark.parametrize(
    "fields",
    [
        {"tensors": []},
        {"tensors": {"w": ["F32", [2**40, 2**20]]}},
        {"tensors": {"w": ["F32", [2**62, 4]]}},
        {"tensors": {"w": ["F31", [2]]}},
        {"tensors": {"w": [[], [2]]}},
        {"tensors": {"w": ["U8", [1]]}},
        {"tensors": {"__metadata__": ["U8", [2]]}},
        {"aliases": {"t": "t"}},
        {"aliases": {"w": "w"}},
        {"aliases": {"t": []}},
        {"dropped": "w"},
        {"metadata": {"tensorkeep.tree": ""}},
    ],
)
def test_a_malformed_record_is_refused(fields):
    def with_record(fields):
        data = delta_of({"w": np.ones(2, "u1")}, {})
        record = json.dumps({"version": 1, "tensors": {"w": ["U8", [2]]}} | fields)
        return file_of(header_of(data) | {"__metadata__": {"tensorkeep.delta": record}}, data[-10:])

    assert applied({}, with_record({}))["w"].tolist() == [1, 1]
    with pytest.raises(tk.FormatError, match="damaged"):
        tk.adapters.delta(with_record(fields))


def test_changes_cannot_inflate_past_their_block():
    bomb = np.frombuffer(zlib.compress(bytes(1 << 24))[2:], "u1")
    with pytest.raises(ValueError, match="longer than the block"):
        codes.apply(np.zeros(1 << 20, "u2"), bomb, dtypes.BY_CODE["U16"])


def test_version_1_opens_and_the_manual_is_enough_to_read_it():
    old = {"w": np.arange(2000, dtype="u2").reshape(4, 500), "same": W, "gone": W + 1}
    new = {"w": old["w"].copy(), "same": W, "added": np.array([1, 2], "i1")}
    new["w"].reshape(-1)[[0, 1, 2, 900]] = 65535, 6, 52, 40000
    result = applied(old, DATA / "delta-v1.safetensors")
    assert_same(result, new | {"tied": new["w"]})
    assert result.metadata == {"note": "kept"} and tk.load_tree(result)["step"] == 3

    data = (DATA / "delta-v1.safetensors").read_bytes()
    record = json.loads(header_of(data)["__metadata__"]["tensorkeep.delta"])
    assert list(record["tensors"]) == ["same", "w", "added"] and record["dropped"] == ["gone"]
    body = data[8 + int.from_bytes(data[:8], "little") :]
    _, (crc, size), _ = np.frombuffer(body[:24], "u4").reshape(3, 2)
    first, second = zlib.decompressobj(-15), zlib.decompressobj(-15)
    gaps = first.decompress(body[24 : 24 + size])
    codes, values = iter(second.decompress(first.unused_data)), list(range(2000))
    at = 0
    for gap in gaps:
        at += gap
        if gap < 255:
            if (code := next(codes)) == 148:
                values[at] = int.from_bytes(second.unused_data, "little")
            else:
                m, r = (4, code) if code < 4 else (16, code - 4) if code < 20 else (128, code - 20)
                values[at] = (values[at] + (r - values[at] + m // 2) % m - m // 2) % 2**16
            at += 1
    assert values == new["w"].reshape(-1).tolist() and crc == zlib.crc32(new["w"].tobytes())


def test_a_delta_is_no_checkpoint_and_a_checkpoint_no_delta(path, tmp_path):
    (old, new), [delta] = steps_of(1)
    path.write_bytes(delta)
    tk.save_delta(new, tmp_path / "shards", base=old, max_shard_size=50)
    assert_same(applied(old, tmp_path / "shards"), new)
    for call in (
        lambda: tk.load(delta),
        lambda: tk.open(tmp_path / "shards", root="w"),
        lambda: tk.load_into(old, path, strict=False),
        lambda: tk.update(path, old),
        lambda: tk.set_metadata(path, {}),
    ):
        with pytest.raises(tk.FormatError, match=r"is a delta.*adapters.delta") as caught:
            call()
        assert "is a delta" in str(pickle.loads(pickle.dumps(caught.value)))
    with pytest.raises(tk.FormatError, match="whole checkpoint"):
        tk.adapters.delta(tk.dumps(old))
    with pytest.raises(tk.FormatError, match="one shard"):
        tk.adapters.delta(min((tmp_path / "shards").glob("model-*")))
    assert tk.verify(delta).checked and not tk.verify(delta[:-1] + b"!")


def test_it_is_never_written_over_its_base(path, tmp_path):
    (old, new), [delta] = steps_of(1)
    tk.save(old, path)
    tk.save(old, tmp_path / "shards", max_shard_size=900)
    (tmp_path / "step").write_bytes(delta)
    for base, dest, options in [
        (path, tmp_path / "shards" / ".." / path.name, {}),
        (tk.open(path).cast("f4"), tmp_path, {"max_shard_size": 900}),
        (tmp_path / "shards", tmp_path / "shards", {"max_shard_size": 900}),
        (applied(path, tmp_path / "step"), tmp_path / "step", {}),
    ]:
        with pytest.raises(ValueError, match="its base is read from"):
            tk.save_delta(new, dest, base=base, **options)
    assert_same(applied(path, tmp_path / "step"), new)


@posix_only
def test_nor_over_a_link_that_is_its_base(path, tmp_path):
    tk.save({"w": W}, tmp_path / "blob")
    path.symlink_to(tmp_path / "blob")
    with pytest.raises(ValueError, match="its base is read from"):
        tk.save_delta({"w": W}, path, base=path)


def test_checksums_check_both_sides_and_a_failure_leaves_nothing(tmp_path):
    sound = tk.dumps({"w": W}, checksums=True)
    for new, base in ((sound, sound[:-1] + b"!"), (sound[:-1] + b"!", sound)):
        with pytest.raises(tk.ChecksumError):
            tk.save_delta(new, tmp_path / "delta", base=base, checksums=True)

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tk.save_delta(sound, tmp_path / "delta", base=sound, progress=interrupt)
    with pytest.raises(ValueError, match="One process"):
        tk.save_delta(sound, tmp_path / "delta", base=sound, group=object())
    assert not os.listdir(tmp_path)


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for i, state in enumerate(steps_of(2)[0]):
        tk.save(state, f"s{i}")

    def run(line, status=0):
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    assert "Wrote a delta" in run("convert s1 d1 --delta-from s0")
    run("convert s2 d2 --delta-from s1")
    run("convert s0 out --delta d1 --delta d2")
    run("convert s0 both --delta d1 --delta d2 --delta-from s0")
    run("convert s0 again --delta both")
    assert Path("out").read_bytes() == Path("again").read_bytes() == Path("s2").read_bytes()
    assert "another base" in run("convert s0 wrong --delta d2", 2)
    assert "its base is read from" in run("convert s1 s0 --delta-from s0 --force", 2)
    assert "--delta DELTA" in run("convert d1 wrong", 2)
    assert "unchanged" in run("inspect d1") and "ok" in run("verify d1")
    assert json.loads(run("inspect d1 --json --select w"))["tensors"]["w"]["state"] == "changed"


@linux_only
@pytest.mark.slow
def test_making_applying_and_slicing_hold_a_few_blocks(tmp_path):
    code = """
        import os; os.chdir(sys.argv[1])
        for name, value in (("old", 1), ("new", 2)):
            def rows():
                block = np.ones((256, 4096), "f4")
                block[::3, ::37] = value
                return [block] * 96
            tk.save({"w": tk.Lazy("float32", (96 * 256, 4096), rows)}, name)
        tk.save_delta("new", "delta", base="old", threads=2)
        result = tk.open("old", threads=2).adapt(tk.adapters.delta("delta"))
        tk.save(result, "out")
        assert result.sliced("w")[:, 0].sum() == 96 * (256 + 86)
        tk.save_delta("old", "back", base=result, threads=2)
        assert tk.diff("new", "out").equal
    """
    assert peak_mib(code, tmp_path) < 160
