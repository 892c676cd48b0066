import gc
import http.server
import pickle
import socket
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import forge
import numpy as np
import pytest
from support import W, assert_same, run_python

import tensorkeep as tk

BIG = np.arange(3_000_000, dtype="f4").reshape(3000, 1000)


@pytest.fixture(scope="module")
def s3_options(s3fs, moto):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
            s3fs.S3FileSystem(**options).mkdir("bucket")
            yield options
        finally:
            server.terminate()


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
    assert fetched == [512]
    assert_same(checkpoint["w"], W)
    assert_same(checkpoint.sliced("big")[5:7], BIG[5:7])
    assert fetched == [512, 24, 8000]


@pytest.mark.parametrize(
    ("fault", "error"), [("short", tk.FormatError), ("no ranges", tk.UnsupportedError)]
)
def test_a_bad_http_server_gives_an_error_never_wrong_values(fsspec, s3fs, fault, error):
    data = tk.dumps({"big": BIG[:10]})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first, last = map(int, self.headers.get("Range", f"bytes=0-{len(data)}")[6:].split("-"))
            ranged = "Range" in self.headers and fault == "short"
            body = data[first : last + 1][:1000] if ranged else data
            self.send_response(206 if ranged else 200)
            self.send_header("Content-Length", str(len(body)))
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
