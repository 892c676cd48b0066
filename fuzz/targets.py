"""One function for each parser, with its seeds. Each may raise `tk.Error`, and nothing else."""

import io
import json
import pickle
import tempfile
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from dataclasses import replace
from pathlib import Path

import forge
import ml_dtypes
import numpy as np

import tensorkeep as tk
from tensorkeep._core.header import codec, compact, index

W = np.arange(6, dtype="float32").reshape(2, 3)
DATA = bytes(range(48))
ENTRIES = {
    "w": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
    "p": {"dtype": "F6_E2M3", "shape": [4, 8], "data_offsets": [24, 48]},
}


def framed(text, data=b""):
    return len(text).to_bytes(8, "little") + text + data


def read_everything(data, **options):
    checkpoint = tk.open(data, **options)
    # A file may rightly expand to a gigabyte, which would only slow the search down.
    if sum(info.nbytes for info in checkpoint.infos.values()) < 1 << 20:
        tk.verify(checkpoint)
        tk.load(checkpoint)
        if checkpoint.aliases or options.get("mode"):
            tk.load(checkpoint, mode="copy")
    return checkpoint


def fuzz_header(data):
    """The first byte picks the length of the data, so that a changed header can still fit it."""
    text = data[1:]
    fast = compact.parse_compact(text)
    if fast is not None:
        fast = codec.HeaderColumns(*fast, 8 + len(text), {})
        try:
            plain = codec.parse_json(text, "file")
        except tk.Error as error:
            raise AssertionError("the fast parser took what the plain one refuses") from error
        assert replace(fast, specs=list(map(str, fast.specs))) == replace(
            plain, specs=list(map(str, plain.specs))
        )
    file = framed(text, bytes(data[0] if data else 0))
    read_everything(file, repair=True, mode="copy")
    read_everything(file)


def header_seeds():
    empty = {"dtype": "U8", "shape": [0], "data_offsets": [48, 48], "x": [1.5, None, {"y": True}]}
    headers = [
        ENTRIES,
        {"__metadata__": {"k": 'é"\n'}, **ENTRIES},
        {**ENTRIES, "é😀": empty, "t": ENTRIES["w"]},
    ]
    styles = [{"separators": (",", ":")}, {"indent": 1, "ensure_ascii": False}]
    return [b"\x30" + json.dumps(h, **style).encode() for h in headers for style in styles]


def fuzz_records(data):
    """Three lines: the aliases, checksums and tree records."""
    keys = ["tensorkeep.aliases", "tensorkeep.checksums", "tensorkeep.tree"]
    records = {
        k: line for k, line in zip(keys, data.decode("latin1").split("\n"), strict=False) if line
    }
    file = framed(json.dumps({"__metadata__": records, **ENTRIES}).encode(), DATA)
    read_everything(file)
    if "tensorkeep.tree" in records:
        tk.load_tree(file)
    tk.load(file, verify=True)


def records_seeds():
    arrays = tk.load(framed(json.dumps(ENTRIES).encode(), DATA), mode="copy")
    w, p = arrays["w"], arrays["p"]
    tree = {
        **arrays,
        "t": [w, (w.T, p[::-1, 2:])],
        (1, "k"): [{1, (2,)}, deque([1.5], 3), Namespace(a=b"x"), np.random.default_rng(0)],
        3: {"x": float("nan"), "n": 2**70, "s": "a", "z": None},
    }
    buffer = io.BytesIO()
    tk.save_tree(tree, buffer, dedup="views", checksums=True)
    file = buffer.getvalue()
    aliases, checksums, tree = json.loads(file[8:-48])["__metadata__"].values()
    return [text.encode() for text in (aliases, f"\n{checksums}", f"{aliases}\n\n{tree}")]


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def fuzz_stream(data):
    """A stream gives what the same bytes do as a file, up to where that file ends."""
    tk.verify(Pipe(data))
    stream = Pipe(data)
    given = {name: array.tobytes() for name, array in tk.iter_load(stream)}
    try:
        others = [tk.loads(data[: stream.tell()]), tk.load(Pipe(data))]
    except tk.Error as error:
        raise AssertionError("iter_load took what load refuses") from error
    for other in others:
        assert given == {name: array.tobytes() for name, array in other.items()}


def stream_seeds():
    arrays = {"w": W, "tied": W, "view": W.T, "none": W[:0], "p": np.zeros(4, "float4_e2m1fn")}
    return [tk.dumps(arrays, dedup="views", checksums=has) + b"more" for has in (False, True)]


def fuzz_index(data):
    fast = index.parse_runs(data)
    try:
        plain = index.parse_json(data, "index")
    except tk.FormatError:
        assert not fast
        raise
    assert not fast or {f: set(n) for f, n in fast.items()} == {f: set(n) for f, n in plain.items()}
    for file in plain:
        assert ".." not in file.split("/") and not file.startswith("/") and "\\" not in file


def index_seeds():
    text = json.dumps(
        {"metadata": {"total_size": 1}, "weight_map": {"a": "./m-1.safetensors", "é": "s\\b.bin"}}
    )
    usual = index.encode(dict(zip("abcde", "xxyxx", strict=True)), {"metadata": {"total_size": 1}})
    return [usual, *[text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")]]


def _objects(extra=()):
    data = forge.storage(12, extra=extra)
    w = forge.tensor(data, (2, 3), (3, 1), 2)
    bytes_ = forge.storage(48, kind="Untyped", extra=extra)
    module = {
        "_parameters": {"w": forge.call("torch._utils._rebuild_parameter", w, True, {})},
        "_buffers": {"b": w},
    }
    module |= {"_modules": {}, "_non_persistent_buffers_set": forge.call("builtins.set", ["b"])}
    return [
        {
            "w": w,
            "n": forge.tensor(data, (3, 2), (1, 0), 0, {"neg": True}),
            1: [None, 1.5, (True, "s")],
        },
        {
            "m": forge.call("a.Net", state=module),
            "o": forge.call("a.Box", w, state={"t": w}),
            "d": data,
        },
        forge.call(
            "torch._utils._rebuild_tensor_v3",
            bytes_,
            1,
            (2, 2),
            (2, 1),
            False,
            {},
            forge.name("torch.float4_e2m1fn_x2"),
        ),
        forge.call(
            "torch._tensor._rebuild_from_type_v2",
            forge.name("torch._utils._rebuild_tensor"),
            None,
            (data, 0, (2,), (1,)),
            {},
        ),
        [
            w,
            forge.call("torch._utils._rebuild_sparse_tensor", w),
            forge.call("torch.Size", (1, 2)),
            forge.call("torch.device", "cuda", 0),
        ],
    ]


def fuzz_pickle(data):
    file = forge.zipped({"a/data.pkl": data, "a/data/0": DATA})
    if sum(info.nbytes for info in read_everything(file).infos.values()) < 1 << 20:
        tk.load_tree(file)


def pickle_seeds():
    plain = [
        OrderedDict(a=W.T, b=np.float64(1), c=W.astype(ml_dtypes.bfloat16), d=W.astype(">i2")),
        {
            (1, "k"): {1, 2},
            np.int8(1): [b"x", bytearray(b"y"), 1j, Counter("ab"), frozenset("a"), 2**70],
        },
    ]
    return [
        *map(forge.pickled, _objects()),
        *[pickle.dumps(p, n) for p in plain for n in (2, 4, 5)],
    ]


def fuzz_file(data):
    read_everything(data, mode="copy")


def zip_seeds():
    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    seeds = [
        forge.zip_file(_objects()[0], {"0": DATA}, method, byteorder=b"big") for method in methods
    ]
    for write in (np.savez, np.savez_compressed, lambda file, a, b: np.save(file, a)):
        buffer = io.BytesIO()
        write(buffer, a=W.T, b=W.astype(">u2"))
        seeds.append(buffer.getvalue())
    return seeds


def legacy_seeds():
    objects = [*_objects((None,))[:2], _objects((("v", 1, 10),))[0]]
    return [forge.legacy_file(value, {"0": (12, DATA)}) for value in objects]


def bare_seeds():
    buffer = io.BytesIO()
    np.save(buffer, {"w": W, "step": 1})
    return [*[pickle.dumps({"w": W, "t": [W.T, 1.5]}, n) for n in (2, 4, 5)], buffer.getvalue()]


def fuzz_script(data):
    """The code, nine NUL bytes, and the pickle."""
    code, _, module = data.partition(bytes(9))
    members = {"data.pkl": module, "code/__torch__.py": code, "constants.pkl": b"", "data/0": DATA}
    read_everything(forge.zipped({f"a/{name}": data for name, data in members.items()}))


def script_seeds():
    code = b'class Net(Module):\n  __parameters__ = ["w", ]\n  __buffers__ = ["b", ]\n'
    w = forge.tensor(forge.storage(12), (2, 3), (3, 1), 2)
    inner = forge.call("__torch__.Net", state={"w": w, "b": None, "training": True, "other": w})
    outer = forge.call("__torch__.Net", state={"w": w, "b": w, "inner": inner})
    return [code + bytes(9) + forge.pickled(outer)]


PIECE = forge.zip_file(forge.tensor(forge.storage(12), (2, 3), (3, 1)), {"0": DATA})


def read_folder(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        read_everything(folder, mode="copy").close()


def fuzz_listing(data):
    read_folder({".metadata": data, "__0_0.distcp": PIECE})


def listing_seeds():
    corners = [(0, 0), (0, 3), (2, 0), (2, 3)]
    return [forge.listing([(at, (2, 3)) for at in corners], (4, 6), len(PIECE))]


def fuzz_ranks(data):
    """Each line says where one rank's piece lies."""
    read_folder(
        {
            f"shard-{rank:05d}-model-00001-of-00001.safetensors": tk.dumps(
                {"w": W}, metadata={"DCP_SHARDING_INFO": line}
            )
            for rank, line in enumerate(data.decode("latin1").split("\n")[:4], 1)
        }
    )


def ranks_seeds():
    lines = [json.dumps({"w": {"saved_offsets": [row, 0]}}) for row in (0, 2)]
    return ["\n".join(lines).encode()]


BASE = {"w": np.arange(600, dtype="u2").reshape(2, 300), "p": np.zeros(600, "float4_e2m1fn")}


def fuzz_delta(data):
    """The record, nine bytes of 254, the table of blocks and the changes. It has no checksums."""
    record, _, rest = data.partition(b"\xfe" * 9)
    tensors = {
        "blocks": np.frombuffer(rest[:24].ljust(24), "u4").reshape(3, 2).copy(),
        "changes.0": np.frombuffer(rest[24:], "u1"),
    }
    tensors["blocks"][2, 1] += np.array(len(rest) - 24 - int(tensors["blocks"][:, 1].sum())).astype(
        "u4"
    )
    plain = tk.dumps(tensors)
    size = int.from_bytes(plain[:8], "little")
    entries = json.loads(plain[8 : 8 + size])
    entries["__metadata__"] = {"tensorkeep.delta": record.decode("latin1")}
    file = framed(json.dumps(entries).encode(), plain[8 + size :])
    tk.verify(file)
    tk.load(tk.open(BASE).adapt(tk.adapters.delta(file)))


def delta_seeds():
    new = {"n": np.ones(2, "f4"), "p": BASE["p"].copy(), "w": BASE["w"].copy()}
    new["p"][5] = 1
    new["w"].reshape(-1)[[0, 1, 2, 500]] += np.array([1, 5, 50, 500], "u2")
    buffer = io.BytesIO()
    tk.save_delta(new | {"t": new["w"]}, buffer, base=BASE | {"x": W}, metadata={"k": "v"})
    file = buffer.getvalue()
    size = int.from_bytes(file[:8], "little")
    record = json.loads(file[8 : 8 + size])["__metadata__"]["tensorkeep.delta"]
    return [record.encode() + b"\xfe" * 9 + file[8 + size :]]


TARGETS = {
    "delta": (fuzz_delta, delta_seeds),
    "header": (fuzz_header, header_seeds),
    "records": (fuzz_records, records_seeds),
    "stream": (fuzz_stream, stream_seeds),
    "index": (fuzz_index, index_seeds),
    "pickle": (fuzz_pickle, pickle_seeds),
    "zip": (fuzz_file, zip_seeds),
    "legacy": (fuzz_file, legacy_seeds),
    "bare": (fuzz_file, bare_seeds),
    "script": (fuzz_script, script_seeds),
    "listing": (fuzz_listing, listing_seeds),
    "ranks": (fuzz_ranks, ranks_seeds),
}

TOKENS = [
    *b'0 1 -1 -0 1.0 1e2 00 24 48 true null NaN " , : [ ] { } [] {} "" \\ \\u0000 '
    b"\\ud800 \\u0077".split(),
    *b'F32 F4 U8 BOOL F6_E3M2 "dtype" "shape" "w" "__metadata__" 18446744073709551616 '
    b"4294967296".split(),
    *[
        b" ",
        b"\t",
        b"\n",
        b"\0",
        b"\x7f",
        b"\xff",
        b"\xc3\xa9",
        b"\xef\xbb\xbf",
        b"\xff\xff\xff\x7f",
    ],
]


def mutated(rng, data):
    """A few small edits, by a `random.Random`. This stands in for atheris in the tests."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        at = rng.randrange(len(data) + 1)
        other = rng.randrange(len(data) + 1)
        new = rng.choice(
            [
                rng.choice(TOKENS),
                rng.randbytes(1),
                b"%d" % rng.randrange(10),
                b"",
                data[other : other + rng.randrange(40)],
            ]
        )
        data[at : at + rng.choice((0, 1, 1, len(new), rng.randrange(8)))] = new
    return bytes(data)
