import importlib.util
from pathlib import Path

import pytest
from support import run_python


def test_install_works_whether_or_not_the_real_package_is_there():
    code = """
        import importlib.metadata, importlib.util, sys, numpy as np, tensorkeep.compat
        tensorkeep.compat.install()
        tensorkeep.compat.install()
        import safetensors.numpy
        from safetensors import safe_open
        from safetensors.numpy import load, save
        assert safetensors is tensorkeep.compat
        assert save is sys.modules["tensorkeep.compat.numpy"].save
        assert importlib.util.find_spec("safetensors")
        from safetensors._safetensors_rust import SafetensorError
        assert SafetensorError is tensorkeep.compat.SafetensorError
        print(importlib.metadata.version("safetensors"), load(save({"a": np.arange(2)}))["a"])
    """
    assert run_python(code) == "0.8.0 [0 1]\n"


def test_install_refuses_once_the_real_package_is_imported(reference):
    from tensorkeep import compat

    with pytest.raises(RuntimeError, match="already imported"):
        compat.install()


def test_transformers_runs_on_the_layer_alone(transformers, published, tmp_path):
    code = """
        import sys
        if sys.argv[1] == "ours":
            import tensorkeep.compat
            tensorkeep.compat.install()
        import torch, transformers
        load = transformers.AutoModelForCausalLM.from_pretrained
        prompt = torch.tensor([[464, 3290, 318]])
        generate = lambda m: m.generate(prompt, max_new_tokens=12, do_sample=False).tolist()
        model = load(sys.argv[2])
        model.save_pretrained(sys.argv[3], max_shard_size="100MB")
        assert generate(load(sys.argv[3])) == generate(model)
        assert ("safetensors._safetensors_rust" in sys.modules) == (sys.argv[1] != "ours")
        print(generate(model))
    """
    folder = published("distilbert/distilgpt2")
    ours, theirs = (run_python(code, side, folder, tmp_path / side) for side in ("ours", "theirs"))
    assert ours == theirs and ours.count(",") == 14
    shards = list((tmp_path / "ours").glob("*.safetensors"))
    assert len(shards) > 1
    for shard in shards:
        assert shard.read_bytes() == (tmp_path / "theirs" / shard.name).read_bytes()


@pytest.fixture(params=["tensorflow", "mlx", "paddle"])
def framework(request, reference):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    return request.param


def test_the_other_frameworks_match_the_reference(framework, path):
    # In a process of its own: these libraries do not all share one with torch and jax.
    code = """
        import importlib, sys, ml_dtypes, numpy as np, tensorkeep as tk, safetensors
        name, path = sys.argv[1:]
        theirs = importlib.import_module(f"safetensors.{name}")
        ours = importlib.import_module(f"tensorkeep.compat.{name}")
        w = np.arange(6).reshape(2, 3)
        arrays = {t: w.astype(t) for t in ("f4", "f2", "i8", "u1", "bool", "c8")}
        tk.save(arrays | {"scalar": np.float32(2)}, path)
        data = open(path, "rb").read()
        describe = lambda d: {n: (type(t), t.dtype, np.array(t).tolist()) for n, t in d.items()}
        expected = theirs.load_file(path)
        assert describe(ours.load_file(path)) == describe(ours.load(data)) == describe(expected)
        assert ours.save(expected) == data
        del expected["scalar"]  # which the reference cannot save from tensorflow
        assert ours.save(expected) == theirs.save(dict(expected))
        files = [package.safe_open(path, name) for package in (safetensors, tk.compat)]
        parts = [{"x": file.get_slice("f4")[1:, :2]} for file in files]
        assert describe(parts[0]) == describe(parts[1])
        half = tk.dumps({"h": w.astype(ml_dtypes.bfloat16)})
        assert "bfloat16" in str(ours.load(half)["h"].dtype)
        ours.save_file(ours.load(half), path)
        print(open(path, "rb").read() == half)
    """
    assert run_python(code, framework, path).endswith("True\n")


def test_torchs_own_reader_and_consolidation_run_on_the_layer(torch, tmp_path):
    code = """
        import os, sys, tensorkeep as tk, tensorkeep.compat
        tensorkeep.compat.install()
        import torch, torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint._consolidate_hf_safetensors import (
            consolidate_safetensors_files,
        )
        os.chdir(sys.argv[1]); os.mkdir("whole")
        state = {"a": torch.randn(4, 3), "b": torch.randn(2).bfloat16()}
        writer = dcp.HuggingFaceStorageWriter("parts", save_distributed=True)
        dcp.save(state, storage_writer=writer, no_dist=True)
        consolidate_safetensors_files("parts", "whole", dict.fromkeys(state, 1))
        loaded = {name: value * 0 for name, value in state.items()}
        dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader("whole"), no_dist=True)
        print(tk.diff(loaded, state).equal, tk.diff("whole", state).equal)
    """
    assert run_python(code, tmp_path) == "True True\n"


@pytest.mark.slow
def test_the_stand_in_package_reaches_spawned_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2] / "drop-in"))
    (script := tmp_path / "main.py").write_text(
        "import multiprocessing\n"
        "def where():\n"
        "    from safetensors.numpy import save_file\n"
        "    return save_file.__module__\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(where(), pool.apply(where))\n"
    )
    code = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert run_python(code, script).split() == ["tensorkeep.compat.numpy"] * 2
