import gc
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from linecache import getline

import numpy as np
import pytest
from support import W, assert_same, posix_only, run_python

import tensorkeep as tk
from tensorkeep._core import crew


class Gated(io.BytesIO):
    def __init__(self):
        super().__init__()
        self.gate = threading.Event()

    def write(self, data):
        assert self.gate.wait(30)
        return super().write(data)


@pytest.mark.parametrize("options", [{}, {"dedup": "views", "checksums": True}])
def test_the_snapshot_is_of_the_moment_of_the_call_and_keeps_ties(options):
    big = np.arange(3 << 20, dtype="f4")
    tensors = {"big": big, "tied": big, "part": big[5:9], "w": W.copy()}
    expected = tk.dumps(tensors, **options)
    with tk.BackgroundSaver() as saver:
        future = saver.save(tensors, file := Gated(), **options)
        big[:] = tensors["w"][:] = -1
        assert not future.done()
        file.gate.set()
    assert file.getvalue() == expected and future.result().aliases["tied"] == "big"


def test_the_next_save_waits_and_reuses_the_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(threading.enumerate())
    state, memories = {"w": np.zeros(1 << 20), "step": 0}, set()
    with tk.BackgroundSaver() as saver:
        for step in range(4):
            state["w"][:] = state["step"] = step
            saver.save_tree(state, str(step), max_shard_size="1MB")
            saver.wait()
            memories.add(saver._spare[0].ctypes.data)
        monkeypatch.chdir("/")
    assert len(memories) == 1 and set(threading.enumerate()) <= before
    for step in range(4):
        tree = tk.load_tree(tmp_path / str(step))
        assert tree["step"] == step and (tree["w"] == step).all()


@pytest.mark.parametrize("how", ["next call", "wait", "end of block"])
def test_a_failure_is_never_lost(path, how):
    saver = tk.BackgroundSaver()
    failure = saver.save({"w": W}, path.parent / "absent" / "m").exception()
    assert isinstance(failure, FileNotFoundError)
    with pytest.raises(FileNotFoundError):
        if how == "end of block":
            with saver:
                pass
        saver.wait() if how == "wait" else saver.save({"w": -W}, path)
    saver.save({"w": W}, path).result()
    saver.wait()
    assert_same(tk.load(path), {"w": W})


def test_a_wrong_argument_raises_at_once(path):
    with tk.BackgroundSaver() as saver:
        for options, error in [({"dedup": "all"}, ValueError), ({"checksum": True}, TypeError)]:
            with pytest.raises(error, match=next(iter(options))):
                saver.save({"w": W}, path, **options)
        with pytest.raises(tk.ChecksumError):
            saver.save(
                tk.open(tk.dumps({"w": W}, checksums=True)[:-1] + b"\0"), path, checksums=True
            )
    assert not path.exists()


def test_the_call_after_a_failure_is_saved_and_the_error_says_so(path):
    with tk.BackgroundSaver() as saver:
        saver.save({"w": W}, path.parent / "absent" / "m")
        with pytest.raises(FileNotFoundError) as caught:
            saver.save({"w": -W}, path)
        assert "earlier background save" in caught.value.__notes__[0]
        assert "started all the same" in caught.value.__notes__[0]
        saver.save({"w": W}, path.parent / "absent" / "m")
        with pytest.raises(FileNotFoundError) as caught:
            saver.save({"w": W}, stream := io.BytesIO())
        assert "not started" in caught.value.__notes__[0]
    assert_same(tk.load(path), {"w": -W})
    assert not stream.getvalue()


def test_a_save_outlives_the_failure_of_the_call_that_it_began_in(tiny_chunks):
    tensors, file, once = {"w": np.arange(999.0)}, Gated(), [None]

    def save_and_fail(job):
        with suppress(IndexError):
            once.pop()
            saver.save(tensors, file)
        raise ZeroDivisionError

    with tk.BackgroundSaver() as saver:
        with pytest.raises(ZeroDivisionError):
            crew.run(save_and_fail, [0, 1], 2)
        file.gate.set()
    assert_same(tk.loads(file.getvalue()), tensors)


def test_a_save_waits_for_the_one_before_it():
    with tk.BackgroundSaver() as saver:
        first = saver.save({"w": W}, file := Gated())
        (timer := threading.Timer(0.2, file.gate.set)).start()
        saver.save({"w": W}, io.BytesIO())
        assert first.done()
    timer.join()


@pytest.mark.parametrize("hook", ["done", "progress"])
def test_a_callback_may_save(tmp_path, hook):
    before, once = set(threading.enumerate()), [None]

    def again(*_):
        while once:
            once.pop()
            time.sleep(0.2)  # so that the end of the block must wait for it
            saver.save({"w": -W}, tmp_path / "again")

    with tk.BackgroundSaver() as saver:
        future = saver.save(
            {"w": W}, file := Gated(), progress=again if hook == "progress" else None
        )
        if hook == "done":
            future.add_done_callback(again)
        file.gate.set()
        saver.save({"w": W * 2}, tmp_path / "next")
    assert set(threading.enumerate()) <= before
    assert_same(tk.loads(file.getvalue()), {"w": W})
    assert_same(tk.load(tmp_path / "again"), {"w": -W})
    assert_same(tk.load(tmp_path / "next"), {"w": W * 2})


@pytest.mark.parametrize("how", ["interrupts", "saves"])
def test_a_signal_at_any_line_mixes_no_steps_and_loses_no_accepted_save(how):
    """A trace function stands for the handler, which also runs between any two lines."""
    import sys

    turn = 0
    while (turn := turn + 1) < 1000:
        state, files, accepted, lines = {"a": np.zeros(99), "b": np.zeros(99)}, {}, [], [0]
        saver = tk.BackgroundSaver()

        def save(name, saver=saver, state=state, files=files, accepted=accepted):
            files[name] = io.BytesIO(), state["a"][0]
            saver.save(state, files[name][0], progress=lambda *_: time.sleep(0.001))
            accepted.append(name)

        def trace(frame, event, _, lines=lines, turn=turn, save=save):
            if not frame.f_code.co_filename.endswith("background.py"):
                return None
            # Python itself lets no signal in between a with block's end and its __exit__.
            if event == "line" and "with " not in getline(frame.f_code.co_filename, frame.f_lineno):
                lines[0] += 1
                if lines[0] == turn and how == "interrupts":
                    raise KeyboardInterrupt
                if lines[0] == turn:
                    save("handler")
            return trace

        save("first")
        state["a"][:] = state["b"][:] = 1
        old = sys.gettrace()
        try:
            sys.settrace(trace)
            save("second")
            saver.wait()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(old)
        state["a"][:] = state["b"][:] = 2
        save("last")
        saver.wait()
        for name, (file, step) in files.items():
            if name in accepted or file.getvalue():
                assert_same(tk.loads(file.getvalue()), dict.fromkeys("ab", np.full(99, step)))
        if lines[0] < turn:
            break
    assert 40 < turn < 1000


@posix_only
def test_ctrl_c_while_waiting_leaves_the_running_save_its_memory():
    state = {"w": np.zeros(99)}
    with tk.BackgroundSaver() as saver:
        saver.save(state, file := Gated())
        state["w"][:] = 1
        old = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                (timer := threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])).start()
                saver.wait()
        finally:
            signal.signal(signal.SIGINT, old)
        (opener := threading.Timer(0.2, file.gate.set)).start()
        saver.save(state, io.BytesIO())
    timer.join(), opener.join()
    assert not tk.loads(file.getvalue())["w"].any()


def test_saves_at_exit_are_written(tmp_path):
    code = """
        import atexit, sys, time, numpy as np, tensorkeep as tk
        from concurrent.futures import ThreadPoolExecutor
        saver, slow = tk.BackgroundSaver(), lambda *_: time.sleep(0.1)
        tensors = {"a": np.ones(9), "b": np.ones(9)}
        options = {"max_shard_size": 72, "progress": slow, "executor": ThreadPoolExecutor()}
        atexit.register(saver.save, tensors, sys.argv[1] + "/hook", **options)
        saver.save(tensors, sys.argv[1] + "/running", **options)
        slower = lambda *_: time.sleep(0.7)
        tk.BackgroundSaver().save(tensors, sys.argv[1] + "/alone", progress=slower)
    """
    run_python(code, tmp_path)
    for name in ("hook", "running", "alone"):
        assert_same(tk.load(tmp_path / name), dict.fromkeys("ab", np.ones(9)))


@pytest.mark.parametrize("imported", ["before", "after"])
def test_a_save_is_finished_while_python_closes_its_executors(tmp_path, imported):
    """Python closes each kind of pool, and joins its workers, while the main thread is alive."""
    code = """
        import concurrent.futures as futures, multiprocessing, sys, time
        import numpy as np, tensorkeep as tk
        saver, tensors = tk.BackgroundSaver(), {"a": np.ones(9), "b": np.ones(9)}
        if sys.argv[2] == "after":
            saver.save(tensors, sys.argv[1] + "/first").result()
        pool = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(time.sleep, 1)
        class Late(futures.Executor):
            def submit(self, *task):
                time.sleep(0.2)
                return pool.submit(*task)
        saver.save(tensors, sys.argv[1] + "/last", max_shard_size=72, executor=Late())
    """
    run_python(code, tmp_path, imported)
    assert_same(tk.load(tmp_path / "last"), dict.fromkeys("ab", np.ones(9)))


def test_a_save_outlives_its_executors_block_and_not_a_broken_executor(tmp_path):
    closed, tensors = threading.Event(), {"a": W, "b": -W}

    class Late(ThreadPoolExecutor):
        def submit(self, *task):
            closed.wait()
            return super().submit(*task)

    with tk.BackgroundSaver() as saver:
        with Late() as executor:
            saver.save(tensors, tmp_path, max_shard_size=24, executor=executor)
        closed.set()
    with Late(initializer=lambda: 1 / 0) as broken, pytest.raises(BrokenExecutor):
        wait([broken.submit(int)])
        tk.save({"a": -W, "b": W}, tmp_path, max_shard_size=24, executor=broken)
    assert_same(tk.load(tmp_path), tensors)


def test_each_shards_task_carries_only_that_shard(tmp_path):
    sent = []

    class Measuring(ThreadPoolExecutor):
        def submit(self, *task):
            sent.append(len(pickle.dumps(task)))
            return super().submit(*task)

    tensors = {str(i): np.full(10_000, i, "u1") for i in range(8)}
    with Measuring() as executor, tk.BackgroundSaver() as saver:
        saver.save(tensors, tmp_path, max_shard_size=10_000, executor=executor)
    assert len(sent) == 8 and max(sent) < 15_000
    assert_same(tk.load(tmp_path), tensors)


def test_the_snapshot_and_the_write_keep_to_the_threads_asked_for(tmp_path, tiny_chunks):
    seen = set()
    array = np.arange(999.0)
    source = tk.combine(
        lambda x: seen.add(threading.get_ident()) or time.sleep(0.001) or x, {"w": array}
    )
    for given, options in [(source, {"threads": 1}), (tk.open(source, threads=1), {})]:
        with tk.BackgroundSaver() as saver:
            saver.save(given, tmp_path / "m", **options)
    assert seen == {threading.get_ident()}


def test_a_saver_holds_on_to_no_finished_save():
    with tk.BackgroundSaver() as saver:
        first = weakref.ref(saver.save({"w": W}, io.BytesIO()))
        for _ in range(2):
            saver.wait()
            saver.save({"w": W}, io.BytesIO())
        gc.collect()
        assert first() is None


def test_a_save_whose_thread_has_not_started_yet_is_still_waited_for(monkeypatch):
    from tensorkeep._runs.background import _Save

    saver, seen, start = tk.BackgroundSaver(), [], _Save.start
    monkeypatch.setattr(
        _Save, "start", lambda own: (saver._running(), seen.extend(saver._saves), start(own))
    )
    with saver:
        saver.save({"w": W}, io.BytesIO())
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("call", "status"),
    [
        ("tk.BackgroundSaver().save(state, 'm', progress=full)", 120),
        ("tk.CheckpointManager('run', progress=full).save(1, state)", 120),
        ("tk.BackgroundSaver().save(state, 'm', progress=full).exception()", 0),
        ("tk.BackgroundSaver().save(state, 'm')", 0),
    ],
)
def test_a_failure_that_nobody_saw_sets_the_exit_status_after_all_clean_up(tmp_path, call, status):
    code = f"""if True:
        import atexit, sys, numpy as np, tensorkeep as tk
        atexit.register(print, "an earlier hook ran", file=sys.stderr, flush=True)
        state = {{"w": np.ones(2)}}
        def full(*_):
            raise OSError(28, "No space left")
        {call}
    """
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, "No space left" in done.stderr) == (status, bool(status))
    assert "an earlier hook ran" in done.stderr
