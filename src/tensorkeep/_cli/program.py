"""Parsing the command line, and turning whatever happens into an exit status."""

from __future__ import annotations

import argparse
import glob
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from .._core.errors import TensorkeepWarning
from .._core.header import dtypes
from .._core.messages import addressing, listed
from . import convert, diff, inspect, meta, verify
from .terminal import describe, say

_COMMANDS = {"inspect": inspect, "verify": verify, "diff": diff, "convert": convert, "meta": meta}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{self.prog}: error: {message}. See {self.prog} --help.", error=True)
        raise SystemExit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tensorkeep",
        description="Inspect, check, compare and convert safetensors, PyTorch and numpy "
        "checkpoints.",
        epilog="Exit status: 0 on success, 1 if verify or diff finds something, 2 on any "
        "other error.",
    )
    parser.add_argument("--version", action="version", version=f"tensorkeep {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # No abbreviations: a flag that is added later would make one ambiguous.
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            allow_abbrev=False,
            epilog=module.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _with_dtype(words: list[str]) -> list[str]:
    """The dtype after --dequantize is optional, and argparse would take a source for it."""
    for i, word in enumerate(words[:-1]):
        if word == "--dequantize":
            try:
                is_dtype = dtypes.resolve(words[i + 1]).family == "float"
            except (TypeError, ValueError, SyntaxError):
                is_dtype = False
            words[i] += "" if is_dtype else "=auto"
    return words


def _expand_wildcards(args: argparse.Namespace) -> None:
    """As a POSIX shell would have, but only in sources: a pattern has its own use for * and ?."""

    def matches(name: str) -> list[str]:
        if "://" in name or not any(mark in name.removeprefix("\\\\?\\") for mark in "*?"):
            return [name]
        return sorted(glob.glob(name.replace("[", "[[]"))) or [name]

    if hasattr(args, "sources"):
        args.sources = [path for name in args.sources for path in matches(name)]
    for field in vars(args).keys() & {"source", "a", "b"}:
        found = matches(getattr(args, field))
        if len(found) > 1:
            raise ValueError(f"{getattr(args, field)} matches {listed(found)}. Name one of them.")
        setattr(args, field, found[0])


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and argv is None:
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parser().parse_args(_with_dtype(list(sys.argv[1:] if argv is None else argv)))
        if os.name == "nt":
            _expand_wildcards(args)
        with addressing("command line"), warnings.catch_warnings():
            warnings.simplefilter("always", TensorkeepWarning)
            warnings.showwarning = lambda message, *_, **__: say(
                f"tensorkeep: warning: {message}", error=True
            )
            status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        pass
    except KeyboardInterrupt:
        say("tensorkeep: interrupted", error=True)
    except Exception as error:
        say(f"tensorkeep: error: {describe(error)}", error=True)
    try:
        sys.stdout.flush()
    except OSError:
        # Or Python's own flush at exit would fail again, and say so.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 2
