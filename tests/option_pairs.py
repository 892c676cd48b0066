"""Every pair of save options, with a plain numpy model of what each writer must leave.

A new option joins `OPTIONS`, and a new transform joins `TRANSFORMS`. The files are judged by the
reference's reader and by hashlib, and only then by our own reader.
"""

import hashlib
import io
import itertools
import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from support import Unseekable, assert_same, header_of

import tensorkeep as tk

SHARD_BYTES = 500
METADATA = {"owner": "tests"}
PLAIN = {"step": 500, "net.rate": 0.25, "net.betas": (0.9, 0.99)}
LORA = {
    "net.a.lora_A.weight": np.arange(16, dtype="f4").reshape(2, 8),
    "net.a.lora_B.weight": np.arange(24, dtype="f4").reshape(12, 2),
}
A, B, CODES = "net.a.weight", "net.b.weight", "net.q.weight"
DROPPED = object()


class Model:
    """The arrays and plain values that a source stands for. Tied names hold one array."""

    shard_bytes, stored_before = SHARD_BYTES, None

    def __init__(self, case):
        rng = np.random.default_rng(case.seed)

        def whole_numbers(*shape, dtype="f4"):  # so that every transform is exact
            return rng.integers(-50, 50, shape).astype(dtype)

        self.arrays = {
            A: whole_numbers(12, 8),
            B: whole_numbers(12, 8),
            "net.layers.0.x": whole_numbers(5, 7, dtype="f8"),
            "net.layers.2.x": whole_numbers(60, dtype="i2"),
            "net.empty": whole_numbers(0, 3),
            "net.scalar": whole_numbers(),
        }
        if case.sharing != "none":
            self.arrays["net.tied"] = self.arrays[B]
        if case.sharing == "views":
            self.arrays |= {"net.row": self.arrays[B][3], "net.turned": self.arrays[B].T[::-1]}
        if case.transform == "dequantize":
            self.arrays[CODES] = whole_numbers(6, 40).clip(-8, 8).astype("float8_e4m3fn")
            self.arrays[f"{CODES}_scale"] = np.array(0.5, "f4")
        if case.transform == "quantize":
            self.arrays[A][:, 0] = 448  # so that every scale is 1
        self.plain = dict(PLAIN) if case.tree else {}
        # A transform's source is a file that has them.
        self.has_checksums = bool(case.transform) if case.checksums is None else case.checksums

    def tree(self):
        flat = self.arrays | self.plain
        return {
            "net": {k.removeprefix("net."): v for k, v in flat.items() if k.startswith("net.")},
            **{k: v for k, v in flat.items() if not k.startswith("net.")},
        }

    def rename(self, change):
        self.arrays = {change(k): v for k, v in self.arrays.items() if change(k) is not DROPPED}
        self.plain = {change(k): v for k, v in self.plain.items() if change(k) is not DROPPED}

    def change_floats(self, change):
        made = {id(v): change(v) if v.dtype.kind == "f" else v for v in self.arrays.values()}
        self.arrays = {name: made[id(array)] for name, array in self.arrays.items()}


def select(source, model):
    model.rename(lambda name: DROPPED if name in (B, "net.rate") else name)
    return source.select(exclude=[r"b\.weight|rate$"])


def rename(source, model):
    model.rename(lambda name: name.replace("net.", "model.inner."))
    return source.rename((r"^net\.", "model.inner."))


def renumber(source, model):
    model.rename(lambda name: name.replace("layers.2", "layers.1"))
    return source.renumber(r"layers\.(\d+)")


def tie(source, model):
    model.arrays["net.z"] = model.arrays[A]
    return source.tie("net.z", A)


def cast(source, model):
    model.change_floats(lambda array: array.astype("f2"))
    return source.cast("float16")


def transpose(source, model):
    model.arrays[B] = model.arrays[B].T.copy()
    return source.transpose(r"b\.weight")


class Counting:
    """Gives another result each time, so that a second run shows in the values."""

    def __init__(self):
        self.calls = 0

    def __call__(self, array):
        self.calls += 1
        return array + self.calls


def mapped(source, model):
    model.arrays[A] = model.arrays[A] + 1
    return source.map(Counting(), where=r"a\.weight")


def split(source, model):
    whole = model.arrays.pop(A)
    model.arrays |= {"net.q": whole[:, :3].copy(), "net.k": whole[:, 3:].copy()}
    return source.split(A, {"net.q": 3, "net.k": 5}, axis=1)


def partition(source, model):
    model.arrays[A] = model.arrays[A][:, 3:6].copy()
    return source.partition(1, 3, {r"a\.weight": 1})


def unpartition(source, model):
    model.arrays[A] = model.arrays[A].copy()
    axes = {r"a\.weight": 1}
    return tk.unpartition(*[source.partition(rank, 3, axes) for rank in range(3)], axes=axes)


def map_and_split(source, model):
    return split(mapped(source, model), model)


def concat(source, model):
    model.arrays["net.both"] = np.concatenate([model.arrays.pop(A), model.arrays.pop(B)], 1)
    return source.concat([A, B], "net.both", axis=1)


def dequantize(source, model):
    scale = model.arrays.pop(f"{CODES}_scale")
    model.arrays[CODES] = model.arrays[CODES].astype("f4") * scale
    return source.dequantize("float32", config={"quant_method": "fp8"})


def quantize(source, model):
    model.arrays[A] = model.arrays[A].astype("float8_e4m3fn").astype("f4")
    return source.adapt(tk.adapters.quantize("fp8", where=r"a\.weight")).dequantize("float32")


def lora(source, model):
    down, up = LORA.values()
    model.arrays[A] = model.arrays[A] + up @ down
    return source.adapt(tk.adapters.lora(LORA))


def layout(source, model):
    model.arrays["net.a.kernel"] = model.arrays.pop(A).T.copy()
    kinds = {r"net\.a$": "linear", "": "keep"}
    return source.adapt(tk.adapters.layout("pytorch", "flax", kinds))


def merge(source, model):
    model.arrays["more"] = np.arange(70.0)
    return tk.merge(source, {"more": np.arange(70.0)})


def combine(source, model):
    model.change_floats(lambda array: np.array(array + array))
    return tk.combine(np.add, source, source)


def combine_whole(source, model):
    model.arrays[A] = model.arrays[A] + 1
    return tk.combine(Counting(), source, where=r"a\.weight", whole=True)


def delta(source, model):
    for _ in range(2):
        model.arrays[A] = model.arrays[A].copy()
        model.arrays[A][3, 2] += 1
        file = io.BytesIO()
        tk.save_delta(model.tree() if model.plain else model.arrays, file, base=source)
        source = source.adapt(tk.adapters.delta(file.getvalue()))
    return source


TRANSFORMS = {
    function.__name__: function
    for function in (
        *(select, rename, renumber, tie, cast, transpose, mapped, split, map_and_split, concat),
        *(dequantize, quantize, lora, layout, merge, combine, combine_whole, delta),
        *(partition, unpartition),
    )
}
OPTIONS = {
    "transform": [None, *TRANSFORMS],
    "dedup": ["tied", "views", "none"],
    "sharing": ["none", "ties", "views"],
    "threads": [None, 1, 3],
    "shards": [False, True],
    "checksums": [None, False, True],
    "durable": [None, False, True],
    "tree": [False, True],
    "store": [False, True],
    "metadata": [False, True],
    "progress": [False, True],
    "align": [8, 64],
}


def cases(seed, **fixed):
    """A few cases, among which each two options take each pair of their values."""
    rng, options = random.Random(seed), OPTIONS | fixed

    def pairs_of(case):
        return set(itertools.combinations(case.items(), 2))

    left = {
        ((a, x), (b, y))
        for a, b in itertools.combinations(options, 2)
        for x, y in itertools.product(options[a], options[b])
    }
    while left:
        wanted = dict(min(left, key=repr))
        tries = [{k: rng.choice(own) for k, own in options.items()} | wanted for _ in range(30)]
        best = max(tries, key=lambda case: len(pairs_of(case) & left))
        left -= pairs_of(best)
        yield SimpleNamespace(**best, seed=rng.getrandbits(32))


def source_of(case, model, folder):
    """What to save: the caller's own arrays or tree, or a transform of a file that holds them."""
    if case.transform is None:
        return model.tree() if case.tree else dict(model.arrays)
    path = folder / "source"
    save = tk.save_tree if case.tree else tk.save
    save(model.tree() if case.tree else model.arrays, path, dedup="views", checksums=True)
    source = tk.open(path, mode=["view", "copy", "writable"][case.seed % 3])
    return TRANSFORMS[case.transform](source, model)


def options_of(case, model):
    model.progress = []
    return {
        "dedup": case.dedup,
        "threads": case.threads,
        "max_shard_size": SHARD_BYTES if case.shards else None,
        "checksums": case.checksums,
        "durable": case.durable,
        "align": case.align,
        "metadata": METADATA if case.metadata else None,
        "progress": (lambda *step: model.progress.append(step)) if case.progress else None,
    }


def files_at(dest):
    """The bytes of the one file or of each shard, and the index if there is one."""
    if isinstance(dest, bytes):
        return {"": dest}, None
    if isinstance(dest, Path):
        paths = dest.iterdir() if dest.is_dir() else [dest]
        files = {path.name: path.read_bytes() for path in paths}
    else:
        import fsspec

        store = fsspec.filesystem("memory")
        files = {path.rpartition("/")[2]: store.cat(path) for path in store.find(dest)}
    index = files.pop("model.safetensors.index.json", None)
    return files, index and json.loads(index)


def judge(dest, case, model, reference):
    files, index = files_at(dest)
    stored, homes, aliases = {}, {}, {}
    for file, data in files.items():
        arrays, metadata = reference.load(data), header_of(data).get("__metadata__", {})
        assert not stored.keys() & arrays.keys()
        stored |= arrays
        for name, array in arrays.items():
            start = (
                8 + int.from_bytes(data[:8], "little") + header_of(data)[name]["data_offsets"][0]
            )
            is_aligned = case.align > 8 and array.nbytes % case.align == 0
            assert start % (case.align if is_aligned else array.itemsize) == 0
        homes |= dict.fromkeys(arrays, file)
        records = {k: json.loads(v) for k, v in metadata.items() if k.startswith("tensorkeep.")}
        assert {k: metadata[k] for k in metadata.keys() - records.keys()} == (
            METADATA if case.metadata else {}
        )
        digests = {name: hashlib.sha256(a.tobytes()).hexdigest() for name, a in arrays.items()}
        recorded = records.get("tensorkeep.checksums", {}).get("sha256")
        assert recorded == (digests if model.has_checksums else None)
        for name, entry in records.get("tensorkeep.aliases", {}).get("aliases", {}).items():
            aliases[name] = arrays[entry] if isinstance(entry, str) else _view(arrays, **entry)
        if case.shards and sum(array.size > 0 for array in arrays.values()) > 1:
            assert sum(array.nbytes for array in arrays.values()) <= model.shard_bytes
    assert (index is not None) == (len(files) > 1) == case.shards
    if index:
        assert index["weight_map"] == homes
        assert index["metadata"]["total_size"] == sum(a.nbytes for a in stored.values())
    assert not stored.keys() & aliases.keys()
    assert_same(stored | aliases, model.arrays)

    if model.stored_before is not None:
        assert model.stored_before & model.arrays.keys() <= stored.keys()
    elif case.dedup == "none":
        assert not aliases
    else:
        assert len({id(model.arrays[name]) for name in stored}) == len(stored)
        if case.sharing == "views" and case.transform in (None, "rename", "renumber"):
            assert any(name.endswith(".row") for name in aliases) == (case.dedup == "views")

    assert_same(tk.load(dest, mode="copy", verify=True), model.arrays)
    assert tk.fingerprint(dest) == tk.fingerprint(model.arrays)
    if not index:
        assert_same(dict(tk.iter_load(Unseekable(*files.values()))), model.arrays)
    assert tk.verify(dest) == tk.Verification([], len(model.arrays) if model.has_checksums else 0)
    if case.tree:
        flat = tk.flatten(tk.load_tree(dest, mode="copy"))
        assert {k: flat[k] for k in flat.keys() - model.arrays.keys()} == tk.flatten(model.plain)
    if model.progress:
        dones, totals = zip(*model.progress, strict=True)
        assert list(dones) == sorted(dones) and set(totals) == {dones[-1]}


def _view(arrays, base, offset, shape, strides):
    places = offset + np.tensordot(strides, np.indices(shape), 1)
    return arrays[base].reshape(-1)[places]
