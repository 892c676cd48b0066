"""Check structure and checksums."""

from __future__ import annotations

import argparse

import tensorkeep as tk
from tensorkeep.cli import sources
from tensorkeep.cli.terminal import describe, progress_bar, say, say_some
from tensorkeep.display.outline import counted
from tensorkeep.errors import redacted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SRC", help=sources.HELP)
    sources.add_arguments(parser, root=False)


def run(args: argparse.Namespace) -> int:
    return max([_verify(name, args) for name in args.sources])


def _verify(name: str, args: argparse.Namespace) -> int:
    try:
        with progress_bar("checking") as report:
            result = tk.verify(sources.source(name), progress=report, **sources.options(name, args))
    except OSError as error:  # one missing file should not hide the state of the others
        say(f"tensorkeep: error: {describe(error)}", error=True)
        return 2
    name = redacted(name)
    if not result.ok:
        say(f"{name}: {counted(len(result.problems), 'problem')}")
        say_some([f"  {problem}" for problem in result.problems], "")
        return 1
    if result.checked:
        say(f"{name}: ok (structure, and the checksums of {counted(result.checked, 'tensor')})")
    else:
        say(f"{name}: ok (structure only: it records no checksums)")
    return 0
