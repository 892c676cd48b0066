"""A kill, an error or Ctrl-C at each call that a save and a rotation make to the system."""

import errno
import itertools
import os
import shutil
import signal
import sys
import threading
import traceback

import numpy as np
import pytest
from injection import injected
from support import assert_same, linux_only

import tensorkeep as tk

pytestmark = [linux_only, pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*fork")]
SCENES = {  # the steps there are, the one that is saved, and the options
    "first": ([], 1, {}),
    "rotation": ([1], 2, {"max_shard_size": 30}),
    "again": ([1], 1, {"max_shard_size": 30}),
    "reuse": ([1, 2], 3, {"reuse": True}),
}


def state(value):
    return {"w": np.full(6, value, "f4"), "frozen": np.arange(6.0), "value": value}


def attempt(folder, scene, at, how):
    """In a child. Its status says whether the save succeeded, and whether any fault was due."""
    old, step, options = SCENES[scene]

    def fault():
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "interrupt":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        elif sys._getframe(2).f_code.co_name != "__del__":
            raise OSError(how, os.strerror(how))

    manager = tk.CheckpointManager(folder, keep=1, threads=1, **options)
    for number in old:
        manager.save(number, state(number)).result()
    with injected(at, fault, how == "interrupt", stays=how == errno.ENOSPC) as made:
        try:
            with manager:
                manager.save(step, state(99))
        except (OSError, KeyboardInterrupt):
            for thread in set(threading.enumerate()) - {threading.current_thread()}:
                thread.join()
            return 3
    return 0 if len(made) <= at else 2


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("how", ["kill", errno.EIO, errno.ENOSPC, "interrupt"])
def test_the_newest_complete_step_survives_and_the_next_run_clears_up(
    tmp_path, scene, how, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # a kill loses nothing that was written
    (old, _, _), folder, outcomes = SCENES[scene], tmp_path / "run", set()
    for at in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        if not (pid := os.fork()):
            status = 1
            try:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                status = attempt(folder, scene, at, how)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 2, 3, -signal.SIGKILL), at
        with tk.CheckpointManager(folder, keep=1) as manager:
            manager.load_into(target := state(0))
            outcomes.add(value := target["value"])
            assert value == 99 or (status not in (0, 2) and value == max(old, default=0)), at
            assert_same(target["w"], state(value)["w"])
            for litter in set(folder.glob("step-*")) - set(map(folder.joinpath, _paths(manager))):
                with pytest.raises((OSError, tk.Error), match=r"killed|holds none"):
                    tk.open(litter)
            manager.save(7, state(7))
        left = [str(file.relative_to(folder)) for file in sorted(folder.rglob("*"))]
        assert left == ["step-00000007", "step-00000007/model.safetensors"], at
        if not status:
            break
    assert at > 20 and (len(outcomes) == 2 or how == "interrupt")


def _paths(manager):
    return map(manager.path, manager.steps)


def test_nothing_is_deleted_before_the_new_step_is_synced(tmp_path, monkeypatch):
    events, sync, unlink = [], os.fsync, os.unlink
    with tk.CheckpointManager(tmp_path, keep=1) as manager:
        manager.save(1, state(1)).result()
        monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino) or sync(fd))
        monkeypatch.setattr(os, "unlink", lambda p, **k: events.append(str(p)) or unlink(p, **k))
        [file] = manager.save(2, state(2)).result().files
    synced = events[: events.index(f"{manager.path(1)}/model.safetensors")]
    assert {os.stat(own).st_ino for own in (file, manager.path(2), tmp_path)} <= set(synced)
