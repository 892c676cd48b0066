"""A run is never restarted, renumbered or shared by accident."""

import errno
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from support import W, copy_tree, posix_only, run_python

import tensorkeep as tk
from tensorkeep._runs import steps


def run(folder, steps, load=False, **options):
    with tk.CheckpointManager(folder, **options) as manager:
        if load:
            manager.load_into({"w": np.zeros(2)})
        for step in steps:
            manager.save(step, {"w": np.full(2, float(step))})
    return manager.steps


def test_a_manager_that_loaded_nothing_must_go_on_from_the_latest_step(dest):
    run(dest, [9000, 10000], keep=2)
    for step in (1, 10000):
        with pytest.raises(ValueError, match=r"reached step 10000.*overwrite=True"):
            run(dest, [step], keep=2)
    assert run(dest, [10001], keep=3) == [9000, 10000, 10001]
    assert run(dest, [5], load=True, keep=2) == [10001, 5]
    assert run(dest, [1, 2], keep=2, overwrite=True) == [1, 2]


def test_a_step_that_could_not_be_read_at_the_first_save_never_passes_for_a_later_one(
    dest, monkeypatch
):
    run(dest, range(1, 11), keep=1)
    with tk.CheckpointManager(dest, keep=1) as manager:
        assert manager.load_into({"w": np.zeros(2)}) == 10
        with monkeypatch.context() as patch:

            def failing(folder, number, real=steps.read):
                if number == 10:
                    raise OSError(errno.EIO, "Input/output error")
                return real(folder, number)

            patch.setattr(steps, "read", failing)
            manager.save(11, {"w": W}).result()
        manager.save(12, {"w": W})
    assert manager.steps == [10, 12]


def test_a_misspelt_metric_is_refused_before_it_costs_the_best_step(dest):
    with tk.CheckpointManager(dest, keep=1, minimize="val_loss") as manager:
        with pytest.raises(ValueError, match=r"'val_loss', which no step has.*float\('nan'\)"):
            manager.save(1, {"w": W}, metrics={"val/loss": 0.1})
        manager.save(1, {"w": W}, metrics={"loss": 3, "val_loss": float("nan")})
        manager.save(2, {"w": W}, metrics={"val_loss": 0.1})
        manager.save(3, {"w": W}, metrics={"loss": 2})
    assert (manager.steps, manager.best) == ([2, 3], 2)


@posix_only
def test_a_copy_of_the_runs_folder_does_not_free_its_lock(dest, tmp_path):
    code = """
        import sys, numpy as np, tensorkeep as tk
        try:
            tk.CheckpointManager(sys.argv[1]).save(500, {"w": np.ones(2)})
        except BlockingIOError:
            print("refused")
    """
    with tk.CheckpointManager(dest) as manager:
        manager.save(1, {"w": W}).result()
        copy_tree(dest, tmp_path / "backup")
        assert run_python(code, dest) == "refused\n"


@posix_only
def test_a_forked_worker_that_outlives_a_killed_run_does_not_hold_its_lock(dest):
    code = """
        import os, sys, numpy as np, tensorkeep as tk
        manager = tk.CheckpointManager(sys.argv[1])
        manager.save(1, {"w": np.ones(2)}).result()
        if not os.fork():
            print("forked", flush=True)
            sys.stdin.read()
        os._exit(0)
    """
    command = [sys.executable, "-c", textwrap.dedent(code), dest]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() and process.wait() == 0
        assert run(dest, [2]) == [1, 2]


@pytest.mark.parametrize("theirs", [100, 101, 500])
def test_a_manager_on_a_store_stops_once_another_has_saved(fsspec, tmp_path, theirs):
    url = f"memory://{tmp_path.name}/run"
    with tk.CheckpointManager(url, keep=1) as first:
        first.save(100, {"w": np.zeros(2)}).result()
        run(url, [theirs], load=True, keep=1)
        first.save(101, {"w": np.zeros(2)})
        with pytest.raises(tk.Error, match=f"Another manager has saved step {theirs}.*load_into"):
            first.wait()
        state = {"w": np.zeros(2)}
        assert first.load_into(state) == theirs == state["w"][0]
        first.save(theirs + 1, state)
    assert first.steps == [theirs + 1]


def test_a_manager_does_not_go_on_from_a_step_that_another_has_passed(dest):
    run(dest, [1])
    with tk.CheckpointManager(dest, keep=1) as late:
        late.load_into({"w": np.zeros(2)})
        run(dest, [2, 3])
        with pytest.raises(tk.Error, match="Another manager has saved step 3"):
            late.save(2, {"w": W})
    assert late.steps == [1, 2, 3]


def test_a_chained_url_keeps_its_later_parts(fsspec, tmp_path):
    (tmp_path / "runs").mkdir()
    url = f"dir://run::file://{tmp_path.as_posix()}/runs"
    assert run(url, [1]) == tk.CheckpointManager(tmp_path / "runs" / "run").steps == [1]
    assert list(tk.open(tk.CheckpointManager(url).path(1))) == ["w"]
