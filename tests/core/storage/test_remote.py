import gc
import http.server
import pickle
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import forge
import numpy as np
import pytest
from real_stores import running
from support import W, assert_same, run_python

import tensorkeep as tk

BIG = np.arange(3_000_000, dtype="f4").reshape(3000, 1000)


@pytest.fixture(scope="module")
def s3_options(s3fs, moto):
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "{port}"]
    with running(command, None) as host:
        options = {"endpoint_url": f"http://{host}", "key": "test", "secret": "test"}
        s3fs.S3FileSystem(**options).mkdir("bucket")
        yield options


@pytest.fixture(params=["s3", "memory"])
def store(request, fsspec, s3fs):
    """A fresh folder's URL, with brackets that a glob would misread; its options; its listing."""
    options = request.getfixturevalue("s3_options") if request.param == "s3" else {}
    url = f"{request.param}://bucket/{uuid.uuid4().hex} [v1]"
    fs, folder = fsspec.core.url_to_fs(url, **options)

    def listing():
        fs.invalidate_cache()
        return sorted(path.rpartition("/")[2] for path in fs.ls(folder, detail=False))

    return url, {"storage_options": options}, listing


def test_a_file_round_trips_and_pickles(store, mode):
    url, options, listing = store
    tensors = {"w": W, "big": BIG, "tied": W}
    assert tk.save(tensors, f"{url}/m.safetensors", checksums=True, **options).files == [
        f"{url}/m.safetensors"
    ]
    tk.set_metadata(f"{url}/m.safetensors", {"a": "1"}, **options)
    checkpoint = pickle.loads(pickle.dumps(tk.open(url, mode=mode, verify=True, **options)))
    assert_same(tk.load(checkpoint), tensors)
    assert checkpoint.metadata == {"a": "1"} and listing() == ["m.safetensors"]


def test_a_folder_reshards_onto_itself(store):
    url, options, listing = store
    tensors = {f"t{i}": W + i for i in range(4)}
    with tk.Writer(url, max_shard_size=24, **options) as writer:
        for name, array in tensors.items():
            writer.add(name, array)
    for size in (24, 48, 1000, 48):
        with ThreadPoolExecutor(2) as executor:
            result = tk.save(
                tk.open(url, **options), url, max_shard_size=size, executor=executor, **options
            )
        assert listing() == [file.rpartition("/")[2] for file in result.files]
        assert_same(tk.load(url, **options), tensors)


@pytest.mark.parametrize("size", [None, "1MB"])
def test_a_failed_upload_keeps_the_old_checkpoint(store, size):
    url, options, listing = store
    dest = url if size else f"{url}/m.safetensors"
    tk.save({"a": BIG, "w": W}, dest, max_shard_size=size, **options)
    before = listing()
    with pytest.raises(ZeroDivisionError):
        tk.save(
            {"a": -BIG, "z": tk.Lazy("float32", (), lambda: 1 / 0)},
            dest,
            max_shard_size=size,
            **options,
        )
    gc.collect()
    assert listing() == before
    assert_same(tk.load(dest, **options), {"a": BIG, "w": W})


def test_a_file_replaced_while_open_is_an_error_never_a_mix(store):
    url, options, _ = store
    tk.save({"w": W}, f"{url}/m", **options)
    checkpoint = tk.open(f"{url}/m", **options)
    tk.save({"w": -W}, f"{url}/m", **options)
    with pytest.raises(tk.Error, match="has changed"):
        checkpoint["w"]
    with pytest.raises(FileNotFoundError, match="absent"):
        tk.open(f"{url}/absent", **options)


def test_only_the_ranges_asked_for_are_fetched(s3_options, s3fs, monkeypatch):
    tk.save({"w": W, "big": BIG}, "s3://bucket/ranges", storage_options=s3_options)
    fetched, call = [], s3fs.S3FileSystem._call_s3

    async def counting(self, method, *args, **kwargs):
        response = await call(self, method, *args, **kwargs)
        fetched.extend([response["ContentLength"]] if method == "get_object" else [])
        return response

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counting)
    checkpoint = tk.open("s3://bucket/ranges", storage_options=s3_options)
    assert fetched == [65536]
    assert_same(checkpoint["w"], W)
    assert_same(checkpoint.sliced("big")[5:7], BIG[5:7])
    assert fetched == [65536, 24, 8000]


@pytest.mark.parametrize(
    ("fault", "error"), [("empty", tk.FormatError), ("no ranges", tk.UnsupportedError)]
)
def test_a_bad_http_server_gives_an_error_never_wrong_values(fsspec, s3fs, fault, error):
    data = tk.dumps({"big": BIG[:100]})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first, last = map(int, self.headers.get("Range", f"bytes=0-{len(data)}")[6:].split("-"))
            ranged = "Range" in self.headers and fault == "empty"
            body = data[first : last + 1][: max(0, 1000 - first)] if ranged else data
            self.send_response(206 if ranged else 200)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            checkpoint = tk.open(f"http://127.0.0.1:{server.server_port}/m")
            with pytest.raises(error):
                checkpoint["big"]
        finally:
            server.shutdown()


@pytest.fixture
def s3_calls(s3fs, monkeypatch):
    """Each call's name, and how many were under way when it began."""
    calls, busy, call = [], [], s3fs.S3FileSystem._call_s3

    async def noting(self, method, *args, **kwargs):
        busy.append(method)
        calls.append((method, busy.count(method)))
        try:
            return await call(self, method, *args, **kwargs)
        finally:
            busy.remove(method)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", noting)
    return calls


@pytest.mark.parametrize("size", [None, "25MB"])
def test_a_first_save_uploads_side_by_side_and_copies_nothing(s3_options, s3_calls, size):
    made = []
    lazy = tk.Lazy("float32", W.shape, lambda: made.append(1) or W)
    tensors = {name: BIG + i for i, name in enumerate("abcd")}
    url, options = f"s3://bucket/{uuid.uuid4().hex}", {"storage_options": s3_options}
    tk.save(tensors | {"z": lazy}, url, max_shard_size=size, checksums=True, **options)
    assert max(busy for method, busy in s3_calls if method == "upload_part") > 1
    assert made == [1] and not [method for method, _ in s3_calls if "copy" in method]
    assert_same(tk.load(url, verify=True, **options), tensors | {"z": W})


def test_a_cached_listing_never_answers(s3_options, s3fs):
    url, options = "s3://bucket/listed/m", {"storage_options": s3_options}
    tk.save({"w": W}, url, **options)
    tk.open("s3://bucket/listed", **options)
    s3fs.S3FileSystem(**s3_options, skip_instance_cache=True).pipe(url, tk.dumps({"big": BIG[0]}))
    assert list(tk.open(url, **options)) == ["big"]


def test_a_file_and_a_folder_cannot_share_a_url(store):
    url, options, _ = store
    tk.save({"w": W}, f"{url}/file", **options)
    tk.save({"w": W}, f"{url}/folder", max_shard_size=1, **options)
    with pytest.raises(NotADirectoryError, match="shards need a folder"):
        tk.save({"w": -W}, f"{url}/file", max_shard_size=1, **options)
    with pytest.raises(IsADirectoryError, match="max_shard_size"):
        tk.save({"w": -W}, f"{url}/folder", **options)


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
@pytest.mark.parametrize("size", [None, 24])
def test_through_a_cache_a_load_gives_the_last_save(s3_options, tmp_path, cache, size):
    url = f"s3://bucket/{uuid.uuid4().hex}"
    cached = {"storage_options": {"s3": s3_options, cache: {"cache_storage": str(tmp_path)}}}
    for i, prefix in enumerate([f"{cache}::", f"{cache}::", ""]):
        tensors = {"a": W + i, "b": W - i - 1}
        tk.save(
            tensors,
            prefix + url,
            max_shard_size=size,
            **cached if prefix else {"storage_options": s3_options},
        )
        assert_same(tk.load(f"{cache}::{url}", **cached), tensors)


def test_a_store_that_does_not_say_is_asked_once_for_a_load(fsspec, monkeypatch):
    url, tensors = f"memory://{uuid.uuid4().hex}", {str(i): BIG + i for i in range(3)}
    tk.save(tensors, url)
    checkpoint, system = tk.open(url), type(fsspec.filesystem("memory"))
    asked, info = [], system.info
    monkeypatch.setattr(system, "info", lambda *args: asked.append(1) or info(*args))
    assert_same(tk.load(checkpoint), tensors)
    assert asked == [1]


def test_file_urls_chained_urls_and_remote_pytorch_files(fsspec, path):
    tk.save({"w": W}, path.as_uri())
    assert_same(tk.load(path.as_uri()), {"w": W})
    inner = forge.zip_file(
        {"w": forge.tensor(forge.storage(6), (2, 3), (3, 1))}, {"0": W.tobytes()}
    )
    path.write_bytes(forge.zipped({"inner.pt": inner}))
    assert_same(tk.load(f"zip://inner.pt::{path.as_uri()}"), {"w": W})


def test_a_slice_of_a_model_on_the_hub(fsspec, published):
    local = tk.open(published("distilbert/distilgpt2"))
    remote = tk.open("hf://distilbert/distilgpt2")
    assert dict(remote.infos) == dict(local.infos)
    assert_same(
        remote.sliced("transformer.wte.weight")[100:102], local["transformer.wte.weight"][100:102]
    )


def test_without_fsspec_a_url_says_what_to_install():
    code = """
        import sys, tensorkeep as tk
        sys.modules["fsspec"] = None
        try:
            tk.open("memory://a")
        except ImportError as error:
            print(error)
    """
    assert "extra `remote`" in run_python(code)
