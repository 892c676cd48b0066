"""Show or change metadata."""

from __future__ import annotations

import argparse
from contextlib import nullcontext

from .._core.errors import redirecting
from .._core.messages import listed, quoted
from .._edit.update import set_metadata
from . import sources
from .terminal import progress_bar, say

EXAMPLES = """examples:
  tensorkeep meta model.safetensors --set license=mit --delete step"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="FILE",
        help="any source; to change it, a safetensors file, index or folder",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="add or replace a key; repeatable",
    )
    parser.add_argument(
        "--delete", action="append", default=[], metavar="KEY", help="remove a key; repeatable"
    )
    sources.add_arguments(parser, root=False)


def run(args: argparse.Namespace) -> int:
    if (args.set or args.delete) and (args.repair or args.source == "-"):
        raise ValueError(
            "--set and --delete change a sound file in place. Use convert to write one first."
        )
    way_out = "To change it, first write a sound copy with convert --repair."
    with redirecting("--repair", way_out) if args.set or args.delete else nullcontext():
        metadata = dict(sources.open_all([args.source], args, reads_data=False)[0].metadata)
    for key in args.delete:
        if key not in metadata:
            raise KeyError(
                f"--delete: there is no key {quoted(key)}. The keys are: {listed(metadata)}."
            )
        del metadata[key]
    for setting in args.set:
        key, equals, value = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE, and {quoted(setting)} has no =.")
        metadata[key] = value
    if args.set or args.delete:
        with progress_bar("writing") as report:
            set_metadata(
                args.source, metadata, progress=report, stem=args.stem, variant=args.variant
            )
    for key, value in sorted(metadata.items()):
        say(f"{key}={value}")
    return 0
