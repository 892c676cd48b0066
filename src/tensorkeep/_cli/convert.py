"""Convert, merge or reshard into safetensors."""

from __future__ import annotations

import argparse
import json
import os
import sys
import warnings
from functools import partial
from typing import Any

from .._core.checkpoint import Checkpoint, contents_of
from .._core.display.outline import counted, human_size
from .._core.header import index, skeleton
from .._core.messages import listed, quoted, redacted
from .._core.reader import opener
from .._core.storage import atomic
from .._core.storage.locating import locate
from .._core.storage.location import Location
from .._core.writer.options import SaveOptions, destination, shard_bytes
from .._core.writer.plan import plan
from .._core.writer.writing import write
from .._deltas.making import save_changes
from .._deltas.opening import delta
from .._models.lora.parts import config_beside
from .._models.pretrained.folder import ModelFolder
from .._models.quantizing.adapter import Quantized
from . import pipelines, sources
from .convert_arguments import EXAMPLES, add_arguments, check_arguments
from .convert_changes import adapted, joined, open_lora, quantizing, transformed
from .terminal import progress_bar, say, say_table

__all__ = ["EXAMPLES", "add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    check_arguments(args)
    size, request = shard_bytes(args.max_shard_size), quantizing(args)
    options = SaveOptions(
        dedup=args.dedup, checksums=args.checksums, max_shard_size=size, align=args.align
    )
    if pipelines.parts_of(args.sources[0], args):
        pipelines.convert(args, options)
        return 0
    if args.copy_files and not args.dest.lower().endswith(".safetensors"):
        size = size or sys.maxsize
    naming = index.Naming.checked(args.stem, args.variant) if size else None
    if not args.force and not args.dry_run:
        _refuse_overwrite(args.dest, naming)
    opened = sources.open_all(args.sources, args)
    for path in args.delta:
        opened = [opened[0].adapt(delta(sources.source(path)))]
    merged = joined(opened, args)
    adapters = [open_lora(argument, args.repair) for argument in args.lora]
    result = transformed(adapted(merged, adapters, args), args)
    plain, quantized = result, request.apply(result) if request else None
    result = quantized.checkpoint if quantized else result
    tree = contents_of(result).nesting
    keeps_values = bool(tree and tree.record) and not args.copy_files
    warnings.filterwarnings("ignore", "The plain values")  # they are listed below
    folder = locate(args.dest) if naming else locate(args.dest).parent()
    model = None
    if args.copy_files:
        model = _model_folder(result, [opened[0], *[lora for lora, _ in adapters]], folder, args)
    if naming:
        stem = args.stem or (model.stem if model else None)
        options = options._replace(max_shard_size=size, stem=stem, variant=args.variant)
        if stem and not (args.force or args.dry_run):
            _refuse_overwrite(args.dest, index.Naming.checked(stem, args.variant))
    _finish(merged, result, model, folder, options.checked(), args)
    if quantized:
        _say_quantized(plain, quantized, args.quantize)
    if not keeps_values or (tree and tree.unrecorded):
        _say_left_out(args.sources, opened)
    return 0


def _finish(
    merged: Checkpoint,
    result: Checkpoint,
    model: ModelFolder | None,
    folder: Location,
    options: SaveOptions,
    args: argparse.Namespace,
) -> None:
    """Write the result as the arguments ask, or only say what that would do."""
    target = destination(args.dest, options)
    if args.dry_run:
        (model.plan if model else partial(plan, result))(options)  # fails where the save would
        _list_changes(merged, result)
    elif args.delta_from:
        base = opener.open(
            sources.source(args.delta_from), **sources.options(args.delta_from, args)
        )
        _write_delta(result, base, target, options)
    else:
        _write(result, model, target, folder, options)
    if model and model.edit and model.edit.changed:
        changes = [f"{key} = {quoted(value, 60)}" for key, value in model.edit.changed.items()]
        say(f"Set in config.json: {', '.join(changes)}.")


def _say_quantized(before: Checkpoint, after: Quantized, scheme: str) -> None:
    tables = [contents_of(side).table for side in (before, after.checkpoint)]
    sizes = [human_size(table.without(table.aliases()).nbytes) for table in tables]
    say(
        f"Quantised {counted(len(after.names), 'weight')} to {scheme}: {listed(after.names, 2)}. "
        f"The model goes from {sizes[0]} to {sizes[1]}."
    )
    for why, names in after.plain.items():
        say(f"Left plain, since {why}: {listed(names, 5)}.")
    say("Embeddings, norms and all else that is no Linear layer or expert stay plain too.")


def _say_left_out(names: list[str], opened: list[Checkpoint]) -> None:
    for name, checkpoint in zip(names, opened, strict=True):
        if values := _plain_values(checkpoint):
            say(f"Left out of {redacted(name)}, as they are not tensors: {listed(values)}.")


def _model_folder(
    result: Checkpoint, sides: list[Checkpoint], folder: Location, args: argparse.Namespace
) -> ModelFolder:
    """`sides` are the first source and the adapters. What lies beside a lone LoRA file stays."""
    base, adapters = contents_of(sides[0]).file, list(map(contents_of, sides[1:]))
    if base is None:
        raise ValueError("--copy-files needs a first source that lies in a folder.")
    folders = [base.parent(), *[a.file.parent() for a in adapters if a.file and config_beside(a)]]
    given = dict(map(_key_value, args.config)) or None
    model = ModelFolder(result, folders, contents_of(sides[0]), given, args.also)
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
    result: Checkpoint,
    model: ModelFolder | None,
    target: Any,
    folder: Location,
    options: SaveOptions,
) -> None:
    with progress_bar("writing") as report:
        options = options._replace(progress=report)
        if model:
            saved = model.save(folder, options, None if options.max_shard_size else target.name)
        else:
            saved = write(plan(result, options), target, options)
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


def _write_delta(result: Checkpoint, base: Any, target: Any, options: SaveOptions) -> None:
    with progress_bar("comparing") as report:
        saved = save_changes(result, base, target, options._replace(progress=report))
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


def _list_changes(before: Checkpoint, after: Checkpoint) -> None:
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


def _plain_values(checkpoint: Checkpoint) -> list[str]:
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
