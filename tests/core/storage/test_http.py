"""URLs, against stand-ins that count requests and fail on demand."""

import io
import pickle
import shutil
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import forge
import numpy as np
import pytest
from servers import Google, Hub, Web, google_login, serving, use_as_hub
from support import W, assert_same, run_python

import tensorkeep as tk
from tensorkeep._cli import main

INDEX = "model.safetensors.index.json"
LAYERS = {f"l.{i}": np.full((64, 256), i, "f4") for i in range(100)}


@pytest.fixture
def web(fsspec, aiohttp, monkeypatch):
    monkeypatch.setattr("tensorkeep._core.storage.remote.failures.PAUSES", (0, 0, 0))
    with serving(Web) as server:
        yield server


def put_shards(server, folder, tensors=LAYERS):
    tk.save(tensors, folder, max_shard_size="1400KB", checksums=True)
    server.files.update({file.name: file.read_bytes() for file in folder.iterdir()})
    return f"{server.url}/{INDEX}"


def test_headers_come_side_by_side_and_neighbours_share_a_request(web, tmp_path):
    web.gathers = "-of-", 5
    checkpoint = tk.open(put_shards(web, tmp_path), verify=True)
    assert (len(web.log), web.most_busy) == (7, 5)  # five shards, and the index twice
    web.reset()
    assert_same(tk.load(checkpoint), LAYERS)
    assert len(web.log) <= 20 and web.sent == sum(array.nbytes for array in LAYERS.values())
    web.reset()
    web.delay = 0.05
    tk.load(checkpoint, threads=1)
    assert web.most_busy == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c.select(r"[05]$").rename(("l", "m")),
        lambda c: c.cast("bfloat16"),
        lambda c: c.transpose(""),
        lambda c: c.map(np.negative),
        lambda c: c.concat(list(c), "all", axis=1),
        lambda c: tk.combine(np.add, c, c),
    ],
    ids=["select", "cast", "transpose", "map", "concat", "combine"],
)
@pytest.mark.parametrize("kind", ["shards", "pt", "npz", "deflated"])
def test_any_transform_of_any_format_reads_ahead(web, tmp_path, kind, change):
    url, file = f"{web.url}/m", io.BytesIO()
    if kind == "shards":
        url = put_shards(web, tmp_path)
    elif kind == "pt":
        tensors = {
            n: forge.tensor(forge.storage(a.size, n), a.shape, (256, 1)) for n, a in LAYERS.items()
        }
        file.write(forge.zip_file(tensors, {name: a.tobytes() for name, a in LAYERS.items()}))
    else:
        (np.savez if kind == "npz" else np.savez_compressed)(file, **LAYERS)
    web.files["m"] = file.getvalue()
    checkpoint = tk.open(url)
    data = tk.dumps(change(checkpoint))
    local = tk.open({name: LAYERS[name] for name in checkpoint})
    assert_same(tk.loads(data), tk.load(change(local)))
    assert len(web.log) < 45


def test_a_column_slice_takes_few_requests_or_takes_them_at_once(web):
    array = np.arange(48 * 100_000, dtype="f4").reshape(48, -1)
    web.files["m"] = tk.dumps({"w": array})
    sliced = tk.open(f"{web.url}/m").sliced("w")
    web.reset()
    web.gathers = "m", 9
    assert_same(sliced[:, :100], array[:, :100])
    assert web.sent == 48 * 400 and web.most_busy > 8
    web.reset()
    assert_same(sliced[:2, ::1000], array[:2, ::1000])
    assert len(web.log) <= 2


def test_a_stream_is_read_only_so_far_ahead(web):
    class Stalled(io.RawIOBase):
        def write(self, data):
            if len(data) > 1000:
                raise BrokenPipeError
            return len(data)

    web.files["m"] = tk.dumps({"w": np.zeros(64 << 20, "u1")})
    with pytest.raises(BrokenPipeError):
        tk.save(tk.open(f"{web.url}/m"), Stalled(), threads=2)
    assert web.sent < 17 << 20


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified", "x-goog-generation"])
def test_versions_never_mix_and_no_look_up_is_made(web, validator):
    web.validator, web.files["m"] = validator, tk.dumps({"a": W, "b": -W})
    checkpoint = tk.open(f"{web.url}/m")
    assert_same(checkpoint["a"], W)
    assert len(web.log) == 2
    web.files["m"] = tk.dumps({"a": -W, "b": W})
    with pytest.raises(tk.Error, match="has changed"):
        checkpoint["b"]


@pytest.mark.parametrize("status", [401, 403, 429, 500, 503])
def test_a_failure_is_an_oserror_with_its_status(web, tmp_path, status):
    url = put_shards(web, tmp_path, dict(list(LAYERS.items())[:30]))
    checkpoint = tk.open(url)
    web.always = status
    for faults, work in [
        ([], lambda: tk.open(url)),
        ([None], lambda: tk.open(url)),
        ([], lambda: checkpoint["l.0"]),
    ]:
        web.faults = faults
        with pytest.raises(OSError, match=f"answered {status}") as caught:
            work()
        assert type(caught.value) is (PermissionError if status < 404 else OSError)


@pytest.mark.parametrize("fault", [429, 503])
def test_passing_trouble_is_tried_again(web, fault):
    web.files["m"] = tk.dumps({"w": W})
    web.faults = [fault, fault, None] * 2
    assert_same(tk.load(f"{web.url}/m"), {"w": W})
    web.always = fault
    with pytest.raises(OSError) as caught:
        tk.load(f"{web.url}/m")
    assert len(web.log) == 6 + 4 and not isinstance(caught.value, FileNotFoundError)


def test_secrets_reach_the_server_and_no_message(web, tmp_path, capsys):
    secret = "hunter" + "2"  # so that no traceback shows it as source
    url = put_shards(web, tmp_path)
    assert len(tk.open(f"{url}?sig={secret}")) == 100
    assert all(path.endswith(f"?sig={secret}") for _, path in web.log)
    web.files["junk"] = b"x" * 100
    del web.files["model-00002-of-00005.safetensors"]
    for own in (url, f"{web.url}/junk", f"{web.url}/gone"):
        for hidden in (f"{own}?sig={secret}", own.replace("//", f"//me:{secret}@")):
            for web.always in (None, 403, "drop"):
                with pytest.raises((OSError, tk.Error)) as caught:
                    tk.open(hidden)
                assert secret not in "".join(traceback.format_exception(caught.value))
                assert main(["verify", hidden]) and secret not in "".join(capsys.readouterr())
    assert secret not in repr(tk.SaveResult([f"ftp://me:{secret}@host/m"], 0, {}))


def test_a_server_without_ranges_is_named_and_a_cache_serves_it(web, tmp_path):
    web.serves_ranges, web.files["m"] = False, tk.dumps(LAYERS)
    with pytest.raises(tk.UnsupportedError, match="does not serve the ranges"):
        tk.load(tk.open(f"{web.url}/m"))
    options = {"simplecache": {"cache_storage": str(tmp_path)}}
    assert_same(tk.load(f"simplecache::{web.url}/m", storage_options=options), LAYERS)


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_cache_serves_again_what_has_not_changed(web, tmp_path, cache):
    (tmp_path / "shards").mkdir()
    options = {"storage_options": {cache: {"cache_storage": str(tmp_path / "cache")}}}
    for sign in (1, -1):
        tensors = {name: sign * array for name, array in list(LAYERS.items())[:30]}
        url = f"{cache}::{put_shards(web, tmp_path / 'shards', tensors)}"
        for _ in range(2):
            web.reset()
            assert_same(tk.load(url, **options), tensors)
        assert web.sent < 300_000


def test_an_archive_whose_files_share_a_position_is_read_in_turn(fsspec, tmp_path):
    tensors = {name: np.arange(5e4) + i for i, name in enumerate("abcd")}
    tk.save(tensors, tmp_path / "shards", max_shard_size=100)
    archive = shutil.make_archive(tmp_path / "t", "tar", tmp_path / "shards")
    checkpoints = [tk.open(f"tar://./{INDEX}::{archive}") for _ in range(2)]

    def read(turn):
        assert_same(checkpoints[turn % 2]["abcd"[turn % 4]], tensors["abcd"[turn % 4]])

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(read, range(1000)))


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_download_that_breaks_off_does_not_stay_in_a_cache(web, tmp_path, cache):
    web.files["m"], url = tk.dumps(LAYERS), f"{cache}::{web.url}/m"
    options = {cache: {"cache_storage": str(tmp_path)}}
    assert_same(tk.load(url, storage_options=options), LAYERS)
    max(tmp_path.iterdir(), key=lambda file: file.stat().st_size).unlink()
    web.always = "drop"
    with pytest.raises(OSError) as caught:
        tk.load(url, storage_options=options)
    assert "answered 400" not in str(caught.value)
    web.always = None
    assert_same(tk.load(url, storage_options=options), LAYERS)
    web.reset()
    assert_same(tk.load(url, storage_options=options), LAYERS)
    assert not web.wholes


def test_gcs_takes_names_with_brackets_and_reads_one_generation(gcsfs, monkeypatch):
    with serving(Google) as server:
        options = {"storage_options": google_login(server)}
        url, tensors = "gs://b/run[lr=1]", {"a": W, "b": -W}
        tk.save(tensors, url, max_shard_size=24, **options)
        assert not [path for _, path in server.log if "rewriteTo" in path]
        checkpoint = tk.open(url, **options)
        time.sleep(0.5)  # gcsfs looks a name up in two ways at once, and waits for only one
        server.reset()
        assert_same(tk.load(checkpoint), tensors)
        assert len(server.log) == 2
        tk.save({"a": -W, "b": W}, url, max_shard_size=24, **options)
        assert len(server.files) == 3 and tk.load(url, **options)["b"][1, 2] == 5
        with pytest.raises(tk.Error, match="has changed"):
            checkpoint["a"]
        server.always = 403
        with pytest.raises(PermissionError, match="403"):
            tk.open(url, **options)


def test_a_run_on_gcs_rotates_and_resumes(gcsfs):
    with serving(Google) as server:
        options = {"storage_options": google_login(server)}
        with tk.CheckpointManager("gs://b/run", keep=2, **options) as manager:
            for step in range(3):
                manager.save(step, {"w": W + step})
        manager, state = tk.CheckpointManager("gs://b/run", **options), {"w": 0 * W}
        assert (manager.steps, manager.load_into(state)) == ([1, 2], 2)
    assert_same(state, {"w": W + 2})


def test_gcs_gets_a_save_that_is_running_at_exit_and_a_later_one_is_told_why_not(gcsfs):
    code = """
        import atexit, sys, numpy as np, tensorkeep as tk
        login = {"token": "anon", "endpoint_url": sys.argv[1], "project": "p"}
        def late():
            try:
                tk.save({"w": np.ones(9)}, "gs://b/late", storage_options=login)
            except OSError as error:
                print(error)
        atexit.register(late)
        tk.BackgroundSaver().save({"w": np.ones(9)}, "gs://b/m", storage_options=login)
    """
    with serving(Google) as server:
        server.delay = 0.1
        said = run_python(code, server.url.replace("127.0.0.1", "localhost"))
    assert list(server.files) == ["m"] and "not in an atexit hook" in said
    assert_same(tk.loads(server.files["m"]), {"w": np.ones(9)})


def test_a_sharded_save_to_the_hub_is_one_commit(hub, fsspec, tmp_path, monkeypatch):
    code = """
        import sys, numpy as np, pytest, tensorkeep as tk
        url, tensors = "hf://o/r/unet", {f"t{i}": np.full(100, i, "u1") for i in range(6)}
        for size, count in [(100, 7), (300, 3), (1000, 1), (200, 4)]:
            assert len(tk.save(tensors, url, max_shard_size=size).files) == count
            assert tk.diff(url, tensors).equal
        with pytest.raises(ZeroDivisionError):
            tk.save(tensors | {"z": tk.Lazy("u1", 1, lambda: 1 / 0)}, url, max_shard_size=100)
        checkpoint = tk.open(url)
        tk.update(url, {"t0": tensors["t1"]})
        with pytest.raises(tk.Error, match="has changed"):
            checkpoint["t0"]
        assert checkpoint["t5"][0] == 5 and tk.load(url)["t0"][0] == 1
        tk.save(tensors, "hf://o/r/one.safetensors")
        with pytest.raises(NotADirectoryError):
            tk.save(tensors, "hf://o/r/one.safetensors", max_shard_size=100)
        tk.BackgroundSaver().save(tensors, "hf://o/r/at-exit.safetensors")
    """
    with serving(Hub) as server:
        use_as_hub(server, tmp_path, monkeypatch)
        run_python(code)
    assert len([path for _, path in server.log if "/commit/" in path]) == 7
    assert len(server.files) == 6


@pytest.mark.parametrize("shift", [-4, 4])
def test_an_answer_with_another_range_is_refused(web, shift):
    web.files["m"] = tk.dumps(LAYERS)
    checkpoint = tk.open(f"{web.url}/m")
    web.shift = shift
    with pytest.raises(tk.UnsupportedError, match="cannot be read in parts"):
        checkpoint["l.50"]


def test_a_size_that_a_range_does_not_give_is_asked_for_and_else_refused(web):
    web.files["m"], web.tells_total = tk.dumps(LAYERS), False
    assert_same(tk.open(f"{web.url}/m")["l.50"], LAYERS["l.50"])
    web.tells_length = False
    with pytest.raises(tk.UnsupportedError, match="gives no size"):
        tk.open(f"{web.url}/m")


def test_a_cache_fetches_again_what_has_no_version(web, tmp_path):
    web.validator, options = "X-Unknown", {"simplecache": {"cache_storage": str(tmp_path)}}
    for tensors in ({"w": np.zeros(9)}, {"w": np.ones(9)}):
        web.files["m"] = tk.dumps(tensors)
        assert_same(tk.load(f"simplecache::{web.url}/m", storage_options=options), tensors)


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified"])
def test_a_new_size_or_a_new_version_alone_shows_a_change(web, validator):
    web.files["m"], web.validator = tk.dumps(LAYERS), validator
    checkpoint = tk.open(f"{web.url}/m")
    pickle.loads(pickle.dumps(checkpoint))  # asks whether it is current
    web.files["m"] = web.files["m"][:-1] + (b"!" if validator == "ETag" else b"!!")
    web.reset()
    with pytest.raises(tk.Error, match="has changed"):
        checkpoint["l.50"]
    assert len(web.log) == 1


def test_no_request_asks_for_a_whole_file_and_a_whole_answer_is_not_read(web, monkeypatch):
    web.files["m"] = tk.dumps(LAYERS)
    checkpoint = pickle.loads(pickle.dumps(tk.open(f"{web.url}/m")))
    assert web.wholes == 0
    web.serves_ranges = False
    monkeypatch.setattr("tensorkeep._core.storage.remote.http.drain", None)
    with pytest.raises(tk.UnsupportedError, match="cannot be read in parts"):
        checkpoint["l.50"]


@pytest.mark.parametrize("cast", [False, True])
def test_small_tensors_of_one_job_share_a_request_whatever_is_done_to_them(web, cast):
    small = {f"s.{i:02}": np.full((8, 8), i, "f4") for i in range(40)}
    web.files["m"] = tk.dumps(LAYERS | small)
    source = tk.open(f"{web.url}/m").select(r"s\..[02468]")
    web.reset()
    assert len(tk.load(source.cast("f2") if cast else source)) == 20 and len(web.log) == 1
