"""TorchScript archives. Their code is searched as text, for which attributes are state."""

from __future__ import annotations

import re

from ...errors import FormatError
from ...header import limits
from ...storage.source import prefetch, reading_from
from ..archive import Member

_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n"
    r"(?:  __parameters__ = \[([^\n]*)\]\n)?"
    r"(?:  __buffers__ = \[([^\n]*)\]\n)?",
    re.MULTILINE,
)

# A module's class -> its parameters and buffers. None in archives that do not list buffers.
Classes = dict[str, list[str] | None]


def classes(members: dict[str, Member], folder: str, label: str) -> Classes:
    code = {
        name.removeprefix(f"{folder}code/").removesuffix(".py").replace("/", "."): member
        for name, member in members.items()
        if name.startswith(f"{folder}code/") and name.endswith(".py")
    }
    if sum([member.size for member in code.values()]) > limits.SCRIPT_BYTES:
        raise FormatError(
            f"{label} holds TorchScript code past the limit of {limits.SCRIPT_BYTES:,} bytes. If "
            "you trust it, run torch.save(torch.jit.load(path).state_dict(), new_path)."
        )
    found: Classes = {}
    with reading_from(prefetch([r for file in code.values() for r in file.requests(0, file.size)])):
        for module, member in code.items():
            for match in _CLASS.finditer(member.read(0, member.size).decode(errors="replace")):
                names = re.findall(r'"([^"]*)"', f"{match[2]} {match[3]}")
                found[f"{module}.{match[1]}"] = None if match[3] is None else names
    return found
