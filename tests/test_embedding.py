"""What a program that imports the library may rely on."""

import inspect
import io
import pickle
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from support import W, assert_same, copy_tree, run_python

import tensorkeep as tk


def test_use_imports_nothing_optional_prints_nothing_and_leaves_no_thread(path):
    code = """
        import sys, threading, numpy as np
        errors, finders = np.geterr(), list(sys.meta_path)
        import tensorkeep as tk, tensorkeep.compat.numpy
        tk.save(tk.open({"w": np.ones(1 << 21)}).cast("bfloat16"), sys.argv[1], checksums=True)
        tk.load(sys.argv[1], mode="copy")
        assert not {"torch", "jax", "fsspec", "tqdm", "safetensors"} & set(sys.modules)
        assert (threading.active_count(), np.geterr(), sys.meta_path) == (1, errors, finders)
    """
    assert run_python(code, path) == ""


def test_the_import_alone_gives_numpy_the_names_of_the_dtypes():
    assert run_python("import numpy, tensorkeep; print(numpy.dtype('bfloat16').itemsize)") == "2\n"


def test_the_public_names_are_the_intended_ones():
    assert {name for name, _ in inspect.getmembers(tk) if name[0] != "_"} == set(tk.__all__)
    assert {n for n, v in vars(tk).items() if n[0] != "_" and not inspect.ismodule(v)} <= set(
        tk.__all__
    )
    members = {name for name in dir(tk.Checkpoint) if name[0] != "_"} - {
        "get",
        "items",
        "keys",
        "values",
    }
    expected = (
        "adapt aliases cast close concat dequantize infos map metadata partition raw rename "
        "renumber select sliced split tie transpose"
    )
    assert members == set(expected.split())


def test_public_objects_belong_to_the_package():
    objects = [getattr(tk, name) for name in tk.__all__ if name != "adapters"]
    assert {value.__module__ for value in objects} == {"tensorkeep"}


def test_a_plain_save_and_load_imports_few_modules(path):
    code = """
        import sys, numpy as np, tensorkeep as tk
        tk.save({"w": np.ones(4)}, sys.argv[1])
        tk.load(sys.argv[1])
        print(*[name for name in sys.modules if name.startswith("tensorkeep")])
    """
    names = run_python(code, path).split()
    assert len(set(names) - {"tensorkeep._core.storage.windows"}) <= 55
    assert [name for name in names if not name.startswith("tensorkeep._core")] == ["tensorkeep"]


def test_a_plain_copy_works_under_another_name(tmp_path):
    copy = tmp_path / "mytool" / "_vendor" / "keep"
    copy_tree(Path(tk.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    code = """
        import os, pickle, sys
        os.chdir(sys.argv[1])
        sys.path.insert(0, sys.argv[1])
        sys.modules["tensorkeep"] = None  # as if it were not installed
        import numpy as np
        from mytool._vendor import keep as tk
        from mytool._vendor.keep import _cli, compat

        assert all(getattr(tk, name) for name in tk.__all__) and compat.safe_open
        arrays = {"w": np.arange(6, dtype="float32")}
        np.savez("old.npz", **arrays)
        tk.save(tk.open("old.npz").cast("bfloat16"), "shards", max_shard_size="1MB")
        assert pickle.loads(pickle.dumps(tk.open("shards")))["w"].tolist() == [0, 1, 2, 3, 4, 5]
        tk.save_delta({"w": arrays["w"] + 1}, "delta.safetensors", base=arrays)
        assert tk.open(arrays).adapt(tk.adapters.delta("delta.safetensors"))["w"][5] == 6
        with tk.CheckpointManager("run") as manager:
            manager.save(1, {"model": arrays, "step": 1})
        assert manager.load_into({"model": arrays, "step": 0}) == 1
        assert _cli.main(["verify", "shards"]) == 0
    """
    assert "ok" in run_python(code, tmp_path)


@contextmanager
def held_up(work):
    """Runs `work(pause)` on a thread, which stays in `pause` until the block ends."""
    waiting, release = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work, lambda: waiting.set() or release.wait())
        try:
            assert waiting.wait(60)
            yield
        finally:
            release.set()
    result.result()


def slow_file(pause):
    class Slow(io.BytesIO):
        def read(self, size):
            pause()
            return super().read(size)

    tk.load(Slow(tk.dumps({"w": W})))


def slow_client(pause):
    class Slow:
        sent = 0

        def write(self, data):
            self.sent += len(data)
            if self.sent > 200:
                pause()
            return len(data)

    tk.save({"w": tk.Lazy("u1", (4, 200), lambda: iter(np.zeros((4, 1, 200), "u1")))}, Slow())


@pytest.mark.parametrize("slow", [slow_file, slow_client])
def test_a_slow_file_or_client_stalls_no_other_thread(slow, tiny_chunks):
    def other():
        return tk.dumps(tk.open(io.BytesIO(tk.dumps({"w": W}))).map(np.negative))

    with ThreadPoolExecutor(1) as pool, held_up(slow):
        assert pool.submit(other).result(60) == tk.dumps({"w": -W})


def test_shards_save_where_there_are_no_hard_links(dest, monkeypatch):
    monkeypatch.delattr("os.link")
    for step in (1, 2):
        tk.save({"a": W + step, "b": W - step}, dest, max_shard_size=24)
    assert_same(tk.load(dest), {"a": W + 2, "b": W - 2})


@pytest.mark.slow
def test_a_pyinstaller_build_reads_every_format_with_no_hook(pyinstaller, tmp_path):
    app = """
        import io, pickle, sys
        import numpy as np, tensorkeep as tk

        arrays = {"w": np.arange(3.0)}
        np.savez("m.npz", **arrays)
        tk.save(tk.open("m.npz").cast("bfloat16"), "shards", max_shard_size=10)
        with tk.CheckpointManager("run") as manager:
            manager.save(1, arrays)
        for source in ("shards", pickle.dumps(arrays), tk.as_file(arrays), manager.path(1)):
            print(sys.frozen, tk.load(source)["w"].tolist())
    """
    (tmp_path / "app.py").write_text(textwrap.dedent(app))
    # The guide's own command, on a copy, since PyInstaller cannot follow an editable install.
    copy_tree(Path(tk.__file__).parent, tmp_path / "tensorkeep")
    guide = (Path(__file__).parents[1] / "docs" / "embedding.md").read_text("utf-8")
    [flags] = re.findall(r"```sh\npyinstaller (.*?)```", guide.replace("\\\n", ""), re.DOTALL)
    subprocess.run([sys.executable, "-m", "PyInstaller", *flags.split()], cwd=tmp_path, check=True)
    shutil.rmtree(tmp_path / "tensorkeep")
    printed = subprocess.check_output([tmp_path / "dist/app/app"], cwd=tmp_path, text=True)
    assert printed == "True [0.0, 1.0, 2.0]\n" * 4


def test_the_example_server_checks_an_upload_and_serves_its_cast(
    tmp_path, requests, fsspec, aiohttp
):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "server.py"))
    big = np.arange(3_000_000, dtype="f4").reshape(3000, 1000)
    good, ties = tk.dumps({"w": big}, checksums=True), dict.fromkeys(map(str, range(99)), big)
    with example["serving"](tmp_path) as url:
        for body in (pickle.dumps({"w": W}), good[:-1], good[:-1] + b"\0", tk.dumps(ties)):
            assert requests.put(f"{url}/m", data=body).status_code == 400
        assert not list(tmp_path.iterdir()) and requests.get(f"{url}/m").status_code == 404
        assert requests.put(f"{url}/m", data=good).status_code == 201
        with tk.open(f"{url}/m") as served:
            assert_same(served.sliced("w")[2990:], big[2990:].astype("bfloat16"))
        assert_same(
            tk.load(requests.get(f"{url}/m", stream=True).raw), {"w": big.astype("bfloat16")}
        )
