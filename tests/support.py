"""Inputs and comparisons that many tests share. Nothing here uses the code under test."""

import io
import json
import shutil
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import pytest

W = np.arange(6, dtype="float32").reshape(2, 3)
W.flags.writeable = False

# In the order in which the reference lays them out.
DTYPES = {
    code: np.dtype(getattr(ml_dtypes, name, name))
    for code, name in [
        pair.split(":")
        for pair in """
        U64:uint64 I64:int64 F64:float64 C64:complex64 F32:float32 U32:uint32 I32:int32
        BF16:bfloat16
        F16:float16 U16:uint16 I16:int16 F8_E5M2FNUZ:float8_e5m2fnuz F8_E4M3FNUZ:float8_e4m3fnuz
        F8_E8M0:float8_e8m0fnu F8_E4M3:float8_e4m3fn F8_E5M2:float8_e5m2 I8:int8 U8:uint8
        F6_E3M2:float6_e3m2fn F6_E2M3:float6_e2m3fn F4:float4_e2m1fn BOOL:bool
        """.split()  # noqa: SIM905
    ]
}
PACKED = {"F4": 4, "F6_E3M2": 6, "F6_E2M3": 6}
WHOLE_BYTE = [code for code in DTYPES if code not in PACKED]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
gpu_only = pytest.mark.gpu
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def random_array(rng, code, shape):
    """Any bit patterns, NaN included."""
    dtype = DTYPES[code]
    top = 2 if code == "BOOL" else 1 << PACKED.get(code, 8)
    count = int(np.prod(shape, dtype=int)) * dtype.itemsize
    return rng.integers(0, top, count, dtype="uint8").view(dtype).reshape(shape).copy()


def random_slice(rng, length):
    start, stop = (
        None if rng.random() < 0.5 else int(rng.integers(-length - 1, length + 2)) for _ in "ab"
    )
    return slice(start, stop, int(rng.choice([1, 1, 1, 2, 3, -1, -2])))


def random_view(rng, array):
    if array.flags.c_contiguous and rng.random() < 0.2:
        array = array.reshape(-1)
    view = array[(*[random_slice(rng, n) for n in array.shape], ...)]
    if view.ndim and view.shape[0] and rng.random() < 0.3:
        view = view[int(rng.integers(view.shape[0])), ...]
    if rng.random() < 0.1:
        view = np.broadcast_to(view, (2, *view.shape))
    return view.transpose(rng.permutation(view.ndim))


def assert_same(actual, expected):
    """Bit for bit, for two arrays or two mappings of them."""
    if hasattr(expected, "keys"):
        assert sorted(actual) == sorted(expected)
        for name in expected:
            assert_same(actual[name], expected[name])
        return
    if hasattr(expected, "untyped_storage"):
        expected = torch_to_numpy(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def torch_to_numpy(tensor):
    import torch

    name = str(tensor.dtype).removeprefix("torch.")
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    data = plain.reshape(-1).view(torch.uint8).numpy()
    return data.view(getattr(ml_dtypes, name, name)).reshape(tuple(tensor.shape))


def file_of(header, data=b""):
    if not isinstance(header, (str, bytes)):
        header = json.dumps(header, separators=(",", ":"))
    header = header.encode() if isinstance(header, str) else header
    return len(header).to_bytes(8, "little") + header + data


def entry(begin=0, end=24, dtype="F32", shape=(2, 3)):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}


def header_of(data):
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


class CountingFile(io.BytesIO):
    count = 0

    def read(self, size=-1):
        data = super().read(size)
        self.count += len(data)
        return data


def run_python(code, *arguments):
    """The output of `code` in a fresh interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def peak_mib(code, *arguments):
    """The peak resident memory of `code`, mapped pages included."""
    start = "import sys, numpy as np, tensorkeep as tk\n"
    end = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    return int(run_python(start + textwrap.dedent(code) + end, *arguments).split()[-1]) / 1024


class Unseekable(io.BytesIO):
    def seekable(self):
        return False


def shrink_chunks(monkeypatch):
    import tensorkeep as tk

    for name in tk.__all__:
        getattr(tk, name)  # imports its module
    for name, module in list(sys.modules.items()):
        if name.startswith("tensorkeep.") and hasattr(module, "CHUNK_BYTES"):
            monkeypatch.setattr(module, "CHUNK_BYTES", 96)
    monkeypatch.setattr("tensorkeep._core.storage.source.Source.gap", 8)
    monkeypatch.setattr("tensorkeep._core.tensor.derived._LEAST_OF_EACH_TILE", 1)
    monkeypatch.setattr("tensorkeep._deltas.record.BLOCK_VALUES", 64)
    monkeypatch.setattr("tensorkeep._deltas.patched.BLOCK_VALUES", 64)
    monkeypatch.setattr("tensorkeep._core.concurrency.cores", lambda: 3)


def copy_tree(source, dest, **options):
    """Wine lacks the call that copytree would use."""
    shutil.copytree(source, dest, copy_function=shutil.copy, **options)
