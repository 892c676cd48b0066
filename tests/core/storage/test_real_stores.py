"""One suite on MinIO and Azurite, which check signatures."""

import asyncio
import json
import pickle
import signal
import ssl
import subprocess
import sys
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import real_stores
from support import W, assert_same, linux_only, peak_mib, run_python

import tensorkeep as tk
from tensorkeep._core.storage.locating import locate

pytestmark = [linux_only, pytest.mark.slow]
BIG = np.arange(3_000_000, dtype="f4").reshape(3000, 1000)


@pytest.fixture(scope="module", params=["s3", "az"])
def server(request, extras, fsspec, tmp_path_factory):
    start = {"s3": real_stores.minio, "az": real_stores.azurite}[request.param]
    with start(extras, tmp_path_factory.mktemp("store")) as login:
        fsspec.filesystem(request.param, **login()).mkdir("bucket")
        yield request.param, login


@pytest.fixture
def store(server, fsspec):
    scheme, login = server
    url = f"{scheme}://bucket/{uuid.uuid4().hex} [é+1]"
    fs, folder = fsspec.core.url_to_fs(url, **login(), skip_instance_cache=True)

    def listing():
        fs.invalidate_cache()
        return sorted(path.rpartition("/")[2] for path in fs.find(folder))

    def options(*secret):
        return {"storage_options": login(*secret)}

    return SimpleNamespace(url=url, options=options(), login=options, listing=listing, fs=fs)


def test_save_read_slice_and_pickle(store):
    tensors = {"w": W, "big": BIG, "tied": W}
    tk.save(tensors, f"{store.url}/m.safetensors", checksums=True, **store.options)
    checkpoint = pickle.loads(pickle.dumps(tk.open(store.url, verify=True, **store.options)))
    assert_same(tk.load(checkpoint), tensors)
    assert_same(checkpoint.sliced("big")[5:900, ::-7], BIG[5:900, ::-7])
    assert_same(tk.load(checkpoint.partition(1, 3, {"big": 1}))["big"], BIG[:, 334:668])


def test_shards_are_replaced_and_updated(store):
    tensors = {f"t{i}": W + i for i in range(4)}
    for size in (24, 48, 1000, 48):
        tensors["t0"] = tensors["t0"] + 1
        result = tk.save(tensors, store.url, max_shard_size=size, **store.options)
        assert store.listing() == [file.rpartition("/")[2] for file in result.files]
        assert_same(tk.load(store.url, **store.options), tensors)
    tk.update(store.url, {"t1": -W, "new": W}, drop=["t3"], **store.options)
    del tensors["t3"]
    assert_same(tk.load(store.url, **store.options), tensors | {"t1": -W, "new": W})


def test_a_run_rotates_reuses_and_resumes(store):
    with tk.CheckpointManager(store.url, keep=2, reuse=True, **store.options) as manager:
        assert manager.load_into({}) is None
        for step in range(4):
            manager.save(step, {"frozen": BIG[:9], "w": W + step, "step": step})
    state = {"frozen": 0 * BIG[:9], "w": 0 * W, "step": 0}
    manager = tk.CheckpointManager(store.url, **store.options)
    assert (manager.steps, manager.load_into(state), state.pop("step")) == ([2, 3], 3, 3)
    assert_same(state, {"frozen": BIG[:9], "w": W + 3})


def test_a_last_save_that_nobody_waits_for_arrives(store):
    """The clients run work on asyncio's thread pool, which Python closes at exit."""
    code = """
        import json, sys, time, numpy as np, tensorkeep as tk
        url, options = sys.argv[1], json.loads(sys.argv[2])
        tensors, slow = {"w": np.ones(1 << 20)}, lambda *_: time.sleep(0.1)
        tk.BackgroundSaver().save(tensors, url + "/m", progress=slow, **options)
        if sys.argv[3] == "run":
            tk.CheckpointManager(url + "/run", progress=slow, **options).save(7, tensors)
    """
    options = json.dumps(store.options).replace("127.0.0.1", "localhost")  # which needs a look-up
    for last in ("file", "run"):
        run_python(code, f"{store.url}/{last}", options, last)
        assert_same(tk.load(f"{store.url}/{last}/m", **store.options), {"w": np.ones(1 << 20)})
    assert tk.CheckpointManager(f"{store.url}/run/run", **store.options).steps == [7]


def test_deltas(store):
    live, new = {"w": BIG[:900].copy()}, {"w": BIG[:900] + (BIG[:900] % 50 == 0)}
    tk.save(live, f"{store.url}/base", **store.options)
    base, delta = tk.open(f"{store.url}/base", **store.options), f"{store.url}/delta"
    tk.save_delta(new, delta, base=base, **store.options)
    assert_same(base.adapt(tk.adapters.delta(delta, **store.options)), new)
    tk.apply_delta(live, delta, **store.options)
    assert_same(live, new)
    with pytest.raises(ValueError, match="its base is read from"):
        tk.save_delta(new, f"{store.url}/base", base=base, **store.options)


def test_a_file_that_is_replaced_during_a_read_is_an_error(store):
    url = f"{store.url}/m"
    tk.save({"w": BIG}, url, **store.options)

    def replace(done, total):
        if 0 < done < 5 << 20:
            tk.save({"w": -BIG}, url, **store.options)

    with pytest.raises(tk.Error, match="has changed"):
        tk.load(url, progress=replace, threads=1, **store.options)


def test_wrong_credentials_and_a_missing_bucket_are_called_that(store):
    tk.save({"w": W}, store.url, max_shard_size=99, **store.options)
    absent = store.url.replace("bucket", "absent")
    for url, options, error, text in [
        (store.url, store.login("a-wrong-one"), PermissionError, "403.*credentials"),
        (absent, store.options, FileNotFoundError, "no such bucket"),
    ]:
        for call in (
            lambda url, options: tk.open(url, **options),
            lambda url, options: tk.save({"w": W}, f"{url}/m", **options),
            lambda url, options: tk.save({"a": W, "b": BIG}, url, max_shard_size=24, **options),
            lambda url, options: tk.CheckpointManager(url, **options).load_into({}),
        ):
            with pytest.raises(error, match=text) as caught:
                call(url, options)
            shown = "".join(traceback.format_exception(caught.value, limit=0))
            for unwanted in ("<?xml", "</", ".tensorkeep-", "Signature=", "sig=", "wrong-one"):
                assert unwanted not in shown
    with pytest.raises(FileNotFoundError, match="No such file"):
        tk.open(f"{store.url}/absent", **store.options)


def test_a_killed_save_leaves_the_old_checkpoint_and_the_next_clears_up(store):
    old = {"a": W, "b": -W}
    tk.save(old, store.url, max_shard_size=24, **store.options)
    code = f"""if True:
        import os, signal, numpy as np, tensorkeep as tk
        def rows():
            yield from [np.ones(1 << 20)] * 3
            os.kill(os.getpid(), signal.SIGKILL)
        tensors = dict(a=np.ones(9), b=tk.Lazy("float64", 4 << 20, rows))
        tk.save(tensors, {store.url!r}, max_shard_size=24, **{store.options!r})
    """
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -signal.SIGKILL
    assert_same(tk.load(store.url, **store.options), old)
    result = tk.save(old, store.url, max_shard_size=24, **store.options)
    assert store.listing() == [file.rpartition("/")[2] for file in result.files]


def test_every_request_to_s3_outlasts_botocores_patience(extras, s3fs, tmp_path, monkeypatch):
    from aiobotocore.client import AioBaseClient
    from botocore.exceptions import ClientError

    call, refused = AioBaseClient._make_api_call, set()

    async def busy_at_first(self, operation, fields):
        request = operation, *map(fields.get, ("Key", "Prefix", "PartNumber", "Range"))
        if request not in refused:
            refused.add(request)
            answer = {"Error": {"Code": "503"}, "ResponseMetadata": {"HTTPStatusCode": 503}}
            raise ClientError(answer, operation)
        return await call(self, operation, fields)

    def broken():
        yield from [np.ones(1 << 20)] * 3
        raise KeyboardInterrupt

    monkeypatch.setattr("tensorkeep._core.storage.remote.failures.PAUSES", (0,) * 4)
    with real_stores.minio(extras, tmp_path) as login:
        own, url = login() | {"config_kwargs": {"read_timeout": 50}}, "s3://bucket/m"
        fs = s3fs.S3FileSystem(**own)
        fs.mkdir("bucket")
        monkeypatch.setattr(AioBaseClient, "_make_api_call", busy_at_first)
        for tensors in ({"a": W, "b": BIG}, {"a": -W, "b": -BIG}):
            tk.save(tensors, url, max_shard_size=24, storage_options=own)
            assert_same(tk.load(url, storage_options=own), tensors)
        cached = {"s3": own, "simplecache": {"cache_storage": str(tmp_path / "cache")}}
        assert_same(tk.load(f"simplecache::{url}", storage_options=cached), tensors)
        with pytest.raises(KeyboardInterrupt):
            tk.save({"w": tk.Lazy("float64", 4 << 20, broken)}, f"{url}2", storage_options=own)
        monkeypatch.undo()
        assert not fs.list_multipart_uploads("bucket") and len(fs.find("bucket")) == 3
    assert {operation for operation, *_ in refused} >= {
        *("HeadObject", "GetObject", "ListObjectsV2", "PutObject", "CopyObject", "DeleteObject"),
        *("CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload", "AbortMultipartUpload"),
    }


def test_an_upload_holds_a_few_parts(server):
    scheme, login = server
    code = f"""
        options, url = dict(storage_options={login()!r}), "{scheme}://bucket/{uuid.uuid4().hex}"
        weights = dict.fromkeys("abcd", np.ones(int(sys.argv[1]), "float32"))
        tk.save(weights, url, dedup="none", max_shard_size="64MiB", **options)
    """
    assert peak_mib(code, 16 << 20) - peak_mib(code, 1) < 64 + 180


@pytest.mark.parametrize("outcome", ["success", "failed"])
def test_azures_copy_is_awaited_before_its_source_goes(extras, tmp_path, monkeypatch, outcome):
    from azure.storage.blob.aio import BlobClient, ContainerClient

    asked, delete, pending = BlobClient.get_blob_properties, ContainerClient.delete_blob, {}

    async def slowly(self, **options):
        found = await asked(self, **options)
        if found.copy.status:
            pending[found.copy.id] = pending.get(found.copy.id, 3) - 1
            found.copy.status = "pending" if pending[found.copy.id] > 0 else outcome
        return found

    async def deleting(self, *arguments, **options):
        await asyncio.sleep(0)
        assert all(left <= 0 for left in pending.values())
        await delete(self, *arguments, **options)

    with real_stores.azurite(extras, tmp_path) as login:
        import fsspec

        fsspec.filesystem("az", **login()).mkdir("bucket")
        options = {"max_shard_size": 24, "storage_options": login(), "threads": 1}
        tk.save({"a": W, "b": -W}, "az://bucket/m", **options)
        monkeypatch.setattr(BlobClient, "get_blob_properties", slowly)
        monkeypatch.setattr(ContainerClient, "delete_blob", deleting)
        if outcome == "failed":
            with pytest.raises(OSError, match="copy has failed"):
                tk.save({"a": -W, "b": W}, "az://bucket/m", **options)
        else:
            tk.save({"a": -W, "b": W}, "az://bucket/m", **options)
        assert pending
        monkeypatch.undo()
        assert_same(tk.load("az://bucket/m", storage_options=login()), {"a": -W, "b": W})


def test_tls_a_private_ca_and_a_customers_key(extras, s3fs, tmp_path, monkeypatch):
    authority, url = real_stores.write_certificate(tmp_path / "certs"), "s3://bucket/m"
    for name in ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    with real_stores.minio(extras, tmp_path) as login:
        trusting = login() | {"client_kwargs": {"verify": authority}}
        s3fs.S3FileSystem(**trusting).mkdir("bucket")
        keyed = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
        for own, options in (
            (f"{url}2", trusting | {"s3_additional_kwargs": keyed}),
            (url, trusting),
        ):
            tk.save({"w": BIG}, own, storage_options=options)
            assert_same(tk.load(own, storage_options=options), {"w": BIG})
        monkeypatch.setenv("AWS_CA_BUNDLE", authority)
        assert_same(tk.load(url, storage_options=login()), {"w": BIG})

        signed = s3fs.S3FileSystem(**trusting).sign(url)
        with pytest.raises(OSError, match="certificate"):
            tk.open(signed)
        trust = {"ssl": ssl.create_default_context(cafile=authority)}
        assert_same(tk.load(signed, storage_options=trust), {"w": BIG})


@pytest.fixture
def minio(extras, s3fs, tmp_path, monkeypatch):
    """One in another region than its clients', with a function that says what strangers may do."""
    monkeypatch.setenv("MINIO_SITE_REGION", "eu-west-1")
    with real_stores.minio(extras, tmp_path) as login:
        fs = s3fs.S3FileSystem(**login(), client_kwargs={"region_name": "eu-west-1"})
        fs.mkdir("bucket")

        def allow(*rules):
            rules = [{"Effect": "Allow", "Principal": {"AWS": ["*"]}, **rule} for rule in rules]
            policy = json.dumps({"Version": "2012-10-17", "Statement": rules})
            fs.call_s3("put_bucket_policy", Bucket="bucket", Policy=policy)
            return {"storage_options": {"anon": True, "endpoint_url": login()["endpoint_url"]}}

        yield SimpleNamespace(fs=fs, allow=allow, options={"storage_options": login()})


def on_objects(pattern, *actions):
    return {"Action": [f"s3:{name}" for name in actions], "Resource": [f"arn:aws:s3:::{pattern}"]}


def test_credentials_for_one_folder_save_load_and_keep_a_run_there(minio):
    listing = on_objects("bucket", "ListBucket")
    listing["Condition"] = {"StringLike": {"s3:prefix": ["run/*"]}}
    changes = ("GetObject", "PutObject", "DeleteObject", "AbortMultipartUpload")
    options = minio.allow(listing, on_objects("bucket/run/*", *changes))
    for url in ("s3://bucket/run/", "s3://bucket/run"):
        tensors = {"fc.weight": W + len(url), "b": W}
        tk.save(tensors, url, max_shard_size=24, **options)
        assert_same(tk.load(url, **options), tensors)
    assert_same(tk.load(tk.open(url, **options).dequantize()), tensors)
    with tk.CheckpointManager("s3://bucket/run/steps", **options) as manager:
        manager.save(1, {"w": W})
    assert_same(tk.load(manager.path(1), **options), {"w": W})
    with pytest.raises(PermissionError):
        tk.open("s3://bucket/other", **options)


def test_a_refused_config_passes_for_absent_only_where_no_value_depends_on_it(minio):
    up, down = np.ones((1, 1)), np.ones((1, 2))
    files = {
        "kohya": {"fc.lora_down.weight": down, "fc.lora_up.weight": up},
        "peft": {"fc.lora_A.weight": down, "fc.lora_B.weight": up},
        "base": {"fc.weight": np.zeros((1, 2))},
    }
    for name, tensors in files.items():
        tk.save(tensors, f"s3://bucket/{name}.safetensors", **minio.options)
    options = minio.allow(on_objects("bucket/*.safetensors", "GetObject"))
    kohya, peft, base = [tk.open(f"s3://bucket/{name}.safetensors", **options) for name in files]
    assert tk.open(files["base"]).adapt(tk.adapters.lora(kohya))["fc.weight"].tolist() == [[1, 1]]
    for refused in (lambda: tk.adapters.lora(peft), lambda: base.adapt(tk.adapters.lora(kohya))):
        with pytest.raises(PermissionError, match="The result depends on this file"):
            refused()


def test_a_copy_in_parts_is_whole_or_leaves_no_part(minio, monkeypatch):
    from tensorkeep._core.storage.remote import s3

    monkeypatch.setattr(s3, "_COPY_BYTES", 5 << 20)
    saving = {"max_shard_size": BIG.nbytes, **minio.options}
    for step in range(2):
        tk.save(tensors := {"a": BIG + step, "b": -BIG}, "s3://bucket/m", **saving)
    assert_same(tk.load("s3://bucket/m", **minio.options), tensors)
    part = s3._part
    monkeypatch.setattr(
        s3, "_part", lambda n, answer: 1 / 0 if "LastModified" in answer else part(n, answer)
    )
    with pytest.raises(OSError, match="ZeroDivision"):
        tk.save(tensors, "s3://bucket/m", **saving)
    assert not minio.fs.list_multipart_uploads("bucket")
    assert_same(tk.load("s3://bucket/m", **minio.options), tensors)


@pytest.mark.parametrize("value", [W, BIG], ids=["one request", "in parts"])
def test_a_conditional_put_replaces_only_what_it_expects(store, value):
    url = f"{store.url}/m.safetensors"
    file = locate(url, store.options["storage_options"])
    tk.save({"first": value}, file.only_if(None))
    first = file.open("copy")
    tk.save({"second": value}, file.only_if(first))
    for stale in (None, first):
        with pytest.raises(tk.Error, match="Another writer"):
            tk.save({"third": value}, file.only_if(stale))
    assert list(tk.open(url, **store.options)) == ["second"]


@pytest.mark.parametrize("has_old", [False, True])
def test_of_two_writers_the_one_that_finishes_second_loses(store, has_old):
    def save(**tensors):
        tk.save(tensors, store.url, max_shard_size=24, threads=1, **store.options)

    def overtake():
        with ThreadPoolExecutor() as other:
            other.submit(save, a=-W, b=-W, c=-W).result()
        return W

    if has_old:
        save(a=W * 0, b=W * 0, c=W * 0)
    with pytest.raises(tk.Error, match="Another writer"):
        save(a=W + 0, b=tk.Lazy("f4", W.shape, overtake), c=W + 0)
    assert_same(tk.load(store.url, **store.options), dict.fromkeys("abc", -W))
    assert len(store.listing()) == 4
