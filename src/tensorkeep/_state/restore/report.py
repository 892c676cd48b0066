"""What a restore found, name by name, and the report that is built from that."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..._core.errors import public
from ..._core.messages import quoted, suggestion

WHOLE = "the whole state"  # the name of the root
_SHOWN = 50  # of each list; each missing name costs a search of the unused ones


@public
@dataclass(frozen=True)
class RestoreReport:
    """What `restore` or `load_into` did with each name. Printed, it suggests near matches.

    Attributes
    ----------
    loaded : list of str
        The names that got a value.
    missing : list of str
        The names that only the template has.
    unused : list of str
        The names that only the checkpoint has.
    mismatched : dict
        The names whose shape or kind differs, each with a description.
    """

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [
            f"{len(self.loaded)} loaded, {len(self.missing)} missing, {len(self.unused)} unused, "
            f"{len(self.mismatched)} mismatched"
        ]
        kinds = {
            "missing": [f"{quoted(n)}.{suggestion(n, self.unused)}" for n in self.missing[:_SHOWN]],
            "unused": list(map(quoted, self.unused)),
            "mismatched": [f"{quoted(name)} {why}" for name, why in self.mismatched.items()],
        }
        for kind, details in kinds.items():
            lines += [f"  {kind}: {detail}" for detail in details[:_SHOWN]]
            if (more := len(getattr(self, kind)) - _SHOWN) > 0:
                lines.append(f"  {kind}: {more:,} more")
        return "\n".join(lines)


class Finding(NamedTuple):
    kind: Literal["loaded", "missing", "unused", "mismatched"]
    name: str
    why: str = ""


def loaded(names: Iterable[str]) -> list[Finding]:
    return [Finding("loaded", name) for name in names]


def has_problems(findings: Iterable[Finding]) -> bool:
    return any(finding.kind != "loaded" for finding in findings)


def report_of(findings: Iterable[Finding]) -> RestoreReport:
    by_kind: dict[str, dict[str, str]] = {
        "loaded": {},
        "missing": {},
        "unused": {},
        "mismatched": {},
    }
    for kind, name, why in findings:
        by_kind[kind][name] = why
    done, missing, unused, mismatched = by_kind.values()
    failed = {*missing, *unused, *mismatched}
    return RestoreReport(
        [name for name in done if name not in failed],
        [name for name in missing if name not in mismatched],
        list(unused),
        mismatched,
    )
