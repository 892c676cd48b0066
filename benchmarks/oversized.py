"""Files past each limit. Run this to see how long each refusal takes, and how much memory."""

import io
import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "fuzz"))
import forge

W = b'"w":{"dtype":"U8","shape":[%s],"data_offsets":[0,1]%s}'


def framed(text, data=b"\0"):
    return len(text).to_bytes(8, "little") + text + data


def with_record(name, record, size=1):
    entry = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = {"__metadata__": {f"tensorkeep.{name}": record}, "w": entry}
    return framed(json.dumps(header, separators=(",", ":")).encode(), bytes(size))


def pickled(opcodes):
    return forge.zip_file(forge.Raw(opcodes), {"0": bytes(4)})


def doubling(step):
    """A node that holds its predecessor twice, sixty times over."""
    return b"Nq\0" + (b"0" + step + b"q\0") * 60


def deflated_zeros():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", b"")
        archive.infolist()[0].file_size = 1 << 40
    return buffer.getvalue()


def many_views():
    view = {"base": "w", "offset": 0, "shape": [1 << 20], "strides": [1]}
    record = {"version": 1, "aliases": {str(i): view for i in range(5000)}}
    return with_record("aliases", json.dumps(record), 1 << 20)


# What the file holds -> a function that makes it.
CASES = {
    "a header of over 100 MB": lambda: framed(b"{" + b" " * 100_000_000),
    "99 MB of empty lists": lambda: framed(
        b"{" + W % (b"1", b',"x":[' + b"[]," * 33_000_000 + b"0]") + b"}"
    ),
    "45 million values": lambda: framed(
        b"{" + W % (b"1", b',"x":[' + b"0," * 45_000_000 + b"0]") + b"}"
    ),
    "45 million dimensions": lambda: framed(b"{" + W % (b"1," * 45_000_000 + b"1", b"") + b"}"),
    "10 million dimensions": lambda: framed(b"{" + W % (b"1," * 10_000_000 + b"1", b"") + b"}"),
    "90 MB of nesting": lambda: framed(b'{"w":' + b"[" * 90_000_000),
    "a record of empty lists": lambda: with_record("tree", "[" + "[]," * 30_000_000 + "0]"),
    "a tree record of 10 million nodes": lambda: with_record(
        "tree", '{"version":1,"root":[' + "0," * 10_000_000 + "0]}"
    ),
    "views of 5,000 times the file": many_views,
    "an index of over 100 MB": lambda: b'{"weight_map":{' + b" " * 100_000_000,
    "an index of empty lists": lambda: b'{"weight_map":[' + b"[]," * 33_000_000 + b"0]}",
    "20 million pickle opcodes": lambda: pickled(b"N" * 20_000_000),
    "10 million pickled lists": lambda: pickled(b"]\x94" * 10_000_000),
    "10 million pickled calls": lambda: pickled(b"N" + b")R" * 10_000_000),
    "10 million pickled strings": lambda: pickled(b"X\2\0\0\0ab" * 10_000_000),
    "a million levels of tuples": lambda: pickled(b"N" + b"\x85" * 1_000_000),
    "a key of a million levels": lambda: pickled(b"}N" + b"\x85" * 1_000_000 + b"Ns"),
    "a key of 2**60 parts": lambda: pickled(b"}" + doubling(b"h\0h\0\x86") + b"Ns"),
    "2**60 paths": lambda: pickled(doubling(b"h\0h\0\x86")),
    "4 bytes as 4 TiB": lambda: pickled(forge.tensor(forge.storage(1), (1 << 40,), (0,))),
    "100 MB of TorchScript code": lambda: forge.zip_file(
        {}, **{"constants.pkl": b"", "code/a.py": bytes(100_000_000)}
    ),
    "a zip member of 1 TiB": deflated_zeros,
    "a zip directory of 20 MB": lambda: forge.zipped({f"{i:060000d}": b"" for i in range(350)}),
}

ATTEMPT = """
import json, sys, time, tensorkeep as tk
start = time.perf_counter()
try:
    tk.load_tree(sys.argv[1])
except tk.FormatError as error:
    seconds = time.perf_counter() - start
    peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
    print(json.dumps([str(error), seconds, peak]))
"""


def refusal(case, path):
    """The message, the seconds and the peak MiB of a fresh process that opens the file."""
    if case.startswith("an index"):  # which only its name makes one
        path = path.with_name("model.safetensors.index.json")
    path.write_bytes(CASES[case]())
    done = subprocess.run(
        [sys.executable, "-c", ATTEMPT, path], capture_output=True, text=True, check=False
    )
    path.unlink()
    if done.returncode or not done.stdout:
        raise RuntimeError(f"{case} was not refused cleanly: {done.stderr}")
    return json.loads(done.stdout)


if __name__ == "__main__":
    print("| The file holds | Seconds | Peak MiB |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name in CASES:
            _, seconds, peak = refusal(name, Path(folder) / "file")
            print(f"| {name} | {seconds:.2f} | {peak:.0f} |", flush=True)
