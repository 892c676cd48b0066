"""The two kinds of torch distributed checkpoint, as whole tensors.

Either has a box of each tensor for each rank: a `.distcp` folder as `torch.save` archives laid end
to end, with a pickle that lists them, and the other kind as safetensors files that say where their
tensors begin.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from .. import crew
from ..concurrency import request_threads
from ..errors import FormatError
from ..header import jsontext, limits, skeleton
from ..header.dtypes import Array, Shape, Spec, shape_problem
from ..messages import listed, quoted
from ..options import OpenOptions
from ..storage.location import Location
from ..storage.source import Source, Window, prefetch, reading_from
from ..tensor.base import Extent, Reindex, Tensor, Unreadable, readable
from ..tensor.contents import Contents, Origin
from ..tensor.derived import Same, Tile, Tiled
from ..tensor.nesting import Nesting
from ..tensor.table import Entry, Table
from . import distributed_layout, shards
from .folder import BESIDE_PIECES, METADATA_FILE, RANK_FILE
from .formats import read_probed, read_source
from .pytorch.pickles import Unpickler
from .sniff import Probe

_OFFSETS = "DCP_SHARDING_INFO"
_COPY_ALL = "Copy the files of every rank, from every host, into the folder."


def lacking(label: str, what: str) -> FormatError:
    return FormatError(f"{label} lacks {what}, one rank's part. {_COPY_ALL}")


def read(folder: Location, names: list[str], options: OpenOptions) -> Contents:
    def missing(name: str) -> FormatError:
        return lacking(folder.label, quoted(name))

    def open_all(files: list[str]) -> dict[str, Source]:
        sources = shards.open_each(folder, files, options, lambda source, _: source, missing)
        return dict(zip(files, sources, strict=True))

    options = replace(options, root=())
    if ranks := [name for name in names if RANK_FILE.fullmatch(name)]:
        _check_numbers(ranks, folder.label)
        parts = shards.open_each(folder, ranks, options, _read_rank_file, missing)
        contents = _of_rank_files(*parts, folder.label)
    else:
        listings = list(open_all([n for n in names if METADATA_FILE.fullmatch(n)]).values())
        files = open_all([name for name in names if name.endswith(".distcp")])
        beside = list(open_all([name for name in names if name in BESIDE_PIECES]).values())
        contents = of_distcp(listings, files, beside, options, folder.label, open_all)
    contents.file = folder.child((ranks or names)[0])
    return contents


def whole_of(name: str, spec: Spec, tiles: list[Tile], label: str) -> Tensor:
    problem = distributed_layout.tiling_problem(
        spec.shape, [(at, tensor.shape) for at, tensor in tiles]
    )
    if problem:
        raise FormatError(
            f"{label}: the pieces of tensor {quoted(name)}, of shape {spec.shape}, {problem}. "
            + (_COPY_ALL if "hole" in problem else "They come from different saves.")
        )
    whole = [tensor for _, tensor in tiles if tensor.shape == spec.shape]
    return whole[0] if whole else Tiled(spec, tiles)


def _check_numbers(files: list[str], label: str) -> None:
    numbers = [tuple(map(int, RANK_FILE.findall(name)[0])) for name in files]
    ranks, parts, counts = map(set, zip(*numbers, strict=True))
    if len(counts) > 1:
        raise FormatError(f"{label} holds the rank files of several saves: {listed(files, 6)}.")
    # With several files for each rank, a rank that has nothing for any of them writes none.
    absent = sorted(set(range(1, max(ranks))) - ranks) if counts == {1} else []
    if absent or max(parts) < max(counts):
        what = f"shard-{absent[0]:05d}-" if absent else f"-model-{max(counts):05d}-"
        raise FormatError(f"{label} lacks the files with {quoted(what)} in their name. {_COPY_ALL}")


def _read_rank_file(source: Source, options: OpenOptions) -> Contents:
    probe = Probe(source)
    if probe.container == "zip":
        raise FormatError(
            f"{source.label} is not a valid file: torch wrote values that are not tensors ahead of "
            "its header. Save only tensors in this form, or save as .distcp files."
        )
    return read_probed(probe, options)


def _of_rank_files(*arguments: Any) -> Contents:
    *parts, label = arguments
    tiles: dict[str, list[Tile]] = {}
    metadata: dict[str, str] = {}
    for part in parts:
        text = part.metadata.get(_OFFSETS, "{}")
        places = jsontext.decode(text.encode(), f"The {_OFFSETS} in {label}")
        metadata |= {k: v for k, v in part.metadata.items() if not k.startswith("DCP_")}
        for name, entry in part.table.items():
            corner = distributed_layout.saved_offsets(places, name, len(entry.tensor.shape), label)
            tiles.setdefault(name, []).append((corner, entry.tensor))
    tensors = {}
    for name, boxes in tiles.items():
        element = boxes[0][1].spec.element
        if len({(tensor.spec.element, len(corner)) for corner, tensor in boxes}) > 1:
            raise FormatError(
                f"{label}: the pieces of tensor {quoted(name)} differ in dtype or in their number "
                "of axes. They come from different saves."
            )
        # No file has the whole shape. An empty piece may lie at its end, and so show a lost rank.
        ends = [map(sum, zip(corner, tensor.shape, strict=True)) for corner, tensor in boxes]
        shape: Shape = tuple(map(max, zip(*ends, strict=True)))
        if problem := shape_problem(shape, element):
            raise FormatError(f"{label}: tensor {quoted(name)} {problem}. Save it again.")
        tensors[name] = whole_of(name, Spec(element, shape), boxes, label)
    origin = Origin(_of_rank_files, (label,), parts)
    return Contents(Table.of_tensors(tensors), metadata, origin).reading(*parts)


class _Archived(Same):
    """The tensor in one archive of a .distcp file. There are many, so each opens on first use."""

    def __init__(self, archive: Source, spec: Spec, name: str, strict: bool) -> None:
        self._derive(spec, [])
        self.needs = archive.needs
        self._arguments = archive, spec, name, strict
        self._key = id(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Archived, self._arguments

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        archive, spec, name, strict = self._arguments
        ends = [
            (0, min(archive.size, 4096)),
            (max(0, archive.size - 4096), min(archive.size, 4096)),
        ]
        with reading_from(prefetch([r for end in ends for r in archive.requests(*end)])):
            table = read_source(
                archive, OpenOptions(archive.mode, "pytorch", repair=not strict)
            ).table
        found = [readable(entry.tensor) for entry in table.values()]
        if [str(tensor.spec) for tensor in found] != [str(spec)]:
            raise FormatError(
                f"{archive.label}: a piece of tensor {quoted(name)} should be {spec}, and is "
                f"{listed(str(tensor.spec) for tensor in found)}. "
                "Its .metadata is from another save."
            )
        if found[0].checksum:
            found[0].checksum.name = name
        return (found[0],)

    def narrowed(self, how: Reindex) -> Tensor:
        return self.inputs[0].reindex(how)

    def extent(self) -> Extent | None:
        return self.inputs[0].extent()

    def view(self) -> Array | None:
        return self.inputs[0].view()


def of_distcp(
    listings: list[Source],
    files: dict[str, Source],
    beside: list[Source],
    options: OpenOptions,
    label: str,
    open_more: Callable[[list[str]], dict[str, Source]] = lambda _: {},
) -> Contents:
    """`beside` has the PyTorch files in which a trainer keeps the rest of its state."""
    steps = limits.listing_steps(sum([file.size for file in files.values()]))
    layout = distributed_layout.Layout(steps)
    for listing in listings:
        unpickler = Unpickler(listing.pristine().read, listing.size, listing.label, steps)
        layout.add(unpickler.load(), listing.label)
    wanted = {place.file for place in layout.places.values()}
    files = files | open_more(sorted(wanted - files.keys()))
    files = {name: files[name] for name in sorted(wanted)}

    def archive(name: str, corner: Shape | None) -> Source:
        place = layout.place(name, corner, label)
        file = files[place.file]
        if place.offset + place.size > file.size:
            raise FormatError(
                f"{file.label} is cut short: {quoted(name)} ends at byte "
                f"{place.offset + place.size:,}, and the file has {file.size:,}. Copy it again."
            )
        return Window(file, place.offset, place.size)

    plain = [name for name, tensor in layout.items.items() if tensor is None]
    inner = replace(options, format="pytorch")
    count = request_threads(*[file.needs for file in files.values()])
    values = crew.gather(lambda name: read_source(archive(name, None), inner), plain, count)
    objects = dict(zip(plain, values, strict=True))
    entries: dict[str, Entry] = {}
    leaves = {}
    for name, listed_as in layout.items.items():
        if listed_as is None:
            leaves[name], named = _named(objects[name], name)
        else:
            tensor: Tensor
            if isinstance(listed_as.spec, str):
                tensor = Unreadable(f"{label}: tensor {quoted(name)} {listed_as.spec}")
            else:
                specs = {
                    s: Spec(listed_as.spec.element, s) for s in {s for _, s in listed_as.boxes}
                }
                tiles: list[Tile] = [
                    (at, _Archived(archive(name, at), specs[shape], name, options.strict))
                    for at, shape in listed_as.boxes
                    if 0 not in shape
                ]
                tensor = whole_of(name, listed_as.spec, tiles, label)
            leaves[name], named = skeleton.Slot(name), {name: Entry(tensor, name)}
        if clash := named.keys() & entries.keys():
            raise FormatError(f"{label} holds two tensors with the name {listed(clash)}.")
        entries |= named
    total = sum([entry.tensor.spec.nbytes for entry in entries.values()])
    limits.check_expansion(total, sum([file.size for file in files.values()]), label)
    others = {source.label: read_source(source, inner) for source in beside}
    for other in others.values():
        if clash := other.table.keys() & entries.keys():
            raise FormatError(f"{label} holds two tensors with the name {listed(clash)}.")
        entries |= other.table
    layout.places.clear()

    def tree() -> Any:
        root = layout.nested(leaves, label)
        for name, other in others.items():
            assert other.nesting
            root = _merged(root, other.nesting.skeleton(), None, name)
        return root

    origin = Origin(of_distcp, (listings, files, beside, options, label))
    nesting = Nesting(tree, None, is_whole=True)
    contents = Contents(Table.of(entries), {"format": "pt"}, origin, nesting)
    contents.is_foreign = True
    return contents


def _merged(pieces_tree: Any, other: Any, path: str | None, label: str) -> Any:
    if type(pieces_tree) is not dict or type(other) is not dict:
        raise FormatError(
            f"{label} and the pieces beside it both hold {quoted(path or 'the whole state')}. "
            "Move that file out of the folder, and open the two by themselves."
        )
    return pieces_tree | {
        key: _merged(pieces_tree[key], box, skeleton.join(path, key), label)
        if key in pieces_tree
        else box
        for key, box in other.items()
    }


def _named(value: Contents, name: str) -> tuple[Any, dict[str, Entry]]:
    """A pickled value's skeleton, and any tensors inside it, under its own name."""
    assert value.nesting
    shape, old_names = skeleton.renamed(value.nesting.skeleton(), name)
    return shape, {new: Entry(value.table[old].tensor, new) for new, old in old_names.items()}
