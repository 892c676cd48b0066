import gc
import gzip
import io
import os
import pickle
import zipfile

import forge
import numpy as np
import pytest
from support import DTYPES, CountingFile, W, assert_same, entry, file_of, posix_only, random_array

import tensorkeep as tk

GOOD = file_of({"w": entry()}, W.tobytes())
PYTORCH = forge.zip_file({"w": forge.tensor(forge.storage(6), (2, 3), (3, 1))}, {"0": W.tobytes()})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
            "Git LFS.*git lfs pull",
        ),
        (b"<!DOCTYPE html>\n<html>Sign in</html>", "HTML.*Download"),
        (b"\xef\xbb\xbf\r\n<html>Sign in</html>", "HTML"),
        (b"", "empty.*Download"),
        (GOOD[:-5], f"cut short.*{len(GOOD)} bytes.* {len(GOOD) - 5}.*'w'"),
        (GOOD[:20], "cut short.* 20"),
        (GOOD[:3], "cut short"),
        (b"GGUF\3\0\0\0" + bytes(30), "GGUF"),
        (gzip.compress(GOOD, mtime=0), "gzip"),
        (bytes(100), "zeros"),
        (pickle.dumps({"a": 1}, 2), "plain pickle"),
        (pickle.dumps({"a": 1}, 4), "plain pickle"),
        (b'{"error": "not found"}', "JSON"),
        (b"a" * 257 + b"ustar" + bytes(300), "tar"),
        (b"Entry not found", "is text that begins 'Entry not found'"),
        (b"\x01" * 20, "not a safetensors file"),
        (PYTORCH[:-30], "cut short"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_mistaken_file_is_named_for_what_it_is(data, message, path, mode):
    path.write_bytes(data)
    with pytest.raises(tk.FormatError, match=message) as caught:
        tk.load(path, mode=mode)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (GOOD + bytes(7), "7 trailing bytes"),
        (file_of(GOOD[8:-24] + bytes(9), W.tobytes()), "NUL"),
    ],
)
def test_a_sloppy_file_needs_repair(data, cause):
    with pytest.raises(tk.FormatError, match=f"{cause}.*repair=True"):
        tk.loads(data)
    assert_same(tk.loads(data, repair=True), {"w": W})


def test_a_shared_range_is_a_tie_with_repair(path, mode):
    path.write_bytes(file_of({"w": entry(), "tied": entry()}, W.tobytes()))
    with pytest.raises(tk.FormatError, match=r"share one range.*repair=True"):
        tk.load(path)
    arrays = tk.load(path, repair=True, mode=mode)
    assert_same(arrays, {"w": W, "tied": W})
    assert np.shares_memory(arrays["w"], arrays["tied"])


def test_an_unaligned_file_reads_and_copies_aligned(path):
    path.write_bytes(file_of(GOOD[8:-24].ljust(67), W.tobytes()))
    assert not tk.load(path)["w"].flags.aligned
    assert_same(tk.load(path), {"w": W})
    copy = tk.load(path, mode="copy")["w"]
    assert copy.flags.aligned and copy.flags.owndata and copy.flags.writeable


def test_the_content_picks_the_format(path):
    path.write_bytes(PYTORCH)
    assert_same(tk.load(path), {"w": W})
    with pytest.raises(tk.FormatError, match="PyTorch"):
        tk.load(path, format="safetensors")
    with pytest.raises(tk.FormatError, match="is a safetensors file"):
        tk.load(GOOD, format="numpy")


def test_every_dtype_reads_from_every_kind_of_source(path, mode):
    rng = np.random.default_rng(0)
    tensors = {code: random_array(rng, code, (3, 4)) for code in DTYPES}
    tensors |= {'é😀\n"': np.array(1.5), "": np.zeros((2, 0), "i2")}
    data = tk.dumps(tensors, metadata={"k": "é\0"})
    path.write_bytes(data)
    archive = zipfile.ZipFile(io.BytesIO(forge.zipped({"m": data}, zipfile.ZIP_DEFLATED)))
    files = [io.BytesIO(data), gzip.open(io.BytesIO(gzip.compress(data))), archive.open("m")]  # noqa: SIM115
    for source in [path, str(path), path.parent, data, bytearray(data), memoryview(data), *files]:
        checkpoint = tk.open(source, mode=mode)
        assert checkpoint.metadata == {"k": "é\0"}
        for arrays in (checkpoint, tk.load(source, mode=mode)):
            assert_same(arrays, tensors)
            assert {array.flags.writeable for array in arrays.values()} == {mode != "view"}


def test_the_fast_loads_agree_with_reading_one_by_one(path, mode):
    rng = np.random.default_rng(1)
    for _ in range(10):
        sizes = rng.choice([0, 1, 50, 3000, 9000, 70_000], 30)
        tensors = {
            f"t{i}": random_array(rng, rng.choice(["F32", "BF16", "U8"]), (n,))
            for i, n in enumerate(sizes)
        }
        tk.save(tensors, path)
        with tk.open(path, mode=mode) as checkpoint:
            for arrays in (tk.load(checkpoint), tk.load(checkpoint.select()), dict(checkpoint)):
                assert_same(arrays, tensors)
                assert list(arrays) == list(checkpoint)
        del arrays  # Windows replaces no file that is mapped


def test_a_view_cannot_be_made_writable(path):
    path.write_bytes(GOOD)
    with pytest.raises(ValueError, match="WRITEABLE"):
        tk.load(path)["w"].flags.writeable = True


def test_loads_gives_views_and_never_changes_its_input():
    data = bytearray(GOOD)
    assert np.shares_memory(tk.loads(data)["w"], np.frombuffer(data, "u1"))
    tk.loads(data, mode="writable")["w"][:] = 9
    assert data == GOOD


def test_edits_stay_out_of_the_file_and_survive_streaming(path):
    tk.save({"w": np.zeros(3 << 20, "f4")}, path, checksums=True)
    before = path.read_bytes()
    checkpoint = tk.open(path, mode="writable", verify=True)
    checkpoint["w"][:] = 5
    assert (tk.loads(tk.dumps(checkpoint, checksums=True), verify=True)["w"] == 5).all()
    assert (checkpoint["w"] == 5).all()
    assert path.read_bytes() == before


def test_arrays_and_derived_checkpoints_outlive_close(path, mode):
    path.write_bytes(GOOD)
    with tk.open(path, mode=mode) as checkpoint:
        array, derived = checkpoint["w"], checkpoint.rename(("w", "v"))
    with pytest.raises(ValueError, match="closed"):
        checkpoint["w"]
    del checkpoint
    gc.collect()
    assert_same(derived, {"v": W})
    del derived
    assert_same(array, W)


def test_listing_reads_no_data():
    file = CountingFile(tk.dumps({"w": np.zeros((1000, 1000), "f4")}))
    checkpoint = tk.open(file)
    assert "w" in checkpoint and "w" in checkpoint.keys() and "x" not in checkpoint  # noqa: SIM118
    assert (len(checkpoint), repr(checkpoint)) == (1, "<Checkpoint of 1 tensor>")
    assert checkpoint == checkpoint and checkpoint != checkpoint.select()
    assert checkpoint.infos["w"] == tk.TensorInfo(
        np.dtype("f4"), "F32", (1000, 1000), 4_000_000, "w"
    )
    assert file.count <= 512
    checkpoint.sliced("w")[10:12]
    checkpoint.sliced("w")[::100, 5]
    assert file.count <= 512 + 8000 + 40


def test_a_missing_name_suggests_a_near_one():
    checkpoint = tk.open({"encoder.weight": W})
    with pytest.raises(KeyError, match=r"Did you mean 'encoder\.weight'"):
        checkpoint["encoder.wieght"]
    assert checkpoint.get("x", 1) == 1


@pytest.mark.parametrize(
    ("source", "options", "error"),
    [
        (GOOD, {"mode": "r"}, ValueError),
        (GOOD, {"format": "gguf"}, ValueError),
        (GOOD, {"root": "a"}, ValueError),
        (5, {}, TypeError),
        (io.StringIO("x"), {}, TypeError),
        ({"a": 1}, {}, TypeError),
        ("absent.safetensors", {}, FileNotFoundError),
    ],
)
def test_a_wrong_argument_raises_a_builtin_error(source, options, error):
    with pytest.raises(error) as caught:
        tk.open(source, **options)
    assert not isinstance(caught.value, tk.Error)


def test_a_mapping_is_a_source_in_every_mode(mode):
    original = W.copy()
    arrays = tk.load({"a": original, "b": original}, mode=mode)
    assert_same(arrays, {"a": W, "b": W})
    assert np.shares_memory(arrays["a"], arrays["b"])
    assert (
        np.shares_memory(arrays["a"], original) == (mode == "view") != arrays["a"].flags.writeable
    )


@posix_only
def test_a_pipe_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="cannot seek"):
        tk.open(tmp_path / "pipe")


@pytest.mark.parametrize("name", ["MODEL.SAFETENSORS", "weights", "my modèle [v2] (1).Safetensors"])
def test_any_file_name_opens_alone_or_by_its_folder(name, tmp_path):
    folder = tmp_path / "données [a]"
    folder.mkdir()
    tk.save({"w": W}, folder / name)
    assert_same(tk.load(folder / name), {"w": W})
    assert_same(tk.load(folder), {"w": W})


def test_metadata_is_a_dict_that_refuses_a_change():
    metadata = tk.open(tk.dumps({}, metadata={"a": "1"})).metadata
    assert isinstance(metadata, dict) and pickle.loads(pickle.dumps(metadata)) == {"a": "1"}
    with pytest.raises(TypeError, match="metadata="):
        metadata["b"] = "2"


def test_errors_pickle():
    report = tk.RestoreReport(missing=["a"])
    for error in (
        tk.FormatError("a"),
        tk.ChecksumError("b"),
        tk.UnsupportedError("c"),
        tk.RestoreError("d", report),
    ):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_published_model_loads_and_saves_as_in_the_reference(
    model, published, reference_torch, path
):
    folder = published(model)
    expected = reference_torch.load_file(folder / "model.safetensors")
    for mode in ("view", "copy"):
        arrays = tk.load(folder, mode=mode)
        assert list(arrays) == list(expected)
        assert_same(arrays, expected)
    tk.save(tk.open(folder), path)
    assert path.read_bytes() == reference_torch.save(expected, {"format": "pt"})
    path.unlink()
