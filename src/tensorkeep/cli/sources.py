"""The arguments that say how to open a source."""

from __future__ import annotations

import argparse
import sys
from typing import Any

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


def options(args: argparse.Namespace) -> dict[str, Any]:
    return {"root": getattr(args, "root", None), "strict": not args.repair}


def source(argument: str) -> str | bytes:
    return sys.stdin.buffer.read() if argument == "-" else argument
