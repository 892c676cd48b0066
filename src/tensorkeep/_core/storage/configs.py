"""The small JSON files that lie beside a checkpoint."""

from __future__ import annotations

import json
from typing import Any

from ..errors import FormatError
from ..header import jsontext, limits
from .location import Location
from .source import Source


def read_config(file: Location | None, name: str) -> dict[str, Any] | None:
    """The object in the file `name` of the folder that holds `file`, if there is one."""
    try:
        source = file.parent().child(name).open("copy") if file else None
    except FileNotFoundError:
        source = None
    except PermissionError as error:
        if not file or file.is_on_disk():
            raise
        raise PermissionError(
            error.errno,
            f"{error.strerror}. The result depends on this file, and a store that may not be "
            "listed refuses an absent one too. Allow listing, or pass a local copy of the folder",
            error.filename,
        ) from None
    return None if source is None else parse_config(source)


def parse_json(source: Source) -> Any:
    if source.size > limits.CONFIG_BYTES:
        raise FormatError(
            f"{source.label} is past the limit of {limits.CONFIG_BYTES:,} bytes for a config."
        )
    data = source.read(0, source.size)
    jsontext.check_size(data, source.label, limits.JSON_DEPTH, limits.JSON_VALUES)
    try:
        # Not our strict parser: configs hold Infinity, and editors add a byte order mark.
        return json.loads(data)
    except ValueError as error:
        raise FormatError(
            f"{source.label} is not valid JSON: {error}. Download it again."
        ) from None


def parse_config(source: Source) -> dict[str, Any]:
    if not isinstance(config := parse_json(source), dict):
        raise FormatError(f"{source.label} is not a JSON object. Download it again.")
    return config
