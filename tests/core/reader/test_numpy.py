import io

import forge
import numpy as np
import pytest
from support import DTYPES, W, assert_same

import tensorkeep as tk


def npy(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_an_npz_reads_as_numpy_reads_it(write, tmp_path, mode):
    big = np.random.default_rng(0).random((600, 500))
    arrays = {
        "w": W,
        "f": W.T,
        "swapped": W.astype(">c8"),
        "a/b": np.array(True),
        "e": W[:0],
        "big": big,
    }
    write(tmp_path / "a.npz", **arrays)
    checkpoint = tk.open(tmp_path / "a.npz", mode=mode, verify=True)
    assert_same(checkpoint.sliced("big")[500:, ::7], big[500:, ::7])
    assert_same(checkpoint, arrays | {"swapped": W.astype("c8")})
    assert_same(tk.loads(tk.dumps(checkpoint)), checkpoint)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_npy_is_one_zero_copy_tensor(version):
    data = npy(W.T, version)
    assert_same(tk.loads(data), {"tensor": W.T})
    assert np.shares_memory(tk.loads(data)["tensor"], np.frombuffer(data, "u1"))


@pytest.mark.parametrize("dtype", [object, "U3", "c16", [("a", "f4")], DTYPES["F8_E4M3"]])
def test_an_alien_dtype_is_named_and_the_others_stay_readable(dtype):
    checkpoint = tk.open(forge.zipped({"odd.npy": npy(np.zeros(2, dtype)), "w.npy": npy(W)}))
    assert_same(checkpoint["w"], W)
    with pytest.raises(tk.UnsupportedError, match="'odd'"):
        tk.load(checkpoint)


@pytest.mark.parametrize(
    "data", [npy(W)[:-1], npy(W) + npy(W), npy(W)[:40], npy(W).replace(b"(2, 3)", b"(2,-3)")]
)
def test_a_damaged_npy_is_refused(data):
    with pytest.raises(tk.FormatError, match="array 'tensor'"):
        tk.open(data)


def test_another_kind_of_zip_is_named():
    with pytest.raises(tk.FormatError, match=r"neither.*'notes\.txt'"):
        tk.open(forge.zipped({"notes.txt": b""}))


def test_verify_checks_a_members_crc():
    data = forge.zipped({"w.npy": npy(W)}).replace(W.tobytes(), (W + 1).tobytes())
    [problem] = tk.verify(data).problems
    assert "'w' is damaged" in problem
