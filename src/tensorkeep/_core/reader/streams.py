"""A safetensors file that arrives on a stream. The header says where it ends, so no more is read.

Once the header has come, the usual reader makes the table. A caller then chooses what becomes of
the data:

    "hold"    each tensor stays in memory, which is what a load returns
    "spool"   the file waits on a disk, so that a stream that breaks off has changed nothing
    "once"    nothing is kept, and the caller reads in file order
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..checkpoint import Checkpoint, contents_of, load_table, options_of
from ..errors import FormatError
from ..header import codec
from ..messages import repair_advice
from ..options import OpenOptions
from ..storage.incoming import Incoming
from ..storage.local_sources import Spooled
from ..tensor.base import Tensor
from ..tensor.contents import Contents
from ..tensor.stored import Stored
from ..tensor.table import Table
from . import sniff
from .formats import read_probed, read_source
from .sniff import Probe


def receive_header(stream: Incoming, strict: bool = True) -> tuple[bytes, codec.HeaderColumns]:
    """The bytes before the data, and what they say. It sets the stream's size."""
    label = stream.label
    prefix = stream.take(9).tobytes()
    sniff.check_is_safetensors(
        prefix, label, "Only safetensors can be read as it arrives. Save it to a file first."
    )
    size = codec.length(prefix, len(prefix) if len(prefix) < 9 else None, label)
    prefix += stream.take(max(0, size - 1)).tobytes()
    codec.length(prefix, len(prefix), label)
    text = prefix[8 : 8 + size]
    header = codec.decode(text, None, label, strict)
    stream.size = header.file_size
    stream.on_end = lambda position: codec.decode(text, position, label, strict)
    return prefix, header


def read(stream: Incoming, options: OpenOptions) -> Contents:
    prefix, header = receive_header(stream, options.strict)
    if options.streams == "spool":
        spooled = Spooled(options.mode, stream.label)
        spooled.file.write(prefix)
        stream.skip_to(stream.size, spooled.file.write)
        return read_source(spooled.finished(), options)
    # Each tensor has memory of its own, so there is no need of a copy.
    stream.mode = "view" if options.mode == "view" else "writable"
    contents = read_probed(Probe(stream, prefix), options)
    # As objects, since a table of columns would ask for a view of all the data.
    contents.table = Table.of(contents.table)
    if options.streams == "hold":
        for begin, end in dict.fromkeys(zip(header.begins, header.ends, strict=True)):
            if begin < end:
                stream.hold(header.data_start + begin, end - begin)
        stream.skip_to(stream.size)
        stream.needs = 0
    return contents


def check_ends(stream: Incoming, strict: bool) -> None:
    """Read to the end of the file, and raise if the stream goes on."""
    stream.skip_to(stream.size)
    if strict and stream.take(1).size:
        raise FormatError(
            f"{stream.label} has trailing bytes after its last tensor: its header describes "
            f"{stream.size:,} bytes. {repair_advice('to read it anyway')}"
        )


def each_tensor(
    stream: Incoming, opened: Callable[[], Checkpoint[Any]]
) -> Iterator[tuple[str, Any]]:
    """Hold each stored tensor in turn, and load it with its aliases."""
    checkpoint = opened()
    stream.needs = 0
    groups: dict[tuple[int, int], dict[str, Tensor]] = {}
    for name, (tensor, _) in contents_of(checkpoint).table.items():
        stored: Any = tensor.inputs[0] if tensor.inputs else tensor
        assert isinstance(stored, Stored)
        groups.setdefault((stored.start, stored.base().spec.nbytes), {})[name] = tensor
    for start, size in sorted(groups):
        if size:
            stream.hold(start, size)
        yield from load_table(Table.of_tensors(groups[start, size]), options_of(checkpoint)).items()
        stream.let_go()
    stream.skip_to(stream.size)
