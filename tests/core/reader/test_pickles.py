"""Files as people have them: TorchScript, bare pickles, odd wrappers, and files laid end to end."""

import io
import pickle
import sys
import types

import forge
import numpy as np
import pytest
from support import DTYPES, CountingFile, W, assert_same

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")
TENSOR = forge.tensor(forge.storage(6), (2, 3), (3, 1))


def written(write, *values, **options):
    file = io.BytesIO()
    for value in values:
        write(value, file, **options)
    return file.getvalue()


def npy(value, file, **options):
    np.save(file, value, **options)


@pytest.fixture
def net(torch, monkeypatch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
            self.gain = torch.nn.Parameter(torch.rand(2))
            self.register_buffer("cache", torch.ones(2), persistent=False)
            self.plain = torch.ones(2)

        def forward(self, x):
            return self.layers(x) * self.gain + self.cache + self.plain

    Net.__module__, Net.__qualname__ = "nets", "Net"
    monkeypatch.setitem(sys.modules, "nets", types.SimpleNamespace(Net=Net, __file__=__file__))
    return Net().eval()


@pytest.mark.parametrize("kind", ["compiled", "fx", "nested", "dill", "protocol 1"])
def test_a_whole_module_has_the_names_of_its_state_dict(torch, dill, net, kind):
    value = {
        "compiled": lambda: torch.compile(net, backend="eager"),
        "fx": lambda: torch.fx.symbolic_trace(net),
        "nested": lambda: torch.nn.Sequential(torch.compile(net, backend="eager")),
    }.get(kind, lambda: net)()
    options = {"dill": {"pickle_module": dill}, "protocol 1": {"pickle_protocol": 1}}.get(kind, {})
    assert_same(tk.loads(written(torch.save, value, **options)), value.state_dict())


@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_gives_its_state_dict(torch, net, how, mode):
    module = torch.jit.script(net) if how == "script" else torch.jit.trace(net, torch.ones(3, 2))
    data = written(torch.jit.save, module)
    expected = torch.jit.load(io.BytesIO(data)).state_dict()
    assert list(tk.open(data)) == list(expected) and tk.verify(data).ok
    assert_same(tk.loads(data, mode=mode), expected)
    with pytest.raises(tk.UnsupportedError, match="frozen"):
        tk.open(written(torch.jit.save, torch.jit.freeze(module)))


@pytest.mark.parametrize(
    "value",
    [
        forge.call("torch.nn.parameter.Parameter", TENSOR, True),
        forge.call("torch.nn.parameter.Parameter", TENSOR, state=(True, False, None)),
        forge.call("torch.autograd.variable.Variable", state=(TENSOR, None, None, True, False)),
        forge.call("torch.Tensor", state=(forge.storage(6), 0, (2, 3), (3, 1))),
    ],
    ids=range(4),
)
def test_an_old_wrapper_adds_nothing_to_a_name(value):
    assert_same(tk.loads(forge.zip_file({"w": value}, {"0": W.tobytes()})), {"w": W})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_from_another_device_is_read(torch, dtype):
    class OnDevice:
        def __reduce__(self):
            arguments = W.copy(), getattr(torch, dtype), "cpu", False
            return torch._utils._rebuild_device_tensor_from_numpy, arguments

    data = written(torch.save, {"w": OnDevice()})
    assert_same(tk.loads(data), torch.load(io.BytesIO(data), weights_only=False))


@pytest.mark.parametrize("protocol", range(6))
def test_a_bare_pickle_of_tensors(torch, net, protocol, mode):
    state = net.state_dict() | {"big": torch.rand(200, 300).bfloat16().T}
    checkpoint = tk.open(pickle.dumps(state, protocol), mode=mode)
    assert_same(checkpoint, state)
    assert checkpoint.metadata == {"format": "pt"}


@pytest.mark.parametrize("protocol", range(6))
def test_a_bare_pickle_of_arrays(protocol, mode):
    arrays = {"w": W, "big": np.arange(30_000.0).reshape(100, -1).T, "b": W.astype(DTYPES["BF16"])}
    value = {**arrays, "plain": [True, 1.5, 2**70, "é\n\\"]}
    assert_same(tk.loads(pickle.dumps(value, protocol), mode=mode), arrays)
    assert tk.load_tree(pickle.dumps(value, protocol))["plain"] == value["plain"]


def test_the_strings_of_python_2():
    text = pickle.dumps({"w": np.zeros(2, "u1")}, 0)
    start = text.rindex(b"g", 0, text.index(b"(V\\u0000\\u0000"))
    end = text.index(b"R", start)
    data = text[:start] + rb"S'\xff\n'" + b"\n" + text[end + 1 :]
    assert tk.loads(data)["w"].tolist() == [255, 10]


def test_large_arrays_in_a_pickle_are_not_read_until_wanted():
    data = pickle.dumps({"a": np.ones(1 << 20), "b": np.zeros(1 << 20)}, 4)
    assert list(tk.open(file := CountingFile(data))) == ["a", "b"] and file.count < 300_000
    assert np.shares_memory(tk.loads(data)["b"], np.frombuffer(data, "u1"))


def test_arrays_pickled_by_dill(dill):
    assert_same(tk.loads(dill.dumps({"w": W.T, "n": [W]})), {"w": W.T, "n.0": W})


def test_np_save_of_a_dict():
    value = {"conv": [W, -W], "step": 1}
    assert repr(tk.load_tree(written(npy, value))) == repr(value)
    np.savez(file := io.BytesIO(), net=value, w=W, notes={"a": 1})
    assert_same(
        tk.load(tk.open(file).select(exclude="notes")), {"net.conv.0": W, "net.conv.1": -W, "w": W}
    )
    with pytest.raises(tk.UnsupportedError, match="pickle with no arrays"):
        tk.open(file)["notes"]


def test_bfloat16_in_an_npz():
    np.savez(file := io.BytesIO(), w=W.astype(DTYPES["BF16"]))
    assert_same(tk.load(file), {"w": W.astype(DTYPES["BF16"])})


@pytest.mark.parametrize(
    "header",
    [
        "{'descr':'<f4','fortran_order':False,'shape':(2,3)}",
        '{ "shape" : ( 2L , 3L , ) ,\n u"descr" : "float32" , "fortran_order" : False }',
        "{'descr': 'f', 'fortran_order': False, 'shape': (0x2, 3), }" + " " * 9000,
    ],
    ids=range(3),
)
def test_any_npy_header_that_numpy_reads(header):
    data = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + W.tobytes()
    assert_same(tk.loads(data)["tensor"], np.load(io.BytesIO(data)))


ZIP = forge.zip_file({"w": TENSOR}, {"0": W.tobytes()})
OLD = forge.legacy_file(
    {"w": forge.tensor(forge.storage(6, extra=[None]), (2, 3), (3, 1))}, {"0": (6, W.tobytes())}
)


@pytest.mark.parametrize(
    ("data", "rest", "message"),
    [
        (ZIP, ZIP, "several zip archives"),
        (ZIP, bytes(9), "padding of zeros"),
        (ZIP, b"hello", "text"),
        (ZIP, OLD, "another PyTorch file"),
        (OLD, OLD, "another PyTorch file"),
        (OLD, ZIP, "another zip archive"),
        (pickle.dumps({"w": W}), pickle.dumps({"w": -W}), "a pickle"),
        (written(npy, W), written(npy, -W), "a numpy array"),
    ],
    ids=range(8),
)
def test_a_part_of_a_file_does_not_pass_for_the_whole(data, rest, message):
    assert message in tk.verify(data + rest).problems[0]
    if data != rest or data != ZIP:
        assert_same(*tk.loads(data + rest, repair=True).values(), W)


def test_a_wrapper_subclass_is_named(torch):
    from torch.testing._internal.two_tensor import TwoTensor

    with pytest.raises(tk.UnsupportedError, match=r"'w' is a 'TwoTensor'.*dequantize"):
        tk.loads(written(torch.save, {"w": TwoTensor(torch.ones(2), torch.ones(2))}))


def test_other_libraries_files_get_a_true_message(flax, keras, tmp_path):
    import flax.serialization

    keras.Sequential([keras.Input([2]), keras.layers.Dense(1)]).save(tmp_path / "m.keras")
    for source, message in [
        (tmp_path / "m.keras", "Keras model"),
        (flax.serialization.to_bytes({"params": {"w": W}}), "msgpack_restore"),
        (b"\x08\x08\x12\x07pytorch\x1a\x052.0.1:\xc5\x01\n", "ONNX"),
    ]:
        with pytest.raises(tk.FormatError, match=message):
            tk.open(source)


def test_metadata_that_is_not_text_needs_repair():
    header = (
        b'{"__metadata__":{"n":10,"l":[null]},"w":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}'
    )
    data = len(header).to_bytes(8, "little") + header + b"\7"
    with pytest.raises(tk.FormatError, match="repair=True"):
        tk.open(data)
    assert tk.open(data, repair=True).metadata == {"n": "10", "l": "[null]"}
