import concurrent.futures
import errno
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import W, assert_same, header_of, posix_only, run_python

import tensorkeep as tk
from tensorkeep._core.writer.options import shard_bytes

INDEX = "model.safetensors.index.json"


def model(value, count=4):
    return {f"t{i}": np.full(6, value, "f4") for i in range(count)}


def test_shards_fill_greedily_in_mapping_order(tmp_path):
    tensors = {"z": W, "y": W + 1, "huge": np.zeros(100), "b": W + 2, "tied": W}
    result = tk.save(
        tensors, tmp_path / "new" / "folder", max_shard_size=50, metadata={"format": "pt"}
    )
    names = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]
    folder = tmp_path / "new" / "folder"
    assert result.files == [str(folder / name) for name in [*names, INDEX]]
    assert json.loads((folder / INDEX).read_text()) == {
        "metadata": {"total_size": 872},
        "weight_map": {"z": names[0], "y": names[0], "huge": names[1], "b": names[2]},
    }
    metadata = [header_of((folder / name).read_bytes())["__metadata__"] for name in names]
    assert [list(fields) for fields in metadata] == [
        ["format", "tensorkeep.aliases"],
        ["format"],
        ["format"],
    ]
    checkpoint = tk.open(folder)
    assert list(checkpoint) == ["y", "z", "huge", "b", "tied"]
    assert checkpoint.aliases == {"tied": "z"}
    assert_same(checkpoint, tensors)


def test_sizes_are_decimal_or_binary():
    sizes = ["5GB", "2GiB", "1.5 kb", "100", np.int64(7), "4.1GB"]
    assert list(map(shard_bytes, sizes)) == [5 * 10**9, 2 << 30, 1500, 100, 7, 4_100_000_000]


@posix_only
def test_resharding_in_place_touches_no_other_file(tmp_path, mode):
    others = {
        "config.json": "{}",
        "adapter.safetensors": "x",
        "model-00001-of-00009.safetensors": "y",
        ".hidden": "z",
    }
    for name, text in others.items():
        (tmp_path / name).write_text(text)
    tensors = {f"t{i}": W + i for i in range(4)}
    tk.save(tensors, tmp_path, max_shard_size=24)
    for size, count in [(24, 5), (48, 3), (1000, 1), (1000, 1), (48, 3)]:
        result = tk.save(tk.open(tmp_path, mode=mode), tmp_path, max_shard_size=size, durable=True)
        assert len(result.files) == count
        assert set(os.listdir(tmp_path)) == {*others, *map(os.path.basename, result.files)}
        assert_same(tk.load(tmp_path), tensors)
    assert {name: (tmp_path / name).read_text() for name in others} == others


def test_an_old_index_cannot_have_other_files_removed(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / INDEX).write_text('{"weight_map": {"w": "config.json"}}')
    tk.save(model(1), tmp_path, max_shard_size=24)
    assert (tmp_path / "config.json").exists()


@posix_only
def test_replaced_shards_keep_their_mode(tmp_path):
    for file in tk.save(model(1), tmp_path, max_shard_size=24).files:
        os.chmod(file, 0o640)
    assert {
        os.stat(f).st_mode & 0o777 for f in tk.save(model(2), tmp_path, max_shard_size=48).files
    } == {0o640}


@posix_only
@pytest.mark.parametrize("sizes", [[None], [24, 24, 48, 1000]])
@pytest.mark.slow
def test_a_reader_during_overwrites_never_sees_a_mix(tmp_path, sizes, mode):
    dest = tmp_path / "model"
    tk.save(model(0), dest, max_shard_size=sizes[0])

    def overwrite():
        for value in range(1, 120):
            tk.save(model(value), dest, max_shard_size=sizes[value % len(sizes)])

    writer = threading.Thread(target=overwrite)
    writer.start()
    seen = set()
    try:
        while writer.is_alive():
            arrays = tk.load(dest, mode=mode)
            assert_same(arrays, model(arrays["t0"][0]))
            seen.add(float(arrays["t0"][0]))
    finally:
        writer.join()
    assert seen and tk.load(dest)["t0"][0] == 119


def test_transformers_loads_our_tied_shards_and_we_load_its(torch, transformers, tmp_path):
    config = transformers.GPT2Config(
        n_layer=2, n_head=2, n_embd=16, vocab_size=50, bos_token_id=0, eos_token_id=0
    )
    original = transformers.GPT2LMHeadModel(config).eval()
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    result = tk.save(original.state_dict(), ours, max_shard_size="20KB", metadata={"format": "pt"})
    assert len(result.files) > 3 and result.aliases == {"lm_head.weight": "transformer.wte.weight"}
    config.save_pretrained(ours)
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(
        transformers.GPT2LMHeadModel.from_pretrained(ours)(tokens).logits, original(tokens).logits
    )
    original.save_pretrained(theirs, max_shard_size="20KB")
    assert (theirs / INDEX).exists()
    assert_same(
        tk.open(theirs).tie("lm_head.weight", "transformer.wte.weight"), original.state_dict()
    )


SAVER = """
import sys, numpy as np, tensorkeep as tk
for turn in range(25):
    value = int(sys.argv[2]) * 100 + turn
    tk.save({f"t{i}": np.full(6, value, "f4") for i in range(4)}, sys.argv[1], max_shard_size=24)
"""


@pytest.mark.slow
def test_processes_and_threads_take_turns_in_one_folder(tmp_path):
    def save(number):
        if number > 1:
            return run_python(SAVER, tmp_path, number)
        return [tk.save(model(number), tmp_path, max_shard_size=48) for _ in range(25)]

    with ThreadPoolExecutor(5) as executor:
        list(executor.map(save, range(5)))
    arrays = tk.load(tmp_path)
    assert_same(arrays, model(arrays["t0"][0]))
    assert {name for name in os.listdir(tmp_path) if not name.startswith("model-")} == {INDEX}


@pytest.mark.slow
def test_a_killed_saver_blocks_nobody(tmp_path):
    code = """
import sys, time, tensorkeep as tk
stuck = tk.Lazy("u1", 1, lambda: print(flush=True) or time.sleep(60))
tk.save({"w": stuck}, sys.argv[1], max_shard_size=1)
"""
    command = [sys.executable, "-c", code, tmp_path]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as process,
        ThreadPoolExecutor() as executor,
    ):
        process.stdout.readline()
        future = executor.submit(tk.save, model(1), tmp_path, max_shard_size=48)
        with pytest.raises(concurrent.futures.TimeoutError):
            future.result(0.2)
        process.kill()
        assert sorted(os.listdir(tmp_path) if future.result(30) else ()) == list(
            map(os.path.basename, future.result().files)
        )


def test_a_stem_and_a_variant_each_name_a_checkpoint_of_their_own(tmp_path):
    kinds = [{}, {"variant": "fp16"}, {"stem": "ema"}, {"stem": "ema", "variant": "fp16"}]
    for size in (48, None, 24):
        for value, options in enumerate(kinds):
            files = tk.save(model(value), tmp_path, max_shard_size=size or 1000, **options).files
        for value, options in enumerate(kinds):
            assert_same(tk.load(tmp_path, **options), model(value))
    names = ["ema.fp16-00004-of-00004.safetensors", "ema.safetensors.index.fp16.json"]
    assert (
        files[-2:] == [str(tmp_path / name) for name in names] and len(os.listdir(tmp_path)) == 20
    )
    with pytest.raises(ValueError, match="stem"):
        tk.save(model(0), tmp_path, stem="../up")


def test_diffusers_reads_what_was_saved_into_its_folder(torch, diffusers, tmp_path):
    original = diffusers.AutoencoderKL(block_out_channels=(32,))
    original.save_pretrained(tmp_path)
    doubled = tk.open(tmp_path).map(lambda array: array * 2)
    with pytest.raises(ValueError, match="stem='diffusion_pytorch_model'"):
        tk.save(doubled, tmp_path, max_shard_size="100KB")
    for variant in (None, "fp16"):
        tk.save(
            doubled,
            tmp_path,
            max_shard_size="100KB",
            stem="diffusion_pytorch_model",
            variant=variant,
        )
        loaded = diffusers.AutoencoderKL.from_pretrained(tmp_path, variant=variant)
        assert_same(tk.load(doubled), loaded.state_dict())


@posix_only
@pytest.mark.parametrize("call", ["fcntl.flock", "os.fstat"])
def test_a_lock_file_that_nfs_calls_stale_is_opened_again(tmp_path, monkeypatch, call):
    import fcntl

    real, errors = {"fcntl.flock": fcntl.flock, "os.fstat": os.fstat}[call], [errno.ESTALE]

    def stale_once(*arguments):
        if errors:
            raise OSError(errors.pop(), "Stale file handle")
        return real(*arguments)

    monkeypatch.setattr(call, stale_once)
    tk.save(model(1), tmp_path, max_shard_size=24)
    assert_same(tk.load(tmp_path), model(1))
    assert not errors


NO_LOCKS = """
    import errno, fcntl, sys, numpy as np, tensorkeep as tk
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")
    fcntl.flock = flock
    tk.save({f"t{i}": np.full(6, 2, "f4") for i in range(4)}, sys.argv[1], max_shard_size=24)
"""


@posix_only
@pytest.mark.parametrize("change", ["first save", "overwrite", "update"])
def test_with_no_locks_the_writer_that_is_overtaken_raises(tmp_path, monkeypatch, change):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def overtake():
        run_python(NO_LOCKS, tmp_path)
        return np.ones(6, "f4")

    monkeypatch.setattr("fcntl.flock", flock)
    if change != "first save":
        tk.save(model(0), tmp_path, max_shard_size=24)
    tensors = model(1) | {"t2": tk.Lazy("f4", 6, overtake)}
    with pytest.raises(tk.Error, match="Another writer"):
        if change == "update":
            tk.update(tmp_path, tensors)
        else:
            tk.save(tensors, tmp_path, max_shard_size=24)
    assert_same(tk.load(tmp_path), model(2))
    assert len(os.listdir(tmp_path)) == 5
