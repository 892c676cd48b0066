"""`Header`, against the reference and literal bytes."""

import io
import pickle
import struct

import numpy as np
import pytest
from support import DTYPES, WHOLE_BYTE, Unseekable, W, entry, file_of, header_of, random_array

import tensorkeep as tk


def some_arrays(seed):
    rng = np.random.default_rng(seed)
    codes = rng.choice(WHOLE_BYTE, 8)
    return {
        f"{rng.integers(99)}é{i}": random_array(rng, code, rng.integers(0, 4, i % 3) * 8)
        for i, code in enumerate(codes)
    }


def test_offsets_count_from_the_start_of_the_references_file(reference):
    arrays = {"w": W, "n": np.arange(3), "none": W[:0]}
    data = reference.save(arrays, {"k": "v"})
    header = tk.Header.parse(data[: tk.Header.length(data[:8])])
    assert (header.metadata, header.file_size) == ({"k": "v"}, len(data))
    assert list(header.tensors) == ["n", "none", "w"]
    assert header.to_bytes() == data[: header.data_start] == data[: len(data) - 48]
    for name, found in header.tensors.items():
        assert (found.dtype, found.shape) == (arrays[name].dtype, arrays[name].shape)
        assert DTYPES[found.code] == found.dtype
        assert data[found.start : found.stop] == arrays[name].tobytes()
    assert pickle.loads(pickle.dumps(header)) == header


@pytest.mark.parametrize("align", [8, 24, 64, 4096])
@pytest.mark.parametrize("seed", range(10))
def test_a_built_header_and_the_tensors_bytes_are_what_dumps_gives(seed, align):
    arrays = some_arrays(seed)
    specs = {name: (array.dtype, array.shape) for name, array in arrays.items()}
    header = tk.Header.build(specs, metadata={"a": "b"}, align=align)
    data = header.to_bytes() + b"".join(arrays[name].tobytes() for name in header.tensors)
    assert data == tk.dumps(arrays, metadata={"a": "b"}, align=align)
    for name, found in header.tensors.items():
        wanted = arrays[name].itemsize if arrays[name].nbytes % align or align == 8 else align
        assert found.start % wanted == 0


def test_records_stay_metadata_and_can_be_built_again():
    data = tk.dumps({"a": W, "b": W}, checksums=True)
    header = tk.Header.parse(data)
    assert list(header.tensors) == ["a"] and header.metadata == header_of(data)["__metadata__"]
    assert tk.Header.build({"a": ("F32", (2, 3))}, metadata=header.metadata) == header


def test_read_takes_only_the_header(path):
    tk.save({"w": W}, path)
    stream = Unseekable(path.read_bytes())
    assert tk.Header.read(stream) == tk.Header.read(path)
    assert stream.read() == W.tobytes()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(tk.FormatError, match="cut short"):
        tk.Header.read(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"abc", "8 bytes"),
        (struct.pack("<Q", 1 << 40) + b"{", "header|safetensors"),
        (file_of({"w": entry()})[:-3], "cut short"),
        (file_of({"w": entry(0, 20)}), "20"),
        (file_of({"a": entry(), "b": entry(8, 32)}), "overlap"),
        (file_of({"w": entry(dtype="F128")}), "unknown dtype 'F128'"),
        (pickle.dumps({"w": W}), "Only safetensors"),
    ],
)
def test_what_needs_no_data_is_checked(data, message):
    with pytest.raises(tk.FormatError, match=message):
        tk.Header.parse(data)
    with pytest.raises(tk.FormatError):
        tk.Header.read(io.BytesIO(data))


def test_repair_reads_all_but_an_unknown_dtype():
    data = file_of({"new": entry(0, 5, "F5"), "w": entry(5, 29)}, bytes(5) + W.tobytes())
    with pytest.raises(tk.FormatError, match=r"'new' has the unknown dtype 'F5'.*repair=True"):
        tk.loads(data)
    for source in (data, Unseekable(data)):
        with pytest.warns(tk.TensorkeepWarning, match="new"):
            assert {k: v.tolist() for k, v in tk.load(source, repair=True).items()} == {
                "w": W.tolist()
            }


@pytest.mark.parametrize("align", [0, 4, 12, -8, 1 << 30, 8.0, True])
def test_a_wrong_alignment_is_refused(align, path):
    with pytest.raises((TypeError, ValueError), match="align"):
        tk.save({"w": W}, path, align=align)
    assert not path.exists()
