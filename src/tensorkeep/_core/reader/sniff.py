"""What a file is, from its first bytes."""

from __future__ import annotations

import re
from typing import Any

from ..errors import FormatError
from ..header import limits
from ..messages import quoted
from ..storage.source import Source

PREFIX_BYTES = 512
EXTENSIONS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz", ".npy")  # of all formats
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

UNPACKED = (
    "is a PyTorch file that was unpacked, as programs do with what looks like a zip archive. Open "
    "the original file, or zip the folder that holds data.pkl again, with the folder itself inside."
)
DEEPSPEED = (
    "is part of a DeepSpeed ZeRO checkpoint, whose weights lie in flat pieces in each rank's "
    "optimizer states. Open the folder that has the files of every rank."
)

# Its protocol, or how protocols 0 and 1 begin a dict, a list or an object.
_PICKLE = rb"\x80[\2-\5].|\([dl]p\d|[}\]]q[\0\1]|c(collections|copy_reg|numpy|torch)[\w.]*\n"
_FROM_THERE = "and save the arrays from there."
# Formats with no magic number, by how their writers begin them.
_PATTERNS = (
    (
        rb"\x08[\1-\x1f][\x12\x1a\x22\x28\x32\x3a]",
        f"is an ONNX model. Read its initializers with the `onnx` package, {_FROM_THERE}",
    ),
    (
        rb"([\x81-\x8f]|\xde..)([\xa1-\xbf]|\xd9.)[\w/.-]",
        "is msgpack, as flax writes it. Read it with flax.serialization.msgpack_restore, and save "
        "the result with tensorkeep.save_tree.",
    ),
    (rb"....TFL3", f"is a TFLite model. Read it with LiteRT, {_FROM_THERE}"),
)

# What people download or name by mistake, and the way out.
_MISTAKES = (
    (b"version https://git-lfs", "is a Git LFS pointer, not the weights. Run `git lfs pull`."),
    (
        b"GGUF",
        "is a GGUF file. Get the safetensors release, or read it with the `gguf` package, "
        "as the guide shows.",
    ),
    (
        b"\x89HDF\r\n",
        "is an HDF5 file. Read it with h5py or keras, and save the arrays from there.",
    ),
    (b"\x1f\x8b\x08", "is compressed with gzip. Unpack it first."),
    (b"\x28\xb5\x2f\xfd", "is compressed with zstd. Unpack it first."),
)


def container(prefix: bytes) -> str | None:
    """One of "safetensors", "zip", "legacy", "pickle", "npy" and "index", or None."""
    has_length = len(prefix) >= 8 and int.from_bytes(prefix[:8], "little") <= limits.HEADER_BYTES
    # First, because a header of 640 bytes makes a file begin like a pickle.
    if has_length and prefix[8:9] in b"{ \t\r\n":
        return "safetensors"
    if prefix.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if prefix.startswith(b"\x80") and LEGACY_MAGIC.to_bytes(10, "little") in prefix[:24]:
        return "legacy"
    if prefix.startswith(b"L%d" % LEGACY_MAGIC):  # before protocol 2
        return "legacy"
    # A frame of protocol 4 looks like a length, and any other start with one is safetensors.
    if re.match(_PICKLE, prefix, re.DOTALL) and (not has_length or prefix[2] == 0x95):
        return "pickle"
    if prefix.startswith(b"\x93NUMPY"):
        return "npy"
    if not has_length and _text(prefix).startswith(b"{"):
        return "index"
    return None


def mistake(prefix: bytes) -> str | None:
    """The rest of a sentence about a file that is no checkpoint, if it is of a known kind."""
    if not prefix:
        return "is empty (0 bytes). Download or save it again."
    for magic, message in _MISTAKES:
        if prefix.startswith(magic[: max(9, len(prefix))]):  # a stream gives only nine bytes
            return message
    if prefix[257:262] == b"ustar":
        return (
            "is a tar archive. Unpack it; or, if it is in the tar format of the first PyTorch "
            "releases, load it with torch and save it again."
        )
    if not prefix.strip(b"\0") and len(prefix) >= 8:
        return "begins with zeros, like a download that never filled it in. Download it again."
    if len(prefix) > 4 and not prefix[4:8].strip(b"\0"):
        return None  # a plausible length, whatever its low bytes spell
    if _text(prefix).startswith(b"<"):
        return (
            "is an HTML page, not the weights: the server sent a login or error page. "
            "Download it again from the file's direct link, signed in if the model is gated."
        )
    for pattern, message in _PATTERNS:
        if re.match(pattern, prefix, re.DOTALL):
            return message
    if prefix.isascii() and b"".join(prefix.split()).decode().isprintable():
        return (
            f"is text that begins {quoted(prefix.decode(), 60)}, not a safetensors file. If it is "
            "a server's error message, download it again. A shard index must be plain JSON from "
            "its first character."
        )
    return None


def check_is_safetensors(prefix: bytes, label: str, way_out: str) -> None:
    """Raise if the first bytes are surely those of something else."""
    kind = container(prefix)
    if kind is None and (problem := mistake(prefix)):
        raise FormatError(f"{label} {problem}")
    if kind not in (None, "safetensors"):
        what = {"zip": "a zip archive", "npy": "a numpy file", "index": "JSON"}.get(
            kind, "a pickle"
        )
        raise FormatError(f"{label} is {what}, not a safetensors file. {way_out}")


def resemblance(data: bytes) -> str:
    """What stray bytes look like."""
    kinds = {
        "zip": "another zip archive",
        "legacy": "another PyTorch file",
        "npy": "a numpy array",
        "pickle": "a pickle",
        "safetensors": "a safetensors file",
    }
    if not data.strip(b"\0"):
        return "padding of zeros"
    if kind := kinds.get(str(container(data)) if len(data) > 8 else ""):
        return kind
    return f"{'text' if data.isascii() else 'other data'} ({quoted(data[:24])})"


def _text(prefix: bytes) -> bytes:
    """Skip to the first ASCII character that is not white space, past any byte order mark."""
    return prefix.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")


class Probe:
    """A source, and what its first bytes say."""

    __slots__ = ("container", "members", "prefix", "source")

    def __init__(self, source: Source, prefix: bytes = b"") -> None:
        self.source = source
        self.prefix = prefix or source.read(0, min(source.size, PREFIX_BYTES))
        self.container = container(self.prefix)
        self.members: dict[str, Any] | None = None  # `archive.members`, once a zip is being read
