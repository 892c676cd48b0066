"""The arguments that say how to open a source."""

from __future__ import annotations

import argparse
import sys

import tensorkeep as tk
from tensorkeep.read.opener import FlatSourceError

HELP = (
    "a safetensors, PyTorch or numpy file, a shard index, a folder, a URL, or - for standard input"
)


def add_arguments(parser: argparse.ArgumentParser, root: bool = True) -> None:
    if root:
        parser.add_argument(
            "--root",
            action="append",
            metavar="KEY",
            help="take this part of a nested PyTorch file; repeat to go deeper",
        )
    parser.add_argument(
        "--repair",
        action="store_true",
        help="accept unused bytes, NUL padding and names that share a range",
    )


def open_all(names: list[str], args: argparse.Namespace) -> list[tk.Checkpoint]:
    """--root applies to the PyTorch files among the sources, and there must be one."""
    opened = []
    refusals = []
    for given in map(source, names):
        try:
            opened.append(tk.open(given, root=getattr(args, "root", None), strict=not args.repair))
        except FlatSourceError as error:
            refusals.append(error)
            opened.append(tk.open(given, strict=not args.repair))
    if len(refusals) == len(names):
        raise refusals[0]
    return opened


def source(argument: str) -> str | bytes:
    return sys.stdin.buffer.read() if argument == "-" else argument
