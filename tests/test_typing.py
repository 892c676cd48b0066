"""A type checker and `help` know the options."""

import pydoc
import re
import subprocess
import sys

import pytest

import tensorkeep as tk

RIGHT = """\
import numpy as np, tensorkeep as tk
ckpt = tk.open("m", mode="copy", threads=2)
tk.save(ckpt.cast("bf16", overflow="saturate"), "m", dedup="views", max_shard_size="1GB")
tk.save_tree({"w": tk.load("m", verify=True)["w"]}, "m", checksums=True)
steps: list[int] = tk.restore([1], "m")[0]
"""
WRONG = [
    'tk.open("m", mode="copied")',
    'tk.open("m", format="pickle")',
    'tk.open("m", framework="pytorch")',
    "tk.open(3)",
    'tk.load("m", mod="copy")',
    'tk.load("m", verify="yes")',
    'tk.loads(b"", mode="r")',
    'tk.load_tree("m", roots="a")',
    'tk.save(ckpt, "m", dedup="all")',
    "tk.save(ckpt, 3)",
    'tk.save(ckpt, "m", metadata={"step": 1})',
    'tk.save_tree({}, "m", checksum=True)',
    'tk.merge("a", "b", on_conflict="skip")',
    'ckpt.cast("bf16", overflow="clamp")',
    'text: str = tk.restore([1], "m")[0]',
]


def test_mypy_catches_each_mistake_and_nothing_else(mypy, tmp_path):
    (tmp_path / "use.py").write_text(RIGHT + "\n".join(WRONG))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "use.py"]
    skipped = "torch jax cupy fsspec s3fs aiohttp huggingface_hub".split()  # noqa: SIM905
    sections = ",".join(f"{name}.*" for name in skipped)
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{sections}]\nfollow_imports = skip\n")
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = {int(line) for line in re.findall(r"use.py:(\d+): error", output)}
    assert lines == {RIGHT.count("\n") + i + 1 for i in range(len(WRONG))}, output


@pytest.mark.parametrize("function", [tk.load, tk.loads, tk.load_tree, tk.verify])
def test_help_lists_the_options(function):
    text = pydoc.render_doc(function)
    assert all(option in text for option in ("storage_options", "variant", "threads"))
