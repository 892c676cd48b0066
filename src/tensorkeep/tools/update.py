"""`update`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from tensorkeep.errors import listed, quoted
from tensorkeep.format import header, records, skeleton
from tensorkeep.format.compact import NBYTES
from tensorkeep.format.records import Alias
from tensorkeep.read import safetensors, shards
from tensorkeep.read.formats import Options, Probe
from tensorkeep.read.opener import PathOrURL, read_location
from tensorkeep.storage import kernel
from tensorkeep.storage.files import BINARY
from tensorkeep.storage.local import LocalPath, locate
from tensorkeep.storage.location import Location
from tensorkeep.storage.sinks import Descriptor, FileSink
from tensorkeep.storage.source import CHUNK_BYTES
from tensorkeep.tensor.base import Tensor
from tensorkeep.tensor.table import Table, entry_of
from tensorkeep.tensor.transfer import Meter, transfer
from tensorkeep.tools.metadata import changing
from tensorkeep.write import workers
from tensorkeep.write.emit import IntoSink
from tensorkeep.write.intake import take_in
from tensorkeep.write.plan import FilePlan, plan_file
from tensorkeep.write.save import SaveResult, write_file
from tensorkeep.write.shards import Replacement

_OPTIONS = Options("copy", "safetensors")


class _File(NamedTuple):
    name: str
    location: Location
    table: Table  # all that it holds, with its aliases and any stale tensors
    header: header.Header
    size: int

    @property
    def metadata(self) -> dict[str, str]:
        return self.header.metadata or {}


def update(
    path: PathOrURL,
    tensors: Mapping[str, Any],
    *,
    drop: Iterable[str] = (),
    in_place: bool = False,
    durable: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    stem: str | None = None,
    variant: str | None = None,
) -> SaveResult:
    """Add, replace and drop tensors of a saved checkpoint, all at once or not at all.

    Only the shards that change are written. With `in_place`, tensors of the same dtype and shape
    are overwritten where they lie: that is not atomic, and open views see it.
    """
    if isinstance(drop, str):
        raise TypeError(f"drop takes a list of names, not the one string {quoted(drop)}.")
    new, dropped = take_in(tensors), set(drop)
    if both := dropped.intersection(new):
        raise ValueError(f"The names {listed(sorted(both))} are both given and dropped.")
    with changing(locate(path, storage_options), stem, variant) as (head, index):
        whole = read_location(head, _OPTIONS).table
        for name in dropped:
            entry_of(whole, name)
        listing = {"": []} if index is None else index
        files = [_open(name, head.parent().child(name) if name else head) for name in listing]
        tables = shards.without_stale([file.table for file in files], listing, True, head.label)
        homes = {name: file for file, table in zip(listing, tables, strict=True) for name in table}
        if in_place:
            return _overwrite(files, homes, new, dropped, whole.aliases(), durable)
        plans = _plans(files, homes, new, dropped, keeps_empty=index is None)
        if index is None:
            for plan in plans.values():
                write_file(plan, head, durable)
            written = [str(head)] * len(plans), sum([plan.size for plan in plans.values()])
        else:
            written = _replace_shards(head, files, homes, plans, durable)
        return SaveResult(*written, read_location(head, _OPTIONS).table.aliases())


def _open(name: str, location: Location) -> _File:
    probe = Probe(location.open("copy", keep_open=False))
    found = safetensors.read_stored(probe)[1]
    return _File(name, location, safetensors.read(probe, _OPTIONS).table, found, probe.source.size)


def _plans(
    files: list[_File], homes: dict[str, str], new: Table, dropped: set[str], keeps_empty: bool
) -> dict[str, FilePlan]:
    """The files that change. `homes`, the file that counts for each name, is brought up to date."""
    # A stale copy counts again once the index stops naming another, so those go too.
    touched = [f for f in files if any(name in f.table for name in [*new, *dropped])]
    added = [name for name in new if name not in homes]
    if added:
        smallest = min(touched or files, key=lambda file: file.size)
        touched = touched or [smallest]
        homes.update(dict.fromkeys(added, smallest.name))
    for name in dropped:
        del homes[name]
    in_use = set(homes.values())
    left = [file for file in files if keeps_empty or file.name in in_use] or files[:1]
    holder = next((file for file in files if records.TREE in file.metadata), None)
    tree = holder and _tree_after(holder, added, dropped)
    if holder and (
        tree != holder.metadata[records.TREE] or holder.name not in [f.name for f in left]
    ):
        holder = next((file for file in left if file is holder), left[0])
        touched.append(holder)
    plans = {}
    for file in left:
        if any(file is other for other in touched):
            live = [name for name in file.table if homes.get(name) == file.name and name not in new]
            entries = {name: file.table[name] for name in live}
            entries |= {name: new[name] for name in new if homes[name] == file.name}
            metadata = {k: v for k, v in file.metadata.items() if not k.startswith(records.PREFIX)}
            metadata |= {records.TREE: tree} if tree and file is holder else {}
            table = Table.of(entries)
            aliases = _aliases(table)
            has_checksums = records.CHECKSUMS in file.metadata
            plans[file.name] = plan_file(table.without(aliases), metadata, aliases, has_checksums)
    return plans


def _aliases(table: Table) -> dict[str, Alias]:
    """Ties, and the recorded views whose base is still there."""
    aliases = {}
    for name, target in table.aliases().items():
        view = table[name].tensor.view_of()
        is_view = view and view[0] == table[target].tensor.key()
        aliases[name] = Alias(target, view[1] if view and is_view else None)
    return aliases


def _tree_after(holder: _File, added: list[str], dropped: set[str]) -> str:
    text, label = holder.metadata[records.TREE], holder.location.label
    if not added and not dropped:
        return text

    def pruned(node: Any) -> Any:
        pairs = skeleton.children(node)
        if pairs is None:
            return None if isinstance(node, skeleton.Slot) and node.name in dropped else node
        if type(node) is dict:
            return {k: pruned(v) for k, v in pairs if not isinstance(v, skeleton.Slot) or pruned(v)}
        return skeleton.rebuilt(node, [pruned(child) for _, child in pairs])

    root = pruned(skeleton.decode(records.decode(records.TREE, text, label), label))
    for name in added:
        # Into the deepest dict that its name leads to.
        node, rest = root, name
        for path, level in skeleton.walk(root):
            if path is not None and type(level) is dict and name.startswith(f"{path}."):
                node, rest = level, name[len(path) + 1 :]
        if type(node) is not dict or any(path == name for path, _ in skeleton.walk(root)):
            raise ValueError(
                f"The nested state in {label} has no free place for {quoted(name)}. Load it with "
                "load_tree, change it, and save it again."
            )
        node[rest] = skeleton.Slot(name)
    return skeleton.encode(root)


def _replace_shards(
    head: Location,
    files: list[_File],
    homes: dict[str, str],
    plans: dict[str, FilePlan],
    durable: bool,
) -> tuple[list[str], int]:
    stored = {
        name: (file.name, spec)
        for file in files
        for names, specs in [
            plans[file.name].table.columns[:2]
            if file.name in plans
            else (file.header.names, file.header.specs)
        ]
        for name, spec in zip(names, specs, strict=True)
        if homes.get(name) == file.name
    }
    source = head.open("copy", keep_open=False)
    fields = json.loads(source.read(0, source.size))
    totals = fields["metadata"] = (
        fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    )
    totals["total_size"] = sum([spec.nbytes for _, spec in stored.values()])
    if "total_parameters" in totals:
        totals["total_parameters"] = sum([spec.size for _, spec in stored.values()])
    folder, index_name = head.parent(), head.name
    weight_map = {name: file for name, (file, _) in stored.items()}
    replacement = Replacement(folder, list(plans), weight_map, fields, index_name, "", durable)
    own = list(plans.values())
    total = len(replacement.index) + sum([plan.size for plan in own])
    replacement.run(lambda staged: workers.fill(own, staged, durable, Meter(None, total), None))
    return [str(folder.child(name)) for name in replacement.names], total


def _overwrite(
    files: list[_File],
    homes: dict[str, str],
    new: Table,
    dropped: set[str],
    aliases: dict[str, str],
    durable: bool,
) -> SaveResult:
    import tempfile

    by_name = {file.name: file for file in files}
    if dropped:
        raise ValueError("in_place=True only overwrites, and cannot drop. Leave it out.")
    for name, entry in new.items():
        _check_overwrite(name, entry.tensor, by_name.get(homes.get(name, "/")), aliases)
    touched = [file for file in files if any(homes[name] == file.name for name in new)]
    hashed = any(records.CHECKSUMS in file.metadata for file in touched)
    starts = dict(zip(new, accumulate(map(NBYTES, new.columns.specs), initial=0), strict=False))
    # The values may be views of the very bytes that they replace, so all are read first.
    with tempfile.SpooledTemporaryFile(
        4 * CHUNK_BYTES,
        dir=touched[0].location.parent().path if touched else None,
        prefix=".tensorkeep-",
    ) as spool:
        digests = dict(
            zip(new, transfer(new, IntoSink(FileSink(spool), 0), None, hashed), strict=False)
        )
        headers = [
            _header_with(file, {n: d for n, d in digests.items() if homes[n] == file.name})
            for file in touched
        ]
        for file, new_header in zip(touched, headers, strict=True):
            fd = os.open(file.location.path, os.O_WRONLY | BINARY)
            try:
                sink = Descriptor(fd)
                for name, spec, begin in zip(
                    file.header.names, file.header.specs, file.header.begins, strict=True
                ):
                    if name in starts and homes[name] == file.name:
                        spool.seek(starts[name])
                        for done in range(0, spec.nbytes, CHUNK_BYTES):
                            data = spool.read(min(CHUNK_BYTES, spec.nbytes - done))
                            sink.write(file.header.data_start + begin + done, [data])
                sink.write(0, [new_header])
                if durable:
                    kernel.sync(fd)
            finally:
                os.close(fd)
    return SaveResult([str(f.location) for f in touched], sum([f.size for f in touched]), aliases)


def _check_overwrite(
    name: str, tensor: Tensor, file: _File | None, aliases: dict[str, str]
) -> None:
    old = file and file.table[name].tensor.spec
    if file is None:
        problem = "is not in the checkpoint"
    elif str(old) != str(tensor.spec):
        problem = f"is {old} there, and {tensor.spec} here"
    elif name in aliases or name in aliases.values():
        problem = "shares its bytes with another name, which would change too"
    elif not isinstance(file.location, LocalPath):
        problem = "is not in a local file"
    elif os.path.islink(file.location.path) or os.stat(file.location.path).st_nlink > 1:
        problem = f"is in {file.location.label}, which is a link to a file that others may share"
    else:
        return
    raise ValueError(
        f"Tensor {quoted(name)} {problem}, so it cannot be overwritten where it lies. Leave out "
        "in_place=True."
    )


def _header_with(file: _File, digests: dict[str, str]) -> bytes:
    """The file's first bytes with these checksums, or nothing if it records none."""
    if records.CHECKSUMS not in file.metadata:
        return b""
    old = records.decode(records.CHECKSUMS, file.metadata[records.CHECKSUMS], file.location.label)
    metadata = file.metadata | {records.CHECKSUMS: records.encode(records.CHECKSUMS, old | digests)}
    text = header.encode(file.header.names, file.header.specs, metadata)[8:].rstrip()
    size = file.header.data_start - 8
    if len(text) > size:
        raise ValueError(
            f"The header of {file.location.label} has no room for the checksums. Leave out "
            "in_place=True."
        )
    return size.to_bytes(8, "little") + text.ljust(size)
