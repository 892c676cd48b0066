"""The arguments that say how to open a source."""

from __future__ import annotations

import argparse
import shutil
import sys
from typing import Any, get_args

from .._core.checkpoint import Checkpoint
from .._core.options import FormatName
from .._core.reader import sniff
from .._core.reader.opener import open_with
from .._core.reader.subtree import FlatSourceError
from .._core.storage.local_sources import Spooled, can_seek, label_of
from .._core.storage.locating import locate
from .._core.storage.source import CHUNK_BYTES

HELP = (
    "a safetensors, PyTorch or numpy file, a shard index, a folder, a URL, or - for standard input"
)


def add_arguments(parser: argparse.ArgumentParser, root: bool = True) -> None:
    if root:
        parser.add_argument(
            "--root",
            action="append",
            metavar="KEY",
            help="take this part of nested state; repeat to go deeper",
        )
    parser.add_argument(
        "--format", choices=get_args(FormatName), help="refuse a file of any other format"
    )
    parser.add_argument(
        "--stem", help="which of a folder's checkpoints, such as diffusion_pytorch_model"
    )
    parser.add_argument("--variant", help="which variant in a folder, such as fp16")
    parser.add_argument(
        "--repair",
        action="store_true",
        help="accept a sloppy file or index, as its error says",
    )


def options(name: str, args: argparse.Namespace) -> Any:
    """--stem and --variant apply to the folders among the sources."""
    chosen = (args.stem or args.variant) and is_folder(name)
    return {"repair": args.repair, "format": args.format} | (
        {"stem": args.stem, "variant": args.variant} if chosen else {}
    )


def is_folder(name: str) -> bool:
    try:
        return name != "-" and not locate(name).open("copy")
    except IsADirectoryError:
        return True


def open_all(
    names: list[str], args: argparse.Namespace, takes_delta: bool = False, reads_data: bool = True
) -> list[Checkpoint]:
    """--root applies to the nested sources among them, and there must be one."""
    opened = []
    refusals = []
    for name in names:
        root = getattr(args, "root", None)
        given, keywords = source(name, not reads_data and not root), options(name, args)
        # A server with no ranges is downloaded only for its data.
        streams = "once" if reads_data or name == "-" else None
        try:
            rooted = {"root": root, **keywords}
            opened.append(open_with(given, rooted, allows_delta=takes_delta, streams=streams))
        except FlatSourceError as error:
            refusals.append(error)
            opened.append(open_with(given, keywords, streams=streams))
    if len(refusals) == len(names):
        raise refusals[0]
    return opened


def source(argument: str, is_read_once: bool = False) -> Any:
    """For `-`, standard input. What must be read out of order waits in a temporary file."""
    if argument != "-":
        return argument
    stream: Any = sys.stdin.buffer
    if can_seek(stream) and not stream.tell():
        return stream
    if is_read_once and not can_seek(stream) and sniff.container(stream.peek(9)) == "safetensors":
        return stream
    spooled = Spooled("view", label_of(stream))
    shutil.copyfileobj(stream, spooled.file, CHUNK_BYTES)
    return spooled.finished()
