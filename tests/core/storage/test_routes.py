"""The two routes of reading a store: when each is taken, and that both survive a bad server."""

import json
import socket
import threading
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from servers import Google, Hub, Web, serving
from support import W, assert_same, linux_only, posix_only, run_python

import tensorkeep as tk
from tensorkeep._core import crew
from tensorkeep._core.crew import AbandonedError

BIG = {"w": np.arange(3_000_000, dtype="f4")}


@pytest.fixture
def web(fsspec, aiohttp, urllib3, monkeypatch):
    monkeypatch.setattr("tensorkeep._core.storage.remote.failures.PAUSES", (0, 0))
    with serving(Web) as server:
        server.files["bucket/m"] = tk.dumps(BIG)
        yield server


def s3_options(server, **more):
    return {"key": "k", "secret": "s", "endpoint_url": server.url, **more}


@pytest.fixture(params=["http", "http by aiohttp", "s3", "s3 by s3fs"])
def route(request, web, s3fs):
    """A URL and its options. As S3, the stand-in can only give files."""
    if request.param.startswith("http"):
        return f"{web.url}/bucket/m", {"ssl": False} if "by" in request.param else {}
    more = {"config_kwargs": {"read_timeout": 0.3, "retries": {"max_attempts": 0}}}
    return "s3://bucket/m", s3_options(web, **more if "by" in request.param else {})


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
    web.faults, web.always = [None] * (2 if "config_kwargs" in options else 1), fault
    assert run_python(INTERRUPTED, url, json.dumps(options)).split() == ["0"] * 3


def test_a_tls_handshake_that_stalls_is_given_up_too(urllib3, fsspec, monkeypatch):
    from tensorkeep._core.storage.remote import sockets

    monkeypatch.setattr(sockets, "_CONNECT_SECONDS", 60)
    errors = []

    def work(job):
        if threading.current_thread() is threading.main_thread():
            connections.append(listener.accept()[0])
            connections[0].recv(1)
            raise KeyboardInterrupt
        try:
            sockets.Sockets(False).request("GET", url, {}, np.empty(1, "u1"))
        except Exception as error:
            errors.append((type(error), str(error.__context__)))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, connections = f"https://127.0.0.1:{listener.getsockname()[1]}/", []
        with pytest.raises(KeyboardInterrupt):
            crew.run(work, [0, 1], 2)
        connections[0].close()
    assert errors[0][0] is AbandonedError and "timed out" not in errors[0][1]


def test_s3_is_signed_with_version_4_and_opens_with_one_request_for_each_file(web, s3fs, tmp_path):
    tensors = {f"t{i}": W + i for i in range(40)}
    tk.save(tensors, tmp_path, max_shard_size=24)
    web.files |= {f"bucket/{file.name}": file.read_bytes() for file in tmp_path.iterdir()}
    options = s3_options(web, client_kwargs={"region_name": "us-east-1"})
    checkpoint = tk.open("s3://bucket/model.safetensors.index.json", storage_options=options)
    assert [method for method, _ in web.log] == ["GET"] * 42
    assert all("X-Amz-Signature" in parse_qs(urlsplit(path).query) for _, path in web.log)
    assert_same(tk.load(checkpoint), tensors)


def test_a_refused_first_request_goes_to_the_stores_own_client(web, s3fs):
    web.faults = [400, None, 400]
    assert_same(tk.load("s3://bucket/m", storage_options=s3_options(web)), BIG)
    assert ["Authorization" in own for own in web.headers[:5]] == [False, True, False, True, True]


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
        assert not any("Authorization" in own for own in proxy.headers)


def test_headers_and_logins_reach_the_server_and_not_the_host_that_it_redirects_to(web):
    class Redirecting(Web):
        def answer(self, path, files):
            self.reply(302, headers={"Location": web.url + path})

    with serving(Redirecting) as front:
        options = {"headers": {"Authorization": "Bearer t"}}
        assert_same(tk.load(f"{front.url}/bucket/m", storage_options=options), BIG)
        assert [own["Authorization"] for own in front.headers] == ["Bearer t"]
        assert not any("Authorization" in own for own in web.headers)
    web.reset()
    assert_same(tk.load(web.url.replace("//", "//me:pw@") + "/bucket/m"), BIG)
    assert {own["Authorization"] for own in web.headers} == {"Basic bWU6cHc="}


@pytest.mark.parametrize("client", ["default", "the program's own"])
def test_the_hub_resolves_each_file_once_until_its_link_expires(
    hub, web, tmp_path, monkeypatch, client
):
    code = """
        import sys, huggingface_hub as hub, numpy as np, tensorkeep as tk
        if sys.argv[1] != "default":
            hub.set_client_factory(lambda: hub.utils._http.default_client_factory())
        checkpoint = tk.open("hf://o/r/m")
        for _ in range(2):
            assert (checkpoint["w"] == np.arange(3_000_000)).all()
    """
    with serving(Hub) as server:
        server.files["m"], server.storage = web.files["bucket/m"], web
        web.faults = [None] * 5 + [403]
        settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "stand-in"}
        for key, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": "1"}).items():
            monkeypatch.setenv(key, value)
        run_python(code, client)
    resolves = [
        own
        for (_, path), own in zip(server.log, server.headers, strict=True)
        if "/resolve/" in path
    ]
    assert [own["Authorization"] for own in resolves] == ["Bearer stand-in"] * 2
    assert len(web.log) > 6 and not any("Authorization" in own for own in web.headers)


@pytest.mark.parametrize("has_parts", [True, False])
def test_an_upload_to_gcs_goes_in_parts(gcsfs, has_parts):
    tensors = {name: BIG["w"] + i for i, name in enumerate("ab")}
    with serving(Google) as server:
        options = {"storage_options": {"token": "anon", "endpoint_url": server.url, "project": "p"}}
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
def test_connections_are_reused_and_close_with_the_checkpoint(web):
    code = """
        import gc, os, sys, threading, tensorkeep as tk
        tk.load(sys.argv[1])
        gc.collect()
        gc.disable()
        def state():
            return len(os.listdir("/proc/self/fd")), threading.active_count()
        before = state()
        checkpoint = tk.open(sys.argv[1], threads=1)
        tk.load(checkpoint)
        print(state()[0] - before[0])
        tk.load(checkpoint, threads=8)
        del checkpoint
        print(state() == before)
    """
    assert run_python(code, f"{web.url}/bucket/m").split() == ["1", "True"]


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
