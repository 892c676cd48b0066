"""Check structure and checksums."""

from __future__ import annotations

import argparse
from itertools import chain
from typing import Any

from .._core.checkpoint import contents_of
from .._core.display.outline import counted
from .._core.errors import FormatError
from .._core.messages import quoted, redacted
from .._core.reader.opener import open_with
from .._edit.fingerprint import fingerprint
from .._edit.verify import verify
from . import pipelines, sources
from .stats import count_nonfinite
from .terminal import SEE_JSON, describe, progress_bar, say, say_json, say_some

EXAMPLES = """examples:
  tensorkeep verify model.safetensors
  tensorkeep verify FOLDER --finite --json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SRC", help=sources.HELP)
    parser.add_argument(
        "--finite", action="store_true", help="also count a NaN or an infinity as a problem"
    )
    parser.add_argument(
        "--fingerprint",
        action="store_true",
        help="also print an ID of the tensors, which is the same in any format",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    sources.add_arguments(parser, root=False)


def run(args: argparse.Namespace) -> int:
    status, reports = 0, []
    parts = [pipelines.parts_of(name, args).values() or [(name, args)] for name in args.sources]
    for name, its_args in chain.from_iterable(parts):
        try:
            report = _verify(name, its_args)
        except (
            OSError,
            FormatError,
        ) as error:  # one missing file should not hide the state of the others
            say(f"tensorkeep: error: {describe(error)}", error=True)
            report, status = {"ok": False, "problems": [describe(error)], "checked": 0}, 2
        else:
            status = max(status, int(not report["ok"]))
            if not args.json:
                _show(redacted(name), report)
        reports.append({"source": redacted(name), **report})
    if args.json:
        say_json({"ok": not status, "sources": reports})
    return status


def _verify(name: str, args: argparse.Namespace) -> dict[str, Any]:
    source = sources.source(name, is_read_once=not (args.finite or args.fingerprint))
    options = sources.options(name, args)
    with progress_bar("checking") as progress:
        result = verify(source, progress=progress, **options)
    problems, more = list(result.problems), dict[str, Any]()
    if args.fingerprint and result.ok:
        more["fingerprint"] = fingerprint(source, **options)
    if args.finite and result.ok:
        with progress_bar("reading") as progress:
            found = count_nonfinite(
                contents_of(open_with(source, options, streams="once")).table, progress
            )
        problems += [
            f"tensor {quoted(tensor)} holds {nan:,} NaN and {inf:,} infinite values"
            for tensor, (nan, inf) in found.items()
        ]
        more["nonfinite"] = {
            tensor: {"nan": nan, "inf": inf} for tensor, (nan, inf) in found.items()
        }
    return {"ok": not problems, "problems": problems, "checked": result.checked, **more}


def _show(name: str, report: dict[str, Any]) -> None:
    finite = "; all values are finite" if "nonfinite" in report else ""
    if not report["ok"]:
        say(f"{name}: {counted(len(report['problems']), 'problem')}")
        say_some([f"  {problem}" for problem in report["problems"]], SEE_JSON)
    elif report["checked"]:
        checked = counted(report["checked"], "tensor")
        say(f"{name}: ok (structure, and the checksums of {checked}{finite})")
    else:
        say(f"{name}: ok (structure only: it records no checksums{finite})")
    if "fingerprint" in report:
        say(f"  fingerprint {report['fingerprint']}")
