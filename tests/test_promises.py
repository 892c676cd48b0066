"""Programs that were written for a release keep working."""

import io
import json
import re
import runpy
import shlex
import subprocess
import tarfile
from pathlib import Path

import pytest
from support import W, assert_same

import tensorkeep as tk
from tensorkeep.cli import main

ROOT = Path(__file__).parents[1]
RELEASES = ["7401421", "3134dcb"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_documented_examples_run(release, torch, fsspec, gguf, tmp_path, monkeypatch):
    command = ["git", "-C", ROOT, "archive", release, "README.md", "docs", "examples"]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        pytest.skip("this is not a clone with the project's history")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        files = {m.name: archive.extractfile(m).read() for m in archive if m.isfile()}

    def blocks(page, language):
        return re.findall(rf"```{language}\n(.*?)```", files[page].decode(), re.DOTALL)

    def run(name, code):
        (folder := tmp_path / name.replace("/", "-")).mkdir()
        monkeypatch.chdir(folder)
        Path("example.py").write_text(code, encoding="utf-8")
        monkeypatch.setattr("sys.argv", ["example.py"])
        runpy.run_path("example.py", run_name="__main__")

    programs = {page: "\n".join(blocks(page, "python")) for page in files if page.endswith(".md")}
    programs = {page: code for page, code in programs.items() if code}
    programs |= {name: files[name].decode() for name in files if name.endswith(".py")}
    assert len(programs) >= 4
    for name, code in programs.items():
        run(name, code)
    run("command lines", blocks("docs/guide.md", "python")[0])
    lines = "".join(blocks("docs/cli.md", "sh")).splitlines()
    assert lines and [line for line in lines if main(shlex.split(line)[1:])] == []


@pytest.mark.parametrize("name", ["optimizer.safetensors", "scaler.safetensors", "scaler.pt"])
def test_a_lone_side_file_opens_with_a_warning(tmp_path, name):
    tk.save({"w": W}, tmp_path / name)
    (tmp_path / "README.md").touch()
    with pytest.warns(UserWarning, match="trainer's state"):
        assert_same(tk.load(tmp_path, mode="copy"), {"w": W})
    for other in ("trainer_state.json", "scheduler.pt"):
        (tmp_path / other).touch()
        with pytest.raises(FileNotFoundError, match="No checkpoint"):
            tk.open(tmp_path)
        (tmp_path / other).unlink()


def test_merge_takes_the_first_of_two_formats():
    a, b = (tk.dumps({own: W}, metadata={"format": own}) for own in ("pt", "np"))
    assert tk.merge(a, b).metadata == {"format": "pt"}
    assert tk.merge(a, b, on_conflict="last").metadata == {"format": "np"}


@pytest.fixture
def with_unlisted(tmp_path):
    tk.save({"a": W, "tied": W, "twice": W + 1}, tmp_path / "1.safetensors")
    tk.save({"b": -W, "twice": W + 2, "extra": W + 3}, tmp_path / "2.safetensors")
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    return tmp_path


def test_unlisted_tensors_load_and_are_never_unused(with_unlisted):
    with pytest.warns(UserWarning, match="each hold the tensors 'twice'.*left out"):
        source = tk.open(with_unlisted)
    assert sorted(source) == ["a", "b", "extra", "tied"]
    for own in (source, source.rename(("extra", "more")), tk.merge({}, source.cast("float32"))):
        assert tk.restore({"a": W, "b": W}, own, strict=False)[1].unused == ["tied"]
    assert_same(tk.restore({"extra": W}, source, strict=False)[0], {"extra": W + 3})


@pytest.mark.filterwarnings("ignore:.*They are left out")
def test_a_tensor_that_two_shards_hold_never_goes_or_wins_without_a_word(with_unlisted):
    with pytest.raises(tk.FormatError, match="drop="):
        tk.update(with_unlisted, {"a": W})
    arrays = tk.load(with_unlisted, mode="copy")
    with pytest.warns(UserWarning, match="'twice'.*This save deletes them"):
        tk.save(arrays, with_unlisted, max_shard_size=24)
    assert_same(tk.load(with_unlisted), arrays)


@pytest.mark.filterwarnings("ignore:.*They are left out")
def test_update_can_drop_it(with_unlisted):
    tk.update(with_unlisted, {}, drop=["twice"])
    assert not any("twice" in tk.open(file) for file in with_unlisted.glob("*.safetensors"))
