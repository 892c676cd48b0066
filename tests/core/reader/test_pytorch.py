import argparse
import collections
import dataclasses
import enum
import io
import json
import os
import pathlib
import pickle
import sys
import types
import warnings
import zipfile

import forge
import numpy as np
import pytest
from support import DTYPES, WHOLE_BYTE, CountingFile, W, assert_same, run_python

import tensorkeep as tk

TENSOR = forge.tensor(forge.storage(6), (2, 3), (3, 1))
STORAGES = {"0": W.tobytes()}


def saved(torch, value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def assert_same_tree(actual, expected):
    if hasattr(expected, "shape"):
        assert_same(actual, expected)
    elif isinstance(expected, (dict, list, tuple)):
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same_tree(actual[key], expected[key])
    else:
        assert (type(actual), actual) == (type(expected), expected)


def test_burns_files_read_as_torch_reads_them(torch, burn_samples, mode):
    files = sorted(set(burn_samples.glob("*.pt")) - {burn_samples / "broken.pt"})
    assert len(files) > 50
    for file in files:
        assert_same_tree(
            tk.load_tree(file, mode=mode, verify=True), torch.load(file, weights_only=True)
        )
    with pytest.raises(tk.FormatError):
        tk.open(burn_samples / "broken.pt")


@pytest.mark.filterwarnings("ignore:The plain values")
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_what_torch_writes_reads_back(torch, protocol, zipped, mode):
    base = torch.arange(24.0).reshape(1, 2, 3, 4)
    complex_ = torch.tensor([1 + 2j, 3 - 4j])
    state = {
        "base": base,
        "tied": base.detach(),
        "views": [
            base[0, 1, 1:, ::2],
            base.permute(3, 0, 2, 1),
            base[0, 0, 0].expand(3, 4),
            base[0, 0, 0, 3],
            base[:0],
        ],
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "flags": (complex_.conj(), complex_.clone().conj().imag),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "numpy": [
            W,
            W.T,
            W.astype(DTYPES["BF16"]),
            np.float64(2.5),
            np.zeros((2, 3, 4)).transpose(1, 0, 2) + W[0, :, None, None],
        ],
        "plain": {0: None, (1, "a"): b"\xff", "set": {1, 2}, "c": 1j, "big": -(2**80), "é": 1.5},
    }
    for code in WHOLE_BYTE:
        state[code] = torch.tensor([1, 0, 1]).to(getattr(torch, DTYPES[code].name))
    data = saved(torch, state, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same_tree(tk.load_tree(data, mode=mode), state)
    checkpoint = tk.open(data, mode=mode)
    assert checkpoint.aliases == {"tied": "base"} and checkpoint.metadata == {"format": "pt"}
    assert_same(tk.loads(tk.dumps(checkpoint, dedup="views")), checkpoint)


def test_f4_pairs_are_unpacked(torch):
    pairs = torch.arange(12, dtype=torch.uint8).reshape(3, 4).view(torch.float4_e2m1fn_x2)[1:, 1:]
    assert tk.dumps(tk.open(saved(torch, {"w": pairs})), metadata={}) == tk.dumps({"w": pairs})


def test_a_training_checkpoint_with_config_objects(torch, omegaconf, monkeypatch):
    module = types.ModuleType("training")
    module.Stage = enum.Enum("Stage", "TRAIN", module="training")
    monkeypatch.setitem(sys.modules, "training", module)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 7}
    extras = {
        "args": argparse.Namespace(lr=0.1),
        "counts": collections.Counter("aab"),
        "lists": collections.defaultdict(list, a=[1]),
        "tokens": [torch.Size([2]), torch.device("cuda", 1), torch.float16],
        "opaque": [
            omegaconf.OmegaConf.create({"a": {"b": [1]}}),
            pathlib.PurePosixPath("a"),
            module.Stage.TRAIN,
            print,
        ],
    }
    data = saved(torch, state | extras)
    tree = tk.load_tree(data)
    assert_same_tree({key: tree[key] for key in state}, state)
    assert (tree["args"], tree["counts"], tree["lists"]) == (
        {"lr": 0.1},
        {"a": 2, "b": 1},
        {"a": [1]},
    )
    assert tree["tokens"] == [(2,), "cuda:1", "torch.float16"]
    assert all("placeholder" in repr(value) for value in tree["opaque"])
    assert_same(tk.load(data, root="model"), model.state_dict())
    for root in [("optimizer", "state", 0), "optimizer.state.0"]:
        assert_same(tk.load(data, root=root), optimizer.state_dict()["state"][0])
    with pytest.raises(KeyError, match="'model', 'optimizer', 'epoch'"):
        tk.open(data, root="state_dict")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_module_gives_its_state_dict(torch, zipped):
    nn = torch.nn
    shared = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(shared, nn.BatchNorm1d(2), nn.Sequential(nn.ReLU(), shared))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data = saved(torch, model, _use_new_zipfile_serialization=zipped)
    assert_same(tk.load(data), model.state_dict())
    assert_same(tk.load_tree(data), model.state_dict())
    assert tk.open(data).aliases == {"2.1.weight": "0.weight"}


def test_tensors_inside_unknown_objects_are_not_lost(torch, monkeypatch):
    module = types.ModuleType("mine")
    module.Box = dataclasses.make_dataclass("Box", ["shadow", "decay"])
    module.Pair = collections.namedtuple("Pair", "a b")
    module.Attrs = type("Attrs", (dict,), {})
    for kind in (module.Box, module.Pair, module.Attrs):
        kind.__module__ = "mine"
    monkeypatch.setitem(sys.modules, "mine", module)
    w = torch.tensor(W)
    attrs = module.Attrs(w=w)
    attrs.w, attrs.me = w, attrs
    data = saved(torch, {"ema": module.Box([w], 0.9), "pair": module.Pair(1, w), "attrs": attrs})
    assert_same(tk.load(data), {"ema.shadow.0": W, "pair.1": W, "attrs.w": W})


def test_tensors_that_cannot_be_read_are_named_and_the_rest_can(torch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        odd = {
            "sparse": torch.eye(2).to_sparse(),
            "quantized": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
            "meta": torch.ones(2, device="meta"),
            "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
            "complex128": torch.ones(2, dtype=torch.complex128),
        }
        checkpoint = tk.open(
            saved(torch, {f"the_{k}": v for k, v in odd.items()} | {"w": torch.tensor(W)})
        )
    for kind in odd:
        with pytest.raises(tk.UnsupportedError, match=f"'the_{kind}'.*{kind}"):
            checkpoint[f"the_{kind}"]
    for everything in (tk.load, tk.dumps):
        with pytest.raises(tk.UnsupportedError):
            everything(checkpoint.cast("float16"))
    assert_same(tk.load(checkpoint.select(exclude="the_")), {"w": W})


def test_sharded_bin_files_open_by_their_index(torch, tmp_path):
    files = {name: f"pytorch_model-0000{i}-of-00002.bin" for i, name in enumerate("ab", 1)}
    for name, file in files.items():
        torch.save({name: torch.tensor(W)}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same(tk.load(tmp_path), {"a": W, "b": W})
    with pytest.raises(tk.FormatError, match="PyTorch"):
        tk.open(tmp_path / "pytorch_model.bin.index.json", format="safetensors")


def test_a_file_with_no_crc_reads(torch):
    torch.serialization.set_crc32_options(False)
    try:
        data = saved(torch, torch.tensor(W))
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(tk.loads(data, verify=True), {"tensor": W})


def test_reading_is_lazy_zero_copy_and_without_torch(path):
    data = forge.zip_file(
        forge.tensor(forge.storage(10**6), (10**6,), (1,)), {"0": bytes(4 * 10**6)}
    )
    assert np.shares_memory(tk.loads(data)["tensor"], np.frombuffer(data, "u1"))
    file = CountingFile(data)
    assert list(tk.open(file)) == ["tensor"] and file.count < 2000
    path.write_bytes(data)
    assert (
        run_python(
            "import sys, tensorkeep; tensorkeep.load(sys.argv[1]); print('torch' in sys.modules)",
            path,
        )
        == "False\n"
    )


def test_rezipped_zip64_and_big_endian_files_read(mode, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    data = forge.zip_file(
        {"w": TENSOR}, {"0": W.astype(">f4").tobytes()}, zipfile.ZIP_DEFLATED, byteorder=b"big"
    )
    assert b"PK\6\6" in data
    assert_same(tk.loads(data, mode=mode), {"w": W})


def test_verify_checks_the_crc_of_the_pickle_and_of_each_storage():
    data = forge.zip_file({"name": TENSOR}, STORAGES)
    assert tk.verify(data) == tk.Verification([], 1)
    assert "'data.pkl' is damaged" in tk.verify(data.replace(b"name", b"nbme")).problems[0]
    assert "'name' is damaged" in tk.verify(data.replace(W.tobytes(), bytes(24))).problems[0]


@pytest.mark.parametrize("legacy", [False, True])
def test_a_pytorch_checkpoint_pickles_by_its_path(path, legacy):
    value = {"model": {"w": forge.tensor(forge.storage(6, extra=[None] * legacy), (3, 2), (1, 3))}}
    path.write_bytes(
        forge.legacy_file(value, {"0": (6, W.tobytes())})
        if legacy
        else forge.zip_file(value, STORAGES)
    )
    data = pickle.dumps(tk.open(path, root="model"))
    assert W.tobytes() not in data
    assert_same(pickle.loads(data), {"w": W.T})


def test_a_legacy_view_of_a_storage_is_honoured():
    part = forge.tensor(forge.storage(6, extra=(("view", 2, 4),)), (2,), (2,), 1)
    assert_same(
        tk.loads(forge.legacy_file({"w": part}, {"0": (6, W.tobytes())})),
        {"w": np.array([3, 5], "f4")},
    )


@pytest.mark.parametrize(
    "data",
    [
        forge.zip_file({"w": TENSOR}, {"0": W.tobytes()[:-4]}),
        forge.zip_file({"w": TENSOR}),
        forge.zip_file({"w": forge.tensor(forge.storage(6), (2, 3), (3, 1), 1)}, STORAGES),
        forge.zip_file({"w": forge.tensor(forge.storage(6), (2, 3), (3,))}, STORAGES),
        forge.legacy_file({"w": TENSOR}, {"0": (6, W.tobytes()[:-4])}),
        forge.legacy_file({"w": TENSOR}, {"0": (5, W.tobytes())}),
        forge.legacy_file({"w": TENSOR}, {}),
    ],
    ids=range(7),
)
def test_a_short_or_missing_storage_is_an_error_never_zeros(data):
    with pytest.raises(tk.FormatError, match="tensor 'w'"):
        tk.open(data)


def test_nothing_that_the_file_names_is_imported_or_called(tmp_path):
    value = {
        "w": TENSOR,
        "call": forge.call("os.mkdir", str(tmp_path / "ran")),
        "import": forge.call("this.s"),
        "extension": forge.Raw(b"\x82\x01)R"),
        "objects": forge.Raw(pickle.dumps(np.array([os.getcwd], object), 2)[2:-1]),
    }
    assert_same(tk.loads(forge.zip_file(value, STORAGES)), {"w": W})
    assert not (tmp_path / "ran").exists() and "this" not in sys.modules


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a.b": TENSOR, "a": {"b": TENSOR}}, "both join to the name 'a.b'"),
        (forge.Raw(b"]q\0h\0a"), "contains itself"),
        (forge.Raw(forge.name("collections.OrderedDict") + b"}b"), "not an object"),
        (forge.Raw(b"\x8e" + bytes([255] * 8)), "cut short"),
    ],
)
def test_a_senseless_pickle_is_refused(value, message):
    with pytest.raises(tk.FormatError, match=message):
        tk.open(forge.zip_file(value, STORAGES))
