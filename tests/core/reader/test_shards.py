import json
import os

import numpy as np
import pytest
from support import W, assert_same, posix_only, random_array, run_python

import tensorkeep as tk

INDEX = "model.safetensors.index.json"
ONE, TWO = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
EXPECTED = {"w": W, "b": np.ones(2, "f4"), "extra": W + 1}


def write_index(folder, weight_map, name=INDEX):
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))


@pytest.fixture
def folder(tmp_path):
    tk.save({"w": W}, tmp_path / ONE)
    tk.save({"b": np.ones(2, "f4"), "w": -W, "extra": W + 1}, tmp_path / TWO)
    write_index(tmp_path, {"w": ONE, "b": TWO})
    return tmp_path


def test_the_index_decides_each_tensor(folder, mode):
    assert_same(tk.load(folder, mode=mode), EXPECTED)
    assert_same(tk.load(folder / INDEX, mode=mode), EXPECTED)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_saved_again_by_an_editor_opens(folder, encoding):
    text = json.dumps({"weight_map": {"w": f"./{ONE}", "b": f".\\{TWO}"}}, indent="\t")
    (folder / INDEX).write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert_same(tk.load(folder), EXPECTED)


def test_ties_within_a_shard_hold_and_equal_offsets_in_two_are_no_tie(tmp_path, mode):
    tensors = {"a": W, "b": W + 1, "c": W + 2}
    tk.save(tensors, tmp_path, max_shard_size=W.nbytes)
    assert not tk.open(tmp_path, mode=mode).aliases
    assert tk.open(tmp_path, mode=mode).tie("d", "b").aliases == {"d": "b"}
    tk.save({"a": W, "d": W, **tensors}, tmp_path, max_shard_size=W.nbytes)
    checkpoint = tk.open(tmp_path, mode=mode)
    assert (list(checkpoint), checkpoint.aliases) == (list("abcd"), {"d": "a"})


def test_a_missing_shard_is_named(folder):
    (folder / TWO).unlink()
    with pytest.raises(tk.FormatError, match=f"{TWO}' is missing.*'b'"):
        tk.open(folder)


def test_a_missing_name_is_named(folder):
    write_index(folder, {"w": ONE, "b": ONE})
    with pytest.raises(tk.FormatError, match=f"'b' in '{ONE}', which does not hold it"):
        tk.open(folder)


@pytest.mark.parametrize(
    "file", ["../x", "/etc/x", "a/../../x", "..\\x", "C:x", "s3://b/x", "", ".", "a\0", 3, ["x"]]
)
def test_a_path_outside_the_folder_is_refused(folder, file):
    write_index(folder, {"w": file})
    with pytest.raises(tk.FormatError, match="outside its folder"):
        tk.open(folder)


def test_an_index_that_names_itself_is_refused(folder):
    write_index(folder, {"w": INDEX})
    with pytest.raises(tk.FormatError, match="is JSON, not weights"):
        tk.open(folder)


def test_shards_are_never_globbed(folder):
    (folder / INDEX).unlink()
    (folder / TWO).unlink()
    with pytest.raises(tk.FormatError, match="no index"):
        tk.open(folder)


def test_a_folder_prefers_the_single_file_then_any_one_index(folder):
    (folder / INDEX).rename(folder / "diffusion_pytorch_model.safetensors.index.json")
    assert_same(tk.load(folder), EXPECTED)
    tk.save({"only": W}, folder / "model.safetensors")
    assert list(tk.open(folder)) == ["only"]


def test_an_ambiguous_or_empty_folder_says_so(tmp_path):
    with pytest.raises(FileNotFoundError, match="No checkpoint"):
        tk.open(tmp_path)
    tk.save({}, tmp_path / "a.safetensors")
    tk.save({}, tmp_path / "b.safetensors")
    with pytest.raises(tk.FormatError, match=r"several.*'a\.safetensors', 'b\.safetensors'"):
        tk.open(tmp_path)


@posix_only
def test_a_read_only_cache_of_symlinks_opens(folder, tmp_path_factory):
    snapshot = tmp_path_factory.mktemp("snapshot")
    for number, name in enumerate([ONE, TWO, INDEX]):
        (folder / name).rename(folder / f"blob{number}")
        (folder / f"blob{number}").chmod(0o444)
        (snapshot / name).symlink_to(folder / f"blob{number}")
    snapshot.chmod(0o555)
    before = os.stat(snapshot).st_mtime_ns
    assert_same(tk.load(snapshot, mode="writable"), EXPECTED)
    assert os.stat(snapshot).st_mtime_ns == before
    snapshot.chmod(0o755)


@posix_only
@pytest.mark.slow
def test_hundreds_of_shards_open_with_few_descriptors(tmp_path, mode):
    tk.save({f"t{i}": np.full(2, i) for i in range(300)}, tmp_path, max_shard_size=1)
    code = """
        import resource, sys, tensorkeep as tk
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        print(sum(int(array[0]) for array in tk.load(sys.argv[1], mode=sys.argv[2]).values()))
    """
    assert int(run_python(code, tmp_path, mode)) == sum(range(300))


def test_resharding_in_place_keeps_what_the_index_omits(folder):
    tk.save(tk.open(folder), folder, max_shard_size="5GB")
    assert os.listdir(folder) == ["model.safetensors"]
    assert_same(tk.load(folder), EXPECTED)


def test_a_sloppy_index_needs_repair(folder):
    write_index(folder, {"w": ONE, "b": TWO, "absent": TWO})
    with pytest.raises(tk.FormatError, match=r"'absent'.*repair=True"):
        tk.open(folder)
    assert_same(tk.load(folder, repair=True), EXPECTED)
    tk.save({"a": W, "w": W + 1}, folder / ONE)
    write_index(folder, {"a": ONE, "b": TWO})
    with pytest.raises(tk.FormatError, match="hold different values for the tensor 'w'"):
        tk.open(folder)


def test_an_index_left_from_another_build_names_the_shards_that_are_there(folder):
    write_index(folder, {"w": "model-00001-of-00005.safetensors"})
    with pytest.raises(tk.FormatError, match=f"stale.*{ONE}.*{TWO}.*merge"):
        tk.open(folder)


def test_a_published_model_in_shards_is_renamed_and_loaded_from_its_columns(
    published, tmp_path, monkeypatch
):
    whole = tk.open(published("HuggingFaceTB/SmolLM2-135M-Instruct"))
    assert len(tk.save(whole, tmp_path, max_shard_size="50MB").files) > 5
    expected = {
        name.removeprefix("model."): array
        for name, array in tk.load(whole).items()
        if "norm" not in name
    }
    monkeypatch.setattr(
        "tensorkeep._core.tensor.stored.Stored.__init__",
        lambda *_, **__: pytest.fail("a tensor was made"),
    )
    for mode in ("view", "copy"):
        assert_same(
            tk.load(tk.open(tmp_path, mode=mode).select(exclude="norm").rename((r"^model\.", ""))),
            expected,
        )


@pytest.mark.parametrize("odd_shape", [(3,), (), (0, 2)])
def test_many_tensors_of_few_kinds_load_as_each_is_read(tmp_path, mode, odd_shape):
    rng = np.random.default_rng(0)
    kinds = [("F32", (2, 1, 3)), ("BF16", (5,)), ("U8", odd_shape)]
    tensors = {f"t{i}": random_array(rng, *kinds[i % 3]) for i in range(150)}
    assert len(tk.save(tensors, tmp_path, max_shard_size=1000).files) == 3
    checkpoint = tk.open(tmp_path, mode=mode)
    loaded = tk.load(checkpoint)
    assert_same(loaded, tensors)
    for name, array in loaded.items():
        alone = checkpoint[name]
        assert type(array) is np.ndarray
        if array.size:
            assert (array.strides, array.flags) == (alone.strides, alone.flags)
            assert np.shares_memory(array, alone) == (mode != "copy")
