"""List tensors, ties and metadata."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from .._core.checkpoint import Checkpoint, contents_of
from .._core.display.outline import Node, counted, human_size, outline, runs
from .._core.tensor.table import TensorInfo
from .._deltas.opening import Delta
from . import delta, pipelines, sources
from .stats import Stats, measure
from .terminal import (
    SEE_JSON,
    glyphs,
    json_values,
    progress_bar,
    say,
    say_extras,
    say_json,
    say_some,
    say_table,
)

_BAR = 20
_STATS_HEADINGS = ["min", "max", "mean", "std", "nan", "inf", "histogram"]

EXAMPLES = """examples:
  tensorkeep inspect model.safetensors --tree --depth 2
  tensorkeep inspect FOLDER --stats --select mlp"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=sources.HELP)
    parser.add_argument(
        "--tree", action="store_true", help="fold by module, with parameter counts and size bars"
    )
    parser.add_argument("--depth", type=int, metavar="N", help="with --tree, show only N levels")
    parser.add_argument(
        "--stats",
        action="store_true",
        help="read the data: range, mean, deviation, NaN and infinity counts, histogram",
    )
    parser.add_argument(
        "--select",
        action="append",
        default=[],
        metavar="PATTERN",
        help="show only the names that match this regular expression; repeatable",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    sources.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if parts := pipelines.parts_of(args.source, args):
        checkpoint = pipelines.opened_whole(parts)
    else:
        [checkpoint] = sources.open_all([args.source], args, not args.stats, args.stats)
    contents = contents_of(checkpoint)
    if contents.delta is not None:
        delta.show(Delta(contents, contents.label), args.select, args.json)
        return 0
    if args.select:
        checkpoint = checkpoint.select(*args.select)
    stats = _measure_all(checkpoint) if args.stats else None
    if args.json:
        say_json(_as_json(checkpoint, stats))
        return 0
    root = outline(checkpoint.infos, checkpoint.aliases, fold=args.tree)
    if args.tree:
        rows = [
            ["name", "dtype", "shape", "parameters", "size", ""],
            *_tree_rows(root, root, "", args.depth, fold=not args.stats),
        ]
        names = [row.pop() for row in rows[1:]]
    else:
        rows = [["name", "dtype", "shape", "size"]]
        rows += [
            [name, *_type_and_shape(info), _size(info.nbytes, checkpoint.aliases.get(name))]
            for name, info in checkpoint.infos.items()
        ]
        names = list(checkpoint)
    right = [3, 4] if args.tree else [3]
    spare = [5] if args.tree else []
    if stats is not None:
        # The name and the counts of NaNs and infinities are the last to go.
        first = len(rows[0])
        spare += [*range(3, min(first, 5)), first + 6, 2, first + 2, first + 3, 1, first, first + 1]
        right += range(len(rows[0]), len(rows[0]) + 6)
        rows[0] += _STATS_HEADINGS
        for row, name in zip(rows[1:], names, strict=True):
            row += _stats_cells(stats.get(name) if row[1] else None)
    say_table(rows, right, spare=spare)
    say()
    bad = {name: summary for name, summary in (stats or {}).items() if summary.nan or summary.inf}
    say_some([f"not finite: {n} ({s.nan:,} NaN, {s.inf:,} inf)" for n, s in bad.items()], SEE_JSON)
    say_extras(checkpoint.aliases, checkpoint.metadata, _plain_values(checkpoint))
    say(
        root.totals()
        + (f", {counted(len(checkpoint.aliases), 'alias')}" if checkpoint.aliases else "")
    )
    return 0


def _plain_values(checkpoint: Checkpoint) -> dict[str, Any]:
    nesting = contents_of(checkpoint).nesting
    return nesting.plain_values() if nesting else {}


def _measure_all(checkpoint: Checkpoint) -> dict[str, Stats]:
    tensors = {
        name: entry.tensor
        for name, entry in contents_of(checkpoint).table.items()
        if entry.tensor.spec.element.bits
    }
    distinct = {tensor.key(): tensor for tensor in tensors.values()}
    done, total = 0, sum(tensor.spec.nbytes for tensor in distinct.values())
    results = {}
    with progress_bar("reading") as report:
        for key, tensor in distinct.items():
            results[key] = measure(tensor)
            done += tensor.spec.nbytes
            report(done, total)
    return {name: results[tensor.key()] for name, tensor in tensors.items()}


def _as_json(checkpoint: Checkpoint, stats: dict[str, Stats] | None) -> dict[str, Any]:
    tensors: dict[str, dict[str, Any]] = {
        name: {"dtype": info.code, "shape": list(info.shape), "nbytes": info.nbytes}
        for name, info in checkpoint.infos.items()
    }
    for name, place in _places(checkpoint).items():
        tensors[name] |= place
    for name, summary in (stats or {}).items():
        tensors[name]["stats"] = asdict(summary)
    return {
        "metadata": dict(checkpoint.metadata),
        "aliases": dict(checkpoint.aliases),
        "tensors": tensors,
        **({"values": json_values(plain)} if (plain := _plain_values(checkpoint)) else {}),
    }


def _places(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Where each tensor's bytes lie in a safetensors file. A shard's tensors name their file."""
    contents = contents_of(checkpoint)
    if contents.is_foreign:
        return {}
    places: dict[str, dict[str, Any]] = {}
    for name, entry in contents.table.items():
        if extent := entry.tensor.extent():
            places[name] = {"start": extent.offset, "stop": extent.offset + extent.size}
            if extent.source.label != contents.label:
                places[name]["file"] = extent.source.label
    return places


def _type_and_shape(info: TensorInfo | None) -> list[str]:
    return [info.code, str(list(info.shape))] if info else ["", ""]


def _size(nbytes: int, target: str | None) -> str:
    return human_size(nbytes) if target is None else "alias"


def _tree_rows(
    node: Node, root: Node, indent: str, depth: int | None, fold: bool
) -> Iterator[list[str]]:
    """Each row ends with the node's full name. A run's row has its totals, and then one layer."""
    members = node.members() if depth is None or depth > 0 else []
    groups = runs(members) if fold else [[member] for member in members]
    for run in groups:
        member, count = run[0], len(run)
        label = member.label
        if count > 1:
            first, last = (layer.label.partition(".") for layer in (member, run[-1]))
            label = f"{first[0]}-{last[0]}{first[1]}{first[2]} ({count} alike)"
        bar = glyphs("█", "#") * round(_BAR * count * member.nbytes / (root.nbytes or 1))
        yield [
            indent + label,
            *_type_and_shape(member.info),
            "" if member.target is not None else f"{count * member.parameters:,}",
            _size(count * member.nbytes, member.target),
            bar,
            member.name,
        ]
        yield from _tree_rows(member, root, indent + "  ", depth and depth - 1, fold)


def _stats_cells(stats: Stats | None) -> list[str]:
    if stats is None:
        return [""] * len(_STATS_HEADINGS)
    numbers = [_number(x) for x in (stats.min, stats.max, stats.mean, stats.std)]
    levels = glyphs(" ▁▂▃▄▅▆▇█", " .:-=+*%#")
    line = "".join(levels[math.ceil(8 * count / max(stats.histogram))] for count in stats.histogram)
    return [*numbers, f"{stats.nan:,}", f"{stats.inf:,}", line]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.4g}"
