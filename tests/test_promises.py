"""Programs that were written for a release keep working."""

import io
import re
import runpy
import shlex
import subprocess
import tarfile
from pathlib import Path

import pytest
from support import W

import tensorkeep as tk
from tensorkeep._cli import main

ROOT = Path(__file__).parents[1]
RELEASE = "41305bb"
# The changelog's steps, as far as that release's examples need them: the old text, and the new.
STEPS = []


@pytest.mark.slow
def test_the_last_releases_examples_run_after_the_changelogs_steps(
    published, peft, fsspec, gguf, lightning, accelerate, jax, tmp_path, monkeypatch
):
    command = ["git", "-C", ROOT, "archive", RELEASE, "README.md", "docs", "examples"]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        pytest.skip("this is not a clone with the project's history")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        members = [m for m in archive if m.name.endswith((".md", ".py"))]
        files = {member.name: archive.extractfile(member).read().decode() for member in members}
    for old, new in STEPS:
        assert any(old in text for text in files.values())
        files = {name: text.replace(old, new) for name, text in files.items()}

    def blocks(page, language):
        return re.findall(rf"```{language}\n(.*?)```", files[page], re.DOTALL)

    def run(name, code):
        (folder := tmp_path / name.replace("/", "-")).mkdir()
        monkeypatch.chdir(folder)
        Path("example.py").write_text(code, encoding="utf-8")
        monkeypatch.setattr("sys.argv", ["example.py", "run"][: 1 + ("resume" in name)])
        runpy.run_path("example.py", run_name="__main__")

    published("HuggingFaceTB/SmolLM2-135M-Instruct")
    # The reference's examples are doctests, and weight_sync.py is two programs that need a server.
    pages = [name for name in files if name.endswith(".md") and "reference" not in name]
    programs = {page: "\n".join(blocks(page, "python")) for page in pages}
    programs = {page: code for page, code in programs.items() if code}
    programs |= {name: files[name] for name in ("examples/quickstart.py", "examples/resume.py")}
    assert len(programs) == 10
    for name, code in programs.items():
        run(name, code)
    run("command lines", blocks("docs/guide.md", "python")[0])
    lines = "".join(blocks("docs/cli.md", "sh")).splitlines()
    assert lines and [line for line in lines if main(shlex.split(line)[1:])] == []
    for file in tmp_path.glob("*publishing*/*/model.safetensors"):
        file.unlink()


def test_merge_takes_the_first_of_two_formats():
    a, b = (tk.dumps({own: W}, metadata={"format": own}) for own in ("pt", "np"))
    assert tk.merge(a, b).metadata == {"format": "pt"}
    assert tk.merge(a, b, on_conflict="last").metadata == {"format": "np"}
