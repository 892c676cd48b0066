"""What a program that imports the library may rely on."""

import inspect
import shutil
from pathlib import Path

from support import run_python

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
    assert len(names) <= 55
    assert [name for name in names if not name.startswith("tensorkeep._core")] == ["tensorkeep"]


def test_a_plain_copy_works_under_another_name(tmp_path):
    copy = tmp_path / "mytool" / "_vendor" / "keep"
    shutil.copytree(Path(tk.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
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
