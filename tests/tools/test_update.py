import json
import os

import numpy as np
import pytest
from support import W, assert_same, posix_only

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
def test_in_place_writes_only_those_bytes_and_reads_its_values_first(path, size):
    big = np.arange(3 << 20, dtype="i4")
    files = tk.save({"a": big, "b": -big, "w": W}, path, checksums=True, max_shard_size=size).files
    before, views = [os.stat(file).st_ino for file in files], tk.load(path)
    tk.update(path, {"a": views["b"], "b": views["a"][::-1]}, in_place=True, durable=True)
    assert [os.stat(file).st_ino for file in files] == before
    assert_same(views, {"a": -big, "b": big[::-1], "w": W})
    assert tk.verify(path) == tk.Verification([], 3)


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
