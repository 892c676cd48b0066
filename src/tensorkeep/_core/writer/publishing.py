"""Puts the files that threads, workers or ranks have written in place of the old checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from ..header import index
from ..messages import advice, listed
from ..storage.location import Location
from ..tensor.transfer import Meter
from . import shards
from .options import SaveOptions
from .plan import FilePlan

_DIFFUSERS = "diffusion_pytorch_model"

# Writes the planned files under these temporary names, and syncs them if told to.
WriteFiles = Callable[[list[Location], Meter, bool], None]


def publish(
    files: list[FilePlan], target: Location, options: SaveOptions, write_files: WriteFiles
) -> tuple[list[str], int]:
    """Write the files, and put them in place. Returns their names and their total size."""
    durable, total = options.durable, sum([file.size for file in files])
    if options.max_shard_size is None:
        durable = target.is_on_disk() if durable is None else durable
        staged = target.parent().child(shards.staged_prefix() + "file.safetensors")
        target.check_can_replace()
        try:
            staged.stage(target)
            write_files([staged], Meter(options.progress, total), durable)
            staged.take_mode(target)
            staged.move(target, durable)
        except BaseException:
            with suppress(Exception):
                staged.remove()
            raise
        if durable:
            target.parent().sync()
        return [str(target)], total
    naming = index.Naming.checked(options.stem, options.variant)
    finals = naming.shards(len(files))
    homes = {name: final for file, final in zip(files, finals, strict=True) for name in file.table}
    fields = {"metadata": {"total_size": sum([file.data_size for file in files])}}
    target.make_folder()
    with target.locked():
        present = sorted(target.names())
        if options.stem is None:
            _refuse_if_shadowed(target, present, naming)
        is_durable = any(map(naming.owns, present)) if durable is None else durable
        replacement = shards.Replacement(
            target,
            finals,
            homes if files[1:] else None,
            fields,
            naming.index,
            naming.single,
            is_durable,
        )
        total += len(replacement.index)
        meter = Meter(options.progress, total, len(replacement.index))
        replacement.run(lambda staged: write_files(staged, meter, is_durable))
    return [str(target.child(name)) for name in replacement.names], total


def _refuse_if_shadowed(folder: Location, present: list[str], naming: index.Naming) -> None:
    if theirs := [name for name in present if name.startswith(_DIFFUSERS)]:
        option = advice("stem=", "--stem ")
        raise ValueError(
            f"{folder.label} holds {listed(theirs, 3)}, which diffusers would go on reading. Pass "
            f"{option}{_DIFFUSERS!r} to replace those weights, or {option}{naming.stem!r} to save "
            "beside them."
        )
