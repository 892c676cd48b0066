"""`Format`, and the one table that lists them all.

The contract:

    name                  what `format=` calls it
    extensions            what marks such a file in a folder; content alone decides how it is read
    matches(probe)        whether a file is one
    read(probe, options)  its contents, from its headers alone

Every reader but the commonest is imported when a file needs it.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tensorkeep.errors import FormatError, advice
from tensorkeep.format import sniff
from tensorkeep.storage.source import Mode, Source
from tensorkeep.tensor.contents import Contents

if TYPE_CHECKING:
    from tensorkeep.storage.archive import Member

FormatName = Literal["safetensors", "pytorch", "numpy"]


@dataclass(slots=True)
class Options:
    """What the caller asked of a reader."""

    mode: Mode = "view"
    format: FormatName | None = None
    root: tuple[Any, ...] = ()
    strict: bool = True
    verify: bool | None = None  # None checks too, but lets `strict` decide on damaged records
    stem: str | None = None
    variant: str | None = None
    views_foreign: bool = True  # whether PyTorch and numpy files may give copy-on-write views


class Probe:
    """A source, and what its first bytes say."""

    __slots__ = ("container", "members", "prefix", "source")

    def __init__(self, source: Source) -> None:
        self.source = source
        self.prefix = source.read(0, min(source.size, sniff.PREFIX_BYTES))
        self.container = sniff.container(self.prefix)
        self.members: dict[str, Member] | None = None  # of a zip archive, once it is being read


class Format(NamedTuple):
    name: FormatName
    extensions: tuple[str, ...]
    description: str
    matches: Callable[[Probe], bool]

    def read(self, probe: Probe, options: Options) -> Contents:
        if self.name not in _readers:
            _readers[self.name] = importlib.import_module(f"tensorkeep.read.{self.name}").read
        contents = _readers[self.name](probe, options)
        if self.name != "safetensors":
            contents.is_foreign = True
        return contents


_readers: dict[str, Callable[[Probe, Options], Contents]] = {}


def _is_pytorch(probe: Probe) -> bool:
    names = probe.members or ()
    return probe.container in ("legacy", "pickle") or any(
        name.rpartition("/")[2] == "data.pkl" for name in names
    )


# The first that matches counts. What nothing recognises is a damaged safetensors file.
FORMATS = (
    Format(
        "safetensors",
        (".safetensors",),
        "a safetensors file",
        lambda probe: probe.container in ("safetensors", None),
    ),
    Format("pytorch", (".pt", ".pth", ".bin", ".ckpt"), "a PyTorch file", _is_pytorch),
    Format("numpy", (".npz", ".npy"), "a numpy file", lambda probe: True),
)
BY_NAME = {format.name: format for format in FORMATS}


def read_source(source: Source, options: Options) -> Contents:
    return read_probed(Probe(source), options)


def read_probed(probe: Probe, options: Options) -> Contents:
    label = probe.source.label
    if probe.container == "index":
        raise FormatError(
            f"{label} is JSON, not weights. If it is a shard index, open it by a path that ends "
            "with .json, beside its shards."
        )
    if probe.container is None:
        if mistake := sniff.mistake(probe.prefix):
            raise FormatError(f"{label} {mistake}")
        if options.format not in (None, "safetensors"):
            wanted = BY_NAME[options.format].description
            raise FormatError(f"{label} is not {wanted}: it begins {probe.prefix[:8]!r}.")
    if not options.views_foreign and probe.container != "safetensors":
        probe.source = probe.source.pristine()  # whose pages are dropped once they are copied
    if probe.container == "zip":
        from tensorkeep.storage import archive

        probe.members = archive.members(probe.source, options.strict)
    for format in FORMATS:
        if format.matches(probe):
            break
    if options.format not in (None, format.name):
        raise FormatError(
            f"{label} is {format.description}, not {BY_NAME[options.format].description}. "
            + advice("tensorkeep.open(path) reads it as what it is.", "Convert it first.")
        )
    return format.read(probe, options)
