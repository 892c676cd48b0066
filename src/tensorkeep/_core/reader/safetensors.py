"""One safetensors file."""

from __future__ import annotations

from functools import partial

from ..errors import ChecksumError, warn
from ..header import codec, records
from ..header.dtypes import Spec
from ..header.records import Alias
from ..messages import listed, repair_advice
from ..options import OpenOptions
from ..tensor.checksum import UNCHECKED
from ..tensor.contents import Contents, Origin
from ..tensor.table import FileData, Table
from .sniff import Probe


def read_stored(probe: Probe, strict: bool = True) -> tuple[Table, codec.HeaderColumns, FileData]:
    """The stored tensors with no record applied, and the header and data that they come from."""
    source, prefix = probe.source, probe.prefix
    size = codec.length(prefix, source.size, source.label)
    data = prefix[8 : 8 + size] if 8 + size <= len(prefix) else source.read(8, size)
    found = codec.decode(data, source.size, source.label, strict)
    file = FileData(source, found.data_start)
    # Only a sloppy file gives two names one range.
    return Table.of_file(file, found.names, found.specs, found.begins, strict), found, file


def read(probe: Probe, options: OpenOptions, origin: Origin) -> Contents:
    table, found, file = read_stored(probe, options.strict)
    if found.unknown:
        warn(
            f"Left out of {probe.source.label}, for their unknown dtypes: {listed(found.unknown)}."
        )
    if not found.metadata and not found.shared:
        return Contents(table, {}, origin)
    label, fields = probe.source.label, found.metadata or {}
    aliases = {name: Alias(target) for name, target in found.shared.items()}
    metadata, nesting, delta = {}, None, None
    for key, text in fields.items():
        if not key.startswith(records.PREFIX):
            metadata[key] = text
            continue
        body, record = records.decode(key, text, label)
        if key == records.TREE:
            from ..header import notes, tree_record
            from ..tensor.nesting import Nesting

            nesting = Nesting(
                partial(tree_record.decode, body, label),
                text,
                notes=partial(notes.decode, record.get(records.NOTES), label),
            )
        elif key == records.CHECKSUMS:
            is_checked = options.verify is not False
            _add_checksums(file, found, records.check_digests(body, label), is_checked, label)
            if records.COVERED in record:
                _check_records(fields, record[records.COVERED], options, label)
        elif key == records.DELTA:
            delta = record
        else:
            aliases |= _aliases(table, found, body, probe)
    table = table.with_aliases(aliases) if aliases else table
    contents = Contents(table, metadata, origin, nesting)
    contents.delta = delta
    contents.has_checksums = records.CHECKSUMS in fields and options.verify is not False
    return contents


def _check_records(
    fields: dict[str, str], recorded: object, options: OpenOptions, label: str
) -> None:
    """Always done, since it needs no read, and a save would otherwise copy the damage."""
    if records.record_digests(fields) != recorded:
        problem = (
            f"{label}: its plain values or its ties are damaged, since their records do not match "
            "their checksums."
        )
        if options.strict or options.verify:
            way_out = "" if options.verify else " " + repair_advice("to read them as they are")
            raise ChecksumError(f"{problem} Restore the file from another copy.{way_out}")
        warn(problem)


def _aliases(
    table: Table, found: codec.HeaderColumns, body: object, probe: Probe
) -> dict[str, Alias]:
    def spec_of(name: str) -> Spec | None:
        row = table.rows.get(found.shared.get(name, name))
        return None if row is None else found.specs[row]

    if found.unknown and isinstance(body, dict):
        bases = {n: str(e.get("base") if isinstance(e, dict) else e) for n, e in body.items()}
        body = {name: body[name] for name, base in bases.items() if base not in found.unknown}
    recorded = records.check_aliases(body, spec_of, probe.source.size, probe.source.label)
    return {
        name: Alias(found.shared.get(target, target), view)
        for name, (target, view) in recorded.items()
    }


def _add_checksums(
    file: FileData, found: codec.HeaderColumns, digests: dict[str, str], verify: bool, label: str
) -> None:
    # Damage to a name would otherwise let its tensor pass unchecked.
    unmatched = (digests.keys() ^ set(found.names)) - {*found.shared, *found.unknown}
    if verify and unmatched:
        raise ChecksumError(
            f"{label}: the tensors and the recorded checksums disagree on the names "
            f"{listed(sorted(unmatched))}. The header is damaged, or another library changed the "
            f"tensors and kept the metadata. {UNCHECKED}"
        )
    for name, spec, offset in zip(found.names, found.specs, found.begins, strict=True):
        if name in digests:
            file.record_checksum(name, offset, spec.nbytes, digests[name])
