"""`as_file`, with the clients that it is for, and saving into a buffer."""

import io
import random
import tarfile
import threading
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
import real_stores
from servers import Web, serving
from support import W, assert_same, linux_only

import tensorkeep as tk

ARRAYS = {f"t{i}": np.arange(i * 150, dtype="f4").reshape(i * 3, 50) for i in range(6)}


def changed():
    return tk.open(tk.dumps(ARRAYS, checksums=True)).cast("float16").transpose("t3")


def expected():
    return {k: (v.T if k == "t3" else v).astype("f2") for k, v in ARRAYS.items()}


@pytest.mark.parametrize("seed", range(5))
def test_any_seeks_and_reads_agree_with_a_real_file(seed, tiny_chunks):
    rng = random.Random(seed)
    ours, real = tk.as_file(changed()), io.BytesIO(tk.dumps(expected(), checksums=True))
    assert ours.size == len(real.getvalue())
    for _ in range(300):
        size = rng.choice([0, 1, 7, 200, 3000, -1])
        if rng.random() < 0.5:
            where = rng.choice([(rng.randrange(ours.size + 9), 0), (-rng.randrange(ours.size), 2)])
            assert ours.seek(*where) == real.seek(*where)
        if size > 0 and rng.random() < 0.3:
            a, b = bytearray(size), bytearray(size)
            assert (ours.readinto(a), a) == (real.readinto(b), b)
        else:
            method = rng.choice(["read", "readline"])
            assert getattr(ours, method)(size) == getattr(real, method)(size)
    ours.close()
    with pytest.raises(ValueError, match="closed"):
        ours.read(1)


def test_a_function_runs_once_and_going_back_raises(tiny_chunks):
    calls = []
    lazy = tk.Lazy("f4", ARRAYS["t5"].shape, lambda: calls.append(1) or ARRAYS["t5"])
    file = tk.as_file({"a": lazy, "b": ARRAYS["t4"]})
    assert file.seek(0, 2) == file.size and file.seek(0) == 0 and not calls
    assert file.read() == tk.dumps({"a": ARRAYS["t5"], "b": ARRAYS["t4"]})
    with pytest.raises(io.UnsupportedOperation, match="'a' would run its function again"):
        file.seek(0)
        file.read()
    assert calls == [1]
    with pytest.raises(ValueError, match="checksums=False"):
        tk.as_file({"a": lazy}, checksums=True)


def test_no_byte_of_a_damaged_tensor_is_given(tiny_chunks):
    data = tk.dumps(ARRAYS, checksums=True)
    file = tk.as_file(tk.open(data[:-1] + b"\0"), checksums=False)
    file.seek(-2000, 2)
    with pytest.raises(tk.ChecksumError, match="t5"):
        file.read(1)


def test_a_tensor_that_changes_meanwhile_never_makes_a_whole_file(torch):
    file = tk.as_file({"w": (weight := torch.ones(4))})
    file.read(file.size - 8)
    weight.add_(1)
    with pytest.raises(tk.Error, match="changed"):
        file.read()


def test_after_ctrl_c_the_same_read_can_be_made_again(tiny_chunks):
    class Interrupting(io.BytesIO):
        is_armed = False

        def read(self, size):
            if self.is_armed and self.tell() > 4000:
                self.is_armed = False
                raise KeyboardInterrupt
            return super().read(size)

    before = threading.active_count()
    file = tk.as_file(tk.open(source := Interrupting(tk.dumps(ARRAYS))))
    source.is_armed = True
    with pytest.raises(KeyboardInterrupt):
        file.read()
    assert file.read() == source.getvalue() and threading.active_count() == before


def test_tarfile_takes_it(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive, tk.as_file(changed()) as file:
        member = tarfile.TarInfo("model.safetensors")
        member.size = file.size
        archive.addfile(member, file)
    with tarfile.open(tmp_path / "a.tar") as archive:
        assert_same(tk.load(archive.extractfile("model.safetensors")), expected())


def test_requests_sends_it_with_a_length(requests, reference):
    class Keeping(Web):
        def answer(self, path, files):
            files[path] = self.body
            self.reply(200)

    with serving(Keeping) as server:
        requests.put(f"{server.url}/m", data=tk.as_file(changed())).raise_for_status()
    assert "Transfer-Encoding" not in server.headers[0]
    assert_same(reference.load(server.files["/m"]), expected())


@linux_only
@pytest.mark.slow
def test_boto3_uploads_it_in_parts(extras, boto3, reference, tmp_path):
    big = np.arange(9_000_000, dtype="f8")
    with real_stores.minio(extras, tmp_path) as login:
        key, secret, url = login().values()
        s3 = boto3.client(
            "s3", endpoint_url=url, aws_access_key_id=key, aws_secret_access_key=secret
        )
        s3.create_bucket(Bucket="bucket")
        for source in (
            tk.open({"w": big}).cast("f4"),
            tk.open({"w": big}).map(np.float32, dtype="f4"),
        ):
            s3.upload_fileobj(tk.as_file(source), "bucket", "m")
            answer = s3.get_object(Bucket="bucket", Key="m")
            assert answer["ETag"].endswith('-5"')
            assert_same(reference.load(answer["Body"].read()), {"w": big.astype("f4")})
        body = s3.get_object(Bucket="bucket", Key="m")["Body"]
        assert_same(tk.load(body), {"w": big.astype("f4")})


def test_shared_memory_takes_a_save():
    data = tk.dumps(ARRAYS, checksums=True)
    memory = SharedMemory(create=True, size=len(data) + 100)
    try:
        assert tk.save(ARRAYS, memory.buf, checksums=True).nbytes == len(data)
        assert bytes(memory.buf[: len(data)]) == data
    finally:
        memory.close()
        memory.unlink()


def test_a_buffer_that_is_too_small_or_holds_the_source_is_left_as_it_was():
    buffer = bytearray(data := tk.dumps({"w": W}))
    with pytest.raises(ValueError, match=f"the buffer has {len(data)}"):
        tk.save(ARRAYS, buffer)
    with pytest.raises(ValueError, match="buffer"):
        tk.save({"v": tk.loads(buffer)["w"][::-1]}, buffer)
    assert buffer == data


def test_a_save_that_is_cut_short_leaves_no_valid_file_in_the_buffer():
    def interrupt():
        raise KeyboardInterrupt

    buffer = bytearray(tk.dumps({"a": W + 1, "b": W + 2}))
    with pytest.raises(KeyboardInterrupt):
        tk.save({"a": W, "b": tk.Lazy("f4", (2, 3), interrupt)}, buffer)
    assert not tk.verify(buffer).ok
