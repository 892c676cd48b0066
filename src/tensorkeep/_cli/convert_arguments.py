"""The arguments of `convert`, and which of them go together."""

from __future__ import annotations

import argparse

from . import sources

EXAMPLES = r"""examples:
  tensorkeep convert model.pt model.safetensors --root model
  tensorkeep convert BASE OUT --lora ADAPTER --copy-files
  tensorkeep convert BASE OUT --quantize fp8 --copy-files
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
    add(
        "--quantize",
        metavar="SCHEME",
        help="fp8, fp8-block, int4, mxfp4 or nvfp4; int4:64 sets the size of a group",
    )
    add(
        "--keep-plain",
        action="append",
        default=[],
        metavar="PATTERN",
        help="with --quantize, leave the matching weights as they are; repeatable",
    )
    add = parser.add_argument_group("writing").add_argument
    add("--delta-from", metavar="BASE", help="write only what differs from BASE, as a delta")
    add("--max-shard-size", metavar="SIZE", help="such as 5GB or 2GiB")
    add("--align", type=int, default=8, metavar="N", help="start the data at a multiple of N bytes")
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


def check_arguments(args: argparse.Namespace) -> None:
    for flag, needed in [
        ("--kind", "--layout"),
        ("--lora-rename", "--lora"),
        ("--config", "--copy-files"),
        ("--also", "--copy-files"),
        ("--keep-plain", "--quantize"),
    ]:
        if is_given(args, flag) and not is_given(args, needed):
            raise ValueError(f"{flag} needs {needed}.")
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


def is_given(args: argparse.Namespace, flag: str) -> bool:
    return bool(getattr(args, flag[2:].replace("-", "_")))
