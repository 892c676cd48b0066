import pickle

import numpy as np
import pytest
from support import (
    DTYPES,
    WHOLE_BYTE,
    W,
    assert_same,
    gpu_only,
    random_array,
    run_python,
    torch_to_numpy,
)

import tensorkeep as tk


@pytest.fixture(params=["cpu", "uploaded", pytest.param("cuda", marks=gpu_only)])
def device(request, torch, monkeypatch):
    """ "uploaded" is the CPU, by the path that a GPU's tensors take."""
    if request.param == "uploaded":
        monkeypatch.setattr("tensorkeep._core.frameworks.torch.is_on_host", lambda value: False)
        monkeypatch.setattr(
            "tensorkeep._core.tensor.loading.views_of", lambda t: ([None] * len(t), range(len(t)))
        )
    elif request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda" if request.param == "cuda" else "cpu"


def every_dtype(codes):
    rng = np.random.default_rng(0)
    tensors = {code: random_array(rng, code, (3, 6)) for code in codes}
    big = random_array(rng, "BF16", (2500, 2001))
    return tensors | {"big": big, "tied": big, "scalar": np.array(2, "i1"), "empty": W[:0]}


def test_torch_tensors_load_and_save_as_in_the_reference(
    torch, reference_torch, path, mode, device
):
    tk.save(every_dtype([*WHOLE_BYTE, "F4"]), path)
    expected = reference_torch.load_file(path)
    loaded = tk.load(path, framework="torch", device=device, mode=mode)
    assert loaded["tied"].data_ptr() == loaded["big"].data_ptr()
    for name, tensor in expected.items():
        own = loaded[name]
        assert (own.dtype, own.shape, own.device.type) == (tensor.dtype, tensor.shape, device)
        assert torch.equal(*(t.cpu().reshape(-1).view(torch.uint8) for t in (own, tensor)))
    assert tk.dumps(loaded, metadata={"a": ""}) == tk.dumps(tk.open(path), metadata={"a": ""})
    loaded["big"].zero_()
    assert tk.load(path)["big"].view("u2").any()


def test_indexing_slices_and_transforms_keep_the_framework(torch, path, device):
    tensors = every_dtype(["F4"])
    tk.save(tensors | {"back": tensors["big"][::-1], "T": tensors["big"].T}, path, dedup="views")
    checkpoint = tk.open(path, framework="torch", device=device).rename(("big", "w"))
    checkpoint = pickle.loads(
        pickle.dumps(tk.merge(checkpoint, {"x": W}).cast("float64", where="x"))
    )
    big, loaded = tensors["big"], tk.load(checkpoint)
    for actual, expected in [
        (checkpoint["x"], W.astype("f8")),
        (checkpoint.sliced("w")[5, ::-3], big[5, ::-3]),
        (checkpoint.sliced("w")[[7, 2]], big[[7, 2]]),
        (loaded["back"], big[::-1]),
        (loaded["T"], big.T),
    ]:
        assert actual.device.type == device
        assert_same(torch_to_numpy(actual.cpu()), expected)
    assert loaded["T"].data_ptr() == loaded["w"].data_ptr()
    assert checkpoint.sliced("F4")[1, 2:].shape == (2,)


def test_strided_tensors_move_both_ways(torch, device):
    value = torch.randn(6, 700, 600, dtype=torch.complex64)
    tensors = {"t": value.to(device).permute(2, 0, 1).conj(), "neg": value.to(device).conj().imag}
    data = tk.dumps(tk.open(tensors).split("t", ["a", "b"], axis=2).concat(["a", "b"], "t", axis=2))
    assert_same(tk.loads(data), {name: tensor.cpu() for name, tensor in tensors.items()})
    target = {"t": torch.zeros_like(tensors["t"]), "neg": torch.zeros(6, 700, 600, device=device)}
    tk.load_into(target, data)
    assert all(torch.equal(target[name], tensors[name]) for name in target)


def test_staging_holds_one_buffer_for_each_thread(torch, path, monkeypatch):
    from tensorkeep._core.frameworks.torch import Torch

    sizes, upload_buffer = [], Torch.upload_buffer
    monkeypatch.setattr("tensorkeep._core.frameworks.torch.is_on_host", lambda value: False)
    monkeypatch.setattr(
        Torch, "upload_buffer", lambda s, n, v: sizes.append(n) or upload_buffer(s, n, v)
    )
    tk.save({"w": np.arange(20 << 20, dtype="i4")}, path)
    assert tk.load(path, framework="torch", mode="copy", threads=3)["w"][-1] == (20 << 20) - 1
    assert 1 <= len(sizes) <= 3 and max(sizes) <= 4 << 20


def test_torch_views_are_of_the_map_and_never_of_a_callers_memory(torch, path):
    tk.save({"w": W}, path)
    checkpoint = tk.open(path, framework="torch")
    assert (
        checkpoint["w"].data_ptr()
        == checkpoint["w"].data_ptr()
        == tk.load(checkpoint)["w"].data_ptr()
    )
    data, array = bytearray(path.read_bytes()), W.copy()
    for source in (data, {"w": array}):
        tk.load(source, framework="torch")["w"].zero_()
    assert data == path.read_bytes() and array.any()


def test_saving_leaves_a_storage_resizable_and_refuses_a_freed_one(torch):
    from tensorkeep.compat.torch import save

    tensor = torch.ones(64)
    checkpoint = tk.open({"w": tensor})
    array = checkpoint["w"]
    tk.dumps({"w": tensor}), save({"w": tensor}), tk.load_into({"w": tensor}, {"w": array})
    tensor.untyped_storage().resize_(0)
    assert array.tolist() == [1] * 64
    for use in (tk.dumps, tk.load):
        with pytest.raises(ValueError, match=r"'w' needs 256 bytes.*freed"):
            use(checkpoint)
    with pytest.raises(ValueError, match="freed"):
        tk.load_into({"w": tensor}, {"w": array})
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)
    with pytest.raises(ValueError, match="fake"):
        tk.dumps({"w": fake})


def test_torch_tensors_with_a_record_get_the_format_that_accelerate_wants(torch, accelerate, path):
    accelerate.PartialState(cpu=True)
    w = torch.ones(2)
    for tensors, options in [({"a": w, "b": w}, {}), ({"a": w}, {"checksums": True})]:
        tk.save(tensors, path, **options)
        assert list(accelerate.utils.modeling.load_state_dict(str(path))) == ["a"]
    with tk.Writer(path, checksums=True) as writer:
        writer.add("a", w)
    assert tk.open(path).metadata == {"format": "pt"}
    for data in (tk.dumps({"a": w}), tk.dumps({"a": W, "b": W})):
        assert not tk.open(data).metadata


def test_jax_arrays_load_and_save(jax, path, mode):
    codes = [code for code in [*WHOLE_BYTE, "F4"] if DTYPES[code].itemsize < 8 or code == "C64"]
    tensors = every_dtype(codes)
    tk.save(tensors, path)
    loaded = tk.load(path, framework="jax", device="cpu", mode=mode)
    assert all(isinstance(value, jax.Array) for value in loaded.values())
    assert_same({name: np.asarray(value) for name, value in loaded.items()}, tensors)
    assert loaded["tied"] is loaded["big"] and tk.dumps(loaded) == path.read_bytes()


def test_a_jax_array_is_never_a_view_of_memory_that_can_change(jax):
    spare = np.zeros(1000, "u1")
    array = spare[-spare.ctypes.data % 64 :][:640]
    value = tk.load({"w": array}, framework="jax")["w"]
    array[:] = 1
    assert not value.any()


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [("torch", "F6_E2M3", "no type"), ("jax", "I64", "narrow.*x64"), ("jax", "F64", "narrow")],
)
def test_a_dtype_that_the_framework_lacks_or_would_narrow_raises(torch, jax, name, code, message):
    with pytest.raises(tk.UnsupportedError, match=f"'w'.*{message}"):
        tk.load({"w": np.zeros(4, DTYPES[code])}, framework=name)


@pytest.mark.parametrize("options", [{"framework": "tf"}, {"device": "cuda"}, {"threads": 0}])
def test_a_wrong_option_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tk.open({"w": W}, **options)


@pytest.mark.parametrize("on_host", [True, False])
def test_a_sharded_jax_array_is_saved_and_filled_by_its_parts(jax, on_host):
    code = """
        import io, os, sys
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
        import jax, numpy as np, tensorkeep as tk, tensorkeep._core.frameworks.jax as ours
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        ours.is_on_host = lambda device: sys.argv[1] == "True"
        mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
        array = np.arange(2048 * 2048, dtype="f4").reshape(2048, 2048)
        for spec in (P("x", "y"), P(None, "x"), P()):
            value = jax.device_put(array, NamedSharding(mesh, spec))
            data = tk.dumps({"w": value, "tied": value})
            assert data == tk.dumps({"w": array, "tied": array}) and value._npy_value is None
            other = NamedSharding(mesh, P("y"))
            new = tk.restore({"w": jax.ShapeDtypeStruct(array.shape, "f4", sharding=other)},
                             data, strict=False)[0]["w"]
            tk.load_into(tree := {"w": value * 0, "tied": value * 0}, data)
            assert (new.sharding, tree["w"].sharding) == (other, value.sharding)
            assert (new == array).all() and (tree["tied"] == array).all()
        print("ok")
    """
    assert run_python(code, on_host) == "ok\n"


@gpu_only
def test_cupy_arrays_load_save_and_fill():
    cupy = pytest.importorskip("cupy")
    tensors = every_dtype(["F32", "I64", "F16"])
    tensors["big"] = tensors["tied"] = tensors["big"].view("u2")
    data = tk.dumps(tensors)
    loaded = tk.loads(data, framework="cupy")
    assert_same({name: value.get() for name, value in loaded.items()}, tensors)
    assert tk.dumps(loaded) == data
    tk.load_into(target := {"big": cupy.zeros_like(loaded["big"], order="F")}, data, strict=False)
    assert_same(target["big"].get(), tensors["big"])
