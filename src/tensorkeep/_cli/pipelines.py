"""A diffusers pipeline as the source of a command."""

from __future__ import annotations

import argparse
import sys

from .._core.checkpoint import Checkpoint, contents_of
from .._core.display.outline import counted, human_size
from .._core.messages import listed, quoted
from .._core.storage.locating import locate, resolved
from .._core.writer.options import SaveOptions
from .._edit.merge import merge
from .._models.pretrained import pipeline
from .._models.pretrained.folder import ModelFolder
from . import sources
from .convert_arguments import is_given
from .convert_changes import adapted, joined, open_lora, transformed
from .terminal import progress_bar, say

_FOR_ONE_PART = "--select --exclude --rename --renumber --renumber-only --layout --tie --delta"
_FOR_ONE_PART += " --config --stem --root --quantize"


def parts_of(name: str, args: argparse.Namespace) -> dict[str, tuple[str, argparse.Namespace]]:
    """For each part with weights, its folder and the arguments that open it. Else it is empty."""
    if name == "-":
        return {}
    folder, found = locate(name), {}
    parts = pipeline.parts_of(folder)
    for part in pipeline.models_among(parts):
        # As in diffusers, a part that lacks the variant gives its plain weights.
        has_variant = any(f".{args.variant}" in file for file in parts[part])
        fields = vars(args) | {"variant": args.variant if has_variant else None}
        found[part] = str(folder.child(part)), argparse.Namespace(**fields)
    return found


def opened_whole(parts: dict[str, tuple[str, argparse.Namespace]]) -> Checkpoint:
    """One checkpoint, whose names begin with their part's."""
    opened = {part: sources.open_all([name], args)[0] for part, (name, args) in parts.items()}
    named = [each.rename(lambda name, part=part: f"{part}.{name}") for part, each in opened.items()]  # type: ignore[misc]
    return merge(*named, on_conflict="first")


def convert(args: argparse.Namespace, options: SaveOptions) -> None:
    each_source = [parts_of(name, args) for name in args.sources]
    folder = locate(args.dest)
    _check(args, each_source)
    adapters = [open_lora(argument, args.repair) for argument in args.lora]
    shares = [pipeline.shared_out(adapter, each_source[0]) for adapter, _ in adapters]
    models = {}
    for part, (name, _) in each_source[0].items():
        opened = [sources.open_all([parts[part][0]], parts[part][1])[0] for parts in each_source]
        for_part = [
            (adapter.select(where=lambda name, _, kept=share[part]: name in kept), scale)  # type: ignore[misc]
            for (adapter, scale), share in zip(adapters, shares, strict=True)
            if part in share
        ]
        result = transformed(adapted(joined(opened, args), for_part, args), args)
        models[part] = ModelFolder(result, [locate(name)], contents_of(opened[0]), None, ())
    whole = pipeline.Pipeline(locate(args.sources[0]), models, args.also)
    if not args.force and (taken := set.union(*whole.replaced_in(folder))):
        raise ValueError(
            f"{folder.label} holds {listed(sorted(taken))} already. Pass --force to replace them."
        )
    size = options.max_shard_size or sys.maxsize
    options = options._replace(max_shard_size=size, variant=args.variant).checked()
    if args.dry_run:
        whole.plan(options)
        say(f"Dry run: the parts {listed(models)}, and nothing was written.")
        return
    with progress_bar("writing") as report:
        saved = whole.save(folder, options._replace(progress=report))
    size = human_size(saved.nbytes)
    say(f"Wrote {listed(models)} to {folder.label}: {counted(len(saved.files), 'file')}, {size}.")
    if whole.left:
        say(f"Left behind: {listed(whole.left)}.")


def _check(
    args: argparse.Namespace, each_source: list[dict[str, tuple[str, argparse.Namespace]]]
) -> None:
    start = f"{quoted(args.sources[0])} is a diffusers pipeline"
    if not args.copy_files or args.dest.lower().endswith(".safetensors"):
        raise ValueError(f"{start}. Pass --copy-files and a folder, or convert one part's folder.")
    if flags := [flag for flag in _FOR_ONE_PART.split() if is_given(args, flag)]:
        raise ValueError(f"{start}, and {flags[0]} is for one model. Convert that part's folder.")
    if any(parts.keys() != each_source[0].keys() for parts in each_source):
        raise ValueError(f"{start}, so every source must be one, with the same parts.")
    if resolved(locate(args.dest)) in [resolved(locate(name)) for name in args.sources]:
        raise ValueError(
            f"{start}, whose parts cannot all be replaced at once. Write to another folder."
        )
