"""`Format`, and the one table that lists them all.

The contract:

    name                  what `format=` calls it
    extensions            what marks such a file in a folder; content alone decides how it is read
    matches(probe)        whether a file is one
    read(probe, options)  its contents, from its headers alone

Every reader but the commonest is imported when a file needs it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..errors import FormatError
from ..messages import advice
from ..options import FormatName, OpenOptions
from ..storage.location import Location
from ..storage.source import Source
from ..tensor.contents import Contents, Origin
from . import safetensors, sniff
from .sniff import Probe


class Format(NamedTuple):
    name: FormatName
    extensions: tuple[str, ...]
    description: str
    matches: Callable[[Probe], bool]
    read: Callable[[Probe, OpenOptions], Contents]


def _read_safetensors(probe: Probe, options: OpenOptions) -> Contents:
    return safetensors.read(probe, options, Origin(read_source, (probe.source, options)))


def _read_pytorch(probe: Probe, options: OpenOptions) -> Contents:
    from .pytorch.state import read

    return read(probe, options, Origin(read_source, (probe.source, options)))


def _read_numpy(probe: Probe, options: OpenOptions) -> Contents:
    from .npy import read

    return read(probe, options, Origin(read_source, (probe.source, options)))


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
        _read_safetensors,
    ),
    Format(
        "pytorch", (".pt", ".pth", ".bin", ".ckpt"), "a PyTorch file", _is_pytorch, _read_pytorch
    ),
    Format("numpy", (".npz", ".npy"), "a numpy file", lambda probe: True, _read_numpy),
)
BY_NAME = {format.name: format for format in FORMATS}


def _is_named_safetensors(label: str) -> bool:
    path = label.partition("?")[0] if "://" in label else label
    return path.lower().endswith(".safetensors")


def open_file(file: Location, options: OpenOptions, keep_open: bool = True) -> Source:
    return (file.open_whole if options.streams else file.open)(options.mode, keep_open)


def read_source(source: Source, options: OpenOptions) -> Contents:
    return read_probed(Probe(source), options)


def read_probed(probe: Probe, options: OpenOptions) -> Contents:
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
        from . import archive

        probe.members = archive.members(probe.source, options.strict)
    for format in FORMATS:
        if format.matches(probe):
            break
    if options.format not in (None, format.name):
        raise FormatError(
            f"{label} is {format.description}, not {BY_NAME[options.format].description}. "
            + advice("tensorkeep.open(path) reads it as what it is.", "Convert it first.")
        )
    is_misnamed = format.name != "safetensors" and _is_named_safetensors(label)
    if is_misnamed and options.checks_names and options.format is None:
        raise FormatError(
            f"{label} is named as safetensors, and is {format.description}. Other programs may "
            "refuse it, or run code that it holds. Rename it, or convert it."
        )
    contents = format.read(probe, options)
    contents.is_foreign = format.name != "safetensors"
    return contents
