"""What Windows asks for, since it neither replaces nor removes a file that is open or mapped."""

import os
import sys

import pytest
from support import W, assert_same, windows_only

import tensorkeep as tk
from tensorkeep import compat

LAYERS = {name: W + i for i, name in enumerate("abc")}
SHARDS = pytest.mark.parametrize("size", [None, 30])


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@SHARDS
def test_a_failed_save_leaves_nothing(tmp_path, size):
    tk.save(LAYERS, tmp_path / "m", max_shard_size=size)
    before = contents(tmp_path)
    with pytest.raises(ZeroDivisionError):
        failing = {"z": tk.Lazy("float32", (2,), lambda: 1 / 0)}
        tk.save(LAYERS | failing, tmp_path / "m", max_shard_size=size)
    assert contents(tmp_path) == before


@SHARDS
def test_a_checkpoint_saves_over_its_own_source(tmp_path, size, mode):
    tk.save(LAYERS, tmp_path / "m", max_shard_size=size)
    tk.save(
        tk.open(tmp_path / "m", mode=mode).rename(str.upper), tmp_path / "m", max_shard_size=size
    )
    assert_same(tk.load(tmp_path / "m"), {name.upper(): array for name, array in LAYERS.items()})


@windows_only
@SHARDS
def test_a_save_over_a_held_file_is_refused_before_anything_changes(tmp_path, size, monkeypatch):
    monkeypatch.setattr("tensorkeep._core.storage.local_sources.SMALL_BYTES", 0)
    tk.save(LAYERS, tmp_path / "m", max_shard_size=size)
    before = contents(tmp_path)
    held = tk.open(tmp_path / "m")["c"]
    with pytest.raises(PermissionError, match="mode='copy'") as caught:
        tk.save(dict.fromkeys(LAYERS, -W), tmp_path / "m", max_shard_size=size)
    assert caught.value.filename.endswith("00003-of-00003.safetensors" if size else "m")
    assert contents(tmp_path) == before
    assert_same(held, LAYERS["c"])


@windows_only
@pytest.mark.parametrize("data", [tk.dumps(LAYERS)[:-1], b"PK\3\4" + bytes(99), b"\x80\2]"])
def test_a_file_can_be_deleted_in_answer_to_its_error(path, data, mode):
    path.write_bytes(data)
    with pytest.raises(tk.FormatError) as caught:
        tk.load(path, mode=mode)
    os.remove(path)
    assert path.name in str(caught.value)


def test_the_drop_in_holds_nothing_after_its_block(path):
    tk.save(LAYERS, path)
    with compat.safe_open(path, "np") as file:
        tensor, part = file.get_tensor("a"), file.get_slice("b")
    assert_same(part[:1], LAYERS["b"][:1])
    if sys.platform == "win32":
        os.remove(path)
    assert_same(tensor, LAYERS["a"])
