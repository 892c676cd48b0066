"""The guide's own loop, with a signal to its whole process group."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import linux_only

import tensorkeep as tk

pytestmark = [linux_only, pytest.mark.slow]
GUIDE = (Path(__file__).parents[2] / "docs" / "training.md").read_text("utf-8")
LOOP = "".join(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[:2])
START = """
import itertools, multiprocessing, os, signal, subprocess, sys, time, torch, tensorkeep as tk
import random, numpy
torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
multiprocessing.set_start_method(sys.argv[1])

def signal_after(owner, name, number):
    real, calls = getattr(owner, name), itertools.count(1)
    def call(*arguments):
        result = real(*arguments)
        if next(calls) == number:
            sender = f"import os; os.killpg({os.getpgrp()}, 15)"  # another process, as torchrun is
            subprocess.run([sys.executable, "-c", sender], start_new_session=True)
            time.sleep(1)
        return result
    setattr(owner, name, call)
"""


def job(folder, method="fork", first=""):
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-c", f"{START}\n{first}\n{LOOP}", method]
    done = subprocess.run(
        command, cwd=folder, start_new_session=True, capture_output=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr.decode()
    return tk.CheckpointManager(folder / "run").latest


def test_the_last_step_is_saved_and_the_run_goes_on_bit_for_bit(torch, tmp_path):
    assert job(tmp_path / "whole") == 50
    broken = tmp_path / "broken"
    assert job(broken, first="signal_after(torch.Tensor, 'backward', 15)") == 15
    # Just too late for this step, so the workers must give another batch.
    assert job(broken, first="signal_after(tk.CheckpointManager, 'should_stop', 3)") == 19
    # These workers die.
    assert job(broken, "spawn", "signal_after(torch.Tensor, 'backward', 2)") == 21
    assert job(broken) == 50
    assert tk.diff(*[tmp_path / name / "run/step-00000050" for name in ("whole", "broken")]).equal
