"""What a tree's modules, optimizers and other objects were, which its nodes alone do not say.

A module may migrate a state dict by the versions that torch keeps beside it, and an optimizer's
state only numbers its parameters. The notes are an optional field of the tree record.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from . import skeleton, tree_record

_DEFAULT = {"version": 1}


class Notes(NamedTuple):
    """Every path is from the tree's root, whose own path is "". Entries are never changed."""

    # A state dict's path -> torch's `_metadata` of its submodules, less those at version 1.
    versions: dict[str, dict[str, dict[str, Any]]]
    # An optimizer's path -> its class, and the path of each parameter or None.
    optimizers: dict[str, tuple[str, list[str | None]]]

    # The path of each node whose class its JSON does not give back -> the name of that class.
    types: dict[str, str]

    def add_versions(self, path: str | None, metadata: Any) -> None:
        """Note a state dict's `_metadata`. torch's own are flat dicts of scalars."""
        if isinstance(metadata, dict):
            self.versions[path or ""] = {
                prefix: {k: v for k, v in fields.items() if type(k) is str and _is_small(v)}
                for prefix, fields in metadata.items()
                if type(prefix) is str and isinstance(fields, dict) and fields != _DEFAULT
            }

    def under(self, root: str) -> Notes:
        """The notes of the part at `root`, as a tree of its own."""

        def inside(path: str | None) -> str | None:
            is_inside = path is not None and f"{path}.".startswith(f"{root}.")
            return path[len(root) + 1 :] if path is not None and is_inside else None

        return Notes(
            {
                new: version
                for old, version in self.versions.items()
                if (new := inside(old)) is not None
            },
            {
                new: (kind, list(map(inside, names)))
                for old, (kind, names) in self.optimizers.items()
                if (new := inside(old)) is not None
            },
            {new: kind for old, kind in self.types.items() if (new := inside(old)) is not None},
        )


def _is_small(value: Any) -> bool:
    if type(value) is dict:  # as spectral_norm has
        return all(type(k) is str and type(v) in skeleton.SCALARS for k, v in value.items())
    return type(value) in skeleton.SCALARS


def empty() -> Notes:
    return Notes({}, {}, {})


def encode(notes: Notes) -> Any:
    fields = {name: table for name, table in notes._asdict().items() if table or name != "types"}
    return tree_record.to_json(fields) if any(notes) else None


def decode(field: Any, label: str) -> Notes:
    """Entries of another form are left out, as a later release may have added them."""
    notes, found = empty(), tree_record.decode(field, label)
    parts = [found.get(name) if type(found) is dict else None for name in Notes._fields]
    versions, optimizers, types = (part.items() if type(part) is dict else () for part in parts)
    for path, metadata in versions:
        notes.add_versions(str(path), metadata)
    notes.types.update({str(path): kind for path, kind in types if type(kind) is str})
    for path, entry in optimizers:
        match entry:
            case (str(kind), list(names)) if {str, type(None)}.issuperset(map(type, names)):
                notes.optimizers[str(path)] = kind, names
    return notes
