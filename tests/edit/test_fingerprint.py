import hashlib
import struct

import numpy as np
from support import Unseekable, W

import tensorkeep as tk

ARRAYS = {"é": W, "b": W, "a": np.int8(1)}


def test_it_is_what_the_format_page_says():
    def row(name, code, shape, data):
        texts = b"".join(struct.pack("<Q", len(text)) + text for text in (name.encode(), code))
        numbers = b"".join(struct.pack("<Q", n) for n in (len(shape), *shape))
        return texts + numbers + hashlib.sha256(data).digest()

    rows = [row("a", b"I8", (), b"\1"), *[row(n, b"F32", (2, 3), W.tobytes()) for n in "bé"]]
    assert tk.fingerprint(ARRAYS) == hashlib.sha256(b"".join(rows)).hexdigest()


def test_it_is_the_same_however_the_tensors_are_stored(tmp_path):
    np.savez_compressed(tmp_path / "m.npz", **ARRAYS | {"b": np.asfortranarray(W, ">f4")})
    tk.save(ARRAYS, tmp_path / "shards", max_shard_size=24, dedup="none", metadata={"k": "v"})
    tk.save_tree(ARRAYS | {"step": 1}, tmp_path / "tree", checksums=True, align=64)
    sources = [*tmp_path.iterdir(), Unseekable(tk.dumps(ARRAYS))]
    assert set(map(tk.fingerprint, sources)) == {tk.fingerprint(ARRAYS)}


def test_any_change_of_a_tensor_shows():
    changes = [{}, {"b": -W}, {"b": W.reshape(3, 2)}, {"b": W.view("i4")}, {"c": W[:0]}]
    assert len({tk.fingerprint(ARRAYS | change) for change in changes}) == 5
