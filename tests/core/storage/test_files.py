import gzip
import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import W, assert_same, entry, file_of, linux_only, posix_only, run_python

import tensorkeep as tk
from tensorkeep._core.storage import kernel


@linux_only
@pytest.mark.parametrize("mode", ["view", "writable"])
def test_live_views_hold_no_descriptor_and_dead_ones_no_map(path, mode):
    tk.save({"w": W}, path)
    before = len(os.listdir("/proc/self/fd"))
    views = [tk.load(path, mode=mode)["w"] for _ in range(500)]
    assert len(os.listdir("/proc/self/fd")) <= before
    assert_same(views[0], W)
    del views
    with open("/proc/self/maps") as maps:
        assert str(path) not in maps.read()


@linux_only
def test_close_gives_back_the_descriptor_of_plain_reads(path):
    tk.save({"w": W}, path)
    before = len(os.listdir("/proc/self/fd"))
    with tk.open(path, mode="copy") as checkpoint:
        checkpoint["w"]
    assert len(os.listdir("/proc/self/fd")) <= before


@posix_only
def test_a_mount_that_refuses_mmap_still_reads(path, mode, monkeypatch):
    tensors = {"w": W, "big": np.arange(100_000)}
    tk.save(tensors, path)
    monkeypatch.setattr(kernel._libc, "mmap", lambda *_: kernel._FAILED)
    arrays = tk.load(path, mode=mode)
    assert_same(arrays, tensors)
    assert all(a.flags.owndata and a.flags.writeable == (mode != "view") for a in arrays.values())


def test_the_calls_that_windows_has_are_enough(path, mode, monkeypatch):
    monkeypatch.setattr(kernel, "_USE_LIBC", False)
    for name in ("preadv", "O_TMPFILE", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    tensors = {"a": np.arange(3 << 20), "w": W}
    tk.save(tensors, path)
    assert_same(tk.load(path, mode=mode), tensors)


@linux_only
def test_a_writable_map_may_be_larger_than_memory(path):
    size = 1 << 40
    with open(path, "wb") as file:
        file.write(file_of({"w": entry(0, size, "U8", [size])}))
        file.truncate(file.tell() + size)
    array = tk.load(path, mode="writable")["w"]
    array[-1] = 7
    assert array[-2:].tolist() == [0, 7]
    path.unlink()


@posix_only
def test_truncation_under_a_plain_reader_is_an_error_never_zeros(path):
    tk.save({"w": np.ones(5 << 20)}, path)
    checkpoint = tk.open(path, mode="copy")
    os.truncate(path, 30 << 20)
    for read in (tk.load, tk.dumps, lambda c: c["w"]):
        with pytest.raises(tk.FormatError, match="cut short"):
            read(checkpoint)


@posix_only
def test_a_new_file_obeys_the_umask_and_a_replaced_one_keeps_its_mode(path):
    old = os.umask(0o027)
    try:
        tk.save({"w": W}, path)
        assert path.stat().st_mode & 0o777 == 0o640
        path.chmod(0o664)
        tk.save({"w": W}, path)
        assert path.stat().st_mode & 0o777 == 0o664
    finally:
        os.umask(old)


@posix_only
def test_a_symlink_is_replaced_not_followed(path):
    blob = path.with_name("blob")
    blob.write_bytes(b"shared")
    path.symlink_to(blob)
    tk.save({"w": W}, path)
    assert not path.is_symlink() and blob.read_bytes() == b"shared"


@posix_only
def test_many_writers_of_one_file_each_publish_a_whole_one(path):
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda i: tk.save({"w": np.full(1000, i)}, path), range(400)))
    assert len(set(tk.load(path)["w"])) == 1 and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("kind", ["path", "file object", "deflated"])
def test_eight_threads_share_one_checkpoint(path, mode, kind):
    rng = np.random.default_rng(0)
    tensors = {f"t{i}": rng.integers(0, 9, (200, 100)) for i in range(8)}
    with open(path, "w+b") as file:
        np.savez_compressed(file, **tensors) if kind == "deflated" else tk.save(
            tensors, file, checksums=True
        )
        file.flush()
        checkpoint = tk.open(file if kind == "file object" else path, mode=mode, verify=True)

        def read(turn):
            name = f"t{turn % 3}"
            assert_same(checkpoint[name], tensors[name])
            assert_same(checkpoint.sliced(name)[turn:, ::2], tensors[name][turn:, ::2])
            assert tk.dumps(checkpoint.select(name)).endswith(tensors[name].tobytes())

        with ThreadPoolExecutor(8) as executor:
            list(executor.map(read, range(64)))


@posix_only
@pytest.mark.slow
def test_a_forked_child_reads_even_while_a_thread_holds_our_lock(path, mode):
    tk.save({"w": W}, path)
    code = """
        import os, signal, sys, threading, tensorkeep as tk
        checkpoint = tk.open(sys.argv[1], mode=sys.argv[2])
        inside, done = threading.Event(), threading.Event()
        slow = checkpoint.map(lambda array: (inside.set(), done.wait(), array)[2])
        threading.Thread(target=tk.load, args=[slow]).start()
        inside.wait()
        if not os.fork():
            signal.alarm(20)
            os._exit(int(checkpoint.map(abs)["w"].sum()))
        print(os.waitstatus_to_exitcode(os.wait()[1]), checkpoint["w"].sum())
        done.set()
    """
    assert run_python(code, path, mode) == "15 15.0\n"


def test_no_thread_is_left_behind(path):
    before = set(threading.enumerate())
    tk.save(tk.open({"w": np.ones((3000, 3000), "f4").T}).cast("bfloat16"), path)
    tk.load(path, mode="copy")
    with pytest.raises(ValueError, match="does not fit"):
        tk.dumps(tk.open({"w": np.full(1 << 23, 1e9, "f4")}).cast("float16"))
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("kind", ["path", "file object"])
def test_a_file_that_is_rewritten_in_place_is_an_error_never_a_mix(path, kind):
    tk.save({"a": W, "b": -W}, path)
    os.utime(path, (0, 0))
    with open(path, "r+b") as file:
        checkpoint = tk.open(path if kind == "path" else file, mode="copy")
        assert_same(checkpoint["a"], W)
        with open(path, "r+b") as other:
            other.write(tk.dumps({"a": -W, "b": W}))
        for read in (tk.load, tk.dumps, lambda c: c["b"]):
            with pytest.raises(tk.Error, match="has changed"):
                read(checkpoint)


def test_two_checkpoints_in_threads_share_one_file_object():
    class Slow(io.BytesIO):
        def read(self, size):
            time.sleep(1e-5)  # between the seek and the read
            return super().read(size)

    tensors = {str(i): W + i for i in range(8)}
    file = Slow(tk.dumps(tensors))
    with ThreadPoolExecutor(4) as executor:
        for found in executor.map(lambda _: dict(tk.open(file)), range(20)):
            assert_same(found, tensors)


@posix_only
def test_forked_workers_do_not_share_a_file_objects_position(path):
    tk.save({str(i): np.full(3000, i) for i in range(20)}, path)
    path.with_name("gz").write_bytes(gzip.compress(path.read_bytes()))
    code = """
        import gzip, os, sys, tensorkeep as tk
        plain, packed = tk.open(open(sys.argv[1], "rb")), tk.open(gzip.open(sys.argv[2]))
        for _ in range(3):
            if not os.fork():
                wrong = any((plain[str(i % 20)] != i % 20).any() for i in range(0, 9000, 7))
                try:
                    packed["0"]
                except tk.Error as error:
                    os._exit(wrong or "fork" not in str(error))
                os._exit(2)
        print([os.wait()[1] for _ in range(3)])
    """
    assert run_python(code, path, path.with_name("gz")) == "[0, 0, 0]\n"


@pytest.mark.parametrize("size", [None, 24])
def test_a_relative_path_means_what_it_meant_at_the_call(tmp_path, monkeypatch, size):
    (other := tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    moving = tk.Lazy("float32", (2, 3), lambda: os.chdir(other) or W)
    assert tk.save({"a": moving, "b": W}, "saved", max_shard_size=size).files[0].startswith("saved")
    os.chdir(tmp_path)
    checkpoint = tk.open("saved", mode="copy")
    with tk.Writer("written", max_shard_size=size) as writer:
        writer.add("a", moving)
    assert not os.listdir(other) and "a" in tk.open(tmp_path / "written")
    assert_same(checkpoint, {"a": W, "b": W})


def test_a_checksum_covers_the_bytes_that_were_written():
    array = np.zeros(3 << 20, "f4")

    class Meddling(io.BytesIO):
        def write(self, data):
            np.add(array, 1, out=array)  # as training would, between the hash and the write
            return super().write(data)

    tk.save({"w": array}, file := Meddling(), checksums=True)
    assert tk.verify(file.getvalue()) == tk.Verification([], 1)
