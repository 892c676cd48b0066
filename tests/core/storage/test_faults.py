"""A fault at each call that a save makes to the operating system, one call at a time."""

import errno
import itertools
import os
import shutil
import signal
import sys

import numpy as np
import pytest
from injection import injected
from support import assert_same, linux_only, run_python

import tensorkeep as tk
from tensorkeep._core.storage import kernel

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore:.*fork")]

OLD, NEW = ({f"t{i}": np.full(6, value + i, "f4") for i in range(4)} for value in (10, 20))
# max_shard_size before and after. 1000 gives a folder with one file, and "none" an empty start.
CHANGES = [(None, None), ("none", None), (24, 24), (24, 48), (48, 1000), (1000, 48), ("none", 48)]


def prepare(folder, before, after):
    shutil.rmtree(folder)
    folder.mkdir()
    dest = folder / "model.safetensors" if after is None else folder
    if before != "none":
        tk.save(OLD, dest, max_shard_size=before)
    (folder / "config.json").write_text("{}")
    return dest


def state_of(dest, before):
    """Which checkpoint opens. It must be whole."""
    try:
        arrays = tk.load(dest, verify=True)
    except (FileNotFoundError, tk.FormatError):
        assert before == "none"
        return "old"
    state = "old" if arrays["t0"][0] == 10 else "new"
    assert_same(arrays, OLD if state == "old" else NEW)
    return state


def save(dest, size):
    return tk.save(NEW, dest, max_shard_size=size, checksums=True, durable=True)


def assert_next_save_clears_up(folder, dest, size):
    assert set(os.listdir(folder)) >= {"config.json"}
    files = tk.save(NEW, dest, max_shard_size=size and 72).files
    assert set(os.listdir(folder)) == {"config.json", *map(os.path.basename, files)}


@pytest.mark.parametrize(("before", "after"), CHANGES)
@pytest.mark.parametrize("lacking", [(), ("tmpfile",)])
@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, "interrupt"])
@pytest.mark.slow
def test_an_error_or_interrupt_at_any_call_leaves_a_whole_checkpoint(
    tmp_path, before, after, code, lacking
):
    def fault():
        if sys._getframe(2).f_code.co_name != "__del__":  # which cannot pass an exception on
            raise KeyboardInterrupt if code == "interrupt" else OSError(code, os.strerror(code))

    states = set()
    for at in itertools.count():
        dest = prepare(tmp_path, before, after)
        listing = set(os.listdir(tmp_path))
        failure = None
        with injected(at, fault, code == "interrupt", lacking) as made:
            try:
                save(dest, after)
            except (OSError, KeyboardInterrupt) as error:
                failure = getattr(error, "errno", "interrupt")
        state = state_of(dest, before)
        states.add(state)
        assert failure == code or (failure is None and state == "new")
        if state == "old" and after is None:
            assert set(os.listdir(tmp_path)) == listing
        assert_next_save_clears_up(tmp_path, dest, after)
        if len(made) <= at:
            break
    assert states == {"old", "new"} and at > 8


def killed_at(at, dest, size, lacking=()):
    pid = os.fork()
    if not pid:
        try:
            with injected(at, lambda: os.kill(os.getpid(), signal.SIGKILL), lacking=lacking):
                save(dest, size)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.parametrize(("before", "after"), CHANGES)
@pytest.mark.slow
def test_a_kill_at_any_call_leaves_a_whole_checkpoint(tmp_path, before, after):
    littered = []
    for at in itertools.count():
        dest = prepare(tmp_path, before, after)
        killed = killed_at(at, dest, after)
        assert state_of(dest, before) == "new" or killed
        if set(os.listdir(tmp_path)) - {"config.json", "model.safetensors"}:
            littered.append(at)
        assert_next_save_clears_up(tmp_path, dest, after)
        if not killed:
            break
    if after is None:
        # Linux cannot link over a file, so an overwrite has a name for the length of one call.
        assert len(littered) == (before is None)


@pytest.mark.slow
def test_without_links_a_kill_gives_an_error_and_never_a_mix(tmp_path):
    outcomes = set()
    for at in itertools.count():
        prepare(tmp_path, 24, 24)
        killed = killed_at(at, tmp_path, 24, lacking=("link", "tmpfile"))
        try:
            outcomes.add(state_of(tmp_path, 24))
        except AssertionError:
            with pytest.raises(tk.FormatError, match="no index"):
                tk.open(tmp_path)
            outcomes.add("error")
        assert_next_save_clears_up(tmp_path, tmp_path, 24)
        if not killed:
            break
    assert outcomes == {"old", "error", "new"}


@pytest.mark.parametrize("size", [None, 24, 1000])
@pytest.mark.parametrize("lacking", [("link",), ("link", "tmpfile", "chmod")])
def test_a_mount_without_links_still_overwrites(tmp_path, size, lacking):
    dest = prepare(tmp_path, size, size)
    listing = set(os.listdir(tmp_path))
    with injected(-1, None, lacking=lacking):
        save(dest, size)
    assert state_of(dest, size) == "new" and set(os.listdir(tmp_path)) == listing


@pytest.mark.parametrize("size", [None, 24, 1000])
@pytest.mark.parametrize("lacking", [("replace",), ("replace", "link", "tmpfile")])
def test_a_mount_without_rename_takes_a_new_file_and_refuses_an_overwrite(tmp_path, size, lacking):
    dest = prepare(tmp_path, "none", size)
    with injected(-1, None, lacking=lacking):
        files = tk.save(OLD, dest, max_shard_size=size).files
        with pytest.raises(OSError, match="pass a file object"):
            save(dest, size)
    assert state_of(dest, size) == "old"
    assert set(os.listdir(tmp_path)) == {"config.json", *map(os.path.basename, files)}


@pytest.mark.parametrize("size", [None, 48])
@pytest.mark.parametrize("how", ["error", "kill"])
@pytest.mark.slow
def test_a_fault_at_any_call_of_an_update_leaves_a_whole_checkpoint(tmp_path, size, how):
    def fault():
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if sys._getframe(2).f_code.co_name != "__del__":
            raise OSError(errno.EIO, "injected")

    changes, states = {"t0": NEW["t0"], "t3": NEW["t3"]}, set()
    new = {"t2": OLD["t2"], **changes}
    for at in itertools.count():
        dest = prepare(tmp_path, size, size)
        if not (pid := os.fork()):
            status = 1
            try:
                with injected(at, fault) as made:
                    tk.update(dest, changes, drop=["t1"], durable=True)
                status = 0 if len(made) <= at else 2
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        arrays = tk.load(dest)
        states.add("t1" in arrays)
        assert_same(arrays, OLD if "t1" in arrays and status in (1, -9) else new)
        tk.update(dest, changes, drop=arrays.keys() & {"t1"})
        assert_same(tk.load(dest), new)
        assert_next_save_clears_up(tmp_path, dest, size)
        if not status:
            break
    assert states == {True, False}


@pytest.mark.parametrize("size", [None, 24, 1000])
@pytest.mark.parametrize("lacking", [(), ("tmpfile",)])
def test_durable_syncs_each_file_before_its_name_and_the_folder_last(
    tmp_path, size, lacking, monkeypatch
):
    dest, events = prepare(tmp_path, size, size), []
    sync, replace = os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(os.fstat(fd).st_ino) or sync(fd))
    monkeypatch.setattr(os, "replace", lambda a, b: events.append(str(b)) or replace(a, b))
    with injected(-1, None, lacking=lacking):
        files = save(dest, size).files
    published = len(events) - events[::-1].index(files[-1])
    assert {os.stat(file).st_ino for file in files} <= set(events[:published])
    assert events[-1] == tmp_path.stat().st_ino


@pytest.mark.parametrize("shard_size", [None, "6MB"])
def test_only_a_durable_save_starts_the_disk_early(dest, shard_size, monkeypatch):
    sizes, start = [], kernel.start_sync
    monkeypatch.setattr(kernel, "start_sync", lambda *a: sizes.append(a[2]) or start(*a))
    tensors = {name: np.full(5 << 20, ord(name), "u1") for name in "ab"}
    tk.save(tensors, dest, max_shard_size=shard_size)
    assert not sizes
    files = tk.save(tensors, dest, max_shard_size=shard_size, durable=True).files
    assert sum(sizes) >= sum(map(os.path.getsize, files[:2]))
    assert_same(tk.load(dest), tensors)


def test_on_macos_durable_asks_the_drive_itself(path, monkeypatch):
    import fcntl

    asked = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda fd, command: asked.append(command))
    monkeypatch.setattr(os, "fsync", lambda fd: pytest.fail("fsync is not enough there"))
    save(path, None)
    assert asked == [51, 51]  # the file and its folder


@pytest.mark.parametrize("size", [None, "6MB"])
def test_a_mount_that_only_writes_forward_takes_new_shards_and_checksums(
    tmp_path, size, monkeypatch
):
    real_open, real_write = os.open, os.pwrite

    def open_once(path, flags, *rest, **more):
        if flags & (os.O_WRONLY | os.O_RDWR) and os.path.isfile(path):
            raise OSError(errno.EPERM, "a file is written once")
        return real_open(path, flags, *rest, **more)

    def write_forward(fd, data, position):
        if position != os.fstat(fd).st_size:
            raise OSError(errno.EINVAL, "out of order")
        return real_write(fd, data, position)

    monkeypatch.setattr(os, "open", open_once)
    monkeypatch.setattr(os, "pwrite", write_forward)
    monkeypatch.setattr(kernel, "reserve", lambda fd, size: None)
    tensors, dest = (
        {name: np.arange(10**6) + ord(name) for name in "ab"},
        prepare(tmp_path, "none", size),
    )
    with injected(-1, None, lacking=("replace", "link", "tmpfile", "chmod", "ftruncate")):
        files = tk.save(tensors, dest, max_shard_size=size, checksums=True).files
    assert_same(tk.load(dest, verify=True), tensors)
    assert set(os.listdir(tmp_path)) == {"config.json", *map(os.path.basename, files)}


@pytest.mark.parametrize("size", [None, 24])
def test_short_writes_and_a_mount_without_fallocate(tmp_path, size, monkeypatch):
    dest, write = prepare(tmp_path, size, size), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: write(fd, data[:5], at))
    monkeypatch.setattr(
        kernel._libc, "fallocate", lambda *_: kernel.ctypes.set_errno(errno.EOPNOTSUPP) * 0 - 1
    )
    save(dest, size)
    assert state_of(dest, size) == "new"


def test_a_real_size_limit_fails_with_its_errno(path):
    tk.save(OLD, path)
    code = """
        import resource, sys, numpy as np, tensorkeep as tk
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        try:
            tk.save({"w": np.zeros(10_000)}, sys.argv[1])
        except OSError as error:
            print(error.errno)
    """
    assert int(run_python(code, path)) == errno.EFBIG
    assert state_of(path, None) == "old" and os.listdir(path.parent) == [path.name]
