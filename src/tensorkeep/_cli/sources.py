"""The arguments that say how to open a source."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from .._core.checkpoint import Checkpoint
from .._core.reader import opener
from .._core.reader.opener import open_delta_too
from .._core.reader.subtree import FlatSourceError
from .._core.storage.locating import locate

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
    return {"repair": args.repair} | (
        {"stem": args.stem, "variant": args.variant} if chosen else {}
    )


def is_folder(name: str) -> bool:
    try:
        return name != "-" and not locate(name).open("copy")
    except IsADirectoryError:
        return True


def open_all(
    names: list[str], args: argparse.Namespace, takes_delta: bool = False
) -> list[Checkpoint]:
    """--root applies to the nested sources among them, and there must be one."""
    opened = []
    refusals = []
    for name in names:
        given, keywords = source(name), options(name, args)
        try:
            rooted = {"root": getattr(args, "root", None), **keywords}
            opened.append(
                open_delta_too(given, rooted) if takes_delta else opener.open(given, **rooted)
            )
        except FlatSourceError as error:
            refusals.append(error)
            opened.append(opener.open(given, **keywords))
    if len(refusals) == len(names):
        raise refusals[0]
    return opened


def source(argument: str) -> str | bytes:
    return sys.stdin.buffer.read() if argument == "-" else argument
