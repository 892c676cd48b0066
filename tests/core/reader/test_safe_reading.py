"""With no option, a read gives the right values or raises, and what it gives is safe to hold."""

import json
import os
import pickle
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from support import W, assert_same, linux_only, run_python

import tensorkeep as tk
from tensorkeep._core.messages import redacted
from tensorkeep._core.storage import kernel

BIG = np.arange(1, 100_001, dtype="f4")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def damage(file):
    data = bytearray(Path(file).read_bytes())
    data[data.index(BIG[-9:].tobytes())] ^= 1
    Path(file).write_bytes(data)


def one_file():
    return tk.save_tree({"w": BIG, "b": W}, "m", checksums=True).files[0], "m"


def shards():
    return tk.save_tree({"w": BIG, "b": W}, "m", checksums=True, max_shard_size=99).files[0], "m"


def npz():
    np.savez("m.npz", w=BIG, b=W)
    return "m.npz", "m.npz"


READS = {
    "load": tk.load,
    "copies": lambda source: tk.load(source, mode="copy"),
    "item": lambda source: tk.open(source)["w"],
    "raw": lambda source: tk.open(source).raw("w"),
    "slice": lambda source: tk.open(source).sliced("w")[:2],
    "tree": tk.load_tree,
    "restore": lambda source: tk.restore({"w": BIG, "b": W}, source),
    "load_into": lambda source: tk.load_into({"w": BIG * 0, "b": W * 0}, source),
    "copy": lambda source: tk.dumps(tk.open(source), checksums=False),
    "cast": lambda source: tk.save(tk.open(source).cast("bf16"), "out", max_shard_size=99),
    "map": lambda source: tk.load(tk.open(source).map(abs)),
    "merge": lambda source: tk.load(tk.merge({}, source)),
    "combine": lambda source: tk.load(tk.combine(np.add, {"w": BIG, "b": W}, source)),
    "diff": lambda source: tk.diff(source, {"w": BIG}),
    "pickled": lambda source: tk.load(pickle.loads(pickle.dumps(tk.open(source)))),
    "background": lambda source: tk.BackgroundSaver().save(tk.open(source), "out"),
    "delta": lambda source: tk.save_delta(source, "out", base={"w": BIG}),
    "delta's base": lambda source: tk.save_delta({"w": BIG}, "out", base=source),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("make", [one_file, shards, npz])
def test_damage_raises_on_every_path(make, read):
    file, source = make()
    damage(file)
    with pytest.raises(tk.ChecksumError, match=r"'w' is damaged.*verify=False"):
        READS[read](source)


def test_an_unchecked_copy_of_a_damaged_file_does_not_claim_to_be_sound():
    damage(one_file()[0])
    tk.save(tk.merge({}, tk.open("m", verify=False)), "rescued")
    assert (tk.load("rescued")["w"] != BIG).sum() == 1 and tk.verify("rescued").checked == 0
    with pytest.raises(tk.ChecksumError):
        tk.load(tk.open("m", verify=False), verify=True)


def test_a_save_keeps_the_checksums_of_any_source_and_makes_none_of_a_crc():
    one_file(), npz()
    for source, options, count in [
        (tk.open("m").cast("bf16"), {"max_shard_size": 99}, 2),
        (tk.merge({"v": W + 1}, "m"), {}, 3),
        (tk.combine(np.add, "m.npz", "m"), {}, 2),
        (tk.open("m", root="w"), {}, 1),
        (tk.open("m"), {"checksums": False}, 0),
        (tk.open("m.npz"), {}, 0),
    ]:
        files = tk.save(source, f"out-{count}-{len(options)}", **options).files
        assert tk.verify(files[-1]) == tk.Verification([], count)


@pytest.mark.parametrize(
    "load", [tk.load, tk.load_tree, lambda path: tk.load(tk.open(path).select("w"))]
)
def test_what_was_loaded_from_numpy_survives_numpy_writing_it_back(load):
    arrays = load(npz()[0])
    assert not arrays["w"].flags.writeable and arrays["w"].flags.owndata
    np.savez("m.npz", **arrays, extra=W)
    assert_same(np.load("m.npz")["w"], BIG)
    assert not tk.load("m.npz", mode="view")["w"].flags.owndata


def test_what_was_loaded_from_torch_survives_torch_writing_it_back(torch):
    tied = torch.tensor(BIG)
    torch.save({"w": tied, "tied": tied}, "m.pt")
    tensors = tk.load("m.pt", framework="torch")
    torch.save(tensors, "m.pt")
    assert tensors["w"] is tensors["tied"] and torch.load("m.pt")["w"].equal(tied)


def test_a_write_past_numpys_flag_stays_private_and_is_not_undone(small_or_mapped):
    one_file()
    code = """
        import ctypes, tensorkeep as tk
        checkpoint = tk.open("m")
        array = checkpoint["b"]
        assert not array.flags.writeable
        ctypes.memset(array.ctypes.data, 0, array.nbytes)
        tk.dumps(checkpoint.select("w").cast("bf16").map(abs))  # which releases its pages
        print(array.sum())
    """
    assert run_python(code) == "0.0\n" and tk.verify("m").ok


@linux_only
def test_held_loads_never_use_up_the_maps(monkeypatch):
    def maps():
        return Path("/proc/self/maps").read_text().count(os.getcwd())

    tk.save({"w": W}, "small"), tk.save({"w": BIG}, "large")
    held = [tk.load("small")["w"] for _ in range(50)]
    assert maps() == 0
    monkeypatch.setattr(kernel, "_MOST_MAPS", len(kernel._Map.alive) + 20)
    held += [tk.load("large")["w"] for _ in range(50)]
    assert 0 < maps() <= 20 and not held[-1].flags.writeable
    assert_same(held[-1], BIG)


@pytest.mark.parametrize("name", ["upload.safetensors", "folder/model.safetensors"])
def test_json_under_another_name_never_gives_its_neighbours_tensors(name):
    Path("folder").mkdir()
    for file in ("other.safetensors", "folder/other.safetensors"):
        tk.save({"w": W}, file)
    Path(name).write_text('{"weight_map": {"w": "other.safetensors"}}')
    source = name.removesuffix("/model.safetensors")
    assert "is JSON, not weights" in tk.verify(source, format="safetensors").problems[0]


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
def test_a_single_file_beside_an_index_that_does_not_name_it_is_an_error(stem):
    index = tk.save({"a": W, "b": -W}, "m", max_shard_size=24, stem=stem).files[-1]
    tk.save({"a": W * 0}, f"m/{stem}.safetensors")
    with pytest.raises(tk.FormatError, match=r"holds both.*open the other by name"):
        tk.open("m")
    assert_same(tk.load(index), {"a": W, "b": -W})
    Path(index).write_text(json.dumps({"weight_map": {"a": f"{stem}.safetensors"}}))
    assert_same(tk.load("m"), {"a": W * 0})


def test_a_trainers_file_alone_is_no_folders_weights():
    tk.save({"w": W}, "optimizer.safetensors")
    with pytest.raises(FileNotFoundError, match="No checkpoint"):
        tk.open(".")


@pytest.mark.parametrize("second", [W + 1, W + 2])
def test_an_unlisted_tensor_counts_and_two_copies_of_it_must_agree(second):
    tk.save({"a": W, "twice": W + 1}, "1.safetensors")
    tk.save({"b": -W, "twice": second}, "2.safetensors")
    listed = {"a": "1.safetensors", "b": "2.safetensors"}
    index = Path("model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": listed}))
    if second[0, 0] == 2:
        with pytest.raises(tk.FormatError, match=r"different values.*'twice'.*Add the name"):
            tk.open(".")
        index.write_text(json.dumps({"weight_map": listed | {"twice": "2.safetensors"}}))
    assert tk.restore({"a": W, "b": W}, ".", strict=False)[1].unused == ["twice"]
    tk.update(".", {"b": W * 3})
    assert_same(tk.load("."), {"a": W, "b": W * 3, "twice": second})


@pytest.mark.parametrize(
    "url",
    [
        "https://host/m?versionId=3&X-Amz-Signature=SECRET",
        "https://host/m?SECRET",
        "https://host/it's here/m?name='m'&sig=SECRET",
        "https://SECRET@host/m",
        "sftp://SECRET:SECRET@SECRET@host/m",
        "simplecache::ftp://SECRET@host/m",
    ],
)
def test_a_message_hides_a_urls_login_and_query(url):
    message = redacted(f"No file {url!r}, or {url}. Is it there? Look.")
    assert "SECRET" not in message and message.endswith(". Is it there? Look.")


def test_a_folder_with_no_checkpoint_hides_its_login(fsspec):
    fsspec.filesystem("memory").pipe("/user:SECRET@host/empty/notes.txt", b"x")
    with pytest.raises(FileNotFoundError) as caught:
        tk.open("memory://user:SECRET@host/empty")
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize("said", [None, "bytes=0-{last}/{size}", "bytes {start}-{start}/{size}"])
def test_a_206_must_say_that_it_is_the_range_that_was_asked_for(fsspec, aiohttp, said):
    data = tk.dumps({"w": BIG})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            form = said if start else "bytes 0-{last}/{size}"
            self.send_response(206)
            self.send_header("ETag", '"1"')
            if form:
                self.send_header(
                    "Content-Range", form.format(start=start, last=last, size=len(data))
                )
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            with pytest.raises(tk.UnsupportedError, match="ranges that are asked for"):
                tk.load(f"http://127.0.0.1:{server.server_port}/m")
        finally:
            server.shutdown()


def test_a_tilde_is_the_home_folder_unless_that_is_ambiguous(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    tk.save({"w": W}, "~/run", stem="model")
    assert os.listdir() == ["home"] and list(tk.open("~/run")) == ["w"]
    tk.save({"v": W}, "./~/run", stem="model")
    with pytest.raises(ValueError, match="may mean"):
        tk.open("~/run")
