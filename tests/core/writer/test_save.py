import gzip
import io
import os
import threading
import zipfile
from collections.abc import Mapping

import numpy as np
import pytest
from support import (
    DTYPES,
    WHOLE_BYTE,
    W,
    assert_same,
    header_of,
    posix_only,
    random_array,
    random_view,
)

import tensorkeep as tk


def test_the_bytes_of_a_small_file():
    text = b'{"__metadata__":{"a":"1","b":"2"},'
    text += b'"w":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}}'
    assert (
        tk.dumps({"w": W}, metadata={"b": "2", "a": "1"})
        == b"\x60" + bytes(7) + text.ljust(96) + W.tobytes()
    )
    assert tk.dumps({}, metadata={}) == b"\x08" + bytes(7) + b"{}      "
    assert type(tk.dumps({"w": W})) is bytes


def test_tensors_lie_in_the_references_order():
    tensors = {code: np.zeros(4, DTYPES[code]) for code in sorted(DTYPES)}
    assert list(header_of(tk.dumps(tensors))) == list(DTYPES)


def test_any_dtype_and_strides_give_the_references_bytes(reference):
    rng = np.random.default_rng(0)
    for _ in range(300):
        tensors = {}
        for _ in range(rng.integers(1, 6)):
            name = "".join(
                map(
                    chr,
                    rng.choice(
                        [1, 34, 47, 65, 92, 97, 127, 233, 0x2028, 0xFFFF, 0x1F600], rng.integers(4)
                    ),
                )
            )
            shape = rng.integers(0, rng.choice([5, 40]), rng.integers(4))
            tensors[name] = random_view(rng, random_array(rng, rng.choice(WHOLE_BYTE), shape))
        metadata = {name: name} if rng.random() < 0.5 else None
        plain = {name: array.copy(order="C") for name, array in tensors.items()}
        assert tk.dumps(tensors, metadata=metadata) == reference.save(plain, metadata)


def test_the_batched_path_agrees_with_the_plain_one():
    rng = np.random.default_rng(1)
    sizes = rng.choice([0, 4, 400, 7000, 40_000], 300)
    tensors = {
        str(i): random_array(rng, rng.choice(list(DTYPES)), (n,)) for i, n in enumerate(sizes)
    }
    assert tk.dumps(tensors) == tk.dumps(tk.open(tensors))


def test_joined_neighbours_agree_with_tensors_written_one_by_one():
    rng = np.random.default_rng(2)
    for _ in range(50):
        files = [
            {
                f"{i}{side}": random_array(rng, rng.choice(["F32", "F4"]), (2, rng.integers(3)))
                for i in range(9)
            }
            for side in "ab"
        ]
        checkpoint = tk.merge(*map(tk.dumps, files)).select(where=lambda *_: rng.random() < 0.7)
        checkpoint = checkpoint.rename(lambda name: name[::-1] if rng.random() < 0.8 else name)
        checkpoint = checkpoint.transpose(lambda *_: rng.random() < 0.2)
        assert tk.dumps(checkpoint) == tk.dumps(tk.load(checkpoint, mode="copy"))


@pytest.mark.parametrize("code", ["F32", "I16", "C64", "BF16", "U64"])
def test_the_other_byte_order_is_swapped(code):
    array = random_array(np.random.default_rng(0), code, (3, 4))
    part = 4 if code == "C64" else array.itemsize
    swapped = array.view(f"u{part}").byteswap().view(array.dtype.newbyteorder(">"))
    assert tk.dumps({"w": swapped.T}) == tk.dumps({"w": array.T})


def test_scalars_subclasses_and_array_likes_are_taken():
    class Wrapper:
        def __array__(self, dtype=None, copy=None):
            return W.copy()

    wrapper = Wrapper()
    tensors = {"s": np.float16(2), "m": W.copy().view(np.matrix), "a": wrapper, "b": wrapper}
    checkpoint = tk.open(tk.dumps(tensors))
    assert_same(checkpoint, {"s": np.array(2, "f2"), "m": W, "a": W, "b": W})
    assert checkpoint.aliases == {"b": "a"}


def test_torch_tensors_are_saved_by_value(torch):
    z = torch.tensor([[1 + 2j, 3 - 1j], [0, 5j]])
    tensors = {"z": z, "conj": z.conj(), "conj_t": z.conj().T, "imag": z.imag, "neg": z.conj().imag}
    tensors |= {
        "grad": torch.nn.Parameter(torch.rand(3, 2)).T,
        "scalar": torch.tensor(1),
        "empty": torch.ones(0, 2),
    }
    tensors |= {
        code: torch.rand(2, 3).to(getattr(torch, DTYPES[code].name)).T for code in WHOLE_BYTE
    }
    for dedup in ("tied", "views", "none"):
        assert_same(tk.loads(tk.dumps(tensors, dedup=dedup)), tensors)
    for bad in (torch.eye(2).to_sparse(), torch.ones(2, device="meta"), z.to(torch.complex128)):
        with pytest.raises(TypeError, match="'bad'"):
            tk.dumps({"bad": bad})


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        ({"w": W, "step": 3}, {}, TypeError, "'step'.*save_tree"),
        ({"nested": {"w": W}}, {}, TypeError, "'nested'.*save_tree"),
        ({"list": [1.0]}, {}, TypeError, "'list'"),
        ({"text": np.array(["a"])}, {}, TypeError, "'text'.*dtype"),
        ({"wide": np.zeros(1, "c16")}, {}, TypeError, "'wide'.*complex128"),
        ({"masked": np.ma.array([1], mask=[True])}, {}, TypeError, "'masked'.*mask"),
        ({1: W}, {}, TypeError, "key 1"),
        ({"\ud800": W}, {}, ValueError, "surrogate"),
        ({"__metadata__": W}, {}, ValueError, "__metadata__"),
        ([W], {}, TypeError, "mapping"),
        ((pair for pair in [("w", W)]), {}, TypeError, "Writer"),
        ({"w": W}, {"metadata": {"epoch": 1}}, TypeError, "'epoch'"),
        ({"w": W}, {"metadata": {"tensorkeep.x": ""}}, ValueError, "reserved"),
        ({"w": W}, {"dedup": True}, ValueError, "dedup"),
        ({"w": W}, {"max_shard_size": "5 apples"}, ValueError, "max_shard_size"),
        ({"w": W}, {"max_shard_size": 0}, ValueError, "max_shard_size"),
        ({"w": 1}, {"max_shard_size": 5}, TypeError, "'w'"),
    ],
)
def test_a_bad_value_is_named_and_nothing_is_written(tensors, options, error, message, dest):
    with pytest.raises(error, match=message):
        tk.save(tensors, dest, **options)
    assert not os.listdir(dest.parent)


def test_each_value_is_fetched_once_and_temporaries_do_not_tie():
    class Fresh(Mapping):
        fetched = 0

        def __getitem__(self, name):
            self.fetched += 1
            return np.full(100, int(name))[:]

        def __iter__(self):
            return map(str, range(50))

        def __len__(self):
            return 50

    fresh = Fresh()
    assert [
        array[0] for _, array in sorted(tk.loads(tk.dumps(fresh)).items(), key=lambda p: int(p[0]))
    ] == list(range(50))
    assert fresh.fetched == 50


def test_metadata_is_inherited_or_replaced():
    checkpoint = tk.open(tk.dumps({"w": W}, metadata={"a": "1"})).rename(("w", "v"))
    for given, expected in [(None, {"a": "1"}), ({"b": "2"}, {"b": "2"}), ({}, {})]:
        assert tk.open(tk.dumps(checkpoint, metadata=given)).metadata == expected


@pytest.mark.parametrize(
    "options", [{}, {"checksums": True, "durable": True}, {"max_shard_size": "10MB"}]
)
def test_progress_rises_to_the_size_written(dest, options):
    calls = []
    tensors = {"big": np.zeros(20 << 20, "u1"), "w": W}
    result = tk.save(
        tensors,
        dest,
        progress=lambda *call: calls.append((*call, threading.get_ident())),
        **options,
    )
    assert result.nbytes == sum(map(os.path.getsize, result.files))
    assert len(calls) > 2 and calls == sorted(calls)
    assert calls[-1][0] == result.nbytes
    assert {call[1:] for call in calls} == {(result.nbytes, threading.get_ident())}


def test_progress_goes_on_while_only_another_thread_writes_a_shard(dest, monkeypatch):
    monkeypatch.setattr("tensorkeep._core.concurrency.cores", lambda: 2)
    caller, together, heard = threading.get_ident(), threading.Barrier(2), threading.Semaphore(0)

    def produce():
        together.wait(30)
        if threading.get_ident() != caller:
            # More reports than the caller's own shard accounts for.
            assert all(heard.acquire(timeout=10) for _ in range(8))
        return W

    tensors = {name: tk.Lazy(W.dtype, W.shape, produce, concurrent=True) for name in "ab"}
    tk.save(tensors, dest, max_shard_size=W.nbytes, progress=lambda *call: heard.release())
    assert_same(tk.load(dest)["b"], W)


@pytest.mark.parametrize("checksums", [False, True])
def test_every_kind_of_stream_gets_the_same_bytes(checksums, path):
    class Trickle(io.RawIOBase):
        data = b""

        def write(self, data):
            self.data += bytes(data[:7])
            return len(data[:7])

    def write(file):
        assert tk.save({"w": W}, file, checksums=checksums).files == []

    expected = tk.dumps({"w": W}, checksums=checksums)
    for mode, kept in (("wb", b"abc"), ("ab", b"abc" + expected + b"end" + b"abc")):
        with open(path, mode) as file:
            file.write(b"abc")
            write(file)
            file.write(b"end")
        assert path.read_bytes() == kept + expected + b"end"
    with gzip.open(path, "wb") as file:
        write(file)
    assert gzip.decompress(path.read_bytes()) == expected
    with zipfile.ZipFile(path, "w") as archive, archive.open("m", "w") as file:
        write(file)
    with zipfile.ZipFile(path) as archive:
        assert archive.read("m") == expected
    write(trickle := Trickle())
    assert trickle.data == expected


@posix_only
def test_a_named_pipe_is_written_to_not_replaced(path):
    os.mkfifo(path)
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    tk.save({"w": W}, path, checksums=True)
    assert os.read(fd, 4096) == tk.dumps({"w": W}, checksums=True)
    os.close(fd)


@posix_only
def test_saving_over_the_file_being_read_is_safe(path, mode):
    tk.save({"w": W}, path)
    checkpoint = tk.open(path, mode=mode)
    tk.save(checkpoint.transpose("w"), path)
    assert_same(checkpoint, {"w": W})
    assert_same(tk.load(path), {"w": W.T})


def test_a_wrong_destination_is_explained(tmp_path):
    with pytest.raises(IsADirectoryError, match="max_shard_size"):
        tk.save({"w": W}, tmp_path)
    with pytest.raises(FileNotFoundError, match=r"absent.+model\.safetensors'$"):
        tk.save({"w": W}, tmp_path / "absent" / "model.safetensors")
    with pytest.raises(TypeError, match="come first"):
        tk.save("model.safetensors", {"w": W})
    with pytest.raises(ValueError, match="folder"):
        tk.save({"w": W}, io.BytesIO(), max_shard_size=1)
