"""`update`: plans the files that change as a save would, and leaves the others alone."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from .._core.concurrency import capped
from .._core.errors import FormatError, public
from .._core.header import index, leaves, records, skeleton, tree_record
from .._core.header.compact import NBYTES
from .._core.header.records import Alias
from .._core.messages import listed, quoted, suggestion
from .._core.reader import shards
from .._core.reader.opener import PathOrURL
from .._core.storage.locating import locate
from .._core.storage.location import Location
from .._core.tensor.table import Table
from .._core.tensor.transfer import Meter, Progress
from .._core.writer import workers
from .._core.writer.aliasing import aliases_as_they_are, find_aliases
from .._core.writer.intake import Watch, take_in
from .._core.writer.options import Dedup, SaveOptions
from .._core.writer.plan import FilePlan, Shard, cut_shards, lay_out
from .._core.writer.shards import Replacement
from .._core.writer.writing import SaveResult, write_file
from .changing import Saved, SavedFile, changing, check_current
from .overwrite import overwrite


@public
def update(
    path: PathOrURL,
    tensors: Mapping[str, Any],
    *,
    drop: Iterable[str] = (),
    in_place: bool = False,
    durable: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    stem: str | None = None,
    variant: str | None = None,
    dedup: Dedup | None = None,
    metadata: Mapping[str, str] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> SaveResult:
    """Add, replace and drop tensors of a saved checkpoint.

    The change is atomic, and only the shards that it touches are written. Checksums and the tree
    record stay true. Replacing one name of a tie unties it. New tensors fill a shard up to the size
    of the others, and then go into new shards.

    Parameters
    ----------
    path : path or URL
        A safetensors file, a shard index or a folder.
    tensors : mapping
        The tensors to add or replace: any values that `save` takes.
    drop : list of str
        The names to remove.
    in_place : bool
        Overwrite tensors of the same dtype and shape where they lie, with their checksums. That
        writes only their bytes, but it is not atomic, and open views see the change. It refuses
        tied names, the bases of views, and symlinks or files with other hard links, which may
        belong to a shared cache.
    durable : bool, optional
        Whether to sync to the disk before returning. True by default.
    storage_options : dict, optional
        Passed to fsspec for a URL.
    stem, variant : str, optional
        Which of a folder's checkpoints, as in `stem.variant.safetensors`.
    dedup : {"tied", "views", "none"}, optional
        As for `save`. By default a name that the file stores stays stored, aliases stay aliases,
        and new names that are tied are stored once. "tied" and "none" also rewrite the other shards
        that have aliases.
    metadata : dict of str to str, optional
        Replaces the metadata, which rewrites every shard. By default it stays.
    threads : int, optional
        The most threads to use.
    progress : callable, optional
        Called with `(done_bytes, total_bytes)`, in the calling thread.

    Returns
    -------
    SaveResult
        The files that were written, and all the checkpoint's aliases.

    Raises
    ------
    KeyError
        If a name in `drop` is not there.
    ValueError
        If `in_place` is not possible, or a tree has a plain value or a container under a new name.
    Error
        If another save replaced the checkpoint meanwhile. That save's files stay.

    Examples
    --------
    >>> _ = tk.save({"a": np.zeros(2), "b": np.zeros(2)}, "model.safetensors")
    >>> _ = tk.update("model.safetensors", {"c": np.ones(2)}, drop=["a"])
    >>> list(tk.open("model.safetensors"))
    ['b', 'c']
    """
    location = locate(path, storage_options)
    if isinstance(drop, str):
        raise TypeError(f"drop takes a list of names, not the one string {quoted(drop)}.")
    options = SaveOptions(
        metadata, dedup or "tied", durable=durable is not False, progress=progress, threads=threads
    ).checked(tensors)
    new, dropped = take_in(tensors), set(drop)
    if both := dropped.intersection(new):
        raise ValueError(f"The names {listed(sorted(both))} are both given and dropped.")
    if in_place and (dropped or dedup is not None or metadata is not None):
        raise ValueError(
            "in_place=True only overwrites, and cannot drop, deduplicate or change the metadata. "
            "Leave it out."
        )
    with capped(options.threads), changing(location, stem, variant) as saved:
        change = _Change(saved, new, dropped, options, dedup)
        if in_place:
            return overwrite(new, change.homes, change.old_aliases(saved.files), options)
        return change.write()


class _Change:
    def __init__(
        self, saved: Saved, new: Table, dropped: set[str], options: SaveOptions, dedup: Dedup | None
    ) -> None:
        if not saved.files:
            raise FormatError(f"{saved.head.label} names no shards. Save the tensors instead.")
        self._saved, self._new, self._options, self._dedup = saved, new, options, dedup
        self._watch = Watch([new])
        self._dropped, self._given = dropped, {*new, *dropped}
        tables = shards.without_stale(
            [file.table for file in saved.files], saved.listing or {"": []}, True, saved.head.label
        )
        # By file: the tensors that count, which leaves out stale copies.
        self._live = {file.name: table for file, table in zip(saved.files, tables, strict=True)}
        self.homes = {name: file for file in saved.files for name in self._live[file.name]}
        if absent := dropped - self.homes.keys():
            name = absent.pop()
            raise KeyError(f"There is no tensor {quoted(name)}.{suggestion(str(name), self.homes)}")
        self._added = [name for name in new if name not in self.homes]
        self._holder = next((file for file in saved.files if records.TREE in file.metadata), None)

    def old_aliases(self, files: Iterable[SavedFile]) -> dict[str, str]:
        return {k: v for file in files for k, v in self._live[file.name].aliases().items()}

    def write(self) -> SaveResult:
        saved, options = self._saved, self._options
        tree = self._holder and _tree_after(self._holder, self._added, self._dropped)
        touched = [file for file in saved.files if self._changes(file, tree)]
        parts, aliases = self._shards(touched, tree)
        spare = [file for file in saved.files if file.name not in parts]
        moves = self._holder is not None and self._holder.name in parts
        if moves and not any(records.TREE in part.metadata for part in parts.values()):
            # The record's shard is empty now, and no other that is being written can take it.
            if not spare:
                raise ValueError(
                    f"With no tensor left, {saved.head.label} would name no file, and its plain "
                    "values would be lost. Save those with save_tree instead."
                )
            parts, aliases = self._shards([*touched, spare.pop(0)], tree)
        names = [name for name, part in parts.items() if part.table or saved.listing is None]
        files, targets = lay_out([parts[name] for name in names], aliases, options.align)
        sources = [saved.source, *[file.source for file in saved.files if file.name in parts]]

        def last_check() -> None:
            self._watch.check()
            check_current(sources)

        if saved.listing is not None:
            written = self._replace_shards(dict(zip(names, files, strict=True)), spare, last_check)
        elif files:
            meter = Meter(options.progress, files[0].size)
            write_file(
                files[0], saved.head.only_if(saved.source), options.durable, meter, last_check
            )
            written = [str(saved.head)], files[0].size
        else:
            written = [], 0
        return SaveResult(*written, self.old_aliases(spare) | targets)

    def _changes(self, file: SavedFile, tree: str | None) -> bool:
        return (
            # A stale copy counts again once the index stops naming another, so those go too.
            not self._given.isdisjoint(file.table)
            or (file is self._holder and tree != file.metadata[records.TREE])
            or self._options.metadata not in (None, file.user_metadata)
            or (self._dedup in ("none", "tied") and records.ALIASES in file.metadata)
        )

    def _shards(
        self, touched: list[SavedFile], tree: str | None
    ) -> tuple[dict[str, Shard], dict[str, Alias]]:
        """What each file that is rewritten or added will store, and the aliases among all that."""
        limit = self._shard_size()
        host = self._host(touched, limit)
        if host and not touched:
            touched = [host]
        table, aliases = self._deduplicated(touched)
        rows: dict[str | None, list[int]] = {None: [], **{file.name: [] for file in touched}}
        for row, name in enumerate(table):
            if name not in aliases:
                rows[self.homes[name].name if name in self.homes else None].append(row)
        tables = {file.name: table.take(rows[file.name]) for file in touched}
        used = tables[host.name].nbytes if host else 0
        more = cut_shards(table.take(rows[None]), limit, used)
        if host:
            tables[host.name] = Table.join([tables[host.name], more.pop(0)])
        more = list(filter(None, more))
        models = {file.name: file for file in touched}
        for name, part in zip(self._new_names(len(more)), more, strict=True):
            tables[name], models[name] = part, host or self._saved.files[0]
        return self._with_metadata(tables, models, tree), aliases

    def _host(self, touched: list[SavedFile], limit: int) -> SavedFile | None:
        """The file that takes the first new tensors: the smallest, of those that change anyway."""
        if not self._added:
            return None
        host = min(touched or self._saved.files, key=lambda file: file.source.size)
        first = self._new[self._added[0]].tensor.spec.nbytes
        return host if touched or sum(map(NBYTES, host.header.specs)) + first <= limit else None

    def _deduplicated(self, touched: list[SavedFile]) -> tuple[Table, dict[str, Alias]]:
        table = Table.join([*[self._live[f.name].without(self._given) for f in touched], self._new])
        if self._dedup is None:
            stored = {n for f in touched for n in f.header.names if self.homes.get(n) is f}
            return table, aliases_as_they_are(table, stored)
        # Of tied names the first is stored, so the old order must hold.
        rank = {name: i for i, name in enumerate([*self.homes, *self._added])}
        table = table.take([table.rows[name] for name in sorted(table, key=rank.__getitem__)])
        return table, find_aliases(table, self._dedup)

    def _with_metadata(
        self, tables: dict[str, Table], models: dict[str, SavedFile], tree: str | None
    ) -> dict[str, Shard]:
        """Each file takes its metadata, and whether it has checksums, from its model."""
        holder = self._holder.name if self._holder else None
        if holder in tables and not tables[holder] and self._saved.listing is not None:
            holder = next((name for name in tables if tables[name]), None)
        parts = {}
        for name, model in models.items():
            given = self._options.metadata
            fields = model.user_metadata if given is None else dict(given)
            fields |= {records.TREE: tree} if tree and name == holder else {}
            parts[name] = Shard(tables[name], fields, records.CHECKSUMS in model.metadata)
        return parts

    def _shard_size(self) -> int:
        """No file records the size that was asked for, but the fullest shard comes close to it."""
        if self._saved.listing is None:
            return sys.maxsize
        shards = [file.header.specs for file in self._saved.files]
        # A shard of one tensor may be past that size.
        return max(sum(map(NBYTES, specs)) for specs in [s for s in shards if s[1:]] or shards)

    def _new_names(self, wanted: int) -> list[str]:
        """The numbers go on from the old shards', which keep their names."""
        first, head = self._saved.files[0].name, self._saved.head
        single = index.without_number(first) if index.shard_count(first) else head.name
        base = single.rpartition(".safetensors")[0] or "model"
        taken = {*head.parent().names(), *self._live} if wanted else set()
        for last in count(len(self._live) + wanted):
            numbers = range(last - wanted + 1, last + 1)
            names = [f"{base}-{i:05d}-of-{last:05d}.safetensors" for i in numbers]
            if taken.isdisjoint(names):
                break
        return names

    def _replace_shards(
        self, plans: dict[str, FilePlan], spare: list[SavedFile], last_check: Any
    ) -> tuple[list[str], int]:
        head, options = self._saved.head, self._options
        stored = {
            name: dict(zip(plan.table, plan.table.specs, strict=True))
            for name, plan in plans.items()
        }
        for file in spare:
            pairs = zip(file.header.names, file.header.specs, strict=True)
            stored[file.name] = {name: spec for name, spec in pairs if self.homes[name] is file}
        weight_map = {name: file for file, names in stored.items() for name in names}
        specs = [stored[file][name] for name, file in weight_map.items()]
        fields = json.loads(self._saved.source.read(0, self._saved.source.size))
        if not isinstance(fields.get("metadata"), dict):
            fields["metadata"] = {}
        fields["metadata"]["total_size"] = sum(map(NBYTES, specs))
        if "total_parameters" in fields["metadata"]:
            fields["metadata"]["total_parameters"] = sum([spec.size for spec in specs])
        folder, files = self._saved.folder, list(plans.values())
        replacement = Replacement(
            folder, list(plans), weight_map, fields, head.name, "", bool(options.durable)
        )
        total = len(replacement.index) + sum([file.size for file in files])
        meter = Meter(options.progress, total, len(replacement.index))

        def write_changed_shards(staged: list[Location]) -> None:
            workers.write_files(files, options, staged, meter)
            last_check()

        replacement.run(write_changed_shards)
        return [str(folder.child(name)) for name in replacement.names], total


def _tree_after(holder: SavedFile, added: list[str], dropped: set[str]) -> str:
    """The tree record with a slot for each added name, and none for a dropped one."""
    text, label = holder.metadata[records.TREE], holder.location.label
    if not added and not dropped:
        return text

    body, fields = records.decode(records.TREE, text, label)
    root = _pruned(tree_record.decode(body, label), dropped)
    if added:
        taken = {p for p, node in skeleton.walk(root, None, skeleton.children) if node is not None}
        if blocked := [n for n in added if n in taken or skeleton.children(root) is None]:
            raise ValueError(
                f"The nested state in {label} has no free place for {quoted(blocked[0])}. Load it "
                "with load_tree, change it, and save it again."
            )
        slots = {name: skeleton.Slot(name) for name in added}
        old = list(leaves.leaves(root, whole_lists=False))
        old = [
            leaf._replace(value=slots.pop(leaf.name, leaf.value)) if leaf.steps else leaf
            for leaf in old
        ]
        root = leaves.assembled(old, list(slots))
    optional = {key: value for key, value in fields.items() if key not in ("version", "root")}
    return tree_record.encode(root, optional)


def _pruned(node: Any, dropped: set[str]) -> Any:
    pairs = skeleton.branches(node)
    if pairs is None:  # in a list, None keeps the later items' names
        return None if isinstance(node, skeleton.Slot) and node.name in dropped else node
    if type(node) is dict:
        kept = [
            (k, v) for k, v in pairs if not (isinstance(v, skeleton.Slot) and v.name in dropped)
        ]
        return {key: _pruned(child, dropped) for key, child in kept}
    return skeleton.rebuilt(node, [_pruned(child, dropped) for _, child in pairs])


@public
def set_metadata(
    path: PathOrURL,
    metadata: Mapping[str, str],
    *,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
    stem: str | None = None,
    variant: str | None = None,
) -> None:
    """Replace a saved checkpoint's metadata. Its tensors and records stay as they are.

    This is `update` with only `metadata`, so the change is atomic.

    Parameters
    ----------
    path : path or URL
        A safetensors file, a shard index or a folder.
    metadata : dict of str to str
        All the new metadata.
    progress : callable, optional
        Called with `(done_bytes, total_bytes)`, in the calling thread.
    storage_options : dict, optional
        Passed to fsspec for a URL.
    stem, variant : str, optional
        Which of a folder's checkpoints, as in `stem.variant.safetensors`.

    Raises
    ------
    FormatError
        If it is not a sound safetensors checkpoint.
    Error
        If another save replaced a file meanwhile.

    Examples
    --------
    >>> _ = tk.save({"w": np.ones(2)}, "model.safetensors")
    >>> tk.set_metadata("model.safetensors", {"license": "mit"})
    >>> tk.open("model.safetensors").metadata
    {'license': 'mit'}
    """
    update(
        locate(path, storage_options),  # type: ignore[arg-type]
        {},
        metadata=records.check_metadata(metadata),
        progress=progress,
        stem=stem,
        variant=variant,
    )
