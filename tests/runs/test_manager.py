import os
import shutil
import signal
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, copy_tree, posix_only, run_python

import tensorkeep as tk


def state(step):
    return {"w": np.full(6, step, "f4"), "frozen": np.arange(50.0), "step": step}


def run(folder, steps, metrics=None, **options):
    with tk.CheckpointManager(folder, **options) as manager:
        for step in steps:
            manager.save(step, state(step), metrics=metrics and {"loss": metrics[step]})
    return manager


def loaded(manager, step=None):
    found = manager.load_into(target := state(-1), step)
    assert_same(target["w"], state(found)["w"])
    assert target["step"] == found
    return found


@pytest.fixture(params=["local", "store"] if find_spec("fsspec") else ["local"])
def folder(request, tmp_path):
    if request.param == "local":
        return tmp_path / "run"
    return f"memory://{tmp_path.name}/run"


def test_an_empty_run_loads_nothing_and_is_not_made(tmp_path):
    manager = tk.CheckpointManager(tmp_path / "run")
    assert (manager.load_into({}), manager.steps, manager.best) == (None, [], None)
    assert not os.listdir(tmp_path)
    with pytest.raises(FileNotFoundError):
        manager.load_into({}, 3)


NAN = float("nan")


@pytest.mark.parametrize(
    ("options", "kept", "best"),
    [
        ({}, [0, 1, 2, 3, 4, 5], None),
        ({"keep": 2}, [4, 5], None),
        ({"keep": 1, "keep_every": 2}, [0, 2, 4, 5], None),
        ({"keep": 1, "minimize": "loss"}, [1, 5], 1),
        ({"keep": 1, "maximize": "loss", "keep_best": 2}, [2, 4, 5], 2),
        ({"keep": 1, "minimize": "loss", "keep_best": 0}, [5], 5),
    ],
)
def test_rotation_keeps_what_it_is_asked_to(folder, options, kept, best):
    losses = [NAN, 1, 9, NAN, 7, 3.5]
    run(folder, range(3), losses, **options)
    manager = run(folder, range(3, 6), losses, **options)
    assert (manager.steps, manager.best, loaded(manager)) == (kept, best, 5)
    assert manager.metrics(5) == {"loss": 3.5} and tk.verify(manager.path(5)).checked == 2


def test_a_run_that_went_back_keeps_its_new_saves(folder):
    manager = run(folder, [10, 20, 30, 15, 20], keep=3)
    assert (manager.steps, manager.latest, loaded(manager, 30)) == ([30, 15, 20], 20, 30)


def test_a_damaged_step_raises_and_names_the_one_before(tmp_path):
    manager = run(tmp_path, [1, 2])
    file = Path(manager.path(2), "model.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(tk.ChecksumError, match="step=1"):
        manager.load_into(state(0))
    assert loaded(manager, 1) == 1


@pytest.mark.parametrize("fault", ["cut", "half copied", "later", "foreign"])
def test_what_is_merely_unreadable_is_never_deleted_or_passed_over(tmp_path, fault):
    manager = run(tmp_path, [1, 2], max_shard_size=100, checksums=False)
    step = Path(manager.path(1))
    first = min(step.glob("*.safetensors"))
    if fault == "cut":
        first.write_bytes(first.read_bytes()[:-3])
    elif fault == "half copied":
        (step / "model.safetensors.index.json").unlink()
    elif fault == "later":
        first.write_bytes(first.read_bytes().replace(rb"1,\"sequence", rb"2,\"sequence"))
    else:
        tk.save_tree(state(1), step, max_shard_size=100)
    (tmp_path / "notes.txt").write_text("mine")
    Path(manager.path(2), "notes.txt").write_text("mine")
    before = sorted(os.listdir(step))
    manager = run(tmp_path, [3, 4], keep=1)
    assert sorted(os.listdir(step)) == before and manager.steps == [4]
    assert len(list(tmp_path.rglob("notes.txt"))) == 2
    with pytest.raises(tk.FormatError, match=r"Step 1 cannot be read.*step=4"):
        manager.load_into(state(0))


def test_a_second_writer_is_refused_and_readers_are_not(tmp_path):
    with tk.CheckpointManager(tmp_path) as first, tk.CheckpointManager(tmp_path) as second:
        first.save(1, state(1)).result()
        with pytest.raises(BlockingIOError):
            second.save(2, state(2))
        assert loaded(second) == 1
    assert run(tmp_path, [2]).steps == [1, 2]


@posix_only
def test_a_reader_always_finds_a_whole_step_while_a_writer_rotates(tmp_path):
    reader = run(tmp_path, [0])
    options = {"keep": 1, "max_shard_size": 100, "durable": False}
    writer = threading.Thread(target=run, args=[tmp_path, range(1, 150)], kwargs=options)
    writer.start()
    try:
        seen = []
        while writer.is_alive():
            seen.append(loaded(reader))
    finally:
        writer.join()
    assert seen == sorted(seen) and reader.steps == [149]


def test_a_step_stands_alone_and_a_run_says_what_it_is(tmp_path):
    manager = run(tmp_path / "run", [1, 2, 3, 4], reuse=True)
    with pytest.raises(FileNotFoundError, match="step-00000004"):
        tk.open(tmp_path / "run")
    copy_tree(manager.path(3), tmp_path / "copy")
    shutil.rmtree(manager.path(3))
    assert tk.load_tree(tmp_path / "copy")["step"] == 3 and loaded(manager) == 4


def test_reuse_writes_only_what_changes(tmp_path):
    rng = np.random.default_rng(0)
    tree = {str(i): rng.random(4000) for i in range(100)}
    tree["tied"], seen, written = tree["7"], set(), []
    with tk.CheckpointManager(tmp_path, reuse=True, max_shard_size="400KB") as manager:
        for step in range(7):
            tree["0"] += 1
            tree["50"][0] += step == 4  # one that seemed frozen
            files = manager.save(step, tree).result().files
            new = {s.st_ino: s.st_size for s in map(os.stat, files) if s.st_ino not in seen}
            seen |= new.keys()
            written.append(sum(new.values()) / 3.2e6)
            assert_same(tk.load(manager.path(step), mode="copy", verify=True), tree)
    assert min(written[:2]) > 1 and max(written[2:4] + written[5:]) < 0.05 < written[4] < 0.2


def test_reuse_does_not_link_a_file_that_was_changed_since(tmp_path):
    with tk.CheckpointManager(tmp_path, reuse=True) as manager:
        manager.save(1, state(1))
        frozen = Path(manager.save(2, state(2)).result().files[1])
        with frozen.open("r+b") as file:
            file.seek(-1, 2)
            file.write(b"\1")
        os.utime(frozen, (0, 0))
        manager.save(3, state(3))
        assert loaded(manager) == 3


def test_a_failed_save_is_raised_and_costs_no_old_step(tmp_path):
    def progress(done, total):
        raise OSError("the disk is full")

    run(tmp_path, [1])
    with pytest.raises(OSError, match="full"):
        run(tmp_path, [2], keep=1, progress=progress)
    assert os.listdir(tmp_path) == ["step-00000001"]


@pytest.mark.parametrize(
    "options",
    [{"keep": 0}, {"keep": 1.5}, {"minimize": "a", "maximize": "b"}, {"stem": "a"}, {"keeps": 1}],
)
def test_a_wrong_option_raises_at_once(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        tk.CheckpointManager(tmp_path, **options)


@posix_only
@pytest.mark.parametrize(
    ("signals", "asks", "passed_on"), [(0, True, 0), (1, True, 0), (1, False, 1), (2, False, 1)]
)
def test_a_signal_only_sets_a_flag_unless_nobody_asks(tmp_path, signals, asks, passed_on):
    heard = []
    old = signal.signal(signal.SIGUSR1, handler := lambda *_: heard.append(1))
    try:
        with tk.CheckpointManager(tmp_path, stop_on=[signal.SIGUSR1]) as manager:
            for _ in range(signals):
                signal.raise_signal(signal.SIGUSR1)
            assert len(heard) == (signals == 2)
            assert not asks or manager.should_stop() == bool(signals)
        assert len(heard) == passed_on and signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, old)


def test_stop_on_needs_the_with_block_and_never_hides_an_error(tmp_path):
    manager = tk.CheckpointManager(tmp_path, stop_on=[signal.SIGTERM])
    with pytest.raises(ValueError, match="with block"):
        manager.should_stop()
    with pytest.raises(ZeroDivisionError), manager:
        signal.raise_signal(signal.SIGTERM)
        raise ZeroDivisionError


def test_finding_the_latest_step_opens_one_shard_of_each(tmp_path, monkeypatch):
    with tk.CheckpointManager(tmp_path, max_shard_size=8, durable=False) as manager:
        for step in range(3):
            manager.save(step, {f"t{i}": np.ones(1) for i in range(9)})
    real, opened = os.open, []
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.append(path) or real(path, *rest))
    assert manager.latest == 2 and len(opened) == 6


def test_a_save_that_nobody_waits_for_is_finished_at_exit(tmp_path):
    code = "import sys, tensorkeep as tk; tk.CheckpointManager(sys.argv[1]).save(7, {'a': 1})"
    run_python(code, tmp_path)
    assert tk.CheckpointManager(tmp_path).steps == [7]


def test_version_1_of_a_steps_metadata_opens():
    manager = tk.CheckpointManager(Path(__file__).parents[1] / "data" / "run-v1", minimize="loss")
    target = {"w": np.zeros(2), "own": tk.PerRank(0)}
    assert (manager.steps, manager.best, manager.load_into(target)) == ([20, 10], 20, 10)
    assert manager.metrics(10) == {"loss": float("inf"), "epoch": 3}
    assert target["w"].tolist() == [10, 10] and target["own"].value == 10
