"""Streams that cannot seek."""

import io
import socket
import tarfile
import threading
import tracemalloc

import numpy as np
import pytest
from servers import Web, serving
from support import Unseekable, W, assert_same, entry, file_of, linux_only, peak_mib

import tensorkeep as tk

BIG = np.arange(300, dtype="f8").reshape(30, 10)
ARRAYS = {"big": BIG, "w": W, "tied": W, "column": BIG[::-1, 2], "none": W[:0], "z": np.int8(3)}
DATA = tk.dumps(ARRAYS, dedup="views", checksums=True)


class Trickle:
    """Only `read`, which gives a few bytes at a time."""

    def __init__(self, data):
        self.file = io.BytesIO(data)

    def read(self, size):
        return self.file.read(min(size, 7))


def filled(stream):
    target = {name: np.zeros_like(array, order="C") for name, array in ARRAYS.items()}
    tk.load_into(target, stream)
    return target


READERS = {"load": tk.load, "iter_load": lambda s: dict(tk.iter_load(s)), "load_into": filled}
each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


@each_reader
def test_a_stream_gives_what_the_file_does_and_is_left_at_its_end(read, tiny_chunks):
    stream = Trickle(DATA + b"next")
    assert_same(read(stream), ARRAYS)
    assert stream.file.read() == b"next"


@each_reader
def test_a_stream_that_ends_anywhere_early_raises(read):
    for size in [0, *range(5, 12), *range(12, len(DATA), 97), len(DATA) - 1]:
        with pytest.raises(tk.FormatError, match=r"cut short|empty|too short"):
            read(Unseekable(DATA[:size]))


@each_reader
def test_a_damaged_tensor_raises(read):
    with pytest.raises(tk.ChecksumError, match="'w'"):
        read(Unseekable(DATA[:-3] + b"\1" + DATA[-2:]))


def test_a_broken_stream_leaves_the_target_as_it_was():
    target = {name: np.zeros_like(array, order="C") for name, array in ARRAYS.items()}
    with pytest.raises(tk.FormatError):
        tk.load_into(target, Unseekable(DATA[:-1]))
    assert not any(array.any() for array in target.values())


@pytest.mark.parametrize("read", [*READERS.values(), tk.Header.read, tk.fingerprint])
def test_nothing_large_is_allocated_on_the_headers_word(read):
    lies = [(90 << 20).to_bytes(8, "little") + b"{" + bytes(99)]
    if read is not tk.Header.read:
        lies.append(file_of({"w": entry(0, 1 << 40, "U8", [1 << 40])}, bytes(99)))
    for data in lies:
        tracemalloc.start()
        with pytest.raises(tk.FormatError, match="cut short"):
            read(Unseekable(data))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20 << 20


def test_each_tensor_comes_at_its_last_byte_and_then_its_aliases():
    stream, header = Unseekable(DATA), tk.Header.parse(DATA)
    came = {name: (stream.tell(), array) for name, array in tk.iter_load(stream)}
    assert list(came) == ["big", "column", "none", "w", "tied", "z"]
    assert all(came[name][0] == found.stop for name, found in header.tensors.items())
    assert np.shares_memory(came["w"][1], came["tied"][1])


def test_files_follow_each_other_on_a_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile("rb", 0) as incoming, theirs.makefile("wb") as outgoing:
        tk.save({"a": W}, outgoing)
        tk.save_tree({"step": 4, "b": [W + 1]}, outgoing)
        tk.save(ARRAYS, outgoing)
        outgoing.flush()
        assert_same(dict(tk.iter_load(incoming)), {"a": W})
        tree = tk.load_tree(incoming)
        assert (tree["step"], tree["b"][0].tolist()) == (4, (W + 1).tolist())
        assert_same(tk.load(incoming), ARRAYS)


def test_modes_and_torch(mode, torch):
    for read in (tk.load, lambda *given, **options: dict(tk.iter_load(*given, **options))):
        assert read(Unseekable(DATA), mode=mode)["w"].flags.writeable == (mode != "view")
        tensors = read(Unseekable(tk.dumps({"a": W, "b": W})), framework="torch", mode=mode)
        assert tensors["a"].data_ptr() == tensors["b"].data_ptr()
        assert torch.equal(tensors["a"], torch.arange(6.0).view(2, 3))


def test_a_member_of_a_streamed_archive_loads():
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w|gz") as archive:
        member = tarfile.TarInfo("m")
        member.size = len(DATA)
        archive.addfile(member, io.BytesIO(DATA))
    with tarfile.open(fileobj=Unseekable(packed.getvalue()), mode="r|gz") as archive:
        assert_same(tk.load(archive.extractfile(archive.next())), ARRAYS)


def test_what_needs_a_seek_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match="load or iter_load"):
        tk.open(Unseekable(DATA))
    np.savez(zipped := io.BytesIO(), w=W)
    with pytest.raises(tk.FormatError, match="Save it to a file"):
        tk.load(Unseekable(zipped.getvalue()))


def test_verify_reads_a_stream_to_its_end():
    assert tk.verify(Unseekable(DATA)) == tk.verify(DATA) == tk.Verification([], 6)
    for data in (DATA + b"x", DATA[:-1], DATA[:-1] + b"x", tk.dumps({"w": W})[:-1]):
        assert not tk.verify(Unseekable(data)).ok


def test_a_server_with_no_ranges_can_be_loaded_from(fsspec, aiohttp):
    with serving(Web) as server:
        server.files["m.safetensors"], server.serves_ranges = DATA, False
        assert_same(tk.load(f"{server.url}/m.safetensors"), ARRAYS)
        assert_same(filled(f"{server.url}/m.safetensors"), ARRAYS)


@each_reader
def test_ctrl_c_in_a_read_comes_through(read):
    class Interrupted(Trickle):
        def read(self, size):
            if self.file.tell() > len(DATA) - 100:
                raise KeyboardInterrupt
            return super().read(size)

    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        read(Interrupted(DATA))
    assert threading.active_count() == before


@linux_only
@pytest.mark.slow
def test_iter_load_and_as_file_hold_one_tensor():
    code = """
        rows = lambda: (np.ones((1, 1 << 20), "u1") for _ in range(16))
        file = tk.as_file({f"t{i}": tk.Lazy("u1", (16, 1 << 20), rows) for i in range(40)})
        assert sum(int(array.sum()) for _, array in tk.iter_load(file)) == 640 << 20
    """
    assert peak_mib(code) < 120
