"""What is sent to a store, and that a read survives a bad server."""

import gzip
import io
import json
import threading
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from servers import Google, Hub, Web, google_login, serving, use_as_hub
from support import W, assert_same, linux_only, posix_only, run_python

import tensorkeep as tk
from tensorkeep._core import crew

BIG = {"w": np.arange(3_000_000, dtype="f4")}


@pytest.fixture
def web(fsspec, aiohttp, monkeypatch):
    monkeypatch.setattr("tensorkeep._core.storage.remote.failures.PAUSES", (0, 0))
    with serving(Web) as server:
        server.files["bucket/m"] = tk.dumps(BIG)
        yield server


def s3_options(server, **more):
    return {"key": "k", "secret": "s", "endpoint_url": server.url, **more}


@pytest.fixture(params=["http", "s3"])
def route(request, web):
    """A URL and its options. As S3, the stand-in can only give files."""
    if request.param == "http":
        return f"{web.url}/bucket/m", {}
    request.getfixturevalue("s3fs")
    quick = {"read_timeout": 0.3, "retries": {"max_attempts": 0}}
    return "s3://bucket/m", s3_options(web, config_kwargs=quick)


def test_the_aiohttp_that_mixes_up_requests_is_refused(web, route, monkeypatch):
    monkeypatch.setattr("aiohttp.__version__", "3.9.0")
    web.reset()
    with pytest.raises(ImportError, match=r"aiohttp 3\.9\.1 or later, not 3\.9\.0"):
        tk.open(route[0], storage_options=route[1])
    assert not web.log


def test_short_and_broken_answers_are_continued(web, route):
    checkpoint = tk.open(route[0], storage_options=route[1])
    web.reset()
    web.faults = ["drop"] * 9
    assert_same(tk.load(checkpoint), BIG)
    web.longest = 1_500_001
    assert_same(tk.load(route[0], storage_options=route[1]), BIG)


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_busy_server_is_asked_again(web, route, status):
    web.faults = [status] * 2
    checkpoint = tk.open(route[0], storage_options=route[1])
    web.faults = [status] * 2
    assert_same(checkpoint.sliced("w")[-9:], BIG["w"][-9:])
    web.always = status
    with pytest.raises(OSError, match=f"answered {status}"):
        checkpoint.sliced("w")[-9:]


def test_a_change_between_two_parts_of_one_answer_is_seen(web, route):
    checkpoint = tk.open(route[0], storage_options=route[1])
    web.longest = 1000

    class Replacing(list):
        def append(self, request):
            if len(self) == 1:
                web.files["bucket/m"] = tk.dumps({"w": -BIG["w"]})
            super().append(request)

    web.log = Replacing()
    with pytest.raises(tk.Error, match="has changed"):
        checkpoint.sliced("w")[:1000]


@pytest.mark.parametrize("fault", ["stall", "silence"])
def test_a_stall_times_out(web, route, fault, monkeypatch):
    checkpoint = tk.open(route[0], storage_options=route[1])
    monkeypatch.setattr("tensorkeep._core.storage.remote.failures.STALL_SECONDS", 0.3)
    monkeypatch.setattr("tensorkeep._core.storage.remote.failures.REQUEST_SECONDS", 1)
    web.faults = [fault]
    assert_same(checkpoint.sliced("w")[-9:], BIG["w"][-9:])
    web.always = fault
    with pytest.raises(TimeoutError, match="stopped answering"):
        checkpoint.sliced("w")[-9:]


# With stalls that last for ever, a thread that is not woken hangs the process.
INTERRUPTED = """
    import json, os, signal, sys, threading, time, tensorkeep as tk
    from tensorkeep._core.storage.remote import failures
    failures.STALL_SECONDS = failures.REQUEST_SECONDS = 1e6
    failures.PAUSES = (1e6,)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(60)
    checkpoint = tk.open(sys.argv[1], storage_options=json.loads(sys.argv[2]))
    for work in (tk.load, tk.dumps, lambda own: tk.load(own.map(abs))):
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            work(checkpoint)
        except KeyboardInterrupt:
            print([thread.name for thread in threading.enumerate()].count("tensorkeep"))
"""


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stall", "silence", 503])
def test_ctrl_c_ends_a_stalled_download_and_leaves_no_thread(web, route, fault):
    url, options = route
    if "config_kwargs" in options:
        options["config_kwargs"] = {"read_timeout": 1e6, "retries": {"max_attempts": 0}}
    web.faults, web.always = [None], fault
    assert run_python(INTERRUPTED, url, json.dumps(options)).split() == ["0"] * 3


@pytest.mark.parametrize("fault", ["stall", "silence", 503])
@pytest.mark.parametrize("threads", [1, None])
def test_progress_is_called_while_a_server_stalls_so_that_it_can_cancel(
    web, route, fault, threads, monkeypatch
):
    checkpoint = tk.open(route[0], storage_options=route[1], threads=threads)
    monkeypatch.setattr("tensorkeep._core.storage.remote.failures.PAUSES", (60,))
    web.always, calls, cancel = fault, [], InterruptedError()

    def report(done, total):
        calls.append(done)
        if len(calls) == 5:
            raise cancel

    for work in (tk.load, partial(tk.save, dest=io.BytesIO())):
        calls.clear()
        with pytest.raises(InterruptedError) as caught:
            work(checkpoint, progress=report)
        assert caught.value is cancel and max(calls) < 1000
    assert "tensorkeep" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "100"},
        {"Retry-After": "Fri, 01 Jan 2021 00:01:40 GMT", "Date": "Fri, 01 Jan 2021 00:00:00 GMT"},
        {"RateLimit": '"resolvers";r=0;t=99'},
    ],
)
def test_a_read_waits_as_long_as_the_server_asks(web, headers, monkeypatch):
    class Busy(Web):
        send_response = Web.send_response_only  # which adds no date

        def answer(self, path, files):
            super().answer(path, web.files) if pauses else self.reply(429, headers=headers)

    monkeypatch.setattr(crew, "pause", (pauses := []).append)
    with serving(Busy) as server:
        assert_same(tk.load(f"{server.url}/bucket/m"), BIG)
    assert pauses == [100]


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"ETag": '"1"', "Content-Encoding": "gzip"}, "compressed"),
        ({"ETag": 'W/"1"'}, "no strong ETag"),
        ({}, "no strong ETag"),
        ({"ETag": 'W/"1"', "Last-Modified": "Fri, 01 Jan 2021 00:00:00 GMT"}, None),
    ],
)
def test_ranges_that_cannot_be_joined_give_way_to_one_download(web, headers, cause):
    data = web.files["bucket/m"]
    data = gzip.compress(data, 1) if "Content-Encoding" in headers else data

    class Odd(Web):
        def answer(self, path, files):
            self.ranged(data, headers)

    with serving(Odd) as server:
        assert_same(tk.load(f"{server.url}/m"), BIG)
        assert server.wholes == bool(cause)
        with pytest.raises(tk.UnsupportedError, match=cause) if cause else nullcontext():
            assert tk.open(f"{server.url}/m")["w"][-1] == BIG["w"][-1]


def test_s3_opens_with_one_request_for_each_file(web, s3fs, tmp_path):
    tensors = {f"t{i}": W + i for i in range(40)}
    tk.save(tensors, tmp_path, max_shard_size=24)
    web.files |= {f"bucket/{file.name}": file.read_bytes() for file in tmp_path.iterdir()}
    options = s3_options(web, client_kwargs={"region_name": "us-east-1"})
    checkpoint = tk.open("s3://bucket/model.safetensors.index.json", storage_options=options)
    assert [method for method, _ in web.log] == ["GET"] * 41 + ["HEAD"]  # which checks the index
    assert_same(tk.load(checkpoint), tensors)


def test_requester_pays_goes_with_every_request(web, s3fs):
    options = {"storage_options": s3_options(web, requester_pays=True)}
    assert_same(tk.load("s3://bucket/m", **options), BIG)
    tk.save({"w": W}, "s3://bucket/m", **options)
    assert {method for method, _ in web.log} == {"HEAD", "GET", "PUT"}
    assert {own["x-amz-request-payer"] for own in web.headers} == {"requester"}


def test_s3_goes_through_the_environments_proxy(web, s3fs, monkeypatch):
    with serving(Web) as proxy:
        proxy.files = web.files
        for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:pw@"))
        assert_same(tk.load("s3://bucket/m", storage_options=s3_options(web)), BIG)
        assert not web.log and proxy.headers[0]["Proxy-Authorization"] == "Basic bWU6cHc="


def test_headers_and_logins_reach_the_server_and_not_the_host_that_it_redirects_to(web):
    class Redirecting(Web):
        def answer(self, path, files):
            self.reply(302, headers={"Location": web.url + path})

    login = {"headers": {"Authorization": "Bearer t", "X-Key": "t"}}
    for options in (login, {"client_kwargs": login}):
        with serving(Redirecting) as front:
            assert_same(tk.load(f"{front.url}/bucket/m", storage_options=options), BIG)
            assert [own["Authorization"] for own in front.headers] == ["Bearer t"]
            assert not any("Authorization" in own or "X-Key" in own for own in web.headers)
    web.reset()
    assert_same(tk.load(web.url.replace("//", "//me:pw@") + "/bucket/m"), BIG)
    assert {own["Authorization"] for own in web.headers} == {"Basic bWU6cHc="}


@pytest.fixture
def on_hub(hub, web, tmp_path, monkeypatch):
    with serving(Hub) as server:
        server.files["m"], server.storage = web.files["bucket/m"], web
        use_as_hub(server, tmp_path, monkeypatch)
        yield server


@pytest.mark.parametrize("name", ["o/r", "o/renamed"])
@pytest.mark.parametrize("client", ["default", "the program's own"])
def test_the_hub_resolves_each_file_once_until_its_link_expires(on_hub, web, client, name):
    code = """
        import sys, huggingface_hub as hub, numpy as np, tensorkeep as tk
        if sys.argv[1] != "default":
            hub.set_client_factory(lambda: hub.utils._http.default_client_factory())
        checkpoint = tk.open(f"hf://{sys.argv[2]}/m")
        for _ in range(2):
            assert (checkpoint["w"] == np.arange(3_000_000)).all()
    """
    web.faults = [None] * 5 + [403]
    run_python(code, client, name)
    requests = zip(on_hub.log, on_hub.headers, strict=True)
    resolves = [own for (_, path), own in requests if "/r/resolve/" in path]
    assert [own["Authorization"] for own in resolves] == ["Bearer stand-in"] * 2
    assert len(web.log) > 6 and not any("Authorization" in own for own in web.headers)


def test_the_hubs_cache_serves_the_same_version_and_serves_offline(on_hub, web, monkeypatch):
    load = "import tensorkeep as tk; print(tk.load('hf://o/r/m')['w'][-1])"
    run_python("import huggingface_hub as hub; hub.hf_hub_download('o/r', 'm')")
    web.reset()
    assert float(run_python(load)) == BIG["w"][-1] and not web.log
    on_hub.files["m"] = tk.dumps({"w": -BIG["w"]})
    assert float(run_python(load)) == -BIG["w"][-1]
    on_hub.reset()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    refused = """
        import pytest, tensorkeep as tk
        checkpoint = tk.open("hf://o/r@main/m")
        for work in (checkpoint.dequantize, lambda: tk.save(checkpoint, "hf://o/r/m")):
            with pytest.raises(OSError, match="(?i)offline"):  # its config was never asked for
                work()
    """
    assert float(run_python(load)) == BIG["w"][-1] and not run_python(refused) and not on_hub.log


def test_a_zonal_bucket_refuses_an_overwrite_before_anything_changes(gcsfs, monkeypatch):
    async def is_zonal(self, bucket):
        return True

    monkeypatch.setattr(gcsfs.GCSFileSystem, "_is_zonal_bucket", is_zonal)
    with serving(Google) as server:
        options = {"storage_options": google_login(server)}
        for url, size in (("gs://b/shards", 24), ("gs://b/one.safetensors", None)):
            tk.save({"a": W, "b": -W}, url, max_shard_size=size, **options)
            before = dict(server.files)
            with pytest.raises(OSError, match="new name"):
                tk.save({"a": W + 1, "b": W}, url, max_shard_size=size, **options)
            assert server.files == before
            assert_same(tk.load(url, **options), {"a": W, "b": -W})
        with tk.CheckpointManager("gs://b/run", keep=1, **options) as manager:
            for step in range(2):
                manager.save(step, {"w": W + step})
        assert_same(tk.load(manager.path(1), **options), {"w": W + 1})


@pytest.mark.parametrize("exists", [False, True])
def test_an_upload_to_gcs_leaves_another_writers_file_alone(gcsfs, exists):
    theirs = tk.dumps({"theirs": W})

    class Raced(Google):
        def answer(self, path, files):
            if "ifGenerationMatch" in self.query and self.server.races:
                for journal in [name for name in files if "/.tensorkeep-" in name]:
                    files.pop(journal, None)  # as a writer that takes over does
                files[self.server.races] = theirs
            return super().answer(path, files)

    with serving(Raced) as server:
        login = google_login(server) | {"consistency": "size"}
        url, options, server.races = "gs://b/é [1]+", {"storage_options": login}, None
        if exists:
            tk.save({"w": W}, f"{url}/m", **options)
            tk.update(f"{url}/m", {"w": -W}, **options)
            assert_same(tk.load(f"{url}/m", **options), {"w": -W})
        server.races = name = "é [1]+/" + ("m" if exists else "model-00001-of-00002.safetensors")
        with pytest.raises(tk.Error, match="Another writer"):
            if exists:
                tk.update(f"{url}/m", {"w": W}, **options)
            tk.save({"a": W, "b": -W}, url, max_shard_size=24, **options)
        assert server.files[name] == theirs


def test_a_gcsfs_that_would_ignore_versions_is_refused(gcsfs, monkeypatch):
    monkeypatch.setattr(gcsfs, "__version__", "2026.8.0")
    with serving(Google) as server, pytest.raises(ImportError, match=r"gcsfs 2026\.10 or later"):
        tk.open("gs://b/m", storage_options={"token": "anon", "endpoint_url": server.url})


@pytest.mark.parametrize("has_parts", [True, False])
def test_an_upload_to_gcs_goes_in_parts(gcsfs, has_parts):
    tensors = {name: BIG["w"] + i for i, name in enumerate("ab")}
    with serving(Google) as server:
        options = {"storage_options": google_login(server)}
        server.has_parts, server.gathers = has_parts, ("partNumber", 3)
        tk.save(tensors, "gs://b/run [1]/m", checksums=True, **options)
        assert len([path for _, path in server.log if "partNumber" in path]) == 5 * has_parts
        assert server.most_busy > 2 or not has_parts
        with pytest.raises(ZeroDivisionError):
            failing = tensors | {"z": tk.Lazy("u1", 1, lambda: 1 / 0)}
            tk.save(failing, "gs://b/run [1]/m", **options)
        assert_same(tk.load("gs://b/run [1]/m", verify=True, **options), tensors)
        assert not server.parts


@linux_only
def test_connections_are_reused(web):
    code = """
        import gc, os, sys, threading, tensorkeep as tk
        tk.load(sys.argv[1])
        gc.collect()
        gc.disable()
        def state():
            return len(os.listdir("/proc/self/fd")), threading.active_count()
        before = state()
        for _ in range(5):
            tk.load(sys.argv[1], threads=1)
        print(state() == before)
    """
    assert run_python(code, f"{web.url}/bucket/m").split() == ["True"]


def test_another_packages_file_system_may_stand_for_a_known_protocol(fsspec):
    from fsspec.asyn import AsyncFileSystem

    data = tk.dumps(BIG)

    class Other(AsyncFileSystem):
        protocol = ("other", "abfs")

        async def _info(self, path):
            return {"type": "file", "size": len(data)}

        async def _cat_file(self, path, start, end):
            return data[start:end]

    fsspec.register_implementation("other", Other, clobber=True)
    assert_same(tk.load("other://bucket/m"), BIG)
