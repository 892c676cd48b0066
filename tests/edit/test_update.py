import itertools
import json
import os
import sys

import numpy as np
import pytest
from support import W, assert_same, header_of, posix_only

import tensorkeep as tk

INDEX = "model.safetensors.index.json"


def inodes(folder):
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in folder.iterdir()}


@pytest.mark.parametrize("size", [None, 48])
def test_any_run_of_updates_gives_what_a_dict_would(path, size):
    rng = np.random.default_rng(0)
    base = W + 1
    state = {"a": base, "tied": base, "view": base[::-1, 1], "b": W, "c": W * 3, "d": W * 4}
    options = {"metadata": {"k": "v"}, "checksums": True, "dedup": "views", "max_shard_size": size}
    for turn in range(12):
        tk.save_tree(state, dest := path.with_name(str(turn)), **options)
        expected = dict(state)
        for _ in range(3):
            names = rng.permutation([*expected, f"new{rng.integers(99)}."[:-1]]).tolist()
            drop = [name for name in names[: rng.integers(3)] if name in expected][
                : len(expected) - 1
            ]
            new = {name: rng.random(rng.integers(1, 4)) for name in names[2 : rng.integers(2, 5)]}
            tk.update(dest, new, drop=[name for name in drop if name not in new])
            expected = {k: v for k, v in expected.items() if k not in drop} | new
            assert_same(tk.load_tree(dest, mode="copy"), expected)
            assert tk.verify(dest) == tk.Verification([], len(expected))
            assert tk.open(dest).metadata == {"k": "v"}
        if size and (dest / INDEX).exists():
            shards = set(json.loads((dest / INDEX).read_text())["weight_map"].values())
            assert set(os.listdir(dest)) == {INDEX, *shards}


def test_only_the_shards_that_change_are_written(tmp_path):
    files = tk.save({"a": W, "tied": W, "b": -W, "c": W + 1}, tmp_path, max_shard_size=24).files
    index = json.loads((tmp_path / INDEX).read_text())
    (tmp_path / INDEX).write_text(json.dumps(index | {"metadata": {"note": 1}}))
    before = inodes(tmp_path)
    result = tk.update(tmp_path, {"b": np.ones(2)})
    assert result.files == [files[1], files[3]] and result.aliases == {"tied": "a"}
    changed = [name for name, own in inodes(tmp_path).items() if before[name] != own]
    assert sorted(changed) == list(map(os.path.basename, result.files))
    assert json.loads((tmp_path / INDEX).read_text())["metadata"] == {"note": 1, "total_size": 64}
    assert tk.update(tmp_path, {"a": W * 2}).aliases == {}
    assert_same(tk.load(tmp_path), {"a": W * 2, "tied": W, "b": np.ones(2), "c": W + 1})


def test_a_dropped_name_takes_its_stale_copies_along(tmp_path):
    tk.save({"w": W, "a": W + 1}, tmp_path / "one.safetensors")
    tk.save({"w": -W, "b": W + 2, "unlisted": W + 3}, tmp_path / "two.safetensors")
    homes = {"w": "one.safetensors", "a": "one.safetensors", "b": "two.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": homes}))
    tk.update(tmp_path, {}, drop=["w"])
    assert_same(tk.load(tmp_path), {"a": W + 1, "b": W + 2, "unlisted": W + 3})


@pytest.mark.parametrize("size", [None, "1MB"])
def test_in_place_writes_only_those_bytes_and_reads_its_values_first(dest, size):
    big = np.arange(3 << 20, dtype="i4")
    files = tk.save({"a": big, "b": -big, "w": W}, dest, checksums=True, max_shard_size=size).files
    before, views = [os.stat(file).st_ino for file in files], tk.load(dest)
    tk.update(dest, {"a": views["b"], "b": views["a"][::-1]}, in_place=True, durable=True)
    assert [os.stat(file).st_ino for file in files] == before
    assert_same(views, {"a": -big, "b": big[::-1], "w": W})
    assert tk.verify(dest) == tk.Verification([], 3)


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        ({"free": W.T}, {}, ValueError, r"F32 \[2, 3\] there"),
        ({"free": W, "absent": W}, {}, ValueError, "not in the checkpoint"),
        ({"tied": W}, {}, ValueError, "shares its bytes"),
        ({"base": W}, {}, ValueError, "shares its bytes"),
        ({"free": tk.Lazy("float32", (2, 3), lambda: 1 / 0)}, {}, ZeroDivisionError, "'free'"),
        ({}, {"drop": ["free"]}, ValueError, "cannot drop"),
        ({}, {"drop": ["fre"], "in_place": False}, KeyError, "Did you mean 'free'"),
        ({}, {"drop": "free", "in_place": False}, TypeError, "list of names"),
        ({"free": W}, {"drop": ["free"], "in_place": False}, ValueError, "both"),
    ],
)
def test_a_refused_update_changes_nothing(path, tensors, options, error, message):
    base = W + 1
    tk.save({"a": W, "tied": W, "base": base, "row": base[1], "free": -W}, path, dedup="views")
    before = path.read_bytes()
    with pytest.raises(error, match=message):
        tk.update(path, tensors, **{"in_place": True, **options})
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


@posix_only
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_in_place_spares_a_shared_cache(path, link):
    tk.save({"w": W}, blob := path.with_name("blob"))
    link(blob, path)
    with pytest.raises(ValueError, match="a link"):
        tk.update(path, {"w": -W}, in_place=True)
    tk.update(path, {"w": -W})
    assert_same(tk.load(blob), {"w": W})
    assert_same(tk.load(path), {"w": -W})


def stored_names(dest):
    files = sorted(dest.glob("*.safetensors")) if dest.is_dir() else [dest]
    return [sorted(header_of(file.read_bytes()).keys() - {"__metadata__"}) for file in files]


def test_a_stored_name_stays_stored_unless_dedup_says_otherwise(path):
    tk.save({"a": W, "b": -W, "c": W + 1}, path)
    assert tk.update(path, {"new": W, "a": W, "b": W}).aliases == {"new": "a"}
    assert stored_names(path) == [["a", "b", "c"]]
    assert tk.update(path, {"b": W, "a": W}, dedup="tied").aliases == {"b": "a"}
    assert stored_names(path) == [["a", "c", "new"]]
    assert tk.update(path, {}, dedup="none").aliases == {}
    assert stored_names(path) == [["a", "b", "c", "new"]]
    assert tk.update(path, {}).files == []


def test_views_outlive_their_base(path):
    base = W + 1
    tk.save({"base": base, "row": base[1], "column": base[:, 2], "w": W}, path, dedup="views")
    assert tk.update(path, {"w": -W}).aliases == {"row": "base", "column": "base"}
    assert tk.update(path, {}, drop=["base"]).aliases == {}
    assert_same(tk.load(path), {"row": base[1], "column": base[:, 2], "w": -W})


def test_new_tensors_go_into_shards_of_the_size_that_the_others_have(tmp_path, reference):
    old = {"big": np.zeros(99), "a": W, "b": -W, "c": W + 1}
    tk.save(old, tmp_path, max_shard_size=48, checksums=True, metadata={"k": "v"})
    new = {f"n{i}": W * i for i in range(4)}
    tk.update(tmp_path, new | {"tied": new["n3"]})
    assert stored_names(tmp_path) == [["big"], ["a", "b"], ["c", "n0"], ["n1", "n2"], ["n3"]]
    for name, file in json.loads((tmp_path / INDEX).read_text())["weight_map"].items():
        assert_same(reference.load_file(tmp_path / file)[name], (old | new)[name])
        assert tk.open(tmp_path / file).metadata == {"k": "v"}
    assert tk.verify(tmp_path) == tk.Verification([], 9)
    assert len(tk.update(tmp_path, {"large": np.ones(9)}).files) == 2
    assert stored_names(tmp_path)[-2:] == [["n3"], ["large"]]
    tk.save(old, tmp_path, max_shard_size="1GB")
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_a_new_name_takes_its_place_in_the_tree(path):
    tk.save_tree({"model": {"a.w": W}, "layers": [{"w": W}, W], "state": {}, "step": 1}, path)
    names = ["model.b.w", "layers.2.w", "layers.0.b", "ema.net.w", "state.0.m"]
    tk.update(path, dict.fromkeys(names, W), drop=["layers.1"])
    expected = {
        "model": {"a.w": W, "b.w": W},
        "layers": [{"w": W, "b": W}, None, {"w": W}],
        "state": {0: {"m": W}},
        "step": 1,
        "ema": {"net": {"w": W}},
    }
    assert repr(tk.load_tree(path, mode="copy")) == repr(expected)
    tk.update(path, {"layers.1": -W})
    assert_same(tk.load_tree(path, mode="copy")["layers"][1], -W)
    for taken in ("step", "layers"):
        with pytest.raises(ValueError, match="no free place"):
            tk.update(path, {taken: W})


def test_the_tree_moves_on_when_its_shard_is_emptied(tmp_path):
    tk.save_tree({"a": W, "b": -W, "c": W + 1, "step": 3}, tmp_path, max_shard_size=24)
    tk.update(tmp_path, {}, drop=["a"])
    tk.update(tmp_path, {"c": W}, drop=["b"])
    assert repr(tk.load_tree(tmp_path, mode="copy")) == repr({"c": W, "step": 3})
    with pytest.raises(ValueError, match="plain values would be lost"):
        tk.update(tmp_path, {}, drop=["c"])


def test_the_index_keeps_its_totals_true_and_lists_every_tensor(tmp_path):
    tk.save({"a": W, "extra": W[0]}, tmp_path / "1.safetensors")
    tk.save({"b": W, "spare": W[1]}, tmp_path / "2.safetensors")
    homes = {"a": "1.safetensors", "b": "2.safetensors"}
    fields = {"weight_map": homes, "metadata": {"total_parameters": 12}}
    (tmp_path / INDEX).write_text(json.dumps(fields))
    tk.update(tmp_path, {"a": np.ones(5)}, drop=["b"])
    assert json.loads((tmp_path / INDEX).read_text()) == {
        "weight_map": {"a": "1.safetensors", "extra": "1.safetensors", "spare": "2.safetensors"},
        "metadata": {"total_parameters": 11, "total_size": 64},
    }
    assert_same(tk.load(tmp_path), {"a": np.ones(5), "extra": W[0], "spare": W[1]})


@pytest.mark.parametrize("options", [{}, {"durable": True}, {"in_place": True}])
@pytest.mark.parametrize("size", [None, 24])
def test_a_save_that_lands_during_an_update_stays(tmp_path, size, options):
    file = tk.save({"w": W, "b": -W}, dest := tmp_path / "m", max_shard_size=size).files[0]
    theirs = {"w": W * 5, "b": W * 6} if size is None else {"w": W * 5}
    late = tk.Lazy("float32", (2, 3), lambda: tk.save(theirs, file) and W * 2)
    with pytest.raises(tk.Error, match=r"replaced while|has changed"):
        tk.update(dest, {"w": late}, **options)
    assert_same(tk.load(dest), {"b": -W} | theirs)


def test_a_save_that_lands_during_set_metadata_stays(path):
    tk.save({"w": W}, path)
    with pytest.raises(tk.Error, match="replaced while"):
        tk.set_metadata(path, {"k": "v"}, progress=lambda a, b: a < b or tk.save({"w": -W}, path))
    assert_same(tk.load(path), {"w": -W})


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("size", [None, 24])
def test_an_update_syncs_unless_told_not_to(tmp_path, monkeypatch, in_place, size):
    file = tk.save({"w": W, "b": -W}, dest := tmp_path / "m", max_shard_size=size).files[0]
    synced = []
    monkeypatch.setattr(
        "tensorkeep._core.storage.kernel.sync", lambda fd: synced.append(os.fstat(fd))
    )
    tk.update(dest, {"w": W * 2}, in_place=in_place, durable=False)
    assert not synced
    tk.update(dest, {"w": W * 3}, in_place=in_place)
    assert any(os.path.samestat(own, os.stat(file)) for own in synced)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_work_grows_in_step_with_names_ties_and_shards(tmp_path, in_place):
    def lines_run(count):
        arrays = {f"m.{i}.w": np.full(2, i) for i in range(count)}
        ties = {f"t{i}": array for i, array in enumerate(list(arrays.values())[::2])}
        tk.save_tree(arrays | ties, dest := tmp_path / str(count), max_shard_size=128)
        new = {name: -arrays[name] for name in list(arrays)[1::2]}
        new |= {} if in_place else {f"new.{i}": np.ones(2) for i in range(count)}
        lines, old = itertools.count(), sys.gettrace()
        sys.settrace(trace := lambda *_: (next(lines), trace)[1])
        try:
            tk.update(dest, new, in_place=in_place, threads=1)
        finally:
            sys.settrace(old)
        return next(lines)

    assert lines_run(512) < 4.4 * lines_run(128)


def test_a_new_shard_has_the_first_ones_metadata_which_is_the_checkpoints(tmp_path):
    files = tk.save({"a": W, "b": -W}, tmp_path, max_shard_size=24, metadata={"k": "v"}).files
    tk.set_metadata(files[1], {"k": "other"})
    assert tk.open(tk.update(tmp_path, {"c": W}).files[0]).metadata == {"k": "v"}


def test_adding_to_a_tree_fills_a_gap_in_a_list_of_plain_values(tmp_path):
    tk.save_tree({"w": W, "l": [1, W + 1, 2], "p": [1, 2]}, tmp_path / "m")
    tk.update(tmp_path / "m", {}, drop=["l.1"])
    tk.update(tmp_path / "m", {"l.1": -W, "x": W + 2})
    tree = tk.load_tree(tmp_path / "m")
    assert (tree["l"][::2], tree["p"]) == ([1, 2], [1, 2])
    assert_same(tree["l"][1], -W)
