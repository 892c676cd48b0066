"""What `inspect` shows of a delta."""

from __future__ import annotations

from typing import Any

from .._core.display.outline import counted, human_size
from .._core.transform.choice import compiled, unmatched
from .._deltas.opening import Delta
from .terminal import (
    SEE_JSON,
    json_values,
    say,
    say_extras,
    say_json,
    say_some,
    say_table,
)


def show(delta: Delta, patterns: list[str], as_json: bool) -> None:
    record, nesting = delta.record, delta.contents.nesting
    wanted = list(map(compiled, patterns or [""]))
    for pattern in wanted:
        if patterns and not any(map(pattern.search, record.tensors)):
            raise unmatched([pattern], record.tensors)
    tensors: dict[str, dict[str, Any]] = {
        name: {
            "dtype": spec.element.code,
            "shape": list(spec.shape),
            "nbytes": spec.nbytes,
            "state": _state(delta, name),
            "delta_nbytes": delta.size_of(name),
        }
        for name, spec in record.tensors.items()
        if any(pattern.search(name) for pattern in wanted)
    }
    plain = nesting.plain_values() if nesting else {}
    if as_json:
        fields = {"metadata": record.metadata, "aliases": record.aliases, "tensors": tensors}
        values = {"values": json_values(plain)} if plain else {}
        say_json({"delta": True, **fields, "dropped": record.dropped, **values})
        return
    rows = [["name", "dtype", "shape", "state", "size in the delta"]]
    for name, sizes in tensors.items():
        size = human_size(sizes["delta_nbytes"])
        rows.append([name, sizes["dtype"], str(sizes["shape"]), sizes["state"], size])
    say_table(rows, [4])
    say()
    say_some([f"dropped: {name}" for name in record.dropped], SEE_JSON)
    say_extras(record.aliases, record.metadata, plain)
    held, full = (sum([sizes[k] for sizes in tensors.values()]) for k in ("delta_nbytes", "nbytes"))
    say(
        f"A delta: {human_size(held)} of changes, for {counted(len(tensors), 'tensor')} of "
        f"{human_size(full)}"
    )


def _state(delta: Delta, name: str) -> str:
    if not delta.size_of(name):
        return "unchanged"
    return "changed" if delta.steps[name][1].needs_base else "whole"
