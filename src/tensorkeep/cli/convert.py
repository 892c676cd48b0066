"""Convert, merge or reshard into safetensors."""

from __future__ import annotations

import argparse
import errno
import os

import tensorkeep as tk
from tensorkeep.checkpoint import contents_of
from tensorkeep.cli import sources
from tensorkeep.cli.terminal import progress_bar, say, say_table
from tensorkeep.display.outline import counted, human_size
from tensorkeep.errors import listed, quoted
from tensorkeep.format import index, skeleton
from tensorkeep.storage.local import locate
from tensorkeep.write.plan import plan, shard_bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SRC", help=sources.HELP)
    parser.add_argument("dest", metavar="DEST", help="a file, or with --max-shard-size a folder")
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
    add("--renumber", action="store_true", help="close the gaps in numbered modules")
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
    add("--max-shard-size", metavar="SIZE", help="such as 5GB or 2GiB")
    add(
        "--dedup",
        choices=["tied", "views", "none"],
        default="tied",
        help="which shared tensors to store once (default tied)",
    )
    add("--checksums", action="store_true", help="record a SHA-256 of each tensor")
    add("--dry-run", action="store_true", help="list the old and new names, and write nothing")
    add("--force", action="store_true", help="overwrite DEST")


def run(args: argparse.Namespace) -> int:
    if args.kind and not args.layout:
        raise ValueError("--kind needs --layout.")
    if args.saturate and not (args.cast or args.cast_ints):
        raise ValueError("--saturate needs --cast or --cast-ints.")
    if args.dest.lower().endswith((".pt", ".pth", ".ckpt", ".npz", ".npy", ".gguf")):
        raise ValueError(
            f"convert writes safetensors, and {args.dest} would pass for another format. Name it "
            ".safetensors."
        )
    shard_size = shard_bytes(args.max_shard_size)
    naming = index.Naming.checked(args.stem, args.variant) if shard_size else None
    if not args.force and not args.dry_run:
        _refuse_overwrite(args.dest, naming)
    opened = sources.open_all(args.sources, args)
    merged = opened[0] if len(opened) == 1 else tk.merge(*opened, on_conflict=args.on_conflict)
    result = _transformed(merged, args)
    if args.dry_run:
        plan(result, None, args.dedup, args.checksums, shard_size)  # fails where the save would
        _list_changes(merged, result)
    else:
        with progress_bar("writing") as report:
            saved = tk.save(
                result,
                args.dest,
                dedup=args.dedup,
                max_shard_size=shard_size,
                checksums=args.checksums,
                progress=report,
                stem=args.stem if naming else None,
                variant=args.variant if naming else None,
            )
        say(
            f"Wrote {counted(len(result), 'tensor')} to {args.dest}: "
            f"{counted(len(saved.files), 'file')}, {human_size(saved.nbytes)}."
        )
        if saved.aliases:
            say(
                "Stored as aliases, which other libraries do not see (--dedup none writes "
                f"them): {listed(saved.aliases, 5)}."
            )
    kept = contents_of(result).nesting
    for name, checkpoint in zip(args.sources, opened, strict=True):
        if not (kept and kept.record) and (values := _plain_values(checkpoint)):
            say(f"Left out of {name}, as they are not tensors: {listed(values, 50)}.")
    return 0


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
        raise IsADirectoryError(
            errno.EISDIR, "This is a folder. Name a file in it, or pass --max-shard-size", dest
        ) from None
    if taken:
        raise ValueError(
            f"{dest} {'holds a checkpoint' if naming else 'exists'} already. Pass --force to "
            "overwrite it."
        )


def _transformed(checkpoint: tk.Checkpoint, args: argparse.Namespace) -> tk.Checkpoint:
    for pattern in args.select:
        if not checkpoint.select(pattern):
            raise ValueError(
                f"--select {quoted(pattern)} matches no name. The names are "
                f"{listed(checkpoint, 8)}."
            )
    if args.select or args.exclude:
        checkpoint = checkpoint.select(*args.select, exclude=args.exclude)
    if args.rename:
        checkpoint = checkpoint.rename(*args.rename)
    if args.renumber:
        checkpoint = checkpoint.renumber()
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
    say_table(rows)
    say(f"Dry run: {counted(len(after), 'tensor')}, and nothing was written.")


def _plain_values(checkpoint: tk.Checkpoint) -> list[str]:
    nesting = contents_of(checkpoint).nesting
    if nesting is None:
        return []
    return _tensorless(nesting.skeleton(), None)[0]


def _tensorless(node: object, path: str | None) -> tuple[list[str], bool]:
    """The names of the largest parts of `node` that hold no tensor, and whether it holds one."""
    parts = [
        _tensorless(child, skeleton.join(path, key)) for key, child in skeleton.children(node) or ()
    ]
    if (
        isinstance(node, skeleton.Slot)
        or any(holds for _, holds in parts)
        or (parts and path is None)
    ):
        return [name for names, _ in parts for name in names], True
    is_empty = not parts and skeleton.children(node) is not None
    return ([] if is_empty else [path or "the whole object"]), False
