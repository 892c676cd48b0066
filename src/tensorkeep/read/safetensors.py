"""One safetensors file."""

from __future__ import annotations

from functools import partial

from tensorkeep.errors import ChecksumError, listed
from tensorkeep.format import header, records, skeleton, sniff
from tensorkeep.format.dtypes import Spec
from tensorkeep.read.options import Options
from tensorkeep.storage.source import Source
from tensorkeep.tensor.columns import ColumnTable
from tensorkeep.tensor.contents import Contents, Nesting


def prefix_of(source: Source) -> bytes:
    return source.read(0, min(source.size, sniff.PREFIX_BYTES))


def read_table(source: Source, strict: bool = True, prefix: bytes | None = None) -> ColumnTable:
    """The stored tensors, with no record applied."""
    prefix = prefix_of(source) if prefix is None else prefix
    size = header.length(prefix, source.size, source.label)
    data = prefix[8 : 8 + size] if 8 + size <= len(prefix) else source.read(8, size)
    return ColumnTable(source, header.decode(data, source.size, source.label, strict))


def read(source: Source, options: Options, prefix: bytes | None = None) -> Contents:
    table = read_table(source, options.strict, prefix)
    metadata = {}
    nesting = None
    for key, text in (table.header.metadata or {}).items():
        if not key.startswith(records.PREFIX):
            metadata[key] = text
            continue
        body = records.decode(key, text, source.label)
        if key == records.TREE:
            nesting = Nesting(partial(skeleton.decode, body, source.label), text)
        elif key == records.CHECKSUMS:
            table.digests = records.check_digests(body, source.label)
        else:
            _add_aliases(table, body)
    if options.verify and table.digests is not None:
        _check_coverage(table, table.digests)
    return Contents(table, metadata, (read, (source, options)), nesting)


def _add_aliases(table: ColumnTable, body: object) -> None:
    shared = table.header.shared

    def spec_of(name: str) -> Spec | None:
        row = table.rows.get(shared.get(name, name))
        return None if row is None else table.header.specs[row]

    aliases = records.check_aliases(body, spec_of, table.source.size, table.source.label)
    for name, (target, view) in aliases.items():
        table.recorded[name] = records.Alias(shared.get(target, target), view)


def _check_coverage(table: ColumnTable, digests: dict[str, str]) -> None:
    """Damage to a name would otherwise let its tensor pass unchecked."""
    unmatched = (digests.keys() ^ table.rows.keys()) - table.header.shared.keys()
    if unmatched:
        raise ChecksumError(
            f"{table.source.label}: the tensors and the recorded checksums disagree on the names "
            f"{listed(sorted(unmatched))}. The header is damaged, or another library changed the "
            "tensors and kept the metadata."
        )
