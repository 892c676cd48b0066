"""What a program that imports the library may rely on."""

import inspect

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
