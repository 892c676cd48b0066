import hashlib
import json
import random
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from support import W, assert_same, entry, file_of, header_of

import tensorkeep as tk

DATA = Path(__file__).parents[2] / "data"


def with_record(name, record):
    text = record if isinstance(record, str) else json.dumps(record)
    return file_of({"__metadata__": {f"tensorkeep.{name}": text}, "w": entry()}, W.tobytes())


def view(**changes):
    return {"v": {"base": "w", "offset": 0, "shape": [3], "strides": [1], **changes}}


# The files in tests/data are never written again: every later release must open them.
def test_aliases_version_1_opens():
    checkpoint = tk.open(DATA / "aliases-v1.safetensors")
    assert_same(checkpoint, {"w": W, "tied": W, "view": W.T[::-1]})
    assert checkpoint.aliases == {"tied": "w", "view": "w"}
    assert checkpoint.metadata == {"note": "kept"}


def test_checksums_version_1_opens():
    data = (DATA / "checksums-v1.safetensors").read_bytes()
    assert_same(tk.loads(data, verify=True), {"w": W})
    with pytest.raises(tk.ChecksumError):
        tk.loads(data[:-1] + b"\0", verify=True)


def test_tree_version_1_opens():
    tree = tk.load_tree(DATA / "tree-v1.safetensors")
    assert_same(tree.pop("layers")[0]["w"], W)
    assert type(tree["lr"]) is np.float32
    assert tree == {"lr": 0.5, 7: (None, True, 1, 1.5, "é"), "seed": 2**100, "best": -np.inf}


def test_tree_version_2_opens():
    tree = tk.load_tree(DATA / "tree-v2.safetensors")
    assert_same(tree.pop("w"), W)
    assert tree == {"raw": b"\0\xff", "out": Path("runs/1"), "dtype": np.dtype("float16")}


def test_tree_version_3_opens():
    tree = tk.load_tree(DATA / "tree-v3.safetensors")
    assert_same(tree.pop("recent").pop(), W)
    assert tree.pop("random").random() == random.Random(1).random()
    assert tree.pop("numpy").random() == np.random.default_rng(1).random()
    assert tree.pop("torch")["device"] == "cpu"
    assert tree == {
        "seen": {1, "a"},
        "args": Namespace(lr=0.5),
        (1, "k"): frozenset(),
        "on": "cuda:1",
    }


def test_records_are_written_as_the_docs_describe():
    data = tk.dumps({"w": W, "t": W, "v": W[::-1, 1]}, dedup="views", checksums=True)
    texts = header_of(data)["__metadata__"]
    covered = {
        "tensorkeep.aliases": hashlib.sha256(texts["tensorkeep.aliases"].encode()).hexdigest()
    }
    assert {key: json.loads(text) for key, text in texts.items()} == {
        "tensorkeep.aliases": {
            "version": 1,
            "aliases": {"t": "w", **view(offset=4, shape=[2], strides=[-3])},
        },
        "tensorkeep.checksums": {
            "version": 1,
            "sha256": {"w": hashlib.sha256(W).hexdigest()},
            "records": covered,
        },
    }


@pytest.mark.parametrize("name", ["aliases", "checksums", "tree", "future"])
def test_a_record_from_a_later_release_is_refused_by_name(name):
    with pytest.raises(tk.UnsupportedError, match=rf"tensorkeep\.{name}.*upgrade"):
        tk.open(with_record(name, {"version": 4 if name == "tree" else 2}))


@pytest.mark.parametrize(
    "aliases",
    [
        {"a": "w", "b": "a"},
        {"w": "w"},
        {"a": "absent"},
        {"a": 1},
        [],
        view(offset=4),
        view(strides=[-1]),
        view(shape=[7], strides=[0]),
        view(strides=[1, 1]),
        view(offset=True),
        view(shape=[-1]),
        view(shape=[1], strides=[2**63]),
    ],
)
def test_a_bad_alias_is_refused(aliases):
    with pytest.raises(tk.FormatError, match=r"tensorkeep\.aliases"):
        tk.open(with_record("aliases", {"version": 1, "aliases": aliases}))


@pytest.mark.parametrize(
    "text",
    ["", "[]", "{}", '{"version":true}', '{"version":1}', '{"version":1,"sha256":{"w":"x"}}'],
)
def test_a_damaged_record_is_refused(text):
    with pytest.raises(tk.FormatError, match=r"tensorkeep\.checksums"):
        tk.open(with_record("checksums", text))


@pytest.mark.parametrize(
    "root",
    [
        {"tensor": "absent"},
        [],
        {"dict": [[[], 1]]},
        {"dict": [["a", 1], ["a", 2]]},
        {"int": "x"},
        {"class": "os.system"},
    ],
)
def test_a_bad_tree_is_refused(root):
    data = with_record("tree", {"version": 1, "root": root})
    with pytest.raises(tk.FormatError, match="tree"):
        tk.load_tree(data)
    assert not tk.verify(data).ok


def test_the_optional_fields_are_read_from_a_stored_file():
    data = (DATA / "optional-fields.safetensors").read_bytes()
    assert tk.restore({"w": -W, "step": 0}, data, verify=True)[0]["step"] == 500
    assert tk.restore({"w": -W}, data, strict=False)[1].unused == ["step"]
    assert not tk.verify(data.replace(b",500]", b",501]")).ok


def test_the_noted_types_and_each_ranks_buffers_are_read_from_a_stored_file():
    class Holder:
        def state_dict(self):
            return {"counts": None, "mean": -W}

        def load_state_dict(self, state):
            self.state = state

    tk.load_into({"o": (holder := Holder())}, DATA / "noted-types.safetensors")
    assert repr(holder.state["counts"]) == "Counter({3: 2})" and (holder.state["mean"] == W).all()
    assert list(tk.open(DATA / "noted-types.safetensors")) == ["__rank_1_of_2__.o.mean", "o.mean"]
