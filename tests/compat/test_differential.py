"""Each expression runs against the installed package and against ours. The outcomes must match."""

import errno
import importlib
import os
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from support import (
    DTYPES,
    WHOLE_BYTE,
    W,
    assert_same,
    entry,
    file_of,
    posix_only,
    random_array,
    torch_to_numpy,
)

import tensorkeep as tk
from tensorkeep import compat

CUBE = np.arange(24, dtype="f4").reshape(2, 3, 4)
TENSORS = {
    "w": CUBE,
    "a": np.arange(3, dtype="i1"),
    "z": np.arange(2),
    "s": np.array(1, "f4"),
    "e": np.zeros((0, 2), "f2"),
}

INDICES = """
0; -1; 5; -5; 0:1; 0:9; 9:; 2:; ::2; ::-1; ::0; ...; ...,1; ...,1:5; 0,...,1:3; None;
0,0,0; 0,0,0,0; :,:,:,:; [0,1]; []; (); 1.0; True; np.int64(1); :,1:3,::2; ...,...; 0:0
"""
OPENERS = ["S.safe_open(f, 'np')", "S.safe_open(f, 'pt')", "S.safe_open(f, 'pt', backend='pread')"]
METHODS = """
keys(); offset_keys(); metadata(); get_tensors(); get_tensor('w'); get_tensor('s');
get_tensor('e'); get_tensor('x'); get_tensor(1); get_slice('x'); get_slice('w').get_shape();
get_slice('a').get_dtype(); get_slice('s')[...]; get_slice('s')[:]; get_slice('s')[()]
"""
OTHERS = """
S.__version__; N.load_file(f); T.load_file(f); N.load_file(f, backend='pread');
T.load_file(f, 'cpu', backend='pread'); sorted(N.load(data).items());
sorted(T.load(data).items()); [(n, sorted(t.items())) for n, t in sorted(S.deserialize(data))];
N.load(b''); N.load(data[:-1]); N.load(data + b'x'); N.load(bytearray(data)); N.load('x');
S.deserialize(b'x' * 20); S.safe_open('absent', 'np'); S.safe_open(f, 'x'); S.safe_open(f, 1);
S.safe_open(1, 'np'); S.safe_open(bytes(f), 'np'); S.safe_open(f, 'np', 'cuda');
S.safe_open(f, 'pt', 'x'); S.safe_open(f, 'pt', 'meta'); S.safe_open(f, 'pt', -1);
S.safe_open(f, 'pt', 'cuda:x'); S.safe_open(f, 'pt', torch.device('cpu'));
S.safe_open(f, 'pytorch', None).keys(); S.safe_open(f, framework='torch', device=0).keys();
S.safe_open(f, 'np', backend='x'); S.safe_open(f, 'np', backend=None); closed(S, f).keys();
closed(S, f).metadata(); closed(S, f).get_tensor('w'); closed(S, f).get_slice('w');
N.load_file(pt); N.load_file(tied); S.safe_open(tied, 'np').keys();
S.safe_open(tied, 'np').metadata(); N.save({}); N.save({'a': W, 'b': W}); N.save({'a': W}, {});
N.save({'a': W}, {'tensorkeep.x': '1'}); N.save({'a': W.astype('>f4')}); N.save({'a': 1});
N.save({1: W}); N.save([]); N.save({'a': W}, {'a': 1}); N.save({'a': W}, []);
N.save({'a': np.array(['a'])}); N.save({'a': np.zeros(1, 'c16')}); N.save({'a': np.float32(1)});
N.save({'a': t}); N.save_file({'a': W}, 'absent/x'); N.save_file({'a': W}, 1);
(N.save_file(tensor_dict={'a': W}, filename=out, metadata={'k': 'v'}), out.read_bytes());
T.save([]); T.save({'a': W}); T.save({1: t}); T.save({'a': t.T}); T.save({'a': t.to_sparse()});
T.save({'a': t.to('meta')}); T.save({'a': t, 'b': t}); T.save({'a': t, 'b': t[1]});
T.save({'a': t[0], 'b': t[1]}); T.save(dict.fromkeys('ab', torch.ones(0)));
T.save({'a': t.to(torch.complex128)}); T.save({'a': t.clone().requires_grad_()});
T.save({'a': t.bfloat16()}, {'format': 'pt'});
(T.save_file(tensors={'a': t}, filename=str(out)), out.read_bytes()); T.storage_ptr(t[1]);
T.storage_size(t[1]); T.storage_ptr(t.to('meta')); T.storage_size(t.to('meta'));
T.storage_size(T.load_file(f)['w']); repr(spec(S));
(spec(S).dtype, spec(S).shape, spec(S).data_ptr, spec(S).data_len); spec(S, dtype='F32');
spec(S, shape=[-1]); spec(S, shape=[1.0]); S.serialize({'a': spec(S)}, metadata={'k': 'v'});
S.serialize({'a': spec(S, data_len=4)}); S.serialize({'a': {}});
S.serialize({'a': spec(S, dtype='float4_e2m1fn_x2', shape=[2, 12])});
(S.serialize_file({'a': spec(S)}, out), out.read_bytes()); T._getdtype('BF16'); T._getdtype('x');
[T._TYPES[code] for code in ('F8_E4M3', 'U16', 'BOOL')]; N._getdtype('F16'); T._to_ndarray(t)[0];
T._is_complete(t); T._is_complete(t[1]); S._safetensors_rust.SafetensorError is S.SafetensorError;
sorted(map(sorted, T._find_shared_tensors({'a': t, 'b': t[1], 'c': t + 1})));
dict(T._remove_duplicate_names({'a': t, 'b': t, 'c': t[1]}));
dict(T._remove_duplicate_names({'a': t, 'b': t}, preferred_names=['b']));
dict(T._remove_duplicate_names({'a': t, 'b': t}, discard_names=['a']))
"""


def split(text):
    return [part.strip() for part in text.split(";")]


EXPRESSIONS = [
    *[f"{opener}.get_slice('w')[{index}]" for opener in OPENERS for index in split(INDICES)],
    *[f"{opener}.{method}" for opener in OPENERS for method in split(METHODS)],
    *split(OTHERS),
]


def described(value):
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), list(map(described, value))
    if isinstance(value, np.ndarray):
        return (
            value.dtype,
            value.shape,
            value.tobytes(),
            value.flags.writeable,
            value.flags.c_contiguous,
        )
    if hasattr(value, "untyped_storage"):
        return value.dtype, value.shape, torch_to_numpy(value).tobytes(), value.is_contiguous()
    return type(value), value


def outcome(action):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return described(action())
    except Exception as error:
        return type(error).__name__


@pytest.fixture
def packages(reference_torch):
    """The reference, then ours."""
    return [
        SimpleNamespace(
            S=importlib.import_module(name),
            N=importlib.import_module(f"{name}.numpy"),
            T=importlib.import_module(f"{name}.torch"),
        )
        for name in ("safetensors", "tensorkeep.compat")
    ]


def closed(package, file):
    with package.safe_open(file, "np") as opened:
        return opened


def spec(package, **changes):
    return package.TensorSpec(
        **{
            "dtype": "float32",
            "shape": (2, 3),
            "data_ptr": W.ctypes.data,
            "data_len": 24,
            **changes,
        }
    )


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_the_outcome_is_the_references(expression, packages, torch, tmp_path):
    names = {name: tmp_path / name for name in ("f", "pt", "tied", "out")}
    tk.save(TENSORS, names["f"])
    tk.save({"a": W, "b": W}, names["tied"])
    torch.save({}, names["pt"])
    scope = (
        globals() | names | {"torch": torch, "t": torch.tensor(W), "data": names["f"].read_bytes()}
    )
    theirs, ours = (outcome(lambda p=p: eval(expression, scope | vars(p))) for p in packages)
    assert ours == theirs != "NameError"


@pytest.mark.parametrize("code", [*WHOLE_BYTE, "F4", "F6_E2M3"])
@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_every_dtype_loads_into_torch_from_an_unaligned_file(code, backend, packages, path):
    data = tk.open({"w": random_array(np.random.default_rng(0), code, (2, 4))}).raw("w").tobytes()
    text = file_of({"w": entry(0, len(data), code, (2, 4))})[8:]
    path.write_bytes(file_of(text.ljust(81), data))
    # The reference reads F4 only through its map.
    backends = ["mmap" if code == "F4" else backend, backend]
    theirs, ours = (
        outcome(lambda p=p, b=b: p.T.save(p.T.load_file(path, backend=b)))
        for p, b in zip(packages, backends, strict=True)
    )
    assert ours == theirs


def test_torch_tensors_are_copy_on_write_views_that_compute_unaligned(packages, torch, path):
    weights = torch.rand(64, 64)
    path.write_bytes(
        before := file_of(
            file_of({"w": entry(0, 16384, shape=(64, 64))})[8:].ljust(81), weights.numpy().tobytes()
        )
    )
    with compat.safe_open(path, "pt") as file:
        tensor = file.get_tensor("w")
        assert tensor.data_ptr() == file.get_tensor("w").data_ptr() and tensor.data_ptr() % 4
    torch.testing.assert_close((tensor @ tensor).exp().sum(0), (weights @ weights).exp().sum(0))
    assert torch.equal(tensor.add_(1), weights + 1) and path.read_bytes() == before


def test_numpy_reads_are_independent_copies(path):
    tk.save({"w": W}, path)
    file = compat.safe_open(path, "np")
    file.get_tensor("w")[:] = 9
    file.get_tensors()["w"][:] = 9
    assert_same(file.get_slice("w")[:], W)


def shared_model(torch, **buffers):
    model = torch.nn.Module()
    for name, tensor in buffers.items():
        model.register_buffer(name, tensor)
    return model


def test_save_model_and_load_model_match(packages, torch, path):
    def model():
        base = torch.arange(4.0)
        return shared_model(torch, z=base, m=base, a=base[:2], t=torch.tensor(W).T)

    def run(package):
        metadata, base = {"x": "1"}, torch.ones(4)
        package.T.save_model(model(), str(path), metadata)
        results = [
            metadata,
            tk.open(path).metadata == metadata,
            dict(tk.load(path, mode="copy")),
            package.T.load_model(model(), path),
        ]
        results.append(
            outcome(lambda: package.T.save_model(model(), str(path), force_contiguous=False))
        )
        results.append(
            outcome(
                lambda: package.T.save_model(shared_model(torch, a=base[:3], b=base[1:]), str(path))
            )
        )
        for names in ("zmt", "t", "zt", "mtq"):
            tk.save({name: W.T if name == "t" else np.ones(4, "f4") for name in names}, path)
            results += [
                outcome(lambda s=s: package.T.load_model(model(), path, strict=s))
                for s in (True, False)
            ]
        results[0] = sorted(metadata.items())
        return described(results)

    assert run(packages[1]) == run(packages[0])


def test_flax_matches(reference, jax, path):
    from safetensors import flax as theirs

    from tensorkeep.compat import flax as ours

    arrays = {
        "w": jax.numpy.array(W),
        "h": jax.numpy.array(W, "bfloat16"),
        "i": jax.numpy.arange(3),
    }
    ours.save_file(arrays, path, {"k": "v"})
    assert (
        path.read_bytes() == ours.save(arrays, {"k": "v"}) == theirs.save(dict(arrays), {"k": "v"})
    )
    assert list(ours.load_file(path)) == list(theirs.load_file(path))
    for loaded in (ours.load_file(path), ours.load(path.read_bytes())):
        assert all(isinstance(array, jax.Array) for array in loaded.values())
        assert_same(loaded, arrays)


@posix_only
def test_where_the_reference_is_wrong_we_are_right(packages, torch, path):
    theirs, ours = packages
    z = torch.tensor([1j])
    assert theirs.N.load(theirs.N.save({"w": W.T}))["w"].tolist() != W.T.tolist()
    assert ours.N.load(ours.N.save({"w": W.T}))["w"].tolist() == W.T.tolist()
    assert ours.T.load(ours.T.save({"z": z.conj()}))["z"].tolist() == [-1j]
    narrow = {code: np.ones(4, DTYPES[code]) for code in ("BF16", "F8_E4M3", "F4")}
    ours.N.save_file(narrow, path)
    assert_same(ours.N.load_file(path), narrow)
    path.with_name("plain").touch()
    assert path.stat().st_mode == path.with_name("plain").stat().st_mode
    assert ours.N.load(ours.N.save({}, {})) == {}
    lone = shared_model(torch, part=torch.arange(4.0)[1:])
    with pytest.raises(RuntimeError):
        theirs.T.save_model(lone, str(path))
    ours.T.save_model(lone, str(path))
    assert ours.S.safe_open(path, "np").get_slice("part")[2:1].shape == (0,)
    masked = {"m": np.ma.array([1], mask=[True])}
    assert theirs.N.load(theirs.N.save(masked))["m"].tolist() == [1]
    with pytest.raises(TypeError, match="mask"):
        ours.N.save(masked)
    with pytest.raises(compat.SafetensorError, match="__metadata__"):
        ours.N.save({"__metadata__": W})


@pytest.mark.parametrize("index", [np.s_[-1:], np.s_[:, :-1], np.s_[..., -3:-1], np.s_[-9:]])
def test_negative_slice_bounds_give_values(path, index):
    tk.save({"w": CUBE}, path)
    with compat.safe_open(path, "np") as file:
        part = file.get_slice("w")
    assert_same(part[index], CUBE[index])


def test_advice_is_for_a_caller_of_the_drop_in(path, monkeypatch):
    from tensorkeep.compat.numpy import load, save_file

    with pytest.raises(compat.SafetensorError, match=r"Use tensorkeep\.load\(path, repair=True"):
        load(tk.dumps({"w": W}) + b"x")
    with pytest.raises(compat.SafetensorError, match=r"Name a file in it: "):
        save_file({"w": W}, path.parent)
    save_file({"w": W}, path)

    def refuse(*paths):
        raise OSError(errno.ENOSYS, "no rename")

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(compat.SafetensorError, match="or remove the old file first"):
        save_file({"w": -W}, path)
    path.unlink()
    save_file({"w": -W}, path)
    assert_same(tk.load(path), {"w": -W})
