"""The library's own metadata: versioned JSON under keys that start with "tensorkeep."."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..errors import FormatError, UnsupportedError
from ..messages import quoted
from . import jsontext, limits
from .dtypes import Shape, Spec, shape_problem
from .strides import fits

PREFIX = "tensorkeep."
ALIASES = PREFIX + "aliases"
CHECKSUMS = PREFIX + "checksums"
TREE = PREFIX + "tree"
DELTA = PREFIX + "delta"
# Optional fields, which earlier releases ignore.
NOTES = "objects"  # of the tree: see header/notes.py
STEP = "step"  # of the tree: see _runs/steps.py
COVERED = "records"  # of the checksums
_LATEST = {ALIASES: 1, CHECKSUMS: 1, TREE: 3, DELTA: 1}
TREE_BOUNDS = limits.TREE_RECORD_DEPTH, limits.TREE_RECORD_VALUES
_FIELDS = {ALIASES: "aliases", CHECKSUMS: "sha256", TREE: "root", DELTA: "tensors"}


class View(NamedTuple):
    """Where a view lies in its base, in elements."""

    offset: int
    shape: Shape
    strides: Shape


class Alias(NamedTuple):
    target: str
    view: View | None = None  # None for a tie


def encode(key: str, body: Any, version: int = 1, optional: Mapping[str, Any] | None = None) -> str:
    return jsontext.encode({"version": version, _FIELDS[key]: body, **(optional or {})})


def with_checksums(metadata: Mapping[str, str], digests: Mapping[str, str]) -> dict[str, str]:
    """`metadata` with a record of these tensors' digests, and of those of its other records."""
    recorded = record_digests(metadata)
    return {
        **metadata,
        CHECKSUMS: encode(CHECKSUMS, digests, 1, {COVERED: recorded} if recorded else None),
    }


def record_digests(metadata: Mapping[str, str]) -> dict[str, str]:
    import hashlib

    keys = [key for key in (ALIASES, TREE, DELTA) if key in metadata]
    return {key: hashlib.sha256(metadata[key].encode()).hexdigest() for key in keys}


def decode(key: str, text: str, label: str) -> tuple[Any, dict[str, Any]]:
    """The body of one record, and all its fields."""
    upgrade = "It comes from a later release: upgrade tensorkeep."
    if key not in _FIELDS:
        raise UnsupportedError(f"{label} holds the unknown record {quoted(key)}. {upgrade}")
    bounds = TREE_BOUNDS if key == TREE else ()
    record = jsontext.decode(text.encode(), f"The record {key} of {label}", *bounds)
    if not isinstance(record, dict) or type(record.get("version")) is not int:
        raise damaged(key, label, "has no version")
    if not 1 <= record["version"] <= _LATEST[key]:
        raise UnsupportedError(
            f"{label} holds version {record['version']} of the record {key}, and this release "
            f"reads up to version {_LATEST[key]}. {upgrade}"
        )
    if _FIELDS[key] not in record:
        raise damaged(key, label, f"lacks the field {_FIELDS[key]!r}")
    return record[_FIELDS[key]], record


def damaged(key: str, label: str, problem: str) -> FormatError:
    return FormatError(
        f"The record {key} of {label} {problem}. The file is damaged, or another library changed "
        "its tensors and kept the metadata. tensorkeep.compat reads the stored tensors alone."
    )


def check_metadata(metadata: Any, *, allow_records: bool = False) -> dict[str, str]:
    """A copy of a caller's metadata, once it is known to be writable."""
    if not isinstance(metadata, Mapping):
        raise TypeError(
            f"metadata must map strings to strings, not be a {type(metadata).__name__}."
        )
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(
                f"metadata must map strings to strings, but {quoted(key)} maps to {quoted(value)}. "
                "Convert it with str() or json.dumps()."
            )
        if key.startswith(PREFIX) and not allow_records:
            raise ValueError(f"The metadata key {quoted(key)} is reserved: drop its {PREFIX!r}.")
        check_text(key + value, f"The metadata at {quoted(key)}")
    return dict(metadata)


def check_text(text: str, subject: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{subject} holds a lone surrogate, which UTF-8 cannot store.") from None


def encode_aliases(aliases: Mapping[str, Alias]) -> str:
    body = {
        name: target if view is None else {"base": target, **view._asdict()}
        for name, (target, view) in sorted(aliases.items())
    }
    return encode(ALIASES, body)


def check_aliases(
    body: Any, spec_of: Callable[[str], Spec | None], file_size: int, label: str
) -> dict[str, Alias]:
    """The aliases in a record's body. `spec_of` knows the stored tensors, so chains fail."""
    if not isinstance(body, dict):
        raise damaged(ALIASES, label, "is not a JSON object")
    aliases = {}
    expanded = 0
    for name, entry in body.items():
        target = entry.get("base") if isinstance(entry, dict) else entry
        if spec_of(name) is not None or name == "__metadata__":
            raise damaged(ALIASES, label, f"gives an alias the name {quoted(name)}, which is taken")
        base = spec_of(target) if isinstance(target, str) else None
        if base is None or not isinstance(target, str):
            problem = f"points {quoted(name)} at {quoted(target)}, which is not a stored tensor"
            raise damaged(ALIASES, label, problem)
        view = None
        if isinstance(entry, dict):
            view = _view(entry, base, name, label)
            expanded += Spec(base.element, view.shape).nbytes
        aliases[name] = Alias(target, view)
    limits.check_expansion(expanded, file_size, label)
    return aliases


def _view(entry: dict[str, Any], base: Spec, name: str, label: str) -> View:
    problem = shape_problem(entry.get("shape"), base.element)
    if not problem:
        spec = Spec(base.element, tuple(entry["shape"]))
        if spec.size > base.size:
            problem = f"has {spec.size:,} elements, more than the {base.size:,} of its base"
        elif fits(entry.get("offset"), spec.shape, entry.get("strides"), base.size):
            return View(entry["offset"], spec.shape, tuple(entry["strides"]))
        else:
            problem = f"does not lie within the {base.size:,} elements of its base"
    raise damaged(ALIASES, label, f"describes a view {quoted(name)} that {problem}")


def check_digests(body: Any, label: str) -> dict[str, str]:
    is_digest = re.compile("[0-9a-f]{64}").fullmatch
    if not isinstance(body, dict) or not all(
        isinstance(d, str) and is_digest(d) for d in body.values()
    ):
        raise damaged(CHECKSUMS, label, "does not map names to SHA-256 digests")
    return body
