"""Compare names, dtypes, shapes and values."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from math import prod
from typing import Any

from .._core.checkpoint import Checkpoint, contents_of
from .._core.errors import UnsupportedError
from .._core.messages import quoted, redacted
from .._core.quantized import signs
from .._core.tensor.table import TensorInfo
from .._edit.diff import Change, Diff, diff
from .._edit.merge import merge
from . import sources
from .terminal import (
    SEE_JSON,
    json_number,
    json_values,
    progress_bar,
    say,
    say_json,
    say_some,
)

# Each gives the worst change the lowest key. Another shape is worse than any number.
_ORDERS: dict[str, Callable[[str, Change], Any]] = {
    "relative": lambda _, c: -math.inf if c.relative_error is None else -c.relative_error,
    "error": lambda _, c: -math.inf if c.max_error is None else -c.max_error,
    "cosine": lambda _, c: -math.inf if c.cosine is None else c.cosine,
    "count": lambda _, c: -math.inf if c.count is None else -c.count,
    "name": lambda name, _: name,
}
EXAMPLES = """examples:
  tensorkeep diff A B --sort error
  tensorkeep diff FULL HALF --ignore-dtype --rtol 0.004"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=sources.HELP)
    parser.add_argument("b", metavar="B", help="the same")
    parser.add_argument(
        "--rtol", type=float, default=0.0, help="tolerance relative to B's value (default 0)"
    )
    parser.add_argument("--atol", type=float, default=0.0, help="absolute tolerance (default 0)")
    parser.add_argument(
        "--ignore-dtype", action="store_true", help="compare only values, so that a cast can pass"
    )
    parser.add_argument(
        "--select",
        action="append",
        default=[],
        metavar="PATTERN",
        help="compare only the names that match this regular expression; repeatable",
    )
    parser.add_argument(
        "--sort",
        nargs="?",
        const="relative",
        choices=_ORDERS,
        help="list the worst first, by default by relative error",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    sources.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    a, b = sources.open_all([args.a, args.b], args)
    are_quantized = [bool(signs.companions(contents_of(side).table)) for side in (a, b)]
    if sum(are_quantized) == 1:  # only the values that it stands for can be compared
        with suppress(UnsupportedError):
            a, b = (
                side.dequantize("float32") if is_it else side
                for side, is_it in zip((a, b), are_quantized, strict=True)
            )
            say(f"{'AB'[are_quantized[1]]} is quantised, and is compared as float32.", error=True)
    if args.select:
        merge(a, b, on_conflict="first").select(*args.select)  # each must match a side
        a, b = (side.select(*args.select, strict=False) for side in (a, b))
    with progress_bar("comparing") as report:
        result = diff(a, b, rtol=args.rtol, atol=args.atol, progress=report)
    changes = [(n, c) for n, c in result.changed.items() if c.count != 0 or not args.ignore_dtype]
    if args.sort:
        changes.sort(key=lambda pair: _ORDERS[args.sort](*pair))
    result = replace(result, changed=dict(changes))
    if args.json:
        say_json(_as_json(result))
    else:
        _show(result, a, b, args)
    return 0 if result.equal else 1


def _as_json(result: Diff) -> dict[str, Any]:
    changed = {
        name: asdict(change)
        | {key: json_number(getattr(change, key)) for key in ("max_error", "relative_error")}
        for name, change in result.changed.items()
    }
    fields = {
        "equal": result.equal,
        "only_a": result.only_a,
        "only_b": result.only_b,
        "changed": changed,
    }
    if result.nans:
        fields["nans"] = result.nans
    if result.plain_a or result.plain_b:
        fields |= {"plain_a": json_values(result.plain_a), "plain_b": json_values(result.plain_b)}
    return fields


def _described(change: Change, old: TensorInfo, new: TensorInfo) -> str:
    dtypes = f"dtype {old.code} -> {new.code}; " if old.code != new.code else ""
    if change.count is None:
        return f"{dtypes}shape {list(old.shape)} -> {list(new.shape)}"
    text = f"{change.count:,} of {prod(old.shape):,} values differ"
    text += f", largest error {change.max_error:.4g}"
    if change.relative_error is not None:
        text += f", relative {change.relative_error:.3g}"
    if change.cosine is not None:
        text += f", cosine {change.cosine:.6f}"
    return dtypes + text


def _show(result: Diff, a: Checkpoint, b: Checkpoint, args: argparse.Namespace) -> None:
    names = list(result.plain_a | result.plain_b)
    for side, alone in ((args.a, result.only_a), (args.b, result.only_b)):
        say_some([f"only in {redacted(side)}: {name}" for name in alone], SEE_JSON)
    lines = [f"{n}: {_described(c, a.infos[n], b.infos[n])}" for n, c in result.changed.items()]
    say_some(lines, SEE_JSON)
    say_some(
        [f"NaNs in {n}: {x:,} in A, {y:,} in B" for n, (x, y) in result.nans.items()], SEE_JSON
    )
    shown = [
        [quoted(alone[n], 60) if n in alone else "(absent)" for n in names]
        for alone in (result.plain_a, result.plain_b)
    ]
    say_some([f"value {n}: {x} -> {y}" for n, x, y in zip(names, *shown, strict=True)], SEE_JSON)
    same = len(a) - len(result.only_a) - len(result.changed)
    if not (result.only_a or result.only_b or result.changed):
        values = ", but the plain values differ" if names else ""
        say(f"The tensors are equal ({same:,} compared){values}.")
    else:
        say(
            f"{same:,} equal, {len(result.changed):,} changed, {len(result.only_a):,} only in A, "
            f"{len(result.only_b):,} only in B"
        )
