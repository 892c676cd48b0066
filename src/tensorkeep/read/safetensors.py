"""One safetensors file."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from tensorkeep.errors import ChecksumError, listed
from tensorkeep.format import header, records
from tensorkeep.format.dtypes import Spec
from tensorkeep.format.records import Alias
from tensorkeep.read.formats import Options, Probe, read_source
from tensorkeep.tensor.contents import Contents, Nesting, Origin
from tensorkeep.tensor.table import Columns, Store, Table


def read_stored(probe: Probe, strict: bool = True) -> tuple[Table, header.Header]:
    """The stored tensors, with no record applied."""
    source, prefix = probe.source, probe.prefix
    size = header.length(prefix, source.size, source.label)
    data = prefix[8 : 8 + size] if 8 + size <= len(prefix) else source.read(8, size)
    found = header.decode(data, source.size, source.label, strict)
    stores = [Store(source, found.data_start)] * len(found.names)
    columns = Columns(found.names, found.specs, stores, found.begins, found.names)
    return Table(columns, strict), found  # only a sloppy file gives two names one range


def read(probe: Probe, options: Options) -> Contents:
    table, found = read_stored(probe, options.strict)
    contents = Contents(table, {}, Origin(read_source, (probe.source, options)))
    if not found.metadata and not found.shared:
        return contents
    label = probe.source.label
    aliases = {name: Alias(target) for name, target in found.shared.items()}
    for key, text in (found.metadata or {}).items():
        if not key.startswith(records.PREFIX):
            contents.metadata[key] = text
            continue
        body = records.decode(key, text, label)
        if key == records.TREE:
            from tensorkeep.format import skeleton

            contents.nesting = Nesting(partial(skeleton.decode, body, label), text)
        elif key == records.CHECKSUMS:
            _add_checksums(table, found, records.check_digests(body, label), options.verify, label)
        else:
            aliases |= _aliases(table, found, body, probe)
    if aliases:
        contents.table = _with_aliases(table, aliases)
    return contents


def _aliases(table: Table, found: header.Header, body: object, probe: Probe) -> dict[str, Alias]:
    def spec_of(name: str) -> Spec | None:
        row = table.rows.get(found.shared.get(name, name))
        return None if row is None else found.specs[row]

    recorded = records.check_aliases(body, spec_of, probe.source.size, probe.source.label)
    return {
        name: Alias(found.shared.get(target, target), view)
        for name, (target, view) in recorded.items()
    }


def _with_aliases(table: Table, aliases: dict[str, Alias]) -> Table:
    columns = table.take([table.rows[alias.target] for alias in aliases.values()]).columns
    for row, (name, (_, view)) in enumerate(aliases.items()):
        columns.names[row] = columns.source_names[row] = name
        if view is not None:
            base = columns.items[row].stored(columns.offsets[row], columns.specs[row])
            columns.items[row] = base.recorded_view(view)
            columns.specs[row] = columns.items[row].spec
    pairs: Iterable[tuple[Any, Any]] = zip(table.columns, columns, strict=True)
    return Table(Columns._make([stored + aliased for stored, aliased in pairs]))


def _add_checksums(
    table: Table, found: header.Header, digests: dict[str, str], verify: bool, label: str
) -> None:
    # Damage to a name would otherwise let its tensor pass unchecked.
    if verify and (unmatched := (digests.keys() ^ set(found.names)) - found.shared.keys()):
        raise ChecksumError(
            f"{label}: the tensors and the recorded checksums disagree on the names "
            f"{listed(sorted(unmatched))}. The header is damaged, or another library changed the "
            "tensors and kept the metadata."
        )
    for name, spec, store, offset, _ in zip(*table.columns, strict=True):
        if name in digests:
            store.checksums[offset, spec.nbytes] = name, digests[name]
