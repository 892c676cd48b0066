"""Applies the changes that `convert` is asked for, in the order of its help."""

from __future__ import annotations

import argparse
import os
import re

from .._core.checkpoint import Checkpoint, contents_of
from .._core.errors import redirecting
from .._core.header import dtypes
from .._core.header.dtypes import Array
from .._core.quantized import signs
from .._core.reader import opener
from .._edit.combine import combine
from .._edit.merge import merge
from .._models.layouts import layout
from .._models.lora.adapter import lora
from .._models.quantizing.adapter import Request


def joined(opened: list[Checkpoint], args: argparse.Namespace) -> Checkpoint:
    if args.dequantize:
        dtype = args.dequantize
        if dtype == "auto":
            dtype = args.cast if args.cast and dtypes.resolve(args.cast).bits >= 16 else "bfloat16"
        opened = [checkpoint.dequantize(dtype) for checkpoint in opened]
    if args.average:
        for name, target in args.tie:  # a source with an output layer of its own keeps that
            opened = [each if name in each else each.tie(name, target) for each in opened]
        return combine(_mean, _widened(opened[0], args), *opened[1:])
    return opened[0] if len(opened) == 1 else merge(*opened, on_conflict=args.on_conflict)


def _widened(checkpoint: Checkpoint, args: argparse.Namespace) -> Checkpoint:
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


def open_lora(argument: str, repair: bool) -> tuple[Checkpoint, float]:
    found = re.fullmatch(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", argument)
    is_whole = found is None or os.path.exists(argument)
    path, scale = (found[1], float(found[2])) if found and not is_whole else (argument, 1.0)
    with redirecting("--stem", "That does not apply to --lora: name the adapter's file."):
        return opener.open(path, repair=repair), scale


def adapted(
    checkpoint: Checkpoint, adapters: list[tuple[Checkpoint, float]], args: argparse.Namespace
) -> Checkpoint:
    if adapters:
        checkpoint = _widened(checkpoint, args)
    for name, target in () if args.average else args.tie:
        others = frozenset(checkpoint) - {name}
        checkpoint = checkpoint.select(where=lambda key, _, kept=others: key in kept)  # type: ignore[misc]
        checkpoint = checkpoint.tie(name, target)
    for adapter, scale in adapters:
        checkpoint = checkpoint.adapt(lora(adapter, scale=scale, rename=args.lora_rename))
    return checkpoint


def quantizing(args: argparse.Namespace) -> Request | None:
    if not args.quantize:
        return None
    scheme, colon, size = args.quantize.partition(":")
    group = int(size) if size.isdecimal() else size
    return Request.of(scheme, None, args.keep_plain, group if colon else None)


def transformed(checkpoint: Checkpoint, args: argparse.Namespace) -> Checkpoint:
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
        checkpoint = checkpoint.adapt(layout(args.layout[0], args.layout[1], kinds))
    if args.cast or args.cast_ints:
        checkpoint = checkpoint.cast(
            args.cast, ints=args.cast_ints, overflow="saturate" if args.saturate else "error"
        )
    return checkpoint
