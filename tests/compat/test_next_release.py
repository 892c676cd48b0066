"""What the drop-in has from safetensors 0.9.0rc1, judged by that release."""

import numpy as np
from support import W, run_python

import tensorkeep as tk

PROBE = """
    import sys
    if sys.argv[2] == "ours":
        import tensorkeep.compat
        tensorkeep.compat.install()
    else:
        sys.path.insert(0, sys.argv[2])
    from safetensors import PySafeSlice, TensorMeta, _safetensors_rust, safe_open

    def outcome(call):
        try:
            return call()
        except Exception as error:
            return type(error).__name__

    print(_safetensors_rust.TensorMeta is TensorMeta, _safetensors_rust.PySafeSlice is PySafeSlice)
    for backend in ("mmap", "pread"):
        with safe_open(sys.argv[1], "np", backend=backend) as file:
            for name in file.keys():
                meta = file.get_tensor_meta(name)
                print(meta, [meta.dtype, meta.shape, meta.data_offsets], type(meta) is TensorMeta)
                print(type(file.get_slice(name)) is PySafeSlice, meta == file.get_tensor_meta(name))
            print(outcome(lambda: setattr(meta, "dtype", "U8")))
            print([outcome(lambda: file.get_tensor_meta(name)) for name in ("absent", 1)])
        print(outcome(lambda: file.get_tensor_meta(name)), meta.shape)
"""


def test_tensor_meta_and_the_slice_class(extras, path):
    packed = np.zeros((2, 4), "float4_e2m1fn")
    tk.save({"w": W, "scalar": np.array(1), "empty": W[:0], "packed": packed}, path)
    theirs = run_python(PROBE, path, extras / "safetensors")
    assert run_python(PROBE, path, "ours") == theirs and "data_offsets: (8, 32)" in theirs
