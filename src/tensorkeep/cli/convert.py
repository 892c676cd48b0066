"""Convert, merge or reshard into safetensors."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import warnings
from typing import Any

import tensorkeep as tk
from tensorkeep.checkpoint import contents_of
from tensorkeep.cli import sources
from tensorkeep.cli.terminal import progress_bar, say, say_table
from tensorkeep.deltas.making import save_changes
from tensorkeep.display.outline import counted, human_size
from tensorkeep.errors import listed, quoted, redacted, redirecting
from tensorkeep.format import dtypes, index, skeleton
from tensorkeep.format.dtypes import Array
from tensorkeep.lora.files import CONFIG_FILE
from tensorkeep.pretrained.saving import ModelFolder
from tensorkeep.quantized import signs
from tensorkeep.storage import atomic
from tensorkeep.storage.beside import read_config
from tensorkeep.storage.locating import locate
from tensorkeep.storage.location import Location
from tensorkeep.write.plan import plan
from tensorkeep.write.prepared import write
from tensorkeep.write.settings import Settings, checked, shard_bytes

EXAMPLES = r"""examples:
  tensorkeep convert model.pt model.safetensors --root model
  tensorkeep convert BASE OUT --lora ADAPTER --copy-files
  tensorkeep convert --dequantize BASE OUT --copy-files
  tensorkeep convert BASE OUT --copy-files --exclude 'layers\.[45]\.' \
      --renumber-only 'layers\.(\d+)'
  tensorkeep convert NEW DELTA --delta-from BASE
  tensorkeep convert BASE OUT --delta DELTA
  tensorkeep convert A B OUT --average --cast bf16 --max-shard-size 5GB"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SRC", help=sources.HELP)
    parser.add_argument(
        "dest", metavar="DEST", help="a file, or with --max-shard-size or --copy-files a folder"
    )
    add = parser.add_argument
    sources.add_arguments(parser)
    add(
        "--on-conflict",
        choices=["error", "first", "last"],
        default="error",
        help="when sources share a name or metadata key (default error)",
    )
    add = parser.add_argument_group(
        "changes, applied in this order; patterns are regular expressions"
    ).add_argument
    add(
        "--delta",
        action="append",
        default=[],
        metavar="DELTA",
        help="apply a delta to the one source; repeatable, oldest first",
    )
    add(
        "--dequantize",
        nargs="?",
        const="auto",
        metavar="DTYPE",
        help="make quantised weights plain, as DTYPE, or else as --cast says, or else as bfloat16",
    )
    add(
        "--average", action="store_true", help="take the mean of the sources, and do not merge them"
    )
    add(
        "--tie",
        action="append",
        default=[],
        nargs=2,
        metavar=("NAME", "TARGET"),
        help="make NAME a second name of the tensor TARGET; repeatable",
    )
    add(
        "--lora",
        action="append",
        default=[],
        metavar="PATH[:SCALE]",
        help="merge a peft folder, or a kohya or diffusers file; repeatable",
    )
    add(
        "--lora-rename",
        action="append",
        default=[],
        nargs=2,
        metavar=("PATTERN", "REPLACEMENT"),
        help="give the adapters' tensors the checkpoint's names; repeatable",
    )
    add(
        "--select",
        action="append",
        default=[],
        metavar="PATTERN",
        help="keep only matching names; repeatable",
    )
    add(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out matching names; repeatable",
    )
    add(
        "--rename",
        action="append",
        default=[],
        nargs=2,
        metavar=("PATTERN", "REPLACEMENT"),
        help="\\1 is a group; repeatable",
    )
    add(
        "--renumber",
        action="store_true",
        help="close the gaps in the lists that lost an entry, or else in all",
    )
    add(
        "--renumber-only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="the same, for only the numbers that its one group captures; repeatable",
    )
    add("--layout", nargs=2, metavar=("SOURCE", "TARGET"), help="pytorch, flax, keras or burn")
    add(
        "--kind",
        action="append",
        default=[],
        nargs=2,
        metavar=("PATTERN", "KIND"),
        help="for --layout: linear, embedding, conv, conv_transpose, norm or keep; repeatable",
    )
    add("--cast", metavar="DTYPE", help="for floats, such as bfloat16")
    add("--cast-ints", metavar="DTYPE", help="for integers, such as int32")
    add("--saturate", action="store_true", help="clamp the values that a cast cannot hold")
    add = parser.add_argument_group("writing").add_argument
    add("--delta-from", metavar="BASE", help="write only what differs from BASE, as a delta")
    add("--max-shard-size", metavar="SIZE", help="such as 5GB or 2GiB")
    add(
        "--dedup",
        choices=["tied", "views", "none"],
        default="tied",
        help="which shared tensors to store once (default tied)",
    )
    add(
        "--checksums",
        action="store_true",
        default=None,
        help="record a SHA-256 of each tensor, even if no source has them",
    )
    add(
        "--copy-files",
        action="store_true",
        help="write a model folder: carry the config and tokenizer along, and make the config fit",
    )
    add(
        "--config",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="with --copy-files, set a key of config.json; VALUE is JSON, or else text; repeatable",
    )
    add(
        "--also",
        action="append",
        default=[],
        metavar="GLOB",
        help="with --copy-files, carry these files too; repeatable",
    )
    add("--dry-run", action="store_true", help="list the old and new names, and write nothing")
    add("--force", action="store_true", help="overwrite DEST")


def run(args: argparse.Namespace) -> int:
    if args.kind and not args.layout:
        raise ValueError("--kind needs --layout.")
    if args.lora_rename and not args.lora:
        raise ValueError("--lora-rename needs --lora.")
    if (args.config or args.also) and not args.copy_files:
        raise ValueError(f"{'--config' if args.config else '--also'} needs --copy-files.")
    if args.delta and len(args.sources) > 1:
        raise ValueError(
            "--delta takes one source, its base. Give each delta a --delta of its own."
        )
    if args.delta_from and args.copy_files:
        raise ValueError("A delta is no model folder. Pass --copy-files when you apply it.")
    if args.saturate and not (args.cast or args.cast_ints):
        raise ValueError("--saturate needs --cast or --cast-ints.")
    if args.dest.lower().endswith((".pt", ".pth", ".ckpt", ".npz", ".npy", ".gguf")):
        raise ValueError(
            f"convert writes safetensors, and {args.dest} would pass for another format. Name it "
            ".safetensors."
        )
    shard_size = shard_bytes(args.max_shard_size)
    if args.copy_files and not args.dest.lower().endswith(".safetensors"):
        shard_size = shard_size or sys.maxsize
    naming = index.Naming.checked(args.stem, args.variant) if shard_size else None
    if not args.force and not args.dry_run:
        _refuse_overwrite(args.dest, naming)
    opened = sources.open_all(args.sources, args)
    for path in args.delta:
        opened = [opened[0].adapt(tk.adapters.delta(sources.source(path)))]
    base = args.delta_from and tk.open(
        sources.source(args.delta_from), **sources.options(args.delta_from, args)
    )
    merged = _joined(opened, args)
    adapters = [_lora(argument, args.repair) for argument in args.lora]
    adapted = _widened(merged, args) if adapters else merged
    for name, target in args.tie:
        adapted = adapted.select(where=lambda own, _, name=name: own != name).tie(name, target)  # type: ignore[misc]
    for adapter, scale in adapters:
        adapted = adapted.adapt(tk.adapters.lora(adapter, scale=scale, rename=args.lora_rename))
    result = _transformed(adapted, args)
    kept = contents_of(result).nesting
    keeps_values = bool(kept and kept.record) and not args.copy_files
    if not keeps_values:
        warnings.filterwarnings("ignore", "The plain values")  # they are listed below
    folder = locate(args.dest) if naming else locate(args.dest).parent()
    sides = [opened[0], *[adapter for adapter, _ in adapters]]
    model = _model_folder(result, sides, folder, args) if args.copy_files else None
    options = {"dedup": args.dedup, "checksums": args.checksums, "max_shard_size": shard_size}
    if naming:
        options |= {"stem": args.stem or (model and model.stem), "variant": args.variant}
    target, settings = checked(args.dest, options)
    if args.dry_run:
        model.plan(settings) if model else plan(result, settings)  # fails where the save would
        _list_changes(merged, result)
    elif args.delta_from:
        _write_delta(result, base, target, settings)
    else:
        _write(result, model, target, folder, settings)
    if model and model.edit and model.edit.changed:
        changes = [f"{key} = {quoted(value, 60)}" for key, value in model.edit.changed.items()]
        say(f"Set in config.json: {', '.join(changes)}.")
    for name, checkpoint in zip(args.sources, opened, strict=True):
        if not keeps_values and (values := _plain_values(checkpoint)):
            say(f"Left out of {redacted(name)}, as they are not tensors: {listed(values)}.")
    return 0


def _joined(opened: list[tk.Checkpoint], args: argparse.Namespace) -> tk.Checkpoint:
    if args.dequantize:
        dtype = args.dequantize
        if dtype == "auto":
            dtype = args.cast if args.cast and dtypes.resolve(args.cast).bits >= 16 else "bfloat16"
        opened = [checkpoint.dequantize(dtype) for checkpoint in opened]
    if args.average:
        return tk.combine(_mean, _widened(opened[0], args), *opened[1:])
    return opened[0] if len(opened) == 1 else tk.merge(*opened, on_conflict=args.on_conflict)


def _widened(checkpoint: tk.Checkpoint, args: argparse.Namespace) -> tk.Checkpoint:
    """A result is rounded to its input's dtype. With --cast, only that cast may round."""
    if not args.cast:
        return checkpoint
    signs.refuse(contents_of(checkpoint).table, "Combining" if args.average else "LoRA")
    target = dtypes.resolve(args.cast)
    wide = dtypes.resolve("float64" if target.bits == 64 else "float32")
    narrow = {code for code in ("F16", "BF16", "F32") if code != target.code}
    return checkpoint.cast(wide.code, where=lambda _, info: info.code in narrow)


def _mean(first: Array, *others: Array) -> Array:
    for other in others:
        first += other
    first /= 1 + len(others)
    return first


def _lora(argument: str, repair: bool) -> tuple[tk.Checkpoint, float]:
    found = re.fullmatch(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", argument)
    is_whole = found is None or os.path.exists(argument)
    path, scale = (found[1], float(found[2])) if found and not is_whole else (argument, 1.0)
    with redirecting("--stem", "That does not apply to --lora: name the adapter's file."):
        return tk.open(path, repair=repair), scale


def _model_folder(
    result: tk.Checkpoint, sides: list[tk.Checkpoint], folder: Location, args: argparse.Namespace
) -> ModelFolder:
    """`sides` are the first source and the adapters. What lies beside a lone LoRA file stays."""
    base, *adapters = [contents_of(side).file for side in sides]
    if base is None:
        raise ValueError("--copy-files needs a first source that lies in a folder.")
    folders = [base.parent(), *[a.parent() for a in adapters if a and read_config(a, CONFIG_FILE)]]
    model = ModelFolder(
        result, folders, contents_of(sides[0]).table, dict(map(_key_value, args.config)), args.also
    )
    overwritten, deleted = model.replaced_in(folder)
    if not args.force and (taken := overwritten | deleted):
        raise ValueError(
            f"{folder.label or '.'} holds {listed(sorted(taken))} already. "
            "Pass --force to replace them."
        )
    return model


def _key_value(argument: str) -> tuple[str, Any]:
    key, equals, text = argument.partition("=")
    if not key or not equals:
        raise ValueError(f"--config takes KEY=VALUE, not {quoted(argument)}.")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return key, text


def _write(
    result: tk.Checkpoint,
    model: ModelFolder | None,
    target: Any,
    folder: Location,
    settings: Settings,
) -> None:
    with progress_bar("writing") as report:
        settings = settings._replace(progress=report)
        saved = (
            model.save(target, folder, settings)
            if model
            else write(plan(result, settings), target, settings)
        )
    say(
        f"Wrote {counted(len(result), 'tensor')} to {target.label}: "
        f"{counted(len(saved.files), 'file')}, {human_size(saved.nbytes)}."
    )
    if model:
        say(f"Carried along: {listed(model.files)}.")
        if model.left:
            say(f"Left behind (--also GLOB carries them): {listed(model.left)}.")
    elif saved.aliases:
        say(
            "Stored as aliases, which other libraries do not see (--dedup none writes them): "
            f"{listed(saved.aliases, 5)}."
        )


def _write_delta(result: tk.Checkpoint, base: Any, target: Any, settings: Settings) -> None:
    with progress_bar("comparing") as report:
        saved = save_changes(result, base, target, settings._replace(progress=report))
    say(
        f"Wrote a delta of {human_size(saved.nbytes)} to {target.label}, for "
        f"{counted(len(result), 'tensor')} of {human_size(contents_of(result).table.nbytes)}."
    )


def _refuse_overwrite(dest: str, naming: index.Naming | None) -> None:
    location = locate(dest)
    try:
        if naming:
            taken = any(map(naming.owns, location.names()))
        else:
            taken = os.path.islink(dest) or location.open("copy") is not None
    except FileNotFoundError:
        taken = False
    except IsADirectoryError:
        raise atomic.not_a_file(dest) from None
    if taken:
        raise ValueError(
            f"{dest} {'holds a checkpoint' if naming else 'exists'} already. Pass --force to "
            "overwrite it."
        )


def _transformed(checkpoint: tk.Checkpoint, args: argparse.Namespace) -> tk.Checkpoint:
    if args.select:
        checkpoint = checkpoint.select(*args.select)
    if args.exclude:
        checkpoint = checkpoint.select(exclude=args.exclude)
    if args.rename:
        checkpoint = checkpoint.rename(*args.rename)
    if args.renumber:
        checkpoint = checkpoint.renumber()
    for pattern in args.renumber_only:
        checkpoint = checkpoint.renumber(pattern)
    if args.layout:
        kinds: dict[str, str] = {}
        for pattern, kind in args.kind:
            kinds.setdefault(pattern, kind)
        checkpoint = checkpoint.adapt(tk.adapters.layout(args.layout[0], args.layout[1], kinds))
    if args.cast or args.cast_ints:
        checkpoint = checkpoint.cast(
            args.cast, ints=args.cast_ints, overflow="saturate" if args.saturate else "error"
        )
    return checkpoint


def _list_changes(before: tk.Checkpoint, after: tk.Checkpoint) -> None:
    made = {info.source_name: (name, info) for name, info in after.infos.items()}
    rows = []
    for old, info in before.infos.items():
        name, new = made.get(old, ("(left out)", None))
        rows.append(
            [
                old,
                info.code,
                str(list(info.shape)),
                "->",
                name,
                *([new.code, str(list(new.shape))] if new else ["", ""]),
            ]
        )
    say_table(rows, names=(0, 4))
    say(f"Dry run: {counted(len(after), 'tensor')}, and nothing was written.")


def _plain_values(checkpoint: tk.Checkpoint) -> list[str]:
    nesting = contents_of(checkpoint).nesting
    if nesting is None:
        return []
    return _tensorless(nesting.skeleton(), None)[0]


def _tensorless(node: object, path: str | None) -> tuple[list[str], bool]:
    """The names of the largest parts of `node` that hold no tensor, and whether it holds one."""
    parts = [
        _tensorless(child, skeleton.join(path, key)) for key, child in skeleton.branches(node) or ()
    ]
    if (
        isinstance(node, skeleton.Slot)
        or any(holds for _, holds in parts)
        or (parts and path is None)
    ):
        return [name for names, _ in parts for name in names], True
    is_empty = not parts and skeleton.branches(node) is not None
    return ([] if is_empty else [path or "the whole object"]), False
